//! What the policies rank by.

use crate::{api::Request, ledger::Room};

/// Lower is better; each number breaks the ties of the one before.
pub(super) type Cost = [i64; 5];

/// The MiB that the request would leave on one card.
pub(super) fn leftover(room: Room, request: &Request) -> i64 {
    (room.free - request.amount.on(room.capacity)).get() as i64
}

/// The MiB that are free on all of a node's cards.
pub(super) fn free_on(rooms: &[Room]) -> i64 {
    rooms.iter().map(|room| room.free.get() as i64).sum()
}
