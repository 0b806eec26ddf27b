//! What real programs do, under the library. After each step our count must still agree with NVML's.

use std::thread;

use anyhow::{Context, Result, anyhow, bail, ensure};
use vramshare_probe::{
    Argument, Cuda, MIB, Meter, OUT_OF_MEMORY, Reading, TOLERANCE,
    report::{Report, step},
};

use crate::{capped::SAMPLE, kernel::Kernel};

pub const TASK: &str = "prove";
/// The smallest size that the driver does not round up.
const PAGE: u64 = 2 * MIB;
const HAS_VIRTUAL_MEMORY: u64 = 102;
const HAS_POOLS: u64 = 115;

struct Proof<'a> {
    cuda: &'a Cuda,
    meter: &'a Meter,
    kernel: Kernel<'a>,
}

pub fn run(cuda: &Cuda, meter: &Meter) -> Result<Report> {
    step("loading a kernel");
    let proof = Proof { cuda, meter, kernel: Kernel::load(cuda)? };
    let steps: [(_, fn(&_) -> _); _] = [
        ("running a kernel", Proof::launch),
        ("reading the free figure", Proof::free_figure),
        ("allocating from several threads", Proof::threads),
        ("forking", Proof::fork),
        ("using a stream-ordered pool", Proof::pool),
        ("using virtual memory", Proof::virtual_memory),
        ("capturing a graph", Proof::graph),
        ("filling the share", Proof::fill),
    ];
    for (name, work) in steps {
        step(name);
        work(&proof)?;
        proof.agreed()?;
    }
    // Last, so that it also shows a step that has spoilt the card's memory.
    step("checking the kernel's answer");
    proof.kernel.check(4).map(|()| Report::Proved)
}

