//! Saving and resuming a run.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use burn::module::Module;
use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::First;
use burn_ddp_config::require;
use burn_ddp_config::{json_config, setters};
use burn_ddp_launch::internal::say;
use serde::{Deserialize, Serialize};

use crate::checkpoint::{
    self, Claim, Contribution, Directory, Draft, Extras, Folder, FrozenWeights, Guard, Manifest, Rescue,
    Saved,
};
use crate::clock::{self, Activity};
use crate::comm::serve_pending_gathers;
use crate::error::Result;
use crate::params::State;
use crate::{DdpError, Replica, Resumable, Together, agree};

/// Where checkpoints go, and whether to go on from one.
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
    /// Checkpoints in `folder`, which all ranks must see, and which one job has at a time.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), keep: default_keep(), resume: false }
    }

    setters! {
        /// How many of the newest checkpoints are kept. Default: 3.
        with_keep(keep: usize);
        /// Goes on from the newest whole checkpoint, if the folder has any. Without this, a folder
        /// that has checkpoints is an error. Default: no.
        with_resume(resume: bool);
    }

    /// Opens the folder, and if resuming restores `replica` and `extras`, which are typically the
    /// loader and the schedule. Collective.
    pub fn init<M: Module>(
        &self,
        replica: &mut Replica<M>,
        extras: &mut [&mut dyn Resumable],
    ) -> Result<Checkpointer> {
        self.init_together(&mut replica.into(), extras)
    }

    pub(crate) fn init_together(
        &self,
        replicas: &mut Together,
        extras: &mut [&mut dyn Resumable],
    ) -> Result<Checkpointer> {
        replicas.catch_up()?;
        let group = replicas.group().clone();
        let (folder, claim) = self.claim(&group)?;
        let found = checkpoint::list(&group, &folder, self.resume)?;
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
            return Checkpointer::start(&group, folder, claim, &[], None);
        };
        if !self.resume {
            let reason = format!("it already holds {newest}: resume, or choose another folder");
            return Err(DdpError::checkpoint(&self.folder, reason));
        }
        let (name, manifest) = checkpoint::newest_whole(&group, &folder, &found)?;
        let path = folder.path(name);
        restore(replicas, extras, &manifest, &path)?;
        // Nothing is changed until a checkpoint has loaded.
        let damaged: Vec<_> = found.iter().rev().take_while(|found| *found != name).collect();
        Checkpointer::start(&group, folder, claim, &damaged, Some(path))
    }

    /// Opens the folder only to save in it, whatever it holds. This is for a second folder, such as that of
    /// the best model so far. Collective.
    pub fn open(&self, group: &Group) -> Result<Checkpointer> {
        let (folder, claim) = self.claim(group)?;
        Checkpointer::start(group, folder, claim, &[], None)
    }

    /// Rank 0 gets the claim.
    fn claim(&self, group: &Group) -> Result<(Folder, Option<Claim>)> {
        self.validate().map_err(DdpError::Config)?;
        serve_pending_gathers(group)?;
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

/// Everything is read and checked on all ranks before a weight changes.
fn restore(
    replicas: &mut Together,
    extras: &mut [&mut dyn Resumable],
    manifest: &Manifest,
    path: &Path,
) -> Result<()> {
    let group = replicas.group().clone();
    let before = replicas.steps();
    let count = replicas.0.len();
    let fail = |reason| DdpError::checkpoint(path, reason);
    let whose = |position: usize| {
        move |reason| if count > 1 { format!("for replica {}, {reason}", position + 1) } else { reason }
    };
    let open = |position: usize| {
        let catalog = &replicas.0[position].driver().layout().catalog;
        Saved::open(path, manifest, position, catalog).map_err(whose(position))
    };
    let saved = manifest.check_counts(count, extras.len()).and_then(|()| (0..count).map(open).collect());
    let saved: Vec<_> = agree::on_success(&group, "checkpoint open", saved, fail)?;
    let directory = Directory::survey(path, manifest, group.rank(), group.world_size());
    let directory = agree::on_outcome(&group, "checkpoint survey", directory, fail)?;
    for (replica, saved) in
        replicas.0.iter_mut().zip(&saved).filter(|(_, saved)| !saved.switches().is_empty())
    {
        replica.switch(saved.switches())?;
    }
    let read = |position: usize| {
        let replica = &replicas.0[position];
        let driver = replicas.0[position].driver();
        let state = |names: Vec<_>| {
            saved[position].state(&directory, driver.layout(), driver.config().precision, &names)
        };
        replica.optimizer_names().and_then(state).map_err(whose(position))
    };
    let states: Result<Vec<_>, _> = (0..count).map(read).collect();
    let states = states.and_then(|states| saved[0].restore_extras(&group, extras).map(|()| states));
    for (replica, state) in
        replicas.0.iter_mut().zip(agree::on_success(&group, "checkpoint read", states, fail)?)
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

fn segments(replicas: &Together) -> impl Iterator<Item = usize> {
    replicas.0.iter().map(|replica| replica.driver().layout().segments())
}

fn most_segments(replicas: &Together) -> usize {
    segments(replicas).max().expect("there is a replica")
}

/// Writes a run's checkpoints in the background. Call [`wait`](Self::wait) before the program ends.
#[derive(Debug)]
pub struct Checkpointer {
    group: Group,
    folder: Folder,
    /// On rank 0.
    claim: Option<Arc<Claim>>,
    /// Tells this run's drafts from those of one that was killed.
    run: String,
    saves: u64,
    writing: Option<(Draft, JoinHandle<Contribution>)>,
    resumed_from: Option<PathBuf>,
}

impl Checkpointer {
    fn start(
        group: &Group,
        folder: Folder,
        claim: Option<Claim>,
        damaged: &[&String],
        resumed_from: Option<PathBuf>,
    ) -> Result<Self> {
        let tidied = if group.rank() == 0 { folder.prepare(damaged) } else { Ok(String::new()) };
        let fail = |reason| DdpError::checkpoint(folder.path(""), reason);
        let First(run) = agree::on_outcome(group, "checkpoint folder", tidied.map(First), fail)?;
        Ok(Self {
            group: group.clone(),
            folder,
            claim: claim.map(Arc::new),
            run,
            saves: 0,
            writing: None,
            resumed_from,
        })
    }

    /// The checkpoint that the run went on from, if any.
    pub fn resumed_from(&self) -> Option<&Path> {
        self.resumed_from.as_deref()
    }

    /// Copies the state to host memory, and writes it on another thread. It first waits for the
    /// save before, and returns that one's error. Each rank's `extras` are saved, as their
    /// [`per_rank`](Resumable::per_rank) says. Collective.
    pub fn save<M: Module>(&mut self, replica: &mut Replica<M>, extras: &[&dyn Resumable]) -> Result<()> {
        self.save_together(&mut replica.into(), extras)
    }

    pub(crate) fn save_together(&mut self, replicas: &mut Together, extras: &[&dyn Resumable]) -> Result<()> {
        clock::during(&self.group.clone(), Activity::Aside, || self.start_saving(replicas, extras))
    }

    fn start_saving(&mut self, replicas: &mut Together, extras: &[&dyn Resumable]) -> Result<()> {
        serve_pending_gathers(&self.group)?;
        self.group.merge("checkpoint save", &())?;
        self.wait()?;
        let fail = |reason| DdpError::checkpoint(self.folder.path(""), reason);
        let buffers = replicas.0.iter_mut().map(|replica| replica.settle()).collect::<Result<Vec<_>>>()?;
        let extras = Extras::save(&self.group, extras, fail)?;
        let rank = self.group.rank();
        let writers = checkpoint::writers(most_segments(replicas), &extras, self.group.world_size());
        self.saves += 1;
        let name = format!("{}-{}", self.run, self.saves);
        let frozen = self.link_frozen(replicas, &name)?;
        let capture = |(position, buffers): (usize, _)| {
            let replica = &replicas.0[position];
            let driver = replicas.0[position].driver();
            let state = replica.state(buffers, rank < driver.layout().segments())?;
            let state = State { frozen_stamp: frozen.stamps[position], ..state };
            checkpoint::capture(
                state,
                driver.layout(),
                driver.config().precision,
                rank,
                frozen.must_be_written(),
            )
        };
        let parts = (self.claim.as_deref().map_or(Ok(()), Claim::note_save))
            .and_then(|()| buffers.into_iter().enumerate().map(capture).collect());
        let parts = agree::on_success(&self.group, "checkpoint copy", parts, fail)?;
        let (run, pieces) = checkpoint::join(parts, extras, rank);

        let draft = Draft::new(&self.folder, &name, run, writers, frozen);
        let own = draft.clone();
        self.writing = Some((draft, std::thread::spawn(move || own.contribute(rank, pieces))));
        Ok(())
    }

    /// What lets the survivors of a fault save `replicas` here.
    pub(crate) fn guard(&self, replicas: &Together) -> Result<Guard> {
        let rescue =
            Rescue::new(&self.group, &self.folder, &self.run, self.claim.clone(), most_segments(replicas));
        Guard::new(&self.group, rescue, segments(replicas).collect())
    }

    /// Rank 0's stamps and links count. Collective.
    fn link_frozen(&self, replicas: &Together, draft: &str) -> Result<FrozenWeights> {
        let stamps: Vec<_> = replicas.0.iter().map(|replica| replica.frozen_stamp()).collect();
        if stamps.iter().all(Option::is_none) {
            return Ok(FrozenWeights::unlinked(stamps));
        }
        let own = (self.group.rank() == 0).then(|| FrozenWeights::link(&self.folder, draft, stamps));
        Ok(agree::on_first(&self.group, "frozen weights", own)?.expect("rank 0 has looked"))
    }

    /// Returns once the last save is whole and durable, or with its error on every rank. Collective.
    pub fn wait(&mut self) -> Result<()> {
        let Some((draft, writer)) = self.writing.take() else { return Ok(()) };
        let fail = |reason| {
            DdpError::checkpoint(
                self.folder.path(""),
                format!("could not save step {}: {reason}", draft.step()),
            )
        };
        let panicked = |_| Contribution { is_committer: true, outcome: Err("the writer panicked".into()) };
        let Contribution { is_committer, outcome } = writer.join().unwrap_or_else(panicked);
        let has_committer = self.group.merge("checkpoint committer", &is_committer)?;
        let written = agree::on_outcome(&self.group, "checkpoint write", outcome, fail);
        if has_committer {
            return written;
        }
        let concluded = if self.group.rank() == 0 { draft.conclude(written.is_ok()) } else { Ok(()) };
        written?;
        agree::on_outcome(&self.group, "checkpoint commit", concluded, fail)
    }
}

impl Drop for Checkpointer {
    /// Finishes this rank's part, so that a program that ends early still leaves its checkpoint.
    fn drop(&mut self) {
        if let Some((draft, writer)) = self.writing.take()
            && let Ok(Contribution { outcome: Err(reason), .. }) = writer.join()
        {
            say::error(format!("could not save step {}: {reason}", draft.step()));
        }
    }
}
