//! Pools of GPU nodes that an autoscaler grows and shrinks.
//!
//! No autoscaler knows of cards, or could follow our affinity. So to grow a pool, the waiting pods are [packed](pack) onto
//! imagined nodes, and each card in use there gets a [`Placeholder`] that any autoscaler understands. To shrink it, a
//! node's pods are [moved](Emptying) to other nodes, and the autoscaler finds it empty.

mod emptying;
mod kinds;
mod packing;
mod placeholder;
mod pool;
mod replacement;

pub use self::{
    emptying::{Emptying, Move},
    kinds::{NodeKind, fewest},
    packing::{Packing, pack},
    placeholder::Placeholder,
    pool::{Requirements, Shunned, choose, choose_but},
    replacement::refusal_of_replacement,
};