impl Proof<'_> {
    /// Our count includes what NVML puts down to nobody, so it may be the larger by that.
    fn agreed(&self) -> Result<Reading> {
        let reading @ Reading { counted, reported } = self.meter.read()?;
        ensure!(
            reported <= counted + TOLERANCE && counted <= reported + self.meter.overhead + TOLERANCE,
            "our count differs from NVML's: {} MiB against {}",
            counted / MIB,
            reported / MIB
        );
        Ok(reading)
    }

    fn allocate(&self, bytes: u64) -> Result<u64> {
        self.cuda.allocate(bytes)?.context("an allocation within the cap was refused")
    }

    /// A size that is a little too large.
    fn too_much(&self) -> Result<u64> {
        Ok((self.meter.card.container.saturating_sub(self.meter.counted()?) + SAMPLE).next_multiple_of(PAGE))
    }

    fn launch(&self) -> Result<()> {
        self.kernel.launch().and_then(|()| self.kernel.wait())
    }

    fn free_figure(&self) -> Result<()> {
        let sample = self.allocate(SAMPLE)?;
        let ([free, ..], counted) = (self.cuda.sizes()?, self.agreed()?.counted);
        let left = self.meter.card.container.saturating_sub(counted);
        ensure!(
            free.abs_diff(left) <= TOLERANCE,
            "cuMemGetInfo shows {} MiB free, where {} are left of the share",
            free / MIB,
            left / MIB
        );
        self.cuda.free(sample)
    }

    fn threads(&self) -> Result<()> {
        let (cuda, before) = (self.cuda, self.meter.counted()?);
        let churn = || {
            cuda.enter()?;
            (0..8).try_for_each(|_| cuda.free(cuda.allocate(SAMPLE / 4)?.context("a thread was refused")?))
        };
        let ends = thread::scope(|scope| [(); 4].map(|()| scope.spawn(churn)).map(|thread| thread.join()));
        ends.into_iter().try_for_each(|end| end.map_err(|_| anyhow!("a thread has panicked"))?)?;
        ensure!(self.meter.counted()? <= before + TOLERANCE, "what the threads freed stays charged");
        Ok(())
    }

    /// As a data loader's worker, the child closes its descriptors and ends. That must free nothing of the parent's.
    fn fork(&self) -> Result<()> {
        let (sample, before, mut status) = (self.allocate(SAMPLE)?, self.meter.counted()?, -1);
        // SAFETY: the child makes only calls that are safe after a fork.
        unsafe {
            match libc::fork() {
                0 => {
                    (3..1024).for_each(|descriptor| _ = libc::close(descriptor));
                    libc::_exit(0);
                }
                -1 => bail!("cannot fork: {}", std::io::Error::last_os_error()),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        ensure!(status == 0, "the child ended with status {status}");
        ensure!(self.meter.counted()? == before, "the child changed its parent's count");
        self.cuda.free(sample)
    }

    fn pool(&self) -> Result<()> {
        if !self.cuda.supports(HAS_POOLS)? {
            return Ok(());
        }
        let (cuda, stream, before) = (self.cuda, self.kernel.stream, self.meter.counted()?);
        let [mut address, mut other, mut pool] = [0u64; 3];
        // SAFETY: these are as cuda.h declares them.
        unsafe {
            cuda.call("cuMemAllocAsync", &[(&mut address).word(), SAMPLE, stream])?;
            self.kernel.wait()?;
            ensure!(self.agreed()?.counted >= before + SAMPLE, "a pool's memory is not charged");
            let beyond = cuda.result("cuMemAllocAsync", &[(&mut other).word(), self.too_much()?, stream])?;
            ensure!(
                beyond == OUT_OF_MEMORY,
                "a pool's allocation beyond the cap gave CUDA's result {beyond}"
            );
            cuda.call("cuMemFreeAsync", &[address, stream])?;
            self.kernel.wait()?;
            cuda.call("cuDeviceGetDefaultMemPool", &[(&mut pool).word(), 0])?;
            cuda.call("cuMemPoolTrimTo", &[pool, 0])
        }
    }

    /// The memory is made on a thread that has no context, as PyTorch and vLLM make it.
    fn virtual_memory(&self) -> Result<()> {
        if !self.cuda.supports(HAS_VIRTUAL_MEMORY)? {
            return Ok(());
        }
        let (cuda, before) = (self.cuda, self.meter.counted()?);
        let create = |bytes: u64| {
            // `CUmemAllocationProp`: pinned memory on device 0.
            let (mut properties, mut handle) = ([1u32, 0, 1, 0, 0, 0, 0, 0], 0u64);
            // SAFETY: it is as cuda.h declares it.
            let result = unsafe {
                cuda.result("cuMemCreate", &[(&mut handle).word(), bytes, (&mut properties).word(), 0])
            };
            result.map(|result| (result, handle))
        };
        let made = thread::scope(|scope| scope.spawn(|| create(SAMPLE)).join());
        let (result, handle) = made.map_err(|_| anyhow!("a thread has panicked"))??;
        ensure!(result == 0, "cuMemCreate failed with CUDA error {result}");
        let (beyond, _) = create(self.too_much()?)?;
        ensure!(beyond == OUT_OF_MEMORY, "virtual memory beyond the cap gave CUDA's result {beyond}");

        // `CUmemAccessDesc`: device 0 may read and write.
        let (mut access, mut address) = ([1u32, 0, 3], 0u64);
        // SAFETY: these are as cuda.h declares them.
        unsafe {
            cuda.call("cuMemAddressReserve", &[(&mut address).word(), SAMPLE, 0, 0, 0])?;
            cuda.call("cuMemMap", &[address, SAMPLE, 0, handle, 0])?;
            cuda.call("cuMemSetAccess", &[address, SAMPLE, (&mut access).word(), 1])?;
            self.agreed()?;
            cuda.call("cuMemRelease", &[handle])?;
            ensure!(self.meter.counted()? >= before + SAMPLE, "memory that is still mapped is not charged");
            cuda.call("cuMemUnmap", &[address, SAMPLE])
        }
    }

    fn graph(&self) -> Result<()> {
        let graph = self.cuda.capture(self.kernel.stream, || self.kernel.launch())?;
        // SAFETY: it is as cuda.h declares it.
        (0..2).try_for_each(|_| unsafe { self.cuda.call("cuGraphLaunch", &[graph, self.kernel.stream]) })?;
        self.kernel.wait()
    }

    fn fill(&self) -> Result<()> {
        let (limit, mut held, mut taken) = (self.meter.card.container, Vec::new(), self.meter.counted()?);
        for size in [SAMPLE, PAGE] {
            while let Some(address) = self.cuda.allocate(size)? {
                held.push(address);
                taken += size;
                ensure!(taken <= limit + TOLERANCE, "an allocation beyond the cap was not refused");
            }
        }
        let counted = self.agreed()?.counted;
        ensure!(
            counted + TOLERANCE >= limit,
            "only {} MiB could be taken of a share of {}",
            counted / MIB,
            limit / MIB
        );
        self.launch()?;
        held.into_iter().try_for_each(|address| self.cuda.free(address))?;
        self.cuda.free(self.allocate(SAMPLE).context("after a refusal")?)
    }
}
