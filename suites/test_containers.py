"""Jobs that are containers, under real docker, podman and apptainer, for a user who isn't root."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import engines
import pytest
from conftest import require
from rig import GIB, until

# Without a handler a container's first process ignores TERM, so this one has to be killed.
STUBBORN = "sleep 6001 & sleep 6002"


class Engine:
    def __init__(self, name, user, image):
        self.name, self.user, self.image = name, user, image

    def command(self, *inside, options=()):
        driver, home = self.user.node.driver, self.user.home
        if self.name == "apptainer":
            start = ["exec", "--containall", "--bind", f"{driver}:/driver,{home}:/work"]
            start += ["--env", "LD_LIBRARY_PATH=/driver"]
        else:
            start = ["run", "--rm", "--network", "none", "-v", f"{driver}:/driver", "-v", f"{home}:/work"]
            start += ["-e", "LD_LIBRARY_PATH=/driver", "-e", "STANDIN_DEVICE_FILES=/dev"]
            start += ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024"]
        return [self.name, *start, *options, self.image, *inside]

    def as_owner(self):
        """With the group too: in a pid namespace, gpuyard believes only the pids whose maps it can read."""
        return ["--user", f"{engines.UID}:{engines.UID}"] if self.name == "docker" else []

    def containers(self):
        return [] if self.name == "apptainer" else self.user.execute(self.name, "ps", "-q").stdout.split()


@pytest.fixture(params=["docker", "podman", "apptainer"])
def engine(request, node, root):
    name, folder = request.param, os.environ.get("APPTAINER_BIN")
    require(folder if name == "apptainer" else shutil.which("dockerd" if name == "docker" else name), f"needs {name}")
    files, prefix, dockerd = engines.make_root(node.folder / "root"), engines.sandbox(node), None
    if name == "apptainer":
        # It may be installed where only root can go.
        tools = Path(folder).parent
        script = f"mkdir -p /opt/tools && mount --bind {tools} /opt/tools"
        subprocess.run([*prefix, "sh", "-c", script], check=True)
    user = node.user(engines.UID, prefix)
    user.environment["PATH"] += ":/opt/tools/bin"
    if name == "docker":
        dockerd, user.environment["DOCKER_HOST"] = engines.start_dockerd(node, prefix)
    try:
        if name != "apptainer":
            loaded = user.execute("sh", "-c", f"tar -C {files} -c . | {name} import - localhost/test")
            assert loaded.returncode == 0, loaded
        yield Engine(name, user, files if name == "apptainer" else "localhost/test")
    finally:
        node.clean_up_users()
        if dockerd:
            dockerd.terminate()
            dockerd.wait()
            engines.remove_cgroups(node.folder.name)
        subprocess.run(["pkill", "-KILL", "-U", str(engines.UID)], check=False)


def sleepers():
    return subprocess.run(["pgrep", "-f", "^sleep 600[12]"], capture_output=True, text=True).stdout.split()


def test_a_container_gets_just_its_gpus_counts_as_the_job_and_ends_with_it(engine):
    user, uuids = engine.user, [gpu["uuid"][4:] for gpu in engine.user.node.description()["gpus"]]
    greedy = {"docker": ["--gpus", "all"], "podman": ["--device", "nvidia.com/gpu=all"], "apptainer": []}[engine.name]
    options = [*greedy, *engine.as_owner()]
    # Apptainer has no fence, so there the mask is all that there is.
    unmasked = "" if engine.name == "apptainer" else "unset CUDA_VISIBLE_DEVICES;"
    script = f"echo $GPUYARD_JOB_ID $GPUYARD_MEM_BYTES; testjob; {unmasked} exec testjob --alloc 5G --hold 1h"
    command = engine.command("sh", "-c", script, options=options)
    job = user.submit("--gpus", 2, "--pin", "3,5", "--mem", "10G", "--grace", "1s", "--", *command)

    def is_measured():
        seen = user.json("show", job)
        assert seen["state"] in ("queued", "running"), user.ok("logs", job)
        return (seen["gpu_memory_used_bytes"] or 0) > 10 * GIB and seen

    until(is_measured, "its memory counts as the job's")
    log = user.ok("logs", job)
    assert f"{job} {10 * GIB}\n" in log and re.findall(r"^on (\S+)", log, re.M) == [uuids[3], uuids[5]] * 2
    (pid,) = map(int, subprocess.check_output(["pgrep", "-f", "^testjob --alloc 5G"]).split())
    until(lambda: pid in user.json("show", job)["pids"], "its processes are the job's")
    user.kill_daemon()
    colleague = user.node.user()
    for viewer, kind in ((user, "job"), (colleague, "claim")):
        until(lambda v=viewer, k=kind: [o["kind"] for o in v.json("gpus")[3]["owners"]] == [k], "it is charged once")
        assert viewer.json("gpus")[3]["memory"]["available_bytes"] > 68 * GIB
    user.ok("cancel", job)
    assert not Path(f"/proc/{pid}/fd/0").exists() and not engine.containers()
    assert user.json("show", job)["state"] == "cancelled"

    # A line of a sweep, with the image's own user, which under docker is root and not ours to signal.
    (user.home / "sweep").write_text(shlex.join(map(str, engine.command("sh", "-c", STUBBORN))))
    job = user.submit("--from", "sweep", "--grace", "1s")
    until(lambda: len(sleepers()) == 2, "it runs")
    user.ok("cancel", job)
    assert not sleepers() and not engine.containers()

    done = user.run("run", "--", *engine.command("sh", "-c", "echo out; exit 7"))
    assert (done.returncode, done.stdout) == (7, "out\n") and "gpuyard" not in done.stderr, done


@pytest.mark.parametrize("engine", ["docker", "podman"], indirect=True)
def test_a_container_is_signalled_once_is_moved_and_never_outlives_its_job(engine):
    user = engine.user
    counting = "trap 'echo signalled' USR1; echo ready; while :; do sleep 0.1; done"
    job = user.submit("--signal", "USR1", "--grace", "2s", "--", *engine.command("sh", "-c", counting))
    until(lambda: "ready" in user.ok("logs", job), "it runs")
    user.ok("cancel", job)
    assert user.ok("logs", job).count("signalled") == 1 and not engine.containers()

    command = engine.command("testjob", "--train", "/work/steps", options=engine.as_owner())
    job = user.submit("--move", "restart", "--signal", "USR1", "--pin", "1,6", "--", *command)
    until(lambda: "from step 0" in user.ok("logs", job), "it trains")
    user.ok("move", job)
    log = until(lambda: (log := user.ok("logs", job)).count("from step") == 2 and log, "it goes on")
    assert f"from step {re.search(r'saved step (.+)', log)[1]}\n" in log and len(set(re.findall(r"on \S+-", log))) == 2
    user.ok("cancel", job)

    detached = engine.command("sh", "-c", STUBBORN, options=["-d"])
    refused = user.run("run", "--", *detached)
    assert refused.returncode == 125 and "leave out -d" in refused.stderr
    script = f"true; gpuyard container -- {shlex.join(map(str, detached))}"
    ended = user.run("run", "--grace", "1s", "--", "sh", "-c", script)
    assert "still running" in ended.stderr and not sleepers() and not engine.containers(), ended


@pytest.mark.parametrize("name", ["docker", "podman"])
def test_every_option_that_takes_no_value_is_known_to_take_none(name, user):
    require(shutil.which(name), f"needs {name}")
    (user.node.folder / "bin" / name).write_text('#!/bin/sh\necho "$@"')
    (user.node.folder / "bin" / name).chmod(0o755)
    listing = subprocess.check_output([name, "run", "--help"], text=True)
    switches = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)  ", listing, re.M)) - {"--detach"}
    assert "--rm" in switches
    for switch in switches:
        assert user.ok("run", "--", name, "run", switch, "image", "word").endswith(" image word\n"), switch
