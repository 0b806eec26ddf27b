//! Keeping data on the card between uses, as a notebook does.

use std::time::Instant;

use anyhow::{Result, ensure};
use vramshare_probe::{Argument, Cuda, MIB};

fn take(cuda: &Cuda, mib: u32) -> Result<u64> {
    let mut address = 0u64;
    // SAFETY: it is as cuda.h declares it.
    unsafe { cuda.call("cuMemAlloc_v2", &[(&mut address).word(), u64::from(mib) * MIB]) }.map(|()| address)
}

pub fn run(cuda: &Cuda, mib: u32) -> Result<()> {
    let address = take(cuda, mib.max(1))?;
    let data =
        |cell: u32| std::array::from_fn::<u32, 256, _>(|at| std::process::id() ^ (cell << 20) ^ at as u32);
    let bytes = size_of_val(&data(0)) as u64;
    // SAFETY: it is as cuda.h declares it, and both buffers have that size.
    let store = |cell| unsafe { cuda.call("cuMemcpyHtoD_v2", &[address, (&mut data(cell)).word(), bytes]) };
    store(0)?;
    println!("it holds {mib} MiB");
    for (cell, line) in (1..).zip(std::io::stdin().lines()) {
        let (_, began, mut found) = (line?, Instant::now(), [0u32; 256]);
        // SAFETY: as above.
        unsafe { cuda.call("cuMemcpyDtoH_v2", &[(&mut found).word(), address, bytes]) }?;
        ensure!(found == data(cell - 1), "its data has changed");
        store(cell)?;
        println!("cell {cell} found its data in {:.1} ms", began.elapsed().as_secs_f64() * 1e3);
    }
    Ok(())
}

pub fn time_restore(cuda: &Cuda, mib: u32) -> Result<()> {
    take(cuda, mib)?;
    // SAFETY: these are as cuda.h declares them.
    let step =
        |name| unsafe { cuda.call(&format!("cuCheckpointProcess{name}"), &[std::process::id().into(), 0]) };
    ["Lock", "Checkpoint"].into_iter().try_for_each(step)?;
    let began = Instant::now();
    ["Restore", "Unlock"].into_iter().try_for_each(step)?;
    println!("{:.1}", began.elapsed().as_secs_f64() * 1e3);
    Ok(())
}

pub fn time_calls(cuda: &Cuda, count: u32) -> Result<()> {
    // SAFETY: it is as cuda.h declares it.
    let ask: unsafe extern "C" fn(&mut i32) -> u32 = unsafe { cuda.function("cuCtxGetDevice") }?;
    let began = Instant::now();
    // SAFETY: as above.
    ensure!((0..count).all(|_| unsafe { ask(&mut 0) } == 0), "cuCtxGetDevice failed");
    println!("{:.1}", began.elapsed().as_nanos() as f64 / f64::from(count.max(1)));
    Ok(())
}
