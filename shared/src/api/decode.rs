//! Reading whatever object the API server sends.
//!
//! The API server accepts values that our types refuse, such as a time in the year 9999, and one such object would
//! fail the list or the watch of its whole kind. kube's `DeserializeGuard` does not help: it still fails on odd
//! metadata, and gives up the whole object for one field.

use std::{borrow::Cow, collections::BTreeMap};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube_core::Resource;
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{DeserializeOwned, value::MapDeserializer},
};
use serde_json::{Map, Value, value::RawValue};
use serde_path_to_error::Segment;

use crate::text::shorten;

/// Stands in for a time that is out of range. It leaves room to add a duration.
const FAR_FUTURE: &str = "9000-01-01T00:00:00.000000Z";
/// After this many repairs the fields that are left out grow coarser, which bounds the work on one object.
const FINE_REPAIRS: usize = 24;

type Fields = BTreeMap<String, Box<RawValue>>;

/// An object, without `managedFields`, and without any field that cannot be read.
#[derive(Clone, Debug, Default)]
pub struct Decoded<K> {
    pub object: K,
    /// The first field that could not be read, and why. Such an object must not be written back unless it is ours
    /// to repair.
    pub problem: Option<String>,
}

impl<'de, K: Resource + DeserializeOwned + Default> Deserialize<'de> for Decoded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut fields = Fields::deserialize(deserializer)?;
        let metadata = fields.get("metadata").and_then(|raw| serde_json::from_str::<Fields>(raw.get()).ok());
        if let Some(mut metadata) = metadata
            // Nothing of ours reads these, they are much of an object, and users can put anything there.
            && metadata.remove("managedFields").is_some()
            && let Ok(rest) = serde_json::value::to_raw_value(&metadata)
        {
            fields.insert("metadata".into(), rest);
        }
        let whole = MapDeserializer::new(fields.iter().map(|(key, raw)| (key.as_str(), &**raw)));
        Ok(K::deserialize(whole).map_or_else(|_| salvage(&fields), |object| Self { object, problem: None }))
    }
}

fn salvage<K: Resource + DeserializeOwned + Default>(fields: &Fields) -> Decoded<K> {
    let (mut readable, mut problem) = (Map::new(), None);
    let mut note = |text: String| _ = problem.get_or_insert(shorten(&text.escape_debug().to_string(), 200));
    for (key, raw) in fields {
        match serde_json::from_str(raw.get()) {
            Ok(value) => _ = readable.insert(key.clone(), value),
            Err(error) => note(format!("{key}: {error}")),
        }
    }
    let mut value = Value::Object(readable);
    let object = read_repairing(&mut value, &mut note).unwrap_or_else(|| {
        let mut named = K::default();
        *named.meta_mut() = read_repairing(&mut value["metadata"], &mut note).unwrap_or_default();
        named
    });
    Decoded { object, problem }
}

/// `None` if the fault is in no one field.
fn read_repairing<T: DeserializeOwned>(value: &mut Value, mut note: impl FnMut(String)) -> Option<T> {
    for repairs in 0.. {
        let error = match serde_path_to_error::deserialize(&*value) {
            Ok(read) => return Some(read),
            Err(error) => error,
        };
        note(error.to_string().replace('"', "`"));
        let depth = match repairs / FINE_REPAIRS {
            0 => usize::MAX,
            1 => 2,
            _ => 1,
        };
        if !repair(value, &error.path().iter().take(depth).collect::<Vec<_>>()) {
            break;
        }
    }
    None
}

/// A time that is out of range is brought within it, and anything else is removed. False if the path leads nowhere.
fn repair(parent: &mut Value, path: &[&Segment]) -> bool {
    let Some((step, rest)) = path.split_first() else { return false };
    let child = match step {
        Segment::Map { key } => parent.get_mut(key),
        Segment::Seq { index } => parent.get_mut(index),
        Segment::Enum { .. } | Segment::Unknown => None,
    };
    let Some(child) = child else { return false };
    if repair(child, rest) {
        return true;
    }
    match (child.as_str().is_some_and(is_too_late), step) {
        (true, _) => *child = FAR_FUTURE.into(),
        (_, Segment::Map { key }) => _ = parent.as_object_mut().map(|fields| fields.remove(key)),
        (_, Segment::Seq { index }) => _ = parent.as_array_mut().map(|items| items.remove(*index)),
        _ => return false,
    }
    true
}

/// Whether it is a time in the year 9999 or later.
fn is_too_late(text: &str) -> bool {
    text.split_once('-').is_some_and(|(year, rest)| {
        year.parse().is_ok_and(|year: u64| year >= 9999)
            && format!("2000-{rest}").parse::<Timestamp>().is_ok()
    })
}

impl<K: Serialize> Serialize for Decoded<K> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.object.serialize(serializer)
    }
}

impl<K> From<K> for Decoded<K> {
    fn from(object: K) -> Self {
        Self { object, problem: None }
    }
}

impl<K: Resource> Resource for Decoded<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic)
    }
    fn group(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::group(dynamic)
    }
    fn version(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::version(dynamic)
    }
    fn plural(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic)
    }
    fn meta(&self) -> &ObjectMeta {
        self.object.meta()
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.object.meta_mut()
    }
}
