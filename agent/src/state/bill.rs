//! What each namespace has had of this node's cards over time, for chargeback.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use vramshare_shared::{
    Mib,
    api::{Card, Reservation},
    price::Price,
    usage::CardUsage,
};

use super::loan_in_use;

/// An account is forgotten this long after its last pod here, by when every scraper has its totals.
const KEPT: SignedDuration = SignedDuration::from_hours(1);
/// In place of the labels of the pods for which no account is left.
const OTHERS: &str = "(other)";

#[derive(clap::Args, Clone, Debug, Default)]
pub struct BillOptions {
    /// What one card of a model costs for an hour, as in A100=3.20.
    #[arg(long = "price", value_name = "MODEL=PRICE")]
    pub prices: Vec<Price>,
    /// The pod labels by which the bill is divided, beside the namespace and the model.
    #[arg(long, value_delimiter = ',')]
    pub bill_labels: Vec<String>,
    /// How many combinations of those this node tells apart.
    #[arg(long, default_value_t = 200)]
    pub max_accounts: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Account {
    pub namespace: String,
    pub model: String,
    /// The values of [`BillOptions::bill_labels`].
    pub labels: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub booked_gib_hours: f64,
    pub used_gib_hours: f64,
    pub borrowed_gib_hours: f64,
    /// In hours of a whole card's time, as is the next.
    pub booked_compute_hours: f64,
    pub used_compute_hours: f64,
    /// `None` where the model has no price.
    pub cost: Option<f64>,
}

/// What one started pod has of one card now.
pub struct Item<'a> {
    pub held: &'a Reservation,
    pub card: &'a Card,
    pub labels: &'a [String],
    pub usage: Option<&'a CardUsage>,
}

#[derive(Default)]
pub struct Bill {
    counted_until: Option<Timestamp>,
    /// Each with when it last had a pod.
    accounts: BTreeMap<Account, (Totals, Timestamp)>,
}

impl Bill {
    /// Counts the time since the last call.
    pub fn count<'a>(
        &mut self,
        options: &BillOptions,
        items: impl Iterator<Item = Item<'a>>,
        now: Timestamp,
    ) {
        let since = self.counted_until.replace(now).unwrap_or(now);
        self.accounts.retain(|_, (_, at)| now.duration_since(*at) < KEPT);
        for item in items {
            let mut labels = item.labels.to_vec();
            labels.resize(options.bill_labels.len(), String::new());
            let mut account =
                Account { namespace: item.held.namespace.clone(), model: item.card.model.clone(), labels };
            if self.accounts.len() >= options.max_accounts && !self.accounts.contains_key(&account) {
                account.labels.fill(OTHERS.into());
            }
            let (totals, at) = self.accounts.entry(account).or_default();
            *at = now;
            let hours = now.duration_since(since.max(item.held.at.0)).as_secs_f64().max(0.0) / 3600.0;
            totals.add(&item, hours, Price::of(&options.prices, item.card.physical_model()));
        }
    }

    pub fn accounts(&self) -> impl Iterator<Item = (&Account, &Totals)> {
        self.accounts.iter().map(|(account, (totals, _))| (account, totals))
    }
}

impl Totals {
    /// A pod pays for the part of the card that it keeps from others: of the memory or of the time, whichever is larger.
    fn add(&mut self, &Item { held, card, usage, .. }: &Item<'_>, hours: f64, price: Option<f64>) {
        let (gib, uid) = (|size: Mib| size.get() as f64 / 1024.0, held.uid().unwrap_or_default());
        let booked = gib(held.on(&card.uuid));
        let borrowed = gib(usage.map_or(Mib::ZERO, |usage| loan_in_use(held, &card.uuid, usage)));
        let busy = usage.and_then(|usage| usage.activity.get(uid)).map_or(0, |activity| activity.utilization);
        let guarantee = held.compute.booked().percent() / 100.0;
        self.booked_gib_hours += hours * booked;
        self.used_gib_hours +=
            hours * gib(usage.and_then(|usage| usage.user(uid)?.used_mib).unwrap_or_default());
        self.borrowed_gib_hours += hours * borrowed;
        self.booked_compute_hours += hours * guarantee;
        self.used_compute_hours += hours * f64::from(busy) / 100.0;
        let part = if held.exclusive {
            1.0
        } else {
            ((booked + borrowed) / gib(card.capacity_mib)).clamp(guarantee, 1.0)
        };
        let part = part * card.slice.as_ref().map_or(1.0, |slice| slice.part.percent() / 100.0);
        self.cost = price.map(|price| self.cost.unwrap_or(0.0) + hours * part * price);
    }
}

#[cfg(test)]
mod tests {
    use vramshare_shared::Fraction;

    use super::*;
    use crate::decide::testing::started;

    /// Each pod's `user` label, on a card of 16 GiB that costs 2 an hour, at each of these minutes.
    fn bill(pods: &[(&Reservation, &str)], minutes: &[(i64, bool)]) -> Vec<(String, Totals)> {
        let prices = ["A100=9", "Tesla T4=2", "T4=5"].map(|price| price.parse().unwrap()).into();
        let options = BillOptions { prices, bill_labels: vec!["user".into()], max_accounts: 2 };
        let uuid = pods[0].0.cards.keys().next().unwrap().clone();
        let card = Card { uuid, model: "Tesla T4".into(), capacity_mib: Mib::gib(16), ..Default::default() };
        let (pods, mut bill) =
            (Vec::from_iter(pods.iter().map(|(held, user)| (*held, [user.to_string()]))), Bill::default());
        for (minute, run) in minutes {
            let items = pods.iter().filter(|_| *run).map(|(held, labels)| Item {
                held,
                card: &card,
                labels,
                usage: None,
            });
            bill.count(&options, items, pods[0].0.at.0 + SignedDuration::from_mins(*minute));
        }
        bill.accounts().map(|(account, totals)| (account.labels.concat(), *totals)).collect()
    }

    #[test]
    fn half_a_card_for_half_an_hour_costs_a_quarter_of_its_price_and_stays_so_for_a_while() {
        let (held, minutes) = (started("p", 0, 8), [(0, true), (30, true), (60, false), (95, false)]);
        let totals = Totals { booked_gib_hours: 4.0, cost: Some(0.5), ..Default::default() };
        assert_eq!(bill(&[(&held, "ada")], &minutes[..3]), [("ada".into(), totals)]);
        assert_eq!(bill(&[(&held, "ada")], &minutes), []);
    }

    #[test]
    fn a_guarantee_of_the_whole_cards_time_costs_the_whole_card() {
        let mut held = started("p", 0, 1);
        held.compute.guarantee = Some(Fraction::ONE);
        let totals = bill(&[(&held, "")], &[(0, true), (30, true)])[0].1;
        assert_eq!((totals.cost, totals.booked_compute_hours), (Some(1.0), 0.5));
    }

    #[test]
    fn beyond_the_bound_users_are_billed_together_and_nothing_is_lost() {
        let held = started("p", 0, 2);
        let accounts = bill(&["a", "b", "c", "d"].map(|user| (&held, user)), &[(0, true), (30, true)]);
        let booked =
            Vec::from_iter(accounts.iter().map(|(user, totals)| (user.as_str(), totals.booked_gib_hours)));
        assert_eq!(booked, [(OTHERS, 2.0), ("a", 1.0), ("b", 1.0)]);
    }
}
