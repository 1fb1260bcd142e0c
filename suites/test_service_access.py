"""The system service: who a job runs as, and who may do what."""

import json

import pytest
from rig import until
from team import LAB, NAMES

SOCKET = "/var/lib/gpuyard/gpuyard.sock"
ASK = """
import socket, sys
daemon = socket.socket(socket.AF_UNIX)
daemon.connect(sys.argv[1])
daemon.sendall(b'{"version": 4, "request": %s}\\n' % sys.argv[2].encode())
print(daemon.makefile().readline())
"""


def ask(user, request):
    """What a client of somebody's own making is told."""
    return user.execute("python3", "-c", ASK, SOCKET, json.dumps(request)).stdout


@pytest.mark.parametrize("verb", ["submit", "run"])
def test_a_job_is_its_submitters_in_every_way(team, verb):
    alice = team.alice
    alice.environment |= {"USER": "root", "LOGNAME": "root"}
    script = "id -u; id -G; ulimit -Sn; ulimit -Hn; umask; pwd; touch made; env; grep Cap[PEA] /proc/self/status"
    said = alice.shell(f"ulimit -n 300; ulimit -Sn 200; umask 027; gpuyard {verb} -- sh -c '{script}'")
    if verb == "submit":
        alice.ok("wait", 1)
        said = alice.ok("logs", 1)
    lines = said.splitlines()
    assert lines[0] == str(alice.uid) and set(lines[1].split()) == {str(alice.uid), str(LAB), "44"}
    assert lines[2:6] == ["200", "300", "0027", str(alice.home)]
    assert "ROOTS_SECRET" not in said and "HANDOVER" not in said
    assert all(line.endswith("0" * 16) for line in lines[-3:])
    assert (alice.home / "made").stat().st_uid == alice.uid
    assert alice.json("show", 1)["user"] == "alice"


def test_a_notification_runs_as_the_owner_and_limits_cannot_be_claimed(team):
    team.alice.prints("--notify-on", "end", "--notify", "id -u > told", "--", "true")
    told = team.alice.home / "told"
    until(lambda: told.exists() and told.read_text() == f"{team.alice.uid}\n", "she is told")

    attributes = {"umask": 0, "limits": [[7, 4000, 4000]], "nice": -20, "cpus": []}
    submission = {
        "token": 1,
        "request": {"gpus": 0, "models": [], "viewpoint": {}},
        "options": {},
        "command": {"argv": ["/bin/sh", "-c", "ulimit -Hn; /usr/bin/nice"], "cwd": "/"},
        "mode": {"detached": {"variables": [], "attributes": attributes}},
    }
    team.bob.prefix += ["prlimit", "--nofile=100"]
    job = json.loads(ask(team.bob, {"submit": submission}))["submitted"]
    team.bob.ok("wait", job)
    assert team.bob.ok("logs", job).split() == ["100", "0"]


def test_every_verb_as_owner_other_user_and_admin(team):
    alice, bob = team.alice, team.bob
    trainee = ["--mem", "4G", "--move", "restart", "--signal", "USR1", "--", "testjob", "--train", "s3cret"]
    for actor, group in [(alice, "g"), (team.carol, "alice/g"), (team.root, "alice/g")]:
        running = alice.submit(*trainee)
        until(lambda running=running: "from step" in alice.ok("logs", running), "it trains")
        queued = alice.submit("--group", "g", "--after", running, "--", "echo", "s3cret")
        failed = alice.submit("--gpus", "0", "--", "s3cret")
        alice.reaches(failed, "failed")
        verbs = [
            ["logs", running],
            ["report", running],
            ["hold", queued],
            ["release", queued],
            ["priority", "--to=-1", queued],
            ["rerun", failed],
            ["move", running],
            ["suspend", running],
            ["resume", running],
            ["cancel", queued],
            ["cancel", running],
        ]
        assert "no group" in bob.fails("cancel", "--group", "g") + bob.fails("hold", "--group", "alice/g")
        assert queued in [job["id"] for job in actor.json("ps", "--group", group)]
        assert "s3cret" in actor.ok("show", running) and "from step" in actor.ok("logs", running)
        for view in (["ps", "--all"], ["ps"], ["show", running], ["show", failed], ["gpus"], ["metrics"]):
            assert "s3cret" not in bob.ok(*view) + bob.ok(*view, "--json")
        assert "s3cret" not in ask(bob, "look") + ask(bob, "roster") + bob.run("wait", failed).stderr
        assert f"alice's job {running}" in bob.ok("gpus") and "alice" in bob.ok("ps")
        for request in ({"attach": running}, {"started": running}, {"enter": {"job": running, "token": ""}}):
            assert all("is alice's" in ask(other, request) for other in (bob, team.carol))
        for verb in verbs:
            assert "is alice's" in bob.fails(*verb)
            actor.ok(*verb)
            if verb[0] in ("move", "resume"):
                until(lambda job=running: alice.json("show", job)["gpu_memory_used_bytes"], "it is back")
        assert alice.json("show", running)["state"] == "cancelled"

    for verb in (["drain", "0"], ["drain", "--undo", "0"], ["drain", "--by", "1h"], ["drain", "--undo"], ["rebalance"]):
        assert "only root or an admin" in alice.fails(*verb)
        team.carol.ok(*verb)
    for verb in (["usage"], ["audit"], ["rebalance", "--dry-run"], ["daemon", "status"], ["metrics", "--since", "1h"]):
        bob.ok(*verb)
    outsider = alice.outsider(0, "1G")
    assert all("only its owner" in other.fails("adopt", outsider.pid) for other in (bob, team.carol))
    alice.ok("cancel", alice.ok("adopt", outsider.pid, "--mem", "2G").strip())
    assert outsider.wait() != 0

    trail = {(entry["user"], entry["action"], bool(entry["refusal"])) for entry in team.carol.json("audit")}
    assert {("alice", "submit", False), ("bob", "cancel", True), ("carol", "cancel", False)} <= trail
    assert {entry["user"] for entry in bob.json("audit")} == {"bob"}
    assert "only root or an admin" in alice.fails("daemon", "stop")
    team.carol.ok("daemon", "stop")
    assert team.service.wait() == 0


