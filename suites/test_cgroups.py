"""Jobs under each version of cgroups, in a virtual machine, where running out of memory harms nothing."""

import json
import re

import pytest
from guest import boot


@pytest.fixture(params=[1, 2])
def said(request, tmp_path_factory):
    return boot("guest-init.sh", tmp_path_factory.getbasetemp() / f"guest{request.param}", f"version={request.param}")


def test_a_job_has_a_cgroup_below_the_daemons_which_goes_with_it(said):
    assert "/unit/gpuyard-job-1-" in said["membership"]
    assert said["left_over"] == ""


def test_cpus_is_a_limit(said):
    job = json.loads(said["throttled"])
    assert 0.1 < job["totals"]["cpu_ms"] / (job["ended_ms"] - job["started_ms"]) < 0.25


def test_a_job_that_is_killed_for_memory_says_whose(said):
    assert "more than its --ram 40M" in json.loads(said["over_limit"])["reason"]
    assert int(said["kernel_log"]) > 0
    assert "when the machine or container ran out of memory" in json.loads(said["host_full"])["reason"]


def test_without_a_cgroup_it_still_does(said):
    assert "more than its --ram 20M" in said["plain_over_limit"]
    assert "probably because the machine or container ran out of memory" in said["plain_host_full"]


def test_cancel_reaches_what_has_escaped_all_else_and_spares_a_daemon(said):
    assert said["escaped"] == ""
    assert json.loads(said["nested"])["state"] == "succeeded"
    assert json.loads(said["nested_daemon"])["running"]


def test_a_containers_limits_are_the_machines(said):
    metrics = json.loads(said["box_metrics"])
    assert metrics["memory"]["total_memory_mb"] == 200
    assert metrics["system"]["cpu_utilization"] > 75
    assert "this machine has 200M" in said["box_refusal"]


@pytest.mark.parametrize("said", [2], indirect=True)
def test_the_service_limits_weighs_fences_and_kills_under_version_2(said):
    assert said["fenced"].startswith(f"0 on {re.findall('GPU-([-0-9a-f]+)', said['gpu_1'])[1]} sh: ")
    assert said["fenced"].endswith("can't open /dev/nvidia1: Operation not permitted")
    assert "more than its --ram 40M" in json.loads(said["service_over_limit"])["reason"]
    assert said["service_limits"] == "200 50000 100000"
    assert {"gpuyard-shim", "sleep"} <= set(said["service_members"].split())
    assert said["survivor"] == "sleep 12345"
    assert said["service_escaped"] == said["service_left_over"] == ""


@pytest.mark.parametrize("said", [2], indirect=True)
def test_the_drivers_limit_holds_a_job_that_goes_around_the_guard_and_grows_with_a_booking(said):
    around, within, grown = (json.loads(said[name]) for name in ("around_guard", "within_limit", "grown"))
    assert around["state"] == "failed" and "ran out of memory" in around["reason"]
    assert within["state"] == grown["state"] == "succeeded" and grown["booked_bytes"] > 20 << 30
    assert said["driver_limit"] == str(11 << 30)
    assert said["refused_limit"].startswith("[] ") and " on " in said["refused_limit"]


@pytest.mark.parametrize("said", [2], indirect=True)
def test_jobs_only_keeps_logins_from_computing_but_not_from_looking_nor_their_jobs(said):
    assert said["login_before"] == said["login_after"] == "uvm gpu"
    assert said["login"].endswith("nvidia-uvm: Operation not permitted gpu")
    assert said["logins_run"] == said["logins_submit"] == said["roots_login"] == "uvm gpu"
