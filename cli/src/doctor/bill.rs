//! Whether the bill leaves out a model.

use itertools::Itertools;
use vramshare_shared::{cluster::Cluster as Index, price::Price, text::some_of};

use super::{facts::Facts, finding::Finding};
use crate::install;

pub fn check(facts: &Facts, index: &Index) -> Vec<Finding> {
    let templates = facts.agents.iter().flat_map(|agents| &agents.spec).map(|spec| &spec.template);
    let prices =
        templates.flat_map(|it| install::flags(it, "price")).filter_map(|it| it.parse().ok()).collect_vec();
    let models = index.models().iter().map(|model| model.card.physical_model()).unique();
    let unpriced = models.filter(|model| Price::of(&prices, model).is_none()).collect_vec();
    let cause = format!("the bill leaves out {}", some_of(&unpriced));
    let finding = Finding::warn(cause, "add a price for each model to the chart's billing.prices");
    Vec::from_iter((!prices.is_empty() && !unpriced.is_empty()).then_some(finding))
}
