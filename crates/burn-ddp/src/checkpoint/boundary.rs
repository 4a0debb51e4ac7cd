//! The moment that a run's checkpoint describes: when the loop, after a step, asks for its next batch.
//!
//! By then it has evaluated, scored, and changed its extras or weights. That part of the loop is the step's *tail*.
//!
//! The iterator that sees this moment has no replica, and ranks with uneven data do not all ask. So nothing collective
//! happens here. The iterator copies the extras, each replica copies its state at its next call, and the run writes
//! both when the next step ends. Only forward passes come between the moment and that call.

use std::sync::{Arc, Mutex};

use super::extras::{ExtraKind, Extras, OwnExtras};
use super::rescue::RankState;
use crate::params::ReplicaState;

pub(crate) type SharedBoundary = Arc<Mutex<Boundary>>;

/// One rank's extras, or why they cannot be saved.
pub(crate) type ExtrasCopy = Arc<Result<OwnExtras, String>>;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    /// The run's iterator has yet to be asked.
    Open,
    /// No iterator is at work. The tail counts as over, unless the loop shows that it went on.
    Assumed,
    Reached,
}

/// What the program asks of a replica.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Call {
    Train,
    /// A step if another rank has data, and otherwise nothing.
    Join,
    Other,
}

/// A step that has ended, and what is known of the loop since.
struct Tail {
    step: u64,
    phase: Phase,
    ends_epoch: bool,
    /// Whether the step may be saved only once the loop has been seen to go on.
    is_awaited: bool,
    /// Whether the loop has begun its next step.
    has_gone_on: bool,
    has_evaluated: bool,
    /// Whether it has evaluated since it last asked, so that what it made of the result is not known.
    is_unseen: bool,
    /// The epoch that the loop has begun, if it left the step's own unfinished.
    next_epoch: Option<u64>,
    /// The extras as the step ended, and at the boundary. `None` if nothing can need them.
    extras: Option<[ExtrasCopy; 2]>,
}

/// A replica at a boundary: with a [`ReplicaState`] that has no tensors, or with a [`RankState`] that has them on the host.
pub(crate) struct AtBoundary<S> {
    serial: u64,
    extras: ExtrasCopy,
    /// How often the replica's tensors had changed by then.
    pub(crate) changes: u64,
    pub(crate) state: S,
}

impl<S> AtBoundary<S> {
    pub(crate) fn map<T>(self, change: impl FnOnce(S) -> T) -> AtBoundary<T> {
        let Self { serial, extras, changes, state } = self;
        AtBoundary { serial, extras, changes, state: change(state) }
    }
}

#[derive(Default)]
pub(crate) struct Slot {
    /// How often the replica's tensors have changed.
    pub(crate) changes: u64,
    /// The serial number of the boundary that the replica last saw.
    seen: u64,
    pub(crate) mark: Option<AtBoundary<ReplicaState>>,
    pub(crate) copy: Option<AtBoundary<Result<RankState, String>>>,
}

/// All that one rank gives to a checkpoint.
pub(crate) struct RankCopy {
    pub(crate) replicas: Vec<Result<RankState, String>>,
    pub(crate) changes: Vec<u64>,
    pub(crate) extras: ExtrasCopy,
}

