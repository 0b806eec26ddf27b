"""Suspending real programs: suspend.py RESULTS_FOLDER

Nothing else may use the card.
"""

import struct
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pod import MIB, Failed, Pod, Share, card_mib, files, ours, probe, report, start

SHARE = 6144
ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
# For each check, a function in suspend_work.py and its variables.
CHECKS: dict[str, tuple[str, dict[str, str]]] = {
    "ctypes": ("driver_calls", {}),
    "torch": ("torch_model", {}),
    "torch-expandable": ("torch_model", {ALLOCATOR: "expandable_segments:True"}),
    "torch-pooled": ("torch_model", {ALLOCATOR: "backend:cudaMallocAsync"}),
    "cupy": ("cupy_arrays", {}),
    "jax": ("jax_arrays", {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"}),
}
# Words of the sleep table: the latest decision, the wakes, and the first process's row.
DECISION, WAKES, PHASE, OBSTACLE, IDLE, ABSENT = 0, 2, 8, 9, 10, 11
ASLEEP, CALLED = 2, 3


@dataclass(frozen=True)
class Suspendable(Share):
    def write(self, folder: Path) -> None:
        super().write(folder)
        grant = struct.pack("64x4Q", *[self.mib * MIB] * 4)
        (folder / "grant").write_bytes(grant.ljust(4096, b"\0"))
        (folder / "sleep").write_bytes(bytes(MIB))


def word(pod: Pod, at: int) -> int:
    with (pod.folder / "sleep").open("rb") as table:
        return int(struct.unpack_from("Q", table.read(128), 8 * at)[0])


def until(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.time() + 20
    while not holds():
        if time.time() > deadline:
            raise Failed(f"it did not {what}")
        time.sleep(0.01)


def order(pod: Pod, idle_seconds: int) -> None:
    """Gives the order as the agent would."""
    until(
        "become idle", lambda: word(pod, IDLE) >= idle_seconds and not word(pod, PHASE)
    )
    serial = word(pod, DECISION) // 2 + 1
    with (pod.folder / "grant").open("r+b") as grant:
        grant.seek(16)
        grant.write(struct.pack("II", 1 + idle_seconds, serial))
    until("answer", lambda: word(pod, DECISION) // 2 == serial)
    if word(pod, DECISION) % 2 == 0:
        raise Failed(f"it declined, with the obstacle {word(pod, OBSTACLE)}")


def suspend(pod: Pod) -> int:
    """Returns the MiB that have left the card."""
    order(pod, 1)
    until("fall asleep", lambda: word(pod, PHASE) == ASLEEP)
    if held := sum(pod.reported()):
        raise Failed(f"NVML shows {held} MiB while it sleeps")
    return word(pod, ABSENT) // MIB


def cycle(pod: Pod, meanwhile: Callable[[Pod], None] = Pod.tell) -> str:
    """`meanwhile` must tell the sleeping program to go on."""
    said = pod.hear()
    # A thread that polls the card would keep it awake, or wake it at once.
    until("stay idle for 6 s", lambda: word(pod, IDLE) >= 6)
    while "seconds" not in said:
        suspend(pod)
        meanwhile(pod)
        said = pod.hear()
    mib = suspend(pod)
    pod.tell()
    if status := pod.process.wait():
        raise Failed(f"it ended with status {status}")
    return (
        f"{mib} MiB left the card, and it woke whole in {said['seconds']:.2f} s at most"
    )


def check(name: str) -> str:
    work, variables = CHECKS[name]
    program = ["suspend_work.py", work]
    with start(f"suspend.{name}", Suspendable(SHARE), program, **variables) as pod:
        return cycle(pod)


def fill_the_card(pod: Pod) -> None:
    """The call must wait, since a restore would lose the process."""
    if (used := card_mib("used")) > 64:
        raise Failed(f"the card has {used} MiB in use while it sleeps")
    command = ours("gpu-use", "memory", str(card_mib("free") - 1400), "--hold", "60")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as filler:
        try:
            next(iter(filler.stdout or []), None)
            pod.tell()
            until("get its call", lambda: word(pod, PHASE) != ASLEEP)
            card_mib("free")
            if word(pod, PHASE) != CALLED:
                raise Failed("it did not wait for room")
        finally:
            filler.kill()


def full_card() -> str:
    program = ["suspend_work.py", "torch_loader"]
    with start("suspend.full-card", Suspendable(SHARE), program) as pod:
        return cycle(pod, fill_the_card)


def at_work() -> str:
    """It is suspended in the middle of its steps, and each time wakes at once."""
    program = ["suspend_work.py", "torch_at_work"]
    with start("suspend.at-work", Suspendable(SHARE), program) as pod:
        pod.hear()
        for turn in range(1, 5):
            order(pod, 0)
            until("wake", partial(lambda wakes: word(pod, WAKES) == wakes, turn))
        pod.tell()
        return (
            f"it was suspended 4 times, and all its {pod.hear()['steps']} steps agreed"
        )


def proof() -> str:
    with files(Share(1536)) as folder:
        said = probe(folder, "suspension")
    if said.returncode:
        raise Failed(
            (said.stderr or said.stdout).decode(errors="replace").splitlines()[-1]
        )
    return "a suspended process held nothing by NVML, and woke with its data"


if __name__ == "__main__":
    report("suspend", "proof", "os", proof)
    at_once = min(len(CHECKS) + 1, card_mib("free") // (SHARE + 1024))
    with ThreadPoolExecutor(max(at_once, 1)) as pool:
        lines = [
            pool.submit(report, "suspend", it, it.split("-")[0], partial(check, it))
            for it in CHECKS
        ]
        lines.append(pool.submit(report, "suspend", "at-work", "torch", at_work))
    for line in lines:
        line.result()
    report("suspend", "full-card", "torch", full_card)
