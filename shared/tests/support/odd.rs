//! Odd values for property tests. Most keep their field's JSON type, as the API server would insist.

use proptest::{prelude::*, sample::Index};
use serde_json::{Value, json};

/// Which value to change, and to what.
pub type Change = (Index, Index);

const TEXTS: [&str; 12] = [
    "",
    "9999-12-31T23:59:59Z",
    "9999-12-30T22:00:00Z",
    "0000-01-01T00:00:00Z",
    "292277026596-12-04T15:30:07Z",
    "Hibernating",
    "9223372036854775807",
    "1e1000",
    "-1",
    "8Ei",
    "\u{1b}[2J\n\"é\u{0}",
    "a value that is much longer than any word of any enum",
];
/// These stand for JSON that a `Value` cannot hold, and that the API server passes on in `managedFields`.
const DEEP: &str = "(deep)";
const SURROGATE: &str = "(surrogate)";

pub fn changes() -> impl Strategy<Value = Vec<Change>> {
    prop_oneof![prop::collection::vec(any::<Change>(), 1..4), prop::collection::vec(any::<Change>(), 4..80)]
}

fn leaves(value: &Value, path: String, found: &mut Vec<String>) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            for (key, field) in fields {
                // One of the hundreds of values in there is enough.
                match key == "fieldsV1" {
                    true => found.push(format!("{path}/{key}")),
                    false => {
                        leaves(field, format!("{path}/{}", key.replace('~', "~0").replace('/', "~1")), found)
                    }
                }
            }
        }
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(at, item)| leaves(item, format!("{path}/{at}"), found))
        }
        _ if path == "/metadata/name" => {}
        _ => found.push(path),
    }
}

pub fn apply(mut object: Value, changes: &[Change]) -> Value {
    let mut paths = Vec::new();
    leaves(&object, String::new(), &mut paths);
    for (place, choice) in changes {
        let path = place.get(&paths);
        let value = object.pointer_mut(path).unwrap();
        *value = match value {
            _ if path.ends_with("/fieldsV1") => (*choice.get(&[DEEP, SURROGATE])).into(),
            Value::Number(_) => {
                json!(choice.get(&[0, -1, i32::MAX.into(), i32::MIN.into(), 1 << 32, i64::MAX, i64::MIN]))
            }
            Value::Bool(was) => (!*was).into(),
            Value::String(_) => (*choice.get(&TEXTS)).into(),
            _ => Value::Null,
        };
    }
    object
}

pub fn text(object: &Value) -> String {
    let deep = format!("{}1{}", r#"{"f:a":"#.repeat(500), "}".repeat(500));
    object
        .to_string()
        .replace(&format!("{DEEP:?}"), &deep)
        .replace(&format!("{SURROGATE:?}"), r#"{"f:\ud800":{}}"#)
}
