"""The Helm chart on a real control plane and kubelet, each component in its pod and under its service account."""

import concurrent.futures
import json
import os
import subprocess
import tempfile
import urllib.error
import urllib.request
from collections import Counter
from pathlib import Path

import pytest
from cluster import SCHEDULER, SERVICE_ADDRESS, free_ports
from conftest import require
from kube_rig import IMAGE, LEASES, REAL, Kubernetes, chosen, pod_spec
from rig import BUILD, GIB, Node, until
from sandbox import own_network

PODS = "/api/v1/namespaces/default/pods"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def chart_values(driver):
    node = {"reportEvery": "1s", "dcgm": True, "env": [{"name": "LD_LIBRARY_PATH", "value": "/driver"}]} | mounts(
        driver
    )
    # Here the host's pids are a namespace's, so they are believed only of processes that are seen to have the driver.
    node["capabilities"] = ["SYS_PTRACE"]
    scheduler = {"image": IMAGE, "nodeSelector": {"kubernetes.io/hostname": REAL}, "lockTime": "3s"}
    rebalance = {"every": "1s", "patience": "0s"}
    return {"hostNetwork": True, "node": node, "scheduler": scheduler, "rebalance": rebalance}


def mounts(driver):
    volumes = [{"name": "driver", "hostPath": {"path": str(driver)}}]
    return {"volumes": volumes, "volumeMounts": [{"name": "driver", "mountPath": "/driver"}]}


@pytest.fixture(scope="module")
def installed():
    require(os.geteuid() == 0 and os.environ.get("KUBERNETES_BIN"), "needs root, and KUBERNETES_BIN")
    with tempfile.TemporaryDirectory(dir="/tmp") as name, own_network(f"{SERVICE_ADDRESS}/32"):
        cluster = Kubernetes(Path(os.environ["KUBERNETES_BIN"]), Path(name))
        try:
            cluster.machine = Node(cluster.folder)
            cluster.machine.edit(gpus=cluster.machine.description()["gpus"][:2])
            cluster.uuids = [gpu["uuid"] for gpu in cluster.machine.description()["gpus"]]
            cluster.start_controllers()
            cluster.start_kubelet()
            cluster.ok("PATCH", f"/api/v1/nodes/{REAL}", {"metadata": {"labels": {"gpuyard.io/enabled": "true"}}})
            cluster.helm("install --create-namespace", chart_values(cluster.machine.driver))
            until(lambda: offered(cluster) == 40 and answers("/readyz"), "the chart's pods work")
            yield cluster
        finally:
            print(logs(cluster, "gpuyard_*")[-20000:], (cluster.folder / "kubelet.log").read_text()[-5000:])
            cluster.clean_up()


@pytest.fixture
def cluster(installed):
    yield installed
    print(logs(installed, "gpuyard_*", "[ner]*")[-5000:])
    for each in installed.ok("GET", PODS)["items"][:8]:
        print(each["metadata"]["name"], chosen(each), each["status"])
    for kind in ("/apis/apps/v1/namespaces/default/replicasets", PODS, "/api/v1/nodes?labelSelector=pool"):
        installed.ok("DELETE", kind)


def logs(cluster, pod, container="*"):
    files = f"/var/log/pods/{pod}/{container}/*.log"
    return subprocess.run(cluster.on_node("sh", "-c", f"cut -d' ' -f4- {files}"), capture_output=True, text=True).stdout


def offered(cluster):
    return int(cluster.ok("GET", f"/api/v1/nodes/{REAL}")["status"]["allocatable"].get("gpuyard.io/gpu", 0))


def answers(path, body=None, port=9401):
    try:
        with DIRECT.open(f"http://127.0.0.1:{port}{path}", body, timeout=60) as reply:
            return reply.read().decode()
    except urllib.error.HTTPError as refusal:
        return f"{refusal.code} {refusal.read().decode()}" if body else None
    except OSError:
        return None


def create(cluster, name, spec, annotations=None):
    return cluster.ok("POST", PODS, {"metadata": {"name": name, "annotations": annotations}, "spec": spec})


