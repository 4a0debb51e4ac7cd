//! The step, from top to bottom.
//!
//! A *pass* is one micro-batch's backward. A *round* is a pass whose buckets are reduced, between a header
//! exchange and a trailer exchange. A step has one round, or one for each pass when gradients are sharded.

mod admit;
mod core;
mod decide;
mod deferred;
mod driver;
mod monitor;
mod pass;
mod readiness;
mod report;
mod same_batches;
mod seeds;
mod slow_layers;
mod state;
mod summary;
pub(crate) mod together;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::{Device, Tensor};
use burn_ddp_kernels::update::Scale;
use burn_ddp_launch::internal::lock;

use self::admit::{MicroBatchFor, Origin};
pub(crate) use self::core::{Core, CoreWith, Models, RunLink, Version};
use self::decide::{Action, Measured, decide};
pub(crate) use self::driver::Driver;
use self::driver::Phase;
pub(crate) use self::monitor::{Cause, Entry, Journal, Pace, Straggler};
use self::pass::{OpenStep, Pass};
pub use self::report::{DeferredStep, MicroBatch, StepMode, StepReport};
pub(crate) use self::seeds::{enter_tail, leave_tail, return_to_stream};
pub(crate) use self::state::move_parts;
use self::summary::StepSummary;
use crate::autodiff::tap::Kept;
use crate::checkpoint::Call;
use crate::comm::drift;
use crate::error::{DdpError, Result};
use crate::params::walk::AnyModel;
use crate::update::{Change, Gradients, Rates, change};

/// What the program has asked of a step.
#[derive(Default)]
pub(crate) struct Request<'a> {
    /// `None` for a rank that is joining, and for a reducer, whose caller applies the step.
    pub(crate) rates: Option<Rates>,
    /// This rank is out of data, and takes part only if another rank has some.
    pub(crate) is_joining: bool,
    /// The device may decide the step. A rank that is joining follows the others.
    pub(crate) may_defer: bool,
    /// It alters the averaged gradient.
    pub(crate) change: Option<Change<'a>>,
}

/// A step whose gradient is averaged, and which has changed nothing yet.
#[must_use]
pub(crate) struct Averaged {
    /// This rank's segment of each bucket.
    buckets: Vec<Tensor<1>>,
    measured: Measured,
    action: Action,
    /// The last pass's gradients for other replicas.
    kept: Vec<Kept>,
}

/// A step that counts.
pub(crate) struct Committed {
    /// That of a deferred step has only its number and mode, and whether to stop.
    pub(crate) report: StepReport,
    /// `None` if the step is known to be skipped.
    pub(crate) gradients: Option<Gradients>,
    measured: Measured,
}

impl Core<'_> {
    /// Runs backward for a micro-batch that is not the step's last.
    pub(crate) fn accumulate(&mut self, micro_batch: MicroBatch) -> Result<()> {
        self.pass_boundary(Call::Train);
        self.driver.accumulate(self.driver.admit(self.model.get(), micro_batch)?).map(drop)
    }

    /// Takes one step, unless all ranks are joining. Only then does it call `lr`. Collective.
    pub(crate) fn step(
        &mut self,
        micro_batch: MicroBatch,
        request: Request,
        lr: Box<dyn FnOnce() -> ModuleLearningRate + '_>,
    ) -> Result<Option<StepReport>> {
        let is_joining = request.is_joining;
        if is_joining && self.driver.stop.report.is_some() {
            return Ok(None);
        }
        self.pass_boundary(if is_joining { Call::Join } else { Call::Train });

        // 1. Run backward, average the gradients over all ranks, and decide to update, skip or fail.
        let micro_batch = self.driver.admit(self.model.get(), micro_batch)?;
        let averaged = self.driver.average(micro_batch, request);
        let Some(averaged) = averaged.inspect_err(|error| self.note_error(error, 0))? else {
            return Ok(None);
        };
        if is_joining {
            self.pass_boundary(Call::Train);
        }
        let lr = lr();

        // 2. Count the step.
        let committed = self.driver.commit(self.model.get(), averaged)?;

        // 3. Leave with a peer what would be lost with this rank.
        let is_guarded = state::guard(&[self], committed.report.mode)?;

        // 4. Update the weights.
        self.update(Some(&lr), committed, is_guarded).map(Some)
    }
}

