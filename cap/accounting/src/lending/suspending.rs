//! Choosing the borrower to suspend.

use alloc::vec::Vec;

use super::Borrower;

/// How a borrower sleeps. The default is for one that cannot.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rest {
    /// The bytes that its sleeping processes had on the card, and the part of them for which a call waits.
    pub asleep: u64,
    pub called: u64,
    /// That call has waited for so long that others' loans are to be recalled.
    pub is_overdue: bool,
    /// The seconds since its latest CUDA call, if nothing else keeps it from being suspended.
    pub idle_seconds: Option<u64>,
    pub suspend_after_seconds: u32,
    /// It has been told to suspend itself, and is not yet done.
    pub is_leaving: bool,
}

/// The pods whose loans can be had without an eviction, each with its position and the idleness that it needs.
pub(super) struct Sleepy<'a>(Vec<(usize, &'a Borrower<'a>, u32)>);

impl<'a> Sleepy<'a> {
    /// Those that have been idle for as long as their namespace says.
    pub fn idle(pods: &'a [Borrower<'a>]) -> Self {
        Self::of(pods, u32::MAX)
    }

    /// A pod that would otherwise be evicted need only be between two calls.
    pub fn rather_than_evicted(pods: &'a [Borrower<'a>]) -> Self {
        Self::of(pods, 1)
    }

    fn of(pods: &'a [Borrower<'a>], most_seconds: u32) -> Self {
        let all = pods
            .iter()
            .enumerate()
            .map(|(at, pod)| (at, pod, pod.rest.suspend_after_seconds.min(most_seconds)));
        let can_go = |(_, pod, seconds): &(_, &Borrower<'_>, u32)| {
            let is_idle = pod.asked.is_none() && pod.rest.idle_seconds >= Some(u64::from(*seconds));
            (is_idle || pod.rest.is_leaving) && pod.loan() > 0
        };
        Self(all.filter(can_go).collect())
    }

    pub fn loans(&self) -> u64 {
        self.0.iter().map(|(_, pod, _)| pod.loan()).sum()
    }

    /// The part of the loans that is in use, apart from one pod's.
    pub fn in_use_but(&self, own: usize) -> u64 {
        self.0.iter().filter(|(at, ..)| *at != own).map(|(_, pod, _)| pod.loan() - pod.unused_loan()).sum()
    }

    /// One that is enough by itself if there is one, and of those the longest idle. `None` while another is leaving.
    pub fn next(&self, lack: u64) -> Option<(usize, u32)> {
        let rank = |(_, pod, _): &&(_, &Borrower<'_>, _)| {
            let is_due = pod.rest.idle_seconds >= Some(pod.rest.suspend_after_seconds.into());
            (pod.rest.is_leaving, is_due, pod.loan() >= lack, pod.rest.idle_seconds)
        };
        let (at, pod, seconds) = self.0.iter().max_by_key(rank)?;
        (!pod.rest.is_leaving).then_some((*at, *seconds))
    }
}
