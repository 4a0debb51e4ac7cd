//! Batch norm, with a residual add and a ReLU in the same pass.

use burn::backend::{DispatchAutodiffContext, DispatchTensor};
use burn::module::{Module, ModuleMapper, Param, RunningState};
use burn::nn::BatchNorm;
use burn::tensor::activation::relu;
use burn::tensor::{DType, Tensor, module as ops};
use burn_ddp_kernels::AnyTensor;

use crate::arguments::{Backward, Forward, Gradients, Normalized};
use crate::engine::{Choice, Engine, run};
use crate::family::Family;
use crate::node::{Input, Node, Pass};
use crate::shapes::require;

const LAYER: &str = "batch_norm";

/// `module.forward(input)`, for an input of `[batch, channels, ..]`, with its statistics in f32.
///
/// An empty batch leaves the running statistics as they are. Half-precision ones become f32 at their first update.
#[track_caller]
pub fn batch_norm<const D: usize>(module: &BatchNorm, input: Tensor<D>) -> Tensor<D> {
    apply(module, input, None, false)
}

/// `relu(module.forward(input))`.
#[track_caller]
pub fn batch_norm_relu<const D: usize>(module: &BatchNorm, input: Tensor<D>) -> Tensor<D> {
    apply(module, input, None, true)
}

/// `module.forward(input) + residual`, for a residual of the input's shape.
#[track_caller]
pub fn batch_norm_add<const D: usize>(
    module: &BatchNorm,
    input: Tensor<D>,
    residual: Tensor<D>,
) -> Tensor<D> {
    apply(module, input, Some(residual), false)
}

/// `relu(module.forward(input) + residual)`, for a residual of the input's shape.
#[track_caller]
pub fn batch_norm_add_relu<const D: usize>(
    module: &BatchNorm,
    input: Tensor<D>,
    residual: Tensor<D>,
) -> Tensor<D> {
    apply(module, input, Some(residual), true)
}

/// The other ranks that share a batch. All of them make every call, in the same order.
pub trait Peers: Send + 'static {
    /// Stacks every rank's `row`, of shape `[1, ..]`.
    fn gather(&self, row: Tensor<3>) -> Tensor<3>;

    /// Adds up every rank's sums of gradients.
    fn add(&self, sums: Tensor<2>) -> Tensor<2>;
}

/// A training pass over the batch that `peers` share. `None` if it is left to Burn's operations.
#[track_caller]
pub fn batch_norm_across<const D: usize>(
    module: &BatchNorm,
    input: Tensor<D>,
    peers: impl Peers,
) -> Option<Tensor<D>> {
    let engine = choose(module, &input, None)?;
    Some(Tensor::from_dispatch(fused(
        engine,
        module,
        node(module, input, None),
        false,
        Mode::Shared(Box::new(peers)),
    )))
}

#[track_caller]
fn apply<const D: usize>(
    module: &BatchNorm,
    input: Tensor<D>,
    residual: Option<Tensor<D>>,
    rectifies: bool,
) -> Tensor<D> {
    let Some(engine) = choose(module, &input, residual.as_ref()) else {
        let sum = residual.into_iter().fold(composed(module, input), Tensor::add);
        return if rectifies { relu(sum) } else { sum };
    };
    let trains = input.device().is_autodiff() && module.training.is_enabled();
    let mode = if trains { Mode::Batch } else { Mode::Running };
    Tensor::from_dispatch(fused(engine, module, node(module, input, residual), rectifies, mode))
}

/// Burn's layer needs its running statistics in the input's type, which half precision is too coarse for.
fn composed<const D: usize>(module: &BatchNorm, input: Tensor<D>) -> Tensor<D> {
    let dtype = input.dtype();
    let device = input.device();
    if dtype.size() >= 4 {
        return module.forward(input);
    }
    let gamma = module.gamma.val();
    let beta = module.beta.val();
    if device.is_autodiff() && module.training.is_enabled() {
        let batch = ops::batch_norm_train(input, gamma, beta, module.epsilon);
        update_running(module, batch.mean.cast(DType::F32), batch.variance.cast(DType::F32));
        return batch.output;
    }
    let [mean, variance] = [&module.running_mean, &module.running_var]
        .map(|running| running.value().to_device(&device).cast(dtype));
    ops::batch_norm(input, gamma, beta, mean, variance, module.epsilon)
}

