"""A rehearsal of checks/hardware.py on the stand-in, so that time on a real GPU isn't lost to a mistake in it."""

import json
import sys

from rig import BUILD, REPOSITORY, SCRIPTS

CHECK = REPOSITORY / "checks/hardware.py"
WITH_PYTORCH = [
    "pytorch_is_suspended_and_resumed",
    "pytorch_with_nccl_is_not_suspended",
    "pytorch_is_kept_to_its_booking",
    "phases_are_timed_on_the_gpu",
    "hook_changes_nothing",
]
GUARD_WITH_PYTORCH = [
    "guard_holds_pytorchs_allocators",
    "guard_runs_cublas_cudnn_and_nccl",
    "guard_runs_graphs",
    "guard_runs_triton",
    "guard_runs_the_profiler",
]
WITH_OTHER_PROGRAMS = ["guard_fits_jax", "guard_runs_llama_cpp", "guard_fits_vllm"]


def rehearse(user, *only, python=sys.executable, tampering="cat"):
    tool = user.node.folder / "bin/nvidia-smi"
    tool.write_text(f"#!/bin/sh\n{sys.executable} {SCRIPTS / 'read_nvml.py'} --csv $1 | {tampering}\n")
    tool.chmod(0o755)
    result = user.execute(python, "-B", CHECK, "gpuyard", *(f"--only={name}" for name in only))
    print(result.stdout, result.stderr)
    checks = json.loads((user.home / "hardware.json").read_text())["checks"]
    assert result.returncode == any(check["failures"] for check in checks.values())
    return checks


def with_outcome(checks, outcome):
    return [name for name, check in checks.items() if check["outcome"] == outcome]


def test_every_check_that_needs_no_pytorch_passes(idle_team):
    node = idle_team.node
    node.edit(gpus=[gpu | {"loaded_ms": 1} for gpu in node.description()["gpus"]])
    checks = rehearse(idle_team.root)
    assert with_outcome(checks, "failed") == []
    skipped = ["guard_passes_its_self_test", "guard_has_the_drivers_limit", "logins_are_kept_off_the_gpus"]
    skipped += [*GUARD_WITH_PYTORCH, *WITH_PYTORCH, *WITH_OTHER_PROGRAMS]
    assert with_outcome(checks, "skipped") == skipped
    assert checks["service_fences_its_jobs"]["figures"]["gpus_opened"] == [0, 1]
    calls = checks["nvml_calls_are_timed"]["figures"]["calls"]
    assert [calls[f"DeviceGet{name}"]["error"] for name in ("MemoryInfo_v2", "TemperatureV", "UUID")] == [0, 0, 0]
    assert checks["energy_is_read_in_other_ways"]["figures"]["joules"]["GetTotalEnergyConsumption"] > 0


def test_it_goes_on_past_failures(idle_team):
    # The stand-in then opens a GPU without its device file, and so gets round the fence.
    del idle_team.root.environment["STANDIN_DEVICE_FILES"]
    failing = ["discovery", "sensors", "labels", "service_fences_its_jobs"]
    checks = rehearse(idle_team.root, *failing, "job_runs_near_its_gpu", tampering="sed 's/81920/40960/; s/ 34,/ 64,/'")
    assert with_outcome(checks, "failed") == failing and with_outcome(checks, "passed") == ["job_runs_near_its_gpu"]
    assert len(checks["discovery"]["failures"]) == 3


def test_a_check_that_hangs_is_ended_and_keeps_its_findings(user):
    checks = rehearse(user, "sensors", "job_runs_near_its_gpu", tampering="sleep 1000")
    assert checks["sensors"]["failures"][0].startswith("it had not finished")
    assert checks["sensors"]["figures"]["first_gpu"]["index"] == 0
    assert with_outcome(checks, "passed") == ["job_runs_near_its_gpu"]


