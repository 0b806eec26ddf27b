"""Prints the cards as NVIDIA's own binding sees them, as JSON. Sizes are in MiB."""

import json

import pynvml


def describe(index: int) -> dict[str, object]:
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(card, version=pynvml.nvmlMemory_v2)
    compute = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    graphics = pynvml.nvmlDeviceGetGraphicsRunningProcesses(card)
    return {
        "uuid": pynvml.nvmlDeviceGetUUID(card),
        "index": pynvml.nvmlDeviceGetIndex(card),
        "minor": pynvml.nvmlDeviceGetMinorNumber(card),
        "model": pynvml.nvmlDeviceGetName(card),
        "total": memory.total >> 20,
        "usable": (memory.total - memory.reserved) >> 20,
        "used": memory.used >> 20,
        "processes": {it.pid: it.usedGpuMemory >> 20 for it in compute + graphics},
    }


pynvml.nvmlInit()
print(json.dumps([describe(index) for index in range(pynvml.nvmlDeviceGetCount())]))
pynvml.nvmlShutdown()
