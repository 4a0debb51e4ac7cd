//! Finds out which ranks see the folder of checkpoints.
//!
//! The folder is the one that rank 0 sees. A *remote* rank does not, and neither uses nor changes what its own machine
//! has under that name. Its files [travel](super::transfer) to and from rank 0.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use burn_ddp_allreduce::internal::First;
use burn_ddp_allreduce::{Group, GroupError};

use super::folder::{Folder, unique_name};
use super::pack::Pack;
use super::transfer;
use crate::error::{DdpError, Result};
use crate::job::{Job, agree};

#[derive(Debug, Clone)]
pub(crate) struct Access {
    pub(super) group: Group,
    remote: BTreeSet<usize>,
}

impl Access {
    /// Rank 0 makes an empty draft, and each rank tries to write in it. Collective.
    ///
    /// So a folder that cannot be written fails now, and not hours in.
    pub(crate) fn probe(group: &Group, folder: &Folder) -> Result<Self> {
        let rank = group.rank();
        let name = unique_name();
        let made = if rank == 0 { fs::create_dir(folder.draft_path(&name)) } else { Ok(()) };
        let made = made.map(|()| First(name)).map_err(|error| error.to_string());
        let fail = |reason| DdpError::checkpoint(folder.path(""), reason);
        let First(name) = agree::on_outcome(group, "checkpoint folder probe", made, fail)?;

        let probe = folder.draft_path(&name);
        let own = probe.join(rank.to_string());
        let is_local = rank == 0 || fs::create_dir(&own).and_then(|()| fs::remove_dir(&own)).is_ok();
        let remote = BTreeSet::from_iter((!is_local).then_some(rank));
        let remote = Job::of(group).merge("checkpoint folder access", &remote);
        if rank == 0 {
            let _ = fs::remove_dir(probe);
        }
        Ok(Self { group: group.clone(), remote: remote? })
    }

    /// The lowest remote rank. `None` if all ranks share the folder.
    pub(crate) fn first_remote(&self) -> Option<usize> {
        self.remote.first().copied()
    }

    pub(super) fn is_remote(&self, rank: usize) -> bool {
        self.remote.contains(&rank)
    }

    pub(super) fn local_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.group.world_size()).filter(|rank| !self.is_remote(*rank))
    }

    /// This rank's position among those that see the folder, and their number. They share out the checks of its files.
    pub(crate) fn share(&self) -> Option<(usize, usize)> {
        let position = self.local_ranks().position(|rank| rank == self.group.rank())?;
        Some((position, self.local_ranks().count()))
    }

    /// Runs `read`, in which any rank may open the files of `checkpoint`, and no other collective is called. Collective.
    pub(crate) fn read<T>(&self, checkpoint: &Path, read: impl FnOnce(Open) -> T) -> Result<T, GroupError> {
        let from_disk = |file: &str| Pack::read(checkpoint, file);
        let result = if self.is_remote(self.group.rank()) {
            read(&|file| transfer::open(&self.group, 0, file))
        } else {
            read(&from_disk)
        };
        if !self.remote.is_empty() {
            transfer::serve(&self.group, from_disk)?;
        }
        Ok(result)
    }
}

/// Opens a checkpoint's file by its name.
pub(crate) type Open<'a> = &'a dyn Fn(&str) -> Result<Pack, String>;
