//! Batch norm over all ranks' samples.

use burn::module::{Content, Module, ModuleDisplay, ModuleDisplayDefault, RunningState};
use burn::nn::BatchNorm;
use burn::tensor::{DType, Tensor};
use burn_ddp_allreduce::{Group, Reduce};
use burn_ddp_layers::internal::{Peers, batch_norm_across, join_moments, update_running};

use crate::comm::Mixer;
use crate::job::Job;
use crate::params;

/// Burn's `BatchNorm`, with its statistics taken over the joined batch of a group's ranks, which may be all or those of a
/// [`split`](Group::split). It runs the kernels of [`layers::batch_norm`](crate::layers::batch_norm).
///
/// In training each call is a collective, forward and backward, so all ranks of the job must make the same
/// calls, accumulated micro-batches included. Batches may differ in size: a rank with no samples
/// runs a batch of no rows, and passes `(loss, 0)`. If the group fails the output is NaN, and the step
/// returns the error. Inference does not communicate.
///
/// ```
/// # use burn::{nn::BatchNormConfig, tensor::Tensor};
/// # use burn_ddp::{GroupConfig, SyncBatchNorm};
/// let group = GroupConfig::new().init()?;
/// let device = group.device().autodiff();
/// let norm = SyncBatchNorm::new(BatchNormConfig::new(3).init(&device), &group);
/// assert_eq!(norm.forward(Tensor::<4>::ones([2, 3, 8, 8], &device)).dims(), [2, 3, 8, 8]);
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
#[derive(Debug, Clone)]
pub struct SyncBatchNorm {
    norm: BatchNorm,
    group: Group,
    number: usize,
}

impl SyncBatchNorm {
    /// Wraps `norm`. Its parameters keep their paths, so records of either load into the other.
    pub fn new(norm: BatchNorm, group: &Group) -> Self {
        Self { norm, group: group.clone(), number: Job::of(group).next_number("synchronised layer") }
    }

    /// The plain layer, with its running statistics in its weights' dtype, as Burn needs them.
    pub fn into_inner(mut self) -> BatchNorm {
        let dtype = self.norm.gamma.dtype();
        for running in [&mut self.norm.running_mean, &mut self.norm.running_var] {
            let value = running.value_sync();
            if value.dtype() != dtype {
                *running = RunningState::with_id(params::ids(running)[0], value.cast(dtype));
            }
        }
        self.norm
    }

    /// Normalises an input of shape `[batch, channels, ..]`.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let norm = &self.norm;
        if self.group.whole_job().world_size() == 1
            || !(input.device().is_autodiff() && norm.training.is_enabled())
        {
            return burn_ddp_layers::batch_norm(norm, input);
        }
        let statistics = [params::ids(&norm.running_mean), params::ids(&norm.running_var)].concat();
        let ranks = Ranks(Mixer::for_layer(&self.group, self.number, &statistics), self.group.world_size());
        let rows = input.dims()[0];
        let output = batch_norm_across(norm, input.clone(), ranks.clone())
            .unwrap_or_else(|| self.composed(input, &ranks));
        ranks.0.note_result(rows, &output);
        output
    }

    /// From Burn's operations, for what the fused kernels do not cover. It makes the same collectives as they do,
    /// because a rank on another device may be running them.
    fn composed<const D: usize>(&self, input: Tensor<D>, ranks: &Ranks) -> Tensor<D> {
        let norm = &self.norm;
        let shape = input.shape();
        let dtype = input.dtype();
        let channels = shape[1];
        let area = shape[2..].iter().product::<usize>();
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        let x = input.cast(wide).reshape([shape[0], channels, area]);

        let count = shape[0] * area;
        let sum = |x: Tensor<3>| x.sum_dims(&[0, 2]).reshape([channels, 1]);
        let spread = |column: Tensor<2>| column.reshape([1, channels, 1]);
        let column = |table: &Tensor<2>, index| table.clone().narrow(1, index, 1);

        let values = x.clone().without_autodiff();
        let average = |x: Tensor<3>| sum(x).div_scalar(count.max(1) as f64);
        let origin = average(values.clone());
        let deviations = values - spread(origin.clone());
        let offset = average(deviations.clone());
        let variance = average((deviations - spread(offset.clone())).square());
        let (moments, total) = join_moments(ranks, Tensor::cat(vec![origin, offset, variance], 1), count);
        let [origin, offset, variance] = [0, 1, 2].map(|index| column(&moments, index));
        update_running(
            norm,
            (origin.clone() + offset.clone()).squeeze_dim(1),
            variance.clone().squeeze_dim(1),
        );

        let [gamma, beta] =
            [&norm.gamma, &norm.beta].map(|param| param.val().cast(wide).reshape([channels, 1]));
        let normal = (x - spread(origin) - spread(offset)) / spread(variance.add_scalar(norm.epsilon).sqrt());
        let y = normal.clone() * spread(gamma.clone()) + spread(beta);

        // The moments are constants above, so the input's gradient lacks what flows through them. Two zeros for each
        // channel add that: their gradients are gamma's and beta's, and those of all ranks flow on into `sums`.
        let fixed = normal.clone().without_autodiff();
        let sums = Tensor::cat(vec![sum(normal.clone() * fixed.clone()), sum(normal)], 1);
        let zeros = ranks.zeros_that_sum_gradients(sums * (-gamma.without_autodiff() / total));
        (y + fixed * spread(column(&zeros, 0)) + spread(column(&zeros, 1))).reshape(shape).cast(dtype)
    }
}

