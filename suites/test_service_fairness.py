"""The system service: what a job counts as, who is stopped for a shortfall, and who is told."""

import time

import pytest
from rig import GIB, until

HOLD = ["--", "sleep", "600"]
MOVABLE = ["--move", "restart", "--signal", "USR1"]


def after(file, command):
    return ["--", "sh", "-c", f"until [ -e {file} ]; do sleep 0.05; done; {command}"]


def holding(size, *more):
    return ["--", "testjob", "--alloc", size, "--hold", "1h", *more]


def reason(user, job):
    return user.json("show", job)["reason"] or ""


def warnings(user, job):
    return " ".join(user.json("show", job)["warnings"])


def trail(user, action):
    return [entry for entry in user.json("audit") if entry["action"] == action]


def has_allocated(user, job):
    until(lambda: user.json("show", job)["gpu_memory_used_bytes"], f"job {job} is measured")


def gpus_charged(user, name):
    """What a user is charged for each second, over the next few."""

    def read():
        row = next((row for row in user.json("usage") if row["user"] == name), {"gpu_hours": 0})
        return time.monotonic(), row["gpu_hours"] * 3600

    began, before = read()
    ended, charged = until(lambda: (now := read())[1] > before + 6 and now, f"{name} is charged", 30)
    return (charged - before) / (ended - began)


def test_small_busy_jobs_get_one_gpus_worth_and_are_charged_for_it(team):
    alice = team.alice
    team.configure("limits.max_gpus = 1")
    assert "could never start" in alice.fails("submit", "--gpus", "3", "--mem", "1G", *HOLD)
    jobs = [alice.submit("--mem", "2G", *after("go", "exec testjob --alloc 1G --busy 100 --hold 1h")) for _ in range(4)]
    assert len({alice.reaches(job, "running")["gpus"][0] for job in jobs}) == 1
    (alice.home / "go").touch()
    has_allocated(alice, jobs[-1])
    assert 0.7 < gpus_charged(alice, "alice") < 1.3
    fifth = alice.submit("--mem", "2G", *HOLD)
    until(lambda: "GPU time that they use" in reason(alice, fifth), "her quota is full")
    assert all(alice.json("show", job)["state"] == "running" for job in jobs)


def test_memory_beyond_a_booking_is_charged_and_a_lower_quota_stops_nothing(team):
    alice = team.alice
    job = alice.submit("--gpus", "3", "--mem", "1G", *holding("70G"))
    has_allocated(alice, job)
    team.configure("limits.max_gpus = 1")
    assert 2 < gpus_charged(alice, "alice") < 3.3
    assert alice.json("show", job)["state"] == "running"


@pytest.mark.parametrize("way", ["by hand", "own daemon"])
def test_use_outside_the_queue_fills_the_quota_of_the_group(team, way):
    alice, bob = team.alice, team.bob
    team.configure("groups.lab.max_gpus = 1")
    # He sends the service no job, so only the system's list has his groups.
    team.root.shell("sed -i '/^lab:/s/$/bob/' /etc/group")
    small = bob.outsider(1, "1G")
    first = alice.submit("--mem", "70G", "--pin", "2", "--", "true")
    alice.reaches(first, "succeeded")
    small.kill()
    if way == "by hand":
        release = bob.outsider(0, "50G").kill
    else:
        bob.shell("GPUYARD_OWN=1 gpuyard submit -- sleep 600")
        until(lambda: "running" in bob.shell("GPUYARD_OWN=1 gpuyard ps"), "his own daemon runs it")

        def release():
            bob.shell("GPUYARD_OWN=1 gpuyard cancel 1")

    assert [entry["user"] for entry in until(lambda: trail(bob, "outside"), "it is seen")] == ["bob"]
    job = alice.submit(*HOLD)
    until(lambda: "outside the queue counts" in reason(alice, job), "she waits")
    release()
    alice.reaches(job, "running")


