//! Steps several replicas from one loss.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn_ddp_allreduce::Group;

use super::apply::apply;
use super::{AnyReplica, Replica};
use crate::error::Result;
use crate::params::{Catalog, Role};
use crate::step::together::{self, Member};
use crate::step::{Averaged, Intent};
use crate::update::Rates;
use crate::{DdpError, MicroBatch, StepReport};

/// Replicas of one group that share a loss and its backward pass, or a [`Run`](crate::Run).
/// [`Replica::with`] starts one.
///
/// Each keeps its own settings, and clips by its own norm. If a gradient of any is not finite, all fail or
/// skip. The largest overlaps its buckets with backward, and the others' gradients wait whole until it ends.
///
/// ```
/// # use burn::{nn::LinearConfig, optim::{AdamConfig, SgdConfig}, tensor::Tensor};
/// # use burn_ddp::{DdpConfig, GroupConfig};
/// # let group = GroupConfig::new().init()?;
/// # let device = group.device().autodiff();
/// let mut encoder = DdpConfig::new().init(&group, LinearConfig::new(4, 8).init(&device), SgdConfig::new().init())?;
/// let mut head = DdpConfig::new().init(&group, LinearConfig::new(8, 1).init(&device), AdamConfig::new().init())?;
///
/// let loss = head.model().forward(encoder.model().forward(Tensor::<2>::ones([8, 4], &device))).mean();
/// let reports = encoder.with(&mut head).step([0.1, 0.001], loss)?;
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
#[must_use]
pub struct Together<'a>(pub(crate) Vec<&'a mut dyn AnyReplica>);

impl std::fmt::Debug for Together<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Together({} replicas)", self.0.len())
    }
}

impl<M: Module> Replica<M> {
    /// This replica and `other`, for a loss that trains both.
    pub fn with<'a>(&'a mut self, other: &'a mut Replica<impl Module>) -> Together<'a> {
        Together(vec![self, other])
    }
}

impl<'a, M: Module> From<&'a mut Replica<M>> for Together<'a> {
    fn from(replica: &'a mut Replica<M>) -> Self {
        Self(vec![replica])
    }
}

impl<'a> Together<'a> {
    /// Adds one more replica.
    pub fn with(mut self, other: &'a mut Replica<impl Module>) -> Self {
        self.0.push(other);
        self
    }

    /// [`Replica::accumulate`] for all.
    pub fn accumulate(&mut self, micro_batch: impl Into<MicroBatch>) -> Result<()> {
        self.catch_up()?;
        let leader = self.leader();
        together::accumulate(&mut self.members(leader), micro_batch.into())
    }

    /// [`Replica::step`] for all, with a rate and a report for each in their order. Collective.
    pub fn step<L: Into<ModuleLearningRate>>(
        &mut self,
        rates: impl IntoIterator<Item = L>,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<Vec<StepReport>> {
        self.catch_up()?;
        let rates = self.one_for_each(rates)?;
        let intent = |(replica, lr): (&&mut dyn AnyReplica, _)| {
            Intent::to_step(Some(Rates::of(lr, &replica.driver().layout().catalog)))
        };
        let intents = self.0.iter().zip(&rates).map(intent).collect();
        let averaged = self.average(micro_batch.into(), intents)?;
        apply(&mut self.0, &rates, averaged)
    }

    /// [`Replica::join_step`] for all. Collective.
    pub fn join_step<L: Into<ModuleLearningRate>, R: IntoIterator<Item = L>>(
        &mut self,
        rates: impl FnOnce() -> R,
    ) -> Result<Option<Vec<StepReport>>> {
        self.catch_up()?;
        if self.0.iter().any(|replica| replica.is_stopping()) {
            return Ok(None);
        }
        let averaged = self.average(MicroBatch::empty(), vec![Intent::to_join(); self.0.len()])?;
        if averaged.is_empty() {
            return Ok(None);
        }
        // A joining rank takes the other ranks' rates, so the number of its own does not matter.
        let rates = rates().into_iter().map(Into::into).chain(std::iter::repeat(0.0.into()));
        let rates: Vec<_> = rates.take(self.0.len()).collect();
        apply(&mut self.0, &rates, averaged).map(Some)
    }

    pub(crate) fn catch_up(&mut self) -> Result<()> {
        self.0.iter_mut().try_for_each(|replica| replica.catch_up())
    }

    pub(crate) fn group(&self) -> &Group {
        self.0[0].driver().comm().group()
    }

    /// The first replica's.
    pub(crate) fn steps(&self) -> u64 {
        self.0[0].driver().steps()
    }

    fn one_for_each<L: Into<ModuleLearningRate>>(
        &self,
        rates: impl IntoIterator<Item = L>,
    ) -> Result<Vec<ModuleLearningRate>> {
        let rates: Vec<_> = rates.into_iter().map(Into::into).collect();
        if rates.len() != self.0.len() {
            let (replicas, given) = (self.0.len(), rates.len());
            return Err(DdpError::Step(format!("{replicas} replicas need as many rates, not {given}")));
        }
        Ok(rates)
    }

    /// The position of the one with the most gradients.
    fn leader(&self) -> usize {
        let bytes = |catalog: &Catalog| {
            catalog.with_role(Role::Trainable).map(|index| catalog[index].bytes()).sum::<usize>()
        };
        (0..self.0.len())
            .max_by_key(|position| bytes(&self.0[*position].driver().layout().catalog))
            .expect("there is at least one")
    }

    fn members(&mut self, leader: usize) -> Vec<Member<'_>> {
        let mut members: Vec<_> = self.0.iter_mut().map(|replica| replica.member()).collect();
        members.swap(0, leader);
        members
    }

    fn average(&mut self, micro_batch: MicroBatch, mut intents: Vec<Intent>) -> Result<Vec<Averaged>> {
        let leader = self.leader();
        intents.swap(0, leader);
        let mut averaged = together::average(&mut self.members(leader), micro_batch, intents)?;
        if !averaged.is_empty() {
            averaged.swap(0, leader);
        }
        Ok(averaged)
    }
}
