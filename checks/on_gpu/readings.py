"""What gpuyard says of the GPUs, against nvidia-smi."""

from __future__ import annotations

import json
import os
import subprocess
import time
import urllib.request
from pathlib import Path

from .trial import MIB, Trial, eventually


def nvidia_smi(fields: str) -> list[list[str]]:
    printed = subprocess.check_output(
        ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"], text=True
    )
    return [line.split(", ") for line in printed.splitlines()]


def doctor(trial: Trial) -> None:
    trial.note(version=trial.gpuyard("--version").strip())
    result = trial.attempt("doctor", "--json")
    findings = json.loads(result.stdout)
    trial.note(findings=[f"{found['level']}: {found['check']}: {found['message']}" for found in findings])
    trial.expect(result.returncode == 0, str([found for found in findings if found["level"] != "ok"]))


def discovery(trial: Trial) -> None:
    rows = nvidia_smi("index,uuid,name,pci.bus_id,memory.total,memory.free")
    ours = {gpu["uuid"]: gpu for gpu in trial.ask("gpus")}
    trial.note(gpus=list(ours.values()))
    has_all = "CUDA_VISIBLE_DEVICES" in os.environ or len(ours) == len(rows)
    trial.expect(ours and has_all, f"{len(ours)} GPUs, and nvidia-smi has {len(rows)}")
    trial.expect(ours.keys() <= {row[1] for row in rows}, f"nvidia-smi doesn't list all of {list(ours)}")
    for index, uuid, name, bus_id, total, free in (row for row in rows if row[1] in ours):
        gpu = ours[uuid]
        found = (str(gpu["index"]), gpu["name"], gpu["bus_id"])
        trial.expect(found == (index, name, bus_id), f"{found}, and nvidia-smi has {(index, name, bus_id)}")
        if total.isdigit():
            memory = gpu["memory"] or {"total_bytes": 0, "free_bytes": 0}
            trial.expect(abs(memory["total_bytes"] / MIB - int(total)) <= 1, f"{memory}, not {total} MiB in all")
            trial.expect(abs(memory["free_bytes"] / MIB - int(free)) <= 256, f"{memory}, not {free} MiB free")


def sensors(trial: Trial) -> None:
    ours = {gpu["uuid"]: gpu for gpu in trial.ask("metrics")["gpus"]}
    trial.note(first_gpu=next(iter(ours.values())))
    for uuid, *theirs in nvidia_smi("uuid,temperature.gpu,power.draw"):
        gpu = ours[uuid]
        trial.expect(not gpu["stale"] and gpu["problem"] is None, f"GPU {gpu['index']}: {gpu['problem']}")
        for field, text, margin in zip(("temperature_celsius", "power_watts"), theirs, (5, 60)):
            value = gpu[field]
            agrees = value is None if "N/A" in text else value is not None and abs(value - float(text)) <= margin
            trial.expect(agrees, f"GPU {gpu['index']}: {field} is {value}, and nvidia-smi has {text}")


def labels(trial: Trial) -> None:
    printed = trial.gpuyard("labels", "--oneshot", "--use-node-feature-api=false", "--output=", "--extra-labels")
    trial.note(labels=printed.splitlines())
    ours = dict(line.split("/", 1)[1].split("=") for line in printed.splitlines() if line.startswith("nvidia.com/"))
    rows = nvidia_smi("name,memory.total,compute_cap,driver_version")
    alike = [row[1:] for row in rows if "-".join(row[0].split()) == ours["gpu.product"]]
    capability = f"{ours['gpu.compute.major']}.{ours['gpu.compute.minor']}"
    labelled = [ours.get("gpu.memory", "[N/A]"), capability, ours["cuda.driver-version.full"]]
    trial.expect(alike == [labelled] * int(ours["gpu.count"]), f"{ours}, and nvidia-smi has {rows}")


def exporter(trial: Trial) -> None:
    command = [trial.binary, "exporter", "--dcgm", "--listen", "0"]
    with subprocess.Popen(command, env=trial.environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1] if server.stderr else ""
            client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            eventually(lambda: b"DCGM_FI_DEV_GPU_TEMP" in client.open(url).read(), lambda: "no temperature", 15)
            before = cpu_seconds(server.pid)
            time.sleep(5)
            trial.note(percent_of_a_core=round((cpu_seconds(server.pid) - before) / 5 * 100, 2))
            lines = client.open(url).read().decode().splitlines()
        finally:
            server.terminate()
    trial.note(names=sorted({line.split("{")[0] for line in lines if line.startswith("DCGM_")}))


def cpu_seconds(pid: int) -> float:
    """With its children's."""
    threads = list(Path(f"/proc/{pid}/task").iterdir())
    children = [child for thread in threads for file in thread.glob("children") for child in file.read_text().split()]
    own = sum(int(file.read_text().split()[0]) for thread in threads for file in thread.glob("schedstat")) / 1e9
    return own + sum(cpu_seconds(int(child)) for child in children)
