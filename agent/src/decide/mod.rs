//! The agent's decisions: pure functions of its [state](crate::state).
//!
//! For one Allocate call: [`identify`] finds the pod, [`start`] books its cards and says when the kubelet may go on,
//! [`container`] finds the container, and [`variables`] and [`handover`] make the answer. Every write of the ledger
//! begins with [`repair`].

pub mod announce;
pub mod cap;
pub mod compute;
pub mod container;
pub mod devices;
pub mod handover;
pub mod identify;
pub mod loans;
pub mod overuse;
pub mod proof;
pub mod release;
pub mod repair;
pub mod start;
pub mod suspension;
#[cfg(test)]
pub mod testing;
pub mod usage;
pub mod variables;
