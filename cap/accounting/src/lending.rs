//! The agent's side of a loan: dividing one card's unbooked memory among the pods that may borrow it.
//!
//! It also puts new sizes in force, since a size is the part of a grant that is never taken back. All sizes are in bytes.

use crate::grant::CardGrant;

/// Loans grow by this much, so that few allocations wait.
pub const STEP: u64 = 256 << 20;

/// What the ledger says of one pod on the card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    pub size: u64,
    /// It differs from the size while the pod is being resized.
    pub new_size: u64,
    pub limit: u64,
    /// What no other pod can book. Whatever it is granted beyond that is a loan.
    pub booked: u64,
}

/// What the ledger says of the card.
#[derive(Clone, Copy, Debug)]
pub struct Spare {
    pub unbooked: u64,
    /// The part of that which may be lent.
    pub lendable: u64,
}

pub struct Borrower<'a> {
    pub terms: Terms,
    pub grant: CardGrant<'a>,
    /// Reads the pod's table afresh.
    pub held: &'a dyn Fn() -> u64,
    /// What it has asked to hold in all.
    pub asked: Option<u64>,
    /// Whether it has not asked for a while, and so is to give back what it does not use.
    pub is_quiet: bool,
}

impl Borrower<'_> {
    /// The size that is in force once [`lend`] has returned.
    pub fn size(&self) -> u64 {
        let (Terms { size, new_size, .. }, granted) = (self.terms, self.grant.granted());
        let is_reached = if new_size < size { granted <= new_size } else { granted >= new_size };
        if is_reached { new_size } else { size }
    }

    fn limit(&self) -> u64 {
        self.terms.limit.max(self.size())
    }

    fn loan(&self) -> u64 {
        self.grant.granted().saturating_sub(self.terms.booked)
    }

    fn unused_loan(&self) -> u64 {
        if self.loan() == 0 { 0 } else { self.loan().min(self.grant.granted().saturating_sub((self.held)())) }
    }

    /// Takes back what is unused, down to `least`.
    fn trim(&self, least: u64) {
        self.grant.lower(least.max(self.size()), self.held);
    }

    /// A share is never shrunk below what is in use, so it shrinks all the way or not at all.
    fn shrink(&self) {
        let Terms { size, new_size, .. } = self.terms;
        if new_size < size && (self.held)() <= new_size {
            self.grant.lower(new_size, self.held);
        }
        self.grant.raise(self.size());
    }
}

/// Returns whether loans that are in use keep memory from a booking.
pub fn lend(pods: &[Borrower<'_>], Spare { unbooked, lendable }: Spare) -> bool {
    let lent = || pods.iter().map(Borrower::loan).sum::<u64>();
    let left = || lendable.saturating_sub(lent());
    for pod in pods {
        pod.shrink();
        pod.trim(pod.limit());
        if pod.is_quiet && pod.asked.is_none() {
            pod.trim((pod.held)().checked_next_multiple_of(STEP).unwrap_or(u64::MAX));
        }
    }
    if lent() > lendable {
        pods.iter().for_each(|pod| pod.trim(0));
    }
    let is_recalled = lent() > unbooked;
    for pod in pods.iter().filter(|pod| !is_recalled && pod.terms.new_size > pod.terms.size) {
        pod.grant.raise(pod.terms.new_size);
    }

    for (pod, asked) in pods.iter().filter_map(|pod| Some((pod, pod.asked.filter(|it| *it <= pod.limit())?)))
    {
        let most = || pod.grant.granted() + left();
        if asked > most() {
            // A pod that was answered a moment ago has not yet taken its memory.
            pods.iter()
                .for_each(|it| it.trim(it.asked.filter(|asked| *asked <= it.grant.granted()).unwrap_or(0)));
        }
        if asked <= most() {
            pod.grant.raise(asked.next_multiple_of(STEP).min(most()).min(pod.limit()));
        }
    }

    let in_use: u64 = pods.iter().map(|pod| pod.loan() - pod.unused_loan()).sum();
    for pod in pods {
        let kept = pod.grant.granted() - pod.unused_loan();
        pod.grant.publish(pod.limit(), kept + lendable.saturating_sub(in_use));
    }
    is_recalled
}
