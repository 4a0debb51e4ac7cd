//! State beside the replica that a checkpoint keeps.

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn::tensor::Bytes;

/// The one scalar in a [`ResumableSchedule`]'s record.
const STEPS_TAKEN: &str = "steps_taken";

/// Something that is saved with a checkpoint. Loaders and Burn's `LrScheduler`s are, and a
/// [`ResumableSchedule`] wraps what Burn's scheduler configs build.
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

    /// How a run learns the epoch from its loader.
    #[doc(hidden)]
    fn data_position(&self) -> Option<DataPosition> {
        None
    }

    /// Keeps a run from counting the epochs that were read before it, and not trained on.
    #[doc(hidden)]
    fn rewind_if_untrained(&mut self) {}
}

/// How far a loader has come.
#[derive(Debug, Clone, Copy)]
pub struct DataPosition {
    pub(crate) epoch: u64,
    /// The steps that are left of this epoch, and those of a whole one, if the data has a length.
    pub(crate) steps: Option<(usize, usize)>,
}

impl DataPosition {
    /// The steps from here until `epochs` are over.
    pub(crate) fn steps_until(self, epochs: u64) -> Option<u64> {
        let Some(later) = epochs.checked_sub(self.epoch + 1) else { return Some(0) };
        self.steps.map(|(left, whole)| later.saturating_mul(whole as u64).saturating_add(left as u64))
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
