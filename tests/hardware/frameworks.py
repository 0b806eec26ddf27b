"""Under a cap of 4 GiB, a framework must raise its usual error, and then go on.

The exit status 77 means that it is missing.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

GIB = 1 << 30

# A function that fills so many bytes with ones and sums eight, and the error to expect.
Trial = tuple[Callable[[int], int], type[Exception]]


def with_torch(torch: Any) -> Trial:
    def fill(size: int) -> int:
        return int(torch.ones(size, dtype=torch.uint8, device="cuda")[:8].sum())

    return fill, torch.cuda.OutOfMemoryError


def with_jax(jax: Any) -> Trial:
    jax.config.update("jax_platforms", "cuda")

    def fill(size: int) -> int:
        return int(jax.numpy.ones((size // 1024, 1024), "uint8")[0, :8].sum())

    return fill, jax.errors.JaxRuntimeError


def with_cupy(cupy: Any) -> Trial:
    def fill(size: int) -> int:
        return int(cupy.ones(size, dtype="uint8")[:8].sum())

    return fill, cupy.cuda.memory.OutOfMemoryError


def check(name: str) -> int:
    if importlib.util.find_spec(name) is None:
        print(f"python3 has no {name}")
        return 77
    # What the agent sets for this share.
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.8750"
    prepare = {"torch": with_torch, "jax": with_jax, "cupy": with_cupy}[name]
    fill, out_of_memory = prepare(importlib.import_module(name))
    if fill(GIB) != 8:
        print("the sum is wrong")
        return 1
    try:
        fill(5 * GIB)
    except out_of_memory as error:
        has_recovered = "memory" in str(error).lower() and fill(GIB) == 8
        print(
            f"it raised {type(error).__name__}, and {'went on' if has_recovered else 'did not recover'}"
        )
        return 0 if has_recovered else 1
    print("5 GiB were not refused")
    return 1


if __name__ == "__main__":
    sys.exit(check(sys.argv[1]))
