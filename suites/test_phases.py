"""The hook and its reports, on real PyTorch. Every figure is set against what the same run timed for itself."""

import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import browser
import pytest
from conftest import require
from rig import SCRIPTS, until

pytestmark = pytest.mark.alone

LOOP = SCRIPTS / "loop.py"
TWO_RANKS = ["torchrun", "--standalone", "--nproc-per-node=2", LOOP]
PHASES = ["DataLoading", "GpuCompute", "NcclCollective", "OptimizerStep", "Unknown"]


@pytest.fixture
def user(node, torch_bin):
    user = node.user()
    user.environment |= {
        "PATH": f"{user.environment['PATH'].split(':')[0]}:{torch_bin}:/usr/bin:/bin",
        "OMP_NUM_THREADS": "1",
    }
    del user.environment["LD_LIBRARY_PATH"]
    return user


def read(user, name):
    return json.loads((user.home / name).read_text())


def profile(user, *command):
    user.ok("profile", "--json-out=report.json", "--trace=trace.json", "--", *command)
    return read(user, "report.json")


def losses_without_the_hook(user, *command):
    assert user.execute(*command).returncode == 0
    return read(user, "rank0.json")["losses"]


def shares(seconds):
    return {phase: seconds.get(phase, 0) / sum(seconds.values()) for phase in PHASES}


def own_spans(user, rank):
    boundaries = read(user, f"rank{rank}.json")["boundaries"]
    return [(start, end, phase) for (start, phase), (end, _) in itertools.pairwise(boundaries)]


def totals(spans):
    return {phase: sum(end - start for start, end, own in spans if own == phase) for phase in PHASES}


def accuracy(user, rank):
    events = [event for event in read(user, "trace.json")["traceEvents"] if event["ph"] == "X" and event["pid"] == rank]
    ours = [(event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6, event["name"]) for event in events]
    theirs = own_spans(user, rank)
    overlaps = (min(a[1], b[1]) - max(a[0], b[0]) for a in ours for b in theirs if a[2] == b[2])
    return sum(overlap for overlap in overlaps if overlap > 0) / (theirs[-1][1] - theirs[0][0])


@pytest.mark.parametrize(
    "command",
    [
        ["python", LOOP, "--load-ms=1", "--evaluate"],
        ["python", LOOP, "--load-ms=25", "--workers=1", "--accumulate=2"],
        [*TWO_RANKS, "--wrap=ddp", "--accumulate=2", "--load-ms=2"],
    ],
    ids=["plain", "workers", "ddp"],
)
def test_a_loops_steps_and_phases_are_right_and_its_losses_unchanged(user, command):
    report = profile(user, *command)
    assert report["source"] == "hook" and len(report["ranks"]) == (2 if "torchrun" in command else 1)
    for rank in report["ranks"]:
        print(f"rank {rank['rank']}: accuracy {accuracy(user, rank['rank']):.3f}")
        assert rank["steps"] == 40 and accuracy(user, rank["rank"]) >= 0.95
        assert shares(rank["phases"]) == pytest.approx(shares(totals(own_spans(user, rank["rank"]))), abs=0.02)
    assert read(user, "rank0.json")["losses"] == losses_without_the_hook(user, *command)


@pytest.mark.parametrize(
    "command", [["python", LOOP, "--wrap=compile"], [*TWO_RANKS, "--wrap=fsdp"]], ids=["compile", "fsdp"]
)
def test_compiled_and_sharded_models_train_as_they_would_have(user, command):
    report = profile(user, *command)
    assert report["steps"] == 40 and report["notes"] == []
    assert (report["phases"]["NcclCollective"] > 0) == ("torchrun" in command)
    assert report["phases"]["OptimizerStep"] == pytest.approx(totals(own_spans(user, 0))["OptimizerStep"], rel=0.5)
    assert read(user, "rank0.json")["losses"] == losses_without_the_hook(user, *command)


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_frameworks_steps_and_phases_are_right_and_its_losses_unchanged(user, framework):
    require(framework == "lightning" or os.environ.get("SMALL_MODEL"), "needs SMALL_MODEL, a folder with a BERT model")
    command = ["python", SCRIPTS / "frameworks.py", framework, os.environ.get("SMALL_MODEL", "")]
    report, own = profile(user, *command), read(user, "rank0.json")
    assert report["steps"] == 6 and len(own["losses"]) == 12
    assert shares(report["phases"]) == pytest.approx(shares(own["spent"]), abs=0.05)
    assert own["losses"] == losses_without_the_hook(user, *command)


