//! The driver between steps: building, asking, evaluating and resuming.

use std::sync::Arc;

use burn_ddp_kernels::ForwardPass;
use burn_ddp_launch::internal::say;
use burn_ddp_optim::NoiseMeter;

use super::{Driver, State};
use crate::autodiff::DepthHints;
use crate::comm::Comm;
use crate::config::{DdpConfig, Sharding};
use crate::error::Result;
use crate::job::Usage;
use crate::params::buffers::{Rollback, Snapshot};
use crate::params::walk::AnyModel;
use crate::params::{Compression, Draws, Layout, Memory, Plan, Progress, bucket_cap};
use crate::step::half::HalfSums;
use crate::step::monitor::{Journal, Monitor};
use crate::step::same_batches::SameBatches;
use crate::step::seeds::Seeds;
use crate::step::stop::Stop;

impl Driver {
    pub(crate) fn new(config: &DdpConfig, comm: Comm, model: &dyn AnyModel, seed: u64) -> Result<Self> {
        let catalog = &comm.layout().catalog;
        let plan = Plan::new(catalog, bucket_cap(catalog, config.bucket_bytes), None, vec![1; catalog.len()]);
        let noise = NoiseMeter::new(config.noise_smoothing);
        let progress = Progress { step: 0, seed, noise, fewer_uses: Default::default() };
        let usage = Usage::of(comm.group());
        usage.note_trainer();
        Ok(Self {
            config: config.clone(),
            hints: DepthHints::new(catalog),
            plan: Arc::new(plan),
            seeds: Seeds::new(&comm, &progress),
            memory: Memory::new(),
            progress,
            state: State::Ready(Vec::new()),
            buffers: Rollback::new(Snapshot::take(model, catalog)),
            stop: Stop::listen()?,
            monitor: Monitor::new(comm.group()),
            half_sums: HalfSums::new(catalog, config.precision),
            same_batches: SameBatches::new(config, comm.group().world_size()),
            usage,
            spent_ticket: comm.job().ticket().map_or(0, |ticket| ticket.serial),
            first_forward: (config.sharding != Sharding::None).then(ForwardPass::expect),
            first_step_timeout: Some(comm.group().extend_timeout()),
            comm,
        })
    }

    pub(crate) fn config(&self) -> &DdpConfig {
        &self.config
    }

    pub(crate) fn comm(&self) -> &Comm {
        &self.comm
    }

    pub(crate) fn layout(&self) -> &Arc<Layout> {
        self.comm.layout()
    }

    pub(crate) fn hints(&self) -> &Arc<DepthHints> {
        &self.hints
    }

