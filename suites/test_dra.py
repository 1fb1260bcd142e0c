"""The chart with `mode=dra`, on a real control plane and kubelet, and with the cluster's own scheduler."""

import json
import subprocess

import pytest
from kube_node import (
    PODS,
    answers,
    chart_on_two_gpus,
    check_containers,
    create,
    install_operators_spec,
    is_told,
    logs,
    on_node,
    pod,
    podman,
)
from kube_rig import DRA_GATES, DRIVER, REAL, SLICES, claiming, pod_spec
from rig import GIB, until

CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
THERE = {"nodeSelector": {"kubernetes.io/hostname": REAL}}


@pytest.fixture(scope="module")
def installed():
    with chart_on_two_gpus({"mode": "dra"}, DRA_GATES) as cluster:
        until(lambda: [bool(gpu.get("taints")) for gpu in devices(cluster).values()] == [True] * 2, "none is offered")
        until(lambda: "nvidia-ctk cdi generate" in logs(cluster, "gpuyard_*node*"), "it says why")
        install_operators_spec(cluster)
        until(lambda: not any(gpu.get("taints") for gpu in devices(cluster).values()), "both are offered")
        for name, memory in {"one": "30Gi", "two": "40Gi", "whole": None}.items():
            cluster.add_template(name, 1, memory)
        yield cluster


@pytest.fixture
def cluster(installed):
    yield installed
    print(logs(installed, "gpuyard_*")[-5000:], [each["status"] for each in installed.ok("GET", PODS)["items"][:4]])
    for kind in (PODS, "/api/v1/nodes?labelSelector=!kubernetes.io/os"):
        installed.ok("DELETE", kind)
    until(lambda: not installed.ok("GET", CLAIMS)["items"] and not grants(installed), "nothing is left held")


def devices(cluster):
    slices = cluster.ok("GET", f"{SLICES}?fieldSelector=spec.nodeName={REAL}")["items"]
    listed = [device for each in slices for device in each["spec"]["devices"]]
    return {gpu["attributes"]["uuid"]["string"]: gpu for gpu in listed if "uuid" in gpu["attributes"]}


def grants(cluster):
    return on_node(cluster, "ls /run/cdi/gpuyard-for-* /var/lib/gpuyard-kube/grants/*").stdout.split()


def claim_of(cluster, name):
    claims = cluster.ok("GET", CLAIMS)["items"]
    [claim] = [claim for claim in claims if claim["metadata"]["ownerReferences"][0]["name"] == name]
    return claim


def allocated(cluster, name):
    results = claim_of(cluster, name)["status"]["allocation"]["devices"]["results"]
    return [f"GPU{result['device'][3:]}" for result in results]


def prepared(cluster, name):
    """The CDI devices that the kubelet has stored for a pod's claim."""
    stored = json.loads(json.loads(on_node(cluster, "cat /var/lib/kubelet/dra_manager_state").stdout)["Data"])
    uid = claim_of(cluster, name)["metadata"]["uid"]
    [entry] = [entry for entry in stored["ClaimInfoStateList"] if entry["ClaimUID"] == uid]
    return [name for device in entry["DriverState"][DRIVER]["Devices"] for name in device["CDIDeviceIDs"]]


def run(cluster, name, spec=None):
    create(cluster, name, spec or claiming(name, **THERE))
    until(lambda: pod(cluster, name)["status"]["phase"] == "Running", f"{name} runs")


def restart(cluster, process):
    """A pod that came before the driver is registered again would wait a minute for the kubelet's next try."""

    def registrations():
        return logs(cluster, "gpuyard_*node*").count("the kubelet has registered")

    before = registrations()
    on_node(cluster, f"pkill {process}", check=True)
    until(lambda: registrations() > before, "the driver is registered again")


def is_steering(cluster):
    def advised():
        made = create(cluster, "trial", claiming("one"))
        until(lambda: cluster.ok("GET", CLAIMS)["items"], "its claim is made")
        is_advised = "affinity" in made["spec"] and "firstAvailable" in json.dumps(cluster.ok("GET", CLAIMS))
        cluster.ok("DELETE", f"{PODS}/trial")
        until(lambda: not cluster.ok("GET", CLAIMS)["items"], "its claim is gone")
        return is_advised

    until(advised, "the webhook advises")


def test_two_shares_and_a_whole_gpu_get_exactly_theirs_across_restarts_of_the_driver_and_the_kubelet(cluster):
    is_steering(cluster)
    run(cluster, "one")
    restart(cluster, "-9 -f '^/usr/bin/gpuyard kube node'")
    run(cluster, "two")
    restart(cluster, "-x kubelet")
    run(cluster, "whole")
    names = ("one", "two", "whole")
    expected = {name: allocated(cluster, name) for name in names}
    assert expected["one"] == expected["two"] != expected["whole"]
    check_containers(cluster, {name: prepared(cluster, name) for name in names}, expected)
    booked = 'gpuyard_pod_gpu_memory_booked_bytes{namespace="default",pod="two"'
    [line] = [line for line in answers("/metrics", port=9400).splitlines() if line.startswith(booked)]
    assert float(line.split()[-1]) == 40 * GIB

    create(cluster, "late", claiming("one", **THERE))
    is_told(cluster, "late", "cannot allocate")
    cluster.ok("DELETE", f"{PODS}/two")
    until(lambda: pod(cluster, "late")["status"]["phase"] == "Running", "the late one runs")
    assert cluster.ok("GET", f"/api/v1/nodes/{REAL}")["metadata"]["labels"]["nvidia.com/gpu.count"] == "2"
    assert "forbidden" not in logs(cluster, "gpuyard_*")


