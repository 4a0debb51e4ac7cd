//! Progress, metrics, checkpoints and an end, for a loop that the program writes.

mod advice;
mod config;
mod console;
mod earlier;
mod elastic;
mod ending;
mod guard;
mod logged;
mod metrics;
mod models;
mod output;
mod pipeline;
mod reserve;
mod start;
mod totals;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use burn_ddp_allreduce::Group;
use serde_json::Value;

pub use self::config::{Best, RunConfig};
use self::console::Console;
pub use self::logged::Metric;
pub use self::metrics::StepMetrics;
use self::models::Keeper;
use self::output::Output;
use self::pipeline::Pipeline;
pub use self::reserve::Reserve;
use crate::checkpoint::Guard;
use crate::clock::{self, Activity};
use crate::comm::serve_pending_gathers;
use crate::error::Result;
use crate::resumable::DataPosition;
use crate::{Checkpointer, DdpError, Resumable, Together};

/// Shows, records, saves and ends a training loop. [`RunConfig::init`] builds it.
///
/// Each method takes the replica, or `first.with(&mut second)` for several, as `init` was given it. The run's
/// steps are the first replica's.
///
/// ```
/// # use burn::{nn::LinearConfig, optim::SgdConfig, tensor::Tensor};
/// # let group = burn_ddp::GroupConfig::new().init()?;
/// # let device = group.device().autodiff();
/// # let mut replica = burn_ddp::DdpConfig::new().init(&group, LinearConfig::new(4, 1).init(&device), SgdConfig::new().init())?;
/// # let folder = tempfile::tempdir().unwrap();
/// # let (folder, batches) = (folder.path(), std::iter::repeat(Tensor::<2>::ones([8, 4], &device)));
/// let config = burn_ddp::RunConfig::new(folder).with_max_steps(50).with_checkpoint_minutes(30.0).with_resume(true);
/// let mut run = config.init(&mut replica, &mut [])?;
/// for x in run.batches(batches) {
///     let y = replica.model().forward(x);
///     run.log("largest output", y.clone().max())?;
///     replica.step(0.1, (y.square().mean(), 8))?;
///     run.end_step(&mut replica, &[])?;
/// }
/// run.finish(&mut replica, &[])?;
/// # assert!(folder.join("report.html").exists());
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
#[doc(alias("SummaryWriter", "tqdm"))]
pub struct Run {
    config: RunConfig,
    group: Group,
    pipeline: Pipeline,
    checkpoints: Option<Checkpointer>,
    /// Set at the first guarded step.
    guard: Option<Arc<Mutex<Guard>>>,
    best: Option<Keeper>,
    /// The disk space that is held for `model.bpk`.
    reserve: Option<Reserve>,
    /// Rank 0 has these two.
    console: Option<Console>,
    output: Option<Output>,
    /// The step at the start, at the last `end_step`, and at the last save.
    started: u64,
    ended: u64,
    saved: u64,
    saved_at: Instant,
    /// The loader's place at the last `end_step`.
    position: Option<DataPosition>,
    /// The newest score of each name, and the program's notes.
    notes: BTreeMap<String, Value>,
    /// Whether there has been a score since the last `end_step`.
    is_scored: bool,
    has_scores: bool,
    /// Complete steps that `end_step` has yet to give.
    unread_metrics: Vec<StepMetrics>,
    /// Shared with the iterators that `batches` returns.
    is_over: Arc<AtomicBool>,
    /// The signal that has ended the run early.
    signal: Option<i32>,
}

impl std::fmt::Debug for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Run({:?}, step {})", self.config, self.ended)
    }
}

impl Run {
    /// The items of `batches` until the run is over. The time that they take counts as data.
    pub fn batches<I: IntoIterator>(&self, batches: I) -> impl Iterator<Item = I::Item> + use<I> {
        let mut batches = batches.into_iter();
        let group = self.group.clone();
        let is_over = self.is_over.clone();
        std::iter::from_fn(move || match is_over.load(Relaxed) {
            true => None,
            false => clock::during(&group, Activity::Data, || batches.next()),
        })
    }