/// Parts 1 and 2, which are all of a reducer's step.
impl Driver {
    /// Takes a micro-batch that is not the step's last, and gives the gradients that are for other replicas.
    pub(crate) fn accumulate(&mut self, micro_batch: MicroBatchFor) -> Result<Vec<Kept>> {
        let mut pass = Pass::new(self.add_to_step(&micro_batch, false)?, micro_batch.count);
        if self.comm.config().shards_gradients() {
            pass.open_round(false, StepMode::default(), false)?;
        }
        let mut pass = self.backward(pass, micro_batch.origin)?;
        pass.finish(None)?;
        self.phase = Phase::Accumulating(Box::new(pass.step));
        Ok(pass.kept)
    }

    /// Takes the step's last micro-batch, and decides. `None` means that all ranks were joining.
    pub(crate) fn average(
        &mut self,
        micro_batch: MicroBatchFor,
        request: Request,
    ) -> Result<Option<Averaged>> {
        let model = micro_batch.model;
        let mut step = self.add_to_step(&micro_batch, true)?;
        self.check_end_of_step(&mut step, request.is_joining);
        let averaged = self.run_last_rounds(step, micro_batch, request);
        self.comm.gatherer.iter().for_each(|gatherer| gatherer.end_step());
        self.first_step_timeout = None;
        if !matches!(averaged, Ok(Some(_))) {
            self.abandon(model);
        }
        averaged
    }

    /// If another rank has more micro-batches, this one takes part in their rounds with no gradients.
    fn run_last_rounds(
        &mut self,
        mut step: OpenStep,
        MicroBatchFor { count, mut origin, .. }: MicroBatchFor,
        request: Request,
    ) -> Result<Option<Averaged>> {
        let mode = self.choose_mode(request.may_defer);
        let mut kept = Vec::new();
        loop {
            let mut pass = Pass::new(step, count);
            pass.open_round(true, mode, request.is_joining)?;
            let mut pass = self.backward(pass, std::mem::take(&mut origin))?;
            kept.append(&mut pass.kept);
            let own = pass.is_last_round()?.then(|| self.summarise(&pass, &request)).transpose()?;
            if let Some(summary) = pass.finish(own)? {
                return Ok(self
                    .conclude(pass, summary, request)?
                    .map(|averaged| Averaged { kept, ..averaged }));
            }
            step = pass.step;
        }
    }

    /// Hands each gradient to `pass` as it is produced, so that full buckets leave while backward runs.
    fn backward(&mut self, mut pass: Pass, origin: Origin) -> Result<Pass> {
        let has_gradients = !matches!(origin, Origin::Nowhere);
        match origin {
            Origin::Nowhere => {}
            Origin::Loss { loss, targets, collectives } => pass = pass.backward(loss, &targets, collectives),
            Origin::Kept(gradients) => {
                gradients.into_iter().for_each(|(index, kept)| pass.arrive((0, index), kept))
            }
        }
        self.hints.end_pass();
        self.comm.gatherer.iter().for_each(|gatherer| gatherer.end_backward());
        pass.release_remaining_buckets()?;
        if has_gradients && pass.step.summary.gradient_error.is_none() {
            let error = self.half_sums.check(self.comm.catalog(), &pass.step, &self.buffers);
            pass.step.note_gradient_error(error);
            if self.comm.rank() == 0 {
                slow_layers::note(self.comm.catalog(), pass.step.uses.iter().map(|(used, _)| *used));
            }
        }
        Ok(pass)
    }

