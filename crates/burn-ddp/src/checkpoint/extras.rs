//! The program's own state. Rank 0 stores it, and so does every other rank where they differ.

use burn::tensor::TensorData;
use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::{Alike, Merge};
use burn_ddp_launch::internal::say;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::pieces::{EXTRA, Index, Pieces};
use crate::agree;
use crate::error::{DdpError, Result};
use crate::resumable::{PerRank, Resumable};

fn kind(rank: usize) -> String {
    if rank == 0 { EXTRA.into() } else { format!("{EXTRA}.{rank}") }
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
    pub(crate) fn save(rank: usize, extras: &[&dyn Resumable]) -> Result<Self, String> {
        let save = |(position, extra): (usize, &&dyn Resumable)| {
            let saved = match extra.per_rank() {
                PerRank::Never if rank > 0 => Ok(None),
                // An extra may fail to save on other ranks, as a log does that only rank 0 keeps.
                PerRank::IfItDiffers if rank > 0 => Ok(extra.save().ok()),
                _ => extra.save().map(Some),
            };
            saved.map_err(|reason| format!("extra {position} cannot be saved: {reason}"))
        };
        extras.iter().enumerate().map(save).collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn digests(&self, rank: usize) -> Digests {
        let digest = |bytes: &Option<Vec<u8>>| {
            (Alike::new(rank, Sha256::digest(bytes.as_deref().unwrap_or_default()).to_vec()), bytes.is_none())
        };
        Digests(self.0.iter().map(digest).collect())
    }

    pub(crate) fn into_stored(self, rank: usize, differences: &[bool]) -> Extras {
        let stored = |(bytes, differs): (Option<_>, &bool)| bytes.filter(|_| rank == 0 || *differs);
        Extras {
            own: self.0.into_iter().zip(differences).map(stored).collect(),
            differ: differences.contains(&true),
        }
    }
}

/// What one rank's file has of each extra.
pub(crate) struct Extras {
    own: Vec<Option<Vec<u8>>>,
    pub(super) differ: bool,
}

impl Extras {
    /// Collective.
    pub(crate) fn save(
        group: &Group,
        extras: &[&dyn Resumable],
        error: impl Fn(String) -> DdpError,
    ) -> Result<Self> {
        let rank = group.rank();
        let own = OwnExtras::save(group.rank(), extras);
        let digests = own.as_ref().map(|own| own.digests(rank)).map_err(String::clone);
        let all = agree::on_outcome(group, "checkpoint extras", digests, &error)?;
        Ok(own.map_err(error)?.into_stored(rank, &all.differences()))
    }

    pub(super) fn len(&self) -> usize {
        self.own.len()
    }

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

/// `writers` is the number of ranks that wrote a file, which is all of them if an extra differed.
pub(super) fn restore(
    index: &Index,
    writers: usize,
    group: &Group,
    extras: &mut [&mut dyn Resumable],
) -> Result<(), String> {
    for (position, extra) in extras.iter_mut().enumerate() {
        let name = position.to_string();
        let world_size = group.world_size();
        let mut source = 0;
        if index.has(&kind(1), &name) {
            let problem = format!(
                "extra {position} differs among the {writers} ranks that saved it, and this job has {world_size}"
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
        let saved = index.read(&kind(source), &name, 0..0, &[])?;
        extra
            .restore(saved.as_bytes())
            .map_err(|reason| format!("extra {position} does not fit: {reason}"))?;
    }
    Ok(())
}
