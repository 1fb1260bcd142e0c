"""Other users, other hosts, containers and full disks, made for real."""

import os
import sys

import pytest
from rig import GIB, until

pytestmark = pytest.mark.usefixtures("root")


def test_another_user_can_neither_use_a_daemon_nor_read_its_environments(node):
    owner, other = node.user(61001), node.user(61002)
    owner.home.chmod(0o755)
    owner.environment |= {"GPUYARD_HOME": str(owner.home), "TOKEN": "hunter2"}
    owner.ok("wait", owner.submit("--", "printenv", "TOKEN"))
    assert owner.execute("grep", "-rl", "hunter2", owner.home).stdout
    assert not other.execute("grep", "-rl", "hunter2", owner.home).stdout
    other.environment["GPUYARD_HOME"] = str(owner.home)
    assert "Permission denied" in other.run("ps").stderr

    # File modes don't stop root; the daemon's own check does.
    connect = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); print(s.recv(200))"
    assert (
        "only the user who started it"
        in node.user().execute(sys.executable, "-c", connect, owner.home / "gpuyard.sock").stdout
    )


@pytest.mark.parametrize("variable", ["HOME", "GPUYARD_HOME"])
def test_two_servers_share_a_home(node, variable):
    here, there = node.user(), node.user(prefix=node.namespace("--uts", setup="hostname elsewhere"))
    here.environment[variable] = there.environment[variable] = str(here.home)
    assert [user.submit("--name", name, "--", "sleep", 600) for user, name in [(here, "a"), (there, "b")]] == [1, 1]
    there.ok("daemon", "stop")
    assert [job["name"] for user in (here, there) for job in user.json("ps")] == ["a", "b"]


def test_in_a_container_a_host_pid_that_matches_ours_is_nobody(node):
    user = node.user(prefix=node.namespace("--pid", "--mount", "--mount-proc"))
    job = user.submit("--mem", "10G", "--", "sh", "-c", "echo $$; exec sleep 600")
    pid = int(until(lambda: user.ok("logs", job), "it has started"))
    gpus = node.description()["gpus"]
    gpus[1]["processes"] = [{"pid": pid, "bytes": 30 * GIB}]
    node.edit(gpus=gpus)
    assert [(owner["kind"], owner["used_bytes"]) for owner in user.json("gpus")[1]["owners"]] == [("unknown", 30 * GIB)]
    assert user.json("show", job)["warnings"] == []


def test_cancel_works_where_proc_belongs_to_the_outer_namespace(node):
    user = node.user(prefix=node.namespace("--pid"))
    job = user.submit("--", "sh", "-c", "setsid testjob --alloc 1G --hold 1h & wait")
    until(lambda: user.ok("logs", job), "it has allocated")
    user.ok("cancel", job)
    assert user.json("gpus")[0]["memory"]["used_bytes"] == 0


def test_run_works_from_a_container_to_a_daemon_outside(node, user):
    user.ok("ps")
    inside = node.user(prefix=node.namespace("--pid", "--mount", "--mount-proc"))
    inside.environment["HOME"] = str(user.home)
    client = inside.start("gpuyard", "run", "--", "sh", "-c", "touch started; exec sleep 600")
    until((inside.home / "started").exists, "it has started")
    user.kill_daemon()
    user.ok("cancel", 1)
    assert client.wait(60) == 143


def test_a_confined_shell_numbers_only_the_devices_that_it_can_open(node):
    def seeing(*minors):
        nodes = " ".join(f"/dev/nvidia{minor}" for minor in ("ctl", *minors))
        setup = f"mount -t tmpfs none /dev && mknod -m 666 /dev/null c 1 3 && touch {nodes}"
        return node.user(prefix=node.namespace("--mount", setup=setup))

    login, allocation = seeing(*range(8)), seeing(node.minors()[4], node.minors()[6])
    login.ok("ps")
    allocation.environment |= {"HOME": str(login.home), "CUDA_VISIBLE_DEVICES": "1"}
    show = ["--", "printenv", "CUDA_VISIBLE_DEVICES"]
    assert allocation.ok("run", *show) == "1\n"
    assert allocation.ok("logs", "-f", allocation.submit(*show)) == "6\n"
    assert [job["gpus"] for job in login.json("ps", "--all")] == [[6], [6]]


