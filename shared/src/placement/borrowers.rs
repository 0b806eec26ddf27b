//! Leaving room for the pods that borrow.

use crate::{
    Mib,
    api::Request,
    cluster::{Lending, Offer},
    ledger::Room,
};

/// What a pod costs the borrowers on its cards, itself included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Squeeze {
    /// All of them can still reach their limits at once.
    None,
    /// They keep their loans.
    Limits,
    Loans,
}

impl Squeeze {
    pub const ALL: [Self; 3] = [Self::None, Self::Limits, Self::Loans];

    /// The offer, with only the room that the request can have at this cost.
    pub fn narrow(self, offer: &Offer, request: &Request, limit: Option<Mib>) -> Offer {
        let narrow = |(at, room): (usize, &Room)| {
            let Lending { borrowed, reach } = offer.lending.get(at).copied().unwrap_or_default();
            let own = limit.unwrap_or_default().min(room.capacity) - request.amount.on(room.capacity);
            let kept = match self {
                Self::None => borrowed.max(reach) + own,
                Self::Limits => borrowed,
                Self::Loans => Mib::ZERO,
            };
            let fits = Room { free: room.free - kept, ..*room }.fits(request);
            if fits { *room } else { room.closed() }
        };
        Offer { rooms: offer.rooms.iter().enumerate().map(narrow).collect(), ..offer.clone() }
    }
}
