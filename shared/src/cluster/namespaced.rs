//! Maps whose keys are `namespace/name`.

use std::{collections::BTreeMap, ops::Bound};

pub(super) fn is_in(key: &str, namespace: &str) -> bool {
    key.strip_prefix(namespace).is_some_and(|rest| rest.starts_with('/'))
}

/// One namespace's entries. It allocates nothing, since some callers ask once for each pod.
pub(super) fn entries<'a, T>(
    map: &'a BTreeMap<String, T>,
    namespace: &str,
) -> impl Iterator<Item = (&'a String, &'a T)> + Clone {
    map.range::<str, _>((Bound::Included(namespace), Bound::Unbounded))
        .take_while(move |(key, _)| key.starts_with(namespace))
        .filter(move |(key, _)| is_in(key, namespace))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_has_none_of_those_whose_names_begin_with_its_own() {
        let keys = ["tea/a", "team-b/a", "team/a", "team/b", "team2/a", "web/a"];
        let map = BTreeMap::from(keys.map(|key| (key.to_owned(), ())));
        assert_eq!(entries(&map, "team").map(|(key, _)| key).collect::<Vec<_>>(), ["team/a", "team/b"]);
    }
}
