//! Groups within a group.
//!
//! A sub-group gets a new NCCL communicator, or one from `MPI_Comm_create_group`. The control plane has already found
//! the members under a deadline, which `ncclCommSplit` and `MPI_Comm_split` would do again without one. And NCCL
//! before 2.18 has no split.

use std::sync::Arc;

use burn_ddp_launch::internal::Session;

use crate::context::{Context, Setup};
use crate::exchange::Exchange;
use crate::group::Inner;
use crate::{Group, GroupError};

impl Group {
    /// The ranks that give the same `color`, as a group of their own in their present order. Collective.
    ///
    /// It has the same collectives and deadlines, and its calls are matched apart from this group's. A fault in
    /// any group fails the whole job, and names ranks as the whole job numbers them. Ranks that share several
    /// groups must make their calls on them in the same order.
    ///
    /// ```
    /// let group = burn_ddp_allreduce::GroupConfig::new().init()?;
    /// let pair = group.split(group.rank() / 2)?;
    /// assert_eq!(pair.sum(1.0)?, pair.world_size() as f64);
    /// # Ok::<(), burn_ddp_allreduce::GroupError>(())
    /// ```
    #[doc(alias("new_group"))]
    pub fn split(&self, color: usize) -> Result<Self, GroupError> {
        let colors = Exchange::new(self, "split").all_gather(&color)?;
        let ranks: Vec<_> = (0..colors.len()).filter(|rank| colors[*rank] == color).collect();
        let parent = &self.inner.context;
        let context = Arc::new(Context {
            rank: ranks.partition_point(|rank| *rank < self.rank()),
            world_size: ranks.len(),
            session: parent.session.as_ref().map(|session| session.split(&ranks)),
            counts: Default::default(),
            trace: parent.trace.clone(),
            parent: Some(parent.clone()),
        });
        let setup = Setup { limit: self.inner.process.long_timeout, context: &context };
        let link = self.inner.link.split(&setup, &ranks)?;
        Ok(Self::new(Inner {
            process: self.inner.process.clone(),
            suffix: format!(" in sub-group {color}{}", self.inner.suffix),
            extensions: Default::default(),
            link,
            context,
            parent: Some(self.clone()),
        }))
    }

    /// This group, the one that it was split from, and so on.
    #[doc(hidden)]
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |group| group.inner.parent.as_ref())
    }

    /// The group of all ranks.
    #[doc(hidden)]
    pub fn whole_job(&self) -> &Self {
        self.lineage().last().unwrap_or(self)
    }

    /// A number that is the same on all ranks of this group, and differs from every other group's.
    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.inner.context.session.as_ref().map_or(0, Session::group_id)
    }

    /// The rank in the whole job of this group's `rank`. Faults name ranks by it.
    #[doc(hidden)]
    pub fn job_rank(&self, rank: usize) -> usize {
        self.inner.context.session.as_ref().map_or(rank, |session| session.job_rank(rank))
    }
}
