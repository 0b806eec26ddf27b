//! The checks for a machine with a real card. Their scripts are in `tests/hardware`.

pub mod folder;
pub mod pieces;
pub mod product;
pub mod table;
