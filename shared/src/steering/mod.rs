//! The protocol that takes a pod from its reservation to its node, with the stock scheduler and kubelet.
//!
//! The ledger is the only allocator. A pod's [affinity](crate::api::affinity) matches a node only while it has a
//! reservation there: by the reserved term that admission wrote, or by an invitation that the reconciler puts on the Node.
//!
//! ```text
//!  admission ──► Unseen ──► Reserved ─────────────┐
//!      │                       │                  ▼
//!      └──► Waiting ──► Held ──┼──► Invited ──► Bound ──► Ended
//!              ▲         │     │       │
//!              └──── Withdrawing ◄─────┘
//! ```
//!
//! | file | job |
//! | --- | --- |
//! | `state.rs` | Which state a pod is in, by the ledger, the pod and the Node. Nothing stores it. |
//! | `labels.rs` | A Node's labels, as a function of those states. |
//! | `pacing.rs` | Which of a node's pods are invited next. |
//! | `moving.rs` | The step out of each state, for a pod that does not get on. |
//! | `bind.rs`, `arrival.rs` | The webhook's check of the bind, and the agent's check of the start. |
//! | `delay.rs` | What to tell people about a pod that has room and has not started. |
//! | `timing.rs` | Every timer, and so every deadline. |

pub mod arrival;
mod bind;
mod delay;
mod labels;
mod moving;
mod outage;
mod pacing;
mod state;
pub mod timing;

pub use self::{
    bind::{Crowding, ON_THEIR_WAY, deny_binding},
    delay::{Delay, awaited, not_tried},
    labels::labels,
    moving::{Cause, Mover, Setback, Step},
    outage::Outage,
    pacing::pace,
    state::{Hold, State, Steered, steered},
};
