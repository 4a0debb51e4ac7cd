//! What a run records and shows: its metrics on their way to rank 0's files and console, and its notes.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::lock;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::StepMetrics;
use super::console::Console;
use super::output::{self, Output};
use super::pipeline::Pipeline;
use crate::Together;
use crate::checkpoint::SharedBoundary;
use crate::error::Result;

/// A name's newest score, or a note of the program's.
#[derive(Serialize, Deserialize)]
pub(super) struct Note {
    pub(super) step: u64,
    pub(super) value: Value,
}

pub(super) type Notes = BTreeMap<String, Note>;

pub(super) struct Records {
    pub(super) group: Group,
    pub(super) folder: Option<PathBuf>,
    pub(super) boundary: SharedBoundary,
    pub(super) pipeline: Pipeline,
    /// Rank 0 has these two.
    pub(super) console: Option<Console>,
    pub(super) output: Option<Output>,
    pub(super) notes: Notes,
    /// Complete steps that `end_step` has yet to give.
    pub(super) unread: Vec<StepMetrics>,
}

impl Records {
    pub(super) fn say(&self, text: impl Display) {
        self.console.iter().for_each(|console| console.say(&text));
    }

    pub(super) fn write(&mut self, write: impl FnOnce(&mut Output)) {
        self.output.as_mut().map(write);
    }

    pub(super) fn note_values(&self) -> BTreeMap<String, Value> {
        self.notes.iter().map(|(name, note)| (name.clone(), note.value.clone())).collect()
    }

    pub(super) fn write_notes(&mut self) {
        self.output.iter_mut().for_each(|output| output.notes(&self.notes));
    }

    /// If the loop has asked for a batch since, gives what it logged before that to the last step.
    pub(super) fn sort_logged(&mut self) {
        self.pipeline.note_asks(lock(&self.boundary).asks);
    }

    /// Runs `work` on the pipeline, and records the steps that become complete, even if it then fails.
    pub(super) fn advance<T>(&mut self, work: impl FnOnce(&mut Pipeline) -> Result<T>) -> Result<T> {
        let outcome = work(&mut self.pipeline);
        for metrics in self.pipeline.take_complete() {
            self.write(|output| output.add(&metrics));
            self.console.iter_mut().for_each(|console| console.show(&metrics));
            self.unread.push(metrics);
        }
        outcome
    }

    /// Waits for all the steps that have ended. Collective.
    pub(super) fn flush(&mut self, replicas: &mut Together) -> Result<()> {
        self.advance(|pipeline| pipeline.flush(Some(replicas)))
    }

    /// Gives the last step what was logged in its tail. Collective.
    pub(super) fn close_tail(&mut self) -> Result<()> {
        self.sort_logged();
        if let Some((step, means)) = self.pipeline.close_tail()? {
            self.write(|output| output.set(step, means));
        }
        Ok(())
    }
}

impl Drop for Records {
    /// A checkpoint that is saved after this must not be ahead of the metrics.
    fn drop(&mut self) {
        let Some(folder) = self.folder.clone() else { return };
        if self.group.check().is_err() {
            let remains = self.pipeline.remains();
            let rank = self.group.rank();
            let write = move |step| output::leave_lines(&folder, rank, step, &remains.complete());
            lock(&self.boundary).before_rescue = Some(Box::new(write));
        } else if lock(&self.boundary).saves_on_drop() {
            // The step that has exploded has no metrics, which is an error here.
            let _ = self.close_tail().and_then(|()| self.advance(|pipeline| pipeline.flush(None)));
            self.write_notes();
        }
    }
}
