//! Finds the checkpoint that all ranks resume from.

use std::path::Path;

use burn_ddp_allreduce::internal::First;
use burn_ddp_launch::internal::say;

use super::access::Access;
use super::folder::{Folder, parse_name};
use super::manifest::{Flaw, Manifest};
use crate::error::{DdpError, Result};
use crate::job::Job;
use crate::job::agree;

/// The checkpoints that rank 0 sees, oldest first. Collective.
///
/// A newer one on another machine's disk is stale, or from a job whose machines were in another order. It is left alone,
/// and a `resume` names it.
pub(crate) fn list(access: &Access, folder: &Folder, resume: bool) -> Result<Vec<String>> {
    let group = &access.group;
    let rank = group.rank();
    let fail = |reason| DdpError::checkpoint(folder.path(""), reason);
    let listed = if rank == 0 { folder.list() } else { Ok(Vec::new()) };
    let First(names) = agree::on_outcome(group, "checkpoint list", listed.map(First), fail)?;
    if resume
        && access.is_remote(rank)
        && let Some(own) = folder.list().unwrap_or_default().pop()
        && parse_name(&own) > names.last().and_then(|name| parse_name(name))
    {
        say::warn(format!(
            "{} on rank {rank}'s machine is not used, since rank 0's keeps the checkpoints: \
             to resume from it, copy it there or make this machine the first",
            folder.path(&own).display()
        ));
    }
    Ok(names)
}

/// A newer format is refused, and not passed over as damaged. Collective.
pub(crate) fn newest_whole<'a>(
    access: &Access,
    folder: &Folder,
    found: &'a [String],
) -> Result<(&'a String, Manifest)> {
    let mut flaws = Vec::new();
    for name in found.iter().rev() {
        let path = folder.path(name);
        match check(access, &path)? {
            Ok(manifest) => return Ok((name, manifest)),
            Err(Flaw::Damaged(reason)) => {
                let flaw = format!("{} is damaged: {reason}", path.display());
                if access.group.rank() == 0 {
                    say::warn(&flaw);
                }
                flaws.push(flaw);
            }
            Err(flaw) => return Err(DdpError::checkpoint(path, flaw)),
        }
    }
    Err(DdpError::checkpoint(folder.path(""), format!("no checkpoint is whole: {}", flaws.join("; "))))
}

/// Rank 0 reads the manifest for all, and the ranks that see the folder share out the checksums.
fn check(access: &Access, checkpoint: &Path) -> Result<Result<Manifest, Flaw>> {
    let group = &access.group;
    let json = if group.rank() == 0 { Manifest::read_json(checkpoint) } else { Ok(Vec::new()) };
    let json = agree::on_first(group, "checkpoint manifest", json)?;
    let own = json.and_then(|json| Manifest::parse(&json)).and_then(|manifest| {
        let Some((first, stride)) = access.share() else { return Ok(manifest) };
        if !checkpoint.exists() {
            let rank = group.rank();
            return Err(Flaw::Unreadable(format!(
                "rank {rank} sees its folder, but not yet this: start again"
            )));
        }
        manifest.verify(checkpoint, first, stride).map(|()| manifest)
    });
    let flaw = Job::of(group).merge("checkpoint check", &own.as_ref().err().cloned().map(First))?;
    Ok(flaw.map_or(own, |First(flaw)| Err(flaw)))
}
