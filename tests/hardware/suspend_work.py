"""Programs that know nothing of being suspended: suspend_work.py FUNCTION

Each has several ways to use the card. It tries each once, and then again after each pause.
"""

import ctypes
import json
import select
import sys
import time
from collections.abc import Callable
from typing import Any

GIB = 1 << 30
Uses = list[Callable[[], Any]]


def say(**facts: Any) -> None:
    print(json.dumps(facts), flush=True)
    sys.stdin.readline()


def driver_calls() -> Uses:
    cuda, place = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    data, size = (ctypes.c_uint32 * 256)(*range(256)), ctypes.c_size_t(1024)
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(place), 0)
    cuda.cuCtxSetCurrent(place)
    cuda.cuMemAlloc_v2(ctypes.byref(place), ctypes.c_size_t(GIB))
    if cuda.cuMemcpyHtoD_v2(place, data, size):
        sys.exit("it cannot use the card")

    def read() -> tuple[int, list[int]]:
        found = type(data)()
        return cuda.cuMemcpyDtoH_v2(found, place, size), list(found)

    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    nvml.nvmlInit_v2()
    return [read, lambda: nvml.nvmlDeviceGetCount_v2(ctypes.byref(ctypes.c_uint()))]


def torch_model() -> Uses:
    import torch

    torch.set_grad_enabled(False)
    data = torch.randint(0, 255, [GIB], dtype=torch.uint8, device="cuda")
    matrix = torch.randn(256, 256, device="cuda")
    layer, image = torch.nn.Conv2d(3, 8, 3).cuda(), torch.rand(1, 3, 64, 64).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = matrix * 2

    def replay() -> float:
        graph.replay()
        return float(doubled.sum())

    return [
        lambda: float((matrix @ matrix).sum()),
        lambda: float(layer(image).sum()),
        replay,
        torch.cuda.synchronize,
        lambda: int(data[::4096].cpu().sum()),
    ]


def torch_at_work() -> Uses:
    """It does not pause until it is told to end."""
    uses, steps = torch_model(), 0
    answers = [use() for use in uses]
    print("{}", flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        steps += 1
        if [use() for use in uses[:4]] != answers[:4]:
            sys.exit("its answer has changed")
    say(steps=steps)
    return []


def torch_loader() -> Uses:
    """Its workers are forked after CUDA has started, and so keep the driver's files open."""
    import torch

    data = torch.ones(GIB, dtype=torch.uint8, device="cuda")
    rows: Any = torch.arange(64.0)
    loader = torch.utils.data.DataLoader(
        rows, 8, num_workers=2, persistent_workers=True, pin_memory=True
    )
    return [lambda: sum(float(it.cuda().sum() * data[9]) for it in loader)]


def cupy_arrays() -> Uses:
    import cupy

    data, matrix = cupy.ones(GIB, "uint8"), cupy.random.rand(256, 256)
    return [lambda: float((matrix @ matrix).sum()), lambda: int(data[::4096].sum())]


def jax_arrays() -> Uses:
    import jax

    matrix = jax.random.normal(jax.random.key(0), (4096, 4096))
    return [lambda: float((matrix @ matrix).sum())]


if __name__ == "__main__":
    uses = globals()[sys.argv[1]]()
    answers, seconds = [use() for use in uses], []
    for use, answer in zip(uses, answers):
        say(isIdle=True)
        began = time.time()
        if use() != answer:
            sys.exit("its answer has changed")
        seconds.append(time.time() - began)
    # It is suspended once more, and ends in its sleep.
    say(isIdle=True, seconds=max(seconds, default=0))
