//! The subcommands of `cargo dev`.

pub mod chaos;
pub mod demo;
pub mod standing;
pub mod test;