def test_after_a_reboot_a_running_job_is_lost_and_the_queue_goes_on(node):
    before = node.user(prefix=node.namespace("--pid", "--mount", "--mount-proc"))
    script = "echo $GPUYARD_JOB_ID >> ran; [ $GPUYARD_RESTART_COUNT = 1 ] || sleep 600"
    lost, retried = (before.submit("--gpus", 4, "--retries", retries, "--", "sh", "-c", script) for retries in (0, 1))
    queued = before.submit("--", "true")
    ran = before.home / "ran"
    until(lambda: ran.exists() and len(ran.read_text().split()) == 2, "both run")
    node.processes[0].kill()
    until(lambda: before.run("--version").returncode != 0, "the machine is down")
    # As a power cut may leave them.
    for record in before.home.glob(".local/state/gpuyard/hosts/*/attempts/*"):
        if record.is_file():
            os.truncate(record, 0)

    (node.folder / "boot_id").write_text("another\n")
    after = node.user(
        prefix=node.namespace("--mount", setup=f"mount --bind {node.folder}/boot_id /proc/sys/kernel/random/boot_id")
    )
    after.environment["HOME"] = str(before.home)
    after.ok("wait", retried, queued)
    assert "machine restarted" in after.reaches(lost, "lost")["reason"]
    assert sorted(ran.read_text().split()) == ["1", "2", "2"]


def test_a_claim_that_a_full_disk_refused_is_published_later(node):
    shared = node.folder / "shared"
    shared.mkdir()
    inside = node.namespace("--mount", setup=f"mount -t tmpfs -o size=64k none {shared}")
    first, second = users = node.user(prefix=inside), node.user(prefix=inside)
    for user in users:
        user.environment["GPUYARD_HOME"] = str(user.home)
        (user.home / "config.toml").write_text(f'[gpus]\nclaims_dir = "{shared}/claims"\n')
    first.execute("dd", "if=/dev/zero", f"of={shared}/filler")
    first.reaches(first.submit("--", "sleep", 600), "running")
    assert "may pick the same GPUs" in first.ok("daemon", "status")
    first.execute("rm", shared / "filler")
    until(lambda: second.json("gpus")[0]["owners"], "the colleague sees the claim")


@pytest.mark.parametrize("restart", [False, True], ids=["same daemon", "daemon killed meanwhile"])
def test_a_full_disk_refuses_new_jobs_and_damages_nothing(node, restart):
    disk = node.folder / "disk"
    disk.mkdir()
    user = node.user(prefix=node.namespace("--mount", setup=f"mount -t tmpfs -o size=4m none {disk}"))
    user.environment["GPUYARD_HOME"] = str(disk)
    script = "echo before; until [ -e go ]; do sleep 0.02; done; seq 100000; exit 7"
    noisy, cancelled = user.submit("--gpus", 7, "--", "sh", "-c", script), user.submit("--", "sleep", 600)
    queued = user.submit("--gpus", 2, "--", "sh", "-c", "echo once >> ran")
    until(lambda: user.ok("logs", noisy), "it has started")
    assert "No space" in user.execute("dd", "if=/dev/zero", f"of={disk}/filler").stderr

    refused = user.run("submit", "--", "true")
    assert (refused.returncode, refused.stdout) == (1, "") and "is full" in refused.stderr
    assert user.run("doctor").returncode == 1
    (user.home / "go").touch()
    assert user.reaches(noisy, "failed")["exit_code"] == 7
    user.ok("cancel", cancelled)
    until(lambda: "full" in (user.json("show", queued)["reason"] or ""), "the queued job says why it waits")
    if restart:
        user.kill_daemon()
        assert user.json("show", noisy)["exit_code"] == 7

    user.execute("rm", disk / "filler")
    user.ok("wait", queued, user.submit("--", "true"))
    user.kill_daemon()
    jobs = [(job["state"], job["exit_code"]) for job in user.json("ps", "--all")]
    assert jobs == [("failed", 7), ("cancelled", 143), ("succeeded", 0), ("succeeded", 0)]
    assert user.ok("logs", noisy).startswith("before\n") and (user.home / "ran").read_text() == "once\n"
