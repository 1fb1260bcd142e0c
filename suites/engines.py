"""Real container engines for a stand-in node, each in namespaces of its own.

NVIDIA's container toolkit needs a real driver, so what it would do is done here: a CDI file, and docker's hook.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from rig import BUILD, SCRIPTS, until

UID = 23_001
PRIVATE = ("/run", "/var/lib", "/var/tmp", "/opt")


def make_root(folder):
    """A shell and `testjob`, with what that links to."""
    testjob = BUILD / "testjob"
    needed = subprocess.check_output(["ldd", testjob], text=True)
    for library in re.findall(r"(/\S+) \(0x", needed):
        (folder / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, folder / library[1:])
    for name in ("bin", "dev", "etc", "proc", "sys", "tmp", "driver", "work"):
        (folder / name).mkdir(exist_ok=True)
    shutil.copy(testjob, folder / "bin")
    shutil.copy(shutil.which("busybox"), folder / "bin")
    for name in ("sh", "sleep", "env", "cat", "true"):
        (folder / "bin" / name).symlink_to("busybox")
    return folder


def sandbox(node):
    """The prefix that enters it. Nothing that an engine sets up there reaches the machine."""
    etc = node.folder / "etc"
    for name in ("upper/cdi", "upper/containers", "work"):
        (etc / name).mkdir(parents=True)
    minors = dict(zip((gpu["uuid"] for gpu in node.description()["gpus"]), node.minors(), strict=True))
    (node.folder / "gpus.json").write_text(json.dumps(minors))

    def device(name, numbers):
        mounts = [{"hostPath": "/dev/null", "containerPath": f"/dev/nvidia{n}", "options": ["bind"]} for n in numbers]
        return {"name": name, "containerEdits": {"mounts": mounts}}

    devices = [device(uuid, [minor]) for uuid, minor in minors.items()] + [device("all", minors.values())]
    files = {
        "cdi/nvidia.json": json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}),
        "passwd": Path("/etc/passwd").read_text() + f"researcher:x:{UID}:{UID}::/:/bin/sh\n",
        "group": Path("/etc/group").read_text() + f"researcher:x:{UID}:\n",
        # crun refuses a machine that has both kinds of cgroups.
        "containers/containers.conf": '[engine]\nruntime = "runc"\n',
        "subuid": "researcher:300000:65536\n",
        "subgid": "researcher:300000:65536\n",
    }
    for name, text in files.items():
        (etc / "upper" / name).write_text(text)
    steps = [f"mount -t tmpfs tmpfs {folder}" for folder in PRIVATE]
    steps += [f"mount -t overlay -o lowerdir=/etc,upperdir={etc}/upper,workdir={etc}/work overlay /etc"]
    steps += ["mount --make-rshared /"]
    return node.namespace("--mount", "--net", setup=" && ".join(steps))


def start_dockerd(node, prefix):
    hook = node.folder / "bin" / "nvidia-container-runtime-hook"
    hook.write_text(f"#!/bin/sh\nexec {sys.executable} {SCRIPTS / 'docker_hook.py'} {node.folder / 'gpus.json'}\n")
    hook.chmod(0o755)
    socket = node.folder / "docker.sock"
    options = f"--host unix://{socket} --group {UID} --storage-driver vfs --cgroup-parent {node.folder.name}"
    options += " --bridge none --iptables=false --ip-forward=false --oom-score-adjust 0"
    # It would raise the machine's limits on keys.
    script = f"mount --bind -o ro /proc/sys/kernel/keys /proc/sys/kernel/keys && exec dockerd {options}"
    environment = {"PATH": f"{hook.parent}:/usr/sbin:/usr/bin:/sbin:/bin"}
    with (node.folder / "dockerd.log").open("w") as log:
        daemon = subprocess.Popen([*prefix, "sh", "-c", script], env=environment, stdout=log, stderr=log)

    def answers():
        assert daemon.poll() is None, (node.folder / "dockerd.log").read_text()
        return subprocess.run(["docker", "-H", f"unix://{socket}", "ps"], capture_output=True).returncode == 0

    until(answers, "dockerd answers")
    return daemon, f"unix://{socket}"


def remove_cgroups(name):
    # Other tests' cgroups come and go meanwhile, which `rglob` doesn't survive.
    for found in [Path(folder, name) for folder, below, _ in os.walk("/sys/fs/cgroup") if name in below]:
        subprocess.run(["find", found, "-depth", "-type", "d", "-exec", "rmdir", "{}", "+"], check=False)