def test_a_claim_can_have_several_gpus_or_more_shares_than_there_are_gpus(cluster):
    cluster.add_template("pair", 2)
    cluster.add_template("many", 9, "8Gi")
    run(cluster, "pair")
    assert allocated(cluster, "pair") == cluster.uuids and len(prepared(cluster, "pair")) == 3
    cluster.ok("DELETE", f"{PODS}/pair")
    run(cluster, "many")
    said = subprocess.check_output(podman(cluster, prepared(cluster, "many"), "env"), text=True)
    assert f"GPUYARD_MEM_BYTES={72 * GIB}" in said


def test_an_unchanged_pod_gets_a_whole_gpu(cluster):
    spec = pod_spec(0, schedulerName="default-scheduler", **THERE)
    spec["containers"][0]["resources"]["limits"] = {"nvidia.com/gpu": 1}
    run(cluster, "unchanged", spec)
    assert prepared(cluster, "unchanged")[0] == f"gpuyard.io/nvidia={allocated(cluster, 'unchanged')[0]}"


def test_outside_use_and_faults_are_published_and_deleted_slices_come_back(cluster):
    first, second = cluster.uuids
    gpu = devices(cluster)[first]
    assert {"model", "index", "numaNode", "nvlinkGroup"} <= set(gpu["attributes"])
    outsider = cluster.on_node("env", f"LD_LIBRARY_PATH={cluster.machine.driver}", f"CUDA_VISIBLE_DEVICES={first}")
    healthy = cluster.machine.description()["gpus"]
    with subprocess.Popen([*outsider, cluster.folder / "base/bin/testjob", "--alloc", "45G", "--hold", "1h"]):
        try:
            cluster.machine.edit(gpus=[healthy[0], healthy[1] | {"errors": {"all": "GPU_IS_LOST"}}])
            until(lambda: devices(cluster)[second].get("taints"), "the lost GPU is tainted")
            until(lambda: devices(cluster)[first]["capacity"] != gpu["capacity"], "the other has less")
            for name in ("two", "whole"):
                create(cluster, name, claiming(name, **THERE))
                is_told(cluster, name, "cannot allocate")
            run(cluster, "one")
            assert allocated(cluster, "one") == [first]
        finally:
            on_node(cluster, "pkill -x testjob")
            cluster.machine.edit(gpus=healthy)
    cluster.ok("DELETE", SLICES)
    until(lambda: all(each["status"]["phase"] == "Running" for each in cluster.ok("GET", PODS)["items"]), "all run")


def test_a_claim_for_a_device_that_is_not_there_affects_only_its_pod(cluster):
    wish = {"name": "gpu", "exactly": {"deviceClassName": DRIVER}}
    cluster.ok("POST", CLAIMS, {"metadata": {"name": "forged"}, "spec": {"devices": {"requests": [wish]}}})
    result = {"request": "gpu", "driver": DRIVER, "pool": REAL, "device": "gpu-none"}
    cluster.ok("PATCH", f"{CLAIMS}/forged/status", {"status": {"allocation": {"devices": {"results": [result]}}}})
    spec = claiming("none", **THERE) | {"resourceClaims": [{"name": "gpu", "resourceClaimName": "forged"}]}
    create(cluster, "forged", spec)
    is_told(cluster, "forged", "this node has no device gpu-none")
    run(cluster, "one")
    cluster.ok("DELETE", f"{PODS}/forged")
    cluster.ok("DELETE", f"{CLAIMS}/forged")


def test_shares_are_packed_on_one_gpu_after_a_restart_of_the_api_server(cluster):
    cluster.stop()
    cluster.start()
    for node in ("a", "b", "c"):
        cluster.add_dra_node(node, 4)
    cluster.add_template("small", 1, "10Gi")
    rule = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "DoesNotExist"}]}
    elsewhere = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [rule]}}}

    def are_packed():
        names = [f"small{number}" for number in range(4)]
        for name in names:
            create(cluster, name, claiming("small", affinity=elsewhere))
        until(lambda: all("nodeName" in pod(cluster, name)["spec"] for name in names), "all are bound")
        gpus = {gpu for name in names for gpu in allocated(cluster, name)}
        cluster.ok("DELETE", PODS)
        until(lambda: not cluster.ok("GET", CLAIMS)["items"], "their claims are gone")
        return len(gpus) == 1

    # The scheduler alone never does this, and the webhook does once its watches are back.
    until(are_packed, "they share a GPU")


def test_without_the_gates_it_says_so_and_withdraws_a_faulty_gpu(cluster):
    cluster.stop()
    cluster.gates = []
    cluster.start()
    cluster.ok("DELETE", SLICES)
    until(lambda: "without DRAConsumableCapacity" in logs(cluster, "gpuyard_*node*"), "it says what is missing")
    healthy = cluster.machine.description()["gpus"]
    cluster.machine.edit(gpus=[healthy[0], healthy[1] | {"errors": {"all": "GPU_IS_LOST"}}])
    until(lambda: list(devices(cluster)) == cluster.uuids[:1], "only the sound one is offered")
