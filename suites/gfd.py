"""Runs a labeller on the node that a recorded gpu-feature-discovery case describes."""

import json
import shutil
import subprocess

from rig import BUILD, REPOSITORY

CASES = REPOSITORY.parent / "shared" / "data" / "gfd-cases"
TIMESTAMP = "nvidia.com/gfd.timestamp"
# The driver has only the calls that gpu-feature-discovery makes.
CALLS = """
    Init_v2 Shutdown ErrorString SystemGetDriverVersion SystemGetCudaDriverVersion DeviceGetCount_v2
    DeviceGetHandleByIndex_v2 DeviceGetName DeviceGetMemoryInfo DeviceGetCudaComputeCapability DeviceGetPciInfo_v3
    DeviceGetMigMode DeviceGetGpuFabricInfo DeviceGetMaxMigDeviceCount DeviceGetMigDeviceHandleByIndex
    DeviceIsMigDeviceHandle DeviceGetDeviceHandleFromMigDeviceHandle DeviceGetAttributes_v2 DeviceGetGpuInstanceId
    DeviceGetComputeInstanceId DeviceGetGpuInstanceById GpuInstanceGetComputeInstanceById GpuInstanceGetInfo
    ComputeInstanceGetInfo_v2 DeviceGetGpuInstanceProfileInfo GpuInstanceGetComputeInstanceProfileInfo
"""


def case_names():
    return sorted(path.parent.name for path in CASES.glob("*/node.json"))


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def parsed(label_lines):
    labels = dict(line.split("=", 1) for line in label_lines)
    return {key: "" if key == TIMESTAMP else value for key, value in labels.items()}


def make_sysfs(folder, description):
    (folder / "bus/pci/devices").mkdir(parents=True)
    for pci in [gpu["pci"] for gpu in description["gpus"]] + description.get("other_pci", []):
        if pci.get("class"):
            device = folder / "bus/pci/devices" / pci["bus_id"].lower().removeprefix("0000")
            device.mkdir()
            start, unused = 1 << 44, "0x0 0x0 0x0\n"
            window = f"{start:#x} {start + pci['bar1_bytes'] - 1:#x} 0x14220c\n"
            files = {"vendor": "0x10de", "class": pci["class"], "device": pci["device_id"], "numa_node": "0"}
            for name, text in files.items():
                (device / name).write_text(text + "\n")
            (device / "resource").write_text("0x1000000 0x1ffffff 0x40200\n" + window + unused * 11)
            (device / "config").write_bytes(bytes.fromhex(pci["config_hex"] or "00" * 256))
            driver = folder / "bus/pci/drivers" / pci["driver"]
            driver.mkdir(parents=True, exist_ok=True)
            (device / "driver").symlink_to(f"../../drivers/{pci['driver']}")


class Case:
    """A copy of a case's folder, with its driver and its /sys."""

    def __init__(self, source, folder):
        self.folder = shutil.copytree(source, folder / "case", copy_function=shutil.copyfile)
        self.description = json.loads((source / "node.json").read_text())
        only = ",".join(f"nvml{call}" for call in CALLS.split())
        subprocess.run(
            [BUILD / "standin", folder / "driver", "--node", source / "node.json", "--only", only], check=True
        )
        for library, file in {"nvml": "libnvidia-ml.so.1", "cuda": "libcuda.so.1"}.items():
            if library not in self.description["libraries"]:
                (folder / "driver" / file).unlink()
        make_sysfs(folder / "sys", self.description)
        (folder / "gpu-feature-discovery").symlink_to(BUILD / "gpuyard")

    def run(self, *more, program=None):
        """Gives the process and its labels."""
        around, written = self.folder.parent, self.folder / "gfd.out"
        written.unlink(missing_ok=True)
        command = [
            *("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /sys && exec env -i "$@"', around / "sys"),
            f"LD_LIBRARY_PATH={around / 'driver'}",
            *lines(self.folder / "env"),
            program or around / "gpu-feature-discovery",
            *lines(self.folder / "args"),
            *more,
        ]
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=60)
        printed = [line for line in result.stdout.splitlines() if line.startswith(("nvidia.com/", "gpuyard.io/"))]
        return result, parsed(lines(written) or printed)

    def recorded(self):
        """Every output that gpu-feature-discovery gave."""
        return [parsed(lines(path)) for path in sorted(self.folder.glob("expected*.txt"))]

    def clean_up(self):
        shutil.rmtree(self.folder.parent / "driver")