/// A run shares one with its iterators, its replicas and its guard.
#[derive(Default)]
pub(crate) struct Boundary {
    rank: usize,
    kinds: Vec<ExtraKind>,
    /// Whether every boundary is noted, for a save after an error. Otherwise only those are at which a save is due.
    notes_all: bool,
    /// The last two, oldest first. A deferred step may turn out to have been left out.
    tails: Vec<Tail>,
    /// It rises whenever the boundary moves.
    serial: u64,
    /// How often the loop has moved it by asking.
    pub(crate) asks: u64,
    /// The run's iterators that may still give a batch.
    iterators: usize,
    has_had_iterator: bool,
    /// Whether the loop lets the run see when it continues, by its iterator or by asking whether the run is over.
    pub(crate) is_visible: bool,
    has_evaluated: bool,
    /// How often the loop has asked for a batch since the run was over.
    pub(crate) asks_in_vain: u64,
    /// For each extra, whether a tail without an evaluation has ever changed it.
    pub(super) changes_quietly: Vec<bool>,
    pub(crate) slots: Vec<Slot>,
    pub(crate) is_save_due: bool,
    /// Whether a gradient was not finite or too large, since the last step that ended.
    pub(crate) has_exploded: bool,
    /// Whether the run is over, and the loop is done with its last step.
    pub(crate) is_loop_done: bool,
    /// Whether a fault has left a replica without weights to compute with.
    pub(crate) is_model_lost: bool,
    /// What the survivor of a fault does before it saves the step that it is given.
    pub(crate) before_rescue: Option<Box<dyn FnOnce(u64) + Send>>,
}

/// The loop's side.
impl Boundary {
    pub(crate) fn new(rank: usize, replicas: usize, extras: &Extras, notes_all: bool) -> SharedBoundary {
        let kinds = extras.kinds();
        let slots = (0..replicas).map(|_| Slot::default()).collect();
        let changes_quietly = vec![false; kinds.len()];
        Arc::new(Mutex::new(Self { rank, kinds, notes_all, slots, changes_quietly, ..Self::default() }))
    }

    pub(crate) fn end_step(&mut self, step: u64, ends_epoch: bool, extras: &Extras) {
        let copy = (self.notes_all || self.is_save_due).then(|| Arc::new(extras.own(self.rank)));
        self.serial += 1;
        self.tails.drain(..self.tails.len().saturating_sub(1));
        self.tails.push(Tail {
            step,
            phase: if self.is_iterating() { Phase::Open } else { Phase::Assumed },
            ends_epoch,
            is_awaited: ends_epoch || self.awaits_tails(),
            has_gone_on: false,
            has_evaluated: false,
            is_unseen: false,
            next_epoch: None,
            extras: copy.map(|copy| [copy.clone(), copy]),
        });
    }

    pub(crate) fn open_iterator(&mut self) {
        self.iterators += 1;
        self.has_had_iterator = true;
        self.is_visible = true;
    }

    pub(crate) fn close_iterator(&mut self) {
        self.iterators -= 1;
    }

    pub(crate) fn is_iterating(&self) -> bool {
        self.iterators > 0
    }

    /// Whether any step may have a tail. In a loop that shows nothing of itself, only an epoch's last is taken to.
    pub(crate) fn awaits_tails(&self) -> bool {
        self.is_visible || self.has_evaluated
    }

    pub(crate) fn awaits_this_tail(&self) -> bool {
        self.tails.last().is_some_and(|tail| tail.is_awaited)
    }

    /// Without a loader among the extras, any step may.
    pub(crate) fn may_end_epoch(&self) -> bool {
        !self.kinds.contains(&ExtraKind::Loader) || self.tails.last().is_some_and(|tail| tail.ends_epoch)
    }

    pub(crate) fn is_reached(&self) -> bool {
        self.tails.last().is_some_and(|tail| tail.phase == Phase::Reached)
    }

    /// Whether a step has ended, and the loop has not gone on from it.
    pub(crate) fn is_in_tail(&self) -> bool {
        self.tails.last().is_some_and(|tail| tail.phase == Phase::Open)
    }

    /// Moves the boundary to now, unless it has been reached. The loop may still move it further.
    pub(crate) fn assume(&mut self, extras: &Extras) {
        let Some(tail) = self.tails.last_mut().filter(|tail| tail.phase != Phase::Reached) else { return };
        tail.phase = Phase::Assumed;
        tail.is_unseen = false;
        self.serial += 1;
        self.asks += 1;
        let Some([at_step, now]) = &mut tail.extras else { return };
        let mut own = extras.own(self.rank);
        if let (Ok(own), Ok(at_step)) = (&mut own, &**at_step) {
            own.keep_loader_of(at_step, &self.kinds);
            let changes = self.changes_quietly.iter_mut().zip(own.changes_since(at_step));
            changes.for_each(|(ever, now)| *ever |= now && !tail.has_evaluated);
        }
        *now = Arc::new(own);
    }

