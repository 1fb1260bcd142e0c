import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from rig import BUILD, REPOSITORY, Node
from ssh_lab import Lab
from team import Team


@pytest.fixture
def node():
    """A machine with 8 stand-in GPUs, in a folder that every uid can reach."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        Path(name, "bin").mkdir()
        for program in ("gpuyard", "testjob"):
            shutil.copy(BUILD / program, Path(name, "bin"))
        node = Node(Path(name))
        try:
            yield node
        finally:
            node.clean_up()


@pytest.fixture
def user(node):
    return node.user()


@pytest.fixture
def root():
    require(os.geteuid() == 0, "needs root")


@pytest.fixture
def idle_team(node, root):
    """Their service has yet to be started."""
    team = Team(node)
    yield team
    team.clean_up()


@pytest.fixture
def team(idle_team):
    idle_team.start()
    return idle_team


@pytest.fixture
def lab(node, root):
    require(Path("/usr/sbin/sshd").exists(), "needs OpenSSH's server")
    lab = Lab(node, {"a": 2, "b": 2, "c": 1})
    yield lab
    lab.clean_up()


@pytest.fixture
def torch_bin():
    folder = os.environ.get("TORCH_BIN")
    require(folder, "needs TORCH_BIN, a folder with PyTorch's python and torchrun")
    return Path(folder)


@pytest.fixture
def launchers_bin():
    folder = os.environ.get("LAUNCHERS_BIN")
    require(folder, "needs LAUNCHERS_BIN, a folder with a python that has PyTorch, accelerate, DeepSpeed and Ray")
    return Path(folder)


@pytest.fixture(scope="session")
def wheel_bin(tmp_path_factory):
    """The `bin` of a new venv that has the wheel, and can import the packages of EXPERIMENTS_BIN."""
    require(os.environ.get("EXPERIMENTS_BIN"), "needs EXPERIMENTS_BIN, a venv's with .ci/experiment-requirements.txt")
    wheels = list((BUILD.parent / "packages").glob("*.whl"))
    require(wheels, "needs packaging/build to have been run")
    others, venv = Path(os.environ["EXPERIMENTS_BIN"]), tmp_path_factory.mktemp("venv")
    subprocess.run([others / "python", "-m", "venv", "--without-pip", venv], check=True)
    [theirs], [ours] = (folder.glob("lib/*/site-packages") for folder in (others.parent, venv))
    (ours / "others.pth").write_text(str(theirs))
    subprocess.run([sys.executable, "-m", "pip", "--python", venv, "install", "--no-index", *wheels], check=True)
    return venv / "bin"


@pytest.fixture
def researcher(user, wheel_bin):
    """They have activated the venv, have no other gpuyard, and have the recipes in their home."""
    (user.node.folder / "bin/gpuyard").unlink()
    user.environment["PATH"] = f"{wheel_bin}:{user.environment['PATH']}"
    shutil.copytree(
        REPOSITORY / "examples/recipes", user.home, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__")
    )
    return user


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
