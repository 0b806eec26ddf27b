//! Decisions about one node's ledger: what room it has, and whose reservation starts or is released.
//!
//! Every write is a compare-and-swap on `resourceVersion`, so etcd arbitrates between the writers and there is no
//! lock to leak. The webhook adds reservations and may drop those that have not started; the agent owns the cards
//! and every started reservation.

mod aliyun;
mod fit;
mod loans;
mod offenders;
mod release;
mod room;
mod start;
mod summary;

pub use self::{
    aliyun::MAX_ALIYUN_DEVICES,
    fit::{Placement, Shortfall, best_linked, choose_cards, fitting, links},
    release::{EndedPod, Ending},
    room::{Portion, Room},
    start::{Arrival, Started},
};
