"""`--snapshot` with each way in which Python comes to its code."""

import shutil
import subprocess
import sys

import pytest
from conftest import require

MAIN = """
import pathlib, sys
import lab.value
configs = [pathlib.Path(word.split("=")[-1]).read_text() for word in sys.argv[1:]]
print("submitted", lab.value.VALUE, pathlib.Path("data/x").read_text(), *configs)
pathlib.Path("result").write_text("")
"""
# As setuptools does it for a project whose packages are at its top.
FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, "{}/src/lab/__init__.py") if name == "lab" else None
sys.meta_path.append(Finder())
"""
FILES = {
    ".gitignore": "data\nvenv\n",
    "data/x": "old",
    "src/lab/__init__.py": "",
    "src/lab/value.py": "VALUE = 'submitted'",
    "src/lab/main.py": MAIN,
    "train.py": MAIN,
    "top/__main__.py": MAIN,
    "config.yaml": "submitted",
    "t.sh": "venv/bin/python -u -W ignore train.py --config=config.yaml",
}


@pytest.mark.parametrize(
    "install, command, words",
    [
        ("path", "venv/bin/python train.py config.yaml", 1),
        ("path", "sh t.sh", 1),
        ("path", "venv/bin/python -m top", 0),
        ("path", "venv/bin/python -m lab.main", 0),
        ("finder", "venv/bin/python -m lab.main", 0),
        ("finder", "sh t.sh", 1),
        ("none", "env PYTHONPATH=src venv/bin/python train.py", 0),
    ],
)
def test_python_runs_the_code_that_was_submitted_on_the_data_that_is_there(user, install, command, words):
    require(shutil.which("git"), "needs git")
    root = user.home / "project"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / "venv"], check=True)
    (packages,) = root.glob("venv/lib/*/site-packages")
    (packages / "lab_finder.py").write_text(FINDER.format(root))
    (packages / "lab.pth").write_text({"path": f"{root}/src", "finder": "import lab_finder", "none": ""}[install])
    job = user.shell(f"cd project && git init -q && gpuyard submit --begin 1h --snapshot -- {command}").strip()

    for name in ("src/lab/value.py", "src/lab/main.py", "train.py", "top/__main__.py", "config.yaml", "t.sh"):
        (root / name).write_text("edited()")
    (root / "src/lab/value").mkdir()
    (root / "src/lab/value/__init__.py").write_text("added()")
    (root / "data/x").write_text("new")
    user.ok("update", job, "--begin", "now")
    user.run("wait", job)
    assert user.ok("logs", job).split() == ["submitted", "submitted", "new", *["submitted"] * words]
    assert (root / "result").exists() and not list(root.glob("src/**/__pycache__"))
    assert user.json("show", job)["warnings"] == []
