//! Progress, metrics, checkpoints and an end, for a loop that the program writes.

mod advice;
mod config;
mod console;
mod earlier;
mod ending;
mod logged;
mod metrics;
mod models;
mod output;
mod pipeline;
mod reserve;
mod start;
mod step;
mod totals;

use std::collections::BTreeMap;
use std::fmt::Display;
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
use crate::checkpoint::{Extras, Guard};
use crate::checkpointer::Saver;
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
#[doc(alias("SummaryWriter", "tqdm"))]
pub struct Run<'e> {
    config: RunConfig,
    group: Group,
    pipeline: Pipeline,
    extras: Extras<'e>,
    checkpoints: Option<Saver>,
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
    /// Whether a replica sums whole gradients over its copies.
    has_plain_copies: bool,
    /// Complete steps that `end_step` has yet to give.
    unread_metrics: Vec<StepMetrics>,
    /// Shared with the iterators that `batches` returns.
    is_over: Arc<AtomicBool>,
    /// The signal that has ended the run early.
    signal: Option<i32>,
}

impl std::fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Run({:?}, step {})", self.config, self.ended)
    }
}

impl Run<'_> {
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
            replicas.confirmed()?;
            let (total, count) = Job::of(&self.group).merge(&format!("mean of `{name}`"), &(total, count))?;
            let value = total / count as f64;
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

    /// Whether the run has reached its limit, or was told to stop. All ranks get the same answer.
    pub fn is_over(&self) -> bool {
        self.is_over.load(Relaxed)
    }

    /// Whether a signal has ended the run early. It has saved, and the program should leave soon.
    pub fn was_stopped(&self) -> bool {
        self.signal.is_some()
    }

    /// Saves a checkpoint now, and waits for it. Call it between steps. Collective.
    pub fn save<'a>(&mut self, replicas: impl Into<Together<'a>>) -> Result<()> {
        self.save_and_wait(&mut self.accept(replicas)?)
    }

    fn save_and_wait(&mut self, replicas: &mut Together) -> Result<()> {
        self.flush(replicas)?;
        if self.saved != replicas.steps() {
            self.start_saving(replicas)?;
        }
        self.checkpoints.as_mut().map_or(Ok(()), Saver::wait)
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
    fn start_saving(&mut self, replicas: &mut Together) -> Result<()> {
        let Some(checkpoints) = &mut self.checkpoints else { return Ok(()) };
        checkpoints.save(replicas, &self.extras)?;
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
