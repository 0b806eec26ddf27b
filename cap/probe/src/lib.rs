//! Using a card under the memory cap, and measuring that use from both sides. The hardware checks use it too.

#[expect(unsafe_code, reason = "CUDA's interface is C")]
mod cuda;
mod meter;
mod orders;
pub mod report;
#[expect(unsafe_code, reason = "CUDA's interface is C")]
pub mod rounds;

pub use self::{
    cuda::{Argument, Cuda, Launch, OUT_OF_MEMORY, is_out_of_memory},
    meter::{Meter, Reading, TOLERANCE},
    orders::Orders,
};

pub const MIB: u64 = 1 << 20;

/// This process's whole command, with the loader that it may have been started by.
pub fn own_command() -> std::io::Result<std::process::Command> {
    let line = std::fs::read_to_string("/proc/self/cmdline")?;
    let mut words = line.split_terminator('\0');
    let mut command = std::process::Command::new(words.next().unwrap_or_default());
    command.args(words);
    Ok(command)
}
