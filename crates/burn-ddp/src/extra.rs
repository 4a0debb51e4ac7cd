//! The program's own state, which a run borrows by name and a checkpoint keeps beside the replica.

use std::cell::RefCell;

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn::tensor::Bytes;

/// The one scalar in a [`ResumableSchedule`]'s record.
const STEPS_TAKEN: &str = "steps_taken";

/// State that can be saved with a checkpoint, once it is in an [`Extra`].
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
#[derive(Clone, derive_more::Debug)]
#[debug("ResumableSchedule")]
pub struct ResumableSchedule {
    fresh: ModuleLrScheduler,
    current: ModuleLrScheduler,
    /// Unknown after a checkpoint of format 4 or before, which has Burn's own record.
    steps: Option<u64>,
}

impl ResumableSchedule {
    /// Wraps what a scheduler config's `init` returns.
    pub fn new(scheduler: impl Into<ModuleLrScheduler>) -> Self {
        let fresh = scheduler.into();
        Self { current: fresh.clone(), fresh, steps: Some(0) }
    }

    /// The learning rates for the next step.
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

/// What a [`Run`](crate::Run) or a [`Checkpointer`](crate::Checkpointer) can borrow and save, while the loop keeps
/// using it: a loader, or an [`Extra`].
#[diagnostic::on_unimplemented(note = "wrap a schedule, or any other `Resumable`, in `Extra::new`")]
pub trait Checkpointed: Resumable {
    /// [`Resumable::restore`], through a shared reference.
    #[doc(hidden)]
    fn restore_in_place(&self, saved: &[u8]) -> Result<(), String>;

    /// Restores a state that is shared out among ranks, from what any of the `writers` has saved. `None` if this is no
    /// such state.
    #[doc(hidden)]
    fn restore_from_ranks(&self, _writers: usize, _read: ReadRank) -> Option<Result<(), String>> {
        None
    }

    /// How a run learns the epoch from its loader.
    #[doc(hidden)]
    fn data_position(&self) -> Option<DataPosition> {
        None
    }

    /// If a loader's batch grows, each coming step's size as a multiple of the first.
    #[doc(hidden)]
    fn coming_steps(&self) -> Option<ComingSteps> {
        None
    }

    /// If the loop has left an epoch with `break` and just begun another, that epoch and the state at its start.
    #[doc(hidden)]
    fn save_after_break(&self) -> Option<(u64, Vec<u8>)> {
        None
    }

    /// Keeps a run from counting the epochs that were read before it, and not trained on.
    #[doc(hidden)]
    fn rewind_if_untrained(&self) {}
}

pub(crate) type ComingSteps = Box<dyn Iterator<Item = usize> + Send + Sync>;

/// Gives what a rank has saved.
pub(crate) type ReadRank<'a> = &'a dyn Fn(usize) -> Result<Vec<u8>, String>;

/// A loader's epoch, and the steps that are left of it.
#[derive(Debug, Clone, Copy)]
pub struct DataPosition {
    pub(crate) epoch: u64,
    /// The steps that are left of this epoch, and those of a whole one, if the data has a length.
    pub(crate) steps: Option<(usize, usize)>,
    /// The samples in a step, over all ranks.
    pub(crate) global_batch: usize,
    /// If that size grows. `steps` then counts steps of the first size.
    pub(crate) grown: Option<Grown>,
    pub(crate) has_global_batch: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Grown {
    /// That of the last step.
    pub(crate) global_batch: usize,
    /// How many steps of the first size all steps so far stand for.
    pub(crate) base_steps: u64,
}

impl DataPosition {
    /// The steps from here until `epochs` are over.
    pub(crate) fn steps_until(self, epochs: u64) -> Option<u64> {
        let Some(later) = epochs.checked_sub(self.epoch + 1) else { return Some(0) };
        self.steps.map(|(left, whole)| later.saturating_mul(whole as u64).saturating_add(left as u64))
    }
}

/// A schedule, or any other [`Resumable`], that the loop can change while a run has borrowed it.
///
/// ```
/// # use burn::lr_scheduler::constant::ConstantLr;
/// let schedule = burn_ddp::Extra::new(ConstantLr::new(0.1));
/// assert_eq!(schedule.step(), 0.1);
/// ```
#[derive(Debug, Default)]
#[doc(alias("register_for_checkpointing"))]
pub struct Extra<T>(RefCell<T>);

const IN_USE: &str = "the call came from inside its own `Extra::with`";

impl<T> Extra<T> {
    /// Wraps `state`.
    pub fn new(state: T) -> Self {
        Self(RefCell::new(state))
    }

    /// Lets `work` read or change the state.
    ///
    /// # Panics
    /// If `work` uses this same `Extra`.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut self.0.borrow_mut())
    }

    /// Gives the state back.
    pub fn into_inner(self) -> T {
        self.0.into_inner()
    }
}

impl<S: LrScheduler> Extra<S> {
    /// The learning rate for the next step.
    pub fn step(&self) -> f64 {
        self.with(S::step)
    }
}

impl Extra<ResumableSchedule> {
    /// The learning rates for the next step.
    pub fn step(&self) -> ModuleLearningRate {
        self.with(ResumableSchedule::step)
    }
}

impl<T: Resumable> Resumable for Extra<T> {
    fn save(&self) -> Result<Vec<u8>, String> {
        self.0.try_borrow().map_err(|_| IN_USE)?.save()
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        self.restore_in_place(saved)
    }

    /// If it is in use, this answer makes `save` give its error on every rank.
    fn per_rank(&self) -> PerRank {
        self.0.try_borrow().map_or(PerRank::Always, |state| state.per_rank())
    }
}

impl<T: Resumable> Checkpointed for Extra<T> {
    fn restore_in_place(&self, saved: &[u8]) -> Result<(), String> {
        self.0.try_borrow_mut().map_err(|_| IN_USE)?.restore(saved)
    }
}