@pytest.mark.parametrize(
    ("command", "verdict", "evidence"),
    [
        (["python", LOOP, "--workers=1"], "healthy", "waited for data"),
        ([*TWO_RANKS, "--wrap=ddp", "--accumulate=4"], "healthy", "no rank waited"),
        (["python", LOOP, "--workers=1", "--load-ms=120"], "starved_for_data", "waited for data"),
        ([*TWO_RANKS, "--wrap=ddp", "--slow-rank-ms=80"], "straggling_rank", "rank 1 spends"),
    ],
    ids=["healthy", "healthy-ddp", "slow-loader", "slow-rank"],
)
def test_a_planted_fault_gets_its_verdict_and_a_healthy_job_no_alarm(user, command, verdict, evidence):
    report = profile(user, *command)
    assert (report["verdict"], evidence in report["evidence"]) == (verdict, True), report


@pytest.mark.parametrize("source", ["loader", "accelerate", "stateful", "nodes"])
@pytest.mark.parametrize("slow", ["training", "validation"])
def test_a_slow_loader_is_said_to_be_trainings_or_validations(user, source, slow):
    report = profile(user, "python", SCRIPTS / "sources.py", source, slow)
    assert (report["steps"], report["verdict"]) == (24, "starved_for_data"), report
    assert ("validation's loader" in report["evidence"]) == (slow == "validation"), report
    part = report["evaluation_phases"]["DataLoading"] / report["phases"]["DataLoading"]
    assert part == pytest.approx(1 if slow == "validation" else 0, abs=0.15)


def test_batches_from_no_loader_are_never_healthy(user):
    report = profile(user, "python", SCRIPTS / "sources.py", "generator", "training")
    assert (report["steps"], report["verdict"]) == (24, "unknown") and "no DataLoader" in report["evidence"]


def test_a_rank_that_stops_is_named_while_the_job_runs_and_after_it_is_cancelled(user):
    job = user.submit("--name=stuck", "--grace=5s", "--", *TWO_RANKS, "--wrap=ddp", "--stop-at=10")
    until(lambda: (user.json("show", job)["training"] or {}).get("verdict") == "stalled_collective", "it is seen")
    assert "NcclCollective  a stalled collective: rank 0 (after step 10)" in user.ok("ps")
    assert user.json("metrics")["jobs"][0]["training"]["steps"] == 10
    launcher = user.json("show", job)["pids"][0]
    assert user.json("profile", "--pid", launcher)["verdict"] == "stalled_collective"
    user.ok("cancel", job)
    report = user.json("report", job)
    assert report["verdict"] == "stalled_collective" and "; rank 1 has been in" in report["evidence"]
    assert not list(Path("/dev/shm").glob(f"gpuyard-phases-{job}-*/{report['ranks'][0]['pid']}-*"))


@pytest.mark.parametrize(
    ("arguments", "host_waits", "verdict"),
    [
        (["20", "40", "ahead"], True, "healthy"),
        (["60", "20", "ahead"], True, "starved_for_data"),
        (["0", "40", "waits"], False, "healthy"),
        (["0", "40", "reads"], False, "healthy"),
    ],
    ids=["ahead", "starved", "waits", "reads"],
)
def test_the_hosts_wait_and_the_gpus_idleness_are_told_apart(user, arguments, host_waits, verdict):
    idle = float(user.ok("profile", "--json-out=report.json", "--", "python", SCRIPTS / "pretend_gpu.py", *arguments))
    report = read(user, "report.json")
    gpu, rank = report["gpu_phases"], report["ranks"][0]
    assert report["verdict"] == verdict and (shares(report["phases"])["DataLoading"] > 0.3) == host_waits, report
    assert gpu["DataLoading"] + gpu["Unknown"] == pytest.approx(idle, abs=0.05 * sum(gpu.values()))
    assert host_waits or rank["waited_for_gpu_seconds"] > 0.8 * report["phases"]["GpuCompute"]
    assert [rank["allocator"][name] for name in ("fragmentation", "retries", "out_of_memory")] == [0.25, 2, 1]


def test_a_gpu_that_cannot_be_timed_costs_the_job_nothing_and_is_not_called_starved(user):
    report = profile(user, "python", SCRIPTS / "pretend_gpu.py", "20", "40", "broken")
    assert (report["steps"], report["verdict"], report["gpu_phases"]) == (50, "unknown", None)
    assert report["notes"] == ["timing on the GPU failed, so the GPU's side is incomplete"]


