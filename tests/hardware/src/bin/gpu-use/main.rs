//! A CUDA program that uses the first card, through the driver's own interface.

#![expect(unsafe_code, reason = "CUDA's interface is C")]

mod busy;
mod notebook;
mod serve;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use vramshare_probe::{Argument, Cuda, MIB, is_out_of_memory, rounds};

/// Use the first CUDA card
#[derive(Parser)]
enum Command {
    /// Print its total and free MiB
    Info,
    /// Take memory, and print the PID, the card and the size as JSON; exit with 2 when out of memory
    Memory {
        mib: u32,
        /// Keep the memory for this long
        #[arg(long, value_name = "SECONDS", default_value_t = 0)]
        hold: u64,
    },
    /// Take memory again and again, and print the nanoseconds of each allocation as JSON
    Steps { mib: u32, count: u32 },
    /// Keep it busy; print the percentage of its time that this program gets in each second, and last that of the whole run
    Busy(busy::Options),
    /// Answer one request after another; print the milliseconds of the median and the 99th percentile, and the percentage of its time
    Serve(serve::Options),
    /// Print the seconds of one round of the kernel that `busy` runs
    Round,
    /// Launch empty kernels, and print the mean nanoseconds of one launch
    Launches { count: u32 },
    /// Make CUDA's cheapest call, and print the mean nanoseconds of one
    Calls { count: u32 },
    /// Take memory and put data there; for each line of input, check and change the data
    Notebook { mib: u32 },
    /// Take memory, have the driver checkpoint this process, and print the milliseconds of the restore
    Restore { mib: u32 },
}

fn main() -> Result<ExitCode> {
    match run(Command::parse()) {
        Err(error) if is_out_of_memory(&error) => {
            eprintln!("out of memory");
            Ok(ExitCode::from(2))
        }
        result => result.map(|()| ExitCode::SUCCESS),
    }
}

fn run(command: Command) -> Result<()> {
    let cuda = Cuda::start("libcuda.so.1".as_ref())?;
    match command {
        Command::Info => {
            let [free, total, _] = cuda.sizes()?;
            println!("total {} MiB, free {} MiB", total / MIB, free / MIB);
        }
        Command::Memory { mib, hold } => {
            let mut uuid = [0u8; 16];
            // SAFETY: these are as cuda.h declares them.
            unsafe {
                cuda.call("cuDeviceGetUuid", &[(&mut uuid).word(), 0])?;
                cuda.call("cuMemAlloc_v2", &[(&mut 0u64).word(), u64::from(mib) * MIB])?;
            }
            let uuid = vramshare_cap::Uuid(u128::from_be_bytes(uuid)).to_string();
            println!("{}", serde_json::json!({"pid": std::process::id(), "uuid": uuid, "mib": mib}));
            std::thread::sleep(Duration::from_secs(hold));
        }
        Command::Steps { mib, count } => {
            let step = |_| {
                let began = std::time::Instant::now();
                // SAFETY: it is as cuda.h declares it.
                unsafe { cuda.call("cuMemAlloc_v2", &[(&mut 0u64).word(), u64::from(mib) * MIB]) }?;
                Ok(began.elapsed().as_nanos())
            };
            println!("{:?}", (0..count).map(step).collect::<Result<Vec<_>>>()?);
        }
        Command::Busy(options) => busy::run(&cuda, &options)?,
        Command::Serve(options) => serve::run(&cuda, &options)?,
        Command::Calls { count } => notebook::time_calls(&cuda, count)?,
        Command::Notebook { mib } => notebook::run(&cuda, mib)?,
        Command::Restore { mib } => notebook::time_restore(&cuda, mib)?,
        Command::Round => println!("{:e}", rounds::Kernel::load(&cuda)?.time_round()?),
        Command::Launches { count } => {
            let kernel = rounds::Kernel::load(&cuda)?;
            let began = std::time::Instant::now();
            (0..count).try_for_each(|_| kernel.launch(rounds::Call::Plain, 0))?;
            println!("{:.1}", began.elapsed().as_nanos() as f64 / f64::from(count.max(1)));
        }
    }
    Ok(())
}
