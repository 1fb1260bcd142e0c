"""Real programs give the same output, warnings and exceptions with the hook as without it."""

import re

import pytest
from rig import SCRIPTS

PROGRAM = SCRIPTS.parent.parent / "checks/programs/differential.py"


def cases(output):
    parts = re.split(r"^== (\w+) (\w+)\n", output, flags=re.MULTILINE)[1:]
    return {name: (outcome, text) for name, outcome, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True)}


@pytest.mark.parametrize("group", ["cpu", "ranks", "jax"])
def test_the_hook_changes_nothing(user, torch_bin, group):
    user.environment |= {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "GLOO_SOCKET_IFNAME": "lo"}
    # A build for CUDA would take the stand-in for a GPU.
    without_gpus = ["env", "--unset=LD_LIBRARY_PATH"]
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2"] if group == "ranks" else []
    command = ["--mem", "20G", "--", *without_gpus, torch_bin / "python", *launcher, PROGRAM, group]
    jobs = [user.start("env", f"GPUYARD_HOOK={hook}", "gpuyard", "run", *command, stdout=-1) for hook in "10"]
    hooked, plain = (cases(job.communicate()[0]) for job in jobs)

    print({name: outcome for name, (outcome, _) in plain.items()})
    assert [job.returncode for job in jobs] == [0, 0] and len(plain) >= 2
    assert {name: text for name, (outcome, text) in plain.items() if outcome == "broke"} == {}
    for name in plain:
        assert hooked[name][1].splitlines() == plain[name][1].splitlines(), name
    reports = [user.json("report", job) for job in (1, 2)]
    (report,) = [report for report in reports if report["source"] == "hook"]
    assert report["steps"] >= 6 and not any("hook" in note for note in report["notes"]), report
