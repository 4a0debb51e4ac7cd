//! Brings a collective's tensor into host memory, without making the caller wait for a GPU.

use std::ops::Range;

use burn::backend::{BackendTensor, DispatchTensor, DispatchTensorKind};
use burn::tensor::kind::Numeric;
use burn::tensor::{Bytes, Tensor, TensorData, TensorReadError};
use burn_ddp_kernels::reading::Reading;

use crate::op::{Op, part};

/// The buffer that a collective works in.
pub(super) struct Staged {
    whole: TensorData,
    /// A copy from a GPU that is under way, and the bytes of the buffer that it is for.
    arriving: Option<(Reading, Range<usize>)>,
}

impl Staged {
    /// The buffer is made here, on the caller's thread, because glibc gives each thread a heap of its own. The
    /// communication thread's would keep what the caller frees.
    pub(super) fn start<K: Numeric + 'static>(
        op: &Op,
        rank: usize,
        own: Tensor<1, K>,
    ) -> Result<Self, TensorReadError> {
        let [own_len] = own.dims();
        let is_on_a_gpu = own_len > 0 && burn_ddp_kernels::has_cube_kernels(&own.device());
        let start = match op {
            Op::AllGather(cuts) => part(cuts, rank).start,
            _ if is_on_a_gpu => 0,
            _ => return Ok(Self { whole: own.try_into_data()?, arriving: None }),
        };
        let len = op.output_len(own_len);
        let dtype = own.dtype();
        let place = start * dtype.size()..(start + own_len) * dtype.size();
        burn_ddp_kernels::make_room(len * dtype.size());
        let mut whole = vec![0; len * dtype.size()];
        let mut arriving = None;
        if is_on_a_gpu {
            arriving = Some((Reading::start(own), place));
        } else if let Some(bytes) = host_bytes(&own.clone().into_dispatch()) {
            // A shard is shared with its owner, so taking it as data would copy it first.
            whole[place].copy_from_slice(bytes);
        } else if own_len > 0 {
            whole[place].copy_from_slice(own.try_into_data()?.as_bytes());
        }
        Ok(Self { whole: TensorData::from_bytes(Bytes::from_bytes_vec(whole), [len], dtype), arriving })
    }

    /// Waits for the GPU's work up to the start of the collective, and for none after it.
    pub(super) fn wait(self) -> Result<TensorData, String> {
        let Some((reading, place)) = self.arriving else { return Ok(self.whole) };
        let (mut bytes, shape, dtype) = self.whole.into_parts();
        reading.write_to(&mut bytes[place])?;
        Ok(TensorData::from_bytes(bytes, shape, dtype))
    }
}

/// The bytes of a float tensor that lies in one piece of host memory.
fn host_bytes(tensor: &DispatchTensor) -> Option<&[u8]> {
    let DispatchTensorKind::Flex(BackendTensor::Float(flex)) = &tensor.kind else { return None };
    let layout = flex.layout();
    let size = flex.dtype().size();
    let is_one_piece = flex.is_contiguous() && layout.num_elements() > 0;
    is_one_piece.then(|| &flex.bytes()[layout.start_offset() * size..][..layout.num_elements() * size])
}
