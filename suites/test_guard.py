"""The guard under each kind of allocation, real CUDA clients and unusual programs."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import require
from cuda_clients.driver import INVALID_VALUE, MIB, OUT_OF_MEMORY, SUCCESS
from cuda_clients.remote import CONTEXT, Job, guard_always, keep_gpus
from rig import BUILD, GIB, SCRIPTS, until

CLIENTS = Path(__file__).resolve().parent / "cuda_clients"
BOOKED = 10 * GIB
ROOM = BOOKED - CONTEXT
# One fits, and two don't.
SIZE = 6 * GIB
SIDE = 1 << 15


@pytest.fixture
def crowded(node, user):
    """A neighbour has booked all but 10G, and uses none of it. So only the guard can refuse anything."""
    keep_gpus(node, 1)
    guard_always(user)
    user.reaches(user.submit("--mem", "70G", "--", "sleep", "1h"), "running")
    return user


@pytest.fixture
def job(crowded):
    return Job(crowded, "--mem", "10G")


@pytest.fixture
def cuda(job):
    return job.started()


@pytest.fixture
def clients_bin():
    folder = os.environ.get("CUDA_CLIENTS_BIN")
    require(folder, "needs CUDA_CLIENTS_BIN, a folder with a python that has .ci/cuda-requirements.txt")
    return Path(folder)


@pytest.fixture
def real_runtime(clients_bin):
    return next(clients_bin.parent.glob("lib/*/site-packages/nvidia/*/lib/libcudart.so.*"))


def made(answer):
    assert answer[0] == SUCCESS
    return answer[1]


def charged(cuda):
    """Ask at once, since the daemon's next reading would mend a wrong count."""
    code, free, total = cuda.mem_info()
    assert (code, total) == (SUCCESS, BOOKED)
    return ROOM - free


def proxy_of(cuda):
    return Path(cuda.variable("LD_LIBRARY_PATH").split(":")[0], "libcuda.so.1")


# Kinds of memory


