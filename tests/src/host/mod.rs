//! What a cluster needs from the host before it starts: fetched programs, built programs and images.

pub mod build;
pub mod cache;
pub mod checkout;
mod debian;
pub mod image;
pub mod libraries;
pub mod prerequisites;
pub mod process;
