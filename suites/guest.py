"""A virtual machine with Debian's kernel, which runs one script."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from conftest import require
from rig import BUILD, SCRIPTS


@functools.cache
def boot(script, folder, arguments="", with_modules=False):
    """What the guest's script printed under each name."""
    require(os.environ.get("GUEST_TOOLS"), "needs GUEST_TOOLS, a folder that .ci/guest-tools has filled")
    tools = Path(os.environ["GUEST_TOOLS"])
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", BUILD / "gpuyard"], text=True))
    files = {"init": SCRIPTS / script, "bin/busybox": tools / "bin/busybox"}
    files |= {f"bin/{name}": BUILD / name for name in ("gpuyard", "standin", "testjob", "libgpuyard_standin.so")}
    for name, source in (files | {library[1:]: library for library in libraries}).items():
        (folder / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / "root" / name)
    if with_modules:
        shutil.copytree(tools / "lib/modules", folder / "root/lib/modules")
    for name in ("proc", "sys", "dev", "tmp", "etc"):
        (folder / "root" / name).mkdir()
    pack = 'chmod -R a+rX . && find . | "$0" cpio -o -H newc > ../root.cpio'
    subprocess.run(["sh", "-c", pack, tools / "bin/busybox"], cwd=folder / "root", check=True)

    memory = 640 if with_modules else 384
    machine = f"-accel tcg -cpu max -smp 1 -m {memory} -nodefaults -nic none -display none -serial stdio -no-reboot"
    command = [tools / "usr/bin/qemu-system-x86_64", *machine.split(), "-initrd", folder / "root.cpio"]
    command += [
        part
        for share in ("qemu", "seabios")
        for place in (tools, Path("/"))
        for part in ("-L", place / "usr/share" / share)
    ]
    command += ["-kernel", next(tools.glob("boot/vmlinuz-*"))]
    command += ["-append", f"console=ttyS0 loglevel=1 panic=-1 {arguments}"]
    environment = {"LD_LIBRARY_PATH": f"{tools}/usr/lib/x86_64-linux-gnu:{tools}/lib/x86_64-linux-gnu"}
    guest = subprocess.run(["/usr/bin/timeout", "300", *command], env=environment, input=b"", capture_output=True)
    console = guest.stdout.decode(errors="replace")
    print(console, guest.stderr.decode())
    return {name: text.strip() for name, text in re.findall(r"^@(\w+) (.*)$", console, re.MULTILINE)}
