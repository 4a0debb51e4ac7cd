//! Puts a checkpoint into replicas and extras.

use std::path::Path;

use burn_ddp_launch::internal::say;

use crate::checkpoint::{Access, Directory, Extras, Manifest, Saved};
use crate::error::Result;
use crate::job::agree;
use crate::{DdpError, Together};

const DROPS_AVERAGE: &str = "it has an average of the weights, which the next checkpoints would lose: set \
    `with_ema_decay`, or start a new run from its weights";

/// Everything is read and checked on all ranks before a weight changes.
pub(super) fn restore(
    replicas: &mut Together,
    extras: &Extras,
    access: &Access,
    manifest: &Manifest,
    path: &Path,
) -> Result<()> {
    let group = replicas.group().clone();
    let before = replicas.steps();
    let mut cores = replicas.confirmed()?;
    let count = cores.len();
    let fail = |reason| DdpError::checkpoint(path, reason);
    let whose = |position: usize| {
        move |reason| if count > 1 { format!("for replica {}, {reason}", position + 1) } else { reason }
    };
    let saved = access.read(path, |open| {
        let open = |position: usize| {
            let catalog = &cores[position].driver.comm.layout().catalog;
            Saved::open(open, manifest, position, catalog).map_err(whose(position))
        };
        manifest.check_contents(count, &extras.names()).and_then(|()| (0..count).map(open).collect())
    })?;
    let saved: Vec<_> = agree::on_success(&group, "checkpoint open", saved, fail)?;
    let survey = |(first, stride)| Directory::survey(path, manifest, first, stride);
    let directory = access.share().map_or(Ok(Directory::default()), survey);
    let directory = agree::on_outcome(&group, "checkpoint survey", directory, fail)?;
    for (replica, saved) in cores.iter_mut().zip(&saved) {
        replica.switch(saved.switches())?;
    }
    let states = access.read(path, |open| {
        let read = |position: usize| {
            let replica = &cores[position];
            let driver = &replica.driver;
            let state = |names: Vec<_>| {
                saved[position].state(
                    open,
                    &directory,
                    driver.comm.layout(),
                    driver.comm.config().precision,
                    driver.comm.copy(),
                    &names,
                )
            };
            let state = replica.updater.state_names().and_then(state).map_err(whose(position))?;
            if state.average.is_some() && driver.comm.config().ema_decay.is_none() {
                return Err(whose(position)(DROPS_AVERAGE.into()));
            }
            Ok(state)
        };
        let states: Result<Vec<_>, _> = (0..count).map(read).collect();
        states.and_then(|states| saved[0].restore_extras(open, &group, extras).map(|()| states))
    })?;
    for (replica, state) in cores.iter_mut().zip(agree::on_success(&group, "checkpoint read", states, fail)?)
    {
        replica.set_state(state, &fail)?;
    }
    let after = replicas.steps();
    if before != 0 && before != after && group.rank() == 0 {
        let verb = if after < before { "rewinds" } else { "moves" };
        say::warn(format!(
            "resuming from {} {verb} training from step {before} to step {after}: \
             to save there without restoring, use `CheckpointConfig::open`",
            path.display()
        ));
    }
    Ok(())
}
