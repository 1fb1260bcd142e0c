"""What packaging/build makes, and the library, each used from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import require
from rig import BUILD, REPOSITORY, SCRIPTS, until
from sandbox import Confined

MAIN_JOB = ["run", "--mem", "20G", "--"]


def built(suffix):
    found = list((BUILD.parent / "packages").glob(f"*.{suffix}"))
    require(found, "needs packaging/build to have been run")
    return found[0]


@pytest.fixture
def server(node, root):
    """Root, on a bare Debian that runs systemd."""
    require(os.environ.get("DEBIAN_ROOT"), "needs DEBIAN_ROOT, a folder that debootstrap has filled")
    shutil.copy(built("deb"), node.folder / "gpuyard.deb")
    (node.folder / "bin/gpuyard").unlink()
    machine = Confined(
        "--net", "--uts", "--ipc", "bash", SCRIPTS / "systemd.sh", os.environ["DEBIAN_ROOT"], node.folder
    )
    try:
        admin = node.user(prefix=machine.prefix("--cgroup", "--uts", "--net"))
        admin.environment = {"PATH": f"/usr/sbin:/usr/bin:{node.folder}/bin"}
        comm = ["cat", "/proc/1/comm", "/old"]
        until(lambda: admin.execute(*comm).stdout == "systemd\n", "it has its own root")
        until(lambda: admin.execute("systemctl", "is-system-running").stdout == "running\n", "it has booted")
        admin.shell(f"echo {node.driver} > /etc/ld.so.conf.d/gpu.conf && ldconfig && useradd -u 60001 alice")
        admin.alice = node.user(60001, machine.prefix("--cgroup", "--uts", "--net"))
        yield admin
    finally:
        node.users.clear()
        machine.clean_up()


def test_the_debian_package_serves_a_team_through_an_upgrade_and_leaves_nothing(server):
    alice, install = server.alice, f"dpkg --install {server.node.folder}/gpuyard.deb"
    server.shell(install)
    assert alice.ok(*MAIN_JOB, "testjob", "--alloc", "19G").startswith("on ")
    before = alice.json("daemon", "status")
    assert before["system"] and server.shell("systemctl is-enabled gpuyard") == "enabled\n"
    assert "\\-\\-mem" in server.shell("zcat /usr/share/man/man1/gpuyard-run.1.gz")
    complete = ". /usr/share/bash-completion/completions/gpuyard; COMP_WORDS=(gpuyard su) COMP_CWORD=1"
    assert server.execute("bash", "-c", f"{complete}; _gpuyard gpuyard su; echo ${{COMPREPLY[@]}}").stdout.split() == [
        "submit",
        "suspend",
    ]

    modules = server.shell(
        "cd /usr/lib/python3/dist-packages && ls gpuyard/py.typed hydra_plugins/* */entry_points.txt"
    )
    assert "gpuyard_launcher.py" in modules
    # As Python would leave it, for the purge below.
    server.shell("cd /usr/lib/python3/dist-packages/gpuyard && mkdir __pycache__ && touch __pycache__/_jobs.pyc")

    # Every setting that the config shows is a real one.
    server.shell(r"sed -i -E 's/^# (\[|\w+ = )/\1/' /etc/gpuyard/config.toml && groupadd vision")
    edited = server.shell("cat /etc/gpuyard/config.toml")
    assert "\nmax_time = " in edited and "\n[exporter]" in edited
    job = alice.submit("--", "sh", "-c", "echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 7")
    until(lambda: alice.ok("logs", job), "it has started")
    server.shell(install)
    assert alice.json("daemon", "status")["pid"] != before["pid"]
    assert server.shell("cat /etc/gpuyard/config.toml") == edited
    (alice.home / "go").touch()
    assert (alice.reaches(job, "failed")["exit_code"], alice.ok("logs", job)) == (7, "before\nafter\n")

    server.shell("dpkg --remove gpuyard && ! systemctl is-active gpuyard")
    server.shell(install)
    assert alice.json("show", job)["exit_code"] == 7
    server.shell("dpkg --purge gpuyard")
    assert server.shell("find /etc /usr /var -name '*gpuyard*'") == ""
    assert "gpuyard" not in server.shell("ls /run")


def test_systemctl_returns_once_the_service_answers_and_fails_if_it_cannot_start(server):
    server.shell(f"dpkg --install {server.node.folder}/gpuyard.deb")
    server.shell("for _ in 1 2 3; do systemctl restart gpuyard && gpuyard daemon status || exit; done")
    server.shell("systemctl reset-failed && echo 'no such = setting' >> /etc/gpuyard/config.toml")
    refused = server.execute("systemctl", "restart", "gpuyard")
    assert refused.returncode == 1 and "exited with error code" in refused.stderr, refused


def start_logind(server):
    server.shell("mkdir /etc/systemd/logind.conf.d")
    server.shell(r"printf '[Login]\nUserStopDelaySec=0\n' > /etc/systemd/logind.conf.d/quick.conf")
    server.shell("systemctl start dbus systemd-logind")


def log_in_and_out(server, script="true"):
    server.shell('runuser --login alice --command "$0"', f"[ -e /run/systemd/users/60001 ] && {script}")


def wait_until_logind_forgets_alice(server):
    until(lambda: server.execute("test", "-e", "/run/systemd/users/60001").returncode, "logind is done with her")


def logout_finding(user):
    return next(found for found in json.loads(user.run("doctor", "--json").stdout) if found["check"] == "logout")


@pytest.mark.parametrize("way", ["package", "by hand"])
def test_a_real_logout_leaves_the_shared_memory_of_the_services_jobs(server, way):
    alice, folder = server.alice, server.node.folder
    start_logind(server)
    log_in_and_out(server, "touch /dev/shm/before")
    wait_until_logind_forgets_alice(server)
    assert server.shell("ls /dev/shm") == ""

    if way == "package":
        server.shell(f"dpkg --install {folder}/gpuyard.deb")
    else:
        shutil.copy(BUILD / "gpuyard", folder)
        shutil.copy(REPOSITORY / "deploy/gpuyard.service", folder)
        server.shell(f"cp {folder}/gpuyard /usr/bin && cp {folder}/gpuyard.service /etc/systemd/system")
        server.shell("systemctl start gpuyard")
    job = alice.submit(
        "--", "sh", "-c", "echo batch > /dev/shm/job; until [ -e go ]; do sleep 0.05; done; cat /dev/shm/job"
    )
    until(lambda: "job" in server.shell("ls /dev/shm").split(), "it has shared memory")
    log_in_and_out(server)
    wait_until_logind_forgets_alice(server)
    (alice.home / "go").touch()
    assert alice.run("wait", job).returncode == 0 and alice.ok("logs", job) == "batch\n"
    assert logout_finding(alice)["level"] == "ok"

    server.shell(r"printf '[Login]\nRemoveIPC=yes\n' > /etc/systemd/logind.conf.d/site.conf")
    assert logout_finding(alice)["level"] == "problem"


def test_a_users_own_daemon_keeps_its_login_alive_and_doctor_knows_one_that_is_in_none(server):
    alice = server.alice
    shutil.copy(BUILD / "gpuyard", server.node.folder / "bin")
    start_logind(server)
    assert "loginctl enable-linger alice" in logout_finding(alice)["fix"]

    gpuyard = f"HOME={alice.home} {server.node.folder}/bin/gpuyard"
    log_in_and_out(server, f"touch /dev/shm/job && {gpuyard} submit -- sleep 600")
    until(lambda: server.shell("loginctl show-user alice --property State") == "State=closing\n", "she has left")
    assert logout_finding(alice)["level"] == "ok" and "job" in server.shell("ls /dev/shm").split()
    alice.ok("cancel", 1)
    alice.ok("daemon", "stop")
    wait_until_logind_forgets_alice(server)
    assert server.shell("ls /dev/shm") == ""


def test_the_wheel_needs_no_root_and_a_glibc_that_the_manual_names(user):
    wheel = built("whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", user.home / "env"], check=True)
    subprocess.run([sys.executable, "-m", "pip", "--python", user.home / "env", "install", wheel], check=True)
    (user.node.folder / "bin/gpuyard").unlink()
    user.environment["PATH"] += f":{user.home}/env/bin"
    assert user.ok(*MAIN_JOB, "testjob", "--alloc", "19G").startswith("on ")
    assert (
        user.shell('env/bin/python -c "$0"', "import gpuyard; print(gpuyard.Executor().submit(lambda: 7).result())")
        == "7\n"
    )
    [notice] = (user.home / "env").glob("lib/*/site-packages/gpuyard-*/licenses/NOTICE")
    assert "nvml-wrapper" in notice.read_text()
    major, minor = re.search(r"manylinux_(\d+)_(\d+)", wheel.name).groups()
    assert f"glibc {major}.{minor}" in (REPOSITORY / "docs/install.md").read_text()


def test_a_program_that_uses_only_the_library_builds_without_the_terminal_or_kubernetes(tmp_path):
    dependency = f'gpuyard = {{ path = "{REPOSITORY}/crates/gpuyard", default-features = false }}'
    (tmp_path / "Cargo.toml").write_text(f'[package]\nname = "mine"\nedition = "2024"\n[dependencies]\n{dependency}')
    (tmp_path / "src").mkdir()
    (tmp_path / "src/main.rs").write_text('fn main() { println!("{:?}", gpuyard::discover()) }')
    shutil.copy(REPOSITORY / "Cargo.lock", tmp_path)
    subprocess.run(["cargo", "check", "--quiet", f"--target-dir={REPOSITORY}/target"], cwd=tmp_path, check=True)
    crates = set(re.findall(r'name = "(.*)"', (tmp_path / "Cargo.lock").read_text()))
    assert "nvml-wrapper" in crates and not crates & {"ratatui", "crossterm", "kube", "tokio", "clap", "rusqlite"}
