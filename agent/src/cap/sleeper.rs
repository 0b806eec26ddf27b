//! Following one pod that may be suspended: its order, and its wait to wake. The pod's own files hold all that matters, so a
//! new agent only starts these clocks again.

use std::time::{Duration, Instant};

use vramshare_cap::{Sleep, lending::Rest, sleep::History};
use vramshare_shared::{
    Mib,
    api::{Reservation, Suspension},
};

use crate::{decide::suspension, host::cap_files::Page, state::State};

/// For a pod to agree to an order, which a stopped process never does, and then to carry it out.
const TO_AGREE: Duration = Duration::from_secs(10);
const TO_LEAVE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Sleeper {
    ordered_at: Option<Instant>,
    /// After an order that came to nothing.
    spared_until: Option<Instant>,
    pub called_at: Option<Instant>,
    /// The latest look that showed it asleep or waking.
    slept_at: Option<Instant>,
    /// How many times in a row it has been suspended at work.
    displacements: u32,
}

/// What one look at the pod shows.
#[derive(Default)]
pub struct Seen {
    pub rest: Rest,
    pub suspension: Suspension,
    pub waking_ms: u64,
}

impl Sleeper {
    pub fn look(&mut self, state: &State, held: &Reservation, page: &Page) -> Seen {
        let Some((pod, words)) = page.may_sleep().then(|| page.look(0)).flatten() else {
            let unsuspendable = suspension::obstacle(state, held, None);
            return Seen {
                suspension: Suspension { unsuspendable, ..Default::default() },
                ..Default::default()
            };
        };
        let (grant, table, now) = (page.grant(), Sleep(&words), Instant::now());
        let after = held.stretch.suspend_after_seconds;
        if let Some(order) = grant.order() {
            let (decision, age) = (table.decision(order), now - *self.ordered_at.get_or_insert(now));
            let is_done = decision == Some(true) && !pod.is_leaving;
            let has_failed = !is_done && decision.map_or(age > TO_AGREE, |goes| !goes || age > TO_LEAVE);
            if is_done {
                self.displacements =
                    if order.idle_seconds == 0 { self.displacements.saturating_add(1) } else { 0 };
            }
            if is_done || has_failed {
                grant.withdraw_order();
                self.ordered_at = None;
                self.spared_until =
                    has_failed.then(|| now + TO_AGREE.max(Duration::from_secs(after.unwrap_or(0).into())));
            }
        }
        self.called_at = (pod.called > 0).then(|| self.called_at.unwrap_or(now));
        if pod.is_restoring || pod.called > 0 || (pod.asleep > 0 && pod.on_card == 0) {
            self.slept_at = Some(now);
        }
        let longest_wait = Duration::from_secs(60 * Suspension::longest_wait(self.displacements));

        let unsuspendable = suspension::obstacle(state, held, Some(pod.obstacle));
        let can_go = after.is_some() && unsuspendable.is_none() && self.spared_until < Some(now);
        // The allowance comes off the pod's bytes once, wherever they are.
        let spare_allowance = page.allowance.saturating_sub(pod.on_card);
        let rest = Rest {
            asleep: pod.asleep.saturating_sub(spare_allowance),
            called: pod.called.saturating_sub(spare_allowance),
            is_overdue: self.called_at.is_some_and(|at| now - at >= longest_wait),
            idle_seconds: can_go.then_some(pod.idle_seconds),
            suspend_after_seconds: after.unwrap_or(u32::MAX),
            awake_seconds: self.slept_at.map_or(u64::MAX, |at| (now - at).as_secs()),
            is_leaving: grant.order().is_some(),
        };
        let History { suspensions, wakes, last_wake_ms, all_wakes_ms } = table.history();
        // The ledger's schema has signed numbers, and a pod can write anything.
        let small = |number: u64| number.min(i32::MAX as u64) as u32;
        let suspension = Suspension {
            suspended_mib: Mib::new(small(pod.asleep.div_ceil(1 << 20)).into()),
            unsuspendable,
            // It is counted once its size is known.
            suspensions: small(suspensions.saturating_sub(
                (pod.is_leaving && grant.order().is_some_and(|it| table.decision(it) == Some(true))).into(),
            )),
            wakes: small(wakes),
            last_wake_ms: small(last_wake_ms),
            ..Default::default()
        };
        Seen { rest, suspension, waking_ms: all_wakes_ms }
    }
}
