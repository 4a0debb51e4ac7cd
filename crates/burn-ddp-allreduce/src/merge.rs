//! Small values of which every rank needs only the combination, so that its cost does not grow with the job.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A value that is combined with other ranks' on its way.
pub trait Merge: Serialize + DeserializeOwned {
    /// Combines some ranks' value with that of the ranks after them. It must be associative, but for rounding.
    fn merge(self, later: Self) -> Self;
}

impl Merge for () {
    fn merge(self, (): Self) {}
}

macro_rules! merge_by_adding {
    ($($number:ty),*) => {$(
        impl Merge for $number {
            fn merge(self, later: Self) -> Self {
                self + later
            }
        }
    )*};
}
merge_by_adding!(f64, usize, u128);

impl Merge for bool {
    fn merge(self, later: Self) -> Self {
        self || later
    }
}

impl<A: Merge, B: Merge> Merge for (A, B) {
    fn merge(self, later: Self) -> Self {
        (self.0.merge(later.0), self.1.merge(later.1))
    }
}

/// Merges the values of the ranks that have one.
impl<T: Merge> Merge for Option<T> {
    fn merge(self, later: Self) -> Self {
        self.into_iter().chain(later).reduce(T::merge)
    }
}

/// Merges element by element. An element is merged over the ranks whose lists are long enough to have it.
impl<T: Merge> Merge for Vec<T> {
    fn merge(self, later: Self) -> Self {
        let mut earlier = self.into_iter();
        let mut later = later.into_iter();
        std::iter::from_fn(|| earlier.next().merge(later.next())).collect()
    }
}

impl<T: Ord + Serialize + DeserializeOwned> Merge for BTreeSet<T> {
    fn merge(mut self, later: Self) -> Self {
        self.extend(later);
        self
    }
}

/// Merges the values of each key.
impl<K: Ord + Serialize + DeserializeOwned, V: Merge> Merge for BTreeMap<K, V> {
    fn merge(mut self, later: Self) -> Self {
        for (key, theirs) in later {
            let merged = self.remove(&key).merge(Some(theirs));
            self.extend(merged.map(|merged| (key, merged)));
        }
        self
    }
}

/// The lowest rank's value.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct First<T>(pub T);

impl<T: Serialize + DeserializeOwned> Merge for First<T> {
    fn merge(self, _: Self) -> Self {
        self
    }
}

/// Whether ranks have the same value.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Alike<T> {
    /// The lowest rank, with its value.
    pub first: (usize, T),
    /// The lowest rank with another value.
    pub other: Option<(usize, T)>,
}

impl<T> Alike<T> {
    /// The value of a single rank.
    pub fn new(rank: usize, value: T) -> Self {
        Self { first: (rank, value), other: None }
    }
}

impl<T: PartialEq + Serialize + DeserializeOwned> Merge for Alike<T> {
    fn merge(self, later: Self) -> Self {
        let theirs = if later.first.1 == self.first.1 { later.other } else { Some(later.first) };
        Self { first: self.first, other: self.other.or(theirs) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rank_that_differs_is_found_wherever_the_ranks_are_cut() {
        for (pattern, cut) in (0..3usize.pow(5)).flat_map(|pattern| (1..5).map(move |cut| (pattern, cut))) {
            let value = |rank: usize| pattern / 3usize.pow(rank as u32) % 3;
            let merged = |ranks: std::ops::Range<usize>| {
                ranks.map(|rank| Alike::new(rank, value(rank))).reduce(Merge::merge).unwrap()
            };
            let expected = (1..5).map(|rank| (rank, value(rank))).find(|(_, theirs)| *theirs != value(0));
            assert_eq!(merged(0..cut).merge(merged(cut..5)).other, expected);
        }
    }
}
