//! One copy of each value that many pods have.

use std::{collections::HashSet, hash::Hash, sync::Arc};

#[derive(Clone, Debug)]
pub(super) struct Interned<T>(HashSet<Arc<T>>);

impl<T> Default for Interned<T> {
    fn default() -> Self {
        Self(HashSet::new())
    }
}

impl<T: Eq + Hash> Interned<T> {
    /// Replaces the value with the equal one that is kept, or else keeps it.
    pub fn share(&mut self, value: &mut Arc<T>) {
        match self.0.get(value) {
            Some(kept) => *value = kept.clone(),
            None => _ = self.0.insert(value.clone()),
        }
    }

    /// While a snapshot has its own copy of the set, all values count as used.
    pub fn forget_unused(&mut self) {
        self.0.retain(|value| Arc::strong_count(value) > 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_become_one_and_go_with_their_last_user() {
        let (mut interned, mut values) = (Interned::default(), [1, 1, 2].map(Arc::new));
        values.iter_mut().for_each(|value| interned.share(value));
        let [first, second, other] = values;
        assert!(Arc::ptr_eq(&first, &second));
        drop((first, other));
        interned.forget_unused();
        assert_eq!(interned.0, [second].into());
    }
}
