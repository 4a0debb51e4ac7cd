//! Refuses groups of parameters that do not name what their author meant.
//!
//! A parameter's *aliases* are the names that it has in PyTorch and in files. Groups match only Burn's paths.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use burn::module::{ParamGroup, ParamId};
use burn_ddp_launch::internal::lock;

use super::{Catalog, Entry};

/// PEFT puts this before every name in an adapter's file.
const PEFT_PREFIX: &str = "base_model.model.";

/// The names that rename rules have given parameters, by id. A model is loaded before there is a replica to tell.
static FILE_NAMES: Mutex<BTreeMap<u64, BTreeSet<String>>> = Mutex::new(BTreeMap::new());

pub(crate) fn note_file_name(id: ParamId, name: &str) {
    lock(&FILE_NAMES).entry(id.val()).or_default().insert(name.into());
}

impl Entry {
    pub(crate) fn is_member_of(&self, group: &ParamGroup) -> bool {
        group.matches(&self.id, Some(&self.path))
    }
}

impl Catalog {
    /// A parameter's path in PyTorch or PEFT, if that differs from Burn's.
    pub(crate) fn pytorch_path(&self, index: usize) -> Option<String> {
        if let Some(base) = self.adapted_by(index) {
            return self.factor_name(index, base, &self[base].path);
        }
        let entry = &self[index];
        let fields: &[_] = match &entry.container {
            norm if norm.ends_with("Norm") => &[("gamma", "weight"), ("beta", "bias")],
            _ if entry.is_in("PRelu") => &[("alpha", "weight")],
            _ => &[],
        };
        fields.iter().find_map(|(ours, theirs)| Some(format!("{}{theirs}", entry.path.strip_suffix(ours)?)))
    }

    /// PEFT's name for a factor of the adapter of the weight `base`, if that weight is called `base_name`.
    fn factor_name(&self, index: usize, base: usize, base_name: &str) -> Option<String> {
        let module = base_name.strip_suffix("weight")?;
        let letter = if index == base + 1 { 'A' } else { 'B' };
        Some(if self[base].is_in("Embedding") {
            format!("{module}lora_embedding_{letter}")
        } else {
            format!("{module}lora_{letter}.weight")
        })
    }

    pub(super) fn with_aliases(mut self) -> Self {
        let file_names = lock(&FILE_NAMES);
        for index in 0..self.len() {
            let mut aliases = Vec::from_iter(self.pytorch_path(index));
            if let Some(base) = self.adapted_by(index) {
                aliases
                    .extend(self[base].aliases.iter().filter_map(|name| self.factor_name(index, base, name)));
                aliases.extend(aliases.clone().iter().map(|name| format!("{PEFT_PREFIX}{name}")));
            }
            aliases.extend(file_names.get(&self[index].id.val()).into_iter().flatten().cloned());
            self.entries[index].aliases = aliases;
        }
        self
    }

    /// Each alias of each weight.
    pub(crate) fn aliases(&self) -> impl Iterator<Item = (&Entry, &str)> {
        let weights = self.weights().map(|index| &self[index]);
        weights.flat_map(|entry| entry.aliases.iter().map(move |alias| (entry, alias.as_str())))
    }

    /// `what` names the group in the error.
    pub(crate) fn check_matches(&self, group: &ParamGroup, what: &str) -> Result<(), String> {
        if self.switchable().any(|(path, id, ..)| group.matches(&id, Some(path))) {
            return Ok(());
        }
        Err(match self.aliases().find(|(entry, alias)| group.matches(&entry.id, Some(alias))) {
            Some((entry, alias)) => misnamed(what, &entry.path, alias),
            None => format!("{what} matches no parameter of the model, whose first is `{}`", self[0].path),
        })
    }
}

/// The error for a group that names the parameter at `path` by an alias.
pub(crate) fn misnamed(what: &str, path: &str, alias: &str) -> String {
    format!("{what} matches no parameter of the model: Burn says `{path}` for `{alias}`")
}
