"""Real programs under a cap of 4 GiB: programs.py RESULTS_FOLDER"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pod import Failed, Share, card_mib, measure_costs, report, start

SHARE = 4096
# How far NVML may be above the share, for each process.
TOLERANCE = 16
# How far below it a program may be refused. JAX leaves some room for its libraries.
UNUSED = 512

ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
POOLED = {ALLOCATOR: "backend:cudaMallocAsync"}
# For each check, a function in memory_work.py and its variables.
CHECKS: dict[str, tuple[str, dict[str, str]]] = {
    "torch": ("torch_training", {}),
    # What the agent sets for this share.
    "jax": ("jax_training", {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.7500"}),
    "cupy": ("cupy_libraries", {}),
    "torch-compiled": ("torch_compiled", {}),
    "torch-expandable": ("torch_training", {ALLOCATOR: "expandable_segments:True"}),
    "torch-pooled": ("torch_training", POOLED),
    "torch-graph": ("torch_graph", {}),
    "torch-graph-pooled": ("torch_graph", POOLED),
    "torch-loader": ("torch_loader", {}),
    "torch-shared": ("torch_shared", {}),
    "torch-nccl": ("torch_nccl", {}),
    "torch-eager-modules": ("torch_training", {"CUDA_MODULE_LOADING": "EAGER"}),
    "jax-growing": ("jax_training", {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}),
    "cupy-stack-and-heap": ("cupy_stack_and_heap", {}),
    "cupy-textures": ("cupy_textures", {}),
}


def check(name: str, share: Share) -> str:
    work, variables = CHECKS[name]
    with start(f"programs.{name}", share, ["memory_work.py", work], **variables) as pod:
        error = pod.hear()["refusedWith"]
        held = pod.reported()
        seen = f"{error} at {sum(held)} MiB by NVML"
        if not SHARE - UNUSED <= sum(held) <= SHARE + TOLERANCE * len(held):
            raise Failed(seen)
        pod.tell()
        if not pod.hear()["isRight"]:
            raise Failed("it was held to its share and went on, but its sum is wrong")
        return f"{seen}, and it went on"


if __name__ == "__main__":
    terms = Share(SHARE, measure_costs()[0])
    # A program that is not held stops at twice its share.
    at_once = min(os.cpu_count() or 1, card_mib("free") // (2 * SHARE + 1024))
    with ThreadPoolExecutor(max(at_once, 1)) as pool:
        lines = [
            pool.submit(
                report, "programs", it, it.split("-")[0], partial(check, it, terms)
            )
            for it in CHECKS
        ]
    for line in lines:
        line.result()
