//! The agent's side of a loan: dividing one card's unbooked memory among the pods that may borrow it.
//!
//! It also puts new sizes in force, since a size is the part of a grant that is never taken back. All sizes are in bytes.

mod suspending;

use alloc::vec::Vec;

pub use self::suspending::Rest;
use self::suspending::Sleepy;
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
    /// Reads afresh what the pod has on the card.
    pub held: &'a dyn Fn() -> u64,
    /// What it has asked to hold in all.
    pub asked: Option<u64>,
    /// Whether it has not asked for a while, and so is to give back what it does not use.
    pub is_quiet: bool,
    pub rest: Rest,
}

/// What is left to do after a round. Pods are named by their positions.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Round {
    /// Whether only an eviction can free the memory that a booking or an overdue sleeper needs.
    pub is_recalled: bool,
    /// The pod to suspend next, and for how many seconds it must have been idle.
    pub suspend: Option<(usize, u32)>,
    /// The pods whose questions stay open until others have been suspended.
    pub postponed: Vec<usize>,
    /// The pods that have been called, and have no room to wake.
    pub waiting: Vec<usize>,
    /// The one of those for which loans are recalled. It goes itself if others' loans would not be enough.
    pub overdue: Option<usize>,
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

    /// What it must be granted for its called processes to wake.
    pub fn to_wake(&self) -> Option<u64> {
        let most = self.limit().max(self.grant.slept_with());
        (self.rest.called > 0).then(|| (self.held)().saturating_add(self.rest.called).min(most))
    }

    /// By how much its loan would grow.
    fn more_for(&self, total: u64) -> u64 {
        total.saturating_sub(self.grant.granted().max(self.terms.booked))
    }

    /// Takes back what is unused, down to `least`.
    fn trim(&self, least: u64) {
        self.grant.lower(least.max(self.size()), self.held);
    }

    /// A share is never shrunk below what is in use, so it shrinks all the way or not at all.
    fn shrink(&self) {
        let Terms { size, new_size, .. } = self.terms;
        if new_size < size && (self.held)().saturating_add(self.rest.asleep) <= new_size {
            self.grant.lower(new_size, self.held);
        }
        self.grant.raise(self.size());
    }
}

/// Of the pods that want memory, the earlier in `pods` get it first.
pub fn lend(pods: &[Borrower<'_>], Spare { unbooked, lendable }: Spare) -> Round {
    let lent = || pods.iter().map(Borrower::loan).sum::<u64>();
    for pod in pods {
        pod.shrink();
        pod.trim(pod.limit().max(pod.to_wake().unwrap_or(0)));
        if pod.is_quiet && pod.asked.is_none() && pod.to_wake().is_none() {
            pod.trim((pod.held)().checked_next_multiple_of(STEP).unwrap_or(u64::MAX));
        }
    }
    if lent() > lendable {
        pods.iter().for_each(|pod| pod.trim(0));
    }
    let debt = lent().saturating_sub(unbooked);
    let mut round = Round::default();
    if debt > 0 {
        let sleepy = Sleepy::for_a_booking(pods);
        (round.is_recalled, round.suspend) = (sleepy.loans() == 0, sleepy.next(debt));
        let is_short = |pod: &Borrower<'_>| pod.to_wake() > Some(pod.grant.granted());
        round.waiting.extend((0..pods.len()).filter(|at| is_short(&pods[*at])));
    } else {
        for pod in pods.iter().filter(|pod| pod.terms.new_size > pod.terms.size) {
            pod.grant.raise(pod.terms.new_size);
        }
        serve(pods, lendable, &mut round);
    }

    let in_use: u64 = pods.iter().map(|pod| pod.loan() - pod.unused_loan()).sum();
    let sleepy = Sleepy::idle(pods);
    for (at, pod) in pods.iter().enumerate() {
        let kept = pod.grant.granted() - pod.unused_loan();
        let could_get = lendable.saturating_sub(in_use.saturating_sub(sleepy.in_use_but(at)));
        pod.grant.publish(pod.limit(), kept + if round.waiting.is_empty() { could_get } else { 0 });
    }
    round
}

/// Sleepers that have been called come before new loans, and one that cannot wake yet stops those.
fn serve(pods: &[Borrower<'_>], lendable: u64, round: &mut Round) {
    let left = || lendable.saturating_sub(pods.iter().map(Borrower::loan).sum());
    let wakes = pods.iter().enumerate().filter_map(|(at, pod)| Some((at, pod.to_wake()?, true)));
    let asks = pods
        .iter()
        .enumerate()
        .filter_map(|(at, pod)| Some((at, pod.asked.filter(|it| *it <= pod.limit())?, false)));
    // What the suspensions that are planned will free for the earlier pods.
    let (mut promised, mut is_stopped) = (0, false);
    for (at, total, is_wake) in wakes.chain(asks) {
        let pod = &pods[at];
        let lack = || (promised + pod.more_for(total)).saturating_sub(left());
        if is_stopped && !is_wake {
            continue;
        }
        if lack() > 0 {
            for it in pods {
                // A pod that was answered a moment ago has not yet taken its memory.
                let answered = [it.asked, it.to_wake()].into_iter().flatten();
                it.trim(answered.filter(|total| *total <= it.grant.granted()).max().unwrap_or(0));
            }
        }
        if pod.more_for(total) == 0 || lack() == 0 {
            let most = pod.grant.granted() + left().saturating_sub(promised);
            pod.grant.raise(total.next_multiple_of(STEP).min(most).min(pod.limit()).max(total));
            continue;
        }
        let is_overdue = is_wake && pod.rest.is_overdue;
        let sleepy = if is_overdue { Sleepy::for_an_overdue_sleeper(pods) } else { Sleepy::idle(pods) };
        let could_ever = total.saturating_sub(pod.terms.booked) <= lendable;
        let can_make_room = lack() <= sleepy.loans() || (is_overdue && could_ever && sleepy.loans() > 0);
        round.waiting.extend(is_wake.then_some(at));
        if can_make_room {
            round.suspend = round.suspend.or(sleepy.next(lack()));
            round.postponed.extend((!is_wake).then_some(at));
            promised += pod.more_for(total);
        } else {
            is_stopped |= is_wake && could_ever;
            round.overdue = round.overdue.or(is_overdue.then_some(at));
            round.is_recalled |= is_overdue;
        }
    }
}
