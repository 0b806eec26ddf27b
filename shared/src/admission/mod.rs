//! Admission, from the pod that was sent to the pod that is stored.
//!
//! 1. [`Proposal::read`] strips what an earlier admission left in the pod, and reads its request.
//! 2. [`Admission::step`] vets it, decides, and asks the caller for each read or write of a ledger.
//! 3. [`Admission::answer`] writes the decision into the pod.
//!
//! A pod that asks for no share only passes through [`admit_without_share`].
//!
//! Later, [`keep_decision`] sees to updates of the pod.

mod borrowing;
mod builds;
mod cautions;
mod charge;
mod decide;
mod enforcement;
mod isolation;
mod limits;
mod no_share;
mod other_queues;
mod preempting;
mod proposal;
mod rewrite;
#[cfg(test)]
mod rewrite_tests;
mod steps;
pub mod strip;
mod undoing;
mod updates;
mod vet;

pub use self::{
    borrowing::vet_resize,
    builds::smallest_matching,
    cautions::warn_of_spelling,
    charge::{charge, charge_of},
    decide::{Decision, decide},
    limits::misses_shares,
    no_share::admit_without_share,
    preempting::{surge, warn_of_preemption},
    proposal::{Proposal, deny_if_sharing},
    steps::{Admission, Admitted, Booking, Step},
    updates::{keep_decision, warn_of_new_request},
    vet::vet,
};