def on_gpus(cluster, name, gpus=1, memory=None, alloc="1G", annotations=None, **more):
    """NVIDIA's runtime would show a container only the GPUs that it is handed; here a mask does."""
    command = f"env; CUDA_VISIBLE_DEVICES=$NVIDIA_VISIBLE_DEVICES exec testjob --alloc {alloc} --hold 1h"
    volumes = mounts(cluster.machine.driver)
    spec = pod_spec(gpus, memory, command, nodeSelector={"kubernetes.io/hostname": REAL}, volumes=volumes["volumes"])
    environment = [{"name": "LD_LIBRARY_PATH", "value": "/driver"}]
    spec["containers"][0] |= {"env": environment, "volumeMounts": volumes["volumeMounts"]}
    create(cluster, name, spec | {"restartPolicy": "Never"} | more, annotations)


def seen_by(cluster, name):
    """The GPUs on which a pod's container has allocated, once it has."""
    uid = pod(cluster, name)["metadata"]["uid"]
    said = until(lambda: "\non " in (text := logs(cluster, f"*_{uid}", "main")) and text, f"{name} runs")
    return [f"GPU-{line[3:]}" for line in said.splitlines() if line.startswith("on ")]


def pod(cluster, name):
    return cluster.ok("GET", f"{PODS}/{name}")


def is_told(cluster, name, words):
    path = f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.uid={pod(cluster, name)['metadata']['uid']}"
    until(lambda: any(words in event["message"] for event in cluster.ok("GET", path)["items"]), f"{name} hears {words}")


def is_refused(cluster, name, words):
    until(lambda: pod(cluster, name)["status"]["phase"] == "Failed", f"{name} has failed")
    assert words in pod(cluster, name)["status"]["message"]


def is_empty(cluster):
    """Once the last test's processes have left the node's report."""
    until(lambda: all(gpu["pods"] == {} for gpu in cluster.record(f"gpus.{REAL}")["gpus"]), "the GPUs are empty")


def test_shares_and_a_whole_gpu_at_once_get_what_was_chosen_and_the_rest_wait_with_a_reason(cluster):
    wishes = {"one": "30Gi", "two": "40Gi", "whole": None}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: on_gpus(cluster, name, memory=wishes[name]), wishes))
    seen = {name: seen_by(cluster, name) for name in wishes}
    assert seen == {name: chosen(pod(cluster, name)) for name in wishes}
    assert seen["one"] == seen["two"] != seen["whole"]
    assert f"GPUYARD_MEM_BYTES={30 * GIB}" in logs(cluster, "default_one_*")

    on_gpus(cluster, "late", memory="20Gi")
    on_gpus(cluster, "unitless", memory="20000")
    on_gpus(cluster, "huge", memory="200Gi")
    is_told(cluster, "late", "no room for 1 GPU with 20G")
    is_told(cluster, "unitless", "give it a unit")
    is_told(cluster, "huge", "could never give 1 GPU with 200G")

    index = cluster.uuids.index(seen["whole"][0])
    series = f'gpuyard_pod_gpu_memory_used_bytes{{namespace="default",pod="whole",container="main",gpu="{index}"}} 1'
    page = until(lambda: series in (page := answers("/metrics", port=9400)) and page, "the pod is measured")
    assert any(line.startswith("DCGM_FI_DEV_GPU_UTIL") and 'pod="whole"' in line for line in page.splitlines())
    assert cluster.ok("GET", f"/api/v1/nodes/{REAL}")["metadata"]["labels"]["nvidia.com/gpu.count"] == "2"

    cluster.ok("DELETE", f"{PODS}/two")
    assert seen_by(cluster, "late") == seen["one"]


def test_a_pod_that_goes_around_the_scheduler_never_gets_a_booked_gpu(cluster):
    is_empty(cluster)
    # One is booked and its node locked, as between the extender's write and its binding.
    uid = create(cluster, "slow", pod_spec(schedulerName="nobody"))["metadata"]["uid"]
    booking = {"pod": {"namespace": "default", "name": "slow"}, "gpus": cluster.uuids[:1], "until": 1 << 50}
    cluster.set_record(f"bookings.{REAL}", json.dumps({"bookings": {uid: booking}, "lock": [uid, 1 << 50]}))
    forged = {"gpuyard.io/gpus": cluster.uuids[0]}
    on_gpus(cluster, "first", nodeName=REAL, annotations=forged)
    assert seen_by(cluster, "first") == cluster.uuids[1:]
    on_gpus(cluster, "second", nodeName=REAL, annotations=forged)
    is_refused(cluster, "second", "went around gpuyard's scheduler")


