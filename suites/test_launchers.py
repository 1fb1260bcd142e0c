"""Real launchers side by side, on the CPU with gloo."""

import re

import pytest
from rig import SCRIPTS, until

RANK = SCRIPTS / "rank.py"


@pytest.fixture(autouse=True)
def on_the_cpu(user):
    user.environment |= {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}


def side_by_side(user, ranks, *command):
    """Runs it twice at once. Gives each job's port, the port that it was given, and the mask of its ranks."""
    jobs = [user.submit("--gpus", 2, "--pin", gpus, "--", *command) for gpus in ("2,3", "4,5")]

    def joined():
        logs = [user.ok("logs", job) for job in jobs]
        assert len(user.json("ps")) == 2, logs
        lines = [re.findall(r"joined (\d+) (\d+) (\d+) (\S+)", log) for log in logs]
        return all(len(found) == ranks for found in lines) and lines

    lines = until(joined, "every rank has joined its group", seconds=400)
    (user.home / "release").touch()
    user.ok("wait", *jobs)
    assert [{int(line[0]) for line in found} for found in lines] == [{job * ranks} for job in jobs]
    assert not any("already in use" in user.ok("logs", job) for job in jobs)
    return [found[0][1:] for found in lines]


def test_two_accelerate_jobs_have_a_port_each(user, torch_bin):
    first, second = side_by_side(user, 2, torch_bin / "accelerate", "launch", "--multi_gpu", "--num_processes=2", RANK)
    assert first[0] == first[1] != second[0] == second[1]


def test_two_deepspeed_launches_have_a_port_each_and_keep_to_their_gpus(user, launchers_bin):
    first, second = side_by_side(user, 2, launchers_bin / "deepspeed", "--num_gpus", 2, RANK)
    assert first[0] == first[1] != second[0] == second[1]
    assert (first[2], second[2]) == ("2,3", "4,5")


def test_two_torchruns_do_not_meet_at_the_c10d_rendezvous(user, torch_bin):
    side_by_side(user, 1, torch_bin / "torchrun", "--rdzv-backend=c10d", RANK)


CHOICES = """
import base64, json, os, subprocess, sys
from unittest import mock
import accelerate, accelerate.commands.launch as launch
from deepspeed.launcher import runner
from torch.distributed import run
ours = os.environ["GPUYARD_PORT"]

def by_accelerate(options):
    args = launch.launch_command_parser().parse_args([*options.split(), "--num_processes=2", "t.py"])
    launch.prepare_multi_gpu_env(launch._validate_launch_command(args)[0])
    return str(args.main_process_port)

assert by_accelerate("--multi_gpu") == ours
assert by_accelerate("--multi_gpu --main_process_port 29500") == "29500"
assert by_accelerate("--multi_gpu --num_machines 2 --machine_rank 1 --main_process_ip 127.0.0.1") == "29500"
for line, expected in [("", ours), ("main_process_port: 12345", "12345")]:
    with open("config.yaml", "w") as file:
        file.write(f"compute_environment: LOCAL_MACHINE\\ndistributed_type: MULTI_GPU\\n{line}")
    assert by_accelerate("--config_file config.yaml") == expected
with mock.patch.dict(os.environ, MASTER_PORT="12346"):
    assert by_accelerate("--multi_gpu") == "12346"

def by_notebook(**options):
    with mock.patch("torch.distributed.launcher.api.elastic_launch") as start:
        accelerate.notebook_launcher(print, num_processes=2, **options)
    return start.call_args.kwargs["config"].rdzv_endpoint.split(":")[1]

assert (by_notebook(), by_notebook(use_port="29500"), by_notebook(num_nodes=2)) == (ours, "29500", "29500")

def by_deepspeed(options):
    with mock.patch.dict(os.environ, LOCAL_SIZE="8"), mock.patch.object(subprocess, "Popen") as start:
        start.return_value.returncode = 0
        runner.main([*options.split(), "t.py"])
    given = dict(word.split("=", 1) for word in start.call_args.args[0] if "=" in word)
    return given["--master_port"], json.loads(base64.urlsafe_b64decode(given["--world_info"]))["localhost"]

uuids = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
assert by_deepspeed("") == (ours, uuids)
assert by_deepspeed("--master_port 29500 --num_gpus 1") == ("29500", uuids[:1])
assert by_deepspeed("--num_gpus 3") == (ours, [*uuids, "-1"])
assert by_deepspeed("--include localhost:7") == (ours, [7])

def by_torchrun(options):
    return run.config_from_args(run.parse_args([*options.split(), "t.py"]))[0].rdzv_endpoint

assert by_torchrun("--rdzv-backend c10d --rdzv-endpoint 127.0.0.1") == f"127.0.0.1:{ours}"
assert by_torchrun("--rdzv-backend c10d --rdzv-endpoint localhost:29400") == "localhost:29400"
assert by_torchrun("--rdzv-backend c10d --nnodes 1:2") == ""
assert by_torchrun("--master-port 29500").endswith(":29500")
print("as expected")
"""


def test_a_port_that_the_user_gave_stands_as_does_one_that_several_machines_share(user, launchers_bin):
    assert "as expected" in user.prints("--gpus", 2, "--uuids", "--", launchers_bin / "python", "-c", CHOICES)
