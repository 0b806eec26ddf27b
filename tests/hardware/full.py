"""A fully booked card, of which every pod takes its whole share: full.py RESULTS_FOLDER"""

from contextlib import ExitStack
from functools import partial

from pod import MIB, Failed, Share, card_mib, measure_costs, report, start

# The driver hands out pages of 2 MiB.
PAGE = 2


def check(count: int, share: Share) -> str:
    with ExitStack() as running:
        program = ["memory_work.py", "whole_share"]
        pods = [
            running.enter_context(start(f"full.{count}.{number}", share, program))
            for number in range(count)
        ]
        for pod in pods:
            pod.hear()
        for pod in pods:
            pod.tell()
        short = [pod.hear()["shortMib"] for pod in pods]
        seen = f"each has {share.mib} MiB, and {card_mib('free')} MiB of the card stay free"
    if not all(0 <= mib <= PAGE for mib in short):
        raise Failed(f"{seen}; they lack {short} MiB")
    return seen


if __name__ == "__main__":
    # As the agent counts: one allowance is kept back for each GiB of the card.
    capacity = card_mib("total") - card_mib("reserved")
    allowances = min(card_mib("total") // 1024, 32)
    overhead, uncharged = measure_costs()
    allowance = min(-(-uncharged // MIB), 32)
    for pods in (2, 8, allowances):
        mib = (capacity - allowance * allowances) // pods
        terms = Share(mib, overhead + uncharged, allowance * MIB)
        report("full", f"{pods}-pods", "ctypes", partial(check, pods, terms))
