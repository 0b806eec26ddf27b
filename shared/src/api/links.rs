//! A card's links, stored as one string. The API server's work on a write grows with the number of values in the
//! object, and as lists the links of eight cards would be a quarter of them.

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serializer};

pub fn serialize<S: Serializer>(links: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&links.iter().join(" "))
}

/// What is not a number counts as no link: an edit must not make a ledger unreadable, and the agent repairs it.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    Ok(String::deserialize(deserializer)?.split_whitespace().map(|link| link.parse().unwrap_or(0)).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::api::Card;

    #[test]
    fn links_are_one_string_and_survive_an_edit() {
        let card = Card { links: vec![0, 12, 3], ..Default::default() };
        let mut stored = json!(card);
        assert_eq!(stored["links"], "0 12 3");
        assert_eq!(serde_json::from_value::<Card>(stored.clone()).unwrap(), card);
        stored["links"] = " 0  fast 3".into();
        assert_eq!(serde_json::from_value::<Card>(stored).unwrap().links, [0, 0, 3]);
    }
}
