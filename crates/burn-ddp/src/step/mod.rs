//! From a loss to the averaged gradient, and the decision on what becomes of it.
//!
//! A *pass* is one micro-batch's backward. A *round* is a pass whose buckets are reduced, between a header
//! exchange and a trailer exchange. A step has one round, or one for each pass when gradients are sharded.

mod accumulator;
mod admit;
mod averaged;
mod backward;
mod decide;
mod driver;
mod facts;
mod half;
pub(crate) mod mode;
mod monitor;
mod open;
mod pace;
mod readiness;
mod report;
mod round;
mod same_batches;
mod seeds;
mod stop;
mod terms;
pub(crate) mod together;
mod unconfirmed;
mod uses;

pub(crate) use self::seeds::{enter_tail, leave_tail, return_to_stream};
pub(crate) use driver::Driver;
pub(crate) use facts::{Intent, Timing};
pub use mode::{StepMode, WaitReason};
pub(crate) use monitor::{Entry, Journal};
pub(crate) use pace::{Cause, Pace, Straggler};
pub use report::{DeferredStep, MicroBatch, StepReport};
pub(crate) use unconfirmed::{Confirmation, Effect};
