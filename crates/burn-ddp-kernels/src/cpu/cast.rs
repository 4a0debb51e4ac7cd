//! Casts between f32 and bf16, which mixed precision makes at every layer. Flex's take one value at a time.

use burn::backend::flex::{FlexTensor, Layout};
use burn::backend::{BackendTensor, DispatchTensorKind, Flex};
use burn::tensor::{DType, Element, TensorData};
use half::bf16;
use rayon::prelude::*;

use super::{TASK, widest};
use crate::AnyTensor;
use crate::graph::Concrete;

/// `None` unless it is such a cast, of a tensor on Flex whose values have no gaps. They keep their order in memory.
pub(crate) fn cast(tensor: &AnyTensor, dtype: DType) -> Option<AnyTensor> {
    #[allow(irrefutable_let_patterns, reason = "other features add backends")]
    let DispatchTensorKind::Flex(BackendTensor::Float(flex)) = &tensor.0.kind else { return None };
    let values = match (flex.dtype(), dtype) {
        (DType::BF16, DType::F32) => convert(flex, widen),
        (DType::F32, DType::BF16) => convert(flex, narrow),
        _ => None,
    }?;
    let layout = Layout::new(flex.layout().shape().clone(), flex.layout().strides().to_vec(), 0);
    Some(Flex::any(FlexTensor::from_data(values).with_layout(layout)))
}

/// `bf16::to_f32`, without a branch.
#[inline(always)]
pub fn widen(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// `bf16::from_f32`, without a branch.
#[inline(always)]
pub fn narrow(value: f32) -> bf16 {
    const QUIET: u32 = 1 << 22;
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if value.is_nan() { bits | QUIET } else { rounded } >> 16) as u16)
}

fn convert<From: Element + bytemuck::Pod, To: Element>(
    tensor: &FlexTensor,
    each: impl Fn(From) -> To + Sync,
) -> Option<TensorData> {
    let layout = tensor.layout();
    let mut dims =
        Vec::from_iter(layout.strides().iter().zip(layout.shape().iter()).filter(|(_, len)| **len != 1));
    dims.sort();
    let len = dims
        .into_iter()
        .try_fold(1, |inner, (stride, len)| (*stride == inner as isize).then_some(inner * len))?;
    let values: &[From] = tensor.storage().get(layout.start_offset()..)?.get(..len).filter(|_| len > 0)?;
    let mut result = Vec::with_capacity(len);
    if len > TASK && rayon::current_num_threads() > 1 {
        values.par_iter().with_min_len(TASK).map(|value| each(*value)).collect_into_vec(&mut result);
    } else {
        widest(
            #[inline(always)]
            || result.extend(values.iter().map(|value| each(*value))),
        );
    }
    Some(TensorData::new(result, [len]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrowing_rounds_as_the_half_crate_does() {
        for upper in 0..=u32::from(u16::MAX) {
            for lower in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(upper << 16 | lower);
                assert_eq!(narrow(value).to_bits(), bf16::from_f32(value).to_bits(), "{value}");
            }
        }
    }
}
