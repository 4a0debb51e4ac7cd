//! The program's own state. Rank 0 stores it, and so does every other rank where they differ.

use burn::tensor::TensorData;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::say;
use sha2::{Digest, Sha256};

use super::pieces::{EXTRA, Index, Pieces};
use crate::agree;
use crate::error::{DdpError, Result};
use crate::resumable::{PerRank, Resumable};

fn kind(rank: usize) -> String {
    if rank == 0 { EXTRA.into() } else { format!("{EXTRA}.{rank}") }
}

/// What this rank stores of each extra.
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
        let is_first = group.rank() == 0;
        let save = |(position, extra): (usize, &&dyn Resumable)| {
            let saved = match extra.per_rank() {
                PerRank::Never if !is_first => Ok(None),
                // Such as a log that only rank 0 keeps.
                PerRank::IfItDiffers if !is_first => Ok(extra.save().ok()),
                _ => extra.save().map(Some),
            };
            saved.map_err(|reason| format!("extra {position} cannot be saved: {reason}"))
        };
        let own: Result<Vec<_>, String> = extras.iter().enumerate().map(save).collect();
        let digest = |bytes: &Option<Vec<u8>>| bytes.as_ref().map(|bytes| Sha256::digest(bytes).to_vec());
        let digests = own.as_ref().map(|own| Vec::from_iter(own.iter().map(digest))).map_err(String::clone);
        let all = agree::on_outcome(group, "checkpoint extras", digests, &error)?;
        let differs = |position: usize| {
            let digests: Option<Vec<_>> = all.iter().map(|theirs| theirs.get(position)?.as_ref()).collect();
            digests.is_some_and(|digests| digests.iter().any(|digest| *digest != digests[0]))
        };
        let stored = |(position, bytes): (usize, Option<_>)| bytes.filter(|_| is_first || differs(position));
        let own = own.map_err(error)?.into_iter().enumerate().map(stored).collect();
        Ok(Self { own, differ: (0..all[0].len()).any(differs) })
    }

    pub(super) fn len(&self) -> usize {
        self.own.len()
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
        let (name, world_size) = (position.to_string(), group.world_size());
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
