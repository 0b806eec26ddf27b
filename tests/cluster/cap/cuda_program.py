"""CUDA programs that know nothing of the cap. Each fails by an assertion.

They expect 1 GiB of card 0 and 2 GiB of card 1.
"""

import ctypes
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pynvml
from cuda.bindings import driver as cuda

MIB = 1 << 20
OUT_OF_MEMORY = cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def ok(answer):
    result, *values = answer
    assert result == cuda.CUresult.CUDA_SUCCESS, result
    return values[0] if len(values) == 1 else values


def start(card=0):
    ok(cuda.cuInit(0))
    ok(
        cuda.cuCtxSetCurrent(
            ok(cuda.cuDevicePrimaryCtxRetain(ok(cuda.cuDeviceGet(card))))
        )
    )


def counted():
    free, total = ok(cuda.cuMemGetInfo())
    return total - free


def used(card=0):
    """What the cap counts, which must be what the driver holds for this process."""
    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(
        pynvml.nvmlDeviceGetHandleByIndex(card)
    )
    [held] = [
        process.usedGpuMemory for process in processes if process.pid == os.getpid()
    ]
    assert counted() == held, (counted(), held)
    return held


def on(kind):
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = kind
    return properties


def on_card():
    return on(cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE)


def stretching():
    """The limit is 4 GiB, and 2 GiB can be lent. The file `resize` asks for 6 GiB."""
    start()
    assert ok(cuda.cuMemGetInfo())[1] == 4096 * MIB
    first = ok(cuda.cuMemAlloc(1500 * MIB))
    ok(cuda.cuMemAllocAsync(500 * MIB, 0))
    ok(cuda.cuMemAllocManaged(500 * MIB, cuda.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL))
    assert cuda.cuMemAlloc(1000 * MIB)[0] == OUT_OF_MEMORY
    open("resize", "w").close()
    while ok(cuda.cuMemGetInfo())[0] < 3000 * MIB:
        time.sleep(0.01)
    # libcuda keeps the total that it first read, and does not hold allocations to it.
    assert ok(cuda.cuMemGetInfo())[1] == 4096 * MIB
    ok(cuda.cuMemFree(first))
    ok(cuda.cuMemAlloc(4500 * MIB))
    assert cuda.cuMemAlloc(1000 * MIB)[0] == OUT_OF_MEMORY


