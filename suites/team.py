"""A system service in its real place, on a machine of its own as far as mounts go, with real uids."""

import contextlib
import signal
import subprocess
from pathlib import Path

from rig import until

ADMINS, LAB = 61000, 61001
NAMES = {"alice": 60001, "bob": 60002, "carol": 60003, "=1+1": 60004}


class Team:
    """Alice and Bob are in the group `lab`, and Carol is an admin."""

    def __init__(self, node):
        self.node = node
        etc = node.folder / "etc"
        (etc / "gpuyard").mkdir(parents=True)
        people = "".join(f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in NAMES.items())
        (etc / "passwd").write_text(Path("/etc/passwd").read_text() + people)
        (etc / "group").write_text(Path("/etc/group").read_text() + f"yard:x:{ADMINS}:\nlab:x:{LAB}:\n")
        # The GPUs' files have the numbers of harmless devices: zero, full and random.
        setup = f"""mount -t tmpfs -o mode=755 none /var/lib && mkdir /var/lib/etc /var/lib/work /var/lib/dev &&
            cp -r {etc}/. /var/lib/etc &&
            mount -t overlay -o lowerdir=/etc,upperdir=/var/lib/etc,workdir=/var/lib/work none /etc &&
            cd /var/lib/dev && cp -a /dev/null /dev/urandom /dev/tty /dev/fd /dev/stdin /dev/stdout /dev/stderr . &&
            mkdir -m 1777 shm && mknod -m 666 nvidiactl c 1 3 && mknod -m 666 nvidia0 c 1 5 &&
            mknod -m 666 nvidia1 c 1 7 && mknod -m 666 nvidia2 c 1 8 && mount --bind . /dev"""
        self.prefix = node.namespace("--mount", setup=setup)
        node.edit(gpus=node.description()["gpus"][:3])
        self.root = self.person(None)
        self.alice, self.bob = self.person(NAMES["alice"], LAB, 44), self.person(NAMES["bob"], LAB)
        self.carol = self.person(NAMES["carol"], ADMINS)
        self.service = None
        self.configure("")

    def person(self, uid, *groups):
        user = self.node.user(uid, self.prefix, groups)
        user.environment["STANDIN_DEVICE_FILES"] = "/dev"
        return user

    def configure(self, text):
        script = 'printf %s "$0" > /etc/gpuyard/draft && mv /etc/gpuyard/draft /etc/gpuyard/config.toml'
        self.root.shell(script, f'service.admin_group = "yard"\n{text}')

    def start(self, *wrapper):
        self.service = self.root.start(*wrapper, "env", "ROOTS_SECRET=1", "gpuyard", "daemon", "run", "--system")
        until(lambda: '"system": true' in self.root.run("daemon", "status", "--json").stdout, "the service answers")

    def stop(self, how=signal.SIGTERM):
        self.service.send_signal(how)
        self.service.wait()

    def folder_of(self, user):
        return f"/var/lib/gpuyard/system/users/{user.uid}"

    def clean_up(self):
        if self.service and self.service.poll() is None:
            with contextlib.suppress(AssertionError, subprocess.TimeoutExpired):
                if ids := [job["id"] for job in self.root.json("ps")]:
                    self.root.ok("cancel", *ids)
            self.stop()
        for user in self.node.users:
            user.environment["GPUYARD_OWN"] = "1"