def test_each_container_gets_its_own_gpus(cluster):
    is_empty(cluster)
    spec = pod_spec(command="echo $NVIDIA_VISIBLE_DEVICES", nodeSelector={"kubernetes.io/hostname": REAL})
    [main] = spec["containers"]
    spec |= {"initContainers": [main | {"name": "init"}], "containers": [main, main | {"name": "other"}]}
    create(cluster, "several", spec | {"restartPolicy": "Never"})
    until(lambda: pod(cluster, "several")["status"]["phase"] == "Succeeded", "it has run")
    said = [logs(cluster, "default_several_*", name).strip() for name in ("init", "main", "other")]
    assert said == [cluster.uuids[0], *cluster.uuids]


def test_measured_use_counts_and_a_pod_that_outgrows_its_share_is_told_or_evicted(cluster):
    is_empty(cluster)
    on_gpus(cluster, "greedy", gpus=2, memory="10Gi", alloc="70G")
    is_told(cluster, "greedy", "and asked for 10G")
    assert 'gpuyard_pod_gpu_memory_exceeded{namespace="default",pod="greedy"' in answers("/metrics", port=9400)
    on_gpus(cluster, "next", memory="20Gi")
    is_told(cluster, "next", "no room")

    values = chart_values(cluster.machine.driver)
    values["node"]["evictOveruse"] = True
    cluster.ok("DELETE", f"{LEASES}/bookings.{REAL}")
    cluster.helm("upgrade", values)
    seen_by(cluster, "next")
    assert cluster.request("GET", f"{PODS}/greedy")[0] == 404


def test_the_plugin_gives_way_to_nvidias_follows_health_and_outlives_the_kubelet(cluster):
    listen = "import socket; s = socket.socket(socket.AF_UNIX); s.bind('nvidia-gpu.sock'); s.listen(999); input()"
    command = cluster.on_node("env", "--chdir=/var/lib/kubelet/device-plugins", "/usr/bin/python3", "-c", listen)
    rival = subprocess.Popen(command, stdin=subprocess.PIPE)
    until(lambda: offered(cluster) == 0, "it offers nothing")
    until(lambda: "another device plugin" in (cluster.record(f"gpus.{REAL}")["problem"] or ""), "it says why")
    rival.communicate(b"\n")
    until(lambda: offered(cluster) == 40, "it offers them again")

    healthy = cluster.machine.description()["gpus"]
    subprocess.run(cluster.on_node("pkill", "-x", "kubelet"), check=True)
    cluster.machine.edit(gpus=[healthy[0] | {"errors": {"all": "GPU_IS_LOST"}}, healthy[1]])
    until(lambda: offered(cluster) == 20, "the new kubelet hears of the lost GPU")
    # As if the extender had booked one just before it heard.
    on_gpus(cluster, "unlucky", memory="10Gi", schedulerName="nobody")
    booking = {"pod": {"namespace": "default", "name": "unlucky"}, "gpus": cluster.uuids[:1], "until": 1 << 50}
    bookings = {pod(cluster, "unlucky")["metadata"]["uid"]: booking | {"memory": 10 * GIB}}
    cluster.set_record(f"bookings.{REAL}", json.dumps({"bookings": bookings}))
    cluster.ok("POST", f"{PODS}/unlucky/binding", {"metadata": {"name": "unlucky"}, "target": {"name": REAL}})
    on_gpus(cluster, "after", memory="10Gi")
    assert seen_by(cluster, "unlucky") == seen_by(cluster, "after") == cluster.uuids[1:]
    cluster.machine.edit(gpus=healthy)


def bound(cluster):
    """Those that have a node. Each is admitted, as a kubelet would have."""
    pods = [each for each in cluster.ok("GET", PODS)["items"] if each["spec"].get("nodeName")]
    for each in pods:
        if "startTime" not in each["status"]:
            status = {"startTime": each["metadata"]["creationTimestamp"], "phase": "Running"}
            status["conditions"] = [{"type": "Ready", "status": "True"}]
            cluster.request("PATCH", f"{PODS}/{each['metadata']['name']}/status", {"status": status})
    return pods


