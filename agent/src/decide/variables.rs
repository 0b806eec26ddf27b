//! The variables that tell a container its share.

use std::collections::HashMap;

use itertools::Itertools;
use vramshare_shared::{
    Mib, Unit,
    api::{Amount, Card, Reservation},
    names::{aliyun, env},
};

use super::{cap::share_on, handover::Enforced};

/// A framework's CUDA context and kernels come on top of its fraction. On an H100 the context alone takes 518 MiB.
const CONTEXT: Mib = Mib::gib(1);

/// The kubelet lets the pod's own variables override these. Where the cards differ in size, each figure is the one that
/// is safe on all of them.
///
/// Fractions are of the card as the container sees it. Under the cap that is its share or its limit, and they leave room
/// for a context.
pub fn of_share(
    held: &Reservation,
    cards: &[Card],
    share: Amount,
    unit: Unit,
    for_jax: bool,
    Enforced { is_capped, can_stretch, .. }: &Enforced,
) -> HashMap<String, String> {
    let size_on = |card: &Card| share_on(held, card, share);
    let is_capped = *is_capped;
    let seen = |card: &Card| match held.limit_on(card) {
        _ if !is_capped => card.total_mib,
        limit if *can_stretch && limit > held.on(&card.uuid) => limit,
        _ => size_on(card),
    };
    let Some((first, size)) = cards.first().zip(cards.iter().map(size_on).min()) else {
        return HashMap::new();
    };
    let fraction = |less: fn(Mib) -> Mib| {
        let parts = cards
            .iter()
            .map(|card| less(size_on(card)).get().saturating_mul(10_000) / seen(card).get().max(1));
        format!("{:.4}", parts.min().unwrap_or(0).max(1) as f64 / 10_000.0)
    };
    let beside_context = fraction(|size| (size - CONTEXT).max(Mib::new(size.get() / 2)));
    let for_jax = for_jax.then(|| beside_context.clone());
    let variables = [
        (env::UUIDS, cards.iter().map(|card| &card.uuid).join(",")),
        (env::BYTES, size.bytes().to_string()),
        (env::FRACTION, if is_capped { beside_context } else { fraction(|size| size) }),
        (aliyun::IDX, first.minor.to_string()),
        (
            aliyun::DEV,
            if is_capped {
                unit.share(cards.iter().map(seen).min().unwrap_or(size))
            } else {
                unit.count(first.total_mib)
            }
            .to_string(),
        ),
        (aliyun::POD, unit.share(held.on(&first.uuid)).to_string()),
        (aliyun::CONTAINER, unit.share(size).to_string()),
        // TensorFlow otherwise takes nearly all that is free as it starts.
        ("TF_FORCE_GPU_ALLOW_GROWTH", "true".into()),
    ];
    let jax = for_jax.map(|fraction| ("XLA_PYTHON_CLIENT_MEM_FRACTION", fraction));
    variables.into_iter().chain(jax).map(|(name, value)| (name.to_owned(), value)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decide::testing::{gib, started, state};

    fn capped() -> Enforced {
        Enforced { is_capped: true, can_stretch: true, ..Default::default() }
    }

    #[test]
    fn a_borrowers_fraction_of_the_larger_card_still_means_its_request() {
        let (cards, mut held) = (state([]).shared_cards().take(1).cloned().collect_vec(), started("p", 0, 4));
        held.stretch.limit_mib = Some(Mib::gib(14));
        let told = of_share(&held, &cards, gib(4).amount, Unit::GiB, true, &capped());
        assert_eq!(
            [env::BYTES, env::FRACTION, aliyun::DEV].map(|name| &*told[name]),
            ["4294967296", "0.2142", "14"]
        );
    }

    #[test]
    fn a_container_is_told_its_own_share_and_its_pods() {
        let cards = state([]).shared_cards().skip(1).cloned().collect_vec();
        let told =
            of_share(&started("p", 1, 9), &cards, gib(4).amount, Unit::GiB, true, &Enforced::default());
        let names =
            [env::BYTES, env::FRACTION, "XLA_PYTHON_CLIENT_MEM_FRACTION", aliyun::CONTAINER, aliyun::POD];
        assert_eq!(names.map(|name| &*told[name]), ["4294967296", "0.2500", "0.1875", "4", "9"]);
    }

    #[test]
    fn under_the_cap_no_fraction_applies_twice() {
        let cards = state([]).shared_cards().skip(1).cloned().collect_vec();
        let told = of_share(&started("p", 1, 9), &cards, gib(4).amount, Unit::GiB, true, &capped());
        let names =
            [env::BYTES, env::FRACTION, "XLA_PYTHON_CLIENT_MEM_FRACTION", aliyun::CONTAINER, aliyun::DEV];
        assert_eq!(names.map(|name| &*told[name]), ["4294967296", "0.7500", "0.7500", "4", "4"]);
    }
}