/// All ranks, and their number.
#[derive(Clone)]
struct Ranks(Mixer, usize);

impl Ranks {
    /// Zeros of the shape of `input`, which gets the sum of all ranks' gradients of them.
    fn zeros_that_sum_gradients(&self, input: Tensor<2>) -> Tensor<2> {
        let zeros = input.clone().without_autodiff().zeros_like();
        let sum = |ranks: &Group, gradient| ranks.all_reduce(gradient, Reduce::Sum).wait();
        self.0.attach(input.clone(), zeros, sum).unwrap_or_else(|_| input * f32::NAN)
    }

    fn failed(&self, row: Tensor<3>) -> Tensor<3> {
        (row * f32::NAN).repeat_dim(0, self.1)
    }
}

impl Peers for Ranks {
    fn gather(&self, row: Tensor<3>) -> Tensor<3> {
        let all = self.0.ranks().and_then(|ranks| ranks.all_gather(row.clone()).wait());
        all.unwrap_or_else(|_| self.failed(row))
    }

    fn add(&self, sums: Tensor<2>) -> Tensor<2> {
        self.0.sum_gradients(sums)
    }
}

/// Transparent, so that the wrapper adds nothing to a parameter's path.
impl Module for SyncBatchNorm {
    fn visit<V: burn::module::ModuleVisitor>(&self, visitor: &mut V) {
        self.norm.visit(visitor);
    }

    fn map<M: burn::module::ModuleMapper>(self, mapper: &mut M) -> Self {
        Self { norm: self.norm.map(mapper), ..self }
    }

    fn collect_devices(&self, devices: burn::module::Devices) -> burn::module::Devices {
        self.norm.collect_devices(devices)
    }

    fn fork(self, device: &burn::tensor::Device) -> Self {
        Self { norm: self.norm.fork(device), ..self }
    }

    fn to_device(self, device: &burn::tensor::Device) -> Self {
        Self { norm: self.norm.to_device(device), ..self }
    }

    fn train(self) -> Self {
        Self { norm: self.norm.train(), ..self }
    }

    fn valid(&self) -> Self {
        Self { norm: self.norm.valid(), group: self.group.clone(), number: self.number }
    }

    fn materialize(self) -> Self {
        Self { norm: self.norm.materialize(), ..self }
    }
}

impl ModuleDisplayDefault for SyncBatchNorm {
    fn content(&self, content: Content) -> Option<Content> {
        content.set_top_level_type("SyncBatchNorm").add("norm", &self.norm).optional()
    }
}

impl ModuleDisplay for SyncBatchNorm {}
