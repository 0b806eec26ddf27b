"""Programs that know nothing of vramshare: memory_work.py FUNCTION

Each does its work, takes memory until it is refused, frees it, and adds up a thousand ones.
"""

import ctypes
import json
import sys
from collections.abc import Callable
from typing import Any

MIB = 1 << 20
PIECE = 32 * MIB
MOST = 8192 * MIB


def say(**facts: Any) -> None:
    print(json.dumps(facts), flush=True)
    sys.stdin.readline()


def fill(take: Callable[[], Any], refusal: type[Exception]) -> None:
    held = []
    try:
        for _ in range(MOST // PIECE):
            held.append(take())
    except refusal as error:
        if "memory" not in str(error).lower():
            raise
        say(refusedWith=type(error).__name__)
    else:
        sys.exit(f"{MOST // MIB} MiB were not refused")


def end_torch() -> None:
    import torch

    torch.cuda.synchronize()
    piece = {"size": [PIECE], "dtype": torch.uint8, "device": "cuda"}
    fill(lambda: torch.empty(**piece), torch.cuda.OutOfMemoryError)
    torch.cuda.empty_cache()
    say(isRight=torch.ones(1000, device="cuda").sum().item() == 1000)


def end_cupy() -> None:
    import cupy

    cupy.cuda.Device().synchronize()
    fill(lambda: cupy.empty(PIECE, "uint8"), cupy.cuda.memory.OutOfMemoryError)
    cupy.get_default_memory_pool().free_all_blocks()
    say(isRight=int(cupy.ones(1000).sum()) == 1000)


def train(model: Any, batches: Any) -> None:
    import torch

    optimizer = torch.optim.Adam(model.parameters())
    for batch in batches:
        with torch.autocast("cuda", torch.float16):
            loss = model(batch.to("cuda", non_blocking=True)).float().abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def convolutions(width: int = 64, depth: int = 4) -> Any:
    from torch import nn

    layers = [nn.Conv2d(3, width, 7, 2)]
    for _ in range(depth):
        layers += [nn.Conv2d(width, width, 3), nn.BatchNorm2d(width), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]
    return nn.Sequential(*layers, *head).cuda()


def attention(width: int, depth: int) -> Any:
    from torch import nn

    def layer() -> Any:
        return nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)

    return nn.Sequential(*(layer() for _ in range(depth))).cuda()


def torch_training() -> None:
    import torch

    # cuDNN then tries workspaces that do not fit.
    torch.backends.cudnn.benchmark = True
    train(convolutions(), torch.rand(3, 16, 3, 128, 128))
    train(attention(512, 2), torch.rand(3, 8, 128, 512))
    end_torch()


def torch_compiled() -> None:
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.SiLU()).cuda()
    train(torch.compile(model, mode="reduce-overhead"), torch.rand(4, 64, 512))
    end_torch()


def torch_graph() -> None:
    import torch

    numbers, graph = torch.rand(64 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    numbers.exp().max()
    with torch.cuda.graph(graph):
        numbers.exp().max()
    for _ in range(3):
        graph.replay()
    end_torch()


def torch_loader() -> None:
    """The workers are forked from a process that has a context."""
    import torch
    from torch.utils.data import DataLoader

    model, images = convolutions(), torch.rand(32, 3, 64, 64)
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    train(model, DataLoader(images, batch_size=8, pin_memory=True, **workers))
    end_torch()


def read_shared(tensor: Any, meeting: Any) -> None:
    tensor[:1000].sum().item()
    meeting.wait()
    meeting.wait()


def torch_shared() -> None:
    """A second process of the pod maps a tensor of the first."""
    import torch

    spawn = torch.multiprocessing.get_context("spawn")
    tensor, meeting = torch.ones(128 * MIB, device="cuda"), spawn.Barrier(2)
    spawn.Process(target=read_shared, args=(tensor, meeting), daemon=True).start()
    meeting.wait(90)
    end_torch()


def torch_nccl() -> None:
    import torch
    from torch import distributed

    alone = {"store": distributed.HashStore(), "world_size": 1, "rank": 0}
    distributed.init_process_group("nccl", **alone)
    distributed.broadcast(torch.zeros(MIB, device="cuda"), 0)
    end_torch()


def jax_training() -> None:
    import jax
    import numpy

    jax.config.update("jax_platforms", "cuda")
    slope = jax.jit(jax.grad(lambda weights, x: jax.nn.relu(x @ weights).mean()))
    slope(jax.numpy.eye(1024), jax.numpy.eye(1024)).block_until_ready()
    piece = numpy.zeros(PIECE, "uint8")
    fill(lambda: jax.device_put(piece).block_until_ready(), jax.errors.JaxRuntimeError)
    say(isRight=int(jax.numpy.ones(1000).sum()) == 1000)


def cupy_libraries() -> None:
    import cupy

    matrix = cupy.random.normal(size=(1024, 1024))
    cupy.linalg.qr(cupy.fft.rfft(matrix @ matrix).real)
    end_cupy()


def cupy_stack_and_heap() -> None:
    """The driver takes memory for both that the program never asks for."""
    import cupy
    from cupy.cuda import runtime

    runtime.deviceSetLimit(runtime.cudaLimitMallocHeapSize, 512 * MIB)
    runtime.deviceSetLimit(runtime.cudaLimitStackSize, 4096)
    allocate = cupy.ElementwiseKernel("", "uint64 at", "at = (size_t)malloc(64)")
    allocate(cupy.empty(8, "uint64"))
    end_cupy()


def cupy_textures() -> None:
    from cupy.cuda import runtime, texture

    kind = runtime.cudaChannelFormatKindUnsigned
    pixel = texture.ChannelFormatDescriptor(8, 8, 8, 8, kind)
    _held = [texture.CUDAarray(pixel, 4096, 4096) for _ in range(16)]
    end_cupy()


def whole_share() -> None:
    """Takes all that was free at its start, through the driver alone, and says what it did not get."""
    cuda, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.byref
    context, free, spare = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    if failure := (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(pointer(context), 0)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuMemGetInfo_v2(pointer(free), pointer(spare))
    ):
        sys.exit(f"CUDA did not start: error {failure}")
    say()
    left = free.value
    for size in (512 * MIB, PIECE, 2 * MIB):
        while cuda.cuMemAlloc_v2(pointer(spare), ctypes.c_size_t(size)) == 0:
            left -= size
    say(shortMib=left // MIB)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
