//! Progress, metrics, checkpoints and an end, for a loop that the program writes.

mod advice;
mod batches;
mod checkpoints;
mod config;
mod console;
mod earlier;
mod ending;
mod logged;
mod metrics;
mod models;
mod output;
mod pipeline;
mod records;
mod reserve;
mod saving;
mod start;
mod step;
mod totals;
mod work;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::lock;
use serde_json::Value;

pub use self::config::{Best, RunConfig};
pub use self::logged::Metric;
pub use self::metrics::StepMetrics;
use self::models::Keeper;
use self::records::{Note, Records};
pub use self::reserve::Reserve;
use self::saving::Saving;
use crate::checkpoint::{Extras, Guard, SharedBoundary};
use crate::error::Result;
use crate::extra::DataPosition;
use crate::job::Job;
use crate::job::clock::{self, Activity};
use crate::{DdpError, Together};

/// Shows, records, saves and ends a training loop. [`RunConfig::init`] builds it.
///
/// It borrows the extras that `init` was given, such as the loader. Each method takes the replica, or
/// `first.with(&mut second)` for several. The run's steps are the first replica's.
///
/// ```
/// # use burn::{nn::LinearConfig, optim::SgdConfig, tensor::Tensor};
/// # let group = burn_ddp::GroupConfig::new().init()?;
/// # let device = group.device().autodiff();
/// # let mut replica = burn_ddp::DdpConfig::new().init(&group, LinearConfig::new(4, 1).init(&device), SgdConfig::new().init())?;
/// # let folder = tempfile::tempdir().unwrap();
/// # let (folder, batches) = (folder.path(), std::iter::repeat(Tensor::<2>::ones([8, 4], &device)));
/// let config = burn_ddp::RunConfig::new(folder).with_max_steps(50).with_checkpoint_minutes(30.0).with_resume(true);
/// let mut run = config.init(&mut replica, &[])?;
/// for x in run.batches(batches) {
///     let y = replica.model().forward(x);
///     run.log("largest output", y.clone().max())?;
///     run.step(&mut replica, 0.1, (y.square().mean(), 8))?;
/// }
/// run.finish(&mut replica)?;
/// # assert!(folder.join("report.html").exists());
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
#[derive(derive_more::Debug)]
#[doc(alias("SummaryWriter", "tqdm"))]
#[debug("Run({:?}, step {})", self.config, self.ended)]
pub struct Run<'e> {
    config: RunConfig,
    group: Group,
    extras: Extras<'e>,
    boundary: SharedBoundary,
    /// These two finish their work as they are dropped, in this order.
    records: Records,
    saving: Option<Saving>,
    /// Set at the first guarded step.
    guard: Option<Arc<Mutex<Guard>>>,
    best: Option<Keeper>,
    /// The disk space that is held for `model.bpk`.
    reserve: Option<Reserve>,
    /// Whether the program has held space for a model that it writes itself.
    has_own_model: Cell<bool>,
    /// The step at the start, and at the last `end_step`.
    started: u64,
    ended: u64,
    /// The loader's place at the last `end_step`.
    position: Option<DataPosition>,
    /// Whether the program or a signal has asked for a checkpoint.
    is_save_asked_for: bool,
    /// Whether the last checkpoint is written, so that `finish` must not add what followed the loop.
    is_end_saved: bool,
    /// Whether there has been a score since the last `end_step`.
    is_scored: bool,
    has_scores: bool,
    /// The strategy, the optimizer, the global batch and the command line, by name.
    setup: BTreeMap<String, Value>,
    /// Whether a replica sums whole gradients over its copies.
    has_plain_copies: bool,
    /// Shared with the iterators that `batches` returns.
    is_over: Arc<AtomicBool>,
    /// The signal that has ended the run early.
    signal: Option<i32>,
    has_put_off_signal: bool,
}

