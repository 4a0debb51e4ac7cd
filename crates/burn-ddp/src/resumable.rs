//! State beside the replica that a checkpoint keeps.

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn::tensor::Bytes;

/// The one scalar in a [`ResumableSchedule`]'s record.
const STEPS_TAKEN: &str = "steps_taken";

/// State that can be saved with a checkpoint, once it is in an [`Extra`](crate::Extra).
///
/// Burn's `LrScheduler`s have it. A [`ResumableSchedule`] wraps what Burn's scheduler configs build.
#[doc(alias("Stateful", "state_dict"))]
pub trait Resumable {
    /// Its state, or why that cannot be had.
    fn save(&self) -> Result<Vec<u8>, String>;

    /// Takes on a state that `save` gave, or says why it does not fit.
    fn restore(&mut self, saved: &[u8]) -> Result<(), String>;

    /// Whether each rank has a state of its own.
    fn per_rank(&self) -> PerRank {
        PerRank::IfItDiffers
    }
}

/// What becomes of a [`Resumable`] whose state differs by rank. One that does not resumes at any world size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum PerRank {
    /// Each rank gets its own back. At another world size all get rank 0's, with a warning.
    IfItDiffers,
    /// Each rank gets its own back. Another world size is an error.
    Always,
    /// All get rank 0's.
    Never,
}

impl<S: LrScheduler> Resumable for S {
    fn save(&self) -> Result<Vec<u8>, String> {
        to_bytes(self.to_record())
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        let record = from_bytes(saved)?;
        match record.scalar::<u64>(STEPS_TAKEN) {
            Some(steps) => (0..steps).for_each(|_| _ = self.step()),
            None => self.load_record(record),
        }
        Ok(())
    }
}

/// Burn's `ModuleLrScheduler`, in a form that a checkpoint can keep.
///
/// A checkpoint has only its number of steps. So a program that resumes with other settings gets its new schedule
/// at that step.
///
/// ```
/// # use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
/// # use burn_ddp::ResumableSchedule;
/// let mut schedule = ResumableSchedule::new(CosineAnnealingLrSchedulerConfig::new(0.1, 100).init()?);
/// assert_eq!(schedule.step().base(), 0.1);
/// # Ok::<(), String>(())
/// ```
#[derive(Clone)]
pub struct ResumableSchedule {
    fresh: ModuleLrScheduler,
    current: ModuleLrScheduler,
    /// Unknown after a checkpoint of format 4 or before, which has Burn's own record.
    steps: Option<u64>,
}

impl std::fmt::Debug for ResumableSchedule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ResumableSchedule")
    }
}

impl ResumableSchedule {
    /// Wraps what a scheduler config's `init` returns.
    pub fn new(scheduler: impl Into<ModuleLrScheduler>) -> Self {
        let fresh = scheduler.into();
        Self { current: fresh.clone(), fresh, steps: Some(0) }
    }

    /// The rates for the next step.
    pub fn step(&mut self) -> ModuleLearningRate {
        self.steps = self.steps.map(|steps| steps + 1);
        self.current.step()
    }
}

impl Resumable for ResumableSchedule {
    fn save(&self) -> Result<Vec<u8>, String> {
        to_bytes(match self.steps {
            Some(steps) => LrSchedulerRecord::new().with_scalar(STEPS_TAKEN, steps),
            None => self.current.to_record(),
        })
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        let record = from_bytes(saved)?;
        if let Some(steps) = record.scalar::<u64>(STEPS_TAKEN) {
            *self = Self::new(self.fresh.clone());
            (0..steps).for_each(|_| _ = self.step());
            return Ok(());
        }
        // Burn passes over what it does not recognise.
        let restored =
            Self { current: self.fresh.clone().load_record(record), fresh: self.fresh.clone(), steps: None };
        if restored.save()? != saved {
            return Err("it is the state of another kind of schedule, or of other groups".into());
        }
        *self = restored;
        Ok(())
    }
}

fn to_bytes(record: LrSchedulerRecord) -> Result<Vec<u8>, String> {
    Ok(record.into_bytes().map_err(|error| error.to_string())?.to_vec())
}

fn from_bytes(saved: &[u8]) -> Result<LrSchedulerRecord, String> {
    LrSchedulerRecord::from_bytes(Bytes::from_bytes_vec(saved.to_vec()))
        .map_err(|_| "it is not a schedule's state".into())
}
