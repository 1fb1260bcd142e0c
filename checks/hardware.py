"""Checks gpuyard on this machine's real GPUs. See docs/hardware.md.

Needs only Python 3.9, nvidia-smi and a gpuyard binary. It uses a private daemon, and about 1 GiB of one GPU.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

MIB = 1 << 20
ALLOCATION = 512 * MIB


class Mismatch(Exception):
    pass


class Unavailable(Exception):
    pass


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Mismatch(otherwise)


def cuda_job(size: int) -> None:
    """Allocates on the first visible GPU, prints its UUID, and then keeps checking a part of that memory."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(cuda, name)(*arguments):
            sys.exit(f"{name}: {'CUDA_ERROR_OUT_OF_MEMORY' if code == 2 else code}")

    device, context, pointer, identity = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64(), (ctypes.c_ubyte * 16)()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetUuid_v2", identity, device)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
    pattern, found = os.urandom(MIB), ctypes.create_string_buffer(MIB)
    call("cuMemcpyHtoD_v2", pointer, pattern, ctypes.c_size_t(MIB))
    print(uuid.UUID(bytes=bytes(identity)), flush=True)
    for count in range(6000):
        call("cuMemcpyDtoH_v2", found, pointer, ctypes.c_size_t(MIB))
        expect(found.raw == pattern, "its GPU memory has changed")
        Path(os.environ["GPUYARD_HOME"], f"checked-{os.environ['GPUYARD_JOB_ID']}").write_text(str(count))
        time.sleep(0.1)


