//! Collectives that gradients flow back through.

use burn::tensor::Tensor;
use burn_ddp_allreduce::{Group, Pending, Reduce};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_launch::internal::lock;

use crate::autodiff::with_rule;

/// The weight of the loss whose backward pass a replica is running.
#[derive(Default)]
struct LossWeight(Option<f64>);

pub(super) fn with_loss_weight<T>(group: &Group, weight: f64, backward: impl FnOnce() -> T) -> T {
    let slot = group.attached::<LossWeight>();
    lock(&slot).0 = Some(weight);
    let result = backward();
    lock(&slot).0 = None;
    result
}

/// Stacks every rank's `row`, of shape `[1, ..]`. A failed group gives NaN.
pub(crate) fn gather_rows(group: &Group, row: Tensor<3>) -> Tensor<3> {
    let failed = || (row.clone().detach() * f32::NAN).repeat_dim(0, group.world_size());
    let Ok(all) = group.all_gather(row.clone().without_autodiff()).wait() else { return failed() };
    let ranks = group.clone();
    let rule = move |gradient: AnyTensor| {
        let gradient = gradient.typed::<3>();
        let own = reduce_weighted(&ranks, gradient.clone(), |all| ranks.reduce_scatter(all, Reduce::Sum));
        own.unwrap_or_else(|| gradient.narrow(0, 0, 1) * f32::NAN).into()
    };
    with_rule(&row.clone().into_dispatch(), all.into(), rule).map(Tensor::from_dispatch).unwrap_or_else(
        || {
            group.abort("SyncBatchNorm needs the Flex or CUDA backend");
            failed()
        },
    )
}

/// Reduces gradients from the middle of backward. `None` if the group has failed.
///
/// Each rank's loss counts by its weight, and this rank's gradient is later multiplied by its own.
fn reduce_weighted<const D: usize>(
    group: &Group,
    gradient: Tensor<D>,
    reduce: impl FnOnce(Tensor<D>) -> Pending<Tensor<D>>,
) -> Option<Tensor<D>> {
    let weight = lock(&group.attached::<LossWeight>()).0.unwrap_or(1.0);
    Some(reduce(gradient.mul_scalar(weight)).wait().ok()?.div_scalar(weight))
}

/// The sum of all ranks' `gradient`. A failed group gives NaN.
pub(crate) fn sum_gradients(group: &Group, gradient: Tensor<2>) -> Tensor<2> {
    let sum = reduce_weighted(group, gradient.clone(), |own| group.all_reduce(own, Reduce::Sum));
    sum.unwrap_or_else(|| gradient * f32::NAN)
}
