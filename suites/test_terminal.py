"""`run` under an interactive shell on a real terminal."""

import os
import re
import signal
import sys
from pathlib import Path

import pexpect
import pytest
from rig import until

PROMPT = "ready> "


class Terminal:
    def __init__(self, user, columns=80):
        environment = user.environment | {"PS1": PROMPT, "TERM": "xterm"}
        arguments = ["--norc", "--noediting"]
        self.shell = pexpect.spawn(
            "bash", arguments, env=environment, cwd=user.home, encoding="utf-8", timeout=60, echo=False
        )
        self.shell.setwinsize(24, columns)
        self.prompt()

    def prompt(self):
        self.shell.expect_exact(PROMPT)
        return self.shell.before

    def type(self, line, then):
        self.shell.sendline(line)
        self.shell.expect_exact(then)
        return self.shell.before

    def ask(self, line):
        return self.type(line, PROMPT).strip("\r\n")


@pytest.fixture
def terminal(user):
    terminal = Terminal(user)
    yield terminal
    terminal.shell.close(force=True)


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0]
    except OSError:
        return None


def is_pending(pid, number):
    mask = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(mask, 16) >> (number - 1) & 1


def test_pdb_works_and_ctrl_c_reaches_it_without_ending_it(user, terminal):
    (user.home / "debugged.py").write_text("answer = 6 * 7\nbreakpoint()\nraise SystemExit(3)\n")
    terminal.type(f"gpuyard run --mem 20G -- {sys.executable} debugged.py", "(Pdb) ")
    assert "42" in terminal.type("p answer", "(Pdb) ")
    assert "80" in terminal.type("import os; os.get_terminal_size().columns", "(Pdb) ")
    terminal.shell.sendintr()
    terminal.shell.expect_exact("--KeyboardInterrupt--")
    terminal.ask("continue")
    assert terminal.ask("echo $?") == "3"


def test_ctrl_c_ends_the_job_and_the_loop_around_it(user, terminal):
    loop = "bash -c 'for i in 1 2; do gpuyard run --retries 3 -- sh -c \"echo going; exec sleep 600\"; done'"
    terminal.type(loop, "going")
    terminal.shell.sendintr()
    terminal.prompt()
    assert terminal.ask("echo $?") == "130"
    assert [(job["state"], job["exit_code"]) for job in user.json("ps", "--all")] == [("cancelled", 130)]


def test_an_interrupt_in_a_jobs_first_moment_is_no_failure_to_retry(user):
    # On one core, where waking gives no turn, the job often signals its group and dies before its shim runs again.
    core, runs = min(os.sched_getaffinity(0)), 50
    command = ["setsid", "--wait", "taskset", "--cpu-list", core, "chrt", "--batch", 0, "gpuyard", "run"]
    for _ in range(runs):
        assert user.execute(*command, "--retries", 1, "--", "sh", "-c", "kill -INT 0").returncode == 130
    until(lambda: not user.json("ps"), "all have ended")
    assert [(job["state"], job["restarts"]) for job in user.json("ps", "--all")] == [("cancelled", 0)] * runs


def test_ctrl_z_bg_and_fg(user, terminal):
    terminal.type("gpuyard run -- sh -c 'echo $$ > pid; echo going; read line; echo got $line; exit 4'", "going")
    pid = (user.home / "pid").read_text().strip()
    for _ in range(2):
        terminal.shell.sendcontrol("z")
        assert "Stopped" in terminal.prompt()
        assert state_of(pid) == "T"
        # In the background it stops again as soon as it reads the terminal.
        terminal.ask("bg")
        until(lambda: "Stopped" in terminal.ask("jobs"), "the shell sees it stopped")
        terminal.type("fg", "exit 4'")
        until(lambda: state_of(pid) == "S", "it runs again")
    assert "got it" in terminal.ask("it")
    assert terminal.ask("echo $?") == "4"


def test_ctrl_z_gives_the_terminal_back_from_a_job_that_is_stopped_already(user, terminal):
    terminal.type("gpuyard run -- sh -c 'echo $$ > pid; echo going; kill -STOP $$; echo resumed'", "going")
    until(lambda: state_of((user.home / "pid").read_text().strip()) == "T", "it has stopped")
    terminal.shell.sendcontrol("z")
    assert "Stopped" in terminal.prompt()
    assert terminal.ask("fg").endswith("\nresumed")


def test_ctrl_z_gives_the_terminal_back_when_the_shim_learns_of_it_and_of_the_stop_at_once(user, terminal):
    script = "echo $$ $PPID $(ps -o ppid= $PPID) > pids; echo going; read line; echo resumed"
    terminal.type(f"gpuyard run -- sh -c '{script}'", "going")
    job, shim, run = map(int, (user.home / "pids").read_text().split())
    until(lambda: state_of(shim) == "S", "the shim waits")
    for pid in (shim, job):
        os.kill(pid, signal.SIGSTOP)
        until(lambda pid=pid: state_of(pid) == "T", "it has stopped")
    terminal.shell.sendcontrol("z")
    until(lambda: is_pending(shim, signal.SIGTSTP), "the terminal has signalled")
    until(lambda: not is_pending(run, signal.SIGTSTP) and state_of(run) == "S", "`run` has passed it on")
    os.kill(shim, signal.SIGCONT)
    assert "Stopped" in terminal.prompt()
    assert terminal.ask("fg\n").endswith("\nresumed")


