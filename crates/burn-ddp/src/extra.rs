//! The program's own state, which a run borrows by name.

use std::cell::RefCell;

use burn::lr_scheduler::LrScheduler;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;

use crate::resumable::{PerRank, Resumable, ResumableSchedule};

/// What a [`Run`](crate::Run) or a [`Checkpointer`](crate::Checkpointer) can borrow and save, while the loop goes on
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

    /// If the loop has left an epoch with `break` and just begun another, that epoch and the state at its start.
    #[doc(hidden)]
    fn save_after_break(&self) -> Option<(u64, Vec<u8>)> {
        None
    }

    /// Keeps a run from counting the epochs that were read before it, and not trained on.
    #[doc(hidden)]
    fn rewind_if_untrained(&self) {}
}

/// Gives what a rank has saved.
pub(crate) type ReadRank<'a> = &'a dyn Fn(usize) -> Result<Vec<u8>, String>;

/// How far a loader has come.
#[derive(Debug, Clone, Copy)]
pub struct DataPosition {
    pub(crate) epoch: u64,
    /// The steps that are left of this epoch, and those of a whole one, if the data has a length.
    pub(crate) steps: Option<(usize, usize)>,
    /// The samples in a step, over all ranks.
    pub(crate) global_batch: usize,
    pub(crate) has_global_batch: bool,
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
    /// The rate for the next step.
    pub fn step(&self) -> f64 {
        self.with(S::step)
    }
}

impl Extra<ResumableSchedule> {
    /// The rates for the next step.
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
