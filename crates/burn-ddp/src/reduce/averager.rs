//! Drives the rounds of a step, and keeps what lasts from one step to the next.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use burn::module::Module;
use burn_ddp_allreduce::internal::StopSignal;
use burn_ddp_allreduce::{Group, GroupError};
use burn_ddp_optim::NoiseMeter;
use burn_ddp_support::lock;
use burn_ddp_support::pack::SquaredNorm;

use super::buckets::Buckets;
use super::messages::{Header, Summary, Trailer};
use super::verdict::Round;
use super::{Averaged, Intent, Plan, bucket_cap};
use crate::error::Result;
use crate::graph::{self, Ladder, tap};
use crate::layout::Layout;
use crate::model::buffers::Snapshot;
use crate::model::{Role, drift, walk};
use crate::seed::{self, Purpose};
use crate::shard::Gatherer;
use crate::{DdpConfig, DdpError, MicroBatch, NonFinite, Sharding};

/// What a checkpoint keeps of an averager, beside its plan.
#[derive(Debug, Clone)]
pub(crate) struct Progress {
    pub(crate) step: u64,
    pub(crate) seed: u64,
    pub(crate) noise: NoiseMeter,
}

pub(crate) struct Averager {
    pub(crate) config: DdpConfig,
    pub(crate) group: Group,
    pub(crate) layout: Arc<Layout>,
    pub(crate) ladder: Arc<Ladder>,
    pub(crate) progress: Progress,
    pub(crate) stop_requested: bool,
    pub(super) buckets: Arc<Mutex<Buckets>>,
    pub(super) signal_reported: bool,
    gatherer: Option<Gatherer>,
    signal: StopSignal,
    /// The buffers as the step began, and after its last micro-batch that had samples.
    buffers_at_step: Snapshot,
    buffers_at_pass: Snapshot,
}

impl Averager {
    pub(crate) fn new<M: Module>(
        config: &DdpConfig,
        group: &Group,
        layout: Arc<Layout>,
        gatherer: Option<Gatherer>,
        model: &M,
        seed: u64,
    ) -> Result<Self> {
        let catalog = &layout.catalog;
        let plan = Plan::new(catalog, bucket_cap(catalog, config.bucket_bytes), None, vec![1; catalog.len()]);
        group.set_training_device(model.devices().into_iter().find(|device| device.is_autodiff()));
        let mut averager = Self {
            ladder: Ladder::new(catalog),
            config: config.clone(),
            group: group.clone(),
            buckets: Arc::new(Mutex::new(Buckets::new(
                config,
                group,
                layout.clone(),
                gatherer.clone(),
                plan,
            ))),
            layout,
            progress: Progress { step: 0, seed, noise: NoiseMeter::new(config.noise_smoothing) },
            stop_requested: false,
            signal_reported: false,
            gatherer,
            signal: StopSignal::listen().map_err(GroupError::from)?,
            buffers_at_step: Snapshot::default(),
            buffers_at_pass: Snapshot::default(),
        };
        averager.remember_buffers(model);
        averager.reseed();
        Ok(averager)
    }

    pub(crate) fn plan(&self) -> Plan {
        lock(&self.buckets).plan.clone()
    }

    pub(crate) fn replan(&mut self, order: Option<Vec<usize>>, uses: Vec<u32>) {
        let catalog = &self.layout.catalog;
        lock(&self.buckets).adopt(Plan::new(
            catalog,
            bucket_cap(catalog, self.config.bucket_bytes),
            order,
            uses,
        ));
    }

    pub(crate) fn is_accumulating(&self) -> bool {
        let tally = &lock(&self.buckets).tally;
        tally.held + tally.sent > 0.0
    }

    /// The device's generator cannot be saved, so each step starts it afresh.
    pub(crate) fn reseed(&self) {
        let Progress { step, seed, .. } = self.progress;
        self.layout.catalog.device.seed(seed::derive(seed, Purpose::Step, [self.group.rank() as u64, step]));
    }

    pub(crate) fn remember_buffers<M: Module>(&mut self, model: &M) {
        self.buffers_at_step = Snapshot::take(model, &self.layout.catalog);
        self.buffers_at_pass = self.buffers_at_step.clone();
    }

    /// Gives every rank rank 0's buffers.
    pub(crate) fn agree_on_buffers<M: Module>(&mut self, model: &M) -> Result<Snapshot> {
        self.group.exchange_as("buffer broadcast", &())?;
        let agreed = Snapshot::take(model, &self.layout.catalog).of_rank_0(&self.group)?;
        agreed.restore(model, &self.layout.catalog);
        self.buffers_at_pass = agreed.clone();
        if !self.is_accumulating() {
            self.buffers_at_step = agreed.clone();
        }
        Ok(agreed)
    }

    pub(crate) fn accumulate<M: Module>(&mut self, model: &M, micro_batch: MicroBatch) -> Result<()> {
        let nodes = self.admit(model, &micro_batch)?;
        match self.config.sharding {
            Sharding::Gradients | Sharding::Parameters => {
                self.round(model, micro_batch, nodes, None).map(drop)
            }
            _ => self.pass(model, micro_batch, nodes, None).map(drop),
        }
    }

