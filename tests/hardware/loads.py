"""Real training and serving under compute shares: loads.py RESULTS_FOLDER

Nothing else may use the card.
"""

import os
import tempfile
import time
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from pod import Failed, Turns, report, start

SECONDS = float(os.environ.get("BUSY_SECONDS", "4"))
POINTS = 3

# A function in compute_work.py, with the pod's guarantee and limit in percent.
Load = tuple[str, int, int]


def together(loads: list[Load], has_library: bool) -> list[Any]:
    """The figures of each, over the same seconds."""
    with ExitStack() as running, tempfile.NamedTemporaryFile() as file:
        pods = []
        for number, (work, guarantee, limit) in enumerate(loads, 1):
            turns = Turns(Path(file.name), number, guarantee, limit)
            pod = start(
                f"loads.{work}.{number}",
                turns if has_library else None,
                ["compute_work.py", work],
                XLA_PYTHON_CLIENT_PREALLOCATE="false",
            )
            pods.append(running.enter_context(pod))
        for each in pods:
            each.hear()
        # They first run for a second unmeasured.
        begin = time.time() + 1
        for each in pods:
            each.tell([begin, begin + SECONDS])
        return [each.hear() for each in pods]


@cache
def rate_alone(work: str) -> float:
    return float(together([(work, 0, 100)], False)[0]["rate"])


def split(loads: list[Load]) -> str:
    """Each gets its guarantee, as a part of what it does alone with no library."""
    alone = [rate_alone(work) for work, _, _ in loads]
    got = [100 * it["rate"] / rate for it, rate in zip(together(loads, True), alone)]
    pairs = list(zip(got, (guarantee for _, guarantee, _ in loads)))
    seen = ", ".join(f"{percent:.1f} for {wanted}" for percent, wanted in pairs)
    if any(abs(percent - wanted) > POINTS for percent, wanted in pairs):
        raise Failed(seen)
    return seen


def server_beside_training() -> str:
    loads = [("torch_server", 70, 100), ("torch_attention", 30, 100)]
    ours, bare = (together(loads, it)[0]["slowMs"] for it in (True, False))
    seen = f"its p99 is {ours:.1f} ms, and {bare:.1f} ms with the driver alone"
    if ours > 1.25 * bare:
        raise Failed(seen)
    return seen


def four_small() -> str:
    """Pods that leave the card mostly idle should not wait for each other."""
    loads = [("torch_small", 0, 100)] * 4
    ours, bare = (sum(p["rate"] for p in together(loads, it)) for it in (True, False))
    seen = f"they do {ours / bare:.0%} of what they do with the driver alone"
    if ours < 0.9 * bare:
        raise Failed(seen)
    return seen


SPLITS: dict[str, list[Load]] = {
    "pair": [("torch_attention", 30, 100), ("torch_attention", 70, 100)],
    "limit": [("torch_convolutions", 30, 30)],
    "alone": [("torch_convolutions", 100, 100)],
    "pair-mixed": [("torch_convolutions", 30, 100), ("torch_attention", 70, 100)],
    "limit-jax": [("jax_layers", 30, 30)],
}

if __name__ == "__main__":
    for name, scene in SPLITS.items():
        report("loads", name, scene[0][0].split("_")[0], partial(split, scene))
    report("loads", "server", "torch", server_beside_training)
    report("loads", "four-small", "torch", four_small)
