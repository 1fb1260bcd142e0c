"""Replays pods with claims through the stock kube-scheduler, with the webhook's advice and without. Prints Markdown.

Needs root, `cargo build --release`, and KUBERNETES_BIN as the suites do.
"""

import argparse
import base64
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

from extender import MIB_A_THOUSANDTH, PODS, attempt_each, cases_of
from placement import GPUYARD, header, pack, row
from workloads import Node, Pod

sys.path.append(str(Path(__file__).resolve().parent.parent / "suites"))
from kube_rig import DRA_GATES, claiming, control_plane, pod_spec  # noqa: E402
from rig import until  # noqa: E402


def start_webhook(cluster: Any) -> None:
    for name, text in cluster.ok("GET", "/api/v1/namespaces/gpuyard/secrets/gpuyard-webhook")["data"].items():
        (cluster.folder / name).write_bytes(base64.b64decode(text))
    flags = ["--mode=dra", f"--certificate={cluster.folder}", f"--kubeconfig={cluster.credentials_of('webhook')}"]
    cluster.helpers.append(subprocess.Popen([GPUYARD, "kube", "webhook", *flags]))
    cluster.add_template("trial")

    def advises() -> bool:
        # No scheduler takes it, and it is gone before the replay.
        spec = claiming("trial") | {"schedulerName": "nobody"}
        made = cluster.ok("POST", PODS, {"metadata": {"generateName": "trial"}, "spec": spec})
        cluster.ok("DELETE", PODS)
        return "affinity" in made["spec"]

    until(advises, "the webhook advises")


def replay(nodes: list[Node], pods: list[Pod], is_steered: bool) -> float:
    with control_plane(DRA_GATES) as cluster:
        cluster.start_controllers()
        # The chart's own pods must not land on these nodes.
        values = {"webhook": {"enabled": is_steered}, "scheduler": {"nodeSelector": {"none": "none"}}}
        cluster.helm("install --create-namespace", values | {"mode": "dra"})
        for node in nodes:
            size = (f"{node.cpu_milli}m", f"{node.memory_mib}Mi", 1000 * MIB_A_THOUSANDTH << 20)
            cluster.add_dra_node(node.sn.lower(), node.gpu, *size, node.model)

        def template_of(pod: Pod) -> str:
            return f"{pod.num_gpu}-of-{pod.gpu_milli}"

        for pod in {template_of(pod): pod for pod in pods if pod.num_gpu}.values():
            memory = f"{pod.gpu_milli * MIB_A_THOUSANDTH}Mi" if pod.gpu_milli < 1000 else None
            cluster.add_template(template_of(pod), pod.num_gpu, memory)
        if is_steered:
            start_webhook(cluster)

        def manifest(name: str, pod: Pod) -> Any:
            spec = claiming(template_of(pod)) if pod.num_gpu else pod_spec(0, schedulerName="default-scheduler")
            requests = {"cpu": f"{pod.cpu_milli}m", "memory": f"{pod.memory_mib}Mi"}
            spec["containers"][0]["resources"]["requests"] = requests
            return {"metadata": {"name": name}, "spec": spec}

        allocated = attempt_each(cluster, pods, manifest)
    assert allocated > 0
    return 100 * allocated / sum(node.gpu for node in nodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, help="a folder with the traces that docs/benchmarks.md names")
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    options = parser.parse_args()
    cases = cases_of(options.traces, 10, options.quick)
    header("Who places the pods", "Allocated", "By seed")
    contenders: dict[str, Callable[[list[Node], list[Pod]], float]] = {
        "`simulate pack`": lambda nodes, pods: pack(nodes, pods)[0]["allocated_at_end"],
        "kube-scheduler, with the webhook": lambda nodes, pods: replay(nodes, pods, True),
        "kube-scheduler alone": lambda nodes, pods: replay(nodes, pods, False),
    }
    for name, run in list(contenders.items())[: 2 if options.quick else None]:
        results = [run(*case) for case in cases]
        row(name, f"{mean(results):.2f}", ", ".join(f"{result:.2f}" for result in results))


if __name__ == "__main__":
    main()
