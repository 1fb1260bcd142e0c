"""Namespaces for servers that listen on fixed ports, or that would change the machine."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

from rig import until

NEW_NETWORK = 0x40000000


@contextlib.contextmanager
def own_network(*addresses):
    """This thread is in it meanwhile, and so is whatever it starts."""
    libc, outside = ctypes.CDLL(None), os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    assert libc.unshare(NEW_NETWORK) == 0
    try:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        for address in addresses:
            subprocess.run(["ip", "address", "add", address, "dev", "lo"], check=True)
        yield
    finally:
        assert libc.setns(outside, NEW_NETWORK) == 0
        os.close(outside)


@contextlib.contextmanager
def network_of(pid):
    """The same for another process's."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outside, open(f"/proc/{pid}/ns/net") as inside:
        assert libc.setns(inside.fileno(), NEW_NETWORK) == 0
        try:
            yield
        finally:
            assert libc.setns(outside.fileno(), NEW_NETWORK) == 0


def own_cgroups(name):
    """A new one below this process's, in each hierarchy."""
    made = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        hierarchy = Path("/sys/fs/cgroup", controllers.removeprefix("name="))
        if (parent := hierarchy / path[1:]).joinpath("cgroup.procs").exists():
            (parent / name).mkdir()
            made.append(parent / name)
            for file in ("cpuset.cpus", "cpuset.mems") if controllers == "cpuset" else ():
                (parent / name / file).write_text((parent / file).read_text())
    return made


class Confined:
    """The first process of new mount, pid and cgroup namespaces. `arguments` may begin with more flags of `unshare`."""

    def __init__(self, *arguments, **options):
        self.cgroups = own_cgroups(f"confined-{os.getpid()}")
        join = "".join(f"echo 0 > {cgroup}/cgroup.procs && " for cgroup in self.cgroups)
        script = f'{join} exec unshare --mount --pid --cgroup --fork --kill-child "$@"'
        self.process = subprocess.Popen(["sh", "-c", script, "sh", *arguments], **options)

    def prefix(self, *flags):
        """Runs a command inside."""
        find = ["pgrep", "-P", str(self.process.pid)]
        first = until(lambda: subprocess.run(find, capture_output=True, text=True).stdout.strip(), "it has started")
        return ["nsenter", "--target", first, "--mount", "--pid", *flags]

    def clean_up(self):
        self.process.kill()
        self.process.wait()

        def are_gone():
            for cgroup in self.cgroups:
                for folder, _, _ in os.walk(cgroup, topdown=False):
                    with contextlib.suppress(OSError):
                        os.rmdir(folder)
            return not any(cgroup.exists() for cgroup in self.cgroups)

        until(are_gone, "its cgroups are gone")
