//! From a loss to the averaged gradient.
//!
//! A *round* is a header exchange, every bucket's collective in order, and a trailer exchange. A step
//! has one round, or one for each micro-batch when gradients are sharded.

mod averager;
mod buckets;
mod messages;
mod plan;
mod verdict;

pub(crate) use averager::{Averager, Progress};
pub(crate) use messages::Intent;
pub(crate) use plan::{Bucket, Plan, bucket_cap};
pub(crate) use verdict::Averaged;
