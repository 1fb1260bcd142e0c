"""What an admin does for a team: reservations, reports and limits."""

import csv
import signal
import subprocess

import pytest
from rig import until

HOLD = ["--", "testjob", "--hold", "1h"]


def test_a_reservation_starts_on_time_among_others_jobs_across_a_restart(team):
    alice, bob, carol = team.alice, team.bob, team.carol
    fixed = bob.submit(*HOLD)
    saving = "trap 'echo saved; exit 3' USR1; testjob --hold 1h & wait"
    movable = bob.submit("--move", "restart", "--signal", "USR1", "--grace", "1s", "--", "sh", "-c", saving)
    bob.reaches(movable, "running")
    assert "only root or an admin" in bob.fails("reserve", "--user", "bob", "--gpus", 1, "--until", "1h")
    made = carol.json("reserve", "--user", "alice", "--gpus", 2, "--from", "30s", "--until", "1h")
    assert made["in_the_way"] == [] and bob.json("show", fixed)["gpus"][0] not in made["gpus"]

    endless, brief = bob.submit(*HOLD), bob.submit("--time", "3s", "--grace", "1s", "--", "true")
    bob.ok("wait", brief)
    assert f"reservation {made['id']} keeps for alice" in bob.json("show", endless)["reason"]
    team.stop(signal.SIGKILL)
    team.start()

    hers = alice.submit("--gpus", 2, "--begin", "0s", *HOLD)
    started = alice.reaches(hers, "running")
    assert started["gpus"] == made["gpus"] and bob.ok("logs", movable).endswith("saved\n")
    # It was told to save before the period, and so was nobody else.
    [move] = bob.json("show", movable)["moves"]
    assert move["began_ms"] < made["from_ms"] and move["reason"].startswith("reservation ")
    assert [bob.json("show", job)["state"] for job in (fixed, movable, endless)] == ["running", "suspended", "queued"]

    alice.ok("cancel", hers)
    assert "reserved for alice" in bob.ok("gpus")
    mask = f"CUDA_VISIBLE_DEVICES={made['gpus'][0]}"
    outsider = bob.start("env", mask, *HOLD[1:], stdout=subprocess.PIPE)
    outsider.stdout.readline()
    until(lambda: "keeps its GPU for alice" in bob.fails("adopt", outsider.pid), "its adoption is refused")
    outsider.kill()

    carol.ok("reserve", "--cancel", made["id"])
    for job in (movable, endless):
        bob.reaches(job, "running")
    assert [entry["action"] for entry in carol.json("audit") if entry["user"] == "carol"] == ["reserve", "unreserve"]


def test_the_admin_is_told_which_jobs_are_in_the_way_and_can_say_why_they_are_cancelled(team):
    job = team.carol.submit("--gpus", 2, "--name", "long", *HOLD)
    team.carol.reaches(job, "running")
    result = team.root.run("reserve", "--group", "lab", "--gpus", 3, "--until", "1d")
    assert result.stdout == "1\n" and f"carol's job {job} (long) is in the way" in result.stderr
    team.root.ok("cancel", "--user", "carol", "--reason", "the lab's deadline")
    assert team.carol.json("show", job)["reason"] == "root, an admin, asked for that: the lab's deadline"
    assert team.bob.prints("--gpus", 3, "--", "echo", "ours") == "ours\n"


def test_usage_adds_up_the_same_by_every_key_and_users_see_their_limits(team):
    team.configure('[limits]\nmax_time = "2d"\n[users.alice]\nmax_gpus = 2\n[groups.lab]\nmax_gpus = 2.5')
    busy = ["--", "testjob", "--hold", "2s"]
    jobs = [
        team.alice.submit("--gpus", 2, "--project", "<b>=eyes", *busy),
        team.bob.submit(*busy),
        team.carol.submit(*busy),
    ]
    limits = {(row["setting"], row["group"]): (row["limit"], row["used"]) for row in team.alice.json("limits")}
    assert limits["max_gpus", None][0] == 2 and limits["max_gpus", "lab"][0] == 2.5
    assert limits["max_time", None] == (2 * 86_400_000, None) and limits["max_jobs", None][0] == 20_000
    assert "an admin" in team.bob.fails("limits", "--user", "alice")
    team.root.ok("wait", *jobs)

    rows = {
        by: team.bob.json("usage", "--by", by, "--since", "1h") for by in ("user", "group", "project", "model", "day")
    }
    assert {row["project"] for row in rows["project"]} == {"<b>=eyes", None}
    assert [row["group"] for row in rows["group"]] == ["lab", "60003"]
    assert [row["model"] for row in rows["model"]] == [team.bob.json("gpus")[0]["name"]]
    for table in rows.values():
        assert 8 <= sum(row["gpu_hours"] for row in table) * 3600 == pytest.approx(rows["model"][0]["gpu_hours"] * 3600)
        assert sum(row["jobs"] for row in table) == 3
    # The period is rounded out to between one hour and two.
    hours = rows["model"][0]["gpu_hours"]
    assert hours / 6 <= rows["model"][0]["capacity_percent"] / 100 <= hours / 3
    his = team.bob.json("show", jobs[1])
    [row] = [row for row in rows["user"] if row["user"] == "bob"]
    assert (
        row["mean_wait_seconds"]
        == row["longest_wait_seconds"]
        == pytest.approx((his["started_ms"] - his["submitted_ms"]) / 1000)
    )

    sheet = list(csv.DictReader(team.bob.ok("usage", "--by", "group", "--csv").splitlines()))
    assert (sheet[0]["group"], sheet[0]["jobs"]) == ("lab", "2")
    page = team.carol.shell("gpuyard usage --html report.html && cat report.html")
    assert "&lt;b&gt;=eyes" in page and page.count("<h2>") == 5


def test_an_idle_holder_is_told_once_somebody_waits_and_keeps_its_gpu(team):
    team.configure('metrics.idle_after = "1s"')
    told = team.alice.home / "told"
    notify = ["--notify", f'echo "$GPUYARD_REASON" >> {told}', "--notify-on", "idle"]
    idle = team.alice.submit("--gpus", 3, *notify, "--", "testjob", "--busy", 0, "--hold", "1h")
    until(told.exists, "she hears that it is idle")
    assert team.alice.json("show", idle)["warnings"] == []
    waiting = team.bob.submit("--", "true")
    until(lambda: f"bob's job {waiting} waits" in told.read_text(), "she hears of bob")
    shown = team.alice.json("show", idle)
    assert shown["state"] == "running" and f"bob's job {waiting} waits" in shown["warnings"][0]


def test_a_job_that_uses_one_of_its_three_gpus_is_flagged_and_advised(team):
    team.configure('metrics.idle_after = "1s"')
    job = team.alice.submit("--gpus", 3, "--", "sh", "-c", "CUDA_VISIBLE_DEVICES=0 testjob --busy 90 --hold 1h")
    assert until(lambda: team.alice.json("show", job)["unused_gpus"], "it is flagged") == [1, 2]
    assert "only 1 of its 3 GPUs" in team.alice.ok("ps")
    team.alice.ok("cancel", job)
    assert "ask for --gpus 1" in team.alice.ok("show", job)
