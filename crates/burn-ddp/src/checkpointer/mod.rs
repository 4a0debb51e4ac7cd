//! Saving and resuming a run.

mod saver;

use std::path::{Path, PathBuf};

use burn::module::Module;
use burn_ddp_allreduce::Group;
use burn_ddp_common::{json_config, require, setters};
use burn_ddp_launch::internal::say;
use serde::{Deserialize, Serialize};

pub(crate) use self::saver::Saver;
use crate::checkpoint::{self, Access, Claim, Directory, Extras, Folder, Manifest, Saved};
use crate::error::Result;
use crate::job::agree;
use crate::{Checkpointed, DdpError, Replica, Together};

const DROPS_AVERAGE: &str = "it has an average of the weights, which the next checkpoints would lose: set \
    `with_ema_decay`, or start a new run from its weights";

/// Where checkpoints go, and whether to resume from one.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CheckpointConfig {
    folder: PathBuf,
    #[serde(default = "default_keep")]
    keep: usize,
    #[serde(default)]
    resume: bool,
}
json_config!(CheckpointConfig);

fn default_keep() -> usize {
    3
}

impl CheckpointConfig {
    /// Checkpoints in `folder`, which one job has at a time. If not all ranks see it, rank 0's machine keeps it, and
    /// the other ranks' shards travel there and back.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), keep: default_keep(), resume: false }
    }

    setters! {
        /// How many of the newest checkpoints are kept. Default: 3.
        with_keep(keep: usize);
        /// Resumes from the newest whole checkpoint, if the folder has any. Without this, a folder
        /// that has checkpoints is an error. Default: no.
        with_resume(resume: bool);
    }

    /// Opens the folder, and if resuming restores `replica` and `extras`. Collective.
    ///
    /// `extras` are the program's other state, each under a name: typically the loader, and the schedule in an
    /// [`Extra`](crate::Extra). Every save has them.
    pub fn init<'a, M: Module>(
        &self,
        replica: &mut Replica<M>,
        extras: &[(&str, &'a dyn Checkpointed)],
    ) -> Result<Checkpointer<'a>> {
        let replicas = &mut Together::from(replica);
        replicas.confirmed()?;
        let extras = Extras::new(replicas.group(), extras)?;
        Ok(Checkpointer { saver: self.open_and_restore(replicas, &extras)?, extras })
    }

    pub(crate) fn open_and_restore(&self, replicas: &mut Together, extras: &Extras) -> Result<Saver> {
        let group = replicas.group().clone();
        let (folder, claim) = self.claim(&group)?;
        let access = Access::probe(&group, &folder)?;
        if let (Some(rank), 0) = (access.first_remote(), group.rank()) {
            let folder = self.folder.display();
            say::info(format!(
                "rank {rank} does not see {folder}, so rank 0's machine keeps the checkpoints"
            ));
        }
        let found = checkpoint::list(&access, &folder, self.resume)?;
        let Some(newest) = found.last() else {
            if self.resume && group.rank() == 0 {
                let hint = folder.nested().map(|nested| format!("; there are some in {}", nested.display()));
                let folder = self.folder.display();
                let step = replicas.steps();
                say::info(format!(
                    "no checkpoint in {folder}, so training starts at step {step}{}",
                    hint.unwrap_or_default()
                ));
            }
            return Saver::start(&group, access, folder, claim, &[], None);
        };
        if !self.resume {
            let reason = format!("it already holds {newest}: resume, or choose another folder");
            return Err(DdpError::checkpoint(&self.folder, reason));
        }
        let (name, manifest) = checkpoint::newest_whole(&access, &folder, &found)?;
        let path = folder.path(name);
        restore(replicas, extras, &access, &manifest, &path)?;
        // Nothing is changed until a checkpoint has loaded.
        let damaged: Vec<_> = found.iter().rev().take_while(|found| *found != name).collect();
        Saver::start(&group, access, folder, claim, &damaged, Some(path))
    }

    /// Opens the folder only to save in it, whatever it holds. This is for a second folder, such as that of
    /// the best model so far. Collective.
    pub fn open<'a>(
        &self,
        group: &Group,
        extras: &[(&str, &'a dyn Checkpointed)],
    ) -> Result<Checkpointer<'a>> {
        let extras = Extras::new(group, extras)?;
        Ok(Checkpointer { saver: self.open_to_save(group)?, extras })
    }

    pub(crate) fn open_to_save(&self, group: &Group) -> Result<Saver> {
        let (folder, claim) = self.claim(group)?;
        let access = Access::probe(group, &folder)?;
        Saver::start(group, access, folder, claim, &[], None)
    }

    /// Rank 0 gets the claim.
    fn claim(&self, group: &Group) -> Result<(Folder, Option<Claim>)> {
        self.validate().map_err(DdpError::Config)?;
        let folder = Folder::new(self.folder.clone(), self.keep);
        let take =
            || folder.check().and_then(|()| Claim::take(&self.folder).map_err(|error| error.to_string()));
        let claim = (group.rank() == 0).then(take).transpose();
        let fail = |reason| DdpError::checkpoint(&self.folder, reason);
        let claim = agree::on_success(group, "checkpoint lock", claim, fail)?;
        Ok((folder, claim))
    }

    fn validate(&self) -> Result<(), String> {
        require(self.keep > 0, "keep", self.keep, "at least 1")
    }
}

/// Writes checkpoints in the background. Call [`wait`](Self::wait) before the program ends.
#[derive(derive_more::Debug)]
#[debug("Checkpointer({:?}, extras {:?})", self.saver, self.extras.names())]
pub struct Checkpointer<'a> {
    saver: Saver,
    extras: Extras<'a>,
}

impl Checkpointer<'_> {
    /// The checkpoint that the run went on from, if any. It is on rank 0's machine.
    pub fn resumed_from(&self) -> Option<&Path> {
        self.saver.resumed_from.as_deref()
    }

    /// Copies the state to host memory, and writes it on another thread. Collective.
    ///
    /// Ranks that do not see the folder send their shards to rank 0 before it returns.
    ///
    /// It first waits for the save before, and returns that one's error. Each rank's extras are saved, as their
    /// [`per_rank`](crate::Resumable::per_rank) says.
    pub fn save<M: Module>(&mut self, replica: &mut Replica<M>) -> Result<()> {
        self.saver.save(&mut replica.into(), &self.extras)
    }

    /// Returns once the last save is whole and durable, or with its error on every rank. Collective.
    pub fn wait(&mut self) -> Result<()> {
        self.saver.wait()
    }
}

/// Puts a checkpoint into replicas and extras. Everything is read and checked on all ranks before a weight changes.
fn restore(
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
        replica.set_state(state, fail)?;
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
