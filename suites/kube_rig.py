"""A cluster on which the Helm chart really runs: one node with a kubelet and stand-in GPUs, and any number without."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from cluster import SERVICE_ADDRESS, Cluster
from rig import BUILD, GIB, REPOSITORY, SCRIPTS, until
from sandbox import Confined, own_network

IMAGE, REAL = "localhost/gpuyard:test", "real"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/gpuyard/leases"
RECORD = "gpuyard.io/record"
CONTROLLERS = "deployment,replicaset,daemonset,disruption,garbagecollector,serviceaccount,root-ca-cert-publisher"
CONTROLLERS += ",job,resourcequota,resourceclaim-controller"
DRA_GATES = ("DRAConsumableCapacity", "DRADeviceTaints", "DRAExtendedResource")
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
DRIVER = "gpu.gpuyard.io"


def build_image(folder, programs):
    """The project's Containerfile, on a base of this machine's own libraries, since none can be pulled."""
    base = folder / "base"
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", BUILD / "gpuyard"], text=True))
    files = {f"bin/{source.name}": source for source in (Path("/bin/busybox"), BUILD / "testjob")}
    libraries += [str(library) for library in Path(libraries[0]).parent.glob("lib*.so.[0-2]") if is_glibcs(library)]
    for name, source in (files | {library[1:]: library for library in libraries}).items():
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, base / name)
    shutil.copy(programs / "kube-scheduler", base / "bin")
    for name in ("sh", "sleep", "env"):
        (base / "bin" / name).symlink_to("busybox")
    (folder / "context").mkdir()
    shutil.copy(BUILD / "gpuyard", folder / "context")
    script = f"""
        podman() {{ command podman --root store --runroot run --storage-driver vfs --events-backend none "$@"; }}
        tar -C base -c . | podman import --change 'CMD ["kube", "scheduler"]' - localhost/base
        podman build --build-arg BASE=localhost/base --file {REPOSITORY}/deploy/Containerfile --tag {IMAGE} context
        printf 'FROM localhost/base\\nCMD ["/bin/sleep", "1d"]' | podman build --file - --tag localhost/pause:1 context
        podman save --multi-image-archive --output image.tar {IMAGE} localhost/pause:1"""
    subprocess.run(["bash", "-ec", script], cwd=folder, check=True)


def is_glibcs(library):
    return library.name.partition(".")[0] in ("libpthread", "libdl", "libresolv")


class Kubernetes(Cluster):
    def __init__(self, programs, folder, gates=()):
        super().__init__(programs, folder, for_pods=True, gates=gates)
        self.helpers, self.kubelet = [], None
        self.start()
        self.admin = self.kubeconfig("admin", "admin")

    def start_controllers(self):
        arguments = [f"--kubeconfig={self.admin}", "--secure-port=0", "--leader-elect=false", *self.gates]
        self.helpers.append(self.spawn("kube-scheduler", *arguments))
        arguments += ["--kube-api-qps=1000", "--kube-api-burst=1000"]
        arguments += [f"--controllers={CONTROLLERS}", f"--root-ca-file={self.certificate}"]
        self.helpers.append(self.spawn("kube-controller-manager", *arguments, "--flex-volume-plugin-dir=volumes"))

    def start_kubelet(self):
        folder = self.folder
        build_image(folder, self.programs)
        (folder / "cni").mkdir()
        network = {"cniVersion": "0.3.1", "name": "lo", "plugins": [{"type": "loopback"}]}
        (folder / "cni/10.conflist").write_text(json.dumps(network))
        (folder / "containerd.toml").write_text(f"""version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "localhost/pause:1"
            restrict_oom_score_adj = true
            cni.conf_dir = "{folder}/cni"
        """)
        config = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "address": "127.0.0.1"}
        config |= {"healthzPort": 0, "cgroupDriver": "cgroupfs", "failCgroupV1": False, "failSwapOn": False}
        config |= {"makeIPTablesUtilChains": False, "protectKernelDefaults": True, "oomScoreAdj": 0}
        config |= {"imageGCHighThresholdPercent": 100, "evictionHard": {"memory.available": "10Mi"}}
        config |= {"volumePluginDir": f"{folder}/volumes", "nodeStatusUpdateFrequency": "1s"}
        (folder / "kubelet.json").write_text(json.dumps(config))
        with open(folder / "kubelet.log", "w") as log:
            options = {"cwd": folder, "env": {"PATH": f"{self.programs}:/usr/sbin:/usr/bin"}, "stdout": log}
            command = ["bash", SCRIPTS / "kubelet.sh", self.admin, REAL, SERVICE_ADDRESS, *self.gates]
            self.kubelet = Confined("--mount-proc", *command, stderr=log, **options)
        until(lambda: self.request("GET", f"/api/v1/nodes/{REAL}")[0] == 200, "the kubelet has registered")

    def on_node(self, *command):
        """The command that runs `command` where the kubelet does."""
        return [*self.kubelet.prefix(), *map(str, command)]

    def helm(self, verb, values):
        (self.folder / "values.json").write_text(json.dumps({"image": IMAGE, "imagePullPolicy": "Never"} | values))
        command = [self.programs / "helm", *verb.split(), "gpuyard", REPOSITORY / "deploy/helm/gpuyard"]
        command += ["--namespace=gpuyard", f"--kubeconfig={self.admin}", f"--values={self.folder}/values.json"]
        subprocess.run(command, env={"HOME": str(self.folder)}, check=True, stdout=subprocess.DEVNULL)

    def credentials_of(self, part):
        path = f"/api/v1/namespaces/gpuyard/serviceaccounts/gpuyard-{part}/token"
        return self.kubeconfig(part, self.ok("POST", path, {"spec": {}})["status"]["token"])

    def add_node(self, name, gpus, labels, cpus="64", ram="512Gi", size=80 * GIB, model="H100", resource=None):
        """It has no kubelet, and its report is what a node agent would have written."""
        offered = {"cpu": cpus, "memory": ram, "pods": "500", resource or "gpuyard.io/gpu": str(20 * gpus)}
        labels = labels | {"kubernetes.io/hostname": name}
        node = {"metadata": {"name": name, "labels": labels}, "status": {"capacity": offered}}
        self.ok("POST", "/api/v1/nodes", node)
        memory = {"total": size, "free": size, "unified": False}
        common = {"kind": "gpu", "name": model, "health": "healthy", "memory": memory, "links": [], "sensors": {}}
        devices = [common | {"index": index, "uuid": f"GPU-{name}-{index}", "stale": False} for index in range(gpus)]
        report = {"time_ms": int(time.time() + 86400) * 1000, "gpus": [{"device": it, "pods": {}} for it in devices]}
        for prefix, record in [("gpus", report), ("bookings", {})]:
            marks = {"labels": {RECORD: "1"}, "annotations": {RECORD: json.dumps(record)}}
            self.ok("POST", LEASES, {"metadata": {"name": f"{prefix}.{name}"} | marks})

    def add_dra_node(self, name, gpus, cpus="64", ram="512Gi", size=80 * GIB, model="H100"):
        """The same, with the slice that a node agent would have written."""
        offered = {"cpu": cpus, "memory": ram, "pods": "500"}
        self.ok("POST", "/api/v1/nodes", {"metadata": {"name": name}, "status": {"capacity": offered}})
        placeholder = {"attributes": {"type": {"string": "placeholder"}}, "capacity": {"memory": {"value": "1Pi"}}}
        devices = [placeholder | {"name": f"placeholder-{number}"} for number in range(32)]
        for index in range(gpus):
            uuid = f"GPU-{name}-{index}"
            texts = {"type": "gpu", "uuid": uuid, "model": model}
            attributes = {key: {"string": text} for key, text in texts.items()} | {"index": {"int": index}}
            memory = {"value": str(size), "requestPolicy": {"default": str(size), "validRange": {"min": "256Mi"}}}
            device = {"name": uuid.lower(), "attributes": attributes, "capacity": {"memory": memory}}
            devices.append(device | {"allowMultipleAllocations": True})
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": name, "pool": pool, "devices": devices}
        self.ok("POST", SLICES, {"metadata": {"name": name}, "spec": spec})

    def add_template(self, name, count=1, memory=None, device_class=DRIVER):
        wish = {"deviceClassName": device_class, "count": count}
        wish |= {"capacity": {"requests": {"memory": memory}}} if memory else {}
        spec = {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": wish}]}}}
        path = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates"
        assert self.request("POST", path, {"metadata": {"name": name}, "spec": spec})[0] in (201, 409)

    def record(self, name):
        status, text = self.request("GET", f"{LEASES}/{name}")
        return json.loads(json.loads(text)["metadata"]["annotations"][RECORD]) if status == 200 else None

    def set_record(self, name, text):
        self.ok("PATCH", f"{LEASES}/{name}", {"metadata": {"annotations": {RECORD: text}}})

    def clean_up(self):
        for helper in self.helpers:
            helper.kill()
            helper.wait()
        if self.kubelet:
            self.kubelet.clean_up()
        super().clean_up()


@contextlib.contextmanager
def control_plane(gates=()):
    """Every service's address is this machine's, since there is no kube-proxy."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name, own_network(f"{SERVICE_ADDRESS}/24"):
        cluster = Kubernetes(Path(os.environ["KUBERNETES_BIN"]), Path(name), gates)
        try:
            yield cluster
        finally:
            cluster.clean_up()


def claiming(template, **more):
    """A pod's spec for the cluster's own scheduler, with a claim from that template."""
    spec = pod_spec(0, schedulerName="default-scheduler", **more)
    spec["containers"][0]["resources"]["claims"] = [{"name": "gpu"}]
    return spec | {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": template}]}


def pod_spec(gpus=1, memory=None, command="sleep 1d", **more):
    limits = {"gpuyard.io/gpu": gpus, "gpuyard.io/gpu-memory": memory}
    container = {"name": "main", "image": IMAGE, "imagePullPolicy": "Never", "command": ["/bin/sh", "-c", command]}
    container["resources"] = {"limits": {name: amount for name, amount in limits.items() if amount}}
    fixed = {"schedulerName": "gpuyard", "hostNetwork": True, "terminationGracePeriodSeconds": 0}
    return fixed | {"automountServiceAccountToken": False, "containers": [container]} | more


def chosen(pod):
    """The GPUs that the extender says that it gave."""
    return [uuid for uuid in pod["metadata"].get("annotations", {}).get("gpuyard.io/gpus", "").split(",") if uuid]
