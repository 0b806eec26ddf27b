//! Pods of different releases share a card, so their terms and rows must read alike in all.

use std::mem::offset_of;

use vramshare_cap::Uuid;
use vramshare_turns::{Row, Terms, WHOLE};

#[test]
fn the_released_terms_open_whole() {
    let text = include_str!("../../../tests/fixtures/789b355/cap/compute");
    let card = Uuid::parse("GPU-ba4a8c5d-b5eb-2b0b-f292-48251a83fec8").unwrap();
    let (terms, position) = Terms::parse(text, card).unwrap();
    assert_eq!((terms.guarantee, terms.limit, position), (300_000, WHOLE, 0));
    assert_eq!(terms.with_cards(&[card]).to_string(), text);
}

#[test]
fn the_released_row_has_its_words_where_they_are_today() {
    let row: &[u8; size_of::<Row>()] = include_bytes!("../../../tests/fixtures/789b355/cap/turns");
    let word = |offset: usize| u64::from_le_bytes(*row[offset..].first_chunk().unwrap());
    let offsets = [
        offset_of!(Row, pod),
        offset_of!(Row, guarantee),
        offset_of!(Row, limit),
        offset_of!(Row, demand),
        offset_of!(Row, seen_at),
    ];
    assert_eq!(offsets.map(word), [12_700_149_055_404_206_492, 0, WHOLE, WHOLE, 15_073_473_256_886]);
}
