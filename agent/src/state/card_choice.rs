//! Which of its cards a node shares.

use std::collections::BTreeMap;

use vramshare_shared::{api::Card, names::annotation};

/// Which cards to share, by index or UUID, from the Node's annotations.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CardChoice {
    include: Option<Vec<String>>,
    exclude: Vec<String>,
}

impl CardChoice {
    pub fn of(annotations: &BTreeMap<String, String>) -> Self {
        let list = |key| {
            let items =
                annotations.get(key)?.split([',', ' ']).map(str::trim).filter(|item| !item.is_empty());
            Some(items.map(str::to_owned).collect())
        };
        Self {
            include: list(annotation::INCLUDE_CARDS),
            exclude: list(annotation::EXCLUDE_CARDS).unwrap_or_default(),
        }
    }

    pub fn shares(&self, card: &Card) -> bool {
        let is_in = |list: &Vec<String>| list.iter().any(|item| card.answers_to(item));
        self.include.as_ref().is_none_or(is_in) && !is_in(&self.exclude)
    }

    /// An item that names none of these cards, which is probably a slip.
    pub fn stray<'a>(&self, cards: impl Iterator<Item = &'a Card> + Clone) -> Option<&str> {
        let mut items = self.include.iter().flatten().chain(&self.exclude).map(String::as_str);
        items.find(|item| !cards.clone().any(|card| card.answers_to(item)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_chosen_by_index_or_uuid_and_slips_are_noticed() {
        let cards =
            [0, 1, 2].map(|index| Card { index, uuid: format!("GPU-a{index}"), ..Default::default() });
        let choice = CardChoice::of(&BTreeMap::from([
            (annotation::INCLUDE_CARDS.into(), "0, gpu-A1, 7,".into()),
            (annotation::EXCLUDE_CARDS.into(), "0".into()),
        ]));
        assert_eq!(cards.each_ref().map(|card| choice.shares(card)), [false, true, false]);
        assert_eq!(choice.stray(cards.iter()), Some("7"));
    }
}