impl Run<'_> {
    /// Adds a value to this step's mean of `name`, over all calls and ranks. It waits neither for the device
    /// nor for other ranks, and these may log other names, or none.
    ///
    /// A value that follows a step is that step's, until the loop asks for its next [batch](Self::batches).
    pub fn log(&mut self, name: &str, value: impl Into<Metric>) -> Result<()> {
        self.check_name(name)?;
        self.records.sort_logged();
        self.records.pipeline.open.logged.add(name, value.into(), &self.group.device());
        Ok(())
    }

    /// Records, prints and returns an evaluation of the current weights: the mean of each rank's `total` over
    /// its `count` samples. If it is the [best](RunConfig::with_best) so far, the model is kept: the
    /// weights or their average, whichever was just evaluated. Collective.
    ///
    /// Once a signal has ended the loop, it only returns the mean. In a loop that then starts on another epoch, it gives
    /// [`DdpError::Interrupted`].
    pub fn score<'a>(
        &mut self,
        replicas: impl Into<Together<'a>>,
        name: &str,
        total: f64,
        count: usize,
    ) -> Result<f64> {
        let replicas = &mut self.accept(replicas)?;
        self.check_name(name)?;
        lock(&self.boundary).note_evaluation();
        clock::during(&self.group.clone(), Activity::Aside, || {
            replicas.confirmed()?;
            let stop = (self.is_past_its_stop(), lock(&self.boundary).asks_in_vain > 1);
            let ((total, count), (is_past_stop, ignores_stop)) =
                Job::of(&self.group).merge(&format!("mean of `{name}`"), &((total, count), stop))?;
            let value = total / count as f64;
            let step = replicas.steps();
            self.save_if_loop_is_done(replicas)?;
            if self.signal.is_some() && ignores_stop {
                return Err(DdpError::Interrupted);
            }
            if is_past_stop {
                return Ok(value);
            }
            if step > self.ended {
                self.records.pipeline.open.scores.insert(name.into(), value);
            } else {
                self.records.flush(replicas)?;
                self.records.pipeline.note_score(name);
                self.records.write(|output| output.set(step, [(name.into(), value)].into()));
            }
            self.say(format!("step {step}: {name} {value:.4}"));
            self.records.notes.insert(name.into(), Note { step, value: value.into() });
            self.records.write_notes();
            self.is_scored = true;
            self.has_scores = true;
            self.best.as_mut().map_or(Ok(()), |best| best.consider(replicas, name, value))?;
            // A rank that gets past this may save the step after a fault, so rank 0 must have written the score.
            Job::of(&self.group).meet("end of a score")?;
            Ok(value)
        })
    }

    /// Puts rank 0's `value` in `summary.json` and in the report, such as a setting of the run.
    pub fn note(&mut self, name: &str, value: impl Into<Value>) {
        self.records.notes.insert(name.into(), Note { step: self.ended, value: value.into() });
    }

    /// Prints rank 0's `text` above the bar. A closed pipe is no error.
    pub fn say(&self, text: impl Display) {
        self.records.say(text);
    }

    /// Whether the run has reached its limit, or was told to stop. All ranks get the same answer.
    ///
    /// A loop without [`batches`](Self::batches) asks this before each batch. A checkpoint then has all that the loop
    /// did up to there.
    pub fn is_over(&self) -> bool {
        let is_over = self.is_over.load(Relaxed);
        lock(&self.boundary).ask_if_over(&self.extras, is_over);
        is_over
    }

    /// Whether a signal has ended the run early. The program should then call [`finish`](Self::finish), which saves.
    pub fn was_stopped(&self) -> bool {
        if self.signal.is_some() {
            // The program may now drop the run, which then saves.
            let mut boundary = lock(&self.boundary);
            boundary.assume(&self.extras);
            boundary.is_loop_done = true;
        }
        self.signal.is_some()
    }

    fn accept<'a>(&self, replicas: impl Into<Together<'a>>) -> Result<Together<'a>> {
        let replicas = replicas.into();
        if self.records.pipeline.is_for(&replicas) {
            Ok(replicas)
        } else {
            Err(DdpError::Config("a run needs the replicas that it started with, in their order".into()))
        }
    }

    fn check_name(&self, name: &str) -> Result<()> {
        metrics::check_name(name, self.records.pipeline.replicas()).map_err(DdpError::Config)
    }
}
