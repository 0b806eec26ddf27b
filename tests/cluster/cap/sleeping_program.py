"""CUDA programs that are suspended each time that they say "idle"."""

import ctypes
import os
import sys
import threading

from cuda.bindings import driver as cuda
from cuda.bindings import runtime

MIB = 1 << 20
LIBRARY = ctypes.CDLL("libcuda.so.1")


def ok(answer):
    result, *values = answer
    assert result == 0, result
    return values[0] if len(values) == 1 else values


def rest():
    print("idle", flush=True)
    sys.stdin.readline()


def file_of(address):
    info = (ctypes.c_char_p * 4)()
    assert ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info)
    return os.path.basename(info[0]).decode()


def every_function():
    """Whatever is handed out lies in our library, and so passes the gate."""
    with open("exports") as names:
        found = {
            ctypes.cast(getattr(LIBRARY, name), ctypes.c_void_p).value
            for name in names.read().split()
        }
    for name in (name for name in dir(cuda) if name.startswith("cu")):
        for version in 2000, 3020, 4000, 10000, 11030, 12000, 12080, 13000:
            for flags in 0, 1, 2:
                address = ctypes.c_void_p()
                arguments = ctypes.byref(address), version, ctypes.c_uint64(flags), None
                LIBRARY.cuGetProcAddress_v2(name.encode(), *arguments)
                found.add(address.value)
    found.discard(None)
    assert {file_of(address) for address in found} == {"libvramshare_preload.so"}
    assert len(found) > 700, len(found)


def first_calls():
    """Without the gate, some of these give a wrong answer and some crash."""
    address = ok(runtime.cudaMalloc(64 * MIB))
    stream, event = ok(runtime.cudaStreamCreate()), ok(runtime.cudaEventCreate())
    sizes = ok(runtime.cudaMemGetInfo())
    for call in (
        lambda: ok(cuda.cuCtxSynchronize()),
        lambda: ok(cuda.cuDeviceGetCount()),
        lambda: LIBRARY.cuDriverGetVersion(ctypes.byref(ctypes.c_int())),
        lambda: ok(runtime.cudaDeviceSynchronize()),
        lambda: ok(runtime.cudaGetDevice()),
        lambda: ok(runtime.cudaStreamQuery(stream)),
        lambda: ok(runtime.cudaEventRecord(event, stream)),
        lambda: ok(runtime.cudaMemsetAsync(address, 0, MIB, stream)),
        lambda: ok(runtime.cudaPointerGetAttributes(address)),
        lambda: ok(runtime.cudaFree(ok(runtime.cudaMalloc(MIB)))),
    ):
        ok(runtime.cudaDeviceSynchronize())
        rest()
        call()
        assert is_running()
    assert ok(runtime.cudaMemGetInfo()) == sizes
    assert (
        runtime.cudaMalloc(1024 * MIB)[0]
        == runtime.cudaError_t.cudaErrorMemoryAllocation
    )


def is_running():
    """By the sleep table, since asking the driver would wake the process."""
    with open("sleep", "rb") as table:
        return not any(table.read()[88:96])


def threads():
    context = ok(cuda.cuCtxGetCurrent())
    rest()
    # So many threads that some must share a counter.
    answers, together = [], threading.Barrier(100)

    def work():
        together.wait()
        ok(cuda.cuCtxSetCurrent(context))
        answers.append(cuda.cuMemAlloc(MIB)[0])

    all_threads = [threading.Thread(target=work) for _ in range(100)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, all_threads))
    assert answers == [0] * 100
    rest()


def exit_asleep():
    """With its share full, which the checkpoint needs a little more than."""
    for size in 64 * MIB, MIB // 16:
        while runtime.cudaMalloc(size)[0] == 0:
            pass
    rest()


def managed():
    ok(cuda.cuMemAllocManaged(MIB, 1))
    rest()


def shared():
    cuda.cuIpcGetMemHandle(ok(cuda.cuMemAlloc(2 * MIB)))
    rest()


ok(runtime.cudaFree(0))
globals()[sys.argv[1]]()
print("passed")
