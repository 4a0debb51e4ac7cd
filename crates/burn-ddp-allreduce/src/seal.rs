//! Lets the device find out by itself whether the collectives so far were sound.
//!
//! NCCL's collectives run after their `wait` has returned, and one that is aborted leaves any values behind. A host
//! that must know waits for the device, and then checks the group. A *seal* answers that on the device instead.
//!
//! It is an all-reduce of one word, behind all earlier collectives. Each rank gives a stamp that differs from call
//! to call. A rank that has begun to abort any communicator spoils its stamp first. So the sum is the expected one
//! only if the seal itself was sound, and no rank had aborted anything before it.

use burn_ddp_kernels::verdict::Seal;

use crate::{Group, GroupError};

impl Group {
    /// Seals all of every rank's collectives so far. Collective.
    ///
    /// `None` if the transport's `wait` would already have given the error.
    #[doc(hidden)]
    pub fn seal(&self) -> Result<Option<Seal>, GroupError> {
        #[cfg(feature = "cuda")]
        if let crate::transport::Link::Nccl(nccl) = &self.inner.link {
            let context = &self.inner.context;
            self.check()?;
            context.count(crate::context::Count::Collectives, 1);
            let call = context.transport_session().begin(self.describe("seal".into()), self.timeout());
            let stamp = stamp(call.number, self.world_size());
            let sum = nccl.start_seal(call, stamp).wait()?;
            return Ok(Some(Seal { sum, expected: stamp * self.world_size() as i32 }));
        }
        Ok(None)
    }
}

/// A positive number whose lowest byte is zero. The sum of all ranks' fits in an `i32`, even if all are spoiled.
#[cfg(any(feature = "cuda", test))]
fn stamp(call: u64, world_size: usize) -> i32 {
    let choices = (1 << 23) / world_size as u64 - 1;
    // Fibonacci hashing, so that an earlier seal's sum, left in the same memory, does not pass for this one's.
    let hash = call.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    ((1 + hash % choices) << 8) as i32
}

#[cfg(test)]
mod tests {
    use super::stamp;

    #[test]
    fn stamps_leave_room_for_the_flag_and_the_sum_and_do_not_soon_repeat() {
        for world_size in [2, 3, 8, 1000, 65_536] {
            for call in 0..5000 {
                let own = stamp(call, world_size);
                assert!(own > 0 && own % 256 == 0);
                assert!((own + 255).checked_mul(world_size as i32).is_some());
            }
        }
        assert!((0..5000).all(|call| (1..200).all(|later| stamp(call, 8) != stamp(call + later, 8))));
    }
}