class Checks:
    def __init__(self, binary: str, home: str) -> None:
        self.binary = binary
        self.environment = {**os.environ, "GPUYARD_HOME": home}

    def gpuyard(self, *arguments: str) -> str:
        result = subprocess.run(
            [self.binary, *arguments], env=self.environment, capture_output=True, text=True, timeout=180
        )
        expect(result.returncode == 0, f"gpuyard {' '.join(arguments)}: {result.stdout}{result.stderr}")
        return result.stdout

    def ask(self, *arguments: str) -> Any:
        return json.loads(self.gpuyard(*arguments, "--json"))

    def submit(self, size: int, *options: str) -> str:
        command = [sys.executable, __file__, "--cuda-job", str(size)]
        return self.gpuyard("submit", "--mem", "2G", *options, "--", *command).strip()

    def device(self, device_uuid: str) -> Any:
        devices = [device for gpu in self.ask("gpus") for device in [gpu, *gpu["mig_instances"]]]
        return next(device for device in devices if device["uuid"] == device_uuid)

    def doctor(self) -> str:
        findings = self.ask("doctor")
        return "; ".join(found["message"] for found in findings if found["check"] == "driver" or found["level"] != "ok")

    def discovery(self) -> str:
        query = [
            "nvidia-smi",
            "--query-gpu=index,uuid,name,pci.bus_id,memory.total,memory.free",
            "--format=csv,noheader,nounits",
        ]
        rows = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
        ours = {gpu["uuid"]: gpu for gpu in self.ask("gpus")}
        expect(
            ours and ("CUDA_VISIBLE_DEVICES" in os.environ or len(ours) == len(rows)),
            f"{len(ours)} GPUs, and nvidia-smi has {len(rows)}",
        )
        expect(ours.keys() <= {row[1] for row in rows}, f"nvidia-smi doesn't list all of {list(ours)}")
        for index, gpu_uuid, name, bus_id, total, free in (row for row in rows if row[1] in ours):
            gpu = ours[gpu_uuid]
            found = (str(gpu["index"]), gpu["name"], gpu["bus_id"])
            expect(found == (index, name, bus_id), f"{found}, and nvidia-smi has {(index, name, bus_id)}")
            if total.isdigit():
                memory = gpu["memory"] or {"total_bytes": 0}
                expect(
                    abs(memory["total_bytes"] / MIB - int(total)) <= 1, f"GPU {index}: {memory}, not {total} MiB in all"
                )
                expect(
                    abs(memory["free_bytes"] / MIB - int(free)) <= 256, f"GPU {index}: {memory}, not {free} MiB free"
                )
        return ", ".join(gpu["name"] for gpu in ours.values())

    def sensors(self) -> str:
        query = ["nvidia-smi", "--query-gpu=uuid,temperature.gpu,power.draw", "--format=csv,noheader,nounits"]
        ours = {gpu["uuid"]: gpu for gpu in self.ask("metrics")["gpus"]}
        for gpu_uuid, *theirs in (line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()):
            gpu = ours[gpu_uuid]
            expect(not gpu["stale"] and gpu["problem"] is None, f"GPU {gpu['index']}: {gpu['problem']}")
            for field, text, margin in zip(("temperature_celsius", "power_watts"), theirs, (5, 60)):
                agrees = gpu[field] is None if "N/A" in text else abs(gpu[field] - float(text)) <= margin
                expect(agrees, f"GPU {gpu['index']}: {field} is {gpu[field]}, and nvidia-smi has {text}")
        absent = [field for field, value in next(iter(ours.values())).items() if value is None]
        return f"the first GPU doesn't report {', '.join(absent)}"

    def exporter(self) -> str:
        command = [self.binary, "exporter", "--dcgm", "--listen", "0"]
        with subprocess.Popen(command, env=self.environment, stderr=subprocess.PIPE, text=True) as exporter:
            try:
                url = exporter.stderr.readline().split()[-1] if exporter.stderr else ""
                client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                eventually(lambda: b"DCGM_FI_DEV_GPU_TEMP" in client.open(url).read(), "no temperature is served")
                before = cpu_seconds(exporter.pid)
                time.sleep(5)
                share = (cpu_seconds(exporter.pid) - before) / 5
                lines = client.open(url).read().decode().splitlines()
            finally:
                exporter.terminate()
        names = sorted({line.split("{")[0] for line in lines if line.startswith("DCGM_")})
        return f"sampling takes {share:.2%} of a core; {', '.join(name.removeprefix('DCGM_FI_') for name in names)}"

    def labels(self) -> str:
        printed = self.gpuyard("labels", "--oneshot", "--use-node-feature-api=false", "--output=", "--extra-labels")
        ours = dict(line.split("/", 1)[1].split("=") for line in printed.splitlines() if line.startswith("nvidia.com/"))
        query = [
            "nvidia-smi",
            "--query-gpu=name,memory.total,compute_cap,driver_version",
            "--format=csv,noheader,nounits",
        ]
        rows = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
        alike = [row[1:] for row in rows if "-".join(row[0].split()) == ours["gpu.product"]]
        capability = f"{ours['gpu.compute.major']}.{ours['gpu.compute.minor']}"
        labelled = [[ours.get("gpu.memory", "[N/A]"), capability, ours["cuda.driver-version.full"]]] * int(
            ours["gpu.count"]
        )
        expect(alike == labelled, f"{ours}, and nvidia-smi has {rows}")
        return ", ".join(line.split("/", 1)[1] for line in printed.splitlines() if "/cuda." not in line)

    def job_is_placed_seen_and_ended(self) -> str:
        job = self.submit(ALLOCATION)
        eventually(lambda: self.gpuyard("logs", job), "the job printed nothing")
        given, used = self.ask("show", job)["gpu_uuids"][0], self.gpuyard("logs", job).strip()
        expect(given.endswith(used), f"it was given {given}, and says: {used}")
        device = self.device(given)
        during = device["memory"]["used_bytes"]
        owner = next(owner for owner in device["owners"] if owner["kind"] == "job")
        measured = owner["used_bytes"]
        expect(
            during >= ALLOCATION and (measured is None or measured >= ALLOCATION), f"its memory isn't seen: {device}"
        )

        eventually(
            lambda: (self.ask("show", job)["totals"]["gpu_memory_peak_bytes"] or 0) >= ALLOCATION, "it has no peak"
        )

        os.kill(self.ask("daemon", "status")["pid"], 9)
        expect(self.ask("show", job)["state"] == "running", "it did not outlive the daemon")
        self.gpuyard("cancel", job)
        eventually(
            lambda: self.device(given)["memory"]["used_bytes"] <= during - ALLOCATION, "its memory was not freed"
        )
        return "seen in the device's total only" if measured is None else f"seen using {measured // MIB} MiB"

    def job_runs_near_its_gpu(self) -> str:
        script = "import os; print(os.environ['GPUYARD_JOB_ID'], *os.sched_getaffinity(0))"
        job, *cpus = self.gpuyard("run", "--mem", "1G", "--", sys.executable, "-c", script).split()
        shown, own = self.ask("show", job), os.sched_getaffinity(0)
        device = self.device(shown["gpu_uuids"][0])
        near = own & set(device["cpus"] or ()) or own
        expect(set(map(int, cpus)) == near, f"it ran on CPUs {cpus}, not {sorted(near)}")
        return f"{len(near)} of {len(own)} CPUs; speed {device['core_mhz']}; {shown['placement']}"

    def out_of_memory_is_reported(self) -> str:
        job = self.submit(1 << 42)
        eventually(lambda: self.ask("show", job)["state"] == "failed", "a 4 TiB allocation did not fail")
        reason = str(self.ask("show", job)["reason"])
        expect("ran out of memory" in reason, f"{reason}: {self.gpuyard('logs', job)}")
        return reason

    def live_job(self) -> str:
        finding = next(found for found in self.ask("doctor") if found["check"] == "live moves")
        expect(finding["level"] == "ok", finding["message"])
        if "not offered" in finding["message"]:
            raise Unavailable(finding["message"])
        job = self.submit(ALLOCATION, "--move", "live")
        self.goes_on(job)
        return job

    def goes_on(self, job: str) -> None:
        file = Path(self.environment["GPUYARD_HOME"], f"checked-{job}")
        # The first may be of a check that was made before.
        for _ in range(2):
            file.unlink(missing_ok=True)
            eventually(file.exists, f"the job has stopped checking its memory: {self.gpuyard('logs', job)}")

    def job_is_suspended_and_resumed(self) -> str:
        job = self.live_job()
        given = self.ask("show", job)["gpu_uuids"][0]
        during = self.device(given)["memory"]["used_bytes"]
        said = [self.gpuyard("suspend", job).strip()]
        expect(self.device(given)["memory"]["used_bytes"] <= during - ALLOCATION, "its memory was not freed")
        os.kill(self.ask("daemon", "status")["pid"], 9)
        said.append(self.gpuyard("resume", job).strip())
        self.goes_on(job)
        expect(self.ask("show", job)["restarts"] == 0, "it was restarted")
        self.gpuyard("cancel", job)
        return "; ".join(said)

    def job_is_moved_live(self) -> str:
        names = [gpu["name"] for gpu in self.ask("gpus")]
        if len(names) < 2 or len(set(names)) > 1:
            raise Unavailable("it takes a machine with several GPUs, all of one model")
        job, said = self.live_job(), []
        for _ in range(2):
            said.append(self.gpuyard("move", job).strip())
            self.goes_on(job)
        self.gpuyard("cancel", job)
        return "; ".join(said)

    def phases_are_timed_on_the_gpu(self) -> str:
        require_pytorch()
        script, found = str(Path(__file__).with_name("training.py")), []
        path = Path(self.environment["GPUYARD_HOME"], "report.json")
        plain_loss = subprocess.check_output([sys.executable, script, "waits"], text=True).split()[0]
        for mode, verdict in [("ahead", "healthy"), ("starved", "starved_for_data"), ("waits", "healthy")]:
            loss, step, work = self.gpuyard(
                "profile", "--json-out", str(path), "--", sys.executable, script, mode
            ).split()
            report = json.loads(path.read_text())
            rank, idle = report["ranks"][0], 60 * (float(step) - float(work))
            measured, host = rank["gpu_phases"]["DataLoading"], rank["phases"]["DataLoading"]
            expect(loss == plain_loss, f"the loss is {loss}, and {plain_loss} without the hook")
            expect((report["steps"], report["verdict"]) == (68, verdict), f"{mode}: {report}")
            expect(abs(measured - idle) < 0.1 * 60 * float(step), f"{mode}: idle for {idle:.2f}s, and {report}")
            expect(rank["allocator"]["allocated_peak_bytes"] > 64 * MIB and rank["waited_for_gpu_seconds"], str(rank))
            found.append(f"{mode}: the host waited {host:.2f}s, the GPU {measured:.2f}s (by the script, {idle:.2f}s)")
        return "; ".join(found)

    def pytorch_is_kept_to_its_booking(self) -> str:
        require_pytorch()
        script = """import torch
kept = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
print("fits", flush=True)
torch.empty(2 << 30, dtype=torch.uint8, device="cuda")"""
        job = self.gpuyard("submit", "--mem", "2G", "--retries", "2", "--", sys.executable, "-c", script).strip()
        self.gpuyard("wait", job)
        seen = self.ask("show", job)
        expect(self.gpuyard("logs", job).split().count("fits") == 3, f"it should fit at the third try: {seen}")
        return "; ".join(seen["warnings"])

    def clean_up(self) -> None:
        for job in self.ask("ps"):
            self.gpuyard("cancel", str(job["id"]))
        self.gpuyard("daemon", "stop")