def test_the_pytorch_checks_fail_on_the_cpu_only_for_lack_of_a_gpu(user, torch_bin):
    user.environment |= {"CHECK_DEVICE": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    checks = rehearse(user, *WITH_PYTORCH[:4], python=torch_bin / "python")
    suspended, with_nccl, kept, phases = (checks[name] for name in WITH_PYTORCH[:4])
    assert suspended["outcome"] == "passed" and suspended["figures"]["context_mib"] == 700
    assert sum(suspended["figures"]["threads"].values()) >= 1
    assert [failure.split(":")[0] for failure in with_nccl["failures"]] == ["NCCL was not seen"]
    assert [failure.split("\n")[0][-16:] for failure in kept["failures"]] == ["('succeeded', 1)"]
    assert list(phases["figures"]) == ["ahead", "starved", "waits"]
    assert not any("Traceback" in failure or "the loss is" in failure for failure in phases["failures"])


def test_the_cuda_cases_agree_on_the_cpu_as_far_as_they_run(user, torch_bin):
    user.environment |= {"CHECK_DEVICE": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    (check,) = rehearse(user, "hook_changes_nothing", python=torch_bin / "python").values()
    assert [failure.split("\n")[0] for failure in check["failures"]] == [
        "a_whole_step_is_captured_in_a_graph broke without the hook:",
        "no_synchronization_is_added broke without the hook:",
    ]


def test_the_self_test_passes_unless_the_runtime_goes_around_the_guard(user):
    user.execute(BUILD / "standin", user.node.driver, "--runtime").check_returncode()
    (check,) = rehearse(user, "guard_passes_its_self_test").values()
    assert check["outcome"] == "passed" and check["figures"]["runtime"].endswith("libcudart.so.13")
    (user.node.driver / "runtime-bypasses").touch()
    (check,) = rehearse(user, "guard_passes_its_self_test").values()
    assert "did not see its booking" in check["failures"][0]


def test_the_drivers_limit_passes_only_if_the_driver_takes_it(idle_team):
    node, root, name = idle_team.node, idle_team.root, "guard_has_the_drivers_limit"
    root.shell("umount --recursive --lazy /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup")
    node.edit(driver_version="615.10")
    assert with_outcome(rehearse(root, name), "passed") == [name]
    node.edit(gpus=[gpu | {"errors": {"memory_limits": "NOT_SUPPORTED"}} for gpu in node.description()["gpus"]])
    assert "the driver did not limit job 1" in rehearse(root, name)[name]["failures"][0]


def test_a_program_passes_under_the_guard_only_if_it_is_counted(user):
    tool = user.node.folder / "bin/llama-bench"
    user.environment["CHECK_GGUF"] = "model.gguf"
    for command, failures in [("testjob --alloc 1G", []), ("true", ["llama_cpp: the guard counted no allocation"])]:
        tool.write_text(f"#!/bin/sh\n{command}\n")
        tool.chmod(0o755)
        assert rehearse(user, "guard_runs_llama_cpp")["guard_runs_llama_cpp"]["failures"] == failures


def test_the_guards_pytorch_checks_fail_on_the_cpu_only_for_lack_of_a_gpu(user, torch_bin):
    user.environment |= {"CHECK_DEVICE": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    checks = rehearse(user, *GUARD_WITH_PYTORCH, python=torch_bin / "python")
    allocators, libraries, graphs, triton, profiler = (checks[name] for name in GUARD_WITH_PYTORCH)
    assert libraries["outcome"] == profiler["outcome"] == "passed" and libraries["figures"]["nccl"]["ranks"] == 2
    assert triton["failures"] == ["torch.compile did not use Triton"]
    assert (len(allocators["failures"]), len(graphs["failures"])) == (3, 2)
    assert all("cuda" in failure.splitlines()[-1].lower() for failure in allocators["failures"] + graphs["failures"])
    assert graphs["figures"]["native_without_the_guard"] == "failed"
