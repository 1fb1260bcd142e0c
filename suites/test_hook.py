"""What the hook does to any Python, and marking phases by hand. None of it needs PyTorch."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from rig import until

pytestmark = pytest.mark.alone

MARKED = """
import gpuyard, sys, time
for _ in range(int(sys.argv[1])):
    with gpuyard.phase("DataLoading"):
        time.sleep(0.03)
    with gpuyard.phase("GpuCompute"):
        time.sleep(0.01)
    gpuyard.step()
"""


def test_another_framework_marks_its_phases_and_they_show_everywhere(user):
    job = user.submit("--", sys.executable, "-c", MARKED, 100_000)
    until(lambda: (user.json("show", job)["training"] or {}).get("verdict") == "starved_for_data", "it is judged")
    assert "PHASE" in user.ok("ps") and "host time" in user.ok("show", job)
    exporter = user.start("gpuyard", "exporter", "--listen", "0", stderr=subprocess.PIPE)
    url = exporter.stderr.readline().split()[-1]
    scrape = f"import urllib.request as u; print(u.urlopen('{url}').read().decode())"
    page = until(
        lambda: "held_back" in (text := user.execute(sys.executable, "-c", scrape).stdout) and text, "it is served"
    )
    assert 'verdict="starved_for_data"} 1\n' in page and 'phase="NcclCollective"} 0\n' in page
    user.ok("cancel", job)
    user.ok("daemon", "stop")
    report = user.json("report", job)
    assert report["steps"] >= 5 and report["phases"]["DataLoading"] > 1.5 * report["phases"]["GpuCompute"] > 0


def test_the_users_own_sitecustomize_runs_and_nothing_more_is_imported(user):
    (user.home / "sitecustomize.py").write_text("import builtins; builtins.greeting = 'hello'")
    script = "import sys; print(greeting, sys.modules['sitecustomize'].__file__, sorted(sys.modules))"
    user.environment["PYTHONPATH"] = str(user.home)
    plain = user.execute(sys.executable, "-c", script).stdout
    assert plain.startswith("hello") and user.ok("run", "--", sys.executable, "-c", script) == plain
    assert user.ok("run", "--", "gpuyard", "profile", "--", sys.executable, "-c", script) == plain


def test_it_can_be_switched_off(user):
    assert "gpuyard-hook" in user.ok("run", "--", "env")
    user.environment["GPUYARD_HOOK"] = "0"
    assert "PYTHONPATH" not in user.ok("run", "--", "env")
    assert (user.json("report", 2)["steps"], user.json("report", 2)["source"]) == (None, "none")


def test_a_pytorch_that_cannot_be_hooked_still_imports_and_the_report_says_so(user):
    (user.home / "torch.py").write_text(
        "from types import SimpleNamespace as Some\n"
        "_utils = distributed = Some(is_available=bool)\n"
        "utils, cuda = Some(data=Some(get_worker_info=lambda: None)), Some(is_initialized=bool)\n"
    )
    result = user.run("profile", "--", sys.executable, "-c", f"import torch\n{MARKED}", 1)
    assert result.returncode == 0 and "DataLoader couldn't be hooked" in result.stderr and "1 step in" in result.stderr


def test_a_job_that_cannot_record_runs_on(user):
    result = user.run("profile", "--", "env", "GPUYARD_PHASES=/proc/none", sys.executable, "-c", MARKED + "print(7)", 2)
    assert (result.returncode, result.stdout) == (0, "7\n") and "no training was seen" in result.stderr


def test_a_long_job_keeps_its_whole_run_in_a_ring_of_fixed_size(user):
    script = """
import gpuyard, itertools, os
from _gpuyard import recorder
recorder.monotonic_ns = itertools.count(10**9, 10 * 10**9).__next__
for _ in range(30_240):
    with gpuyard.phase("GpuCompute"):
        gpuyard.step()
print(*(entry.stat().st_size for entry in os.scandir(os.environ["GPUYARD_PHASES"])))
"""
    assert int(user.ok("profile", "--json-out=report.json", "--html=page", "--", sys.executable, "-c", script)) < 50_000
    report = json.loads((user.home / "report.json").read_text())
    assert report["steps"] == 30_240 and sum(report["phases"].values()) == pytest.approx(7 * 86_400, rel=0.001)
    assert 60 <= (user.home / "page").read_text().split("id=detail")[0].count("<rect class=compute") <= 130


def test_a_job_that_fills_its_folder_with_rubbish_harms_nothing(user):
    script = """
