//! Aliyun's plugin shows a card's total as units, the driver's reserved memory included.

use crate::{
    Unit,
    api::{Amount, Card, GpuNodeSpec},
};

/// The kubelet takes a plugin's device list in one message of at most 4 MiB, and each takes 61 bytes.
pub const MAX_ALIYUN_DEVICES: u64 = 68_750;

impl GpuNodeSpec {
    /// The node's `aliyun.com/gpu-mem`, as Aliyun's plugin would show it.
    pub fn aliyun_units(&self) -> u64 {
        self.cards
            .iter()
            .map(|card| self.agent.aliyun_unit.count(card.total_mib))
            .fold(0, u64::saturating_add)
    }

    /// Whether the agent serves `aliyun.com/gpu-mem` as devices. Otherwise the reconciler publishes it.
    pub fn serves_aliyun_devices(&self) -> bool {
        self.aliyun_units() <= MAX_ALIYUN_DEVICES
    }
}

impl Unit {
    /// A request for all the units that one of these cards shows means all that the card can hand out, if that is less.
    pub fn meaning<'a>(self, amount: Amount, cards: impl IntoIterator<Item = &'a Card>) -> Amount {
        let Amount::Memory(size) = amount else { return amount };
        let shown = cards.into_iter().filter(|card| self.size(self.count(card.total_mib)) == size);
        let whole = shown.map(Card::divisible);
        Amount::Memory(whole.filter(|whole| !whole.is_zero()).fold(size, Ord::min))
    }
}
