"""The tests' end of `puppet.py`."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

from rig import until

# What a context takes on the stand-in.
CONTEXT = 700 << 20


def guard_always(user):
    (user.home / ".config/gpuyard").mkdir(parents=True)
    (user.home / ".config/gpuyard/config.toml").write_text('jobs.guard = "always"')


def keep_gpus(node, count):
    """Nothing on them is reserved, so bookings of 80G in all leave no room to grow into."""
    node.edit(gpus=[gpu | {"reserved_bytes": 0} for gpu in node.description()["gpus"][:count]])


class Process:
    """It has the methods of `Hands`, whose tuples come back as lists."""

    def __init__(self, path):
        self.connection = socket.socket(socket.AF_UNIX)
        self.connection.settimeout(60)
        self.connection.connect(str(path))
        self.lines = self.connection.makefile()
        self.pid = self.answer()

    def send(self, method, *arguments):
        self.connection.sendall(json.dumps([method, *arguments]).encode() + b"\n")

    def answer(self):
        line = self.lines.readline()
        assert line, "the process has died"
        return json.loads(line)

    def __getattr__(self, method):
        return lambda *arguments: self.send(method, *arguments) or self.answer()

    def kill(self):
        """Returns once it is gone, with the answer that it had given, if any."""
        os.kill(self.pid, signal.SIGKILL)
        line = ""
        with contextlib.suppress(ConnectionResetError), self.connection, self.lines:
            line = self.lines.readline()
        deadline = time.monotonic() + 60
        while Path(f"/proc/{self.pid}").exists():
            assert time.monotonic() < deadline, "a killed process is still there"
            time.sleep(0.001)
        return json.loads(line or "null")


class Job:
    def __init__(self, user, *options):
        self.socket = user.home / f"puppet-{os.urandom(4).hex()}"
        self.id = user.submit(*options, "--", sys.executable, "-B", Path(__file__).with_name("puppet.py"), self.socket)
        until(self.socket.exists, f"job {self.id} listens", 30)

    def process(self):
        return Process(self.socket)

    def started(self):
        """A process with a context, which the guard has seen."""
        process = self.process()
        process.context = process.start()
        process.mem_info()
        return process
