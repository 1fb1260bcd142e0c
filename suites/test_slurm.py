"""A real Slurm with one node of four stand-in GPUs, configured by `gpuyard slurm gres`."""

import json
import os
import re
import shutil
import socket

import pytest
from conftest import require
from rig import SCRIPTS, until
from sandbox import own_network


@pytest.fixture
def slurm(node, root):
    """An unprivileged user of it."""
    require(shutil.which("slurmd"), "needs Slurm and munge")
    folder = node.folder / "slurm"
    for name in ("state", "spool", "dev"):
        (folder / name).mkdir(parents=True)
    node.edit(gpus=[gpu | {"cpus": [0]} for gpu in node.description()["gpus"][:4]])
    for minor in range(4):
        os.mknod(folder / f"dev/nvidia{minor}", 0o20666, os.makedev(1, 3))
    # Without a second address, Slurm's daemons can't look up their own.
    with own_network("127.0.0.2/8"):
        prefix = node.namespace("--mount", "--pid", "--mount-proc")
        admin, user = node.user(prefix=prefix), node.user(65534, prefix)
        for each in (admin, user):
            each.environment |= {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": each.environment["PATH"] + ":/usr/sbin"}
        gres = admin.ok("slurm", "gres", "--node-name=n1", "--shards=2", f"--dev={folder}/dev")
        (folder / "gres.conf").write_text(gres)
        host, offer = socket.gethostname().partition(".")[0], re.search("NodeName=n1: (.*)", gres)[1]
        settings = f"""ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmUser=root MailProg=/bin/true
            AuthInfo=socket={folder}/munge StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool
            SlurmctldPidFile={folder}/c.pid SlurmdPidFile={folder}/d.pid SlurmdLogFile={folder}/slurmd.log
            CommunicationParameters=NoInAddrAny,NoCtldInAddrAny ProctrackType=proctrack/linuxproc TaskPlugin=task/none
            SelectType=select/cons_tres SelectTypeParameters=CR_Core SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0 {re.search("GresTypes=.*", gres)[0]}""".split()
        settings.append(f"NodeName=n1 NodeAddr=127.0.0.1 NodeHostname={host} {layout(admin)} {offer}")
        (folder / "slurm.conf").write_text("\n".join([*settings, "PartitionName=p Nodes=n1 Default=YES State=UP\n"]))
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        admin.start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        until((folder / "munge").exists, "munge listens")
        admin.start("slurmctld", "-D", "-c")
        admin.start("slurmd", "-D", "-N", "n1")
        until(lambda: user.execute("sinfo", "-h", "-o", "%t").stdout == "idle\n", "the node is idle")
        user.admin = admin
        yield user
        node.users.clear()


def layout(admin):
    """This machine's sockets, with at least four cores to give out."""
    found = dict(re.findall(r"(\w+)=(\d+)", admin.shell("slurmd -C")))
    return f"Sockets={found['SocketsPerBoard']} CoresPerSocket={found['CoresPerSocket']} ThreadsPerCore=4"


def test_slurmd_takes_our_gres_and_a_sweep_keeps_to_its_allocation(slurm):
    described = slurm.shell("scontrol show node n1")
    assert "gpu:stand-in_h100:4(S:0),shard:" in described and "cuda_13,gpu_80gb,nvlink,stand-in_h100" in described
    assert not re.search("(error|fatal).*(gres|gpu)", (slurm.node.folder / "slurm/slurmd.log").read_text(), re.I)

    script = """gpuyard submit --group all --mem 20G --each n=1,2,3,4,5,6,7,8,9 -- \\
            sh -c 'echo $SLURM_JOB_GPUS $(testjob --hold 300ms) > out{n}'
        gpuyard wait --group all
        env -u CUDA_VISIBLE_DEVICES -u ROCR_VISIBLE_DEVICES gpuyard gpus --json > gpus
        gpuyard submit -- testjob --hold 1h; gpuyard submit --gpus 2 -- true
        until [ -e leave ]; do sleep 0.05; done"""
    batch = slurm.start("sbatch", "--wait", "--gres=gpu:2", "--wrap", script)
    until(lambda: "testjob" in slurm.shell("ps -eo comm") and (slurm.home / "gpus").exists(), "the sweep is over")
    granted = [int(index) for index in (slurm.home / "out1").read_text().split()[0].split(",")]
    uuids = [slurm.node.description()["gpus"][index]["uuid"][4:] for index in granted]
    assert {(slurm.home / f"out{n}").read_text().split()[-1] for n in range(1, 10)} == set(uuids) and len(uuids) == 2
    assert [gpu["index"] for gpu in json.loads((slurm.home / "gpus").read_text())] == granted

    slurm.admin.start("gpuyard", "exporter", "--dcgm")
    scrape = "import urllib.request as web; print(web.urlopen('http://127.0.0.1:9400/metrics').read().decode())"
    labelled = r'gpuyard_job_info{job_id="10",user="nobody",name="testjob",slurm_job="1"}.*hpc_job="1"'
    until(lambda: re.search(labelled, slurm.execute("python3", "-c", scrape).stdout, re.S), "its use is labelled")
    assert slurm.json("ps") == []
    slurm.ok("daemon", "stop")

    (slurm.home / "leave").touch()
    until(lambda: not re.search("testjob|gpuyard-daemon", slurm.shell("ps -eo comm")), "all has ended with it")
    batch.kill()
    slurm.environment["GPUYARD_HOST"] = "slurm-test-1-n1"
    assert [job["reason"] for job in slurm.json("ps", "--all")[-2:]] == ["its Slurm allocation ended"] * 2
    assert "runs on the CPU" in slurm.execute("srun", "gpuyard", "run", "--", "true").stderr


@pytest.mark.parametrize("is_linked", [True, False])
def test_slurm_numbers_gpus_as_cuda_does_whatever_their_files(slurm, is_linked):
    folder, minors = slurm.node.folder / "slurm", [2, 3, 0, 1]
    gpus = slurm.node.description()["gpus"]
    for gpu, minor, partner in zip(gpus, minors, [3, 2, 1, 0], strict=True):
        gpu |= {"minor": minor, "nvlinks": [partner] * 2 if is_linked else []}
    slurm.node.edit(gpus=gpus)
    (folder / "gres.conf").write_text(
        slurm.admin.ok("slurm", "gres", "--node-name=n1", "--shards=2", f"--dev={folder}/dev")
    )

    def numbered(name):
        said = slurm.admin.shell("slurmd -G -N n1 2>&1")
        assert "error" not in said, said
        return [int(minor) for minor in re.findall(rf"Gres Name={name} .* File=\S*nvidia(\d)", said)]

    assert numbered("gpu") == numbered("shard") == minors

    # Slurm takes this file for what AutoDetect=nvml has found, and drops a GPU whose Links differ from it.
    rows = ["-1,0,0,2", "0,-1,2,0", "0,2,-1,0", "2,0,0,-1"]
    cores = re.search(r"Cores=(\S+)", (folder / "gres.conf").read_text())[1]
    cpus = re.search(r"CPUTot=(\d+)", slurm.shell("scontrol show node n1"))[1]
    detected = [
        f"nvidia_stand-in_h100|{cpus}|{cores}|{row if is_linked else row.replace('2', '0')}"
        f"|{folder}/dev/nvidia{minor}\n"
        for row, minor in zip(rows, minors, strict=True)
    ]
    (folder / "fake_gpus.conf").write_text("".join(detected))
    assert numbered("gpu") == minors


def test_the_ranks_of_an_srun_give_one_report(slurm):
    (slurm.home / "train.py").write_text((SCRIPTS / "marked.py").read_text())
    result = slurm.execute("srun", "-n2", "-O", "gpuyard", "profile", "--json-out=report", "--", "python3", "train.py")
    report = json.loads((slurm.home / "report").read_text())
    assert [(rank["rank"], rank["steps"]) for rank in report["ranks"]] == [(0, 20), (1, 20)]
    assert result.stderr.count("verdict ") == 1 and not list(slurm.home.glob("gpuyard-profile-*"))

    slurm.execute("srun", "-n2", "-O", "sh", "-c", "[ $SLURM_PROCID = 0 ] || gpuyard profile -- python3 train.py")
    [left] = slurm.home.glob("gpuyard-profile-*")
    assert [rank["rank"] for rank in slurm.json("report", "--merge", left)["ranks"]] == [1]


def test_a_failed_gpu_drains_the_node(slurm):
    admin, gpus = slurm.admin, slurm.node.description()["gpus"]
    assert "no GPU has failed" in admin.ok("slurm", "health", "--node-name=n1")
    slurm.node.edit(gpus=gpus[:3])
    assert "would be drained: it has 3 GPUs of 4" in admin.run("slurm", "health", "--node-name=n1", "--dry-run").stdout
    assert slurm.shell("sinfo -h -o %t") == "idle\n"

    slurm.node.edit(gpus=[gpus[0], gpus[1] | {"errors": {"all": "GPU_IS_LOST"}}, *gpus[2:]])
    check, config = slurm.node.folder / "check", slurm.node.folder / "slurm/slurm.conf"
    variables = f"LD_LIBRARY_PATH={slurm.node.driver} SLURM_CONF={config}"
    check.write_text(f"#!/bin/sh\n{variables} exec {slurm.node.folder}/bin/gpuyard slurm health")
    check.chmod(0o755)
    config.write_text(f"{config.read_text()}HealthCheckProgram={check}\nHealthCheckInterval=1\n")
    admin.shell("scontrol reconfigure")
    until(lambda: slurm.shell("sinfo -h -o '%t %E'").startswith("drain gpuyard: GPU 1 is lost"), "it is drained")