def test_a_killed_extender_and_a_second_one_overcommit_nothing(cluster):
    nodes, [port] = [f"burst{number}" for number in range(3)], free_ports(1)
    for node in nodes:
        cluster.add_node(node, 4, {"pool": "burst"})
    command = [BUILD / "gpuyard", "kube", "scheduler", f"--listen=127.0.0.1:{port}", "--lock-time=0s"]
    cluster.helpers.append(subprocess.Popen([*command, f"--kubeconfig={cluster.credentials_of('scheduler')}"]))
    until(lambda: answers("/readyz", port=port), "the second is ready")

    def bind_by_the_second(number):
        made = create(cluster, f"direct{number}", pod_spec(memory="26Gi", schedulerName="nobody"))["metadata"]
        binding = {"PodName": made["name"], "PodNamespace": "default", "PodUID": made["uid"], "Node": nodes[number % 3]}
        return answers("/bind", json.dumps(binding).encode(), port)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for number in range(40):
            create(cluster, f"burst{number}", pod_spec(memory="26Gi", nodeSelector={"pool": "burst"}))
        until(lambda: len(bound(cluster)) >= 4, "the burst is under way")
        subprocess.run(cluster.on_node("pkill", "-9", "-f", "^/usr/bin/gpuyard kube scheduler"), check=True)
        assert len(bound(cluster)) < 36
        direct = [pool.submit(bind_by_the_second, number) for number in range(12)]
        create(cluster, "plain", pod_spec(0, nodeSelector={"pool": "burst"}))
        until(lambda: len(bound(cluster)) >= 37 and all(each.done() for each in direct), "every GPU is full")
    create(cluster, "last", pod_spec(memory="26Gi", nodeSelector={"pool": "burst"}))
    is_told(cluster, "last", "no room")
    shares = Counter(gpu for each in bound(cluster) for gpu in chosen(each))
    assert list(shares.values()) == [3] * 12
    assert all(gpu.startswith(f"GPU-{each['spec']['nodeName']}") for each in bound(cluster) for gpu in chosen(each))
    assert any(json.loads(each.result())["Error"] == "" for each in direct)


def test_a_binding_lists_the_nodes_pods_only_when_a_booking_may_have_ended(cluster):
    def place(name):
        uid = create(cluster, name, pod_spec(nodeSelector={"pool": "quiet"}))["metadata"]["uid"]
        until(lambda: chosen(pod(cluster, name)), f"{name} is bound")
        ledger = cluster.record("bookings.quiet")
        # As the node agent does once the kubelet has asked.
        cluster.set_record("bookings.quiet", json.dumps(ledger | {"lock": None}))
        assert uid in ledger["bookings"]
        return sorted(booking["pod"]["name"] for booking in ledger["bookings"].values())

    def lists():
        return sum("spec.nodeName%3Dquiet" in event["requestURI"] for event in cluster.audit_of(SCHEDULER))

    cluster.add_node("quiet", 2, {"pool": "quiet"})
    assert place("one") == ["one"] and place("two") == ["one", "two"]
    assert lists() == 0
    cluster.ok("DELETE", f"{PODS}/one")
    assert place("three") == ["three", "two"]
    until(lists, "the list is in the audit log")