    pub(crate) fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.progress
    }

    pub(crate) fn steps(&self) -> u64 {
        self.progress.step
    }

    /// This rank's buffers, as they were after its last micro-batch that counts.
    pub(crate) fn buffers(&self) -> &Snapshot {
        self.buffers.at_pass()
    }

    pub(crate) fn is_accumulating(&self) -> bool {
        matches!(&self.state, State::Accumulating(step) if step.has_samples())
    }

    pub(crate) fn request_stop(&mut self) {
        self.stop.is_requested = true;
    }

    /// The signal that a confirmed step has told all ranks of.
    pub(crate) fn reported_signal(&self) -> Option<i32> {
        self.stop.reported_signal
    }

    /// The next step is taken as if no signal had been reported, and so may be deferred.
    pub(crate) fn put_off_signal(&mut self) {
        self.stop.reported_signal = None;
    }

    /// While the journal lives, steps measure their loss and norm, and are entered in it.
    pub(crate) fn watch(&mut self) -> Journal {
        self.monitor.watch()
    }

    pub(crate) fn writes_to(&self, journal: &Journal) -> bool {
        self.monitor.writes_to(journal)
    }

    /// Goes on from a checkpoint, whose buffers `model` has.
    pub(crate) fn resume(
        &mut self,
        model: &dyn AnyModel,
        progress: Progress,
        draws: Draws,
        order: Option<Vec<usize>>,
        uses: Vec<u32>,
    ) {
        let noise = progress.noise.with_smoothing(self.config.noise_smoothing);
        self.progress = Progress { noise, ..progress };
        self.replan(order, uses);
        self.buffers = Rollback::new(Snapshot::take(model, &self.layout().catalog));
        self.seeds.resume(&self.progress, draws);
    }

    /// A copy of PowerSGD's state, if that is on.
    pub(crate) fn compression(&self) -> Option<Compression> {
        let (copy, copies) = self.comm.copy();
        self.comm.compresses().then(|| Compression { copy, copies, memory: self.memory.clone() })
    }

    pub(crate) fn resume_compression(&mut self, saved: Option<Compression>) {
        match (self.comm.compresses(), &saved) {
            (true, None) => {
                say::warn_for_job("the checkpoint has no error memory for PowerSGD, so that starts at zero")
            }
            (false, Some(_)) => {
                say::warn_for_job("PowerSGD is off, so the checkpoint's error memory is dropped")
            }
            _ => {}
        }
        self.memory = saved.filter(|_| self.comm.compresses()).map_or_else(Memory::new, |saved| saved.memory);
    }

    /// Restarts the measurement of the first forward pass's memory, so that a resume's allocations do not count.
    pub(crate) fn measure_from_here(&mut self) {
        self.first_forward = self.first_forward.take().map(|_| ForwardPass::expect());
    }

    /// Goes on after freezing or unfreezing. The order in which gradients arrive is learned anew.
    pub(crate) fn switch_to(&mut self, comm: Comm) {
        self.half_sums = HalfSums::new(&comm.layout().catalog, self.config.precision);
        self.comm = comm;
        self.first_step_timeout = Some(self.comm.group().extend_timeout());
        self.replan(None, self.plan.uses.clone());
    }

    pub(super) fn replan(&mut self, order: Option<Vec<usize>>, uses: Vec<u32>) {
        let catalog = &self.layout().catalog;
        self.plan = Arc::new(Plan::new(catalog, bucket_cap(catalog, self.config.bucket_bytes), order, uses));
        self.state = State::Ready(Vec::new());
    }

    pub(crate) fn draws(&self) -> Draws {
        self.seeds.draws()
    }

    /// Puts the device's generator in a state that [`Self::draws`] can describe. Collective.
    pub(crate) fn settle_generator(&mut self) -> Result<()> {
        Ok(self.seeds.settle(&self.comm, &self.progress)?)
    }

    /// Runs an evaluation on random numbers of its own. Collective.
    pub(crate) fn evaluate<T>(&mut self, run: impl FnOnce() -> T) -> Result<T> {
        self.seeds.start_evaluation(&self.comm, &self.progress)?;
        let result = self.usage.during_evaluation(run);
        self.seeds.end_evaluation();
        // The program may call the group next, and the other ranks may still be evaluating.
        self.comm.serve_gathers()?;
        self.comm.check()?;
        Ok(result)
    }

    /// Gives every rank rank 0's buffers.
    pub(crate) fn agree_on_buffers(&mut self, model: &dyn AnyModel) -> Result<Snapshot> {
        let catalog = &self.comm.layout().catalog;
        let agreed = self.comm.agree_on_buffers(Snapshot::take(model, catalog))?;
        agreed.restore(model, catalog);
        self.buffers.keep_pass(model, catalog);
        if !self.is_accumulating() {
            self.buffers.keep_step();
        }
        Ok(agreed)
    }

    pub(crate) fn is_drift_check_due(&self, step: u64) -> bool {
        let every = self.config.drift_check_every;
        every > 0 && step > 0 && step.is_multiple_of(every)
    }

    /// Runs the drift check if one is due after `step`.
    pub(crate) fn check_drift(&self, model: &dyn AnyModel, step: u64) -> Result<()> {
        if self.is_drift_check_due(step) { self.comm.check_drift(model, step) } else { Ok(()) }
    }
}