# nvshare#11: the second form of the look-up escaped. core#55: a refusal wasn't error 2. core#93, #217: pools.
@pytest.mark.parametrize("lookup", ["dlsym", "cuGetProcAddress", "cuGetProcAddress_v2"])
def test_each_kind_of_allocation_is_held_and_its_free_gives_the_room_back(cuda, lookup):
    cuda.look_up_by(lookup)
    pool = made(cuda.create_pool())

    def free_async(per_thread):
        return lambda address: cuda.free_async(address, 0, per_thread) or cuda.synchronize()

    kinds = {
        "plain": (lambda: cuda.alloc(SIZE), cuda.free),
        "pitch": (lambda: cuda.alloc_pitch(SIDE - 100, SIZE // SIDE), cuda.free),
        "async": (lambda: cuda.alloc_async(SIZE), free_async(False)),
        "async_ptsz": (lambda: cuda.alloc_async(SIZE, 0, True), free_async(True)),
        "pool": (lambda: cuda.alloc_from_pool(SIZE, pool), free_async(False)),
        "pool_ptsz": (lambda: cuda.alloc_from_pool(SIZE, pool, 0, True), free_async(True)),
        "block": (lambda: cuda.mem_create(SIZE), cuda.mem_release),
        "array": (lambda: cuda.create_array(SIDE, SIZE // SIDE // 4, 0x20), cuda.destroy_array),
        "array_3d": (lambda: cuda.create_array_3d(2048, 2048, 1536), cuda.destroy_array),
        "mipmapped": (lambda: cuda.create_mipmapped(2048, 2048, 1536, 1), cuda.destroy_mipmapped),
    }
    for kind, (allocate, free) in kinds.items():
        handle = made(allocate())
        assert charged(cuda) == SIZE, kind
        assert allocate()[0] == OUT_OF_MEMORY, kind
        assert (free(handle), charged(cuda)) == (SUCCESS, 0), kind
        assert free(made(allocate())) == SUCCESS, kind


# core#187: cuMemCreate of the host's memory.
def test_managed_and_host_memory_is_not_charged(cuda):
    made(cuda.alloc(ROOM))
    size = 64 * MIB
    assert cuda.alloc(size)[0] == OUT_OF_MEMORY
    made(cuda.alloc_managed(size))
    made(cuda.alloc_host(size))
    made(cuda.host_alloc(size))
    made(cuda.mem_create(size, None))
    made(cuda.alloc_from_pool(size, made(cuda.create_pool(None))))


def test_a_block_is_charged_until_it_is_both_released_and_unmapped(cuda):
    block, address = made(cuda.mem_create(SIZE)), made(cuda.address_reserve(SIZE))
    assert (cuda.mem_map(address, SIZE, block), cuda.mem_release(block), charged(cuda)) == (SUCCESS, SUCCESS, SIZE)
    assert cuda.alloc(SIZE)[0] == OUT_OF_MEMORY
    block = made(cuda.retain_handle(address))
    assert (cuda.mem_unmap(address, SIZE), charged(cuda)) == (SUCCESS, SIZE)
    assert (cuda.mem_map(address, SIZE, block), cuda.mem_release(block)) == (SUCCESS, SUCCESS)
    assert (cuda.mem_unmap(address, SIZE), charged(cuda)) == (SUCCESS, 0)


@pytest.mark.parametrize("end", ["destroy_context", "reset_primary", "release_primary"])
def test_the_end_of_a_context_gives_its_memory_back(job, end):
    cuda = job.process()
    cuda.init()
    context = made(cuda.create_context() if end == "destroy_context" else cuda.retain_primary())
    cuda.set_current(context)
    made(cuda.alloc(SIZE))
    assert charged(cuda) == SIZE
    assert getattr(cuda, end)(context if end == "destroy_context" else 0) == SUCCESS
    cuda.start()
    # A reading may have come while it had no context.
    assert charged(cuda) <= 0
    made(cuda.alloc(ROOM))


def test_a_context_must_fit_the_booking_too(job, cuda):
    address, late = made(cuda.alloc(ROOM - CONTEXT + 2 * MIB)), job.process()
    assert (late.init(), late.retain_primary()[0]) == (SUCCESS, OUT_OF_MEMORY)
    made(cuda.retain_primary())
    assert cuda.free(address) == SUCCESS
    made(cuda.alloc(ROOM - CONTEXT))
    made(late.retain_primary())


# core#181: running out while graphs are captured.
@pytest.mark.parametrize("per_thread", [False, True])
def test_an_allocation_in_a_capture_passes_through(cuda, per_thread):
    stream = made(cuda.create_stream())
    assert cuda.begin_capture(stream, per_thread) == SUCCESS
    made(cuda.alloc_async(2 * BOOKED, stream, per_thread))
    made(cuda.end_capture(stream, per_thread))
    assert charged(cuda) == 0
    assert cuda.alloc_async(2 * BOOKED, stream, per_thread)[0] == OUT_OF_MEMORY


# HAMi#409, core#74: memory that no wrapped call took. vgpu.rs#391: free memory underflowed.
def test_memory_taken_unseen_is_counted_after_a_reading_and_free_memory_stops_at_zero(cuda):
    assert cuda.alloc_unseen(SIZE) == SUCCESS
    until(lambda: charged(cuda) == SIZE, "it is counted", 30)
    assert cuda.alloc(SIZE)[0] == OUT_OF_MEMORY
    assert cuda.alloc_unseen(SIZE) == SUCCESS
    until(lambda: charged(cuda) != SIZE, "that is counted too", 30)
    assert cuda.mem_info() == [SUCCESS, 0, BOOKED]


# What has broken other interposers


# core#333
def test_null_pointers_get_the_drivers_own_answer(node, cuda):
    size = "ctypes.byref(ctypes.c_size_t())"
    calls = [
        f"'cuMemGetInfo_v2', None, {size}",
        f"'cuMemGetInfo_v2', {size}, None",
        "'cuMemGetInfo_v2', None, None",
        "'cuDeviceTotalMem_v2', None, 0",
        f"'cuMemCreate', {size}, {2 * MIB}, None, 0",
        f"'cuMemPoolCreate', {size}, None",
        f"'cuArrayCreate_v2', {size}, None",
        f"'cuArray3DCreate_v2', {size}, None",
        "'cuGetProcAddress_v2', b'cuMemAlloc', None, 12000, 0, None",
    ]
    for call in calls:
        direct = cuda.evaluate(f"Driver('{node.driver}/libcuda.so.1').call({call})")
        assert cuda.evaluate(f"cuda.call({call})") == direct, call


# core#96
def test_a_pool_that_keeps_its_memory_gives_no_false_refusal(cuda):
    pool = made(cuda.default_pool())
    cuda.set_release_threshold(pool, 2**64 - 1)
    for _ in range(200):
        assert cuda.free_async(made(cuda.alloc_async(SIZE))) == SUCCESS
    assert (cuda.synchronize(), charged(cuda)) == (SUCCESS, SIZE)
    cuda.set_release_threshold(pool, 0)
    # The guard doesn't see this give the memory back.
    cuda.synchronize()
    made(cuda.alloc(ROOM))


def test_a_pools_rounding_does_not_take_a_neighbours_memory(node, user):
    keep_gpus(node, 1)
    guard_always(user)
    neighbour, cuda = Job(user, "--mem", "70G").started(), Job(user, "--mem", "10G").started()
    made(cuda.alloc(ROOM - 2 * MIB))
    # A pool would reserve 32M for this.
    cuda.alloc_async(MIB)
    made(neighbour.alloc(70 * GIB - CONTEXT))


# core#306
def test_a_call_that_the_driver_fails_leaves_the_count_as_it_was(cuda):
    address = made(cuda.alloc(GIB))
    assert cuda.mem_create(SIZE + 1)[0] == INVALID_VALUE
    assert cuda.call("cuMemAlloc_v2", None, SIZE) == INVALID_VALUE
    assert cuda.alloc(2**64 - 1)[0] != SUCCESS
    assert cuda.free(address + 512) == INVALID_VALUE
    assert charged(cuda) == GIB
    assert (cuda.free(address), cuda.free(address), charged(cuda)) == (SUCCESS, INVALID_VALUE, 0)


# core#248
def test_a_process_that_is_killed_while_it_allocates_blocks_nobody(job, cuda):
    for _ in range(10):
        victim = job.started()
        victim.send("spin", SIZE)
        until(lambda: charged(cuda) >= SIZE, "it allocates", 30)
        victim.kill()
        assert cuda.free(made(cuda.alloc(ROOM))) == SUCCESS


# HAMi#1662
def test_a_hundred_processes_start_promptly_and_are_all_counted(node, user):
    keep_gpus(node, 1)
    guard_always(user)
    job, began = Job(user, "--mem", "78G"), time.monotonic()
    processes = [job.process() for _ in range(100)]
    for call in (["start"], ["alloc", 64 * MIB]):
        for process in processes:
            process.send(*call)
        answers = [process.answer() for process in processes]
    assert [code for code, _ in answers] == [SUCCESS] * 100
    assert time.monotonic() - began < 30
    left = 78 * GIB - 100 * (CONTEXT + 64 * MIB)
    until(lambda: processes[0].mem_info()[1] == left, "their contexts are measured", 30)


def test_threads_that_race_for_the_last_room_get_exactly_what_fits(cuda):
    for _ in range(5):
        answers = cuda.alloc_in_threads(cuda.context, 8, 2 * GIB)
        assert sorted(code for code, _ in answers) == [SUCCESS] * 4 + [OUT_OF_MEMORY] * 4
        for code, address in answers:
            assert code or cuda.free(address) == SUCCESS
        assert charged(cuda) == 0


def test_a_forked_child_leaves_its_parents_count_alone(cuda):
    address = made(cuda.alloc(SIZE))
    for call in (["free", address], ["alloc", GIB], ["reset_primary"]):
        assert (cuda.in_forked_child(*call), charged(cuda)) == (0, SIZE), call


# core#169, HAMi#1764: a block's device is in its properties. HAMi#1191, #1479: several GPUs.
def test_each_gpu_has_a_count_of_its_own(node, user):
    keep_gpus(node, 2)
    guard_always(user)
    user.reaches(user.submit("--gpus", 2, "--mem", "70G", "--", "sleep", "1h"), "running")
    cuda = Job(user, "--gpus", 2, "--mem", "10G").started()
    second = cuda.start(1)
    cuda.set_current(cuda.context)
    made(cuda.mem_create(SIZE, 1))
    assert charged(cuda) == 0
    assert cuda.mem_create(SIZE, 1)[0] == OUT_OF_MEMORY
    address = made(cuda.alloc(SIZE))
    cuda.set_current(second)
    assert (cuda.free(address), charged(cuda)) == (SUCCESS, SIZE)
    cuda.set_current(cuda.context)
    assert charged(cuda) == 0


# HAMi#2641
def test_whole_gpus_show_their_true_size_and_can_be_filled(node, user):
    keep_gpus(node, 4)
    guard_always(user)
    cuda = Job(user, "--gpus", 4).process()
    assert proxy_of(cuda).parent != node.driver
    for device in range(4):
        cuda.start(device)
        assert cuda.mem_info() == [SUCCESS, 80 * GIB - CONTEXT, 80 * GIB]
        made(cuda.mem_create(80 * GIB - CONTEXT, device))


# core#233: a new form of cuCtxCreate.
def test_names_and_versions_that_it_does_not_wrap_pass_through(node, cuda):
    direct = f"Driver('{node.driver}/libcuda.so.1')"
    for name, version in [
        ("cuCtxCreate", 13000),
        ("cuCtxCreate", 11040),
        ("cuMemcpyHtoD", 12000),
        ("cuMemAlloc", 2000),
        ("cuMemAlloc", 99000),
        ("cuNotYetInvented", 12000),
    ]:
        assert cuda.proc_address(name, version) == cuda.evaluate(f"{direct}.proc_address({name!r}, {version})")
    assert cuda.proc_address("cuMemAlloc") != cuda.evaluate(f"{direct}.proc_address('cuMemAlloc')")


# core#215, HAMi#1834: a replaced dlsym. core#174: a private symbol of glibc's.
def test_it_exports_only_the_drivers_names_and_imports_only_public_ones(node, cuda):
    require(shutil.which("nm"), "needs binutils")

    def symbols(library, which):
        command = ["nm", "--dynamic", "--format=just-symbols", which, library]
        return set(subprocess.check_output(command, text=True).split())

    exported, imported = symbols(proxy_of(cuda), "--defined-only"), symbols(proxy_of(cuda), "--undefined-only")
    assert "cuMemAlloc_v2" in exported and exported < symbols(node.driver / "libcuda.so.1", "--defined-only")
    assert not [name for name in exported if name.startswith(("cuLaunch", "cuMemcpy", "cuCtxCreate", "cudnn", "dl"))]
    assert [name for name in imported if "@GLIBC_2" in name] and not [name for name in imported if "PRIVATE" in name]
    assert not cuda.evaluate("hasattr(cuda.library, 'cudnnCreate')")


def test_a_deleted_ledger_lets_old_and_new_processes_run(job, cuda):
    os.remove(cuda.variable("GPUYARD_GUARD_LEDGER"))
    made(cuda.alloc(2 * BOOKED))
    made(job.started().alloc(2 * BOOKED))


def test_a_proxy_that_has_vanished_lets_old_and_new_processes_run(job, cuda):
    shutil.rmtree(proxy_of(cuda).parent)
    assert cuda.mem_release(made(cuda.mem_create(SIZE))) == SUCCESS
    assert cuda.alloc(2 * BOOKED)[0] == OUT_OF_MEMORY
    made(job.started().alloc(2 * BOOKED))


# Real clients and runtimes


@pytest.mark.parametrize("client", ["bindings.py", "numba_client.py", "tinygrad_client.py", "cudarc"])
def test_a_real_client_sees_its_booking_and_is_held_to_it(crowded, clients_bin, client):
    command = [clients_bin / "python", CLIENTS / client]
    if client == "cudarc":
        command = [os.environ.get("CUDARC_CLIENT")]
        require(command[0], "needs CUDARC_CLIENT, a build of suites/cuda_clients/cudarc")
    output = crowded.ok("run", "--mem", "10G", "--", *command, 6, 6, 3)
    assert output.splitlines() == [f"total {BOOKED}", "ok", "out of memory", "ok"]


def test_nvidias_runtime_resolves_the_wrappers(node, crowded, real_runtime):
    node.edit(cuda_version=13050)
    names = ["cuMemAlloc_v2", "cuMemAllocPitch_v2", "cuMemFree_v2", "cuMemGetInfo_v2", "cuDeviceTotalMem_v2"]
    names += ["cuMemAllocAsync", "cuMemAllocAsync_ptsz", "cuMemAllocFromPoolAsync", "cuMemFreeAsync"]
    names += ["cuArray3DCreate_v2", "cuMipmappedArrayCreate"]
    script = [sys.executable, SCRIPTS / "runtime_pointers.py", real_runtime, node.driver / "libcuda.so.1"]
    output = crowded.ok("run", "--mem", "10G", "--", *script, *names, "cuMemcpyHtoD_v2")
    # What isn't wrapped has the same address in both.
    assert output.splitlines() == [*(f"{name} proxy" for name in names), "cuMemcpyHtoD_v2 proxy driver"]


def test_a_runtime_that_fails_without_the_guard_too_proves_nothing(node, user, real_runtime):
    user.environment["LD_LIBRARY_PATH"] += f":{shutil.copytree(real_runtime.parent, node.folder / 'toolkit')}"
    job = user.submit("--mem", "10G", "--", "testjob", "--alloc", "1G")
    assert user.reaches(job, "succeeded")["guarded"] is False
    assert "off and untested, since even without it a test process on" in user.run("doctor").stdout


def test_a_runtime_that_a_job_has_loaded_is_tested_by_the_next(node, user):
    subprocess.run([BUILD / "standin", node.folder / "elsewhere", "--runtime"], check=True)
    runtime = shutil.copy(node.folder / "elsewhere/libcudart.so.13", user.home)
    script = "import ctypes, sys, time; runtime = ctypes.CDLL(sys.argv[1]); time.sleep(3600)"
    first = user.submit("--mem", "10G", "--", sys.executable, "-c", script, runtime)
    until(lambda: f"has tested it with {runtime}" in user.run("doctor").stdout, "the runtime is found", 30)
    assert user.json("show", first)["guarded"] is False
    second = user.submit("--mem", "10G", "--", "testjob", "--alloc", "1G")
    assert user.reaches(second, "succeeded")["guarded"] is True
    assert f"on: {runtime} allocated through it" in user.run("doctor").stdout


# Programs that must run unchanged


def outcomes(user, *command):
    """Its status and output in a guarded job, and then in one without the guard."""
    results = []
    for is_guarded in (True, False):
        user.environment["GPUYARD_MEM_LIMIT"] = str(int(is_guarded))
        job = user.submit("--mem", "10G", "--", *command)
        user.run("wait", job)
        ended = user.json("show", job)
        assert ended["guarded"] is is_guarded
        results.append((ended["exit_code"], user.ok("logs", job)))
    return results


@pytest.mark.parametrize("kind", ["jemalloc", "sanitizer", "static"])
def test_an_unusual_program_runs_unchanged(node, crowded, kind):
    require(shutil.which("gcc"), "needs gcc")
    flags = {"jemalloc": [], "sanitizer": ["-fsanitize=address"], "static": ["-static", "-DNO_CUDA"]}[kind]
    command = [node.folder / "allocate"]
    subprocess.run(["gcc", "-D_GNU_SOURCE", *flags, SCRIPTS / "allocate.c", "-o", *command], check=True)
    if kind == "jemalloc":
        library = next(Path("/usr/lib").glob("*/libjemalloc.so.2"), None)
        require(library, "needs libjemalloc2")
        command = ["env", f"LD_PRELOAD={library}", *command]
    output = "heap\n" if kind == "static" else f"heap\njemalloc {int(kind == 'jemalloc')}\nallocated 0\nfreed 0\n"
    assert outcomes(crowded, *command) == [(7, output)] * 2


def test_an_nvml_client_sees_the_whole_card(crowded):
    guarded, unguarded = outcomes(crowded, sys.executable, SCRIPTS / "read_nvml.py", "--csv")
    assert guarded == unguarded and guarded[0] == 0 and str(80 << 10) in guarded[1]


def test_a_container_that_a_guarded_job_starts_gets_fractions_of_the_whole_card(node, crowded):
    apptainer = node.folder / "bin/apptainer"
    apptainer.write_text('#!/bin/sh\necho "$APPTAINERENV_GPUYARD_MEM_FRACTION"')
    apptainer.chmod(0o755)
    script = "echo $GPUYARD_MEM_FRACTION; gpuyard container apptainer exec image.sif true"
    assert crowded.ok("run", "--mem", "10G", "--", "sh", "-c", script).split() == ["1.0000", "0.1250"]
