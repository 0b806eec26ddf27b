//! The file of a pod's compute share. A container gets it together with the library that reads it.

use core::fmt;

use vramshare_cap::{Uuid, usage::CARDS};

/// All of a card's time. Parts of it are in millionths.
pub const WHOLE: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// Tells this pod's processes from those of other pods.
    pub pod: u64,
    pub guarantee: u64,
    /// Above 0.
    pub limit: u64,
    /// Whether its neighbours stand back while it has work, within its guarantee.
    pub is_critical: bool,
}

impl Terms {
    /// The file's text. The cards are in the same order for all containers of a pod.
    pub fn with_cards(self, cards: &[Uuid]) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            writeln!(f, "pod {}\nguarantee {}\nlimit {}", self.pod, self.guarantee, self.limit)?;
            self.is_critical.then(|| writeln!(f, "critical")).transpose()?;
            cards.iter().try_for_each(|card| writeln!(f, "{card}"))
        })
    }

    /// The terms, and the position of the card. `None` also for a card that is not the pod's.
    pub fn parse(text: &str, card: Uuid) -> Option<(Self, usize)> {
        let mut words = text.split_ascii_whitespace().peekable();
        let mut number = |name| words.next().filter(|word| *word == name).and(words.next())?.parse().ok();
        let (pod, guarantee, limit) = (number("pod")?, number("guarantee")?, number("limit")?);
        let terms = Self { pod, guarantee, limit, is_critical: words.next_if_eq(&"critical").is_some() };
        let position = words.take(CARDS).position(|word| Uuid::parse(word) == Some(card))?;
        (terms.guarantee.max(1)..=WHOLE).contains(&terms.limit).then_some((terms, position))
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::string::ToString;

    use super::*;

    #[test]
    fn terms_are_read_back_for_the_pods_own_cards_unless_they_make_no_sense() {
        let read =
            |terms: Terms, card| Terms::parse(&terms.with_cards(&[Uuid(7), Uuid(9)]).to_string(), Uuid(card));
        let terms = Terms { pod: u64::MAX, guarantee: 300_000, limit: 500_000, is_critical: true };
        assert_eq!([read(terms, 9), read(terms, 8)], [Some((terms, 1)), None]);
        for (guarantee, limit) in [(0, 0), (2, 1), (0, WHOLE + 1)] {
            assert_eq!(read(Terms { guarantee, limit, ..terms }, 9), None);
        }
    }
}
