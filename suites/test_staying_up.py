"""Shortages, clock jumps and a new host name, made for real."""

from pathlib import Path

import pytest
from conftest import require
from rig import until
from test_soak import set_clock

pytestmark = pytest.mark.usefixtures("root")
UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"
DAY = 86400


def on_a_small_disk(node, size):
    disk = node.folder / "disk"
    disk.mkdir()
    user = node.user(prefix=node.namespace("--mount", setup=f"mount -t tmpfs -o size={size} none {disk}"))
    user.environment["GPUYARD_HOME"] = str(disk)
    return user, disk


def free_mib(user, disk):
    return int(user.shell('df --block-size=1M --output=avail "$0"', disk).split()[-1])


@pytest.fixture
def traveller(node):
    """A user whose clock `set_clock` sets. Shims keep the true one."""
    faketime = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    require(faketime, "needs libfaketime")
    user = node.user()
    set_clock(user, 0)
    user.environment |= {"LD_PRELOAD": str(faketime), "FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    user.environment["FAKETIME_TIMESTAMP_FILE"] = f"{user.home}/clock"
    return user


def test_a_sweep_that_does_not_fit_leaves_the_disk_as_it_was(node):
    user, disk = on_a_small_disk(node, "32m")
    user.ok("ps")
    values = ",".join(map(str, range(300)))
    assert "is full" in user.fails("submit", "--each", f"a={values}", "--each", f"b={values}", "--", "true", "{a}{b}")
    assert free_mib(user, disk) >= 30
    assert user.prints("--", "echo", "fine") == "fine\n"


@pytest.mark.parametrize("comes_back", [True, False], ids=["space comes back", "it stays full"])
def test_output_that_a_full_disk_refuses_is_kept_or_marked(node, comes_back):
    user, disk = on_a_small_disk(node, "4m")
    job = user.submit("--", "sh", "-c", f"touch up; {UNTIL_GO}; echo accuracy 0.93; touch printed")
    until((user.home / "up").exists, "it has started")
    assert "No space" in user.execute("dd", "if=/dev/zero", f"of={disk}/filler").stderr
    (user.home / "go").touch()
    until((user.home / "printed").exists, "it has printed")
    if comes_back:
        user.execute("rm", disk / "filler")
    warnings = user.reaches(job, "succeeded")["warnings"]
    if comes_back:
        assert (user.ok("logs", job), warnings) == ("accuracy 0.93\n", [])
    else:
        assert "14B of output lost here" in user.ok("logs", job)
        assert warnings == ["14B of its output is lost, because the disk was full"]


def test_finished_logs_make_way_for_a_running_one(node):
    user, _ = on_a_small_disk(node, "32m")
    small = user.submit("--", "echo", "result")
    script = "echo first; head -c 9M /dev/urandom | base64; echo last"
    for _ in range(6):
        # A submission is refused until the last job's log has made way.
        job = int(until(lambda: user.run("submit", "--", "sh", "-c", script).stdout, "it is accepted"))
        user.ok("wait", job)
        assert "is lost" not in str(user.json("show", job)["warnings"])
    assert user.ok("logs", small) == "result\n"
    cut = [job["id"] for job in user.json("ps", "--all") if "the disk was short" in str(job["warnings"])]
    lines = user.ok("logs", cut[0]).splitlines()
    assert (lines[0], lines[-1]) == ("first", "last") and any("dropped here" in line for line in lines)


def test_on_a_short_disk_a_running_log_pays_for_itself_with_its_redraws_first(node):
    user, _ = on_a_small_disk(node, "32m")
    small = [user.submit("--", "sh", "-c", "head -c 36K /dev/urandom | base64") for _ in range(20)]
    user.ok("wait", *small)
    hour = "head -c 750K /dev/urandom | base64 | tr '\\n' '\\r'; echo RESULT"
    bar = user.submit("--", "sh", "-c", f"for hour in $(seq 60); do {hour}; done")
    user.ok("wait", bar)
    assert user.ok("logs", bar).count("RESULT") == 60
    user.ok("wait", user.submit("--", "head", "-c", "50M", "/dev/urandom"))
    assert [job["warnings"] for job in user.json("ps", "--all") if job["id"] in small] == [[]] * 20


def test_a_flood_leaves_the_service_room_for_its_database(idle_team):
    team = idle_team
    team.root.shell("mkdir /var/lib/gpuyard && mount -t tmpfs -o size=32m,mode=755 none /var/lib/gpuyard")
    team.start()
    flood = team.alice.submit("--", "sh", "-c", "head -c 100M /dev/urandom; touch printed; sleep 600")
    until((team.alice.home / "printed").exists, "it has printed")
    assert team.bob.prints("--", "echo", "fine") == "fine\n"
    team.alice.ok("cancel", flood)
    assert "is lost, because the disk was full" in str(team.alice.json("show", flood)["warnings"])


def test_the_service_keeps_a_groups_failures_and_a_users_output_is_their_own(team):
    team.alice.environment |= {f"LARGE{number}": "0" * 100_000 for number in range(9)}
    loop = "for i in $(seq 320); do I=$i gpuyard submit --gpus 0 --group g -- test $i -gt 5 || exit; done"
    team.alice.shell(loop)
    assert team.alice.run("wait", "--group", "g").returncode == 1
    assert len(team.alice.json("ps", "--all")) < 320
    assert team.alice.ok("rerun", "--group", "g") == "5 jobs queued again: 1, 2, 3, 4, 5\n"

    team.bob.ok("wait", "--all")
    team.bob.ok("wait", team.bob.submit("--output", "new/out", "--", "seq", 100_000))
    assert [(team.bob.home / path).stat().st_uid for path in ("new", "new/out")] == [team.bob.uid] * 2
    refused = team.bob.submit("--output", "/etc/out", "--", "true")
    assert "Permission denied" in team.bob.reaches(refused, "failed")["reason"]
    until(lambda: "log.zst" in team.root.shell(f"ls {team.folder_of(team.bob)}/logs"), "his log is compressed")
    assert team.carol.ok("logs", "-n", 1, refused - 1) == "100000\n"


def test_jobs_wait_at_the_limit_on_processes(node):
    user = node.user(61011)
    values = ",".join(map(str, range(60)))
    script = f"ulimit -p 40; gpuyard submit --group g --mem 1G --each i={values} -- sh -c 'sleep 0.5; echo {{i}}'"
    user.shell(f"{script}; gpuyard wait --group g")
    assert [job["restarts"] for job in user.json("ps", "--all")] == [0] * 60


def test_one_users_limit_on_processes_holds_up_only_their_jobs(team):
    hogs = [team.alice.start("sleep", 600) for _ in range(6)]
    job = int(team.alice.shell("ulimit -p 4; exec gpuyard submit -- true"))
    until(lambda: "limit on processes" in (team.alice.json("show", job)["reason"] or ""), "it waits")
    assert team.bob.prints("--", "echo", "fine") == "fine\n"
    for hog in hogs:
        hog.kill()
        hog.wait()
    assert team.root.reaches(job, "succeeded")["restarts"] == 0


def test_a_renamed_host_keeps_its_queue(node):
    user = node.user(prefix=node.namespace("--uts", setup="hostname gpu01"))
    running = user.submit("--", "sleep", 600)
    user.shell("hostname gpu01.lab.example")
    assert user.submit("--", "true") == running + 1
    user.ok("daemon", "stop")
    assert user.json("show", running)["state"] == "running"


@pytest.mark.parametrize("restart", [False, True], ids=["same daemon", "daemon stopped meanwhile"])
@pytest.mark.parametrize("jump", [400 * DAY, -2 * DAY])
def test_a_jump_of_the_clock_forgets_charges_and_ends_nothing(traveller, jump, restart):
    user = traveller
    assert user.prints("--", "echo", "result") == "result\n"
    job = user.submit("--time", "1h", "--", "sh", "-c", UNTIL_GO)
    process = user.outsider(7, "1G")
    adopted = int(user.ok("adopt", process.pid, "--time", "1h"))
    user.reaches(job, "running")
    if restart:
        user.ok("daemon", "stop")
    set_clock(user, jump)
    # A changed config has everything pruned, and this job lasts for a tick.
    user.shell("mkdir -p .config/gpuyard; echo 'queue.grace = \"9s\"' > .config/gpuyard/config.toml")
    user.ok("run", "--", "sleep", 1.5)
    assert user.json("show", adopted)["state"] == "running"
    (user.home / "go").touch()
    ended = user.reaches(job, "succeeded")
    assert 1500 <= ended["ended_ms"] - ended["started_ms"] < 300_000
    set_clock(user, max(jump, 0))
    assert 0 < sum(row["gpu_hours"] for row in user.json("usage", "--since", "3650d")) < 0.2
    assert user.ok("logs", 1) == "result\n"


def test_a_name_that_is_used_again_the_next_day_is_a_new_group(traveller):
    traveller.reaches(traveller.submit("--group", "lr", "--", "false"), "failed")
    set_clock(traveller, DAY)
    traveller.submit("--group", "lr", "--", "true")
    traveller.ok("wait", "--group", "lr")


def test_jobs_are_still_forgotten_by_age(user):
    user.shell("mkdir -p .config/gpuyard; echo 'queue.keep_for = \"1s\"' > .config/gpuyard/config.toml")
    assert user.prints("--", "echo", "old") == "old\n"
    running = user.submit("--", "sleep", 600)
    until(lambda: [job["id"] for job in user.json("ps", "--all")] == [running], "it is forgotten")
    assert not list(Path(user.json("daemon", "status")["state_dir"], "logs").iterdir())


def test_a_trainer_that_saves_at_a_shutdown_has_not_succeeded(node):
    before = node.user(prefix=node.namespace("--pid", "--mount", "--mount-proc"))
    job = before.submit("--", "sh", "-c", "trap 'exit 0' TERM; touch up; while :; do sleep 0.05; done")
    until((before.home / "up").exists, "it has started")
    before.shell("pkill gpuyard; pkill -f '^sh -c trap'")
    until(lambda: "gpuyard" not in before.shell("ps -eo stat,comm | grep -v ^Z"), "all has stopped")

    (node.folder / "boot_id").write_text("another\n")
    setup = f"mount --bind {node.folder}/boot_id /proc/sys/kernel/random/boot_id"
    after = node.user(prefix=node.namespace("--mount", setup=setup))
    after.environment["HOME"] = str(before.home)
    assert after.run("wait", job).returncode == 1
    assert "machine restarted" in after.json("show", job)["reason"]
