//! The ranks as a grid: each row shares out the state, and each column holds copies of one shard.

use burn_ddp_allreduce::Group;

use crate::config::{DdpConfig, Sharding};
use crate::error::{DdpError, Result};

#[derive(Clone)]
pub(crate) struct Mesh {
    pub(super) all: Group,
    /// The ranks that share one copy of the model with this one. Without sharding nothing travels over it.
    pub(super) shards: Group,
    /// The ranks that hold the same shard as this one. `None` if it has the only copy.
    pub(super) copies: Option<Group>,
}

impl Mesh {
    pub(crate) fn unsharded(group: &Group) -> Self {
        Self {
            all: group.clone(),
            shards: group.clone(),
            copies: (group.world_size() > 1).then(|| group.clone()),
        }
    }

    /// Collective.
    pub(crate) fn new(config: &DdpConfig, group: &Group) -> Result<Self> {
        let size = config.shard_count(group)?;
        let all = group.clone();
        if config.sharding == Sharding::None {
            return Ok(Self::unsharded(group));
        }
        if size == group.world_size() {
            if config.power_sgd.is_some() && size > 1 {
                return Err(DdpError::Config(format!(
                    "`power_sgd` compresses what travels between copies, but all {size} ranks share out one: set a \
                     smaller shard size, or no sharding"
                )));
            }
            return Ok(Self { shards: all.clone(), copies: None, all });
        }
        let shards = group.split(group.rank() / size)?;
        let copies = if size == 1 { all.clone() } else { group.split(group.rank() % size)? };
        Ok(Self { all, shards, copies: Some(copies) })
    }

    /// This rank's segment, and how many there are.
    pub(crate) fn segment(&self) -> (usize, usize) {
        (self.shards.rank(), self.shards.world_size())
    }

    pub(super) fn map(&self, handle: impl Fn(&Group) -> Group) -> Self {
        Self {
            all: handle(&self.all),
            shards: handle(&self.shards),
            copies: self.copies.as_ref().map(handle),
        }
    }
}
