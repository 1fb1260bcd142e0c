"""What a release promises and stores. `python suites/released.py` records this version's, once, in released/."""

import json
import re
import shutil
import tempfile
import urllib.request
from pathlib import Path

from cluster import free_ports
from rig import BUILD, REPOSITORY, SCRIPTS, Node, until

RELEASES = Path(__file__).resolve().parent / "released"
HOST = "server"
# What they have depends on the machine's sensors and kernel.
VARIABLE = re.compile("metric gpuyard_host_(temperature|power|memory_(pressure|fragmentation)|disk)")
CONFIG = """[gpus]
idle_memory = "1G"
exclude = [3]

[queue]
keep_for = "3650d"
grace = "5s"

[jobs]
cgroups = false

[logs]
per_job = "1M"
"""


def with_home(user):
    user.environment |= {"GPUYARD_HOME": str(user.home / "yard"), "GPUYARD_HOST": HOST}
    return user.home / "yard"


def commands(user, words=()):
    text = user.ok(*words, "--help")
    name = " ".join(["command", *words])
    yield name
    yield from (f"{name} {flag}" for flag in re.findall(r"^ {2,6}(?:-\w, )?(--[\w-]+)", text, re.M))
    # Commands are listed after the usage, under one heading or several.
    listed = re.split(r"\n(?:Arguments|Options):\n", text.partition("Usage:")[2])[0]
    for word in set(re.findall(r"^  (\S+)", listed, re.M)) - {"help"}:
        yield from commands(user, (*words, word))


def fields(path, value):
    """A field's type isn't noted, since any may be null."""
    yield path
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from fields(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from fields(f"{path}[]", inner)


def series(page):
    for name, labels in re.findall(r"^(\w+)(?:\{(.*)\})? \S+$", page, re.M):
        yield f"metric {name}"
        yield from (f"metric {name} {label}" for label in re.findall(r'(?:^|",)(\w+)="', labels))


def surface(user):
    """Each command, flag, JSON field, metric and label that a busy server shows."""
    [port], yard = free_ports(1), with_home(user)
    yard.mkdir()
    (yard / "config.toml").write_text(f'exporter = {{ listen = "127.0.0.1:{port}", dcgm = true }}')
    user.outsider(7, "10G")
    marked = (SCRIPTS / "marked.py").read_text().replace("range(20)", "range(10**6)")
    training = user.submit("--mem", "2G", "--", "sh", "-c", 'testjob --hold 1h & python3 -c "$0"', marked)
    moved = user.submit("--mem", "2G", "--move", "restart", "--signal", "USR1", "--", "testjob", "--train", "steps")
    until((user.home / "steps").exists, "it trains")
    user.ok("move", moved, "--to", 5)
    user.submit("--gpus", 8, "--", "true")
    until(lambda: user.json("show", training)["training"] and user.json("usage"), "it is seen to train")
    workload = REPOSITORY / "examples/workload"
    options = {
        "simulate pack": [f"--nodes={workload}/nodes.csv", f"--pods={workload}/pods.csv"],
        "simulate queue": [f"--jobs={workload}/jobs.csv", "--cluster=4x8"],
        "show": [training],
        "report": [training],
    }
    found = set(commands(user))
    for verb in [*options, "ps", "gpus", "metrics", "metrics --since=1h", "usage", "daemon status", "doctor"]:
        printed = user.run(*verb.split(), *options.get(verb, []), "--json").stdout
        found |= set(fields(f"json {verb} ", json.loads(printed)))
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        found |= set(series(page.read().decode()))
    return {line.strip() for line in found if not VARIABLE.match(line) and not line.endswith("[]")}


def answers(user):
    """What is read back from a stored home."""
    past = user.json("metrics", "--since", "2026-01-01 00:00")
    jobs = user.json("ps", "--all")
    ended = [job for job in jobs if job["state"] != "queued"]
    return {
        "ended": ended,
        "queued": [{key: job[key] for key in ("id", "command", "request", "held")} for job in jobs if job not in ended],
        "logs": [user.ok("logs", job["id"]) for job in ended],
        "report": {key: user.json("report", 1)[key] for key in ("steps", "phases")},
        "history": past,
        "usage": [{key: row[key] for key in ("user", "gpu_hours")} for row in user.json("usage", "--since", "3650d")],
        "gpus": [{key: gpu[key] for key in ("uuid", "drained", "excluded")} for gpu in user.json("gpus")],
    }


def store(user, folder):
    """Jobs that ended in each way, one that waits, and one whose end only its shim has recorded."""
    yard = with_home(user)
    yard.mkdir()
    (yard / "config.toml").write_text(CONFIG)

    def submit(options, *command):
        bare = ["env", "--chdir=/", "gpuyard", "submit", *options.split(), "--", *command]
        return int(user.execute(*bare).stdout)

    user.ok("drain", 2)
    user.ok("wait", submit("--mem 2G", "python3", "-c", (SCRIPTS / "marked.py").read_text()))
    user.run("wait", submit("--retries 1 --group g --gpus 2", "sh", "-c", "echo é; sleep 1.5; exit 3"))
    moved = submit("--move restart --signal USR1", "sh", "-c", "trap 'exit 3' USR1; echo up; sleep 600 & wait")
    until(lambda: user.ok("logs", moved), "it has started")
    user.ok("move", moved, "--to", 5)
    user.ok("cancel", moved)
    last = submit("--time 1h", "sh", "-c", "echo begun; until [ -e ~/go ]; do sleep 0.05; done; exit 7")
    user.ok("hold", submit("--gpus 6 --priority 2", "sh", "-c", "echo $GPUYARD_HOST"))
    until(lambda: user.ok("logs", last), "it has started")
    user.ok("daemon", "stop")
    (user.home / "go").touch()
    until(lambda: "gpuyard-shim" not in user.shell("ps -eo comm"), "it has ended")

    # Later builds open it after a reboot, so the answers are taken as after one too.
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    for file in [*yard.rglob("jobs.db"), *yard.rglob("attempts/*")]:
        if file.is_file():
            file.write_bytes(file.read_bytes().replace(boot, re.sub(rb"\w", b"0", boot)))

    def passing(parent, names):
        """Sockets, pipes, and what each daemon makes anew."""
        special = [name for name in names if not (Path(parent, name).is_dir() or Path(parent, name).is_file())]
        return special + [name for name in names if re.match("daemon|gpuyard-hook|library-path", name)]

    shutil.copytree(yard, folder / "home", ignore=passing)
    (folder / "answers.json").write_text(json.dumps(answers(user), indent=1) + "\n")


def main():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        shutil.copytree(BUILD, Path(name, "bin"), ignore=lambda _, names: set(names) - {"gpuyard", "testjob"})
        node = Node(Path(name))
        try:
            user = node.user()
            folder = RELEASES / user.ok("--version").split()[1]
            folder.mkdir(parents=True)
            store(user, folder)
            (folder / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(surface(node.user()))))
        finally:
            node.clean_up()


if __name__ == "__main__":
    main()
