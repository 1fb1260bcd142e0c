"""Servers with a real sshd each, in namespaces of their own, and a laptop with no GPU."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from rig import Node, User, until
from sandbox import network_of

UID = 60011


class Server:
    """The user `me` has another home on each, and finds gpuyard and the driver only through their profile."""

    def __init__(self, lab, name, number, gpus):
        self.name, self.address, self.lab = name, f"10.9.{number}.2", lab
        folder = lab.folder / name
        folder.mkdir()
        shutil.copytree(lab.folder / "bin", folder / "bin", copy_function=os.link)
        self.node = Node(folder, gpus)
        home = folder / "home0"
        people = Path("/etc/passwd").read_text() + f"me:*:{UID}:{UID}::{home}:/bin/bash\n"
        (folder / "passwd").write_text(people)
        setup = f"""hostname host-{name} && ip link set lo up && mount --bind {folder}/passwd /etc/passwd &&
            mount -t tmpfs -o mode=700 none {lab.laptop.home} &&
            mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd"""
        self.prefix = self.node.namespace("--mount", "--net", "--uts", setup=setup)
        self.user = self.node.user(UID, self.prefix)
        profile = f"echo Welcome; export PATH={folder}/bin:$PATH LD_LIBRARY_PATH={self.node.driver} PLACE={name}\n"
        (home / ".profile").write_text(profile)
        lab.laptop.shell(
            f"ip link add to-{name} type veth peer name eth0 netns {self.prefix[2]} && "
            f"ip address add 10.9.{number}.1/24 dev to-{name} && ip link set to-{name} up"
        )
        self.as_root(f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up")
        settings = f"-o AuthorizedKeysFile={lab.folder}/key.pub -o StrictModes=no -o UsePAM=no -o PidFile=none"
        command = ["/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", lab.folder / "host_key", *settings.split()]
        self.node.processes.append(subprocess.Popen([*self.prefix, *command]))
        until(lambda: ":22" in self.as_root("ss -Htln"), "sshd listens")

    def as_root(self, script):
        return subprocess.check_output([*self.prefix, "sh", "-c", script], text=True)

    def set_link(self, state):
        """While it is down, packets vanish."""
        self.as_root(f"ip link set eth0 {state}")

    def drop_connections(self):
        subprocess.run(["pkill", "-KILL", "--ns", self.prefix[2], "--nslist", "net", "-f", "^sshd.*: me"])

    def clean_up(self):
        """A command whose link has just dropped may yet start a daemon, which would write while its home is removed."""
        kill = ["pkill", "-KILL", "--ns", self.prefix[2], "--nslist", "net"]
        subprocess.run([*kill, "-x", "sshd"])
        self.node.clean_up_users()
        until(lambda: subprocess.run([*kill, f"--uid={UID}"]).returncode == 1, "the user's processes are gone")
        self.node.clean_up()

    def wrap_program(self, script):
        """The script takes gpuyard's place, and has the real one as $real."""
        program = self.node.folder / "bin/gpuyard"
        program.unlink()
        program.write_text(f'#!/bin/sh\nreal={self.lab.folder}/bin/gpuyard\n{script}\nexec "$real" "$@"\n')
        program.chmod(0o755)


class Lab:
    def __init__(self, node, gpus):
        self.folder = node.folder
        self.laptop = User(node, node.folder / "laptop", None, node.namespace("--net", setup="ip link set lo up"), ())
        node.users.append(self.laptop)
        del self.laptop.environment["LD_LIBRARY_PATH"]
        for key in ("key", "host_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key], check=True)
        self.servers = {}
        for number, (name, count) in enumerate(gpus.items()):
            self.servers[name] = Server(self, name, number, count)
        (self.folder / "known_hosts").write_text("10.9.* " + (self.folder / "host_key.pub").read_text())
        self.configure_ssh("")
        (self.laptop.home / ".config/gpuyard").mkdir(parents=True)
        self.ssh = ["ssh", "-F", str(self.folder / "ssh_config")]
        settings = f"[servers]\nnames = {json.dumps(list(gpus))}\nssh = {json.dumps(self.ssh)}\n"
        (self.laptop.home / ".config/gpuyard/config.toml").write_text(settings)

    def __getitem__(self, name):
        return self.servers[name]

    def laptops_network(self):
        return network_of(self.laptop.prefix[2])

    def configure_ssh(self, first):
        hosts = "".join(f"Host {name}\n HostName {server.address}\n" for name, server in self.servers.items())
        common = f"User me\nIdentityFile {self.folder}/key\nUserKnownHostsFile {self.folder}/known_hosts\n"
        (self.folder / "ssh_config").write_text(f"{first}\n{hosts}Host *\n{common}")

    def clean_up(self):
        subprocess.run(["pkill", "--ns", self.laptop.prefix[2], "--nslist", "net", "^ssh"])
        for server in self.servers.values():
            server.clean_up()
