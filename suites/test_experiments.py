"""The wheel in a fresh venv, with the real Hydra, submitit, Optuna, Snakemake and Jupyter, on the manual's recipes."""

import json
import os
import re
import signal
import textwrap
from pathlib import Path

import pytest
from rig import GIB, REPOSITORY, until


def documented(start):
    """The manual's command that starts so."""
    lines = (REPOSITORY / "docs/experiments.md").read_text().splitlines()
    return next(line for line in lines if line.startswith(start))


def python(user, script):
    return user.shell('timeout 100 python -c "$0"', textwrap.dedent(script))


def jobs(user):
    return sorted(user.json("ps", "--all"), key=lambda job: job["id"])


def test_the_package_is_typed_runs_its_own_program_and_is_not_shadowed(researcher, wheel_bin):
    (researcher.home / "gpuyard").symlink_to("/bin/false")
    script = """import gpuyard
def where():
    gpuyard.step()
    return gpuyard.__file__
print(gpuyard.Executor().submit(where).result(), end="")"""
    found = Path(researcher.shell('PATH=$PWD:/usr/bin "$0" -c "$1"', wheel_bin / "python", script))
    assert found.is_relative_to(wheel_bin.parent) and found.with_name("py.typed").exists()
    assert researcher.json("report", 1)["steps"] == 1


def test_a_hydra_multirun_is_one_group_with_a_folder_for_each_job(researcher):
    researcher.shell(documented("python with_hydra.py -m"))
    losses = sorted(researcher.home.glob("multirun/*/*/*/loss.txt"))
    assert [path.parent.name for path in losses] == list("0123") and len({path.read_text() for path in losses}) == 4
    swept = jobs(researcher)
    assert {(job["state"], job["name"], job["request"]["mem_auto"]) for job in swept} == {
        ("succeeded", "with_hydra", True)
    }
    assert len({job["group"] for job in swept}) == 1 and swept[3]["command"][-1].endswith(" lr=0.3 seed=2")


HYDRA = """import hydra, subprocess
from omegaconf import OmegaConf
OmegaConf.register_new_resolver("gib", lambda number: f"{number}G")

@hydra.main(config_path=None, version_base=None)
def train(config):
    if config.seed == "bad":
        raise ValueError("no such seed")
    subprocess.run(["testjob", "--alloc", config.size, "--busy", "10", "--hold", "1500ms"], check=True)

train()"""


def test_a_hydra_sweeps_later_jobs_are_sized_by_its_first_and_share_a_gpu(researcher):
    (researcher.home / "train.py").write_text(HYDRA)
    researcher.shell("python train.py -m hydra/launcher=gpuyard hydra.launcher.pin=0 '+size=${gib:4}' +seed=1,2,3,4")
    swept = jobs(researcher)
    assert [job["books_whole_gpus"] for job in swept[::3]] == [True, False] and swept[3]["booked_bytes"] < 8 * GIB
    assert swept[3]["started_ms"] < swept[2]["ended_ms"]


def test_a_hydra_job_that_raises_fails_the_sweep_but_not_its_other_jobs(researcher):
    (researcher.home / "train.py").write_text(HYDRA)
    result = researcher.execute("python", "train.py", "-m", "hydra/launcher=gpuyard", "+size=1G", "+seed=bad,1")
    assert result.returncode == 1 and "ValueError: no such seed" in result.stderr, result
    assert 'train.py", line 8' in result.stderr, result.stderr
    assert [job["state"] for job in jobs(researcher)] == ["failed", "succeeded"]


def test_a_plain_sweep_of_a_hydra_script_gives_each_job_a_folder_unless_the_user_chose_one(researcher):
    lacking = os.environ["EXPERIMENTS_BIN"]
    researcher.shell(documented("gpuyard submit --each").replace(" python ", f" {lacking}/python "))
    researcher.submit("--", f"{lacking}/python", "with_hydra.py", "hydra.run.dir=given")
    (researcher.home / "other.yaml").write_text("{lr: 0.1, seed: 0, hydra: {run: {dir: configured}}}")
    researcher.submit("--", f"{lacking}/python", "with_hydra.py", "--config-name=other")
    researcher.ok("wait", "--all")
    folders = sorted(re.sub(r"^\d\d-\d\d-\d\d", "", path.parent.name) for path in researcher.home.rglob("loss.txt"))
    assert folders == ["-job1", "-job2", "-job3", "configured", "given"]


def test_a_submitit_array_goes_on_from_its_checkpoints_after_timeouts(researcher):
    said = researcher.shell(documented("python with_submitit.py"))
    found = re.findall(r"seed (\d) took 50 steps, starting at (.*)", said)
    assert [seed for seed, _ in found] == ["1", "2"], said
    for (_, text), job in zip(found, jobs(researcher), strict=True):
        starts = json.loads(text)
        assert starts[0] == 0 < starts[-1] and (job["state"], job["restarts"]) == ("succeeded", len(starts) - 1)


SUBMITIT = """
    import os, pathlib, sys, time, submitit
    # The machine may have Slurm, for its own suite.
    os.makedirs("programs", exist_ok=True)
    for name in ("sh", "tail"):
        os.symlink(f"/bin/{name}", f"programs/{name}")
    os.environ["PATH"] = os.path.abspath("programs")
    executor = submitit.AutoExecutor("logs/%j")
"""