    /// The loop has just taken a batch. If it has left an epoch with `break` for that, a resume must not go back into
    /// that epoch.
    pub(crate) fn follow_break(&mut self, extras: &Extras) {
        let Some(tail) = self.tails.last_mut().filter(|tail| tail.phase != Phase::Reached) else { return };
        let Some((epoch, loader)) = extras.save_after_break() else { return };
        tail.next_epoch = Some(epoch);
        for own in tail.extras.iter_mut().flatten().flat_map(Arc::make_mut) {
            own.set_loader(&loader, &self.kinds);
        }
    }

    pub(crate) fn epoch_after_break(&self) -> Option<u64> {
        self.tails.last()?.next_epoch
    }

    /// Fixes the boundary where it was last [assumed](Self::assume).
    pub(crate) fn reach(&mut self) {
        self.tails.last_mut().into_iter().for_each(|tail| tail.phase = Phase::Reached);
    }

    /// The loop asks whether the run is over. That is how one without the run's iterator goes on.
    pub(crate) fn ask_if_over(&mut self, extras: &Extras, is_over: bool) {
        self.is_visible = true;
        if self.is_iterating() {
            return;
        }
        self.assume(extras);
        self.is_loop_done |= is_over;
        // A loop may leave an epoch's batches on this answer, and still evaluate that epoch.
        if is_over && (!self.may_end_epoch() || self.tails.last().is_some_and(|tail| tail.has_evaluated)) {
            self.reach();
        }
    }

    /// The loop has begun its next step.
    pub(crate) fn go_on(&mut self) {
        self.tails.last_mut().into_iter().for_each(|tail| tail.has_gone_on = true);
    }

    pub(crate) fn note_evaluation(&mut self) {
        if let Some(tail) = self.tails.last_mut().filter(|tail| tail.phase != Phase::Reached) {
            tail.has_evaluated = true;
            tail.is_unseen = true;
            self.serial += 1;
            self.has_evaluated = true;
        }
    }

    /// The extras as they are now, but the loader as the last step left it.
    pub(crate) fn extras_now(&self, extras: &Extras) -> Result<OwnExtras, String> {
        let mut own = extras.own(self.rank)?;
        if let Some(Ok(at_step)) = self.tails.last().and_then(|tail| Some(&*tail.extras.as_ref()?[0])) {
            own.keep_loader_of(at_step, &self.kinds);
        }
        Ok(own)
    }
}

/// The replicas' side.
impl Boundary {
    /// A replica that has taken `steps` is called. If that is its first call since a boundary, `state` marks it.
    pub(crate) fn pass(
        &mut self,
        replica: usize,
        steps: u64,
        call: Call,
        state: impl FnOnce() -> ReplicaState,
    ) {
        // A loop that evaluates unseen after every step would otherwise never be saved.
        let was_unseen = matches!(&self.tails[..], [earlier, _] if earlier.is_unseen);
        let Some(tail) = self.tails.last_mut() else { return };
        let is_known = !tail.is_unseen || was_unseen;
        let is_past = tail.phase == Phase::Reached || (tail.phase == Phase::Assumed && call != Call::Other);
        if is_past && replica == 0 && call == Call::Train {
            tail.phase = Phase::Reached;
        }
        let has_moved_on = replica == 0 && steps != tail.step;
        if is_past && !has_moved_on && self.slots[replica].seen != self.serial {
            self.slots[replica].seen = self.serial;
            self.slots[replica].mark = if is_known { self.mark(replica, state) } else { None };
            self.slots[replica].copy.take_if(|_| !is_known);
        }
    }