def test_a_killed_job_leaves_the_terminal_as_it_found_it(terminal):
    before = terminal.ask("stty -g")
    terminal.ask("gpuyard run -- sh -c 'stty raw; kill $$'")
    assert terminal.ask("stty -g") == before


def test_leftovers_are_announced_and_ctrl_c_ends_the_wait_for_them(terminal):
    terminal.type("gpuyard run --grace 1h -- sh -c 'trap \"\" TERM INT; sleep 600 &'", "1 process still running")
    terminal.shell.sendintr()
    terminal.prompt()


def test_a_stopped_job_can_be_cancelled(user, terminal):
    terminal.type("gpuyard run -- sh -c 'echo going; exec sleep 600'", "going")
    terminal.shell.sendcontrol("z")
    terminal.prompt()
    assert terminal.ask("gpuyard cancel 1; echo $?") == "0"
    assert user.json("show", 1)["exit_code"] == 143


def test_waiting_shows_the_place_in_the_queue_and_ctrl_c_leaves_it(user, terminal):
    jobs = [user.submit("--gpus", 8, "--", "sleep", 600) for _ in range(2)]
    terminal.type("gpuyard run -- touch ran", "number 2 in the queue")
    user.ok("cancel", jobs[1])
    terminal.shell.expect_exact("number 1 in the queue")
    terminal.shell.sendintr()
    terminal.prompt()
    assert terminal.ask("echo $?") == "130"
    user.reaches(3, "cancelled")


def test_a_dropped_connection_ends_a_run_job_and_nothing_else(user, terminal):
    assert terminal.ask("gpuyard submit -- sleep 600") == "1"
    daemon = user.json("daemon", "status")["pid"]
    terminal.ask("nohup gpuyard run -- sleep 600 > /dev/null 2>&1 &")
    until(lambda: [job["state"] for job in user.json("ps")] == ["running"] * 2, "both run")
    terminal.type("gpuyard run -- sh -c 'setsid sleep 600 & echo $! > pid; echo going; wait'", "going")
    terminal.shell.ptyproc.fileobj.close()
    assert user.reaches(3, "cancelled")["exit_code"] == 129
    assert state_of((user.home / "pid").read_text().strip()) is None
    assert [(job["id"], job["state"]) for job in user.json("ps")] == [(1, "running"), (2, "running")]
    assert user.json("daemon", "status")["pid"] == daemon


@pytest.mark.parametrize("columns", [40, 80, 200])
def test_tables_fit_and_colour_follows_no_color(user, columns):
    for _ in range(3):
        user.submit("--gpus", 8, "--mem", "50G", "--name", "実験" * 40, "--", "sh", "-c", "sleep 600", "x" * 300)
    terminal = Terminal(user, columns)
    for command in ("ps", "gpus", "show 2", "doctor"):
        plain = terminal.ask(f"NO_COLOR=1 gpuyard {command}")
        assert "\x1b" not in plain
        assert max(len(re.sub("[実験]", "..", line)) for line in plain.splitlines()) <= columns, plain
        assert "\x1b[" in terminal.ask(f"gpuyard {command}")
        assert "\x1b" not in terminal.ask(f"gpuyard {command} | cat")


def test_a_shell_holds_its_gpu_until_it_exits(user, terminal):
    (user.home / ".bashrc").write_text("PS1='inner> '")
    terminal.type("SHELL=/bin/bash gpuyard shell --pin 3", "inner> ")
    assert user.node.description()["gpus"][3]["uuid"][4:] in terminal.type("testjob", "inner> ")
    terminal.shell.sendintr()
    terminal.shell.expect_exact("inner> ")
    terminal.type("sleep 600 & echo $! > pid", "inner> ")
    waiting = user.submit("--pin", 3, "--", "true")
    until(lambda: "job 1" in (user.json("show", waiting)["reason"] or ""), "the GPU is held")
    assert "holds no GPU" in terminal.ask("exit 0")
    user.ok("wait", 1, waiting)
    assert state_of(int((user.home / "pid").read_text())) is None

    terminal.type("SHELL=/bin/bash gpuyard shell --grace 1h", "inner> ")
    user.ok("cancel", 3)
    terminal.prompt()
    assert terminal.ask("echo back") == "back"


def test_waiting_for_a_group_shows_progress_and_an_estimate(user, terminal):
    user.ok("submit", "--group", "g", "--each", "n=1,2,3", "--", "testjob", "--until", "./{n}")
    terminal.type("gpuyard wait --group g", "0 of 3 ended")
    (user.home / "1").touch()
    terminal.shell.expect(r"1 of 3 ended, about \w+ left")
    for name in "23":
        (user.home / name).touch()
    terminal.prompt()
    assert terminal.ask("echo $?") == "0"
