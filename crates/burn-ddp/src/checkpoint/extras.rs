//! The program's own state. Rank 0 stores it, and so does every other rank where they differ.

use burn::tensor::TensorData;
use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::{Alike, Merge};
use burn_ddp_launch::internal::say;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::manifest::Manifest;
use super::pieces::{EXTRA, Index, Pieces};
use crate::error::{DdpError, Result};
use crate::extra::{Checkpointed, ComingSteps, DataPosition, PerRank};
use crate::job::agree;

fn kind(rank: usize) -> String {
    if rank == 0 { EXTRA.into() } else { format!("{EXTRA}.{rank}") }
}

/// The program's state beside its replicas, each part under its name.
#[derive(Clone)]
pub(crate) struct Extras<'a>(Vec<(String, &'a dyn Checkpointed)>);

impl<'a> Extras<'a> {
    /// Checks the names, which all ranks must give in one order. Collective.
    pub(crate) fn new(group: &Group, named: &[(&str, &'a dyn Checkpointed)]) -> Result<Self> {
        let extras = Self(named.iter().map(|(name, extra)| ((*name).to_owned(), *extra)).collect());
        let names = extras.names();
        agree::on_settings(group, "Extras", &serde_json::json!({"names": names}))?;
        for (position, name) in names.iter().enumerate() {
            if name.is_empty() {
                return Err(DdpError::Config(format!("extra number {} has an empty name", position + 1)));
            }
            if names[..position].contains(name) {
                return Err(DdpError::Config(format!(
                    "two extras have the name `{name}`: give each its own"
                )));
            }
        }
        Ok(extras)
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.0.iter().map(|(name, _)| name.clone()).collect()
    }

    /// That of the first training loader.
    pub(crate) fn data_position(&self) -> Option<DataPosition> {
        self.0.iter().find_map(|(_, extra)| extra.data_position())
    }

    /// Asks the first training loader.
    pub(crate) fn save_after_break(&self) -> Option<(u64, Vec<u8>)> {
        self.0.iter().find(|(_, extra)| extra.data_position().is_some())?.1.save_after_break()
    }

    /// Asks the first training loader.
    pub(crate) fn coming_steps(&self) -> Option<ComingSteps> {
        self.0.iter().find(|(_, extra)| extra.data_position().is_some())?.1.coming_steps()
    }

    pub(crate) fn rewind_if_untrained(&self) {
        self.0.iter().for_each(|(_, extra)| extra.rewind_if_untrained());
    }

    pub(super) fn kinds(&self) -> Vec<ExtraKind> {
        let kind = |(_, extra): &(String, &dyn Checkpointed)| match (extra.data_position(), extra.per_rank())
        {
            (Some(_), _) => ExtraKind::Loader,
            (None, PerRank::Always) => ExtraKind::PerRank,
            (None, _) => ExtraKind::Other,
        };
        self.0.iter().map(kind).collect()
    }

    pub(crate) fn own(&self, rank: usize) -> Result<OwnExtras, String> {
        let save = |(name, extra): &(String, &dyn Checkpointed)| {
            let saved = match extra.per_rank() {
                PerRank::Never if rank > 0 => Ok(None),
                // An extra may fail to save on other ranks, as a log does that only rank 0 keeps.
                PerRank::IfItDiffers if rank > 0 => Ok(extra.save().ok()),
                _ => extra.save().map(Some),
            };
            saved.map_err(|reason| format!("`{name}` cannot be saved: {reason}"))
        };
        self.0.iter().map(save).collect::<Result<_, _>>().map(OwnExtras)
    }

    /// `open` gives the pieces in one rank's file.
    pub(super) fn restore(
        &self,
        open: impl Fn(usize) -> Result<Index, String>,
        manifest: &Manifest,
        group: &Group,
    ) -> Result<(), String> {
        // If an extra differed by rank, all ranks have written a file.
        let writers = manifest.files.len();
        let world_size = group.world_size();
        let first = open(0)?;
        // The second file shows which extras differ by rank.
        let second = open(1)?;
        for ((name, extra), position) in self.0.iter().zip(manifest.positions_of_extras(&self.names())?) {
            let path = position.to_string();
            let differs = second.has(&kind(1), &path);
            let read = |rank| {
                let saved = match rank {
                    1.. if differs => open(rank)?.read(&kind(rank), &path, 0..0, &[])?,
                    _ => first.read(&kind(0), &path, 0..0, &[])?,
                };
                Ok(saved.as_bytes().to_vec())
            };
            let unfit = |reason| format!("`{name}` does not fit: {reason}");
            if let Some(outcome) = extra.restore_from_ranks(writers, &read) {
                outcome.map_err(unfit)?;
                continue;
            }
            let mut source = 0;
            if differs {
                let problem = format!(
                    "`{name}` differs among the {writers} ranks that saved it, and this job has {world_size}"
                );
                match extra.per_rank() {
                    PerRank::Never => {}
                    _ if writers == world_size => source = group.rank(),
                    PerRank::Always => {
                        return Err(format!("{problem}: it is per rank, so resume on {writers} ranks"));
                    }
                    _ if group.rank() == 0 => say::warn(format!("{problem}, so all get rank 0's")),
                    _ => {}
                }
            }
            extra.restore_in_place(&read(source)?).map_err(unfit)?;
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum ExtraKind {
    /// A training loader.
    Loader,
    /// Each rank has a state of its own.
    PerRank,
    Other,
}

/// One rank's state of each extra, where it has one to give.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct OwnExtras(Vec<Option<Vec<u8>>>);

/// For each extra, whether ranks have the same digest, and whether any has none.
#[derive(Serialize, Deserialize)]
pub(crate) struct Digests(Vec<(Alike<Vec<u8>>, bool)>);

impl Merge for Digests {
    fn merge(self, later: Self) -> Self {
        Self(self.0.merge(later.0))
    }
}

impl Digests {
    /// For each extra, whether every rank's must be stored.
    pub(crate) fn differences(&self) -> Vec<bool> {
        self.0.iter().map(|(digests, is_missing)| digests.other.is_some() && !is_missing).collect()
    }
}

impl OwnExtras {
    /// What this rank's file gets. Collective.
    pub(crate) fn store(
        own: Result<Self, String>,
        group: &Group,
        error: impl Fn(String) -> DdpError,
    ) -> Result<StoredExtras> {
        let rank = group.rank();
        let digests = own.as_ref().map(|own| own.digests(rank)).map_err(String::clone);
        let all = agree::on_outcome(group, "checkpoint extras", digests, &error)?;
        Ok(own.map_err(error)?.into_stored(rank, &all.differences()))
    }

    /// Puts the run's loader back as it was `earlier`. The loop may have taken a batch from it, and not trained on that.
    pub(super) fn keep_loader_of(&mut self, earlier: &Self, kinds: &[ExtraKind]) {
        if let Some(first) = kinds.iter().position(|kind| *kind == ExtraKind::Loader) {
            self.0[first].clone_from(&earlier.0[first]);
        }
    }

    /// Replaces the state of the run's loader, if this rank stores one.
    pub(super) fn set_loader(&mut self, state: &[u8], kinds: &[ExtraKind]) {
        let first = kinds.iter().position(|kind| *kind == ExtraKind::Loader);
        if let Some(own) = first.and_then(|first| self.0[first].as_mut()) {
            *own = state.into();
        }
    }

    pub(super) fn changes_since(&self, earlier: &Self) -> impl Iterator<Item = bool> {
        self.0.iter().zip(&earlier.0).map(|(now, earlier)| now != earlier)
    }

    /// What these, another rank's, became while this rank's went from `before` to `after`. An extra that was equal on
    /// both stays so. `None` if one that was not may have changed.
    pub(super) fn follow(
        &self,
        before: &Self,
        after: &Self,
        kinds: &[ExtraKind],
        may_have_changed: impl Fn(usize) -> bool,
    ) -> Option<Self> {
        let follow = |(position, theirs): (usize, &Option<Vec<u8>>)| {
            let [before, after] = [&before.0[position], &after.0[position]];
            if theirs.is_none() {
                Some(None)
            } else if theirs == before && kinds[position] != ExtraKind::PerRank {
                Some(after.clone())
            } else {
                (before == after && !may_have_changed(position)).then(|| theirs.clone())
            }
        };
        self.0.iter().enumerate().map(follow).collect::<Option<_>>().map(Self)
    }

    pub(crate) fn digests(&self, rank: usize) -> Digests {
        let digest = |bytes: &Option<Vec<u8>>| {
            (Alike::new(rank, Sha256::digest(bytes.as_deref().unwrap_or_default()).to_vec()), bytes.is_none())
        };
        Digests(self.0.iter().map(digest).collect())
    }

    pub(crate) fn into_stored(self, rank: usize, differences: &[bool]) -> StoredExtras {
        let stored = |(bytes, differs): (Option<_>, &bool)| bytes.filter(|_| rank == 0 || *differs);
        StoredExtras {
            own: self.0.into_iter().zip(differences).map(stored).collect(),
            differ: differences.contains(&true),
        }
    }
}

/// What one rank's file has of each extra.
pub(crate) struct StoredExtras {
    own: Vec<Option<Vec<u8>>>,
    pub(super) differ: bool,
}

impl StoredExtras {
    /// The pieces of a file that has only extras.
    pub(super) fn into_pieces(self, rank: usize) -> Pieces {
        let mut pieces = Pieces::default();
        self.add_to(&mut pieces, rank);
        pieces
    }

    pub(super) fn add_to(self, pieces: &mut Pieces, rank: usize) {
        for (position, bytes) in self.own.into_iter().enumerate() {
            if let Some(bytes) = bytes {
                let shape = [bytes.len()];
                pieces.add(&kind(rank), None, &position.to_string(), TensorData::new(bytes, shape));
            }
        }
    }
}
