"""The system service's hold on its jobs, under this machine's cgroups, and through restarts and maintenance."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from rig import until


def is_gone(pattern):
    return subprocess.run(["pgrep", "-f", pattern], stdout=subprocess.DEVNULL).returncode == 1


def uuids(team):
    return [gpu["uuid"][4:] for gpu in team.node.description()["gpus"]]


@pytest.mark.parametrize("verb", ["submit", "run"])
def test_a_job_is_fenced_onto_its_gpus_and_counts_them_from_zero(team, verb):
    script = """echo $CUDA_VISIBLE_DEVICES; testjob; CUDA_VISIBLE_DEVICES=0 testjob; env -u CUDA_VISIBLE_DEVICES testjob
        for n in 0 1 2; do (: < /dev/nvidia$n) 2>/dev/null && echo opens $n; done
        gpuyard run --pin 0 -- testjob"""
    arguments = ["--pin", "2", "--", "sh", "-c", script]
    said = team.alice.ok("run", *arguments) if verb == "run" else team.alice.prints(*arguments)
    # GPU 2's file is /dev/nvidia0.
    assert said.splitlines() == ["0", *[f"on {uuids(team)[2]}"] * 3, "opens 0", f"on {uuids(team)[0]}"]
    assert team.alice.json("daemon", "status")["problems"] == []


def test_without_a_fence_the_numbers_are_the_machines(team):
    script = ["--pin", "2", "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; testjob"]
    team.configure("service.fence = false")
    assert team.alice.prints(*script) == f"2\non {uuids(team)[2]}\n"
    team.configure("")
    team.root.shell("rm /dev/nvidia1")
    del team.alice.environment["STANDIN_DEVICE_FILES"]
    assert team.alice.prints(*script) == f"2\non {uuids(team)[2]}\n"
    assert "no device file /dev/nvidia1" in team.alice.ok("daemon", "status")


def test_moves_agree_with_the_fence(team):
    alice = team.alice
    assert "gpuyard doctor" in alice.fails("submit", "--move", "live", "--", "true")
    assert "moved there and back" in team.root.run("doctor").stdout
    for means in ("restart", "live"):
        job = alice.submit("--move", means, "--signal", "USR1", "--", "testjob", "--train", means)
        until(lambda job=job: "from step" in alice.ok("logs", job), "it trains")
        target = (alice.json("show", job)["gpus"][0] + 1) % 3
        alice.ok("move", job, "--to", target)
        owners = alice.json("gpus")[target]["owners"]
        assert [(owner["job"], bool(owner["used_bytes"])) for owner in owners] == [(job, True)]
        assert alice.json("show", job)["restarts"] == (means == "restart")
        alice.ok("cancel", job)


@pytest.mark.parametrize("verb", ["submit", "run"])
def test_a_job_cannot_leave_its_cgroup_or_outlive_its_end(team, verb):
    alice, folder = team.alice, team.folder_of(team.alice)
    marker = f"9{os.getpid()}"
    flee = f"""for door in $(find /sys/fs/cgroup -maxdepth 3 -name cgroup.procs); do echo $$ > $door; done 2>/dev/null
        cat /proc/self/cgroup > groups; cp /bin/sleep gpuyard-shim
        (setsid env -i ./gpuyard-shim {marker} >&- 2>&- &)"""
    alice.ok(verb, "--", "sh", "-c", flee)
    alice.ok("wait", 1)
    assert is_gone(f"gpuyard-shim {marker}")
    assert "/gpuyard-job-1-" in (alice.home / "groups").read_text()

    ended = '{"ended":{"exit_code":0,"cause":"exited","ended":18446744073709551615,"out_of_memory":false}}'
    forge = f"echo '{ended}' >> {folder}/attempts/$GPUYARD_ATTEMPT; kill -9 $PPID; exec sleep {marker}"
    alice.run(verb, "--", "sh", "-c", f"sleep 0.2; exec >&- 2>&-; {forge}")
    alice.run("wait", 2)
    assert is_gone(f"^sleep {marker}")

    deaf = f"trap '' TERM; kill -STOP $PPID; touch ready; exec sleep {marker}"
    alice.start("gpuyard", verb, "--grace", "1s", "--", "sh", "-c", deaf)
    until((alice.home / "ready").exists, "it has stopped its shim")
    team.carol.ok("cancel", 3)
    assert is_gone(f"^sleep {marker}") and "carol, an admin" in alice.json("show", 3)["reason"]
    token = (alice.home / "groups").read_text().split("gpuyard-job-")[1].split()[0]
    assert subprocess.check_output(["find", "/sys/fs/cgroup", "-name", f"gpuyard-job-{token}"]) == b""


def test_ram_is_a_limit_that_the_kernel_keeps(team):
    job = team.alice.submit("--ram", "30M", "--", "python3", "-c", "b'x' * (200 << 20)")
    assert "more than its --ram 30M" in team.alice.reaches(job, "failed")["reason"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_new_binary_and_a_restart_leave_jobs_whole(team, how):
    alice, bob, program = team.alice, team.bob, team.node.folder / "bin/gpuyard"
    script = "echo before; touch $0.began; until [ -e $0 ]; do sleep 0.05; done; echo after; touch $0.ended; exit $1"
    early, late = (alice.submit("--", "sh", "-c", script, name, code) for name, code in [("early", 3), ("late", 4)])
    foreground = bob.start("gpuyard", "run", "--", "sh", "-c", script, "late", 5, stdout=subprocess.PIPE)
    until(lambda: len([*alice.home.glob("*.began"), *bob.home.glob("*.began")]) == 3, "all have begun")
    queued = bob.submit("--gpus", "3", "--", "echo", "its turn")

    shutil.copy(program, program.with_name("new"))
    program.with_name("new").rename(program)
    team.stop(how)
    (alice.home / "early").touch()
    until((alice.home / "early.ended").exists, "one ends unseen")
    team.start()
    (alice.home / "late").touch()
    (bob.home / "late").touch()
    assert (foreground.communicate()[0], foreground.returncode) == ("before\nafter\n", 5)
    for job, code in [(early, 3), (late, 4)]:
        assert (alice.reaches(job, "failed")["exit_code"], alice.ok("logs", job)) == (code, "before\nafter\n")
    bob.ok("wait", queued)


def test_a_drain_starts_only_what_will_end_and_has_the_rest_save(team):
    alice, carol = team.alice, team.carol
    saver = alice.submit("--move", "restart", "--signal", "USR1", "--", "testjob", "--train", "steps")
    stayer = alice.submit("--", "sleep", "600")
    until(lambda: "from step" in alice.ok("logs", saver), "it trains")
    assert f"can't restart: {stayer};" in carol.run("drain", "--by", "2h").stderr
    endless, long = alice.submit("--", "true"), alice.submit("--time", "2h", "--", "true")
    alice.prints("--time", "1h", "--", "true")
    assert all("to be empty in 1h59m" in alice.json("show", job)["reason"] for job in (endless, long))
    assert alice.json("show", saver)["state"] == "running"

    assert "has passed" in carol.fails("drain", "--by", "2020-01-01 09:00")
    carol.ok("drain", "--by", "0s")
    alice.reaches(saver, "suspended")
    team.stop()
    team.start()
    assert "drained for maintenance" in alice.json("show", endless)["reason"]
    carol.ok("drain", "--undo")
    alice.ok("wait", endless, long)
    until(lambda: alice.ok("logs", saver).count("from step") == 2, "it goes on")
    assert "saved step" in alice.ok("logs", saver)


@pytest.mark.parametrize("how", ["TERM", "KILL"])
def test_after_a_reboot_the_queue_is_there_and_what_can_restart_does(team, how):
    alice = team.alice
    script = (
        "trap 'exit 0' TERM; echo $PPID $$ >> pids; echo attempt $GPUYARD_RESTART_COUNT; while sleep 0.1; do :; done"
    )
    saver, retried, plain = (
        alice.submit(*flags, "--", "sh", "-c", script) for flags in (["--move", "restart"], ["--retries", "1"], [])
    )
    queued, pids = alice.submit("--", "true"), alice.home / "pids"
    until(lambda: pids.exists() and len(pids.read_text().split()) == 6, "all run")
    team.stop()
    for pid in pids.read_text().split():
        os.kill(int(pid), signal.Signals[f"SIG{how}"])
    until(lambda: is_gone("echo attempt .GPUYARD"), "all are gone")
    until(lambda: not any(is_alive(pid) for pid in pids.read_text().split()), "their shims are too")
    team.root.shell("echo another > /var/lib/boot && mount --bind /var/lib/boot /proc/sys/kernel/random/boot_id")
    team.start()

    until(lambda: "attempt 1" in alice.ok("logs", saver), "it restarts")
    alice.ok("wait", queued)
    if how == "KILL":
        until(lambda: "attempt 1" in alice.ok("logs", retried), "it is retried")
        assert "machine restarted" in alice.reaches(plain, "lost")["reason"]


def is_alive(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
