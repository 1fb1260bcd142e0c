"""Stand-in nodes and their users, for the release build."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("GPUYARD_BUILD", REPOSITORY / "target" / "release"))
SCRIPTS = Path(__file__).resolve().parent / "scripts"
GIB = 1 << 30


def until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return result


class Node:
    def __init__(self, folder, gpus=8):
        self.folder = folder
        self.driver = folder / "driver"
        self.users = []
        self.processes = []
        subprocess.run([BUILD / "standin", self.driver, f"--gpus={gpus}"], check=True)

    def description(self):
        return json.loads((self.driver / "node.json").read_text())

    def minors(self):
        """The N of each GPU's /dev/nvidiaN, which by default is the next GPU's index."""
        gpus = self.description()["gpus"]
        return [gpu.get("minor", (index + 1) % len(gpus)) for index, gpu in enumerate(gpus)]

    def edit(self, **changes):
        (self.driver / "draft").write_text(json.dumps(self.description() | changes))
        (self.driver / "draft").rename(self.driver / "node.json")

    def user(self, uid=None, prefix=(), groups=()):
        self.users.append(User(self, self.folder / f"home{len(self.users)}", uid, prefix, groups))
        return self.users[-1]

    def namespace(self, *flags, setup="true"):
        """Makes namespaces, and returns the command prefix that enters them."""
        script = f"{setup} && echo ready && sleep infinity"
        command = ["unshare", *flags, "--fork", "--kill-child", "sh", "-c", script]
        holder = subprocess.Popen(command, stdout=subprocess.PIPE)
        self.processes.append(holder)
        assert holder.stdout.readline() == b"ready\n"
        inside = subprocess.check_output(["pgrep", "-P", str(holder.pid)], text=True).strip()
        return ["nsenter", "--target", inside, *(flag for flag in flags if flag != "--mount-proc")]

    def clean_up_users(self):
        while self.users:
            user = self.users.pop()
            with contextlib.suppress(AssertionError):
                if ids := [job["id"] for job in user.json("ps")]:
                    user.ok("cancel", *ids)
            user.run("daemon", "stop")

    def clean_up(self):
        self.clean_up_users()
        for process in self.processes:
            process.kill()
            process.wait()


class User:
    """Somebody with a home and no set-up."""

    def __init__(self, node, home, uid, prefix, groups=()):
        self.node = node
        self.home = home
        self.uid = uid
        home.mkdir(mode=0o700)
        self.prefix = [*prefix]
        if uid is not None:
            os.chown(home, uid, uid)
            membership = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
            self.prefix += ["setpriv", f"--reuid={uid}", f"--regid={uid}", membership]
        # Entering a mount namespace resets the folder.
        self.prefix += ["env", "--chdir", str(home)]
        path = f"{node.folder / 'bin'}:/usr/bin:/bin"
        self.environment = {"HOME": str(home), "PATH": path, "LD_LIBRARY_PATH": str(node.driver), "LANG": "C.UTF-8"}

    def start(self, *command, **options):
        process = subprocess.Popen([*self.prefix, *map(str, command)], env=self.environment, text=True, **options)
        self.node.processes.append(process)
        return process

    def execute(self, *command):
        command = [*self.prefix, *map(str, command)]
        return subprocess.run(command, env=self.environment, text=True, capture_output=True, timeout=400)

    def shell(self, script, *arguments):
        result = self.execute("sh", "-c", script, *arguments)
        assert result.returncode == 0, result
        return result.stdout

    def run(self, *arguments):
        return self.execute("gpuyard", *arguments)

    def ok(self, *arguments):
        result = self.run(*arguments)
        assert result.returncode == 0, result
        return result.stdout

    def fails(self, *arguments):
        result = self.run(*arguments)
        assert result.returncode != 0 and not result.stdout, result
        return result.stderr

    def json(self, *arguments):
        return json.loads(self.ok(*arguments, "--json"))

    def submit(self, *arguments):
        return int(self.ok("submit", *arguments))

    def prints(self, *arguments):
        """The output of a job that succeeds."""
        job = self.submit(*arguments)
        result = self.run("wait", job)
        assert result.returncode == 0, (result, self.run("logs", job))
        return self.ok("logs", job)

    def reaches(self, job, state):
        until(lambda: self.json("show", job)["state"] == state, f"job {job} is {state}")
        return self.json("show", job)

    def outsider(self, gpu, size):
        """A process that gpuyard knows nothing of. Returns once it has allocated."""
        command = ["env", f"CUDA_VISIBLE_DEVICES={gpu}", "testjob", "--alloc", size, "--hold", "1h"]
        process = self.start(*command, stdout=subprocess.PIPE)
        assert process.stdout.readline().startswith("on ")
        return process

    def kill_daemon(self):
        os.kill(self.json("daemon", "status")["pid"], signal.SIGKILL)