#[track_caller]
fn choose<const D: usize>(
    module: &BatchNorm,
    input: &Tensor<D>,
    residual: Option<&Tensor<D>>,
) -> Option<Engine> {
    let shape = input.dims();
    let vectors = [
        ("gamma", module.gamma.dims()),
        ("beta", module.beta.dims()),
        ("running mean", module.running_mean.value().dims()),
        ("running variance", module.running_var.value().dims()),
    ];
    for (name, size) in vectors {
        let rule = "the input's second size must be the number of channels";
        require(shape.get(1) == Some(&size[0]), LAYER, [("input", &shape), (name, &size)], rule);
    }
    if let Some(residual) = residual.map(Tensor::dims) {
        require(residual == shape, LAYER, [("input", &shape), ("residual", &residual)], "they must be equal");
    }
    Choice::new(Family::BatchNorm, LAYER, input)
        .with(&*module.gamma)
        .with(&*module.beta)
        .with(residual)
        .engine()
}

fn node<const D: usize>(module: &BatchNorm, input: Tensor<D>, residual: Option<Tensor<D>>) -> Node<4> {
    let [gamma, beta] = [&module.gamma, &module.beta].map(|param| Some(Input::new(param.val())));
    Node::new([Some(Input::new(input)), gamma, beta, residual.map(Input::new)])
}

/// Where the statistics come from.
enum Mode {
    Running,
    Batch,
    Shared(Box<dyn Peers>),
}

fn fused(engine: Engine, module: &BatchNorm, node: Node<4>, relu: bool, mode: Mode) -> DispatchTensor {
    let x = node.input(0).value();
    let epsilon = module.epsilon;
    let channels = x.shape()[1];
    let dtype = x.dtype();
    let device = x.device();
    let is_empty = x.elements() == 0;
    let zeros = move |columns: usize| Tensor::<2>::zeros([channels, columns], (&device, DType::F32));

    // A rank with no samples runs no kernel, but still takes part in its peers' calls.
    let (given, count) = match &mode {
        Mode::Batch => (None, None),
        Mode::Running => (Some(running_moments(module, &x)), None),
        Mode::Shared(peers) => {
            let own = if is_empty { zeros(3) } else { run!(engine, batch_norm::moments(x.clone())) };
            let (moments, count) = join_moments(peers.as_ref(), own, x.elements() / channels);
            (Some(moments), Some(count))
        }
    };
    let (y, moments, running) = if is_empty {
        (x, given, None)
    } else {
        let gamma = node.input(1).typed();
        let beta = node.input(2).typed();
        let residual = node.optional(3).map(Input::value);
        let running = if matches!(mode, Mode::Batch) { movable_running(engine, module, &x) } else { None };
        let momentum = module.momentum;
        let pass = Forward { x, gamma, beta, residual, relu, epsilon, moments: given, running, momentum };
        let Normalized { y, moments, running } = run!(engine, batch_norm::forward(pass));
        (y.cast(dtype), Some(moments), running)
    };
    if let Some([mean, variance]) = running {
        replace(&module.running_mean, mean);
        replace(&module.running_var, variance);
    } else if let (Some(moments), Mode::Batch | Mode::Shared(_)) = (&moments, &mode) {
        let [origin, offset, variance] = [0, 1, 2].map(|index| column(moments, index));
        update_running(module, origin + offset, variance);
    }

    let output = relu.then(|| y.clone());
    let [wants_x, _, _, wants_residual] = node.wanted();
    let rule = move |dy: AnyTensor, pass: &mut Pass<4>| {
        let mut job = Backward {
            dy,
            x: pass.take(0),
            y: output,
            gamma: pass.take(1).typed(),
            epsilon,
            moments: moments.unwrap_or_else(|| zeros(3)),
            means: None,
            sums_dtype: dtype,
            wants_x,
            wants_residual,
        };
        let backward = |job: Backward| {
            if is_empty {
                let none = zeros(1).squeeze_dim(1);
                Gradients { x: Some(job.dy.clone()), residual: Some(job.dy), gamma: none.clone(), beta: none }
            } else {
                run!(engine, batch_norm::backward(job))
            }
        };
        match (mode, count) {
            (Mode::Running, _) => job.means = Some(zeros(2)),
            (Mode::Shared(peers), Some(count)) if wants_x => {
                let own = backward(Backward { wants_x: false, sums_dtype: DType::F32, ..job.clone() });
                job.means = Some(peers.add(Tensor::stack(vec![own.gamma, own.beta], 1)) / count);
            }
            _ => {}
        }
        let Gradients { x, residual, gamma, beta } = backward(job);
        pass.give_all([x, Some(gamma.into()), Some(beta.into()), residual]);
    };
    node.attach(y, [true, true, false, false], Box::new(rule))
}

