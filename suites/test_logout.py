"""The service's jobs keep their phases when all that their user has in /dev/shm is deleted, as logind can do.

test_packages.py has the real logind.
"""

from rig import until

WAITS = """import gpuyard, os, time
print(os.environ["GPUYARD_PHASES"])
for step in range(40):
    with gpuyard.phase("GpuCompute"):
        time.sleep(0.005)
    gpuyard.step()
    while step == 19 and not os.path.exists("go"):
        time.sleep(0.02)
"""


def submit_and_wait_for_half(user):
    job = user.submit("--", "python3", "-c", WAITS)
    until(lambda: '"steps": 20' in user.run("report", job, "--json").stdout, "it is half way")
    return job


def steps_at_the_end(user, job):
    (user.home / "go").touch()
    user.ok("wait", job)
    return user.json("report", job)["steps"]


def test_phases_outlast_a_logout_and_leave_nothing(team):
    alice = team.alice
    job = submit_and_wait_for_half(alice)
    team.root.shell("find /dev/shm -mindepth 1 -user alice -delete")
    assert team.carol.json("report", job)["steps"] == 20
    folder = alice.ok("logs", job).strip()
    assert team.bob.execute("ls", folder).returncode and alice.execute("mkdir", f"{folder}/../mine").returncode
    assert alice.shell("findmnt --noheadings --output SOURCE --target $0", folder).split()[-1] == "gpuyard"
    assert steps_at_the_end(alice, job) == 40
    until(lambda: team.root.shell("ls /run/gpuyard/phases") == "", "its folder is gone")


def test_phases_in_dev_shm_are_still_found_by_a_service_that_has_a_better_place(idle_team):
    """That is where the first release put them, and where a service that can't have its own place does."""
    team, alice = idle_team, idle_team.alice
    team.root.shell("mkdir -p /run/gpuyard && mount -t tmpfs -o ro none /run/gpuyard")
    team.start()
    job = submit_and_wait_for_half(alice)
    assert alice.ok("logs", job).startswith("/dev/shm/gpuyard-phases-")
    team.stop()
    team.root.shell("umount /run/gpuyard")
    team.start()
    assert alice.prints("--", "printenv", "GPUYARD_PHASES").startswith("/run/gpuyard/phases/")
    assert alice.json("report", job)["steps"] == 20
    assert steps_at_the_end(alice, job) == 40
    until(lambda: team.root.shell("ls /dev/shm") == "", "its folder is gone")
