//! Steps several replicas from one loss.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn_ddp_allreduce::Group;

use super::Replica;
use crate::checkpoint::RankState;
use crate::error::Result;
use crate::job::Job;
use crate::step::{Core, Driver, together};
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
#[derive(derive_more::Debug)]
#[must_use]
#[debug("Together({} replicas)", self.0.len())]
pub struct Together<'a>(Vec<&'a mut Core<'a>>);

impl<M: Module> Replica<M> {
    /// This replica and `other`, for a loss that trains both.
    pub fn with<'a>(&'a mut self, other: &'a mut Replica<impl Module>) -> Together<'a> {
        Together::from(self).with(other)
    }
}

impl<'a, M: Module> From<&'a mut Replica<M>> for Together<'a> {
    fn from(replica: &'a mut Replica<M>) -> Self {
        Self(vec![&mut replica.core])
    }
}

impl<'a> Together<'a> {
    /// Adds one more replica.
    pub fn with(mut self, other: &'a mut Replica<impl Module>) -> Self {
        self.0.push(&mut other.core);
        self
    }

    /// [`Replica::accumulate`] for all.
    pub fn accumulate(&mut self, micro_batch: impl Into<MicroBatch>) -> Result<()> {
        together::accumulate(&mut self.confirmed()?, micro_batch.into())
    }

    /// [`Replica::step`] for all, with a learning rate and a report for each in their order. Collective.
    pub fn step<L: Into<ModuleLearningRate>>(
        &mut self,
        rates: impl IntoIterator<Item = L>,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<Vec<StepReport>> {
        let rates: Vec<_> = rates.into_iter().map(Into::into).collect();
        let (replicas, given) = (self.0.len(), rates.len());
        if given != replicas {
            return Err(DdpError::Step(format!(
                "{replicas} replicas need as many learning rates, not {given}"
            )));
        }
        together::step(&mut self.confirmed()?, micro_batch.into(), Some(rates), Box::new(Vec::new))
    }

    /// [`Replica::join_step`] for all. Collective.
    pub fn join_step<L: Into<ModuleLearningRate>, R: IntoIterator<Item = L>>(
        &mut self,
        rates: impl FnOnce() -> R,
    ) -> Result<Option<Vec<StepReport>>> {
        let ask = Box::new(|| rates().into_iter().map(Into::into).collect());
        let reports = together::step(&mut self.confirmed()?, MicroBatch::empty(), None, ask)?;
        Ok(Some(reports).filter(|reports| !reports.is_empty()))
    }

    /// Waits for each one's last step, if that was deferred.
    pub(crate) fn confirmed(&mut self) -> Result<Vec<&mut Core<'a>>> {
        self.0.iter_mut().map(|replica| replica.confirmed()).collect()
    }

    /// What this rank gives to a checkpoint of each, as they are now. Collective.
    pub(crate) fn rank_states(&mut self) -> Result<Vec<Result<RankState, String>>> {
        let job = Job::of(self.group());
        let replicas = self.confirmed()?;
        job.meet("checkpoint save")?;
        replicas.into_iter().map(|replica| replica.settled_state()).collect()
    }

    /// Waits for only one of them.
    pub(crate) fn confirm(&mut self, position: usize) -> Result<()> {
        self.0[position].confirmed().map(drop)
    }

    pub(crate) fn drivers(&self) -> impl ExactSizeIterator<Item = &Driver> {
        self.0.iter().map(|replica| &replica.driver)
    }

    /// Whether the last step of any has said to stop.
    pub(crate) fn is_stopping(&self) -> bool {
        self.0.iter().any(|replica| replica.driver.stop.report.is_some())
    }

    pub(crate) fn group(&self) -> &Group {
        self.0[0].driver.comm.group()
    }

    /// The first replica's.
    pub(crate) fn steps(&self) -> u64 {
        self.0[0].driver.progress.step
    }
}
