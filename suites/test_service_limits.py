"""The system service: shares, quotas, and what keeps one user from stopping it for the rest."""

import os
import subprocess

from rig import until

HOLD = ["--", "sleep", "600"]


def running(user):
    return sorted(job["user"] for job in user.json("ps") if job["state"] == "running")


def test_quotas_hold_for_users_and_groups_and_follow_the_config(team):
    alice, bob = team.alice, team.bob
    team.configure("users.alice.max_gpus = 1\ngroups.lab.max_gpus = 1.5\ngroups.nobodys.max_gpus = 1")
    assert "could never start, since alice may hold 1 GPU at once" in alice.fails("submit", "--gpus", "2", *HOLD)
    assert '"nobodys"' in alice.ok("daemon", "status")
    first, second = alice.submit(*HOLD), alice.submit(*HOLD)
    alice.reaches(first, "running")
    half = bob.submit("--mem", "40G", *HOLD)
    third = bob.submit("--mem", "1G", "--pin", bob.reaches(half, "running")["gpus"][0], *HOLD)
    assert "alice may hold 1 GPU" in alice.json("show", second)["reason"]
    assert "group lab may hold 1.5 GPUs" in bob.json("show", third)["reason"]
    team.configure("")
    until(lambda: running(bob) == ["alice", "alice", "bob", "bob"], "all run")

    team.configure("limits.max_gpus = 'many'")
    assert "the last good config stays" in bob.run("ps").stderr
    assert [bool(entry["refusal"]) for entry in team.root.json("audit") if entry["action"] == "reload"] == [0, 0, 1]


def test_priority_and_time_are_capped_but_for_admins(team):
    team.configure('limits = {max_priority = 2, default_time = "1h", max_time = "2h"}\nusers.bob.max_time = "30m"')
    alice, job = team.alice, team.alice.submit("--priority", "2", *HOLD)
    assert alice.json("show", job)["request"]["time_ms"] == 3_600_000
    assert alice.json("show", team.bob.submit(*HOLD))["request"]["time_ms"] == 1_800_000
    assert "limited to 2" in alice.fails("priority", "--to", "3", job)
    for flags, limit in [(["--priority", "3"], "priority"), (["--time", "3h"], "time"), (["--grace", "1h"], "grace")]:
        assert f"max_{limit}" in alice.fails("submit", *flags, *HOLD)
        team.carol.submit("--gpus", "0", *flags, *HOLD)


def test_going_around_the_queue_is_charged_and_loses_its_turn(team):
    alice, bob, carol = team.alice, team.bob, team.carol

    def used(user):
        return next((row for row in bob.json("usage") if row["user"] == user), {"outside_gpu_hours": 0})

    outsider = alice.outsider(0, "40G")
    until(lambda: used("alice")["outside_gpu_hours"] > 1 / 3600, "she is charged")
    outsider.kill()
    blocker = carol.submit("--gpus", "3", "--", "testjob", "--hold", "1h")
    until(lambda: used("carol").get("energy_kwh") and used("carol")["idle_gpu_hours"], "carol is measured")
    team.stop()
    team.start()
    hers, his = alice.submit("--gpus", "3", *HOLD), bob.submit("--gpus", "3", *HOLD)
    carol.ok("cancel", blocker)
    bob.reaches(his, "running")
    assert alice.json("show", hers)["state"] == "queued"

    job = carol.json("show", blocker)
    assert abs(used("carol")["gpu_hours"] * 3600 - 3 * (job["ended_ms"] - job["started_ms"]) / 1000) < 0.5
    assert used("alice")["gpu_hours"] == 0 and used("carol")["outside_gpu_hours"] == 0
    assert bob.json("usage", "--since", "2020-01-01", "--until", "2020-02-01") == []


def test_a_long_queue_is_limited_and_summed_up(team):
    alice, bob = team.alice, team.bob
    team.configure("limits.max_jobs = 300")
    alice.ok("submit", "--group", "big", "--each", "n=" + ",".join(map(str, range(290))), "--", "sleep", "60{n}")
    assert "max_jobs" in alice.fails("submit", "--each", "n=" + ",".join(map(str, range(11))), "--", "echo", "{n}")
    until(lambda: len(running(bob)) == 3, "the GPUs are full")
    bob.shell("for n in $(seq 30); do gpuyard submit -- sleep 600; done")
    table = bob.ok("ps")
    assert "3 running, 287 queued" in table and "20 more; --full" in table and len(table.splitlines()) == 13
    assert len(bob.ok("ps", "--full").splitlines()) == 32


