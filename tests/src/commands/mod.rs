//! The subcommands of `cargo dev`.

pub mod bench;
pub mod chaos;
pub mod demo;
pub mod hardware;
pub mod standing;
pub mod test;
