//! Collectives that gradients flow back through.

use burn::module::ParamId;
use burn::tensor::{DType, Tensor};
use burn_ddp_allreduce::{Group, GroupError, Reduce};
use burn_ddp_kernels::AnyTensor;

use crate::autodiff::with_rule;
use crate::job::Job;

type Result<T> = std::result::Result<T, GroupError>;

/// The collectives of one operation in a model, such as a `SyncBatchNorm`. They are labelled, so that they match
/// only the same operation's on other ranks.
#[derive(Clone)]
pub(crate) struct Mixer {
    job: Job,
    calls: Group,
    holds_buckets: bool,
}

impl Mixer {
    /// For a layer with these running `statistics`. It is labelled by its path in a replica, or otherwise by its
    /// `number`.
    pub(crate) fn for_layer(group: &Group, number: usize, statistics: &[ParamId]) -> Self {
        let job = Job::of(group);
        if let Some(mixed) = job.forward_collectives().mixing() {
            mixed.statistics.extend(statistics.iter().map(|id| (*id, group.id())));
        }
        let name = job.forward_collectives().names.get(&statistics[0]).cloned();
        let name = name.unwrap_or_else(|| format!("number {number}"));
        let calls = group.labelled(&format!("the SyncBatchNorm {name}"));
        Self { job, calls, holds_buckets: false }
    }

    pub(crate) fn for_collective(group: &Group) -> Self {
        let job = Job::of(group);
        let number = job.next_number("differentiable collective");
        let calls = group.labelled(&format!("differentiable collective {number}"));
        Self { job, calls, holds_buckets: true }
    }

    /// The group to call. It first serves the ranks that are still waiting for a weight.
    pub(crate) fn ranks(&self) -> Result<&Group> {
        self.job.serve_gathers_around()?;
        Ok(&self.calls)
    }

    /// Puts `output` in the graph, as a function of `input`. In backward, `rule` computes the input's gradient from
    /// all ranks' gradients of the output. If the group fails, that gradient is NaN.
    pub(crate) fn attach<const D: usize>(
        &self,
        input: Tensor<D>,
        output: Tensor<D>,
        rule: impl FnOnce(&Group, Tensor<D>) -> Result<Tensor<D>> + Send + 'static,
    ) -> Result<Tensor<D>> {
        let mixer = self.clone();
        let shape = input.shape();
        let rule = move |gradient: AnyTensor| {
            let place = (&gradient.device(), gradient.dtype());
            let own = mixer.backward(gradient.typed(), rule);
            own.unwrap_or_else(|_| Tensor::full(shape, f32::NAN, place)).into()
        };
        let attached = with_rule(&input.into_dispatch(), output.into(), rule).ok_or_else(|| {
            self.job.group.abort("gradients cross ranks only on Flex, or with the `cuda` or `wgpu` feature")
        })?;
        if let Some(mixed) = self.job.forward_collectives().mixing() {
            mixed.collectives += usize::from(self.holds_buckets);
        }
        Ok(Tensor::from_dispatch(attached))
    }

    /// If this rank had no `rows`, it will have no loss. It then keeps `result`, so that it can still take part in
    /// backward.
    pub(crate) fn note_result<const D: usize>(&self, rows: usize, result: &Tensor<D>) {
        let sum = (rows == 0 && result.is_tracked()).then(|| result.clone().sum().cast(DType::F32));
        if let Some(mixed) = self.job.forward_collectives().mixing() {
            mixed.has_brought_rows |= rows > 0;
            mixed.idle_loss = mixed.idle_loss.take().into_iter().chain(sum).reduce(Tensor::add);
        }
    }

    /// The sum of all ranks' `gradient`. A failed group gives NaN.
    pub(crate) fn sum_gradients(&self, gradient: Tensor<2>) -> Tensor<2> {
        let sum = self.backward(gradient.clone(), |ranks, own| ranks.all_reduce(own, Reduce::Sum).wait());
        sum.unwrap_or_else(|_| gradient * f32::NAN)
    }

    /// Each rank's loss counts by its weight, and this rank's gradient is later multiplied by its own.
    fn backward<const D: usize>(
        &self,
        gradient: Tensor<D>,
        reduce: impl FnOnce(&Group, Tensor<D>) -> Result<Tensor<D>>,
    ) -> Result<Tensor<D>> {
        let mut scale = 1.0;
        if let Some(pass) = &mut self.job.forward_collectives().backward {
            pass.collectives_to_come = pass.collectives_to_come.saturating_sub(self.holds_buckets.into());
            scale = pass.scale;
        }
        // A count of tokens can overflow half precision.
        let dtype = gradient.dtype();
        let wide = if dtype.size() < 4 { DType::F32 } else { dtype };
        Ok(reduce(self.ranks()?, gradient.cast(wide).mul_scalar(scale))?.div_scalar(scale).cast(dtype))
    }
}