def test_a_submission_that_needs_space_spares_the_jobs_that_a_wait_names(team):
    alice = team.alice
    failed, last = alice.submit("--", "false"), alice.submit("--", "sh", "-c", "until [ -e go ]; do sleep 0.1; done")
    alice.reaches(failed, "failed")
    waiter = alice.start("gpuyard", "wait", failed, last, stderr=subprocess.PIPE)
    until(lambda: "socket:" in alice.execute("ls", "-l", f"/proc/{waiter.pid}/fd").stdout, "it has connected")
    # Eleven of these are more than a user may have stored.
    (alice.home / "lines").write_text("".join(f"echo {number}{'x' * 100_000}\n" for number in range(250)))
    for _ in range(11):
        result = alice.run("submit", "--after", last, "--from", "lines")
        if result.returncode:
            break
        alice.ok("cancel", *result.stdout.split())
    assert "limited to 256M together" in result.stderr
    (alice.home / "go").touch()
    assert "exited with status 1" in waiter.communicate()[1]
    alice.ok("submit", "--max-running", 1, "--from", "lines")


def test_floods_are_refused_and_others_are_served(team):
    team.configure("limits.max_connections = 20")
    flood = """
import contextlib, socket, sys
held = [socket.socket(socket.AF_UNIX) for _ in range(int(sys.argv[1]))]
for daemon in held:
    daemon.connect("/var/lib/gpuyard/gpuyard.sock")
    with contextlib.suppress(OSError):
        daemon.sendall(b"[" * int(sys.argv[2]))
print(held[-1].makefile().readline(), end="", flush=True)
sys.stdin.read()
"""
    team.bob.ok("ps")
    for count, size, refusal in [(3, 30 << 20, "limited to 64M together"), (50, 0, "max_connections")]:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        flooder = team.alice.start("python3", "-c", flood, count, size, **pipes)
        assert refusal in flooder.stdout.readline()
        assert team.bob.prints("--", "echo", "served") == "served\n"
        flooder.communicate()


def test_one_users_open_requests_are_counted_together(team):
    team.configure("limits.max_connections = 40")
    job = team.alice.submit(*HOLD)
    waits = """
import json, socket, sys
held = [socket.socket(socket.AF_UNIX) for _ in range(2)]
for daemon in held:
    daemon.connect("/var/lib/gpuyard/gpuyard.sock")
    for number, request in enumerate([{"wait": [int(sys.argv[1])]}] * 50 + ["status"]):
        daemon.sendall(json.dumps({"version": 6, "id": number, "request": request}).encode() + b"\\n")
    print(daemon.makefile().readline(), end="")
"""
    first, second = team.alice.execute("python3", "-c", waits, job).stdout.splitlines()
    assert "error" not in first
    assert '"id":30' in second and "you may have 80 requests open" in second


def test_a_sweep_that_is_too_long_costs_no_old_job(team):
    alice = team.alice
    old = alice.submit("--", "echo", "kept")
    alice.reaches(old, "succeeded")
    # These take 75M of the user's 256M, and the sweep would take about 220M.
    (alice.home / "lines").write_text("".join(f"echo {number}{'x' * 100_000}\n" for number in range(250)))
    for _ in range(3):
        alice.ok("cancel", *alice.ok("submit", "--gpus", 3, "--max-running", 1, "--from", "lines").split())
    grid = [f"--each={name}={','.join(map(str, range(300)))}" for name in "ab"]
    assert "max_jobs" in alice.fails("submit", *grid, "--notify", "x" * 900, "--", "echo", "{a}{b}")
    assert alice.ok("logs", old) == "kept\n"


def test_old_logs_and_jobs_are_pruned_at_their_owners_cost(team):
    alice, bob = team.alice, team.bob
    team.configure('limits.max_logs = "256K"')
    bob.prints("--", "echo", "kept")
    for _ in range(4):
        alice.prints("--", "sh", "-c", "head -c 105K /dev/urandom | base64")
    until(lambda: "has been deleted" in alice.run("logs", 3).stderr, "her oldest logs go")
    assert len(alice.ok("logs", 5)) > 140 << 10
    assert len(alice.prints("--", "sh", "-c", "head -c 9M /dev/urandom | base64")) < 350 << 10
    assert bob.ok("logs", 1) == "kept\n"

    team.configure('queue.keep_for = "0s"')
    until(lambda: [job["id"] for job in bob.json("ps", "--all")] == [6], "all but the newest are forgotten")
    assert bob.shell(f"ls {team.folder_of(bob)}/logs") == ""


def test_own_daemons_stay_reachable_and_their_jobs_count(idle_team):
    team, alice = idle_team, idle_team.alice
    old = alice.submit("--gpus", "3", "--", "testjob", "--hold", "1h")
    alice.reaches(old, "running")
    assert os.path.exists(alice.home / ".local/state/gpuyard")
    team.start()
    waiting = team.bob.submit(*HOLD)
    until(lambda: "alice's job 1" in team.bob.json("show", waiting)["reason"], "bob waits for her")
    until(lambda: any(row["outside_gpu_hours"] for row in alice.json("usage")), "she is charged")
    assert "GPUYARD_OWN=1" in alice.run("ps").stderr
    alice.shell(f"GPUYARD_OWN=1 gpuyard cancel {old}")
    team.bob.reaches(waiting, "running")