def test_submitit_prefers_gpuyard_to_local_jobs_and_gives_tasks_their_environment(researcher):
    script = """
    def describe(_):
        here = submitit.JobEnvironment()
        print("said", here.global_rank)
        return here.job_id, here.array_task_id, here.local_rank, here.num_tasks, os.environ["CUDA_VISIBLE_DEVICES"]

    executor.update_parameters(name="pair", gpus_per_node=2, tasks_per_node=2, timeout_min=5, mem_gb=0.5,
                               gpuyard_pin="4,5,6,7", gpuyard_array_parallelism=1, slurm_partition="x")
    for index, job in enumerate(executor.map_array(describe, "ab")):
        gpus = job.results()[0][-1]
        assert job.results() == [(job.job_id, str(index), rank, 2, gpus) for rank in (0, 1)]
        assert gpus.count(",") == 1 and job.state == "COMPLETED" and "said 1" in job.task(1).stdout()
    """
    python(researcher, SUBMITIT + script)
    first, second = jobs(researcher)
    assert (first["name"], first["request"]["time_ms"], first["request"]["ram_bytes"]) == ("pair", 300_000, GIB // 2)
    assert first["ended_ms"] <= second["started_ms"]


def test_a_submitit_job_that_fails_is_killed_cancelled_or_has_no_checkpoint_runs_once(researcher):
    script = """
    class Saving(submitit.helpers.Checkpointable):
        def __call__(self, what):
            exec(what, {"os": os, "time": time})

    raising, killed, cancelled = executor.map_array(Saving(), ["1 / 0", "os.kill(os.getpid(), 9)",
                                                               "open('started', 'w'); time.sleep(600)"])
    executor.update_parameters(gpuyard_time="6s")
    late = executor.submit(time.sleep, 600)
    while not os.path.exists("started"):
        time.sleep(0.02)
    cancelled.cancel()
    assert "ZeroDivisionError" in str(raising.exception()) and "not checkpointable" in str(late.exception())
    assert "job 2 ended as failed" in str(killed.exception()) and "state: CANCELLED" in str(cancelled.exception())
    executor.update_parameters(gpus_per_node=99)
    try:
        executor.submit(int)
    except submitit.core.utils.FailedSubmissionError as error:
        print(error)
    """
    assert "99" in python(researcher, SUBMITIT + script)
    ends = [(job["state"], job["restarts"]) for job in jobs(researcher)]
    assert ends == [("failed", 0), ("failed", 0), ("cancelled", 0), ("failed", 0)]
    assert jobs(researcher)[1]["exit_code"] == 128 + signal.SIGKILL and "ZeroDivision" in researcher.ok("logs", 1)


def test_where_there_is_slurm_submitit_still_uses_it_with_all_its_parameters(researcher):
    (researcher.home / "programs").mkdir()
    (researcher.home / "programs/srun").symlink_to("/bin/false")
    script = """
    executor.update_parameters(array_parallelism=3, time=7)
    print(executor.cluster, executor.parameters)
    """
    assert python(researcher, SUBMITIT + script) == "slurm {'array_parallelism': 3, 'time': 7}\n"


def test_an_optuna_studys_trials_are_jobs(researcher):
    lr, loss = map(float, researcher.shell(documented("python with_optuna.py")).split()[2::3])
    assert loss == pytest.approx((1 - 2 * lr) ** 20)
    assert [job["state"] for job in jobs(researcher)] == ["succeeded"] * 12


def test_a_snakemake_pipelines_steps_are_jobs(researcher):
    researcher.shell(f"python -m {documented('snakemake')}")
    steps = sorted(jobs(researcher), key=lambda job: job["name"])
    assert [job["name"] for job in steps] == ["train-1", "train-2", "train-3"]
    assert (researcher.home / "summary.txt").read_text().split() == [str(job["gpus"][0]) for job in steps]


def test_a_jupyter_kernel_is_a_job_and_runs_its_cells_functions_as_jobs(researcher):
    install = documented("jupyter kernelspec").replace("jupyter kernelspec", "python -m jupyter_client.kernelspecapp")
    researcher.shell(install)
    script = """
    import os, time
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(kernel_name="gpuyard-kernel")
    def run(cell):
        reply = client.execute_interactive(cell)["content"]
        assert reply["status"] == "ok", reply

    run("import gpuyard, os, time\\nscale = 6\\ndef times(number): return scale * number")
    run("print(os.environ['GPUYARD_MEM_BYTES'], gpuyard.Executor(gpus=2).submit(times, 7).result())")
    client.execute("with gpuyard.Executor() as e: e.submit(lambda: (open('started', 'w'), time.sleep(600))).result()")
    while not os.path.exists("started"):
        time.sleep(0.02)
    manager.interrupt_kernel()
    print(client.get_shell_msg()["content"]["ename"])
    manager.shutdown_kernel()
    """
    assert python(researcher, script).split() == [str(10 * GIB), "42", "KeyboardInterrupt"]
    until(lambda: not researcher.json("ps"), "the kernel's job has ended")
    assert [(job["name"], job["state"]) for job in jobs(researcher)] == [
        ("kernel", "succeeded"),
        ("times", "succeeded"),
        ("lambda", "cancelled"),
    ]
