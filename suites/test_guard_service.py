"""The guard under the system service, where its users are different people."""

import json
import shutil
import subprocess

import pytest
from rig import BUILD, GIB, until

ALWAYS = 'jobs.guard = "always"\n'
# The self-test's process lacks STANDIN_DEVICE_FILES, so only for GPU 0 does it number the GPUs as its job does.
SMALL = ["--pin", 0, "--mem", "10G", "--", "testjob", "--alloc", "1G"]
ASK_FOR_GROWTH = """
import json, socket, sys
daemon = socket.socket(socket.AF_UNIX)
daemon.connect(sys.argv[1])
request = {"version": 7, "request": {"grow": {"token": sys.argv[2], "gpu": 0, "bytes": 30 << 30}}}
daemon.sendall(json.dumps(request).encode() + b"\\n")
print(next(line for line in daemon.makefile() if '{"notice":' not in line))
"""


@pytest.fixture
def guarded(idle_team):
    idle_team.configure(ALWAYS)
    idle_team.start()
    return idle_team


def holding(user):
    """Gives a job that has allocated, and its ledger. Once there is a file `go`, it allocates in a new process."""
    script = "echo $GPUYARD_GUARD_LEDGER; testjob --alloc 1G --until ./go && testjob --alloc 1G"
    job = user.submit("--pin", 0, "--mem", "10G", "--", "sh", "-c", script)
    until(lambda: "\non " in user.ok("logs", job), "it has allocated", 30)
    return job, user.ok("logs", job).split()[0]


def ended(user, *arguments):
    job = user.submit(*arguments)
    user.run("wait", job)
    return user.json("show", job)


def give_runtime(user, owner):
    """Puts the fake runtime on the user's library path, in a folder that is `owner`'s."""
    source, folder = user.node.folder / "with-runtime", user.node.folder / f"runtime-of-{owner}"
    subprocess.run([BUILD / "standin", source, "--runtime"], check=True)
    folder.mkdir()
    shutil.chown(shutil.copy(source / "libcudart.so.13", folder), owner)
    shutil.chown(folder, owner)
    user.environment["LD_LIBRARY_PATH"] += f":{folder}"


def test_growth_stops_at_the_users_quota_and_says_so(idle_team):
    idle_team.configure(ALWAYS + "users.alice.max_gpus = 0.5")
    idle_team.start()
    wanting = ["--mem", "10G", "--", "testjob", "--alloc"]
    within = ended(idle_team.alice, *wanting, "30G")
    assert within["state"] == "succeeded" and within["booked_bytes"] > 30 * GIB
    beyond = ended(idle_team.alice, *wanting, "50G")
    assert beyond["state"] == "failed" and "refused 50.7G" in beyond["reason"]
    assert "since alice may hold 0.5 GPUs at once" in beyond["reason"]
    assert ended(idle_team.bob, *wanting, "50G")["state"] == "succeeded"


def test_only_a_jobs_owner_can_read_its_ledger_or_grow_its_booking(guarded):
    alice, bob = guarded.alice, guarded.bob
    job, ledger = holding(alice)
    assert "Permission denied" in bob.execute("cat", ledger).stderr
    socket = alice.shell(f"head -c 4208 {ledger} | tail -c 4096 | tr -d '\\0'")
    ask = ["python3", "-c", ASK_FOR_GROWTH, socket, ledger.removeprefix("/dev/shm/gpuyard-guard-")]
    for other in (bob, guarded.carol):
        assert "error" in str(json.loads(other.execute(*ask).stdout))
    assert alice.json("show", job)["booked_bytes"] == 10 * GIB
    alice.execute(*ask)
    assert alice.json("show", job)["booked_bytes"] > 30 * GIB


@pytest.mark.parametrize(
    "damage",
    [
        "truncate --size 0 $0",
        # These keep the header, up to the socket's path, so that the service goes on reading.
        "head -c 30000 /dev/zero | tr '\\0' '\\377' | dd of=$0 seek=4224 oflag=seek_bytes conv=notrunc",
        "head -c 30000 /dev/zero | tr '\\0' '\\177' | dd of=$0 seek=4224 oflag=seek_bytes conv=notrunc",
        "head -c 30000 /dev/zero | tr '\\0' '\\377' | dd of=$0 seek=8 oflag=seek_bytes conv=notrunc",
    ],
    ids=["truncated", "largest counts", "large counts", "garbage"],
)
def test_a_damaged_ledger_harms_no_other_job(guarded, damage):
    alice, bob = guarded.alice, guarded.bob
    (job, ledger), (neighbour, _) = holding(alice), holding(bob)
    alice.shell(f"test -s $0 && {damage}", ledger)
    # Growth takes a reading, and with it every ledger is read.
    grown = ended(bob, "--pin", 0, "--mem", "10G", "--", "testjob", "--alloc", "50G")
    assert (grown["state"], grown["guarded"]) == ("succeeded", True)
    assert alice.json("show", job)["booked_bytes"] == 10 * GIB
    assert bob.json("metrics")["gpus"][0]["memory"]["peak_memory_mb"] <= 80 << 10
    (bob.home / "go").touch()
    bob.reaches(neighbour, "succeeded")
    alice.ok("cancel", job)
    assert guarded.service.poll() is None


def test_a_passed_self_test_counts_only_for_its_user(team):
    give_runtime(team.alice, team.alice.uid)
    assert ended(team.alice, *SMALL)["guarded"] is True
    job = ended(team.bob, *SMALL)
    assert (job["state"], job["guarded"]) == ("succeeded", False)
    assert "allocated through it" in team.alice.run("doctor").stdout
    assert "allocated through it" not in team.bob.run("doctor").stdout


def test_roots_jobs_test_only_with_a_runtime_that_is_roots(team):
    root, path = team.root, team.root.environment["LD_LIBRARY_PATH"]
    give_runtime(root, team.alice.uid)
    assert ended(root, *SMALL)["guarded"] is False
    root.environment["LD_LIBRARY_PATH"] = path
    give_runtime(root, 0)
    assert ended(root, *SMALL)["guarded"] is True


@pytest.mark.parametrize("is_users_choice", [False, True])
def test_a_low_guess_runs_again_only_if_the_user_chose_auto(idle_team, is_users_choice):
    idle_team.configure(ALWAYS + 'jobs.default_mem = "auto"')
    idle_team.start()
    alice, bob = idle_team.alice, idle_team.bob
    options = ["--pin", 0, *(["--mem", "auto"] if is_users_choice else [])]
    command = [*options, "--", "sh", "-c", "testjob --alloc $(cat size) --hold 1500ms"]
    (alice.home / "size").write_text("4G")
    assert ended(alice, *command)["state"] == "succeeded"
    neighbour = bob.submit("--pin", 0, "--mem", "70G", "--", "sleep", "1h")
    bob.reaches(neighbour, "running")
    (alice.home / "size").write_text("20G")
    job = alice.submit(*command)
    until(lambda: "CUDA_ERROR_OUT_OF_MEMORY" in alice.run("logs", job).stdout, "it has run out", 30)
    bob.ok("cancel", neighbour)
    alice.run("wait", job)
    result = alice.json("show", job)
    assert (result["state"], result["restarts"]) == (("succeeded", 1) if is_users_choice else ("failed", 0))