    /// Decides from the `summary` of all ranks, or has the device decide.
    fn conclude(
        &mut self,
        pass: Pass,
        mut summary: StepSummary,
        request: Request,
    ) -> Result<Option<Averaged>> {
        let mode = pass.mode();
        let buckets = pass.step.finish(&mut summary, self.wants_loss(&request))?;
        let mut measured = Measured::new(summary, mode, &pass.step);
        if mode == StepMode::Deferred {
            let verdict = self.reach_verdict(pass, &mut measured, &buckets)?;
            let action = Action::Update(Scale::Decided(verdict));
            return Ok(Some(Averaged { buckets, measured, action, kept: Vec::new() }));
        }

        self.same_batches.check(&measured.summary.fingerprints)?;
        self.stop.catch_up(&mut measured.summary);
        self.note_speeds(&pass.step, &measured.summary);
        if measured.weight == 0.0 && !measured.summary.is_asked_for {
            self.stop.is_requested = measured.summary.says_stop();
            return Ok(None);
        }
        if measured.weight > 0.0 && self.needs_norm() {
            measured.norm_sq = Some(lock(&self.reduction).norm_sq(&self.comm, &buckets)?);
        }
        let is_interrupted = self.is_interrupted();
        self.stop.reported_signal = measured.summary.signal;
        let step = self.progress.step + 1;
        let decide =
            |measured: &_| decide(self.comm.config(), self.comm.catalog(), step, is_interrupted, measured);
        let mut averaged = Averaged { buckets, action: decide(&measured)?, measured, kept: Vec::new() };
        if let Action::Update(_) = averaged.action {
            lock(&self.reduction).check(step)?;
            if let Some(root) = averaged.measured.summary.changer {
                self.change_gradients(&mut averaged, root, request.change)?;
                averaged.action = decide(&averaged.measured)?;
            }
        }
        Ok(Some(averaged))
    }

    fn change_gradients(&self, averaged: &mut Averaged, root: usize, change: Option<Change>) -> Result<()> {
        let present = averaged.measured.summary.present(self.comm.catalog());
        let present = Vec::from_iter((0..present.len()).filter(|index| present[*index]));
        let values = self.by_parameter(std::mem::take(&mut averaged.buckets));
        let mut changed = change::apply(&self.comm, &values, &present, root, change)?;
        averaged.buckets = self.plan.buckets.iter().map(|bucket| changed.take_flat(bucket)).collect();
        averaged.measured.changed_norm_sq =
            Some(lock(&self.reduction).norm_sq(&self.comm, &averaged.buckets)?);
        Ok(())
    }

    /// Makes the step count: its number, its random numbers, its buffers, and what it teaches the plan.
    pub(crate) fn commit(&mut self, model: &dyn AnyModel, averaged: Averaged) -> Result<Committed> {
        let Averaged { buckets, measured, action, .. } = averaged;
        let summary = &measured.summary;
        self.phase = Phase::Ready;
        self.progress.step += 1;
        self.comm.job().prepare_seeding();
        self.seeds.start_step(&self.progress);
        let Action::Update(scale) = action else {
            self.learn_plan(summary);
            self.buffers.undo_step(model, self.comm.catalog());
            return Ok(Committed { report: self.report(&measured, false), gradients: None, measured });
        };

        lock(&self.reduction).commit(&buckets);
        let values = self.by_parameter(buckets);
        let report = if let Scale::Decided(verdict) = &scale {
            self.commit_deferred(model, verdict)
        } else {
            self.learn_plan(summary);
            let report = self.report(&measured, true);
            self.share_buffers(model, summary.rank_with_buffers())?;
            report
        };
        let present = summary.present(self.comm.catalog());
        let rates = summary.rates.clone().map(|(_, rates)| rates);
        let gradients = Some(Gradients { plan: self.plan.clone(), values, present, scale, rates });
        Ok(Committed { report, gradients, measured })
    }
}

/// How far this rank's update has come.
enum Update {
    Complete,
    /// This rank's own elements are updated, but the gather after that failed.
    GatherFailed(DdpError),
    /// The weights are those of no step. A broken collective on a GPU may have given no error yet.
    Unsound(Result<()>),
}

