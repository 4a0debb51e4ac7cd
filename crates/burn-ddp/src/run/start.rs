//! Opens a run. Whatever can be refused is, before the first step and before an earlier run's files change.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::console::Console;
use super::earlier::{self, CHECKPOINTS, Start};
use super::models::Keeper;
use super::output::{self, Output};
use super::pipeline::Pipeline;
use super::records::Records;
use super::saving::Saving;
use super::work::Work;
use super::{Reserve, Run, RunConfig};
use crate::checkpoint::{Boundary, Extras};
use crate::error::Result;
use crate::extra::DataPosition;
use crate::job::agree;
use crate::params::Entry;
use crate::step::RunLink;
use crate::{CheckpointConfig, Checkpointed, DdpError, Together};

impl RunConfig {
    /// Opens the folder, and if resuming restores `replicas` and `extras`. Collective.
    ///
    /// `replicas` is `&mut replica`, or `first.with(&mut second)`. `extras` are the program's other state, each under
    /// a name: typically the loader, and the schedule in an [`Extra`](crate::Extra).
    pub fn init<'a, 'e>(
        &self,
        replicas: impl Into<Together<'a>>,
        extras: &[(&str, &'e dyn Checkpointed)],
    ) -> Result<Run<'e>> {
        let replicas = &mut replicas.into();
        let group = replicas.group().clone();
        let folder = self.folder.as_deref();
        self.validate().map_err(DdpError::Config)?;
        replicas.confirmed()?;
        // Machines may mount one folder under different names.
        let mut settings = self.clone();
        settings.folder = folder.map(|_| "set".into());
        agree::on_settings(&group, "RunConfig", &settings)?;
        let extras = Extras::new(&group, extras)?;
        if self.epochs.is_some() && extras.data_position().is_none() {
            return Err(DdpError::Config("`epochs` needs a training loader among the run's extras".into()));
        }

        extras.rewind_if_untrained();
        let has_finished = || folder.is_some_and(earlier::has_finished_unasked);
        let sets_checkpoints_aside =
            agree::on_first(&group, "earlier checkpoints", !self.resume && has_finished())?;
        let open = |folder: &Path| {
            let config = CheckpointConfig::new(folder.join(CHECKPOINTS)).with_keep(self.keep);
            if sets_checkpoints_aside {
                config.open_to_save(&group)
            } else {
                config.with_resume(self.resume).open_and_restore(replicas, &extras)
            }
        };
        let checkpoints = folder.map(open).transpose()?;
        let is_resumed = checkpoints.as_ref().is_some_and(|checkpoints| checkpoints.resumed_from.is_some());
        let step = replicas.steps();
        let position = extras.data_position();
        let has_ended = is_resumed && folder.is_some_and(|folder| output::early_end(folder) == Some(step));
        let has_ended = agree::on_first(&group, "early end", has_ended)?;
        let left = if has_ended { Some(0) } else { self.steps_left(step, position) };
        let (work, left) = Work::new(&extras, step, left);
        let planned = left.map(|left| step.saturating_add(left));

        let mut best = None;
        let mut output = None;
        let mut reserve = None;
        if let Some(folder) = folder {
            if is_resumed && position.is_some_and(|position| !position.has_global_batch) {
                earlier::warn_if_batch_was_kept(&group, folder);
            }
            if self.export {
                let entries = replicas.drivers().flat_map(|driver| &driver.comm.layout().catalog.entries);
                reserve =
                    Some(Reserve::take(&group, folder, entries.map(Entry::bytes).sum::<usize>() as u64)?);
            }
            self.protect_earlier_run(
                &group,
                folder,
                Start { is_resumed, sets_checkpoints_aside, last_step: planned.unwrap_or(u64::MAX) },
            )?;
            best =
                self.best.clone().map(|goal| Keeper::open(&group, folder, goal, is_resumed)).transpose()?;
            let opened = (group.rank() == 0).then(|| Output::open(folder, step, has_ended)).transpose();
            let opened = opened.map_err(|error| error.to_string());
            output = agree::on_success(&group, "a run's files", opened, DdpError::Config)?;
        }
        let boundary =
            Boundary::new(group.rank(), replicas.drivers().len(), &extras, self.rescue && folder.is_some());
        for (position, replica) in replicas.confirmed()?.into_iter().enumerate() {
            replica.run = Some(RunLink { boundary: boundary.clone(), guard: None, position });
        }
        let records = Records {
            group: group.clone(),
            folder: self.folder.clone(),
            boundary: boundary.clone(),
            pipeline: Pipeline::new(replicas)?,
            console: (group.rank() == 0).then(|| Console::new(step, planned, work, &self.unit)),
            notes: match &output {
                Some(output) if is_resumed => output.notes_until(step),
                _ => Default::default(),
            },
            output,
            unread: Vec::new(),
        };
        let run = Run {
            setup: describe(replicas, position)?,
            config: self.clone(),
            records,
            saving: checkpoints.map(|saver| Saving::new(&group, saver, boundary.clone(), &extras)),
            extras,
            boundary,
            guard: None,
            reserve,
            has_own_model: false.into(),
            best,
            group,
            started: step,
            ended: step,
            position,
            is_save_asked_for: false,
            is_end_saved: false,
            is_scored: false,
            has_scores: false,
            has_plain_copies: replicas
                .drivers()
                .any(|driver| driver.comm.strategy.copies() > 1 && driver.comm.config().power_sgd.is_none()),
            is_over: Arc::new((left == Some(0)).into()),
            signal: None,
            has_put_off_signal: false,
        };
        if has_ended {
            run.say(format!(
                "the run ended early at step {step}: to train on, delete its {}",
                output::EARLY_END
            ));
        } else if is_resumed {
            run.say(format!("resumed at step {step}"));
        }
        Ok(run)
    }

    /// `None` if the end is not known. Under a batch that grows, they are steps of its first size.
    pub(super) fn steps_left(&self, step: u64, position: Option<DataPosition>) -> Option<u64> {
        let step = position.and_then(|position| position.grown).map_or(step, |grown| grown.base_steps);
        let by_epochs = self.epochs.zip(position).and_then(|(epochs, position)| position.steps_until(epochs));
        by_epochs.into_iter().chain(self.max_steps.map(|most| most.saturating_sub(step))).min()
    }
}

/// How the run trains. A second replica has `strategy_2` and `optimizer_2`, and so on.
fn describe(replicas: &mut Together, position: Option<DataPosition>) -> Result<BTreeMap<String, Value>> {
    let command = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let mut setup = BTreeMap::from([("command".into(), command.collect())]);
    setup.extend(position.map(|position| ("global_batch".into(), position.global_batch.into())));
    for (number, replica) in (1..).zip(replicas.confirmed()?) {
        let suffix = if number == 1 { String::new() } else { format!("_{number}") };
        setup.insert(format!("strategy{suffix}"), replica.driver.comm.strategy.to_string().into());
        setup.insert(format!("optimizer{suffix}"), replica.updater.describe().into());
    }
    Ok(setup)
}