    /// Adds a value to this step's mean of `name`, over all calls and ranks. It waits neither for the device
    /// nor for other ranks, and these may log other names, or none.
    pub fn log(&mut self, name: &str, value: impl Into<Metric>) -> Result<()> {
        self.check_name(name)?;
        self.pipeline.open.logged.add(name, value.into(), &self.group.device());
        Ok(())
    }

    /// Records, prints and returns an evaluation of the current weights: the mean of each rank's `total` over
    /// its `count` samples. If it is the [best](RunConfig::with_best) so far, the model is kept: the
    /// weights or their average, whichever was just evaluated. Collective.
    pub fn score<'a>(
        &mut self,
        replicas: impl Into<Together<'a>>,
        name: &str,
        total: f64,
        count: usize,
    ) -> Result<f64> {
        let replicas = &mut self.accept(replicas)?;
        self.check_name(name)?;
        clock::during(&self.group.clone(), Activity::Aside, || {
            replicas.catch_up()?;
            serve_pending_gathers(&self.group)?;
            let value = self.group.labelled(&format!("`{name}`")).mean(total, count)?;
            let step = replicas.steps();
            if step > self.ended {
                self.pipeline.open.scores.insert(name.into(), value);
            } else {
                self.flush(replicas)?;
                self.write(|output| output.set(step, name, value))?;
            }
            self.say(format!("step {step}: {name} {value:.4}"));
            self.note(name, value);
            self.is_scored = true;
            self.has_scores = true;
            self.best.as_mut().map_or(Ok(()), |best| best.consider(replicas, name, value))?;
            Ok(value)
        })
    }

    /// Puts rank 0's `value` in `summary.json` and in the report, such as a setting of the run.
    pub fn note(&mut self, name: &str, value: impl Into<Value>) {
        self.notes.insert(name.into(), value.into());
    }

    /// Prints rank 0's `text` above the bar. A closed pipe is no error.
    pub fn say(&self, text: impl Display) {
        self.console.iter().for_each(|console| console.say(&text));
    }

    /// Follows each step: records it, saves if that is due, and ends the run at its limit or on a stop.
    /// `extras` are those that `init` was given. Collective.
    ///
    /// It gives the metrics that have become complete, which takes two steps unless the run saves or ends.
    /// If the first replica has not stepped since the last call, it does nothing.
    pub fn end_step<'a>(
        &mut self,
        replicas: impl Into<Together<'a>>,
        extras: &[&dyn Resumable],
    ) -> Result<Vec<StepMetrics>> {
        let replicas = &mut self.accept(replicas)?;
        self.close_step(replicas, extras)?;
        Ok(std::mem::take(&mut self.unread_metrics))
    }

    /// Whether the run has reached its limit, or was told to stop. All ranks get the same answer.
    pub fn is_over(&self) -> bool {
        self.is_over.load(Relaxed)
    }

    /// Whether a signal has ended the run early. It has saved, and the program should leave soon.
    pub fn was_stopped(&self) -> bool {
        self.signal.is_some()
    }

    /// What `main` should return: success, or 128 plus the signal that has ended the run early. A scheduler then
    /// knows that the job is not done.
    pub fn exit_code(&self) -> ExitCode {
        self.signal.map_or(ExitCode::SUCCESS, |signal| ExitCode::from(128 + signal as u8))
    }

    /// Saves a checkpoint now, and waits for it. Call it after [`end_step`](Self::end_step). Collective.
    pub fn save<'a>(&mut self, replicas: impl Into<Together<'a>>, extras: &[&dyn Resumable]) -> Result<()> {
        self.save_and_wait(&mut self.accept(replicas)?, extras)
    }

    fn save_and_wait(&mut self, replicas: &mut Together, extras: &[&dyn Resumable]) -> Result<()> {
        self.flush(replicas)?;
        if self.saved != replicas.steps() {
            self.start_saving(replicas, extras)?;
        }
        self.checkpoints.as_mut().map_or(Ok(()), Checkpointer::wait)
    }

    fn accept<'a>(&self, replicas: impl Into<Together<'a>>) -> Result<Together<'a>> {
        let replicas = replicas.into();
        match self.pipeline.is_for(&replicas) {
            true => Ok(replicas),
            false => {
                Err(DdpError::Config("a run needs the replicas that it started with, in their order".into()))
            }
        }
    }

    fn check_name(&self, name: &str) -> Result<()> {
        metrics::check_name(name, self.pipeline.replicas()).map_err(DdpError::Config)
    }

    fn close_step(&mut self, replicas: &mut Together, extras: &[&dyn Resumable]) -> Result<()> {
        let before = self.ended;
        let step = replicas.steps();
        if step == before {
            return Ok(());
        }
        if self.was_stopped() {
            return Err(DdpError::Interrupted);
        }
        self.check_guarded_extras(step, extras)?;
        let position = extras.iter().find_map(|extra| extra.data_position());
        self.config.check_position(position)?;
        let epoch = std::mem::replace(&mut self.position, position).map(|position| position.epoch + 1);
        let stops = self.pipeline.has_stop(replicas);
        let minutes = self.saved_at.elapsed().as_secs_f64() / 60.0;
        let wants_to_save = self.config.checkpoint_minutes.is_some_and(|most| minutes >= most);
        let complete = self.pipeline.end_step(replicas, epoch, wants_to_save)?;
        self.ended = step;
        self.record(complete)?;

        let is_complete = self.config.steps_left(step, position) == Some(0);
        let is_due = self.pipeline.is_time_to_save
            || self.config.checkpoint_every.is_some_and(|every| step / every > before / every);
        let saves = is_due || stops || (is_complete && self.config.saves_at_the_end());
        let is_scored = std::mem::take(&mut self.is_scored);
        self.is_over.fetch_or(stops || is_complete, Relaxed);
        if !(saves || is_complete || is_scored || before == self.started) {
            return Ok(());
        }
        clock::during(&self.group.clone(), Activity::Aside, || {
            self.flush(replicas)?;
            self.signal = replicas.0.iter().find_map(|replica| replica.driver().reported_signal());
            if saves {
                self.start_saving(replicas, extras)?;
            }
            if is_scored {
                self.best.iter_mut().for_each(Keeper::warn_if_unscored);
            }
            self.refresh_report()
        })
    }

    fn flush(&mut self, replicas: &mut Together) -> Result<()> {
        let complete = self.pipeline.flush(replicas)?;
        self.record(complete)
    }

    fn record(&mut self, complete: impl IntoIterator<Item = StepMetrics>) -> Result<()> {
        for metrics in complete {
            self.write(|output| output.add(&metrics))?;
            self.console.iter_mut().for_each(|console| console.show(&metrics));
            self.unread_metrics.push(metrics);
        }
        Ok(())
    }

    /// The metrics are written first, so a checkpoint is never ahead of them.
    fn start_saving(&mut self, replicas: &mut Together, extras: &[&dyn Resumable]) -> Result<()> {
        let Some(checkpoints) = &mut self.checkpoints else { return Ok(()) };
        checkpoints.save_together(replicas, extras)?;
        if self.is_over.load(Relaxed) {
            checkpoints.wait()?;
        }
        self.saved = replicas.steps();
        self.saved_at = Instant::now();
        self.pipeline.is_time_to_save = false;
        Ok(())
    }

    /// Only rank 0 writes, so its failure must reach the others as the job's.
    fn write(&mut self, write: impl FnOnce(&mut Output) -> Result<()>) -> Result<()> {
        self.output.as_mut().map_or(Ok(()), write).inspect_err(|error| _ = self.group.abort(error))
    }
}