def test_an_outsider_is_named_and_no_job_is_stopped_for_it(team):
    alice, bob = team.alice, team.bob
    hers = alice.submit("--mem", "20G", "--pin", "0", *holding("30G"))
    his = bob.submit("--mem", "40G", "--pin", "0", *holding("10G"))
    has_allocated(alice, hers)
    has_allocated(bob, his)
    outsider = team.carol.outsider(0, "25G")
    until(lambda: f"carol's testjob (pid {outsider.pid})" in warnings(bob, his), "he is told")
    assert any("carol's testjob" in entry["detail"] for entry in trail(team.root, "warn"))
    assert [entry["user"] for entry in trail(team.root, "outside")] == ["carol"]
    assert alice.json("show", hers)["state"] == "running" and not trail(team.root, "cancel")


def test_a_context_on_a_full_gpu_stops_nobody(team):
    alice = team.alice
    hers = alice.submit("--mem", "20G", "--pin", "0", *after("go", "exec testjob --alloc 20G --hold 1h"))
    team.bob.reaches(team.bob.submit("--mem", "59G", "--pin", "0", *HOLD), "running")
    (alice.home / "go").touch()
    until(lambda: "more than the 20G" in warnings(alice, hers), "she is warned")
    has_allocated(alice, hers)
    assert alice.json("show", hers)["state"] == "running" and not trail(team.root, "cancel")


@pytest.mark.parametrize("options", [[], MOVABLE], ids=["cancelled", "moved"])
def test_an_offender_that_takes_its_time_is_killed_whatever_its_grace(team, options):
    alice, bob = team.alice, team.bob
    neighbour = bob.submit("--mem", "40G", "--pin", "0", *after("go", "exec testjob --alloc 38G"))
    stubborn = "[ $GPUYARD_RESTART_COUNT = 0 ] && trap '' TERM USR1; exec testjob --alloc 60G --hold 1h"
    blocker = team.carol.submit("--gpus", "2", "--pin", "1,2", *HOLD)
    team.carol.reaches(blocker, "running")
    offender = alice.submit("--mem", "20G", "--grace", "10m", *options, *after("go", stubborn))
    alice.reaches(offender, "running")
    team.carol.ok("cancel", blocker)
    (alice.home / "go").touch()
    until(lambda: "2s after" in warnings(alice, offender), "it is killed")
    assert "it had a neighbour's memory" in warnings(alice, offender)
    (bob.home / "go").touch()
    bob.reaches(neighbour, "succeeded")


def test_the_job_that_outgrows_its_booking_is_moved_or_stopped_and_never_its_neighbour(team):
    alice, bob = team.alice, team.bob
    neighbour = bob.submit("--mem", "50G", "--pin", "0", *MOVABLE, "--", "testjob", "--train", "steps")
    harmless = alice.submit("--mem", "2G", "--pin", "0", *holding("8G"))
    until(lambda: "more than the 2G" in warnings(alice, harmless), "she is warned")

    greedy = alice.submit("--mem", "2G", "--pin", "0", *holding("30G"))
    assert f"endangered job {neighbour}" in alice.reaches(greedy, "cancelled")["reason"]

    blocker = team.carol.submit("--gpus", "2", "--pin", "1,2", *HOLD)
    mover = alice.submit("--mem", "2G", *MOVABLE, *after("go", "exec testjob --alloc 30G --train steps"))
    assert alice.reaches(mover, "running")["gpus"] == [0]
    (alice.home / "go").touch()
    alice.reaches(mover, "suspended")
    team.carol.ok("cancel", blocker)
    job = alice.reaches(mover, "running")
    assert job["gpus"] != [0] and job["request"]["mem_bytes"] > 30 * GIB

    assert alice.json("show", harmless)["state"] == "running"
    assert (bob.json("show", neighbour)["state"], bob.json("show", neighbour)["moves"]) == ("running", [])


@pytest.mark.parametrize("retries", [0, 1])
def test_a_neighbour_that_fails_is_told_who_did_it_and_keeps_its_retries(team, retries):
    bob = team.bob
    script = "case $GPUYARD_RESTART_COUNT in 0) exec testjob --alloc 38G;; 1) exit 1;; esac"
    job = bob.submit("--mem", "40G", "--retries", retries, *after("go", script))
    outsider = team.carol.outsider(bob.reaches(job, "running")["gpus"][0], "60G")
    (bob.home / "go").touch()
    bob.run("wait", job)
    ended = bob.json("show", job)
    blame = f"carol's testjob (pid {outsider.pid}) took memory that it had booked"
    if retries:
        assert (ended["state"], ended["restarts"], ended["request"]["mem_bytes"]) == ("succeeded", 2, 40 * GIB)
        assert blame in warnings(bob, job)
    else:
        assert ended["state"] == "failed" and blame in ended["reason"]


