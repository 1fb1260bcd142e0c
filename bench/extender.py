"""Replays pods through the chart's kube-scheduler and the extender, on nodes with no kubelet. Prints Markdown.

Needs root, `cargo build --release`, and KUBERNETES_BIN as the suites do.
"""

import argparse
import contextlib
import http.client
import http.server
import json
import multiprocessing
import random
import re
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any, NamedTuple

import workloads
from placement import GPUYARD, header, pack, row
from workloads import Node, Pod

sys.path.append(str(Path(__file__).resolve().parent.parent / "suites"))
from cluster import SERVICE_ADDRESS  # noqa: E402
from kube_rig import control_plane, pod_spec  # noqa: E402
from rig import until  # noqa: E402

PODS = "/api/v1/namespaces/default/pods"
MIB_A_THOUSANDTH = 80
RELAY_PORT, EXTENDER_PORT = 9401, 9402
GROUP = "scheduling.x-k8s.io/pod-group"
VERBS = ("filter", "prioritize", "bind")


class Result(NamedTuple):
    allocated: float
    milliseconds: dict[str, list[float]]
    peak_mib: float


def relay(log: Path) -> None:
    """Stands where kube-scheduler expects the extender, and times each of its answers."""

    class Relay(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def setup(self) -> None:
            super().setup()
            self.extender = http.client.HTTPConnection("127.0.0.1", EXTENDER_PORT)

        def do_POST(self) -> None:
            question = self.rfile.read(int(self.headers["Content-Length"]))
            began = time.perf_counter()
            self.extender.request("POST", self.path, question)
            answer = self.extender.getresponse().read()
            print(self.path[1:], 1000 * (time.perf_counter() - began), file=times)
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(answer), answer))

    with log.open("w", buffering=1) as times:
        http.server.ThreadingHTTPServer(("127.0.0.1", RELAY_PORT), Relay).serve_forever()


@contextlib.contextmanager
def scheduling(nodes: list[Node]) -> Iterator[Any]:
    with control_plane() as cluster:
        timer = multiprocessing.Process(target=relay, args=[cluster.folder / "times"])
        timer.start()
        try:
            cluster.helm("install --create-namespace", {})
            cluster.ok("POST", "/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": "default"}})
            for node in nodes:
                size = (f"{node.cpu_milli}m", f"{node.memory_mib}Mi", 1000 * MIB_A_THOUSANDTH << 20)
                cluster.add_node(node.sn.lower(), node.gpu, {}, *size, node.model)
            credentials = cluster.credentials_of("scheduler")
            # No kubelet will release a lock.
            flags = [f"--kubeconfig={credentials}", f"--listen=127.0.0.1:{EXTENDER_PORT}", "--lock-time=0s"]
            command = [str(GPUYARD), "kube", "scheduler", *flags]
            cluster.extender = subprocess.Popen(command)
            cluster.helpers.append(cluster.extender)
            until(lambda: subprocess.run([*command, "--probe=readyz"], capture_output=True).returncode == 0, "it is up")
            config = cluster.ok("GET", "/api/v1/namespaces/gpuyard/configmaps/gpuyard-scheduler")["data"]["config.yaml"]
            (cluster.folder / "config").write_text(
                f"{config}\nclientConnection: {{kubeconfig: {credentials}, qps: -1}}"
            )
            cluster.helpers.append(cluster.spawn("kube-scheduler", "--config=config", "--secure-port=0"))
            yield cluster
        finally:
            timer.kill()


def manifest(name: str, pod: Pod) -> Any:
    is_share = pod.num_gpu and pod.gpu_milli < 1000
    spec = pod_spec(pod.num_gpu, is_share and f"{pod.gpu_milli * MIB_A_THOUSANDTH}Mi")
    spec["containers"][0]["resources"]["requests"] = {"cpu": f"{pod.cpu_milli}m", "memory": f"{pod.memory_mib}Mi"}
    return {"metadata": {"name": name}, "spec": spec}


def is_bound(name: str, events: http.client.HTTPResponse) -> bool:
    """Waits for the scheduler's verdict on it."""
    for line in events:
        pod = json.loads(line)["object"]
        assert pod["kind"] == "Pod", pod
        if pod["metadata"]["name"] == name and ("nodeName" in pod["spec"] or b'"Unschedulable"' in line):
            return "nodeName" in pod["spec"]
    raise RuntimeError("the API server ended the watch")


def attempt_each(cluster: Any, pods: list[Pod], make: Callable[[str, Pod], Any]) -> float:
    """As in `simulate pack`, each pod gets one attempt. Gives how many GPUs are allocated."""
    trust = ssl.create_default_context(cafile=cluster.certificate)
    watch = http.client.HTTPSConnection(SERVICE_ADDRESS, context=trust, timeout=120)
    watch.request(
        "GET", f"{PODS}?watch&resourceVersion=0&timeoutSeconds=86400", headers={"Authorization": "Bearer admin"}
    )
    events, allocated = watch.getresponse(), 0.0
    for number, pod in enumerate(pods):
        cluster.ok("POST", PODS, make(f"p{number}", pod))
        if is_bound(f"p{number}", events):
            allocated += pod.gpus
        else:
            cluster.ok("DELETE", f"{PODS}/p{number}")
    return allocated


