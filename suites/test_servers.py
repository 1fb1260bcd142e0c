"""A laptop and three servers, over real OpenSSH."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import threading

import pytest
from conftest import require
from rig import REPOSITORY, until
from test_top import Pane

HOLD = ["--", "testjob", "--hold", "1h"]


def submit(user, server, *arguments):
    return user.ok("--server", server, "submit", *arguments).split()


def runs_there(pattern):
    """On the first server."""
    return subprocess.run(["pgrep", "-u", "60011", "-fx", pattern]).returncode == 0


def test_commands_run_on_a_named_server_and_ids_name_jobs_anywhere(lab):
    laptop = lab.laptop
    [one] = submit(laptop, "a", "--name", "first", "--", "sh", "-c", "echo $PLACE; exit 3")
    [two] = submit(laptop, "b", *HOLD)
    assert (one, two) == ("a:1", "b:1")
    waited = laptop.run("wait", one)
    assert waited.returncode == 1 and "a: job 1 (first) failed" in waited.stderr
    assert laptop.ok("logs", one) == "a\n"
    assert [laptop.json("show", one)[key] for key in ("server", "id", "exit_code")] == ["a", 1, 3]
    assert laptop.ok("wait", "--any", two, submit(laptop, "c", "true")[0]) == "c:1\n"
    assert laptop.run("wait", "--timeout", "1s", two).returncode == 124
    assert json.loads(laptop.run("show", "--json", "a:99").stdout)["error"]["code"] == "not_found"
    assert "its own server" in laptop.fails("--server", "a", "submit", "--after", two, "true")
    assert submit(laptop, "any", "--after", two, "true") == ["b:2"]

    jobs = laptop.json("--server", "all", "ps", "--all")
    assert [(job["server"], job["id"]) for job in jobs] == [("a", 1), ("b", 1), ("b", 2), ("c", 1)]
    assert [gpu["server"] for gpu in laptop.json("gpus", "--server", "all")] == ["a", "a", "b", "b", "c"]
    assert "b:1  testjob" in laptop.ok("--server", "all", "ps")
    laptop.ok("cancel", two, one)
    assert {row["server"] for row in laptop.json("--server", "all", "usage")} == {"a", "b", "c"}
    assert laptop.ok("--server", "all", "usage", "--csv").splitlines()[1].split(",")[-3] == "3"


def test_arguments_arrive_byte_for_byte_and_only_named_variables_travel(lab):
    laptop = lab.laptop
    laptop.environment |= {"SECRET": "kept here", "NAMED": "sent 'along'"}
    words = [b"", b"a b", b"$(touch x) `y` \\ ' \" ! *", b"\xff\xfe", b"two\nlines\n", b"--server", b"a:1"]
    script = 'printf "%s|" "$@" "${SECRET-none}" "$NAMED" "$SET" "$PLACE"'
    options = ["--env", "NAMED", "--env", "SET=1=2", "--", "sh", "-c", script, "sh", *words]
    expected = b"|".join([*words, b"none", b"sent 'along'", b"1=2", b"b|"])

    def printed(*arguments):
        return subprocess.check_output([*laptop.prefix, "gpuyard", *arguments], env=laptop.environment)

    assert printed("--server", "b", "run", *options) == expected
    job = printed("--server", "b", "submit", *options).decode().strip()
    laptop.ok("wait", job)
    assert printed("logs", job) == expected
    reason = "it's $HOME; \\ !"
    laptop.ok("cancel", "--reason", reason, job := submit(laptop, "b", *HOLD)[0])
    assert laptop.json("show", job)["reason"].endswith(reason)


def test_a_run_has_our_input_and_status_and_ends_with_its_link(lab):
    assert lab.laptop.shell("echo in | gpuyard --server any run -- sh -c 'cat; exit 7'; echo $?") == "in\n7\n"
    assert lab.laptop.run("--server", "c", "run", "--", "sh", "-c", "exit 255").returncode == 255
    running = lab.laptop.start("gpuyard", "--server", "c", "run", *HOLD, stdout=subprocess.PIPE)
    assert running.stdout.readline().startswith("on ")
    [job] = lab["c"].user.json("ps")
    running.kill()
    lab["c"].user.reaches(job["id"], "cancelled")


@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_a_signal_reaches_a_run_which_can_still_print(lab, name):
    script = f"trap 'echo saved; exit 9' {name}; echo ready; while :; do sleep 0.1; done"
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    running = lab.laptop.start("gpuyard", "--server", "a", "run", "--", "sh", "-c", script, **options)
    assert running.stdout.readline() == "ready\n"
    os.killpg(running.pid, signal.Signals[f"SIG{name}"])
    assert (running.stdout.readline(), running.wait()) == ("saved\n", 9)


def test_ctrl_c_ends_a_loop_of_runs_and_a_list_leaves_typed_input_alone(lab):
    pane = Pane(lab.laptop)
    try:
        pane.press("gpuyard --server a gpus", "Enter", "echo typed-$((1+1))", "Enter")
        pane.shows("H100|A100", "typed-2")
        pane.press("for n in 1 2; do gpuyard --server a run -- testjob --hold 1h; done", "Enter")
        pane.shows("^on ")
        pane.press("C-c")
        until(lambda: not runs_there("gpuyard remote run .*"), "the run has ended")
        until(
            lambda: pane.press("echo over-$((1+1))", "Enter") or "over-2" in pane.tmux("capture-pane", "-p"), "it reads"
        )
        assert len(lab["a"].user.json("ps", "--all")) == 1
    finally:
        pane.tmux("kill-server")


def test_the_folder_and_the_program_are_checked_there_and_a_snapshot_travels(lab):
    laptop, there = lab.laptop, lab["a"].user
    assert 'no command "nosuch"' in laptop.fails("--server", "a", "submit", "nosuch")
    laptop.shell(
        "git init -q project && cd project && mkdir data out && printf 'data\\nout\\n'  > .gitignore"
        " && echo new > config && echo laptop  > data/set"
        " && echo 'mkdir -p out; cat config data/set | tee out/result' > train.sh"
    )
    laptop.prefix[-1] += "/project"
    assert "no folder" in laptop.fails("--server", "a", "submit", "sh", "train.sh")
    assert there.json("ps", "--all") == []

    there.shell("mkdir -p project/data && echo server > project/data/set && echo old > project/config")
    [job] = submit(laptop, "a", "--snapshot", "sh", "train.sh")
    laptop.ok("wait", job)
    assert laptop.ok("logs", job) == "new\nserver\n"
    assert there.shell("cat project/out/result project/config") == "new\nserver\nold\n"
    assert laptop.ok("--server", "b", "run", "--snapshot", "cat", "config") == "new\n"

    laptop.shell("for f in go data/go; do printf '#!/bin/sh\\necho went' > $f; chmod +x $f; done")
    assert "there is no data/go there" in laptop.fails("--server", "a", "submit", "--snapshot", "data/go")
    laptop.ok("wait", *submit(laptop, "a", "--snapshot", "./go"))

    laptop.shell("printf '#SBATCH --array=1-2\\necho task $SLURM_ARRAY_TASK_ID in $PWD\\n' > job.sbatch")
    tasks = submit(laptop, "a", "--script", "job.sbatch")
    laptop.ok("wait", *tasks)
    assert laptop.ok("logs", tasks[1]) == f"task 2 in {there.home}/project\n"


def test_any_goes_by_room_and_a_group_is_followed_everywhere(lab):
    laptop = lab.laptop
    for _ in range(2):
        lab["a"].user.submit(*HOLD)
    assert "no server can take it" in laptop.fails("--server", "any", "submit", "--gpus", 3, "true")
    ids = submit(laptop, "any", "--group", "g", "--each", "n=1..9", "--", "echo", "{n}")
    assert [name[0] for name in ids] == [*"bbbbbbccc"]
    laptop.ok("--server", "all", "wait", "--group", "g")
    assert [laptop.ok("logs", job) for job in ids] == [f"{n}\n" for n in range(1, 10)]

    lab["b"].user.submit("--gpus", 2, "--time", "2h", *HOLD)
    lab["c"].user.submit("--time", "1h", *HOLD)
    assert submit(laptop, "any", "true")[0].startswith("c:")


def test_a_server_that_is_down_or_unknown_to_ssh_is_named_and_the_rest_answer(lab):
    laptop = lab.laptop
    laptop.ok("--server", "all", "gpus")
    lab["a"].set_link("down")
    result = laptop.run("--server", "all", "gpus", "--json")
    assert {gpu["server"] for gpu in json.loads(result.stdout)} == {"b", "c"}
    assert result.returncode == 0 and "a is unknown" in result.stderr
    assert submit(laptop, "any", "--gpus", 2, "true") == ["b:1"]

    lab.configure_ssh(
        f"Host stranger\n HostName {lab['b'].address}\n HostKeyAlias stranger\n StrictHostKeyChecking yes"
    )
    assert "Host key verification failed" in laptop.fails("--server", "stranger", "submit", "true")
    assert laptop.run("--server=-oProxyCommand=touch x", "ps").returncode == 2


def test_a_jump_host_and_the_users_own_shared_connection_are_used(lab):
    own = lab.folder / "socket"
    lab.configure_ssh(
        f"Host far\n HostName 127.0.0.1\n HostKeyAlias 10.9.0.2\n ProxyJump b\n"
        f" ControlMaster auto\n ControlPath {own}\n ControlPersist 1m"
    )
    assert lab.laptop.ok("--server", "far", "run", "printenv", "PLACE") == "b\n"
    assert own.is_socket()


def test_a_link_that_drops_just_after_a_job_is_queued_does_not_queue_it_again(lab):
    lab["a"].wrap_program(
        'if [ "$1 $2" = "remote submit" ] && mkdir "$HOME/once" 2>/dev/null; '
        'then "$real" "$@" >/dev/null; kill -KILL $PPID; exit; fi'
    )
    result = lab.laptop.run("--server", "a", "submit", "--each", "n=1,2", "echo", "{n}")
    assert result.stdout == "a:1\na:2\n" and "trying again" in result.stderr
    assert len(lab["a"].user.json("ps", "--all")) == 2


def test_every_job_of_a_sweep_runs_once_while_links_are_cut(lab):
    laptop, dice, is_over = lab.laptop, random.Random(22), threading.Event()
    cuts = []

    def cut_links():
        while not is_over.wait(dice.uniform(0.05, 0.4)):
            server = dice.choice(list(lab.servers.values()))
            cuts.append(server)
            if dice.random() < 0.7:
                server.drop_connections()
            else:
                server.set_link("down")
                is_over.wait(dice.uniform(0.1, 1))
                server.set_link("up")

    cutter = threading.Thread(target=cut_links)
    cutter.start()
    ids = []
    try:
        for first in itertools.count(0, 6):
            if first >= 120 and len(cuts) >= 30:
                break
            sweep = ["--each", f"n={first}..{first + 5}", "--", "sh", "-c", "echo {n} >> ran; sleep 0.1"]
            while (result := laptop.run("--server", "any", "submit", *sweep)).returncode:
                assert "nothing was queued" in result.stderr and not result.stdout, result
            ids += result.stdout.split()
    finally:
        is_over.set()
        cutter.join()
    laptop.ok("wait", *ids)
    ran = [server.user.shell("cat ran").split() for server in lab.servers.values()]
    assert sorted(map(int, itertools.chain(*ran))) == list(range(first)) and all(ran)


def test_a_wait_outlasts_its_link_and_tells_of_a_failure_that_another_wait_has_heard(lab):
    submit(lab.laptop, "a", "--", "sh", "-c", "testjob --until go; exit 3")
    waiting = lab.laptop.start("gpuyard", "--server", "a", "wait", "--all", stderr=subprocess.PIPE)
    until(lambda: runs_there("gpuyard wait --all"), "it waits there")
    lab["a"].drop_connections()
    lab["a"].set_link("down")
    assert "tried again" in waiting.stderr.readline()
    lab["a"].user.shell("touch go; gpuyard wait --all; true")
    lab["a"].set_link("up")
    assert waiting.wait() == 1 and "exited with status 3" in waiting.stderr.read()


@pytest.mark.parametrize("words", [["wait"], ["logs", "-f"]])
def test_what_only_watches_ends_with_its_client(lab, words):
    [job] = submit(lab.laptop, "a", *HOLD)
    watching, line = lab.laptop.start("gpuyard", *words, job), " ".join(["gpuyard", *words, "1"])
    until(lambda: runs_there(line), "it watches there")
    watching.kill()
    until(lambda: not runs_there(line), "it has ended there")


def test_a_server_without_this_releases_additions_still_takes_jobs_and_is_listed(lab):
    lab["c"].wrap_program("""[ "$1" != remote ] || { echo "error: unrecognized subcommand 'remote'" >&2; exit 2; }""")
    assert submit(lab.laptop, "c", "--name", "it's old", *HOLD) == ["c:1"]
    assert [job["name"] for job in lab.laptop.json("--server", "all", "ps")] == ["it's old"]
    lab.laptop.ok(
        "wait", *lab.laptop.shell("printf 'echo a\\necho b\\n' | gpuyard --server c submit --gpus 0 --from -").split()
    )
    assert lab.laptop.ok("logs", "c:3") == "b\n"
    assert (
        "c is passed over: its gpuyard is of an older release"
        in lab.laptop.run("--server", "any", "submit", "true").stderr
    )
    submit(lab.laptop, "a", "--name", "newer", *HOLD)
    lab["b"].set_link("down")
    pane = Pane(lab.laptop)
    try:
        pane.press("gpuyard --server all top", "Enter")
        pane.shows(r"^a:\d+ +me +newer", r"^c:1 +me +it's old", "^b +unknown")
    finally:
        pane.tmux("kill-server")


@pytest.fixture
def python_laptop(lab):
    lab.laptop.environment["PYTHONPATH"] = str(REPOSITORY / "python")
    return lab.laptop


def test_the_python_package_submits_to_another_server(python_laptop):
    script = """import gpuyard