    /// Ends the step. `None` means that all ranks were joining, so that there was none to take.
    pub(crate) fn finish<M: Module>(
        &mut self,
        model: &M,
        micro_batch: MicroBatch,
        intent: Intent,
    ) -> Result<Option<Averaged>> {
        let nodes = self.admit(model, &micro_batch)?;
        let signalled = self.signal.received().is_some();
        let intent = Some(Intent { stop: std::mem::take(&mut self.stop_requested), signalled, ..intent });
        let mut last = self.round(model, micro_batch, nodes, intent)?;
        let last = loop {
            match last {
                Some(last) => break last,
                None => last = self.round(model, MicroBatch::empty(), tap::Nodes::new(), intent)?,
            }
        };
        self.group.set_in_first_step(false);
        let verdict = self.judge(last);
        if matches!(verdict, Ok(Some(Averaged { report: crate::StepReport { skipped: false, .. }, .. }))) {
            self.buffers_at_step = self.buffers_at_pass.clone();
        } else {
            self.buffers_at_step.restore(model, &self.layout.catalog);
            self.buffers_at_pass = self.buffers_at_step.clone();
        }
        self.reseed();
        verdict
    }

    /// Runs the drift check if one is due after `step`.
    pub(crate) fn check_drift<M: Module>(&self, model: &M, step: u64) -> Result<()> {
        let every = self.config.drift_check_every;
        if every == 0 || step == 0 || !step.is_multiple_of(every) || self.group.world_size() == 1 {
            return Ok(());
        }
        let catalog = &self.layout.catalog;
        let resident =
            |index: &usize| self.gatherer.is_none() || !crate::shard::is_gathered(&catalog[*index]);
        drift::check(
            &self.group,
            catalog,
            model,
            &catalog.weights().filter(resident).collect::<Vec<_>>(),
            step,
        )
    }

    /// Checks the arguments before anything is sent, and finds the nodes whose gradients count.
    fn admit<M: Module>(&mut self, model: &M, micro_batch: &MicroBatch) -> Result<tap::Nodes> {
        self.group.check()?;
        let (catalog, tensors) = (&self.layout.catalog, walk::tracked(model));
        if tensors.len() != catalog.len() {
            return Err(DdpError::Step("this is not the model that the reducer was built for".into()));
        }
        let Some(loss) = &micro_batch.loss else {
            // A forward pass over no samples leaves NaN in the running statistics.
            self.buffers_at_pass.restore(model, catalog);
            return Ok(tap::Nodes::new());
        };
        if loss.dims() != [1] {
            return Err(DdpError::Step(format!("the loss has {} elements: pass their mean", loss.dims()[0])));
        }
        if !loss.device().is_autodiff() {
            return Err(DdpError::Step(
                "the loss is not on an autodiff device: compute it with the training model".into(),
            ));
        }
        let mut nodes = tap::Nodes::new();
        for (index, tensor) in tensors.iter().enumerate() {
            if catalog[index].role == Role::Frozen && graph::takes_gradient(tensor) {
                let path = &catalog[index].path;
                return Err(DdpError::Step(format!(
                    "`{path}` was frozen when the reducer was built: build a new one"
                )));
            }
            nodes.extend(graph::node_id(tensor).map(|node| (node, index)));
        }
        self.buffers_at_pass = Snapshot::take(model, catalog);
        Ok(nodes)
    }

    /// Runs backward, and returns the buckets that need a remainder.
    fn pass<M: Module>(
        &mut self,
        model: &M,
        micro_batch: MicroBatch,
        mut nodes: tap::Nodes,
        round: Option<Option<Intent>>,
    ) -> Result<Vec<usize>> {
        let weight = micro_batch.weight();
        let mut buckets = lock(&self.buckets);
        let header = round.map(|intent| Header { weight: buckets.tally.held + weight, intent });
        nodes.extend(self.gatherer.iter().flat_map(Gatherer::end_forward));
        buckets.begin(weight, header)?;
        if let Some(loss) = micro_batch.loss {
            let summary = &mut buckets.tally.summary;
            *micro_batch.samples.map_or(&mut summary.uncounted, |_| &mut summary.counted) += 1;
            summary.inverse_weights += 1.0 / weight;
            drop(buckets);
            self.group.set_loss_weight(weight);
            self.group.traced("backward", || tap::backward(model, loss, nodes, self.buckets.clone()));
            self.group.set_loss_weight(1.0);
            buckets = lock(&self.buckets);
        }
        self.ladder.end_pass();
        self.gatherer.iter().for_each(Gatherer::end_backward);
        Ok(buckets.end()?)
    }

    /// Returns what all ranks said, if this was the step's last round.
    fn round<M: Module>(
        &mut self,
        model: &M,
        micro_batch: MicroBatch,
        nodes: tap::Nodes,
        intent: Option<Intent>,
    ) -> Result<Option<Round>> {
        let late = self.pass(model, micro_batch, nodes, Some(intent))?;
        let mut buckets = lock(&self.buckets);
        let intents: Option<Vec<_>> = buckets.headers()?.iter().map(|header| header.intent).collect();
        let summary = intents.as_ref().map(|_| self.summarise(&mut buckets, &late)).transpose();
        let summary = summary.map_err(|error| self.group.abort(error))?;
        buckets.settle()?;
        let trailers = self.group.post("end of backward", &Trailer { late, summary })?;
        buckets.land()?;
        let trailers = trailers.wait(&self.group)?;
        for bucket in trailers.iter().flat_map(|trailer| &trailer.late).collect::<BTreeSet<_>>() {
            buckets.send(*bucket)?;
        }
        buckets.land()?;
        let summaries = trailers.into_iter().flat_map(|trailer| trailer.summary).collect();
        Ok(intents.map(|intents| Round { intents, summaries }))
    }

    fn summarise(&self, buckets: &mut Buckets, late: &[usize]) -> Result<Summary> {
        let mut summary = buckets.summary();
        if self.config.non_finite != NonFinite::Ignore || self.config.noise_scale {
            let norms =
                std::mem::take(&mut buckets.tally.norms).into_iter().chain(buckets.waiting_norms(late));
            summary.norms_sq = SquaredNorm::total(norms.map(|norm| (norm, 1.0))).map_err(DdpError::device)?;
        }
        Ok(summary)
    }
}
