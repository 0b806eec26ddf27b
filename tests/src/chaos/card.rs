//! The cards of a run.

use crate::NodeSpec;

pub const T4: (&str, u64) = ("Tesla T4", 16384);
pub const A10: (&str, u64) = ("NVIDIA A10", 24576);

pub const A100: (&str, u64) = ("NVIDIA A100", 40960);

/// A card or a MIG slice, as the simulated driver has it.
#[derive(Clone, Debug)]
pub struct Card {
    pub node: String,
    pub uuid: String,
    pub model: String,
    pub mib: u64,
    pub is_slice: bool,
}

impl Card {
    pub fn all_of(node: &NodeSpec) -> Vec<Self> {
        let card = |card: &nvml_sim::Card| Self {
            node: node.name.clone(),
            uuid: card.uuid.clone(),
            model: card.model.clone(),
            mib: card.mib,
            is_slice: card.slice.is_some(),
        };
        node.driver.cards.iter().filter(|card| !card.mig).map(card).collect()
    }
}
