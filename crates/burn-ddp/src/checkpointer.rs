//! Saving and resuming a run.

use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use burn::module::Module;
use burn_ddp_allreduce::Group;
use burn_ddp_config::require;
use burn_ddp_config::{json_config, setters};
use burn_ddp_launch::internal::say;
use serde::{Deserialize, Serialize};

use crate::checkpoint::{self, Draft, Folder};
use crate::error::Result;
use crate::{DdpError, Replica, Resumable, agree};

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
    /// Checkpoints in `folder`, which all ranks must see.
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
        self.validate().map_err(DdpError::Config)?;
        let (group, folder) = (replica.group().clone(), Folder::new(self.folder.clone(), self.keep));
        let fail = |reason| DdpError::checkpoint(&self.folder, reason);
        replica.serve_pending_gathers()?;
        let found = agree::on_outcome(&group, "checkpoint search", folder.list(), fail)?.swap_remove(0);
        let mut resumed_from = None;
        if let Some(newest) = found.last() {
            if !self.resume {
                return Err(fail(format!("it already holds {newest}: resume, or choose another folder")));
            }
            let (name, manifest) = checkpoint::newest_whole(&group, &folder, &found)?;
            let path = folder.path(name);
            let fail = |reason| DdpError::checkpoint(&path, reason);
            // Everything is read and checked on all ranks before the replica changes.
            let state = replica.optimizer_names().and_then(|names| {
                checkpoint::load(&path, &manifest, replica.layout(), replica.precision(), &names, extras)
            });
            let state = agree::on_success(&group, "checkpoint read", state, fail)?;
            replica.set_state(state, fail)?;
            resumed_from = Some(name.clone());
        }
        // Nothing is changed until a checkpoint has loaded.
        let damaged: Vec<_> =
            found.iter().rev().take_while(|name| Some(*name) != resumed_from.as_ref()).collect();
        let tidied = if group.rank() == 0 { folder.prepare(&damaged) } else { Ok(String::new()) };
        let run = agree::on_outcome(&group, "checkpoint folder", tidied, fail)?.swap_remove(0);
        let resumed_from = resumed_from.map(|name| folder.path(&name));
        Ok(Checkpointer { group, folder, run, saves: 0, writing: None, resumed_from })
    }

    fn validate(&self) -> Result<(), String> {
        require(self.keep > 0, "keep", self.keep, "at least 1")
    }
}

/// Writes a run's checkpoints in the background. Call [`wait`](Self::wait) before the program ends.
#[derive(Debug)]
pub struct Checkpointer {
    group: Group,
    folder: Folder,
    /// Tells this run's drafts from those of one that was killed.
    run: String,
    saves: u64,
    writing: Option<(Draft, JoinHandle<Result<(), String>>)>,
    resumed_from: Option<PathBuf>,
}

impl Checkpointer {
    /// The checkpoint that the run went on from, if any.
    pub fn resumed_from(&self) -> Option<&Path> {
        self.resumed_from.as_deref()
    }

    /// Copies the state to host memory, and writes it on another thread. It first waits for the
    /// save before, and returns that one's error. `extras` are saved from rank 0. Collective.
    pub fn save<M: Module>(&mut self, replica: &mut Replica<M>, extras: &[&dyn Resumable]) -> Result<()> {
        replica.serve_pending_gathers()?;
        self.group.exchange_as("checkpoint save", &())?;
        self.wait()?;
        let buffers = replica.agree_on_buffers()?;
        let (layout, rank) = (replica.layout(), self.group.rank());
        let writers = checkpoint::writers(layout, self.group.world_size());
        let state = replica.state(buffers, rank < writers);
        let captured = state.and_then(|state| checkpoint::capture(state, layout, rank, extras));
        let fail = |reason| DdpError::checkpoint(self.folder.path(""), reason);
        let (run, pieces) = agree::on_success(&self.group, "checkpoint copy", captured, fail)?;

        self.saves += 1;
        let draft = self.folder.draft(&format!("{}-{}", self.run, self.saves), run, writers);
        let own = draft.clone();
        self.writing = Some((draft, std::thread::spawn(move || own.contribute(rank, pieces))));
        Ok(())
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
        let written = writer.join().unwrap_or_else(|_| Err("the writer panicked".into()));
        let written = agree::on_outcome(&self.group, "checkpoint write", written, fail);
        let concluded = if self.group.rank() == 0 { draft.conclude(written.is_ok()) } else { Ok(()) };
        written?;
        agree::on_outcome(&self.group, "checkpoint commit", concluded, fail).map(drop)
    }
}

impl Drop for Checkpointer {
    /// Finishes this rank's part, so that a program that ends early still leaves its checkpoint.
    fn drop(&mut self) {
        if let Some((draft, writer)) = self.writing.take()
            && let Ok(Err(reason)) = writer.join()
        {
            say::error(format!("could not save step {}: {reason}", draft.step()));
        }
    }
}
