//! Choosing the borrower to suspend.

use alloc::vec::Vec;

use super::Borrower;

/// How a borrower sleeps. The default is for one that cannot.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rest {
    /// The bytes that its sleeping processes had on the card, and the part of them for which a call waits.
    pub asleep: u64,
    pub called: u64,
    /// That call has waited for so long that borrowers must make way though they are at work.
    pub is_overdue: bool,
    /// The seconds since its latest CUDA call, if nothing else keeps it from being suspended.
    pub idle_seconds: Option<u64>,
    pub suspend_after_seconds: u32,
    /// Since it last woke.
    pub awake_seconds: u64,
    /// It has been told to suspend itself, and is not yet done.
    pub is_leaving: bool,
}

/// A pod that has woken is displaced for another sleeper only after it has had a turn this long.
const TURN_SECONDS: u64 = 600;

/// The pods whose loans can be had without an eviction, each with its position.
pub(super) struct Sleepy<'a> {
    pods: Vec<(usize, &'a Borrower<'a>)>,
    /// For how long one that is not idle must have been awake before it goes.
    turn_seconds: u64,
}

impl Borrower<'_> {
    fn is_idle(&self) -> bool {
        self.asked.is_none() && self.rest.idle_seconds >= Some(self.rest.suspend_after_seconds.into())
    }
}

impl<'a> Sleepy<'a> {
    /// Those that have been idle for as long as their namespace says.
    pub fn idle(pods: &'a [Borrower<'a>]) -> Self {
        let mut all = Self::for_a_booking(pods);
        all.pods.retain(|(_, pod)| pod.is_idle() || pod.rest.is_leaving);
        all
    }

    /// Also those that are at work, which would otherwise be evicted.
    pub fn for_a_booking(pods: &'a [Borrower<'a>]) -> Self {
        let can_go = |(_, pod): &(_, &Borrower<'_>)| {
            let waits_itself = pod.to_wake() > Some(pod.grant.granted());
            (pod.rest.idle_seconds.is_some() || pod.rest.is_leaving) && !waits_itself && pod.loan() > 0
        };
        Self { pods: pods.iter().enumerate().filter(can_go).collect(), turn_seconds: 1 }
    }

    pub fn for_an_overdue_sleeper(pods: &'a [Borrower<'a>]) -> Self {
        Self { turn_seconds: TURN_SECONDS, ..Self::for_a_booking(pods) }
    }

    pub fn loans(&self) -> u64 {
        self.pods.iter().map(|(_, pod)| pod.loan()).sum()
    }

    /// The part of the loans that is in use, apart from one pod's.
    pub fn in_use_but(&self, own: usize) -> u64 {
        self.pods.iter().filter(|(at, _)| *at != own).map(|(_, pod)| pod.loan() - pod.unused_loan()).sum()
    }

    /// An idle one if there is one, then one that is enough by itself, and then the longest idle. It comes with the idleness
    /// for its order. `None` while another is leaving.
    pub fn next(&self, lack: u64) -> Option<(usize, u32)> {
        let ready = self.pods.iter().filter(|(_, pod)| {
            pod.rest.is_leaving || pod.is_idle() || pod.rest.awake_seconds >= self.turn_seconds
        });
        let (at, pod) = ready.max_by_key(|(_, pod)| {
            (pod.rest.is_leaving, pod.is_idle(), pod.loan() >= lack, pod.rest.idle_seconds)
        })?;
        (!pod.rest.is_leaving)
            .then_some((*at, if pod.is_idle() { pod.rest.suspend_after_seconds } else { 0 }))
    }
}
