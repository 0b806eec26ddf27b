//! Aliyun's plugin shows a card's total as units, the driver's reserved memory included.

use crate::{
    Unit,
    api::{Amount, Card},
};

impl Unit {
    /// A request for all the units that one of these cards shows means all that the card can hand out, if that is less.
    pub fn meaning<'a>(self, amount: Amount, cards: impl IntoIterator<Item = &'a Card>) -> Amount {
        let Amount::Memory(size) = amount else { return amount };
        let shown = cards.into_iter().filter(|card| self.size(self.count(card.total_mib)) == size);
        let whole = shown.map(Card::divisible);
        Amount::Memory(whole.filter(|whole| !whole.is_zero()).fold(size, Ord::min))
    }
}