fn column(table: &Tensor<2>, index: usize) -> Tensor<1> {
    table.clone().narrow(1, index, 1).squeeze_dim(1)
}

/// The running mean and variance, if a GPU's kernel can take them.
fn movable_running(engine: Engine, module: &BatchNorm, beside: &AnyTensor) -> Option<[Tensor<1>; 2]> {
    if matches!(engine, Engine::Cpu(_)) {
        return None;
    }
    let running =
        [&module.running_mean, &module.running_var].map(|running| running.value_sync().without_autodiff());
    running.iter().all(|old| old.dtype() == DType::F32 && old.device() == beside.device()).then_some(running)
}

/// Burn's `update` keeps the value aside, and later launches a kernel to divide it by its number of threads.
fn replace(running: &RunningState<Tensor<1>>, value: Tensor<1>) {
    struct Replace(Tensor<1>);
    impl ModuleMapper for Replace {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|old| {
                let new = AnyTensor::from(self.0.clone()).typed::<D>();
                match old.into_dispatch().autodiff {
                    DispatchAutodiffContext::Disabled => new,
                    autodiff => Tensor::from_dispatch(DispatchTensor {
                        autodiff,
                        ..Tensor::from_inner(new).into_dispatch()
                    }),
                }
            })
        }
    }
    // Clones share their value.
    let _ = running.clone().map(&mut Replace(value));
}

fn running_moments(module: &BatchNorm, beside: &AnyTensor) -> Tensor<2> {
    let [mean, variance] = [&module.running_mean, &module.running_var]
        .map(|running| running.value().without_autodiff().to_device(&beside.device()).cast(DType::F32));
    Tensor::stack(vec![mean.clone(), mean.zeros_like(), variance], 1)
}

/// The moments of all peers' values together, and each channel's number of them. Moments have a row for each
/// channel: an origin, the mean's offset from it, and the variance.
pub fn join_moments(peers: &dyn Peers, own: Tensor<2>, count: usize) -> (Tensor<2>, Tensor<2>) {
    let counts = Tensor::full([own.dims()[0], 1], count as f64, (&own.device(), own.dtype()));
    let all = peers.gather(Tensor::cat(vec![own, counts], 1).unsqueeze());
    let [origins, offsets, variances, counts] = [0, 1, 2, 3].map(|index| all.clone().narrow(2, index, 1));
    let total = counts.clone().sum_dim(0).clamp_min(1.0);
    let average = |values: Tensor<3>| (values * counts.clone() / total.clone()).sum_dim(0);
    let origin = average(origins.clone());
    let offsets = origins - origin.clone() + offsets;
    let offset = average(offsets.clone());
    let variance = average(variances + (offsets - offset.clone()).square());
    (Tensor::cat(vec![origin, offset, variance], 2).squeeze_dim(0), total.squeeze_dim(0))
}

/// Moves the running statistics toward a batch's, as Burn's layer does, but in f32 at the least.
pub fn update_running(module: &BatchNorm, mean: Tensor<1>, variance: Tensor<1>) {
    for (running, batch) in [(&module.running_mean, mean), (&module.running_var, variance)] {
        let old = running.value_sync();
        let dtype = if old.dtype().size() < 4 { DType::F32 } else { old.dtype() };
        let batch = batch.without_autodiff();
        let kept = old.cast(batch.dtype()).mul_scalar(1.0 - module.momentum);
        running.update((kept + batch.mul_scalar(module.momentum)).cast(dtype).detach());
    }
}