def test_the_files_tell_others_no_more_than_the_socket(team):
    team.alice.environment["TOKEN"] = "s3cret"
    team.alice.prints("--", "sh", "-c", "echo s3cret")
    team.alice.reaches(team.alice.submit("--", "sh", "-c", "sleep 600", "s3cret.py"), "running")
    search = ["grep", "-rls", "-D", "skip", "s3cret", "/var/lib/gpuyard", "/tmp/gpuyard-claims"]
    assert team.bob.execute(*search).stdout == ""
    assert team.carol.execute(*search).stdout.split() == [f"{team.folder_of(team.alice)}/logs/1.log"]


def test_links_pipes_and_closed_folders_gain_nothing(team):
    alice, folder = team.alice, team.folder_of(team.alice)
    vault = team.root.home / "vault"
    vault.write_text("s3cret")
    alice.prints("--", "echo")
    alice.shell(f"cd {folder}/logs; ln -sf {vault} 1.log; ln -s {vault} 2.log; mkfifo 3.log 1.phases")
    for job in (2, 3):
        assert "12B of output lost here" in alice.prints("--", "echo", "overwritten")
        assert "s3cret" not in team.root.ok("logs", job) + team.root.fails("logs", 1) + team.root.ok("report", 1)

    for trap in ("ln -s $1 $0", "mkfifo $0"):
        swap = f'for file in {folder}/attempts/$GPUYARD_ATTEMPT*; do rm $file; sh -c "$1" $file {vault}; done'
        job = alice.submit("--grace", "1s", "--", "sh", "-c", f"{swap}; echo done; sleep 600", "-", trap)
        until(lambda job=job: "done" in alice.ok("logs", job), "it has swapped its files")
        team.stop()
        team.start()
        team.carol.ok("cancel", job)
    assert vault.read_text() == "s3cret"

    closed = alice.home / "closed"
    script = f"mkdir {closed}; cd {closed}; chmod 0 .; gpuyard submit -- true"
    assert "can't enter its folder" in alice.reaches(int(alice.shell(script)), "failed")["reason"]
    alice.shell(f"chmod 0 {folder}/attempts")
    assert "could not be started" in alice.reaches(alice.submit("--", "true"), "failed")["reason"]
    assert team.bob.prints("--", "echo", "fine") == "fine\n"


def test_only_root_is_trusted_to_serve_or_to_configure(team):
    assert "only root can run" in team.alice.fails("daemon", "run", "--system")
    team.root.shell("chown alice /etc/gpuyard/config.toml")
    assert "others than root can change it" in team.bob.run("ps").stderr

    team.stop()
    assert "isn't running" in team.bob.fails("submit", "--", "true")
    impostor = f"""
import os, socket, time
server = socket.socket(socket.AF_UNIX)
os.umask(0)
server.bind("/var/lib/gpuyard/system/gpuyard.sock")
os.setuid({team.alice.uid})
server.listen()
time.sleep(600)
"""
    team.root.start("python3", "-c", impostor)
    until(lambda: "served by alice and not by root" in team.bob.fails("submit", "--", "true"), "bob won't talk to her")


def test_a_service_in_a_folder_of_its_own(idle_team):
    team, folder = idle_team, idle_team.node.folder / "service"
    for user in team.node.users:
        user.environment["GPUYARD_HOME"] = str(folder)
    team.start()
    assert team.alice.prints("--", "id", "-u") == f"{team.alice.uid}\n"
    assert (folder / "gpuyard.sock").is_socket()


def test_a_name_that_is_a_formula_stays_text(team):
    odd = team.person(NAMES["=1+1"])
    odd.prints("--", "true")
    assert odd.ok("usage", "--csv").splitlines()[1].startswith("'=1+1,0.0")
