//! What each namespace has had booked, or has borrowed, on this node over time, for chargeback.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use vramshare_shared::{Mib, api::Reservation};

/// A namespace is forgotten this long after its last pod here, by when every scraper has its total.
const KEPT: SignedDuration = SignedDuration::from_hours(1);

#[derive(Default)]
pub struct GibHours {
    counted_until: Option<Timestamp>,
    /// Each with when it last grew.
    by_namespace: BTreeMap<String, (f64, Timestamp)>,
}

impl GibHours {
    /// Counts the time since the last call for the reservations that are started now.
    pub fn count(&mut self, started: &[&Reservation], size: impl Fn(&Reservation) -> Mib, now: Timestamp) {
        let since = self.counted_until.replace(now).unwrap_or(now);
        for (held, size) in started
            .iter()
            .map(|held| (held, size(held)))
            .filter(|(held, size)| !size.is_zero() || held.stretch.limit_mib.is_some())
        {
            let hours = now.duration_since(since.max(held.at.0)).as_secs_f64().max(0.0) / 3600.0;
            let (total, grown_at) = self.by_namespace.entry(held.namespace.clone()).or_default();
            (*total, *grown_at) = (*total + hours * size.get() as f64 / 1024.0, now);
        }
        self.by_namespace.retain(|_, (_, grown_at)| now.duration_since(*grown_at) < KEPT);
    }

    pub fn totals(&self) -> impl Iterator<Item = (&str, f64)> {
        self.by_namespace.iter().map(|(namespace, (total, _))| (namespace.as_str(), *total))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decide::testing::started;

    #[test]
    fn eight_gib_for_half_an_hour_are_four_gib_hours_and_stay_so_for_a_while() {
        let (held, mut hours) = (started("p", 0, 8), GibHours::default());
        let totals = [(0, true), (30, true), (60, false), (95, false)].map(|(minute, runs)| {
            hours.count(
                &Vec::from_iter(runs.then_some(&held)),
                Reservation::total,
                held.at.0 + SignedDuration::from_mins(minute),
            );
            hours.totals().map(|(_, total)| total).next()
        });
        assert_eq!(totals, [Some(0.0), Some(4.0), Some(4.0), None]);
    }
}
