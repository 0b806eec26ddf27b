//! A CUDA program that uses the first card, through the driver's own interface.

#![expect(unsafe_code, reason = "CUDA's interface is C")]

use std::ffi::{c_int, c_uint, c_void};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use libloading::Library;

const OUT_OF_MEMORY: c_uint = 2;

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
}

/// Calls a function of the driver with arguments of the given types, and gives its `CUresult`.
macro_rules! call {
    ($cuda:expr, $name:ident($($argument:expr => $type:ty),*)) => {
        // SAFETY: each use has the types that cuda.h declares, and pointers to live values.
        unsafe {
            let function = $cuda.get::<unsafe extern "C" fn($($type),*) -> c_uint>(stringify!($name).as_bytes())?;
            (stringify!($name), function($($argument),*))
        }
    };
}

fn check((function, result): (&str, c_uint)) -> Result<()> {
    if result == OUT_OF_MEMORY {
        eprintln!("out of memory");
        std::process::exit(2);
    }
    ensure!(result == 0, "{function} failed with CUDA error {result}");
    Ok(())
}

fn main() -> Result<()> {
    let command = Command::parse();
    // SAFETY: it is the driver's library, whose initialisers are sound.
    let cuda = unsafe { Library::new("libcuda.so.1") }
        .context("cannot load libcuda.so.1; install NVIDIA's driver")?;
    // Unloading the driver under its own threads can crash.
    let cuda = std::mem::ManuallyDrop::new(cuda);
    let (mut card, mut context, mut uuid) = (0, std::ptr::null_mut(), [0u8; 16]);
    check(call!(cuda, cuInit(0 => c_uint)))?;
    check(call!(cuda, cuDeviceGet(&mut card => *mut c_int, 0 => c_int)))?;
    check(call!(cuda, cuDeviceGetUuid(&mut uuid => *mut [u8; 16], card => c_int)))?;
    check(call!(cuda, cuDevicePrimaryCtxRetain(&mut context => *mut *mut c_void, card => c_int)))?;
    check(call!(cuda, cuCtxSetCurrent(context => *mut c_void)))?;
    match command {
        Command::Info => {
            let (mut free, mut total) = (0, 0);
            check(call!(cuda, cuMemGetInfo_v2(&mut free => *mut usize, &mut total => *mut usize)))?;
            println!("total {} MiB, free {} MiB", total >> 20, free >> 20);
        }
        Command::Memory { mib, hold } => {
            let mut address = 0;
            check(call!(cuda, cuMemAlloc_v2(&mut address => *mut u64, (mib as usize) << 20 => usize)))?;
            let hex = format!("{:032x}", u128::from_be_bytes(uuid));
            let uuid =
                format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-"));
            println!("{}", serde_json::json!({"pid": std::process::id(), "uuid": uuid, "mib": mib}));
            std::thread::sleep(Duration::from_secs(hold));
        }
    }
    Ok(())
}