first = gpuyard.submit(["sh", "-c", "echo $PLACE $SEED"], server="b", env={"SEED": "7"})
second = gpuyard.submit(["true"], server="any", after=first).wait(check=True)
print(first.server, first.id, second, first.logs(), end="")"""
    assert python_laptop.execute("python3", "-c", script).stdout == "b 1 b:2 b 7\n"


@pytest.fixture
def dask(lab):
    """Starts the recipe, with the workers' Python on each server's PATH, and gives its process."""
    require(os.environ.get("EXPERIMENTS_BIN"), "needs EXPERIMENTS_BIN, with Dask")
    [packages] = (REPOSITORY / os.environ["EXPERIMENTS_BIN"]).parent.glob("lib/*/site-packages")
    for server in lab.servers.values():
        # The user can't enter root's home, where the packages are.
        server.as_root(f"mkdir /run/packages && mount --bind {packages} /run/packages")
        with (server.user.home / ".profile").open("a") as profile:
            profile.write("export PYTHONPATH=/run/packages\n")
        shutil.copy(REPOSITORY / "examples/recipes/one_queue.py", server.user.home)
    lab.laptop.environment["PYTHONPATH"] = str(packages)

    def start(commands):
        (lab.laptop.home / "commands.txt").write_text("".join(f"{line}\n" for line in commands))
        options = ["--ssh", " ".join(lab.ssh), "--patience", 1, "commands.txt", *lab.servers]
        return lab.laptop.start(
            "python3", REPOSITORY / "examples/recipes/one_queue.py", *options, stdout=subprocess.PIPE
        )

    return start


def test_a_dask_sweep_follows_the_server_that_frees_up_and_a_lost_worker_repeats_nothing(lab, dask):
    blockers = {
        name: server.user.submit("--gpus", len(server.node.minors()), *HOLD) for name, server in lab.servers.items()
    }
    sweep = dask([f"echo {n} >> ran; testjob --until go" for n in range(8)])
    until(
        lambda: all(len(server.user.json("ps", "--all")) > 1 for server in lab.servers.values()), "each has been tried"
    )
    lab["c"].user.ok("cancel", blockers["c"])
    until((lab["c"].user.home / "ran").exists, "c has begun one")
    subprocess.run(["pkill", "-KILL", "--ns", lab["c"].prefix[2], "--nslist", "net", "-f", "one_queue.py"], check=True)
    lab["b"].user.shell("touch go")
    lab["b"].user.ok("cancel", blockers["b"])
    lines = sweep.communicate()[0].splitlines()
    assert sum(line.startswith("succeeded b:") for line in lines) == 7 and sweep.returncode == 1, lines
    assert sum(line.startswith("unknown") for line in lines) == 1
    ran = [lab[name].user.shell("cat ran").split() for name in "bc"]
    assert sorted(map(int, itertools.chain(*ran))) == list(range(8))
