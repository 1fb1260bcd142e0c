"""`top` in tmux, under a shell."""

import json
import os
import re
import signal
import subprocess

import pytest
from rig import BUILD, until


class Pane:
    def __init__(self, user):
        self.user = user
        self.tmux("new", "-d", "-x", 80, "-y", 24, "PS1='ready> ' exec dash -i")
        self.shows("ready>")

    def tmux(self, *arguments):
        result = self.user.execute("tmux", "-u", "-S", self.user.home / "tmux", *arguments)
        assert result.returncode == 0, result
        return result.stdout

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def shows(self, *patterns, without=None):
        def screen():
            self.last = self.tmux("capture-pane", "-p")
            found = all(re.search(pattern, self.last, re.MULTILINE) for pattern in patterns)
            return found and not (without and re.search(without, self.last)) and self.last

        try:
            return until(screen, f"the screen has {patterns}", seconds=60)
        except AssertionError:
            print(self.last)
            raise

    def open_top(self):
        self.press("gpuyard top", "Enter")
        self.shows(r"CPU \d+%", "q quit")
        return int(subprocess.check_output(["pgrep", "-P", self.state("pane_pid"), "-x", "gpuyard"]))

    def state(self, name):
        return self.tmux("display", "-p", f"#{{{name}}}").strip()

    def modes(self):
        stty = subprocess.check_output(["stty", "-g", "-F", self.state("pane_tty")])
        return stty, self.state("alternate_on"), self.state("cursor_flag")


@pytest.fixture
def pane(user):
    pane = Pane(user)
    yield pane
    pane.user.execute("tmux", "-S", user.home / "tmux", "kill-server")


def test_jobs_are_shown_sorted_filtered_read_and_cancelled(user, pane):
    script = r"printf 'step 1\rstep \033[1m2\033[0m\n\033]2;title\007\n'; exec testjob --alloc 30G --busy 90 --hold 1h"
    user.submit("--mem", "20G", "--name", "a\x1b[2J", "--", "testjob", "--alloc", "10G", "--busy", 40, "--hold", "1h")
    user.submit("--mem", "40G", "--name", "large", "--", "sh", "-c", script)
    user.submit("--gpus", 8, "--name", "wide", "--", "true")
    outsider = user.outsider(7, "5G")
    pane.open_top()
    small, large = r"1 \S+ +a\\u\{1b\}\[2J +0 +10.7G/20G +40%", r"2 \S+ +large +\d +30.7G/40G +90%"
    pane.shows(
        r"^  0 \S+ +40% +[▁-█]+ .* 10.7G/80G +34° +322W", rf"{small}.*\n +{large}", r"3 \S+ +wide .* needs 8 whole"
    )
    pane.shows(rf"p{outsider.pid} \S+ +testjob +7 +5.7G .* outside: test")

    pane.press("s", "s", "s", "s")
    pane.shows("USED/BOOKED▼", rf"{large}.*\n +{small}")
    pane.press("/", "LARGE", "Enter")
    pane.shows(large, without="wide|10.7G/20G")
    pane.press("l")
    pane.shows("The log of job 2", "^step 2$", re.escape(r"\u{1b}]2;title\u{7}"), without="step 1")
    assert pane.state("pane_title") != "title"
    pane.press("q", "Enter")
    pane.shows("GPU memory +30.7G now, peak 30.7G")
    pane.press("q", "?")
    pane.shows("cancel it, after asking")
    pane.press("q", "c")
    pane.shows(r"Cancel job 2 \(large\)\?")
    pane.press("n")
    pane.shows("job 2 is left alone")
    assert user.json("show", 2)["state"] == "running"
    pane.press("c", "y")
    pane.shows("job 2 has ended")
    assert [job["state"] for job in user.json("ps", "--all")] == ["running", "cancelled", "queued"]


def test_64_devices_fit_and_one_that_hangs_is_marked(node, user, pane):
    subprocess.run([BUILD / "standin", node.driver, "--gpus", "64"], check=True)
    pane.open_top()
    screen = pane.shows("64 GPUs", r" 63 +0%")
    assert re.findall(r"(\d+) +0% ▁", screen) == [str(index) for index in range(64)]
    gpus = node.description()["gpus"]
    gpus[9]["errors"] = {"all": "HANG"}
    gpus[63]["processes"] = [{"pid": 1, "bytes": 1 << 30, "utilization": 77}]
    node.edit(gpus=gpus)
    pane.shows("GPU 9: not answering", r" 9 +OLD", r"63 +77%")
    pane.press("g", "End")
    pane.shows("GPU 63 busy", gpus[63]["uuid"])
    # It must survive any size on every page, and the daemon's silence.
    for keys in (["g"], ["Enter"], ["q", "?"], ["q", "g"]):
        pane.press(*keys)
        for columns, lines in [(1, 1), (12, 3), (200, 5), (80, 24)]:
            pane.tmux("resize-window", "-x", columns, "-y", lines)
    daemon = json.loads(user.ok("daemon", "status", "--json"))["pid"]
    os.kill(daemon, signal.SIGSTOP)
    try:
        pane.shows("stale: these figures are")
        pane.press("q")
        pane.shows("ready> *$", without="panicked")
    finally:
        os.kill(daemon, signal.SIGCONT)


@pytest.mark.parametrize("ending", ["q", "C-c", signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_the_terminal_is_restored_however_it_ends(pane, ending):
    before = pane.modes()
    pid = pane.open_top()
    assert pane.modes()[1:] == ("1", "0")
    if isinstance(ending, str):
        pane.press(ending)
    else:
        os.kill(pid, ending)
    until(lambda: pane.modes() == before, "the terminal is as it was", seconds=30)


def test_it_can_be_suspended_and_goes_with_its_terminal(user, pane):
    before = pane.modes()
    pid = pane.open_top()
    pane.press("C-z")
    pane.shows("Stopped")
    assert pane.modes() == before
    pane.press("fg", "Enter")
    pane.shows("q quit")
    pane.tmux("kill-server")
    until(lambda: subprocess.run(["pgrep", "-g", str(pid), "-r", "RSDT"]).returncode == 1, "it has gone")
    assert "needs a terminal" in user.run("top").stderr


def test_moves_and_suspensions_show(user, pane):
    job = user.submit("--move", "restart", "--", "sh", "-c", "trap exit TERM; echo up; sleep 600 & wait")
    until(lambda: user.ok("logs", job), "it is up")
    pane.open_top()
    user.ok("move", job)
    pane.shows(r"moved from GPU \d to GPU \d")
    user.ok("suspend", job)
    pane.shows("suspended: ")