/// Part 4, in an order that lets the survivors of a fault save a step that `is_guarded`.
impl Core<'_> {
    fn update(
        &mut self,
        lr: Option<&ModuleLearningRate>,
        step: Committed,
        is_guarded: bool,
    ) -> Result<StepReport> {
        let Committed { report, mut gradients, measured } = step;
        let unconfirmed = match gradients.as_mut().map(|gradients| &mut gradients.scale) {
            Some(Scale::Decided(verdict)) => Some(self.driver.send_verdict(verdict, measured, is_guarded)?),
            _ => None,
        };
        let earlier_mark = self.begin_change();
        let update =
            gradients.map_or(Update::Complete, |gradients| self.run_optimizer(lr, gradients, is_guarded));
        let can_be_saved = is_guarded && !matches!(update, Update::Unsound(_));
        match unconfirmed {
            Some(mut step) => {
                step.can_be_saved = can_be_saved;
                step.earlier_mark = earlier_mark;
                self.driver.phase = Phase::Unconfirmed(Box::new(step));
            }
            None if can_be_saved => self.mark_this_step(),
            None => {}
        }
        match update {
            Update::Complete => {}
            Update::GatherFailed(error) if is_guarded && self.holds_back(&error, true) => return Ok(report),
            Update::GatherFailed(error) => return Err(error),
            Update::Unsound(outcome) => outcome?,
        }
        self.driver.stop.report = report.stop.then_some(report);
        if self.driver.is_drift_check_due(report.step)
            && let Err(error) = drift::check(&self.driver.comm, self.model.get(), report.step)
            && !(is_guarded && self.holds_back(&error, false))
        {
            return Err(error);
        }
        Ok(report)
    }

    /// Updates the elements that this rank owns, a bucket at a time, and gathers the other ranks' elements.
    fn run_optimizer(
        &mut self,
        lr: Option<&ModuleLearningRate>,
        mut gradients: Gradients,
        is_guarded: bool,
    ) -> Update {
        let plan = gradients.plan.clone();
        let comm = &self.driver.comm;
        let catalog = comm.catalog();
        // A rank that joins takes the other ranks' learning rates, because nothing has checked its own.
        let own =
            lr.filter(|lr| gradients.rates.as_ref().is_none_or(|rates| *rates == Rates::of(lr, catalog)));
        let others = || gradients.rates.as_ref().expect("a rank has given rates").for_model(catalog);
        let lr = &own.map_or_else(others, Clone::clone);
        // A GPU's collective can still break after its wait.
        let is_in_doubt = is_guarded && catalog.device != Device::flex();
        let mut updated = 0;
        let mut has_received = false;
        self.weights.keeps_own_copy = is_in_doubt;
        let outcome = comm.group().traced("optimizer", || {
            has_received = self.updater.prepare(lr, &self.weights.own, &gradients);
            self.model.update(&mut self.weights, &plan.buckets, &mut |bucket, weights| {
                self.updater.update(bucket, lr, weights, &mut gradients);
                if let Some(copies) = &comm.calls.copies
                    && self.updater.has_one_owner(bucket)
                {
                    let first_copy = copies.broadcast(weights.take_flat(bucket), 0).wait()?;
                    weights.put_flat(bucket, first_copy);
                    has_received = true;
                }
                updated += 1;
                Ok(())
            })
        });
        let outcome = self.updater.finish().map_err(DdpError::from).and(outcome);
        let is_sound =
            !(is_in_doubt && has_received) || (catalog.device.sync().is_ok() && comm.check().is_ok());
        let is_complete = updated == plan.buckets.len();
        if is_complete && matches!(gradients.scale, Scale::Known(_)) {
            self.count_update(&gradients.present);
        }
        match outcome {
            _ if !(is_complete && is_sound) => Update::Unsound(outcome),
            Ok(()) => Update::Complete,
            Err(error) => Update::GatherFailed(error),
        }
    }
}
