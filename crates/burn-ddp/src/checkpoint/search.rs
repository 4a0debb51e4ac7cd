//! Finds the checkpoint that all ranks go on from.

use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::say;

use super::folder::Folder;
use super::manifest::{Flaw, Manifest};
use crate::error::{DdpError, Result};

/// Ranks share out the checksums. A newer format is refused, and not passed over as damaged.
pub(crate) fn newest_whole<'a>(
    group: &Group,
    folder: &Folder,
    found: &'a [String],
) -> Result<(&'a String, Manifest)> {
    let mut flaws = Vec::new();
    for name in found.iter().rev() {
        let path = folder.path(name);
        let own = Manifest::read(&path)
            .and_then(|manifest| manifest.verify(&path, group.rank(), group.world_size()).map(|()| manifest));
        let all = group.exchange_as("checkpoint check", &own.as_ref().err().cloned())?;
        if all[0].is_none()
            && !group.exchange_as("checkpoint check", &path.exists())?.iter().all(|seen| *seen)
        {
            return Err(DdpError::checkpoint(
                path,
                "not every rank sees it: use a folder that all machines share",
            ));
        }
        match (all.into_iter().flatten().next(), own) {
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
