"""What only a Python job shows of moves. The rest is in the CLI's own tests."""

import subprocess
import urllib.request

from rig import until

STEPPER = """import ctypes, pathlib, time, gpuyard
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
for step in range(999):
    pathlib.Path(f"began-{step}").touch()
    with gpuyard.phase("GpuCompute"):
        time.sleep(1.5)
    pathlib.Path(f"ended-{step}").touch()
    gpuyard.step()"""


def test_a_live_move_waits_for_the_end_of_a_step_and_shows_in_the_exporter(node, user):
    user.ok("doctor")
    job = user.submit("--move", "live", "--", "python3", "-c", STEPPER)
    calls = node.driver / "calls.log"
    calls.touch()
    until((user.home / "began-3").exists, "it has a pace")
    mover = user.start("gpuyard", "move", job)
    until(lambda: "lock" in calls.read_text(), "it is locked")
    assert (user.home / "ended-3").exists() and mover.wait() == 0

    url = user.start("gpuyard", "exporter", "--listen", 0, stderr=subprocess.PIPE).stderr.readline().split()[-1]
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    series = b'gpuyard_moves_total{means="live",purpose="request"} 1\n'
    until(lambda: series in client.open(url).read(), "the move is counted")
