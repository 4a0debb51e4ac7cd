//! Refuses groups of parameters that do not name what their author meant.

use burn::module::ParamGroup;

use super::{Catalog, Entry};

impl Entry {
    pub(crate) fn is_member_of(&self, group: &ParamGroup) -> bool {
        group.matches(&self.id, Some(&self.path))
    }

    /// Its path in PyTorch, if that differs from Burn's.
    pub(crate) fn pytorch_path(&self) -> Option<String> {
        let fields: &[_] = match &self.container {
            norm if norm.ends_with("Norm") => &[("gamma", "weight"), ("beta", "bias")],
            _ if self.is_in("PRelu") => &[("alpha", "weight")],
            _ => &[],
        };
        fields.iter().find_map(|(ours, theirs)| Some(format!("{}{theirs}", self.path.strip_suffix(ours)?)))
    }
}

impl Catalog {
    /// `what` names the group in the error.
    pub(crate) fn check_matches(&self, group: &ParamGroup, what: &str) -> Result<(), String> {
        if self.switchable().any(|(path, id, ..)| group.matches(&id, Some(path))) {
            return Ok(());
        }
        let is_meant =
            |entry: &&Entry| entry.pytorch_path().is_some_and(|path| group.matches(&entry.id, Some(&path)));
        Err(match self.entries.iter().find(is_meant) {
            Some(entry) => misnamed(what, entry),
            None => format!("{what} matches no parameter of the model, whose first is `{}`", self[0].path),
        })
    }
}

/// The error for a group that names `entry` as PyTorch does.
pub(crate) fn misnamed(what: &str, entry: &Entry) -> String {
    let theirs = entry.pytorch_path().unwrap_or_default();
    format!("{what} matches no parameter of the model: Burn says `{}` for `{theirs}`", entry.path)
}
