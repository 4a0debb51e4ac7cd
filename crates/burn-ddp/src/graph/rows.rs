//! An all-gather that gradients flow back through.

use burn::backend::DispatchTensor;
use burn::tensor::Tensor;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, unary};
use burn_ddp_allreduce::{Group, Pending, Reduce};
use burn_ddp_support::AnyTensor;

use super::{Concrete, Tracked, first_backend};

/// Stacks every rank's `row`, of shape `[1, ..]`. A failed group gives NaN.
pub(crate) fn gather_rows(group: &Group, row: Tensor<3>) -> Tensor<3> {
    let failed = || (row.clone().detach() * f32::NAN).repeat_dim(0, group.world_size());
    let Ok(all) = group.all_gather(row.clone()).wait() else { return failed() };
    let own: DispatchTensor = row.clone().into_dispatch();
    let node = first_backend!(
        B::tracked(&own)
            .map(|row| B::from_tracked(attach::<B>(group, row, all.clone().into()), own.autodiff))
    );
    node.map(Tensor::from_dispatch).unwrap_or_else(|| {
        group.abort("SyncBatchNorm needs the Flex or CUDA backend");
        failed()
    })
}

fn attach<B: Concrete>(group: &Group, row: &Tracked<B>, all: AnyTensor) -> Tracked<B> {
    let prepared = Backward::<B, 1>::prepare::<NoCheckpointing>(Rows(group.clone()), [row.node()]);
    prepared.compute_bound().stateless(B::primitive(all))
}

#[derive(Debug)]
struct Rows(Group);

/// Reduces gradients from the middle of backward. `None` if the group has failed.
///
/// Each rank's loss counts by its weight, and this rank's gradient is later multiplied by its own.
fn reduce_weighted<const D: usize>(
    group: &Group,
    gradient: Tensor<D>,
    reduce: impl FnOnce(Tensor<D>) -> Pending<Tensor<D>>,
) -> Option<Tensor<D>> {
    let weight = group.loss_weight();
    Some(reduce(gradient.mul_scalar(weight)).wait().ok()?.div_scalar(weight))
}

/// The sum of all ranks' `gradient`. A failed group gives NaN.
pub(crate) fn sum_gradients(group: &Group, gradient: Tensor<2>) -> Tensor<2> {
    let sum = reduce_weighted(group, gradient.clone(), |own| group.all_reduce(own, Reduce::Sum));
    sum.unwrap_or_else(|| gradient * f32::NAN)
}

impl<B: Concrete> Backward<B, 1> for Rows {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        unary::<B, _>(ops.parents, ops.node, gradients, |gradient| {
            let gradient = B::any(gradient).typed::<3>();
            let own =
                reduce_weighted(&self.0, gradient.clone(), |all| self.0.reduce_scatter(all, Reduce::Sum));
            B::primitive(own.unwrap_or_else(|| gradient.narrow(0, 0, 1) * f32::NAN).into())
        });
    }
}