def replay(nodes: list[Node], pods: list[Pod]) -> Result:
    with scheduling(nodes) as cluster:
        allocated = attempt_each(cluster, pods, manifest)
        milliseconds: dict[str, list[float]] = {}
        for verb, spent in map(str.split, (cluster.folder / "times").read_text().splitlines()):
            milliseconds.setdefault(verb, []).append(float(spent))
        assert len(milliseconds["bind"]) <= len(pods), "some pods were sent to a node that had no room"
        [peak] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{cluster.extender.pid}/status").read_text())
    assert allocated > 0
    return Result(100 * allocated / sum(node.gpu for node in nodes), milliseconds, int(peak) / 1024)


def compare(cases: list[tuple[list[Node], list[Pod]]]) -> None:
    results = [replay(*case) for case in cases]
    simulated = mean(pack(*case)[0]["allocated_at_end"] for case in cases)
    times = [[spent for result in results for spent in result.milliseconds[verb]] for verb in VERBS]
    spreads = (f"{median(spent):.1f}, {quantiles(spent, n=100)[98]:.1f}" for spent in times)
    ours, memory = mean(result.allocated for result in results), max(result.peak_mib for result in results)
    nodes, pods = cases[0]
    row(f"{len(nodes):,}", f"{len(pods):,}", f"{ours:.2f}", f"{simulated:.2f}", *spreads, f"{memory:.0f}")


def run_mix(cluster: Any, seed: int) -> float:
    """Six jobs on three nodes of their own, with their pods made in any order. A job ends once all of it is bound."""
    rng, pool = random.Random(seed), {"pool": f"mix{seed}"}
    for number, gpus in enumerate((4, 4, 8)):
        cluster.add_node(f"mix{seed}-{number}", gpus, pool)
    shapes = [(1, 1), (1, 2), (1, 8), (2, 4), (4, 4), (3, 2), (8, 1), (4, 3)]
    jobs = {f"mix{seed}-{number}": rng.choice(shapes) for number in range(6)}
    members = [(name, number) for name, (size, _) in jobs.items() for number in range(size)]
    rng.shuffle(members)
    began = time.monotonic()
    for name, number in members:
        size, gpus = jobs[name]
        labels = pool | {GROUP: name, "pod-group.scheduling.sigs.k8s.io/min-available": str(size)}
        metadata = {"name": f"{name}-{number}", "labels": labels}
        cluster.ok("POST", PODS, {"metadata": metadata, "spec": pod_spec(gpus, nodeSelector=pool)})

    def whole_job() -> str | None:
        pods = cluster.ok("GET", f"{PODS}?labelSelector=pool=mix{seed}")["items"]
        bound = [pod["metadata"]["labels"][GROUP] for pod in pods if "nodeName" in pod["spec"]]
        return next((name for name, (size, _) in jobs.items() if bound.count(name) == size), None)

    while jobs:
        name = until(whole_job, f"a job of mix {seed} runs")
        cluster.ok("DELETE", f"{PODS}?labelSelector={GROUP}={name}")
        del jobs[name]
    return time.monotonic() - began


def gangs(mixes: int) -> None:
    header("Mixes of gangs and single pods that ran to their end", "Median (s)", "Longest (s)")
    with scheduling([]) as cluster, ThreadPoolExecutor(4) as pool:
        times = list(pool.map(lambda seed: run_mix(cluster, seed), range(mixes)))
    row(len(times), f"{median(times):.1f}", f"{max(times):.1f}")


def cases_of(traces: Path | None, step: int, quick: bool) -> list[tuple[list[Node], list[Pod]]]:
    """Every `step`th of the trace's nodes, or made-up ones."""
    if not traces:
        nodes, pods = workloads.made_up(1, 1 if quick else 8)
        return [(nodes, [pod for pod in pods if not pod.gpu_spec][: 50 if quick else None])]
    nodes = workloads.read_nodes(traces / "openb_node_list_gpu_node.csv")[::step]
    trace = workloads.read_pods(traces / "openb_pod_list_default.csv")
    seeds = (11, 12, 13) if step > 1 else (11,)
    return [(nodes, workloads.arrivals(trace, sum(node.gpu for node in nodes), seed)) for seed in seeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, help="a folder with the traces that docs/benchmarks.md names")
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    parser.add_argument("--every", type=int, nargs="+", default=[10, 1], help="take every Nth of the trace's nodes")
    options = parser.parse_args()
    header("Nodes", "Pods", "Allocated", "`simulate pack`", *(f"`{verb}` (ms)" for verb in VERBS), "Peak MiB")
    for step in options.every if options.traces else [1]:
        compare(cases_of(options.traces, step, options.quick))
    gangs(1 if options.quick else 100)


if __name__ == "__main__":
    main()