def test_nobody_is_preempted_for_a_pod_that_would_still_have_no_gpu(cluster):
    def spec(gpus, cpus, **more):
        made = pod_spec(gpus, nodeSelector={"pool": "full"}, **more)
        made["containers"][0]["resources"]["limits"]["cpu"] = cpus
        return made

    cluster.add_node("full", 1, {"pool": "full"}, cpus="2")
    cluster.ok("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "high"}, "value": 9})
    create(cluster, "holder", spec(1, "1", priorityClassName="high"))
    create(cluster, "bystander", spec(0, "1"))
    until(lambda: len(bound(cluster)) == 2, "the node is full")
    create(cluster, "urgent", spec(1, "1", priorityClassName="high"))
    status = until(lambda: "conditions" in (status := pod(cluster, "urgent")["status"]) and status, "it is tried")
    assert "nominatedNodeName" not in status and len(bound(cluster)) == 2


def replicas(cluster, name, count, evictable):
    metadata = {"labels": {"app": name}, "annotations": {"gpuyard.io/evictable": str(evictable).lower()}}
    template = {"metadata": metadata, "spec": pod_spec(nodeSelector={"pool": "moves"})}
    spec = {"replicas": count, "selector": {"matchLabels": {"app": name}}, "template": template}
    cluster.ok("POST", "/apis/apps/v1/namespaces/default/replicasets", {"metadata": {"name": name}, "spec": spec})


def test_room_is_made_for_four_gpus_and_protected_pods_stay(cluster):
    def places():
        return {each["metadata"]["name"]: each["spec"]["nodeName"] for each in bound(cluster)}

    def fill(node, count, make):
        """While the others are cordoned, its pods can only go there."""
        before = len(places())
        cluster.add_node(node, 4, {"pool": "moves"})
        make()
        until(lambda: len(places()) == before + count, f"{node} has its pods")
        cluster.ok("PATCH", f"/api/v1/nodes/{node}", {"spec": {"unschedulable": True}})

    lone = pod_spec(nodeSelector={"pool": "moves"})
    fill("unwilling", 1, lambda: replicas(cluster, "unwilling", 1, False))
    fill("orphan", 1, lambda: create(cluster, "orphan", lone, {"gpuyard.io/evictable": "true"}))
    fill("budgeted", 1, lambda: replicas(cluster, "budgeted", 1, True))
    fill("willing", 2, lambda: replicas(cluster, "willing", 2, True))
    budget = {
        "metadata": {"name": "all"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "budgeted"}}},
    }
    cluster.ok("POST", "/apis/policy/v1/namespaces/default/poddisruptionbudgets", budget)
    before = places()
    for node in set(before.values()):
        cluster.ok("PATCH", f"/api/v1/nodes/{node}", {"spec": {"unschedulable": False}})

    # The chart's rebalancer leaves another scheduler's pod alone, so a dry run has this one to itself.
    create(cluster, "foreign", pod_spec(4, nodeSelector={"pool": "moves"}, schedulerName="other"))
    waits = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}
    cluster.ok("PATCH", f"{PODS}/foreign/status", {"status": waits})
    command = [BUILD / "gpuyard", "kube", "rebalance", "--dry-run", "--patience=0s", "--scheduler-name=other"]
    said = subprocess.check_output([*command, f"--kubeconfig={cluster.credentials_of('rebalance')}"], text=True)
    assert [line[:28] for line in said.splitlines()] == ["would evict default/willing-"] * 2 and places() == before

    create(cluster, "wide", pod_spec(4, nodeSelector={"pool": "moves"}))
    until(lambda: len(places()) == 6, "it is bound, and the evicted pods' successors too")
    after = places()
    assert after["wide"] == "willing" and list(after.values()).count("willing") == 1
    assert {name for name in before if name not in after} == {name for name in before if before[name] == "willing"}

    victim = next(each for each in bound(cluster) if each["metadata"]["name"].startswith("willing"))
    node = victim["spec"]["nodeName"]
    report = cluster.record(f"gpus.{node}")
    for gpu in report["gpus"]:
        gpu["device"]["health"] = {"faulty": "Xid 79"}
    cluster.set_record(f"gpus.{node}", json.dumps(report))
    until(lambda: len(now := places()) == 6 and victim["metadata"]["name"] not in now, "it has left the failed GPU")
    assert all(places()[name] == place for name, place in after.items() if not name.startswith("willing"))


def test_bad_input_affects_only_itself_and_a_restart_of_the_api_server_nothing(cluster):
    for node in ("sound", "damaged"):
        cluster.add_node(node, 1, {"pool": "faults"})
    cluster.set_record("bookings.damaged", "{")
    assert answers("/filter", b"[").startswith("400 the request is malformed")
    assert "nodeCacheCapable" in answers("/filter", b'{"Pod": {}, "Nodes": {}}')
    binding = {"PodName": "../x", "PodNamespace": "default", "PodUID": "1", "Node": "sound"}
    assert "isn't valid" in json.loads(answers("/bind", json.dumps(binding).encode()))["Error"]

    # An API server that has just started may refuse what it will allow.
    assert "forbidden" not in logs(cluster, "gpuyard_*")
    cluster.stop()
    cluster.start()
    for name in ("one", "two"):
        create(cluster, name, pod_spec(nodeSelector={"pool": "faults"}))
        until(lambda: [each["spec"]["nodeName"] for each in bound(cluster)] == ["sound"], "one is bound")
    is_told(cluster, "two", "bookings.damaged is damaged")
    cluster.ok("DELETE", "/api/v1/nodes/sound")
    cluster.set_record("bookings.damaged", "{}")
    cluster.ok("DELETE", f"{PODS}/one")
    until(lambda: [each["spec"]["nodeName"] for each in bound(cluster)] == ["damaged"], "the other is bound")
