//! The annotations that show a pod's reservation to people and to Aliyun's tools.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::{card::Card, reservation::Reservation};
use crate::{
    Unit,
    names::{aliyun, annotation},
    text::digest,
};

pub const KEYS: [&str; 8] = [
    annotation::RESERVED_NODE,
    annotation::GPU_INDEX,
    annotation::GPU_UUID,
    aliyun::IDX,
    aliyun::POD,
    aliyun::DEV,
    aliyun::ASSIGNED,
    aliyun::ASSUME_TIME,
];

pub type Annotations = BTreeMap<&'static str, String>;

/// The annotations of a reservation on `node`, whose cards are `cards`.
///
/// Aliyun's tools read only the pods that ask for their resource. Any other is assigned from the start, which saves a write.
pub fn of(
    node: &str,
    cards: &[Card],
    reservation: &Reservation,
    unit: Unit,
    is_aliyuns: bool,
) -> Annotations {
    let held = cards.iter().filter(|card| reservation.cards.contains_key(&card.uuid)).collect_vec();
    let mut annotations = Annotations::from([(annotation::RESERVED_NODE, node.to_owned())]);
    if let Some(first) = held.first() {
        annotations.extend([
            (annotation::GPU_INDEX, held.iter().map(|card| card.name()).join(",")),
            (annotation::GPU_UUID, held.iter().map(|card| &card.uuid).join(",")),
            // Aliyun's tools parse one integer, the N of /dev/nvidiaN.
            (aliyun::IDX, first.minor.to_string()),
            (aliyun::DEV, unit.count(first.total_mib).to_string()),
            (aliyun::POD, unit.share(reservation.on(&first.uuid)).to_string()),
            (aliyun::ASSIGNED, (reservation.is_started() || !is_aliyuns).to_string()),
            (aliyun::ASSUME_TIME, reservation.at.0.as_nanosecond().to_string()),
        ]);
    }
    annotations
}

/// A digest of these annotations and the reservation label, so that the cache need not keep them.
pub fn fingerprint<'a>(annotation: impl Fn(&'static str) -> Option<&'a String>, id: Option<&'a str>) -> u64 {
    digest(KEYS.into_iter().map(|key| annotation(key).map_or("", String::as_str)).chain(id))
}

/// A merge patch of a pod's `annotations` that leaves it with these of ours, and no others.
pub fn patch(annotations: &Annotations) -> serde_json::Value {
    KEYS.iter().map(|key| (*key, serde_json::json!(annotations.get(key)))).collect()
}

/// In bytes, as the API server counts them against its limit.
pub fn size<K: AsRef<str>>(annotations: &BTreeMap<K, String>) -> usize {
    annotations.iter().map(|(key, value)| key.as_ref().len() + value.len()).sum()
}

/// How many more bytes of annotations the API server lets an object have.
pub fn room(metadata: &ObjectMeta) -> usize {
    (256_usize << 10).saturating_sub(metadata.annotations.as_ref().map_or(0, size))
}
