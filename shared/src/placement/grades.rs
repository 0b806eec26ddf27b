//! Which models a pod leaves to others while it can: the larger, and among those of one size all but the commonest. Slices
//! come before any whole card.

use itertools::Itertools;

use crate::{
    api::{Amount, Card, Request},
    cluster::{Cluster, Model},
};

/// The models that a request could use, each with its grade, from the lowest. Those of grade 0 are taken first.
pub struct Grades<'a>(Vec<(&'a Card, i64)>);

impl<'a> Grades<'a> {
    pub fn new(cluster: &'a Cluster, request: &Request) -> Self {
        let holds = |card: &Card| {
            request.amount == Amount::Whole || request.amount.on(card.capacity_mib) <= card.capacity_mib
        };
        let usable = cluster
            .models()
            .iter()
            .filter(|model| holds(&model.card) && request.selector.accepts(&model.card));
        let most = usable
            .clone()
            .filter(|model| model.card.slice.is_none())
            .map(|model| (size_class(&model.card), model.count))
            .into_grouping_map()
            .max();
        // To order the scarcer ones among themselves as well costs half a point of packing.
        let worth = |Model { card, count }: &&'a Model| match &card.slice {
            Some(slice) => (false, card.capacity_mib.get() as i64, slice.profile.as_str(), false),
            None => (true, size_class(card), "", *count < most[&size_class(card)]),
        };
        let grades = usable.sorted_by_key(worth).chunk_by(worth);
        Self(
            (0..)
                .zip(&grades)
                .flat_map(|(grade, (_, models))| models.map(move |model| (&model.card, grade)))
                .collect(),
        )
    }

    pub fn models(&self) -> impl Iterator<Item = &'a str> {
        self.0.iter().map(|(card, _)| card.model.as_str())
    }

    pub fn are_alike(&self) -> bool {
        self.0.iter().all(|(_, grade)| *grade == 0)
    }

    pub fn of(&self, card: &Card) -> i64 {
        let is_it =
            |(known, _): &&(&Card, _)| (known.capacity_mib, &known.model) == (card.capacity_mib, &card.model);
        self.0.iter().find(is_it).map_or(0, |(_, grade)| *grade)
    }
}

/// Half octaves, so that a T4 of 15 GiB and a V100 of 16 are of one size.
fn size_class(card: &Card) -> i64 {
    (2.0 * (card.capacity_mib.get() as f64).log2()).round() as i64
}
