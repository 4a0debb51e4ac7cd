//! Where a replica stands between its calls.

use burn::tensor::Tensor;

use crate::step::open::OpenStep;
use crate::step::unconfirmed::Unconfirmed;

/// The last step's buckets, as memory for the next step's. It may be empty.
type Spare = Vec<Tensor<1>>;

pub(super) enum State {
    /// The last step is complete, and no micro-batch of the next has come.
    Ready(Spare),
    Accumulating(Box<OpenStep>),
    /// A call is at work on the step. A later call finds this only if that one broke off.
    Busy,
    /// The device has decided the last step, and the host has yet to check it.
    Unconfirmed(Box<Unconfirmed>, Spare),
    /// A deferred step has changed the weights and should not have, for this reason. The replica stays like this.
    Failed(String),
}
