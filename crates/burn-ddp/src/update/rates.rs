//! A step's learning rates, in a form that ranks can compare.

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::ParamGroup;
use serde::{Deserialize, Serialize};

use crate::params::{Catalog, Entry, Role, misnamed};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Rates {
    pub(crate) base: f64,
    /// The rates in run-length form: each trainable parameter whose rate differs from that of the one before it. The
    /// first is compared with the base rate.
    changes: Vec<(usize, f64)>,
    /// The path and the alias of a parameter for which the schedule has a group under that alias, and so a group that
    /// matches nothing. Burn does not show a schedule's groups, so no other such group can be found.
    misnamed: Option<[String; 2]>,
}

/// Rates are compared by their bits, so that a NaN equals itself.
impl PartialEq for Rates {
    fn eq(&self, other: &Self) -> bool {
        self.bits().eq(other.bits())
    }
}

impl Rates {
    pub(crate) fn of(lr: &ModuleLearningRate, catalog: &Catalog) -> Self {
        // Adding zero drops the sign of a negative zero.
        let base = lr.base() + 0.0;
        let mut changes = Vec::<(usize, f64)>::new();
        for index in catalog.with_role(Role::Trainable) {
            let rate = lr.lr_from_param(catalog[index].id, Some(&catalog[index].path)) + 0.0;
            if rate.to_bits() != changes.last().map_or(base, |change| change.1).to_bits() {
                changes.push((index, rate));
            }
        }
        let rate = |entry: &Entry, path: &str| lr.lr_from_param(entry.id, Some(path)).to_bits();
        let is_anyones = |bits| {
            bits == lr.base().to_bits()
                || catalog.weights().any(|index| rate(&catalog[index], &catalog[index].path) == bits)
        };
        let is_misnamed = |(entry, alias): &(&Entry, &str)| {
            let theirs = rate(entry, alias);
            theirs != rate(entry, &entry.path) && !is_anyones(theirs)
        };
        let misnamed =
            catalog.aliases().find(is_misnamed).map(|(entry, alias)| [entry.path.clone(), alias.into()]);
        Self { base, changes, misnamed }
    }

    /// The same rates, for this rank's parameters.
    pub(crate) fn for_model(&self, catalog: &Catalog) -> ModuleLearningRate {
        let ends = self.changes.iter().skip(1).map(|change| change.0).chain([catalog.len()]);
        let add = |rates: ModuleLrScheduler, ((start, rate), end): (&(usize, f64), usize)| {
            rates.with_group(
                ParamGroup::from_ids((*start..end).map(|index| catalog[index].id).collect()),
                *rate,
            )
        };
        self.changes.iter().zip(ends).fold(ModuleLrScheduler::new(self.base), add).step()
    }

    /// Refuses a rate that is negative or not finite, or that is for no parameter.
    pub(crate) fn check(&self, rank: usize, catalog: &Catalog) -> Result<(), String> {
        if let Some([path, alias]) = &self.misnamed {
            return Err(misnamed("a group of the learning rates", path, alias));
        }
        match self.listed().find(|(_, rate)| !(rate.is_finite() && *rate >= 0.0)) {
            Some((index, rate)) => Err(format!("{} is {rate} on rank {rank}", name(index, catalog))),
            None => Ok(()),
        }
    }

    /// The name of the first rate in which the two differ, and its value in each.
    pub(crate) fn difference(&self, other: &Self, catalog: &Catalog) -> (String, [f64; 2]) {
        let places = self.listed().chain(other.listed()).map(|(index, _)| index);
        let index = places.filter(|index| self.at(*index) != other.at(*index)).min().flatten();
        (name(index, catalog), [self.at(index), other.at(index)])
    }

    /// `None` stands for the base rate.
    fn listed(&self) -> impl Iterator<Item = (Option<usize>, f64)> {
        [(None, self.base)].into_iter().chain(self.changes.iter().map(|(index, rate)| (Some(*index), *rate)))
    }

    fn bits(&self) -> impl Iterator<Item = (Option<usize>, u64)> {
        self.listed().map(|(index, rate)| (index, rate.to_bits()))
    }

    fn at(&self, index: Option<usize>) -> f64 {
        self.listed().take_while(|(start, _)| *start <= index).last().map_or(self.base, |(_, rate)| rate)
    }
}

fn name(index: Option<usize>, catalog: &Catalog) -> String {
    match index {
        Some(index) => format!("the learning rate of `{}`", catalog[index].path),
        None => "the learning rate".into(),
    }
}
