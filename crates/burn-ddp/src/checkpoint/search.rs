//! Finds the checkpoint that all ranks go on from.

use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::First;
use burn_ddp_launch::internal::say;

use super::folder::Folder;
use super::manifest::{Flaw, Manifest};
use crate::error::{DdpError, Result};
use crate::job::Job;
use crate::job::agree;

const SHARE: &str = "use a folder that all machines share";

/// The checkpoints that rank 0 sees, oldest first. To `resume`, no rank may see a newer one.
pub(crate) fn list(group: &Group, folder: &Folder, resume: bool) -> Result<Vec<String>> {
    let fail = |reason| DdpError::checkpoint(folder.path(""), reason);
    let own = agree::on_success(group, "checkpoint search", folder.list(), fail)?;
    let names = agree::on_first(group, "checkpoint list", own.clone())?;
    let unknown = own.last().filter(|newest| resume && !names.contains(newest));
    match Job::of(group)
        .merge("checkpoint search", &unknown.map(|newest| First((group.rank(), newest.clone()))))?
    {
        Some(First((rank, newest))) => {
            Err(fail(format!("rank {rank} sees {newest} there, and rank 0 does not: {SHARE}")))
        }
        None => Ok(names),
    }
}

/// Ranks share out the checksums. A newer format is refused, and not passed over as damaged.
pub(crate) fn newest_whole<'a>(
    group: &Group,
    folder: &Folder,
    found: &'a [String],
) -> Result<(&'a String, Manifest)> {
    let mut flaws = Vec::new();
    for name in found.iter().rev() {
        let path = folder.path(name);
        let manifest = Manifest::read(&path);
        // Machines' own disks can hold different checkpoints of one name.
        let sum = manifest.as_ref().ok().map(|manifest| manifest.sha256.clone());
        let first = agree::on_first(group, "checkpoint check", sum.clone())?;
        let differs = !path.exists() || sum.zip(first).is_some_and(|(own, first)| own != first);
        if let Some(First(rank)) =
            Job::of(group).merge("checkpoint check", &differs.then(|| First(group.rank())))?
        {
            return Err(DdpError::checkpoint(
                path,
                format!("rank {rank} does not see what rank 0 does: {SHARE}"),
            ));
        }
        let own = manifest
            .and_then(|manifest| manifest.verify(&path, group.rank(), group.world_size()).map(|()| manifest));
        let flaw = Job::of(group).merge("checkpoint check", &own.as_ref().err().cloned().map(First))?;
        match (flaw.map(|First(flaw)| flaw), own) {
            (None, Ok(manifest)) => return Ok((name, manifest)),
            (Some(Flaw::Damaged(reason)), _) => {
                let flaw = format!("{} is damaged: {reason}", path.display());
                if group.rank() == 0 {
                    say::warn(&flaw);
                }
                flaws.push(flaw);
            }
            (Some(flaw), _) | (None, Err(flaw)) => return Err(DdpError::checkpoint(path, flaw)),
        }
    }
    Err(DdpError::checkpoint(folder.path(""), format!("no checkpoint is whole: {}", flaws.join("; "))))
}