    /// The replica as it is now, for the last boundary.
    pub(crate) fn mark(
        &self,
        replica: usize,
        state: impl FnOnce() -> ReplicaState,
    ) -> Option<AtBoundary<ReplicaState>> {
        let [_, extras] = self.tails.last()?.extras.clone()?;
        Some(AtBoundary { serial: self.serial, extras, changes: self.slots[replica].changes, state: state() })
    }
}

/// The side of what saves.
impl Boundary {
    /// Takes the replicas' copies. `None` unless all are of the last boundary, or after an explosion of any one.
    pub(crate) fn take_copies(&mut self) -> Option<RankCopy> {
        if !self.is_reached() && !self.has_exploded {
            return None;
        }
        let copies: Vec<_> = self.slots.iter_mut().map(|slot| slot.copy.take()).collect();
        let copies: Vec<_> = copies.into_iter().collect::<Option<_>>()?;
        let serial = if self.has_exploded { copies[0].serial } else { self.serial };
        copies.iter().all(|copy| copy.serial == serial).then(|| RankCopy {
            extras: copies[0].extras.clone(),
            changes: copies.iter().map(|copy| copy.changes).collect(),
            replicas: copies.into_iter().map(|copy| copy.state).collect(),
        })
    }

    /// Lets copies from earlier in the tail stand for the boundary, if the tensors have not changed since.
    pub(crate) fn renew_copies(&mut self) {
        self.reach();
        let Some([_, extras]) = self.tails.last().and_then(|tail| tail.extras.as_ref()) else { return };
        for slot in &mut self.slots {
            if let Some(copy) = slot.copy.as_mut().filter(|copy| copy.changes == slot.changes) {
                copy.serial = self.serial;
                copy.extras = extras.clone();
            }
        }
    }

    /// The program has gone on after a gradient that was not finite.
    pub(crate) fn forget_explosion(&mut self) {
        if std::mem::take(&mut self.has_exploded) && !self.is_save_due {
            self.slots.iter_mut().for_each(|slot| slot.copy = None);
        }
    }

    /// Whether the run saves as it is dropped. All ranks that leave the loop in one way get the same answer.
    pub(crate) fn saves_on_drop(&self) -> bool {
        self.notes_all && self.has_exploded
            || self.is_save_due && self.is_loop_done && !std::thread::panicking()
    }

    /// Whether a fault may have cut the tail of `step` short.
    pub(super) fn is_unfinished(&self, step: u64) -> bool {
        match self.tails.iter().find(|tail| tail.step == step) {
            // What the loop has computed from such a model is NaN.
            Some(Tail { extras: Some([before, after]), .. }) if self.is_model_lost && before != after => true,
            Some(tail) if tail.is_unseen => true,
            Some(tail) if tail.phase == Phase::Reached => false,
            // A rank that is out of data begins a step only to learn that the epoch is over.
            Some(tail) => tail.is_awaited && (self.has_had_iterator || !tail.has_gone_on),
            None => self.awaits_tails(),
        }
    }

    /// What `rank`'s extras were at the boundary after `step`, from what they were in it. `None` if this rank cannot
    /// tell. `changes_quietly` is that of all ranks.
    pub(super) fn extras_after(
        &self,
        step: u64,
        rank: usize,
        in_step: &OwnExtras,
        changes_quietly: &[bool],
    ) -> Option<OwnExtras> {
        let Some(tail) = self.tails.iter().find(|tail| tail.step == step) else {
            return Some(in_step.clone());
        };
        if tail.is_unseen {
            return None;
        }
        let [before, after] = tail.extras.as_ref()?.each_ref().map(|copy| copy.as_ref().as_ref().ok());
        if rank == self.rank {
            return after.cloned();
        }
        let may_have_changed = |position: usize| {
            let is_loader = self.kinds[position] == ExtraKind::Loader;
            changes_quietly[position]
                || if is_loader { tail.next_epoch.is_some() } else { tail.has_evaluated }
        };
        in_step.follow(before?, after?, &self.kinds, may_have_changed)
    }
}
