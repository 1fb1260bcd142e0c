"""The Python package from its source: jobs, the Executor and the marks. test_experiments.py has the wheel."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import cloudpickle
import pytest
from rig import GIB, REPOSITORY, until

PACKAGE = REPOSITORY / "python"
INTERPRETER = os.environ.get("PACKAGE_PYTHON", sys.executable)
PRELUDE = """import concurrent.futures, os, pathlib, signal, subprocess, sys, threading, time
import gpuyard

def raised(kind, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except kind as error:
        return error
    raise AssertionError(f"no {kind}")

def until(condition):
    while not condition():
        time.sleep(0.02)

def hold(name):
    pathlib.Path(name).write_text(str(os.getpid()))
    until(pathlib.Path("go").exists)
    return name

def has_started(name):
    until(lambda: os.path.exists(name) and os.path.getsize(name))
"""


@pytest.fixture
def user(node):
    user = node.user()
    (user.home / "tmp").mkdir()
    user.environment |= {"PYTHONPATH": str(PACKAGE), "TMPDIR": str(user.home / "tmp")}
    return user


def command(script):
    return [INTERPRETER, "-c", PRELUDE + textwrap.dedent(script)]


def python(user, script):
    result = user.execute("timeout", 90, *command(script))
    assert result.returncode == 0, result.stderr
    assert not leftovers(user)
    return result.stdout


def leftovers(user):
    return list(user.home.glob("tmp/gpuyard-calls-*"))


def states(user):
    return [job["state"] for job in sorted(user.json("ps", "--all"), key=lambda job: job["id"])]


def test_a_command_gets_its_options_and_gives_its_state_and_output(user):
    script = """
    import datetime
    first = gpuyard.submit(["sh", "-c", 'echo "$0"; echo "$A $PWD"', "it's {a} $b"], cwd="tmp", env={"A": "1"},
                           mem="8G", time=datetime.timedelta(minutes=2), pin=[2, 3], name="-x")
    second = gpuyard.submit(["testjob", "--exit", 3], after=first, gpus=2, grace=1.5, uuids=True, priority=-1)
    assert (second.wait().state, second.exit_code, first.state) == ("failed", 3, "succeeded")
    assert raised(gpuyard.JobFailed, second.wait, check=True).code == "failed"
    print(first.logs(), first.logs(lines=1), sep="", end="")
    """
    assert python(user, script).splitlines() == ["it's {a} $b", f"1 {user.home}/tmp", f"1 {user.home}/tmp"]
    first, second = user.json("show", 1), user.json("show", 2)
    assert (first["name"], first["request"]["mem_bytes"], first["request"]["time_ms"]) == ("-x", 8 * GIB, 120_000)
    assert first["gpus"] in ([2], [3]) and len(second["gpus"]) == 2
    assert (second["request"]["after"], second["request"]["grace_ms"], second["priority"]) == ([1], 1500, -1)


def test_a_wait_can_time_out_and_a_job_can_be_cancelled_twice(user):
    script = """
    job = gpuyard.submit(["sleep", "600"])
    assert [raised(TimeoutError, job.wait, timeout).code for timeout in (0, 0.1)] == ["timed_out"] * 2
    job.cancel()
    job.cancel()
    assert job.wait(timeout=0).state == "cancelled"
    """
    python(user, script)


def test_errors_carry_the_programs_code_and_queue_nothing(user):
    script = """
    error = raised(gpuyard.Error, gpuyard.submit, ["true"], gpus=99)
    assert "99" in str(error) and error.code == "unsatisfiable", error
    assert raised(gpuyard.Error, gpuyard.Executor(gpus=99).submit, int).code == error.code
    absent = gpuyard.Job(404)
    for call in (absent.info, absent.wait, absent.logs, absent.cancel):
        assert raised(gpuyard.Error, call).code == "not_found"
    assert "lots" in str(raised(gpuyard.Error, gpuyard.submit, ["true"], mem="lots"))
    assert "'memory' is no option" in str(raised(TypeError, gpuyard.Executor, memory="8G"))
    assert "chooses the queue" in str(raised(ValueError, gpuyard.submit, ["true"], env={"HOME": os.getcwd() + "/tmp"}))
    assert "list of words" in str(raised(TypeError, gpuyard.submit, "python train.py"))
    """
    python(user, script)
    assert states(user) == []
    (user.node.folder / "bin/gpuyard").rename(user.home / "away")
    python(user, 'assert raised(gpuyard.Error, gpuyard.submit, ["true"]).code == "no_program"')
    (user.home / "away").rename(user.node.folder / "bin/gpuyard")


def test_functions_give_their_values_and_exceptions(user):
    (user.home / "lib").mkdir()
    (user.home / "lib/mine.py").write_text("def double(number): return 2 * number")
    script = """
    sys.path.append("lib")
    import mine

    class Diverged(Exception):
        pass

    def diverge():
        raise Diverged("at step 7")

    offset = 10
    with gpuyard.Executor(mem="8G") as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        assert executor.submit(lambda a, *, fn: a + fn + offset, 1, fn=2).result() == 13
        assert executor.submit(os.getenv, "GPUYARD_MEM_BYTES").result() == str(8 << 30)
        assert list(executor.map(mine.double, range(12))) == list(range(0, 24, 2))
        assert list(executor.map(mine.double, [])) == []
        failing = executor.submit(diverge)
        error = raised(Diverged, failing.result)
        assert "in diverge" in str(error.__cause__) and "at step 7" in failing.job.logs()
        assert failing.job.state == "failed"
        assert raised(SystemExit, executor.submit(sys.exit, 3).result).code == 3
    raised(RuntimeError, executor.submit, int)
    """
    python(user, script)
    assert len({job["group"] for job in user.json("ps", "--all")}) == 1


def test_a_later_call_is_not_kept_waiting_by_an_earlier_one_and_one_thread_waits_for_all(user):
    script = """
    with gpuyard.Executor(gpus=0) as executor:
        slow = [executor.submit(hold, name) for name in "abc"]
        has_started("c")
        slow[0].add_done_callback(sys.exit)
        assert executor.submit(int, "7").result() == 7 and threading.active_count() == 2
        raised(concurrent.futures.TimeoutError, slow[0].result, timeout=0.01)
        pathlib.Path("go").touch()
        assert sorted(future.result() for future in concurrent.futures.as_completed(slow)) == list("abc")
    """
    python(user, script)


def test_what_cannot_be_pickled_gives_an_exception(user):
    script = """
    class Picky(Exception):
        def __init__(self, one, two):
            super().__init__(one + two)

    class Brittle:
        def __reduce__(self):
            return int, ("no number",)

    def fail(make):
        raise make()

    with gpuyard.Executor() as executor:
        futures = {
            "one of its arguments can't be pickled": executor.submit(id, threading.Lock()),
            "result can't be pickled": executor.submit(lambda: threading.Lock()),
            "exception, KeyError(": executor.submit(fail, lambda: KeyError(threading.Lock())),
            "Picky: 3, can't be unpickled": executor.submit(fail, lambda: Picky(1, 2)),
            "result can't be unpickled": executor.submit(Brittle),
        }
        for words, future in futures.items():
            error = raised(gpuyard.Error, future.result)
            assert words in str(error) and error.code == "not_picklable", error
        raised(ValueError, executor.submit(id, Brittle()).result)
    """
    python(user, script)


def test_a_job_that_is_killed_cancelled_or_out_of_time_gives_an_exception(user):
    script = """
    with gpuyard.Executor() as executor:
        killed, cancelled = executor.submit(hold, "a"), executor.submit(hold, "b")
        has_started("a")
        os.kill(int(pathlib.Path("a").read_text()), signal.SIGKILL)
        subprocess.run(["gpuyard", "cancel", str(cancelled.job.id)], check=True)
        futures = [killed, cancelled, executor.submit(os._exit, 0), gpuyard.Executor(time=1).submit(hold, "c")]
        print(*(raised(gpuyard.JobFailed, future.result).code for future in futures))
    """
    assert python(user, script).split() == ["failed", "cancelled", "failed", "failed"]


def test_a_retry_gives_its_own_outcome(user):
    script = """
    def grow():
        if int(os.environ["GPUYARD_MEM_BYTES"]) < 12 << 30:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return "fits"

    def crash():
        if os.environ["GPUYARD_RESTART_COUNT"] == "0":
            raise KeyError
        os._exit(9)

    with gpuyard.Executor(mem="8G", retries=1) as executor:
        assert executor.submit(grow).result() == "fits"
        raised(gpuyard.JobFailed, executor.submit(crash).result)
    """
    python(user, script)


@pytest.mark.parametrize("how", ["killed", "stopped"])
def test_results_come_through_a_daemons_restart(user, how):
    script = 'print(*gpuyard.Executor(gpus=8).map(hold, "ab"))'
    caller = user.start(*command(script), stdout=subprocess.PIPE)
    until((user.home / "a").exists, "it has started")
    if how == "killed":
        user.kill_daemon()
    else:
        user.run("daemon", "stop")
    (user.home / "go").touch()
    assert caller.communicate(timeout=60)[0] == "a b\n"


def test_a_daemon_that_cannot_come_back_gives_an_exception(user):
    script = "print(raised(gpuyard.Error, gpuyard.Executor().submit(hold, 'a').result))"
    caller = user.start(*command(script), stdout=subprocess.PIPE)
    until((user.home / "a").exists, "it has started")
    [database] = user.home.glob(".local/state/gpuyard/hosts/*/jobs.db")
    database.rename(user.home / "jobs.db")
    database.mkdir()
    user.kill_daemon()
    try:
        assert "jobs.db" in caller.communicate(timeout=60)[0] and not leftovers(user)
    finally:
        database.rmdir()
        (user.home / "jobs.db").rename(database)


def test_cancelling_a_future_cancels_its_job(user):
    script = """
    executor = gpuyard.Executor(gpus=8)
    futures = [executor.submit(hold, name) for name in "abcd"]
    has_started("a")
    assert futures[0].cancel() and futures[0].job.state == "cancelled"
    assert concurrent.futures.wait(futures, return_when="FIRST_COMPLETED").done == {futures[0]}
    raised(concurrent.futures.CancelledError, futures[0].result)
    has_started("b")
    executor.shutdown(wait=False, cancel_futures=True)
    pathlib.Path("go").touch()
    assert futures[1].result() == "b" and not futures[1].cancel()
    """
    python(user, script)
    assert states(user) == ["cancelled", "succeeded", "cancelled", "cancelled"]


def test_a_map_that_times_out_cancels_the_rest(user):
    python(user, 'raised(concurrent.futures.TimeoutError, list, gpuyard.Executor().map(hold, "ab", timeout=0.1))')
    assert states(user) == ["cancelled"] * 2


@pytest.mark.parametrize("ending", ["raise KeyError", "print(flush=True)"], ids=["exception", "ctrl-c"])
def test_leaving_by_an_exception_cancels_the_jobs(user, ending):
    script = f"""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with gpuyard.Executor(gpus=8) as executor:
        executor.map(hold, "abc")
        has_started("a")
        {ending}
    """
    caller = user.start(*command(script), stdout=subprocess.PIPE, start_new_session=True)
    if caller.stdout.readline():
        os.killpg(caller.pid, signal.SIGINT)
    assert caller.wait(60) in (1, -signal.SIGINT)
    assert states(user) == ["cancelled"] * 3 and not leftovers(user) and not (user.home / "b").exists()


def test_calls_are_private_and_a_killed_callers_jobs_finish_and_tidy_up(user):
    caller = user.start(*command('os.umask(0); list(gpuyard.Executor(gpus=8).map(hold, "ab"))'))
    until((user.home / "a").exists, "it has started")
    [folder] = leftovers(user)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
    caller.kill()
    caller.wait()
    (user.home / "go").touch()
    user.ok("wait", 1, 2)
    assert not leftovers(user)


def test_a_rank_that_is_started_by_repeating_the_command_does_not_give_the_result(user):
    script = """
    def train():
        if "LOCAL_RANK" in os.environ:
            pathlib.Path("rank").touch()
            return "rank"
        again = [sys.executable, "-m", sys.modules["__main__"].__spec__.name, *sys.argv[1:]]
        subprocess.run(again, env=os.environ | {"LOCAL_RANK": "1"}, check=True)
        os._exit(1)

    raised(gpuyard.JobFailed, gpuyard.Executor().submit(train).result)
    assert os.path.exists("rank")
    """
    python(user, script)


def test_with_a_snapshot_a_function_imports_the_code_as_it_was_submitted(user):
    user.shell("git init --quiet code && echo 'version = 1' > code/mine.py")
    script = """
    sys.path.append("code")
    first = gpuyard.submit(["testjob", "--until", os.path.abspath("go")])
    executor = gpuyard.Executor(snapshot=True, cwd="code", after=first)
    future = executor.submit(lambda: __import__("mine").version)
    pathlib.Path("code/mine.py").write_text("version = 22")
    pathlib.Path("go").touch()
    print(future.result())
    """
    assert python(user, script) == "1\n"


def test_a_snapshots_job_does_not_lend_its_own_copy_to_its_functions(user):
    user.shell("git init --quiet code")
    (user.home / "code/main.py").write_text(
        "import gpuyard, sys\nprint(sys.path[0], gpuyard.Executor().submit(lambda: sys.path[0]).result())"
    )
    job = user.shell('cd code && gpuyard submit --snapshot -- "$0" main.py', INTERPRETER).strip()
    user.ok("wait", job)
    own, functions = user.ok("logs", job).split()
    assert own != functions == str(user.home / "code")


def test_functions_run_as_their_owner_through_a_restart_of_the_service(team):
    alice, copies = team.alice, team.node.folder / "python"
    shutil.copytree(PACKAGE, copies)
    shutil.copytree(Path(cloudpickle.__file__).parent, copies / "cloudpickle")
    alice.environment["PYTHONPATH"] = str(copies)
    script = PRELUDE + 'print(*gpuyard.Executor().submit(lambda: (hold("a"), os.getuid())).result())'
    caller = alice.start("/usr/bin/python3", "-c", script, stdout=subprocess.PIPE)
    until((alice.home / "a").exists, "it has started")
    team.stop(signal.SIGKILL)
    (alice.home / "go").touch()
    team.start()
    assert caller.communicate(timeout=60)[0] == f"a {alice.uid}\n"


MARKS = """
with gpuyard.phase("GpuCompute"):
    gpuyard.step()
print(gpuyard.__file__, hasattr(gpuyard, "submit"))
"""


def test_the_packages_marks_count_in_a_job_and_do_nothing_outside(user):
    assert python(user, MARKS) == user.prints("--", *command(MARKS)) == f"{PACKAGE}/gpuyard/__init__.py True\n"
    assert user.json("report", 1)["steps"] == 1


def test_the_hook_gives_way_to_an_editable_install_with_a_finder_of_its_own(user):
    user.environment["PYTHONPATH"] = str(user.home)
    (user.home / "sitecustomize.py").write_text(f"""import importlib.machinery, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, ["{PACKAGE}"]) if name == "gpuyard" else None
sys.meta_path.append(Finder)""")
    assert user.prints("--", *command(MARKS)) == f"{PACKAGE}/gpuyard/__init__.py True\n"


def test_a_python_without_the_package_has_the_marks_and_says_what_it_lacks(user):
    del user.environment["PYTHONPATH"]
    (user.home / "gpuyard").mkdir()
    said = user.prints("--", *command(MARKS + "print(raised(AttributeError, lambda: gpuyard.Executor))"))
    assert "gpuyard.py False\n" in said and "lacks the gpuyard package" in said
    assert user.json("report", 1)["steps"] == 1
