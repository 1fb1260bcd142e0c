"""What the suites of both modes do on the cluster's one real node."""

import contextlib
import json
import os
import subprocess
import urllib.error
import urllib.request

from conftest import require
from kube_rig import IMAGE, REAL, control_plane
from rig import Node, until

PODS = "/api/v1/namespaces/default/pods"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def chart_values(driver):
    node = {"reportEvery": "1s", "dcgm": True, "env": [{"name": "LD_LIBRARY_PATH", "value": "/driver"}]} | mounts(
        driver
    )
    # Here the host's pids are a namespace's, so they are believed only of processes that are seen to have the driver.
    node |= {"capabilities": ["SYS_PTRACE"], "guard": "always"}
    scheduler = {"image": IMAGE, "nodeSelector": {"kubernetes.io/hostname": REAL}, "lockTime": "3s"}
    rebalance = {"every": "1s", "patience": "0s"}
    return {"hostNetwork": True, "node": node, "scheduler": scheduler, "rebalance": rebalance}


def mounts(driver):
    volumes = [{"name": "driver", "hostPath": {"path": str(driver)}}]
    return {"volumes": volumes, "volumeMounts": [{"name": "driver", "mountPath": "/driver"}]}


@contextlib.contextmanager
def chart_on_two_gpus(values, gates=()):
    require(os.geteuid() == 0 and os.environ.get("KUBERNETES_BIN"), "needs root, and KUBERNETES_BIN")
    with control_plane(gates) as cluster:
        cluster.machine = Node(cluster.folder)
        cluster.machine.edit(gpus=cluster.machine.description()["gpus"][:2])
        cluster.uuids = [gpu["uuid"] for gpu in cluster.machine.description()["gpus"]]
        cluster.start_controllers()
        cluster.start_kubelet()
        try:
            cluster.ok("PATCH", f"/api/v1/nodes/{REAL}", {"metadata": {"labels": {"gpuyard.io/enabled": "true"}}})
            cluster.helm("install --create-namespace", chart_values(cluster.machine.driver) | values)
            yield cluster
        finally:
            print(logs(cluster, "gpuyard_*")[-20000:], (cluster.folder / "kubelet.log").read_text()[-5000:])


def on_node(cluster, script, *arguments, **options):
    return subprocess.run(cluster.on_node("sh", "-c", script, *arguments), capture_output=True, text=True, **options)


def install_operators_spec(cluster):
    """Like the GPU Operator's, it has one device with every GPU. The stand-in opens those whose files are there."""
    names = [*cluster.machine.minors(), "ctl"]
    files = [{"path": f"/dev/nvidia{name}", "hostPath": "/dev/null"} for name in names]
    driver = {"hostPath": str(cluster.machine.driver), "containerPath": "/driver", "options": ["bind"]}
    spec = {"cdiVersion": "0.5.0", "kind": "management.nvidia.com/gpu"}
    spec["devices"] = [{"name": "all", "containerEdits": {"deviceNodes": files}}]
    spec["containerEdits"] = {"env": ["LD_LIBRARY_PATH=/driver", "STANDIN_DEVICE_FILES=/dev"], "mounts": [driver]}
    on_node(cluster, "cat > /run/draft && mv /run/draft /run/cdi/operator.yaml", input=json.dumps(spec), check=True)


def podman(cluster, devices, script):
    """The command that runs a script in a container with these CDI devices, which Debian's containerd would ignore."""
    options = ["--rm", "--network=none", "--user=4321", "--ulimit=nofile=1024:1024"]
    options += ["--ulimit=nproc=1024:1024", *(f"--device={name}" for name in devices)]
    engine = ["podman", "--storage-driver=vfs", "--events-backend=none", "--cgroup-manager=cgroupfs"]
    joining = 'for group in /sys/fs/cgroup/*/cgroup.procs; do echo $$ > $group; done; exec "$@"'
    command = [*engine, "run", *options, "--rootfs", cluster.folder / "base", "/bin/sh", "-c", script]
    return [*cluster.kubelet.prefix("--cgroup"), "sh", "-c", joining, "sh", *command]


def gpus_in(said):
    return [f"GPU-{line[3:]}" for line in said.splitlines() if line.startswith("on ")]


def check_containers(cluster, devices, expected):
    """`devices` are those of `one` (30Gi) and `two` (40Gi), which share a GPU, and of `whole`."""

    def run(name, script):
        return subprocess.run(podman(cluster, devices[name], script), capture_output=True, text=True)

    for name, size in {"one": "28G", "two": "38G", "whole": "70G"}.items():
        result = run(name, f"testjob --alloc {size}")
        assert gpus_in(result.stdout) == expected[name], result
    assert "CUDA_ERROR_OUT_OF_MEMORY" in run("one", "testjob --alloc 35G").stderr
    assert run("one", "GPUYARD_MEM_LIMIT=0 testjob --alloc 35G").returncode == 0
    failures = 'gpuyard_pod_gpu_memory_allocation_failures_total{namespace="default",pod="one"'

    def counted():
        return [line[-2:] for line in answers("/metrics", port=9400).splitlines() if line.startswith(failures)]

    until(lambda: counted() == [" 1"], "the refusal is counted")


def logs(cluster, pod, container="*"):
    files = f"/var/log/pods/{pod}/{container}/*.log"
    return subprocess.run(cluster.on_node("sh", "-c", f"cut -d' ' -f4- {files}"), capture_output=True, text=True).stdout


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


def pod(cluster, name):
    return cluster.ok("GET", f"{PODS}/{name}")


def is_told(cluster, name, words):
    path = f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.uid={pod(cluster, name)['metadata']['uid']}"
    until(lambda: any(words in event["message"] for event in cluster.ok("GET", path)["items"]), f"{name} hears {words}")


def bound(cluster):
    """Those that have a node. Each is admitted, as a kubelet would have."""
    pods = [each for each in cluster.ok("GET", PODS)["items"] if each["spec"].get("nodeName")]
    for each in pods:
        if "startTime" not in each["status"]:
            status = {"startTime": each["metadata"]["creationTimestamp"], "phase": "Running"}
            status["conditions"] = [{"type": "Ready", "status": "True"}]
            cluster.request("PATCH", f"{PODS}/{each['metadata']['name']}/status", {"status": status})
    return pods
