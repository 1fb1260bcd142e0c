"""The hook is in every Python of a job that can have it, and the job names one that can't."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest
from conftest import require
from rig import SCRIPTS, until

STEP = """import json, os, sys, gpuyard
with gpuyard.phase("GpuCompute"):
    gpuyard.step()
print(json.dumps([os.environ.get("PYTHONPATH"), getattr(sys, "tool_ran", 0)]))"""

# As a tracer's does, it then runs whichever comes next on the path.
TOOL = """import os, runpy, sys
sys.tool_ran = getattr(sys, "tool_ran", 0) + 1
for folder in sys.path:
    if folder != os.path.dirname(__file__) and os.path.exists(path := folder + "/sitecustomize.py"):
        runpy.run_path(path)"""


@pytest.fixture
def python(user):
    """A venv's, which reads no user's site."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", user.home / "venv"], check=True)
    return user.home / "venv/bin/python"


@pytest.mark.parametrize(
    ("script", "path", "tool_ran"),
    [
        ("PYTHONPATH=. venv/bin/python step.py", ".", 0),
        (". venv/bin/activate; export PYTHONPATH=a:b; timeout 100 sh -c 'python -u step.py -I'", "a:b", 0),
        ("unset PYTHONPATH; venv/bin/python -W error step.py", None, 0),
        ("PYTHONPATH= venv/bin/python step.py", "", 0),
        ("PYTHONPATH=tool venv/bin/python step.py", "tool", 1),
        ("echo $PYTHONPATH > own; PYTHONPATH=tool:$PYTHONPATH venv/bin/python step.py", "tool:{own}", 1),
        ("echo $PYTHONPATH > own; LD_PRELOAD=libm.so.6 venv/bin/python step.py", "{own}", 0),
        ("venv/bin/python driver.py", "x", 0),
    ],
)
def test_a_script_that_sets_the_path_keeps_the_hook_and_sees_its_own_value(user, python, script, path, tool_ran):
    (user.home / "tool").mkdir()
    (user.home / "tool/sitecustomize.py").write_text(TOOL)
    (user.home / "step.py").write_text(STEP)
    (user.home / "own").touch()
    (user.home / "driver.py").write_text(
        "import os, subprocess, sys; subprocess.run([sys.executable, 'step.py'], env=os.environ | {'PYTHONPATH': 'x'})"
    )
    seen = json.loads(user.prints("--", "sh", "-c", script))
    assert seen == [path and path.format(own=(user.home / "own").read_text().strip()), tool_ran]
    assert (user.json("report", 1)["steps"], user.json("show", 1)["warnings"]) == (1, [])


def test_a_python_that_is_to_have_no_hook_sees_what_it_would_without_us(user, python):
    show = "import os, sys; print(os.environ.get('PYTHONPATH'), sys.path)"
    for start in ("python -sE", "python -X dev -I", "python -S", "GPUYARD_HOOK=0 python"):
        script = f". venv/bin/activate; PYTHONPATH=. {start} -c {shlex.quote(show)}"
        assert user.ok("run", "--", "sh", "-c", script) == user.shell(script)


def test_the_users_own_preloads_stay_first_and_a_program_that_changes_root_is_left_only_those(user):
    user.environment["LD_PRELOAD"] = "libm.so.6 libdl.so.2"
    nested = user.ok("run", "--", "gpuyard", "profile", "--", "printenv", "LD_PRELOAD").strip().split(":")
    assert nested[:-1] == ["libm.so.6", "libdl.so.2"] and "gpuyard-profile" in nested[-1]
    (user.home / "chroot").symlink_to(shutil.which("printenv"))
    assert user.ok("run", "--", "./chroot", "LD_PRELOAD") == "libm.so.6:libdl.so.2\n"


def test_a_program_with_addresssanitizer_starts(user):
    require(shutil.which("cc"), "needs a C compiler")
    (user.home / "main.c").write_text("int main(void) { return 7; }")
    user.shell("cc -fsanitize=address main.c")
    result = user.run("run", "--", "./a.out")
    assert (result.returncode, result.stderr) == (7, "")


def test_nothing_is_preloaded_from_where_the_loader_would_refuse_it(root, node):
    home = node.folder / "noexec"
    home.mkdir()
    user = node.user(prefix=node.namespace("--mount", setup=f"mount -t tmpfs -o noexec,mode=700 none {home}"))
    for folder in (home / "state", user.home / "with space"):
        user.environment["GPUYARD_HOME"] = str(folder)
        result = user.run("run", "--", "printenv", "PYTHONPATH")
        user.ok("daemon", "stop")
        assert "gpuyard-hook" in result.stdout and result.stderr == "", result


def test_pytorch_in_a_conda_environment_has_phases_and_its_limit(user, torch_bin):
    limited = "import torch; assert any('_gpuyard' in call.__module__ for call, _ in torch.cuda._queued_calls)"
    script = f"{limited}; exec(open('{SCRIPTS / 'train.py'}').read())"
    user.prints("--mem", "10G", "--", "env", "PYTHONPATH=.", torch_bin / "python", "-c", script)
    assert (user.json("report", 1)["steps"], user.json("show", 1)["warnings"]) == (64, [])


# It maps the library as `import torch` does, which takes seconds.
TRAINER = """import glob, mmap, os, sys, time
with open(glob.glob(sys.argv[1] + "/../lib/libtorch_python.so")[0], "rb") as file:
    library = mmap.mmap(file.fileno(), 1, prot=mmap.PROT_READ)
while not os.path.exists("release"):
    time.sleep(0.05)"""


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        ("venv/bin/python -I", "with -I"),
        ("venv/bin/python -uS", "with -S"),
        ("env -i venv/bin/python", "`env -i`"),
        ("LD_PRELOAD= PYTHONPATH=tool:$PYTHONPATH venv/bin/python", "another sitecustomize"),
    ],
)
def test_a_job_says_why_its_trainer_has_no_hook(user, python, torch_bin, start, reason):
    (user.home / "tool").mkdir()
    (user.home / "tool/sitecustomize.py").touch()
    (user.home / "t.py").write_text(TRAINER)
    # The first is a helper that loses nothing, and has been there for longer.
    script = f"venv/bin/python -E -c 'import time; time.sleep(600)' & {start} t.py {torch_bin}; kill $!"
    job = user.submit("--mem", "10G", "--", "sh", "-c", script)
    (warning,) = until(lambda: user.json("show", job)["warnings"], "it is warned while it runs")
    assert reason in warning and "--mem" in warning
    (user.home / "release").touch()
    user.ok("wait", job)
    assert user.json("show", job)["warnings"] == [warning] == user.json("report", job)["notes"][-1:]