def require_pytorch() -> None:
    if subprocess.run([sys.executable, "-c", "import torch; torch.ones(1).cuda()"], capture_output=True).returncode:
        raise Unavailable("this Python has no PyTorch that can use the GPU")


def cpu_seconds(pid: int) -> float:
    """With its children's."""
    threads = list(Path(f"/proc/{pid}/task").iterdir())
    children = [child for thread in threads for file in thread.glob("children") for child in file.read_text().split()]
    own = sum(int(file.read_text().split()[0]) for thread in threads for file in thread.glob("schedstat")) / 1e9
    return own + sum(cpu_seconds(int(child)) for child in children)


def eventually(condition: Callable[[], object], otherwise: str) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        expect(time.monotonic() < deadline, otherwise)
        time.sleep(0.1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpuyard", nargs="?", default=str(Path(__file__).parent.parent / "target/release/gpuyard"))
    parser.add_argument("--cuda-job", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cuda_job:
        cuda_job(options.cuda_job)
        return 0
    failed = skipped = 0
    with tempfile.TemporaryDirectory() as home:
        checks = Checks(options.gpuyard, home)
        steps = [
            checks.doctor,
            checks.discovery,
            checks.sensors,
            checks.exporter,
            checks.labels,
            checks.job_is_placed_seen_and_ended,
            checks.job_runs_near_its_gpu,
            checks.out_of_memory_is_reported,
            checks.job_is_suspended_and_resumed,
            checks.job_is_moved_live,
            checks.phases_are_timed_on_the_gpu,
            checks.pytorch_is_kept_to_its_booking,
        ]
        for step in steps:
            try:
                print(f"ok      {step.__name__}: {step()}", flush=True)
            except Unavailable as reason:
                skipped += 1
                print(f"skipped {step.__name__}: {reason}", flush=True)
            except (Mismatch, OSError, LookupError, TypeError, StopIteration, subprocess.SubprocessError) as error:
                failed += 1
                print(f"FAILED  {step.__name__}: {error!r}", flush=True)
        checks.clean_up()
    print(f"{len(steps) - failed - skipped} passed, {failed} failed, {skipped} skipped")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
