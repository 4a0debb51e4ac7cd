//! Opens a run. Whatever can be refused is, before the first step and before an earlier run's files change.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::console::Console;
use super::earlier::Start;
use super::models::Keeper;
use super::output::Output;
use super::pipeline::Pipeline;
use super::{Reserve, Run, RunConfig};
use crate::comm::serve_pending_gathers;
use crate::error::Result;
use crate::params::Entry;
use crate::resumable::DataPosition;
use crate::{CheckpointConfig, DdpError, Resumable, Together, agree};

impl RunConfig {
    /// Opens the folder, and if resuming restores `replicas` and `extras`, which are typically the loader and
    /// the schedule. `replicas` is `&mut replica`, or `first.with(&mut second)`. Collective.
    pub fn init<'a>(
        &self,
        replicas: impl Into<Together<'a>>,
        extras: &mut [&mut dyn Resumable],
    ) -> Result<Run> {
        let replicas = &mut replicas.into();
        let group = replicas.group().clone();
        let folder = self.folder.as_deref();
        let position = |extras: &[&mut dyn Resumable]| extras.iter().find_map(|extra| extra.data_position());
        self.validate().map_err(DdpError::Config)?;
        self.check_position(position(extras))?;
        replicas.catch_up()?;
        serve_pending_gathers(&group)?;
        // Machines may mount one folder under different names.
        agree::on_settings(
            &group,
            "RunConfig",
            &Self { folder: folder.map(|_| "set".into()), ..self.clone() },
        )?;

        extras.iter_mut().for_each(|extra| extra.rewind_if_untrained());
        let open = |folder: &Path| {
            let config = CheckpointConfig::new(folder.join("checkpoints"));
            config.with_keep(self.keep).with_resume(self.resume).init_together(replicas, extras)
        };
        let checkpoints = folder.map(open).transpose()?;
        let is_resumed = checkpoints.as_ref().is_some_and(|checkpoints| checkpoints.resumed_from().is_some());
        let step = replicas.steps();
        let position = position(extras);
        let left = self.steps_left(step, position);
        let planned = left.map(|left| step.saturating_add(left));

        let mut best = None;
        let mut output = None;
        let mut reserve = None;
        if let Some(folder) = folder {
            if self.export {
                let entries =
                    replicas.0.iter().flat_map(|replica| &replica.driver().layout().catalog.entries);
                reserve =
                    Some(Reserve::take(&group, folder, entries.map(Entry::bytes).sum::<usize>() as u64)?);
            }
            self.protect_earlier_run(
                &group,
                folder,
                Start { is_resumed, last_step: planned.unwrap_or(u64::MAX) },
            )?;
            best =
                self.best.clone().map(|goal| Keeper::open(&group, folder, goal, is_resumed)).transpose()?;
            let opened = (group.rank() == 0).then(|| Output::open(folder, step)).transpose();
            let opened = opened.map_err(|error| error.to_string());
            output = agree::on_success(&group, "a run's files", opened, DdpError::Config)?;
        }
        let run = Run {
            config: self.clone(),
            pipeline: Pipeline::new(replicas),
            checkpoints,
            guard: None,
            reserve,
            best,
            console: (group.rank() == 0).then(|| Console::new(step, planned, &self.unit)),
            output,
            group,
            started: step,
            ended: step,
            saved: step,
            saved_at: Instant::now(),
            position,
            notes: BTreeMap::new(),
            is_scored: false,
            has_scores: false,
            unread_metrics: Vec::new(),
            is_over: Arc::new((left == Some(0)).into()),
            signal: None,
        };
        if is_resumed {
            run.say(format!("resumed at step {step}"));
        }
        Ok(run)
    }

    pub(super) fn check_position(&self, position: Option<DataPosition>) -> Result<()> {
        match (self.epochs, position) {
            (Some(_), None) => {
                Err(DdpError::Config("`epochs` needs a training loader among the run's extras".into()))
            }
            _ => Ok(()),
        }
    }

    /// `None` if the end is not known.
    pub(super) fn steps_left(&self, step: u64, position: Option<DataPosition>) -> Option<u64> {
        let by_epochs = self.epochs.zip(position).and_then(|(epochs, position)| position.steps_until(epochs));
        by_epochs.into_iter().chain(self.max_steps.map(|most| most.saturating_sub(step))).min()
    }
}