import os, random, time
os.mkdir(folder := os.environ["GPUYARD_PHASES"])
chance = random.Random(1)
for number in range(2000):
    size = chance.choice([0, 9, 200, 6000])
    words = (chance.choice([bytes(8), b"\\xff" * 8, chance.randbytes(8)]) for _ in range(size))
    with open(f"{folder}/{number}", "wb") as file:
        file.write(b"gyring01" + b"".join(words))
print(folder, flush=True)
time.sleep(600)
"""
    job = user.submit("--", sys.executable, "-c", script)
    folder = Path(until(lambda: user.ok("logs", job), "it has written").strip())
    daemon = user.json("daemon", "status")["pid"]
    until(lambda: user.json("show", job)["training"], "it has been read")
    user.ok("report", job, "--html=page", "--trace=trace")
    user.ok("cancel", job)
    user.ok("report", job)
    assert user.json("daemon", "status")["pid"] == daemon and not folder.exists()


def test_profile_has_its_commands_status_and_reports_on_one_that_is_stopped(user):
    assert [
        user.run("profile", "--", *command).returncode for command in (["sh", "-c", "exit 7"], ["absent"], ["/"])
    ] == [7, 127, 126]
    refused = user.run("profile", "--html=absent/page", "--", "touch", "ran")
    assert refused.returncode == 125 and not (user.home / "ran").exists()
    script = MARKED + "print(flush=True); time.sleep(600)"
    profiler = user.start(
        "gpuyard", "profile", "--", sys.executable, "-c", script, 6, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    profiler.stdout.readline()
    profiler.terminate()
    assert "6 steps in" in profiler.communicate()[1] and profiler.returncode == 128 + signal.SIGTERM


def test_a_process_that_shows_no_sign_of_training_is_unknown(user):
    report = user.json("profile", "--pid", user.start("sh", "-c", "while :; do :; done").pid, "--duration=2s")
    assert (report["source"], report["verdict"], report["steps"]) == ("proc", "unknown", None)
    assert report["phases"]["Unknown"] == sum(report["phases"].values()) > 0


@pytest.mark.parametrize(("means", "calls"), [("live", "launch wait"), ("restart", "wait")])
def test_a_live_job_launches_a_kernel_before_it_synchronizes(user, torch_bin, means, calls):
    script = """import contextlib, torch
vars(torch.cuda).update(is_initialized=lambda: True, _lazy_init=lambda: None, device=contextlib.nullcontext)
torch.zeros, torch._C._cuda_synchronize = lambda *_, **__: print("launch"), lambda: print("wait")
torch.cuda.synchronize()"""
    user.ok("doctor")
    assert user.ok("run", "--move", means, "--", torch_bin / "python", "-c", script).split() == calls.split()


def test_a_job_that_stops_taking_steps_is_told_of_once(user):
    (user.home / ".config/gpuyard").mkdir(parents=True)
    (user.home / ".config/gpuyard/config.toml").write_text('[notify]\nstall_after = "2s"')
    notify = ["--notify-on", "stall,end", "--notify", 'echo "$GPUYARD_EVENT $GPUYARD_REASON" >> heard']
    job, heard = user.submit(*notify, "--", sys.executable, "-c", MARKED + "time.sleep(600)", 7), user.home / "heard"
    until(heard.exists, "it has stalled")
    user.ok("cancel", job)
    until(lambda: "end" in heard.read_text(), "it has ended")
    assert heard.read_text().splitlines()[:-1] == ["stall it has taken no step for 2s, after step 7"]


def test_under_run_a_python_that_dies_for_lack_of_gpu_memory_is_retried_with_more(user):
    script = """import os
if int(os.environ["GPUYARD_MEM_BYTES"]) < 12 << 30:
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")"""
    result = user.run("run", "--mem", "8G", "--retries", 1, "--", sys.executable, "-c", script)
    assert result.returncode == 0 and "the next books 12G" in result.stderr, result
    failed = user.run("run", "--mem", "8G", "--", sys.executable, "-c", script)
    assert failed.returncode == 1 and "ran out of memory, having booked 8G" in failed.stderr
