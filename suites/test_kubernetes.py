"""The Helm chart on a real control plane and kubelet, each component in its pod and under its service account."""

import base64
import concurrent.futures
import json
import re
import subprocess
from collections import Counter

import pytest
from cluster import SCHEDULER, free_ports
from kube_node import (
    PODS,
    answers,
    bound,
    chart_on_two_gpus,
    chart_values,
    check_containers,
    create,
    gpus_in,
    install_operators_spec,
    is_told,
    logs,
    mounts,
    on_node,
    pod,
)
from kube_rig import LEASES, REAL, chosen, pod_spec
from rig import BUILD, GIB, REPOSITORY, until

JOBS = "/apis/batch/v1/namespaces/default/jobs"


@pytest.fixture(scope="module")
def installed():
    with chart_on_two_gpus({}) as cluster:
        until(lambda: offered(cluster) == 40 and answers("/readyz"), "the chart's pods work")
        cluster.ok("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "high"}, "value": 9})
        yield cluster


@pytest.fixture
def cluster(installed):
    yield installed
    print(logs(installed, "gpuyard_*", "[ner]*")[-5000:])
    for each in installed.ok("GET", PODS)["items"][:8]:
        print(each["metadata"]["name"], chosen(each), each["status"])
    for kind in (
        JOBS + "?propagationPolicy=Background",
        "/apis/apps/v1/namespaces/default/replicasets",
        PODS,
        "/api/v1/nodes?labelSelector=pool",
    ):
        installed.ok("DELETE", kind)


def offered(cluster, resource="gpuyard.io/gpu"):
    return int(cluster.ok("GET", f"/api/v1/nodes/{REAL}")["status"]["allocatable"].get(resource, 0))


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
    return gpus_in(said)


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

    shown = "".join(
        (REPOSITORY / "deploy" / file).read_text() for file in ("grafana/gpuyard.json", "prometheus/alerts.yml")
    )
    served = page + answers("/metrics", port=9402) + until(lambda: answers("/metrics", port=9403), "all serve metrics")
    assert {
        name for name in re.findall(r"gpuyard_(?:pod|scheduler|rebalancer)_\w+", shown) if name not in served
    } == set()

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
    create(cluster, "holder", spec(1, "1", priorityClassName="high"))
    create(cluster, "bystander", spec(0, "1"))
    until(lambda: len(bound(cluster)) == 2, "the node is full")
    create(cluster, "urgent", spec(1, "1", priorityClassName="high"))
    status = until(lambda: "conditions" in (status := pod(cluster, "urgent")["status"]) and status, "it is tried")
    assert "nominatedNodeName" not in status and len(bound(cluster)) == 2


def replicas(cluster, name, count, evictable, spec=None):
    metadata = {"labels": {"app": name}, "annotations": {"gpuyard.io/evictable": str(evictable).lower()}}
    template = {"metadata": metadata, "spec": spec or pod_spec(nodeSelector={"pool": "moves"})}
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


def places_of(cluster):
    return {each["metadata"]["name"]: each["spec"]["nodeName"] for each in bound(cluster)}


def test_of_two_jobs_that_each_need_both_nodes_one_runs_and_then_the_other(cluster):
    def have_been_tried(count):
        return sum("conditions" in each["status"] for each in cluster.ok("GET", PODS)["items"]) == count

    cluster.add_node("left", 8, {"pool": "gangs"})
    template = {"spec": pod_spec(8, nodeSelector={"pool": "gangs"}, restartPolicy="Never")}
    spec = {"parallelism": 2, "completions": 2, "completionMode": "Indexed", "template": template}
    for name in ("red", "blue"):
        cluster.ok("POST", JOBS, {"metadata": {"name": name}, "spec": spec})
    until(lambda: have_been_tried(4), "every pod has been tried")
    # A Job that took this node could wait for ever for the next, which its rival might take.
    assert places_of(cluster) == {}
    cluster.add_node("right", 8, {"pool": "gangs"})
    until(lambda: len(places_of(cluster)) == 2, "two pods run")
    [first] = {name.split("-")[0] for name in places_of(cluster)}
    cluster.ok("DELETE", f"{JOBS}/{first}?propagationPolicy=Background")
    until(lambda: [name.startswith(first) for name in places_of(cluster)] == [False] * 2, "the other runs")


def test_a_group_waits_whole_with_a_reason_and_a_bad_label_affects_only_its_pod(cluster):
    def member(name, group, size):
        labels = {"scheduling.x-k8s.io/pod-group": group, "pod-group.scheduling.sigs.k8s.io/min-available": size}
        metadata = {"name": name, "labels": labels}
        cluster.ok("POST", PODS, {"metadata": metadata, "spec": pod_spec(4, nodeSelector={"pool": "groups"})})

    cluster.add_node("wide", 8, {"pool": "groups"})
    member("odd", "odd", "many")
    for name in ("red", "blue"):
        member(f"{name}-0", name, "2")
        is_told(cluster, f"{name}-0", "its gang needs 2 pods, and has 1")
    is_told(cluster, "odd", "must be a number")
    member("blue-1", "blue", "2")
    until(lambda: list(places_of(cluster)) == ["blue-0", "blue-1"], "the whole one runs")


@pytest.mark.parametrize("evictable", [False, True])
def test_an_urgent_pod_is_next_and_lower_ones_make_way_if_they_may(cluster, evictable):
    node = f"ranks-{evictable}".lower()
    cluster.add_node(node, 2, {"pool": node})
    replicas(cluster, "low", 3, evictable, pod_spec(nodeSelector={"pool": node}))
    until(lambda: len(places_of(cluster)) == 2, "the node is full")
    first, second = places_of(cluster)
    create(cluster, "urgent", pod_spec(2, nodeSelector={"pool": node}, priorityClassName="high"))
    if not evictable:
        is_told(cluster, "urgent", "no room")
        cluster.ok("DELETE", f"{PODS}/{first}")
        until(lambda: "higher priority" in json.dumps(cluster.ok("GET", PODS)), "a lower pod is kept out")
        cluster.ok("DELETE", f"{PODS}/{second}")
    until(lambda: list(places_of(cluster)) == ["urgent"], "it runs")
    if evictable:
        assert 'evictions_total{cause="room"} 0' not in answers("/metrics", port=9403)


def test_soft_rules_outrank_packing_and_replicas_without_any_are_packed(cluster):
    def spec(**more):
        return pod_spec(memory="10Gi", nodeSelector={"pool": "soft"}, **more)

    def nodes_of(prefix, count):
        until(lambda: sum(name.startswith(prefix) for name in places_of(cluster)) == count, f"{prefix} runs")
        return sorted(node for name, node in places_of(cluster).items() if name.startswith(prefix))

    for node in ("east", "west"):
        cluster.add_node(node, 2, {"pool": "soft"})
    replicas(cluster, "plain", 2, False, spec())
    [packed] = set(nodes_of("plain", 2))
    [empty] = {"east", "west"} - {packed}
    preferred, host = "preferredDuringSchedulingIgnoredDuringExecution", "kubernetes.io/hostname"

    term = {"topologyKey": host, "labelSelector": {"matchLabels": {"app": "apart"}}}
    apart = {"podAntiAffinity": {preferred: [{"weight": 1, "podAffinityTerm": term}]}}
    replicas(cluster, "apart", 2, False, spec(affinity=apart))
    spread = {"maxSkew": 1, "topologyKey": host, "whenUnsatisfiable": "ScheduleAnyway"}
    spread["labelSelector"] = {"matchLabels": {"app": "spread"}}
    replicas(cluster, "spread", 2, False, spec(topologySpreadConstraints=[spread]))
    assert nodes_of("apart", 2) == nodes_of("spread", 2) == ["east", "west"]

    for node in (packed, empty):
        rule = {"matchExpressions": [{"key": host, "operator": "In", "values": [node]}]}
        create(
            cluster, f"for-{node}", spec(affinity={"nodeAffinity": {preferred: [{"weight": 1, "preference": rule}]}})
        )
        assert nodes_of(f"for-{node}", 1) == [node]


def test_a_soft_taint_outranks_packing(cluster):
    for node in ("shunned", "welcome"):
        cluster.add_node(node, 2, {"pool": "taints"})
    cluster.ok("PATCH", "/api/v1/nodes/shunned", {"spec": {"taints": [{"key": "old", "effect": "PreferNoSchedule"}]}})
    for name, selector in [("pinned", {"kubernetes.io/hostname": "shunned"}), ("free", {"pool": "taints"})]:
        create(cluster, name, pod_spec(memory="10Gi", nodeSelector=selector))
        until(lambda name=name: name in places_of(cluster), f"{name} runs")
    assert places_of(cluster) == {"pinned": "shunned", "free": "welcome"}


def test_a_quota_bounds_what_is_really_taken(cluster):
    quotas = "/api/v1/namespaces/default/resourcequotas"
    cluster.add_node("counted", 8, {"pool": "quota"})
    quota = {"metadata": {"name": "team"}, "spec": {"hard": {"requests.gpuyard.io/gpu-memory": "80Gi"}}}
    cluster.ok("POST", quotas, quota)
    try:
        until(lambda: cluster.ok("GET", f"{quotas}/team")["status"], "the quota is counted")
        for name, gpus, memory in [("whole", 4, None), ("wide", 4, "30Gi"), ("within", 2, "40Gi")]:
            create(cluster, name, pod_spec(gpus, memory, nodeSelector={"pool": "quota"}))
        until(lambda: "within" in places_of(cluster), "the one that fits runs")
        assert list(places_of(cluster)) == ["within"]
        is_told(cluster, "whole", "would give it 320G")
        is_told(cluster, "wide", "would give it 120G")
        until(lambda: "gpuyard_scheduler_waiting_pods 2" in answers("/metrics", port=9402), "the others are counted")
    finally:
        cluster.ok("DELETE", f"{quotas}/team")
    # kube-scheduler knows of no event here, so only the extender can have them tried again.
    until(lambda: len(places_of(cluster)) == 3, "the others run", 60)


def test_a_whole_gpu_is_never_a_slice_and_slices_have_nvidias_names(cluster):
    is_empty(cluster)
    whole = cluster.machine.description()["gpus"]
    shape = {"memory_mib": 9856, "multiprocessors": 16, "gi_slices": 1, "ci_slices": 1}
    uuids = [f"MIG-00000000-0000-0000-0000-00000000000{number}" for number in range(2)]
    common = {"ci_id": 0, "gi_profile": "1_SLICE", "ci_profile": "1_SLICE", "attributes": shape}
    devices = [common | {"index": number, "uuid": uuid, "gi_id": 7 + number} for number, uuid in enumerate(uuids)]
    mig = {"enabled": True, "pending": False, "max_devices": 7, "devices": devices}
    cluster.machine.edit(gpus=[whole[0], whole[1] | {"mig": mig}])
    try:
        until(lambda: uuids[1] in json.dumps(cluster.record(f"gpus.{REAL}")), "the slices are reported")
        on_gpus(cluster, "card")
        assert seen_by(cluster, "card") == cluster.uuids[:1]
        on_gpus(cluster, "second")
        is_told(cluster, "second", "no room for 1 whole GPU")
        until(lambda: offered(cluster, "nvidia.com/mig-1g.10gb") == 2, "the slices are offered")
        spec = pod_spec(command="echo $NVIDIA_VISIBLE_DEVICES; sleep 1d")
        spec["containers"][0]["resources"]["limits"] = {"nvidia.com/mig-1g.10gb": 1}
        create(cluster, "slice", spec)
        assert until(lambda: logs(cluster, "default_slice_*"), "it runs").strip() in uuids
    finally:
        cluster.ok("DELETE", PODS)
        cluster.machine.edit(gpus=whole)
    until(lambda: offered(cluster) == 40, "the cards are offered again")


def test_under_the_gpu_operator_containers_get_their_gpus_by_cdi_and_are_held_to_their_shares(cluster):
    def devices_of(name):
        """As the kubelet has stored the plugin's answer."""
        uid = pod(cluster, name)["metadata"]["uid"]
        stored = json.loads(on_node(cluster, "cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").stdout)
        [answer] = [entry["AllocResp"] for entry in stored["Data"]["PodDeviceEntries"] if entry["PodUID"] == uid]
        names = re.findall(rb"gpuyard\.io/(?:nvidia=GPU-[-\w]{36}|grant=for-[-\w]{38})", base64.b64decode(answer))
        return [name.decode() for name in names]

    is_empty(cluster)
    install_operators_spec(cluster)
    until(lambda: "of the kind gpuyard.io/nvidia" in logs(cluster, "gpuyard_*node*"), "the agent has found it")
    wishes = {"whole": None, "one": "30Gi", "two": "40Gi"}
    for name, memory in wishes.items():
        create(cluster, name, pod_spec(1, memory, nodeSelector={"kubernetes.io/hostname": REAL}))
        until(lambda name=name: pod(cluster, name)["status"]["phase"] == "Running", f"{name} runs")
    expected = {name: chosen(pod(cluster, name)) for name in wishes}
    assert expected["one"] == expected["two"] != expected["whole"]
    check_containers(cluster, {name: devices_of(name) for name in wishes}, expected)

    cluster.ok("DELETE", PODS)
    on_node(cluster, "sed -i s,/dev/nvidia,/dev/other,g /run/cdi/operator.yaml", check=True)
    until(lambda: offered(cluster) == 0, "a spec that doesn't resolve closes the node")
    until(lambda: not on_node(cluster, "ls /run/cdi/gpuyard-for-*").stdout, "the pods' specs are gone")
    on_node(cluster, "rm /run/cdi/operator.yaml", check=True)
    until(lambda: offered(cluster) == 40, "it hands them over by the variable again")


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


def test_an_unchanged_pod_runs_on_both_halves_of_a_switch_and_a_webhook_that_is_down_blocks_nothing(cluster):
    def unchanged(name, gpus=1, query=""):
        spec = pod_spec(0, schedulerName="default-scheduler", nodeSelector={"pool": "halves"})
        spec["containers"][0]["resources"]["limits"] = {"nvidia.com/gpu": gpus} if gpus else {}
        return cluster.ok("POST", PODS + query, {"metadata": {"name": name}, "spec": spec})["spec"]["schedulerName"]

    values = chart_values(cluster.machine.driver) | {"resource": "nvidia.com/gpu", "webhook": {"enabled": True}}
    cluster.helm("upgrade", values)
    until(lambda: unchanged("trial", query="?dryRun=All") == "gpuyard", "the webhook answers")
    cluster.add_node("new", 2, {"pool": "halves"}, resource="nvidia.com/gpu")
    old = {"metadata": {"name": "old", "labels": {"pool": "halves"}}}
    cluster.ok("POST", "/api/v1/nodes", old | {"status": {"capacity": {"pods": "9", "nvidia.com/gpu": "2"}}})

    def has_restarted():
        pods = cluster.ok("GET", "/api/v1/namespaces/gpuyard/pods")["items"]
        return 'gpuyard.io/gpu"' not in json.dumps([each["spec"] for each in pods]) and answers("/readyz")

    until(has_restarted, "the scheduler has the new name")
    for number in range(5):
        unchanged(f"sweep{number}")
    until(lambda: Counter(places_of(cluster).values()) == {"new": 2, "old": 2}, "both halves are full")
    is_told(cluster, next(f"sweep{n}" for n in range(5) if f"sweep{n}" not in places_of(cluster)), "no room")
    assert unchanged("plain", 0) == "default-scheduler"

    cluster.ok("DELETE", "/apis/apps/v1/namespaces/gpuyard/deployments/gpuyard-webhook")
    until(lambda: unchanged("trial", query="?dryRun=All") == "default-scheduler", "pods go through without it")


def containers_of(cluster, workload):
    template = cluster.ok("GET", f"/apis/apps/v1/namespaces/gpuyard/{workload}")["spec"]["template"]
    return template["spec"]["containers"]


def test_kube_scheduler_is_given_no_flag_that_it_has_deprecated(cluster):
    usage = subprocess.check_output([cluster.programs / "kube-scheduler", "--help"], text=True)
    current = {
        name for name, text in re.findall(r"^ +(?:-\w, )?(--[-\w]+)(.*)", usage, re.M) if "DEPRECATED" not in text
    }
    program, *flags = containers_of(cluster, "deployments/gpuyard-scheduler")[0]["command"]
    assert program == "kube-scheduler"
    assert {flag.partition("=")[0] for flag in flags} - current == set()


def test_the_agent_gets_the_rights_to_read_mig_instances_only_if_they_are_asked_for(cluster):
    def rights():
        [agent] = containers_of(cluster, "daemonsets/gpuyard-node")
        may_monitor = {"name": "NVIDIA_MIG_MONITOR_DEVICES", "value": "all"} in agent["env"]
        return may_monitor, "SYS_ADMIN" in agent["securityContext"]["capabilities"]["add"]

    assert rights() == (False, False)
    values = chart_values(cluster.machine.driver)
    values["node"]["mig"] = True
    cluster.helm("upgrade", values)
    assert rights() == (True, True)