def test_an_idle_gpu_is_reclaimed_only_for_a_waiting_job_and_never_from_one_that_works(team):
    alice, bob = team.alice, team.bob
    team.configure('metrics.idle_after = "4s"\nbookings.reclaim_idle = "1s"')
    idle = alice.submit("--pin", "0", *HOLD)
    saver = alice.submit("--pin", "1", *MOVABLE, "--", "testjob", "--hold", "1h")
    writing = "while head -c 1M /dev/urandom | dd of=data conv=fsync 2>/dev/null; do sleep 0.2; done"
    worker = alice.submit("--pin", "2", "--", "sh", "-c", writing)
    until(lambda: all(bob.json("show", job)["held_idle"] for job in (idle, saver, worker)), "they are reported")
    assert {job["state"] for job in bob.json("ps")} == {"running"}

    patient = bob.submit("--pin", "2", *HOLD)
    bob.reaches(bob.submit("--pin", "1", "--", "testjob", "--busy", "90", "--hold", "1h"), "running")
    assert [alice.json("show", job)["state"] for job in (idle, saver)] == ["running", "suspended"]
    waiting = bob.submit("--pin", "0", "--", "true")
    assert f"job {waiting} waited" in alice.reaches(idle, "cancelled")["reason"]
    assert (alice.json("show", worker)["state"], bob.json("show", patient)["state"]) == ("running", "queued")


def test_a_job_that_cannot_be_suspended_just_now_is_not_cancelled_instead(team):
    alice, bob = team.alice, team.bob
    team.configure('metrics.idle_after = "3s"\nbookings.reclaim_idle = "1s"')
    run = alice.start("gpuyard", "run", "--gpus", "3", *MOVABLE, *HOLD)
    until(lambda: [job["state"] for job in bob.json("ps")] == ["running"], "it runs")
    alice.shell(f"kill -STOP {run.pid}")
    waiting = bob.submit("--", "true")
    until(lambda: bob.json("show", 1)["held_idle"], "it is reported")
    assert not trail(team.root, "cancel")
    alice.shell(f"kill -CONT {run.pid}")
    bob.reaches(waiting, "succeeded")
    assert bob.json("show", 1)["state"] == "suspended"


@pytest.mark.parametrize(
    "limit, refusal",
    [
        ("limits.max_gpus = 1", "could never start"),
        ('limits.max_time = "1h"', "max_time"),
        ('limits.max_grace = "10s"', "max_grace"),
        ("limits.max_priority = -1", "max_priority"),
        ("gpus.exclude = [0, 1]", "gpus.exclude"),
    ],
)
def test_a_rerun_passes_the_same_gate_as_a_submission(team, limit, refusal):
    alice = team.alice
    job = alice.submit("--gpus", "2", "--time", "2h", "--grace", "1m", "--", "false")
    alice.reaches(job, "failed")
    team.configure(limit)
    assert refusal in alice.fails("rerun", job)
    assert alice.json("show", job)["state"] == "failed"


def test_a_retry_books_no_more_than_the_quota_allows(team):
    alice = team.alice
    team.configure("limits.max_gpus = 0.5")
    job = alice.submit("--mem", "30G", "--retries", "2", "--", "testjob", "--alloc", "90G")
    ended = alice.reaches(job, "failed")
    assert ended["restarts"] == 2 and 39 * GIB < ended["request"]["mem_bytes"] <= 40 * GIB


def test_the_trail_says_whether_a_move_or_a_drain_was_refused(team):
    alice, carol = team.alice, team.carol
    job = alice.submit(*HOLD)
    alice.reaches(job, "running")
    alice.fails("move", job)
    carol.fails("drain", "9")
    carol.ok("drain", "--undo", "2")
    entries = [entry for entry in carol.json("audit") if entry["action"] in ("move", "drain", "undrain")]
    assert [entry["action"] for entry in entries] == ["move", "drain", "undrain"]
    assert "not started with --move" in entries[0]["refusal"] and "no GPU 9" in entries[1]["refusal"]
    assert entries[2]["refusal"] is None
