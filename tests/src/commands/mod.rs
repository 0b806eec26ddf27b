//! The subcommands of `cargo dev`.

pub mod standing;
pub mod test;
