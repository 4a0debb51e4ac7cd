//! Collectives that gradients flow back through, for a loss that looks at other ranks' samples.
//!
//! A step then has the gradient that one process would get from the mean of all ranks' losses.
//!
//! ```
//! # use burn::{nn::LinearConfig, optim::SgdConfig, tensor::Tensor};
//! # use burn_ddp::{DdpConfig, GroupConfig, differentiable};
//! # let group = GroupConfig::new().init()?;
//! # let device = group.device().autodiff();
//! # let mut replica = DdpConfig::new().init(&group, LinearConfig::new(4, 2).init(&device), SgdConfig::new().init())?;
//! let queries = replica.model().forward(Tensor::<2>::ones([8, 4], &device));
//! let keys = differentiable::all_gather(&group, queries.clone())?;
//! replica.step(0.1, queries.matmul(keys.transpose()).mean())?;
//! # Ok::<(), burn_ddp::DdpError>(())
//! ```
//!
//! Each call is collective, forward and backward, so every rank's loss must use its result. A rank with no
//! samples computes a loss on a batch of no rows, and passes `(loss, 0)`.

use burn::tensor::Tensor;
use burn_ddp_allreduce::{Group, GroupError, Reduce};
use burn_ddp_kernels::AnyTensor;
use serde::{Deserialize, Serialize};

use crate::comm::{Merge, Mixer};
use crate::job::Job;

type Result<T> = std::result::Result<T, GroupError>;

/// Joins the ranks' tensors along the first dimension, in rank order. They may differ in that dimension.
pub fn all_gather<const D: usize>(group: &Group, tensor: Tensor<D>) -> Result<Tensor<D>> {
    let own_shape = tensor.shape();
    let rank = group.rank();
    let call = Call::open(
        group,
        &format!("all_gather(rows of {:?})", &own_shape[1..]),
        &tensor,
        vec![own_shape[0]],
    )?;
    let mut shape = own_shape.clone();
    let row = own_shape[1..].iter().product::<usize>();
    shape[0] = call.rows.iter().sum();
    let cuts = Vec::from_iter((0..=call.rows.len()).map(|end| row * call.rows[..end].iter().sum::<usize>()));
    let own = AnyTensor::from(tensor.clone()).flat();
    let all = call.ranks.gather_parts(own, cuts.clone()).wait()?.reshape(shape);
    call.finish(tensor, all, move |ranks, gradient| {
        let own = cuts[rank]..cuts[rank + 1];
        let sum = ranks.reduce_parts(AnyTensor::from(gradient).flat(), cuts).wait()?;
        Ok(AnyTensor::from(AnyTensor::section(&sum, own)).reshape(&own_shape).typed())
    })
}

/// [`Group::all_reduce`], for a sum or a mean.
pub fn all_reduce<const D: usize>(group: &Group, tensor: Tensor<D>, reduce: Reduce) -> Result<Tensor<D>> {
    check_linear(reduce)?;
    let call = Call::open(group, "all_reduce", &tensor, Vec::new())?;
    let result = call.ranks.all_reduce(tensor.clone().without_autodiff(), reduce).wait()?;
    call.finish(tensor, result, move |ranks, gradient| ranks.all_reduce(gradient, reduce).wait())
}

/// [`Group::reduce_scatter`], for a sum or a mean.
pub fn reduce_scatter<const D: usize>(group: &Group, tensor: Tensor<D>, reduce: Reduce) -> Result<Tensor<D>> {
    check_linear(reduce)?;
    let call = Call::open(group, "reduce_scatter", &tensor, Vec::new())?;
    let result = call.ranks.reduce_scatter(tensor.clone().without_autodiff(), reduce).wait()?;
    let divisor = if reduce == Reduce::Mean { group.world_size() as f64 } else { 1.0 };
    call.finish(tensor, result, move |ranks, gradient| Ok(ranks.all_gather(gradient).wait()? / divisor))
}

/// [`Group::broadcast`]. The tensor of `root` gets all ranks' gradients.
pub fn broadcast<const D: usize>(group: &Group, tensor: Tensor<D>, root: usize) -> Result<Tensor<D>> {
    let call = Call::open(group, "broadcast", &tensor, Vec::new())?;
    let result = call.ranks.broadcast(tensor.clone().without_autodiff(), root).wait()?;
    call.finish(tensor, result, move |ranks, gradient| {
        let sum = ranks.all_reduce(gradient, Reduce::Sum).wait()?;
        Ok(if ranks.rank() == root { sum } else { sum.zeros_like() })
    })
}

fn check_linear(reduce: Reduce) -> Result<()> {
    match reduce {
        Reduce::Sum | Reduce::Mean => Ok(()),
        _ => Err(GroupError::Argument(format!(
            "there is no differentiable {reduce:?}: take it over the result of `differentiable::all_gather`"
        ))),
    }
}

/// In rank order.
#[derive(Serialize, Deserialize)]
struct Rows(Vec<usize>);

impl Merge for Rows {
    fn merge(self, later: Self) -> Self {
        Self([self.0, later.0].concat())
    }
}

/// A call whose ranks have told each other about their inputs.
struct Call {
    mixer: Mixer,
    ranks: Group,
    rows: Vec<usize>,
    /// On any rank.
    is_tracked: bool,
}

impl Call {
    /// Only a gather gives its `rows`, since every rank gets all of them.
    fn open<const D: usize>(group: &Group, name: &str, input: &Tensor<D>, rows: Vec<usize>) -> Result<Self> {
        let mixer = Mixer::for_collective(group);
        let ranks = mixer.ranks()?.clone();
        let (Rows(rows), is_tracked) = Job::of(&ranks).merge(name, &(Rows(rows), input.is_tracked()))?;
        Ok(Self { mixer, ranks, rows, is_tracked })
    }

    fn finish<const D: usize>(
        self,
        input: Tensor<D>,
        output: Tensor<D>,
        rule: impl FnOnce(&Group, Tensor<D>) -> Result<Tensor<D>> + Send + 'static,
    ) -> Result<Tensor<D>> {
        if !self.is_tracked {
            return Ok(output.to_device(&input.device()));
        }
        // Other ranks' inputs need this rank's gradient, even if its own does not.
        let input = match (input.is_tracked(), input.device().is_autodiff()) {
            (true, _) => input,
            (false, true) => input.detach().require_grad(),
            (false, false) => Tensor::from_inner(input).require_grad(),
        };
        let rows = input.dims()[0];
        self.mixer.attach(input, output, rule).inspect(|result| self.mixer.note_result(rows, result))
    }
}
