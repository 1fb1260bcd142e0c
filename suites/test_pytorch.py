import re
import subprocess

import pytest
from rig import SCRIPTS, until

TRAIN = SCRIPTS / "train.py"


@pytest.fixture(autouse=True)
def loopback_only(user):
    user.environment["GLOO_SOCKET_IFNAME"] = "lo"


def test_a_script_trains_alike_directly_under_run_and_under_submit(user, torch_bin):
    command = [torch_bin / "python", TRAIN]
    job = user.submit("--mem", "20G", "--", *command)
    outputs = [
        user.execute(*command).stdout,
        user.ok("run", "--mem", "20G", "--", *command),
        user.ok("logs", "-f", job),
    ]
    user.ok("wait", job)
    assert len({re.search(r"trained to (\S+)", output)[1] for output in outputs}) == 1


def start_two_torchruns(user, torch_bin):
    """Returns once all four ranks have trained, with both jobs still holding their ports."""
    command = ["--gpus", 2, "--", torch_bin / "torchrun", "--nproc-per-node", 2, TRAIN]
    jobs = [user.submit(*command) for _ in range(2)]

    def trained():
        logs = [user.ok("logs", job) for job in jobs]
        assert len(user.json("ps")) == 2, logs
        ports = [re.findall(r"trained to \S+ with port (\d+)", log) for log in logs]
        return all(len(ranks) == 2 for ranks in ports) and ports

    return jobs, until(trained, "every rank has trained", seconds=300)


def test_two_torchrun_jobs_run_side_by_side_on_the_ports_that_we_chose(user, torch_bin):
    jobs, ports = start_two_torchruns(user, torch_bin)
    # Left alone, torchrun takes 29500 or, in new versions, one of the kernel's ephemeral ports.
    assert ports[0] != ports[1] and all(20_000 <= int(ranks[0]) < 29_400 for ranks in ports)
    (user.home / "release").touch()
    user.ok("wait", *jobs)


def test_cancel_ends_ranks_that_have_sessions_of_their_own(user, torch_bin):
    jobs, _ = start_two_torchruns(user, torch_bin)
    user.ok("cancel", *jobs)
    assert subprocess.run(["pgrep", "-f", str(TRAIN)]).returncode == 1


POINT = """import os, sys, time
began = time.monotonic()
import torch
rate, seed = float(sys.argv[1]), int(sys.argv[2])
assert os.path.exists("mended") or (rate, seed) not in [(0.1, 2), (0.01, 4)], "planted"
torch.manual_seed(seed)
model, inputs = torch.nn.Linear(4, 1), torch.randn(64, 4)
for _ in range(20):
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    for part, slope in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))):
        part.data -= rate * slope
print(began, time.monotonic(), loss.item())"""


def test_a_sweep_keeps_to_its_limit_and_its_failures_are_rerun_with_one_command(user, torch_bin):
    sweep = ["--group", "lr", "--max-running", 3, "--each", "lr=0.1,0.03,0.01", "--each", "seed=1,2,3,4"]
    jobs = user.ok("submit", *sweep, "--", torch_bin / "python", "-c", POINT, "{lr}", "{seed}").split()
    assert len(jobs) == 12 and user.run("wait", "--group", "lr").returncode == 1
    (user.home / "mended").touch()
    assert user.ok("rerun", "--group", "lr") == "2 jobs queued again: 2, 12\n"
    user.ok("wait", "--group", "lr")
    runs = [[float(word) for word in user.ok("logs", job).splitlines()[-1].split()] for job in jobs]
    assert max(sum(began <= moment < ended for began, ended, _ in runs) for moment, _, _ in runs) == 3
    assert len({loss for _, _, loss in runs}) == 12


SAVER = """
import signal, time, torch
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
for _ in torch.utils.data.DataLoader(range(10**6), num_workers=2, multiprocessing_context="fork"):
    print("step")
    time.sleep(0.1)
    if asked:
        time.sleep(0.5)
        print("saved")
        break
"""


def test_a_cancelled_trainer_saves_before_its_loaders_workers_end(user, torch_bin):
    job = user.submit("--grace", "1m", "--", torch_bin / "python", "-c", SAVER)
    until(lambda: "step" in user.ok("logs", job), "it trains")
    user.ok("cancel", job)
    assert user.ok("logs", job).endswith("saved\n")
