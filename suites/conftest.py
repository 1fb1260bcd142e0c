import os
import shutil
import tempfile
from pathlib import Path

import pytest
from rig import BUILD, Node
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
def torch_bin():
    folder = os.environ.get("TORCH_BIN")
    require(folder, "needs TORCH_BIN, a folder with PyTorch's python and torchrun")
    return Path(folder)


@pytest.fixture
def launchers_bin():
    folder = os.environ.get("LAUNCHERS_BIN")
    require(folder, "needs LAUNCHERS_BIN, a folder with a python that has PyTorch, accelerate, DeepSpeed and Ray")
    return Path(folder)


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
