//! `count-memory FOLDER KIND`, run under the memory cap: takes one kind of memory, and holds our count against NVML's.

#![expect(unsafe_code, reason = "CUDA's interface is C")]

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use vramshare_probe::{Argument, Cuda, MIB, Meter, OUT_OF_MEMORY, TOLERANCE, own_command};

const SIZE: u64 = 512 * MIB;

/// `CUipcMemHandle`
#[repr(C)]
#[derive(Clone, Copy)]
struct IpcHandle([u64; 8]);

struct Check {
    cuda: Cuda,
    meter: Meter,
    /// Our count with the context alone.
    context: u64,
    figures: Vec<String>,
}

impl Check {
    /// Our count must agree with NVML's, and have `taken` in it.
    fn compare(&mut self, when: &str, taken: u64) -> Result<u64> {
        let reading = self.meter.read()?;
        let figure =
            format!("{when}, {} MiB against NVML's {}", reading.counted / MIB, reading.reported / MIB);
        ensure!(
            reading.gap().unsigned_abs() <= TOLERANCE && reading.counted >= self.context + taken,
            "{figure}"
        );
        self.figures.push(figure);
        Ok(reading.counted)
    }

    fn is_given_back(&mut self, from: u64) -> Result<()> {
        let left = self.compare("freed", 0)?;
        ensure!(left + SIZE <= from + TOLERANCE, "{} MiB stay charged after the free", left / MIB);
        Ok(())
    }

    // SAFETY, for all that follow: the calls are as cuda.h declares them.

    fn plain(&mut self) -> Result<()> {
        let address = self.cuda.allocate(SIZE)?.context("it was refused")?;
        let held = self.compare("allocated", SIZE)?;
        self.cuda.free(address)?;
        self.is_given_back(held)
    }

    fn pool(&mut self) -> Result<()> {
        let mut address = 0u64;
        for _ in 0..20 {
            unsafe { self.cuda.call("cuMemAllocAsync", &[(&mut address).word(), SIZE, 0]) }?;
            unsafe { self.cuda.call("cuMemFreeAsync", &[address, 0]) }?;
        }
        unsafe { self.cuda.call("cuMemAllocAsync", &[(&mut address).word(), SIZE, 0]) }?;
        self.compare("allocated", SIZE).map(drop)
    }

    /// NVML may forget memory whose handle is released, so only our count is read then.
    fn mapped(&mut self) -> Result<()> {
        // Pinned memory on device 0, and leave for that device to read and write it.
        let (mut properties, mut access) = ([1u32, 0, 1, 0, 0, 0, 0, 0], [1u32, 0, 3]);
        let (mut address, mut handle) = (0u64, 0u64);
        unsafe {
            self.cuda.call("cuMemAddressReserve", &[(&mut address).word(), SIZE, 0, 0, 0])?;
            self.cuda.call("cuMemCreate", &[(&mut handle).word(), SIZE, (&mut properties).word(), 0])?;
            self.cuda.call("cuMemMap", &[address, SIZE, 0, handle, 0])?;
            self.cuda.call("cuMemSetAccess", &[address, SIZE, (&mut access).word(), 1])?;
        }
        let held = self.compare("mapped", SIZE)?;
        unsafe { self.cuda.call("cuMemRelease", &[handle]) }?;
        ensure!(self.meter.counted()? >= held, "memory that was released while mapped is no longer charged");
        unsafe { self.cuda.call("cuMemUnmap", &[address, SIZE]) }?;
        self.is_given_back(held)
    }

    /// NVML does not put managed memory down to a process. It is never touched here, so the card is not asked for it.
    fn managed(&mut self) -> Result<()> {
        let (mut address, mut other) = (0u64, 0u64);
        unsafe { self.cuda.call("cuMemAllocManaged", &[(&mut address).word(), SIZE, 1]) }?;
        let held = self.meter.counted()?;
        ensure!(held >= self.context + SIZE, "it is not charged");
        let beyond = unsafe {
            self.cuda.result("cuMemAllocManaged", &[(&mut other).word(), self.meter.card.container, 1])
        }?;
        ensure!(beyond == OUT_OF_MEMORY, "an allocation beyond the share gave CUDA's result {beyond}");
        self.cuda.free(address)?;
        self.is_given_back(held)
    }

    fn export(&mut self) -> Result<()> {
        let (address, mut handle) = (self.cuda.allocate(SIZE)?.context("it was refused")?, IpcHandle([0; 8]));
        unsafe { self.cuda.call("cuIpcGetMemHandle", &[(&mut handle).word(), address]) }?;
        self.compare("exported", SIZE)?;
        let importer = own_command()?.arg(serde_json::to_string(&handle.0)?).output()?;
        ensure!(
            importer.status.success(),
            "the importer says: {}",
            String::from_utf8_lossy(&importer.stdout).trim()
        );
        Ok(())
    }

    fn import(&mut self, handle: &str) -> Result<()> {
        type Open = unsafe extern "C" fn(*mut u64, IpcHandle, u32) -> u32;
        let handle = IpcHandle(serde_json::from_str(handle)?);
        let result = unsafe { self.cuda.function::<Open>("cuIpcOpenMemHandle_v2")?(&mut 0, handle, 1) };
        ensure!(result == 0, "cuIpcOpenMemHandle failed with CUDA error {result}");
        ensure!(self.meter.counted()? <= self.context + TOLERANCE, "the importer is charged too");
        Ok(())
    }
}

fn run(arguments: &[&str]) -> Result<String> {
    let [folder, kind @ ..] = arguments else { bail!("usage: count-memory FOLDER KIND") };
    let meter = Meter::open(Path::new(folder), "libnvidia-ml.so.1".as_ref())?;
    let cuda = Cuda::start("libcuda.so.1".as_ref())?;
    let mut check = Check { context: meter.counted()?, cuda, meter, figures: Vec::new() };
    match kind {
        ["context"] => check.compare("idle", 0).map(drop),
        ["plain"] => check.plain(),
        ["pool"] => check.pool(),
        ["mapped"] => check.mapped(),
        ["managed"] => check.managed(),
        ["ipc"] => check.export(),
        ["ipc", handle] => check.import(handle),
        _ => bail!("the kinds are context, plain, pool, mapped, managed and ipc"),
    }?;
    Ok(check.figures.join("; "))
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let outcome = run(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
    println!("{}", outcome.as_ref().map_or_else(|error| format!("{error:#}"), Clone::clone));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