def test_a_running_job_is_sampled_from_outside_with_py_spy_and_without(user):
    job = user.start("python", LOOP, "--steps=100000", "--load-ms=60", "--workers=1", "--seconds=25")
    until(lambda: user.execute("pgrep", "-P", job.pid, "pt_data_worker").stdout, "it trains")
    command = [user.node.folder / "bin/gpuyard", "profile", "--pid", job.pid, "--duration=60s", "--json"]
    samplers = {
        "stacks": user.start(*command, stdout=subprocess.PIPE),
        "proc": user.start("env", "PATH=/none", *command, stdout=subprocess.PIPE),
    }
    assert job.wait() == 0
    own = shares(totals(own_spans(user, 0)))
    for source, sampler in samplers.items():
        report = json.loads(sampler.communicate()[0])
        found = shares(report["phases"])
        assert (report["source"], report["verdict"]) == (source, "starved_for_data"), report
        assert (found["OptimizerStep"] > 0) == (source == "stacks")
        # Four standard errors of 425 samples.
        assert found["DataLoading"] == pytest.approx(own["DataLoading"], abs=0.1)
        work = [each["GpuCompute"] + each["OptimizerStep"] for each in (found, own)]
        assert work[0] == pytest.approx(work[1], abs=0.1)


def test_workers_are_boosted_where_that_is_allowed_and_nothing_else_inherits_it(root, node, user, torch_bin):
    script = """
import os, time, torch

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
for epoch in range(2):
    for worker in torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=lambda _: os.nice(0)):
        model(torch.ones(1)).backward()
        optimizer.step()
time.sleep(1.5)
print(worker, os.nice(0), os.popen("nice").read(), end="")
"""
    result = user.run("run", "--", "python", "-c", script)
    assert result.stdout == "-7 0 0\n" and "gpuyard: 18 steps in" in result.stderr
    assert user.ok("run", "--", "nice", "python", "-c", script) == "10 10 10\n"
    assert user.ok("run", "--", "setpriv", "--bounding-set=-sys_nice", "python", "-c", script) == "0 0 0\n"
    assert "that takes root, CAP_SYS_NICE" in user.ok("report", 3)


def test_unusual_uses_of_pytorch_work_as_they_would_have(user):
    report = profile(user, "torchrun", "--standalone", "--nproc-per-node=2", SCRIPTS / "unusual.py")
    assert report["steps"] == 8 and report["phases"]["Unknown"] >= 1


def test_the_page_shows_the_report_in_a_browser_and_a_name_stays_text(user):
    require(shutil.which("chromedriver"), "needs chromium and chromedriver")
    name = "<img src=x onerror=alert(1)></title>&amp;"
    user.ok("run", "--name", name, "--", *TWO_RANKS, "--wrap=ddp", "--slow-rank-ms=80")
    report = user.json("report", 1, "--html=report.html")
    script = """
        const all = selector => [...document.querySelectorAll(selector)];
        const width = it => it.getBoundingClientRect().width;
        const covered = svg => [...svg.children].reduce((sum, it) => sum + width(it), 0) / width(svg);
        return {
            titles: [document.title, all('h1')[0].innerText], verdict: all('.verdict')[0].innerText,
            comms: all('#shares .comms').map(it => width(it) / width(it.parentNode)),
            detail: all('#detail svg').map(covered), overview: all('#overview svg').map(it => it.children.length > 4),
            colours: new Set(all('#detail rect').map(it => getComputedStyle(it).fill)).size,
            strays: all('img, script').length + performance.getEntriesByType('resource').length,
            overflow: document.documentElement.scrollWidth > innerWidth,
        }"""
    with browser.page(user.home / "report.html") as send:
        seen = send("POST", "/execute/sync", {"script": script, "args": []})
        assert send("POST", "/se/log", {"type": "browser"}) == []
    assert seen["titles"] == [f"job 1: {name}"] * 2 and "straggling rank" in seen["verdict"]
    assert seen["comms"] == pytest.approx(
        [shares(rank["phases"])["NcclCollective"] for rank in report["ranks"]], abs=0.01
    )
    assert seen["detail"] == pytest.approx([1, 1], abs=0.1)
    assert (seen["overview"], seen["colours"], seen["strays"], seen["overflow"]) == ([True, True], 5, 0, False)
