"""Loads that know nothing of vramshare: compute_work.py FUNCTION

Each warms up, is told between which two Unix times to measure itself, and says its figures.
"""

import json
import random
import sys
import time
from collections.abc import Callable

from memory_work import attention, convolutions, say

Step = Callable[[], object]


def training(model: Callable[..., object], *shape: int) -> Step:
    import torch

    batch = torch.rand(*shape, device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.float16):
            output = model(batch)
        torch.mean(output).backward()
        torch.cuda.synchronize()

    return step


def torch_convolutions() -> Step:
    return training(convolutions(128, 12), 32, 3, 192, 192)


def torch_attention() -> Step:
    return training(attention(1536, 4), 8, 1024, 1536)


def jax_layers() -> Step:
    import jax

    jax.config.update("jax_platforms", "cuda")
    square = jax.numpy.eye(4096, dtype="float16")
    deep = jax.jit(lambda w: jax.lax.fori_loop(0, 48, lambda _, x: x @ w, w))
    return lambda: deep(square).block_until_ready()


def torch_small() -> Step:
    """One short input at a time. The CPU sets its pace."""
    import torch

    model = attention(256, 8).eval().requires_grad_(False)
    tokens = torch.rand(1, 16, 256, device="cuda")
    return lambda: model(tokens).cpu()


def torch_server() -> Step:
    """A model as one CUDA graph."""
    import torch

    model = attention(1024, 12).half().eval().requires_grad_(False)
    tokens = torch.rand(4, 256, 1024, device="cuda").half()
    graphed = torch.cuda.make_graphed_callables(lambda it: model(it), (tokens,))
    return lambda: graphed(tokens)[0, 0].cpu()


def measure(step: Step, begin: float, end: float, idle: float) -> None:
    """Between two steps it is idle for a random time with this mean."""
    arrivals, spans = random.Random(0), []
    while (before := time.time()) < end:
        step()
        if before >= begin:
            spans.append((before, time.time()))
        if idle:
            time.sleep(arrivals.uniform(0, 2 * idle))
    if not spans:
        sys.exit("no step began in the time that is measured")
    took = sorted(after - before for before, after in spans)
    rate = len(spans) / (spans[-1][1] - spans[0][0])
    say(rate=rate, slowMs=1000 * took[int(0.99 * len(took))])


if __name__ == "__main__":
    work = globals()[sys.argv[1]]()
    for _ in range(3):
        work()
    print("{}", flush=True)
    first, last = json.loads(input())
    measure(work, first, last, 0.02 if sys.argv[1] == "torch_server" else 0)