def refusal():
    start()
    context = used()
    assert context > 0
    assert ok(cuda.cuMemGetInfo())[1] == ok(cuda.cuDeviceTotalMem(0)) == 1024 * MIB
    first = ok(cuda.cuMemAlloc(600 * MIB))
    assert used() == context + 600 * MIB
    assert cuda.cuMemAlloc(600 * MIB)[0] == OUT_OF_MEMORY
    ok(cuda.cuMemFree(first))
    ok(cuda.cuMemAlloc(ok(cuda.cuMemGetInfo())[0] // (2 * MIB) * 2 * MIB))
    assert used() > 1022 * MIB


def pools():
    start()
    for _ in range(5):
        block = ok(cuda.cuMemAllocAsync(600 * MIB, 0))
        assert used() > 600 * MIB
        ok(cuda.cuMemFreeAsync(block, 0))
    ok(cuda.cuMemAllocAsync(600 * MIB, 0))
    assert cuda.cuMemAllocAsync(600 * MIB, 0)[0] == OUT_OF_MEMORY
    assert used() <= 1024 * MIB


def virtual_memory():
    start()
    before, size = used(), 600 * MIB
    address = ok(cuda.cuMemAddressReserve(16 * size, 0, 0, 0))
    handle = ok(cuda.cuMemCreate(size, on_card(), 0))
    ok(cuda.cuMemMap(address, size, 0, handle, 0))
    access = cuda.CUmemAccessDesc()
    access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    ok(cuda.cuMemSetAccess(address, size, [access], 1))
    ok(cuda.cuMemRelease(handle))
    assert used() == before + size
    assert cuda.cuMemCreate(size, on_card(), 0)[0] == OUT_OF_MEMORY
    ok(cuda.cuMemUnmap(address, size))
    assert used() == before


def host_memory():
    start()
    before = used()
    ok(cuda.cuMemHostAlloc(1200 * MIB, 0))
    ok(
        cuda.cuMemCreate(
            1200 * MIB, on(cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA), 0
        )
    )
    assert used() == before


def managed():
    start()
    before = counted()
    block = ok(cuda.cuMemAllocManaged(600 * MIB, 1))
    assert counted() >= before + 600 * MIB
    assert (
        cuda.cuMemAllocManaged(600 * MIB, 1)[0]
        == cuda.cuMemAlloc(600 * MIB)[0]
        == OUT_OF_MEMORY
    )
    library = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    size = ctypes.c_size_t(600 * MIB)
    assert library.cuMemAllocManaged(ctypes.byref(ctypes.c_uint64()), size, 1) == 2
    ok(cuda.cuMemFree(block))
    block = ok(cuda.cuMemAllocManaged(600 * MIB, 1))
    # As a program that is linked to libcuda frees it: with no lookup that is hooked.
    find = ctypes.CDLL(None).dlsym
    find.restype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64)
    assert find(None, b"cuMemFree_v2")(int(block)) == 0
    for end in cuda.cuDevicePrimaryCtxRelease, cuda.cuDevicePrimaryCtxReset:
        ok(cuda.cuMemAllocManaged(600 * MIB, 1))
        ok(end(0))
        start()
        assert used() < 600 * MIB
    ok(cuda.cuMemAllocManaged(300 * MIB, 1))
    other = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxCreate_v2(ctypes.byref(other), 0, 0) == 0
    ok(cuda.cuMemAllocManaged(300 * MIB, 1))
    ok(cuda.cuCtxDestroy(other.value))
    start()
    assert 300 * MIB < counted() < 600 * MIB


def managed_pool():
    """As RAPIDS RMM's allocator of managed memory in stream order."""
    start()
    before, properties = counted(), cuda.CUmemPoolProps()
    properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_MANAGED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    pool = ok(cuda.cuMemPoolCreate(properties))
    for _ in range(3):
        block = ok(cuda.cuMemAllocFromPoolAsync(600 * MIB, pool, 0))
        assert counted() == before + 600 * MIB
        assert cuda.cuMemAllocFromPoolAsync(600 * MIB, pool, 0)[0] == OUT_OF_MEMORY
        assert cuda.cuMemAlloc(600 * MIB)[0] == OUT_OF_MEMORY
        ok(cuda.cuMemFreeAsync(block, 0))
        assert counted() == before
    ok(cuda.cuMemFreeAsync(ok(cuda.cuMemAllocManaged(600 * MIB, 1)), 0))
    assert counted() == before
    # Making it the card's own pool opens no way around.
    ok(cuda.cuDeviceSetMemPool(0, pool))
    ok(cuda.cuMemSetMemPool(properties.location, properties.allocType, pool))
    assert cuda.cuMemAllocAsync(1200 * MIB, 0)[0] == OUT_OF_MEMORY


def own_pool():
    """RMM makes a pool that keeps all, and frees its memory on another stream."""
    start()
    before, properties = used(), cuda.CUmemPoolProps()
    properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    pool, stream = ok(cuda.cuMemPoolCreate(properties)), ok(cuda.cuStreamCreate(1))
    threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    ok(cuda.cuMemPoolSetAttribute(pool, threshold, cuda.cuuint64_t(1 << 60)))
    for _ in range(3):
        block = ok(cuda.cuMemAllocFromPoolAsync(600 * MIB, pool, 0))
        ok(cuda.cuMemFreeAsync(block, stream))
        ok(cuda.cuStreamSynchronize(stream))
        assert before + 600 * MIB <= used() < before + 700 * MIB
    ok(cuda.cuMemPoolDestroy(pool))
    assert used() < before + 100 * MIB


def thread_with_no_context():
    """PyTorch's expandable segments and vLLM make memory on such a thread."""
    start()
    before = used()

    def create():
        assert int(ok(cuda.cuCtxGetCurrent())) == 0
        return [cuda.cuMemCreate(600 * MIB, on_card(), 0) for _ in range(2)]

    with ThreadPoolExecutor(1) as thread:
        first, second = thread.submit(create).result()
    assert second[0] == OUT_OF_MEMORY and used() == before + 600 * MIB
    ok(cuda.cuMemRelease(ok(first)))
    assert used() == before


def odd_arguments():
    """Prints what llama.cpp's locations and OptiX's null pointers are answered."""
    start()
    before = counted()
    for location in cuda.CUmemLocationType:
        print(location.name, cuda.cuMemCreate(2 * MIB, on(location), 0)[0])
    assert counted() <= before + 4 * MIB
    get_info, size = ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2, ctypes.c_size_t()
    for free, total in itertools.product((None, ctypes.byref(size)), repeat=2):
        size.value = 0
        print(get_info(free, total), size.value > 0)


def second_card():
    start(0)
    first = used(0)
    start(1)
    before = used(1)
    ok(cuda.cuMemAlloc(1500 * MIB))
    assert ok(cuda.cuMemGetInfo())[1] == 2048 * MIB and used(1) == before + 1500 * MIB
    start(0)
    assert used(0) == first


def exported():
    start()
    before, size, properties = used(), 600 * MIB, on_card()
    kind = properties.requestedHandleTypes = (
        cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    )
    handle = ok(cuda.cuMemCreate(size, properties, 0))
    descriptor = ok(cuda.cuMemExportToShareableHandle(handle, kind, 0))
    ok(cuda.cuMemRelease(handle))
    assert used() == before + size
    os.close(descriptor)
    assert used() == before


def no_context():
    ok(cuda.cuInit(0))
    for _ in range(2):
        assert cuda.cuDevicePrimaryCtxRetain(0)[0] == OUT_OF_MEMORY


def graphs():
    """Launches in two contexts, and during a capture that no query may spoil."""
    for _ in range(2):
        start()
        captured, other = (ok(cuda.cuStreamCreate(1)) for _ in range(2))
        graph = ok(cuda.cuGraphCreate(0))
        ok(cuda.cuGraphAddEmptyNode(graph, [], 0))
        executable = ok(cuda.cuGraphInstantiate(graph, 0))
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        ok(cuda.cuStreamBeginCapture(captured, mode))
        for _ in range(200):
            ok(cuda.cuGraphLaunch(executable, other))
        ok(cuda.cuStreamEndCapture(captured))
        ok(cuda.cuStreamSynchronize(other))
        ok(cuda.cuDevicePrimaryCtxReset(0))


def lookups_from_threads():
    """cuDNN and MKL look names up from many threads, while others load libraries."""
    find = ctypes.CDLL(None).dlsym
    find.restype, find.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_char_p]
    library = ctypes.CDLL("libcuda.so.1")

    def look(number):
        if number == 100:
            start()
        ctypes.CDLL(["libm.so.6", "libresolv.so.2", "libanl.so.1"][number % 3])
        assert find(None, b"dlsym") and find(None, b"malloc")
        assert not find(None, b"no_such") and not find(library._handle, b"cuNoSuch")
        return find(library._handle, b"cuMemFreeAsync")

    with ThreadPoolExecutor(8) as threads:
        [address] = set(threads.map(look, range(2000)))
    assert address


def lookups():
    """Prints each answer, with the address as an offset from one of the driver's."""
    library = ctypes.CDLL("libcuda.so.1")
    base = ctypes.cast(library.cuInit, ctypes.c_void_p).value
    for name in [name for name in dir(cuda) if name.startswith("cu")] + [
        "cuNoSuchFunction",
        "",
    ]:
        for version, flags in (3000, 0), (11030, 0), (12000, 2), (13000, 0), (99000, 0):
            found, status = ctypes.c_void_p(), ctypes.c_int()
            arguments = (
                name.encode(),
                ctypes.byref(found),
                version,
                ctypes.c_uint64(flags),
                ctypes.byref(status),
            )
            result = library.cuGetProcAddress_v2(*arguments)
            print(
                name, version, result, status.value, found.value and found.value - base
            )


globals()[sys.argv[1]]()
print("passed")
