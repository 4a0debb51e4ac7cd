//! A small model, its data, and the single-process reference.

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::nn::{Linear, LinearConfig};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn_ddp::{
    DdpConfig, FusedAdamWConfig, Group, GroupConfig, Hardware, MicroBatch, Optimizer, Replica, Sharding,
    StepReport,
};
use burn_ddp_testkit::{Ended, ranks_ending};

pub const STAGES: [Sharding; 4] =
    [Sharding::None, Sharding::Optimizer, Sharding::Gradients, Sharding::Parameters];
pub type Make<T> = fn() -> T;
pub const LR: f64 = 0.05;

pub fn join() -> (Group, Device) {
    join_with(GroupConfig::new())
}

pub fn join_with(config: GroupConfig) -> (Group, Device) {
    let group = match std::env::var("BURN_DDP_TEST_DEVICE").as_deref() {
        Ok("cuda") => config.with_hardware(Hardware::Cuda).with_share_gpus(true).init(),
        Ok("wgpu") => config.with_hardware(Hardware::Wgpu).with_share_gpus(true).init(),
        Ok("mixed") => {
            let is_odd = std::env::var("RANK").is_ok_and(|rank| rank.ends_with(['1', '3', '5', '7', '9']));
            config
                .with_hardware(if is_odd { Hardware::Wgpu } else { Hardware::Cpu })
                .with_share_gpus(true)
                .init()
        }
        #[cfg(feature = "nccl-double")]
        #[allow(unsafe_code, reason = "the doubles stand in for C libraries")]
        Ok("nccl-double") => {
            // SAFETY: the doubles have the signatures of NVIDIA's headers, and compute on host memory.
            unsafe { burn_ddp_layers::nvidia::use_doubles(&burn_ddp_testkit::cuda::symbol) };
            burn_ddp_allreduce::internal::nccl_double::init(config)
        }
        #[cfg(feature = "cubecl-cpu")]
        Ok("cubecl-cpu") => config.init_on(|_| Device::cpu()),
        Ok(other) => panic!("this build has no test device named {other}"),
        Err(_) => config.init(),
    };
    let group = group.unwrap();
    let device = group.device().autodiff();
    (group, device)
}

/// What all ranks of a job printed, which must succeed. Inside a rank it is `None`.
pub fn outputs(world_size: usize, body: impl FnOnce()) -> Option<String> {
    Some(ranks_ending(world_size, body)?.into_iter().map(Ended::succeeded).collect())
}

/// Repeatable values that use no generator.
pub fn wave<const D: usize>(shape: [usize; D], seed: usize, device: &Device) -> Tensor<D> {
    let value = |at: usize| ((at * at * 7 + at * 3 + seed * 101) as f32 * 0.37).sin();
    Tensor::from_data(TensorData::new((0..shape.iter().product()).map(value).collect(), shape), device)
}

/// Gives a model repeatable weights. Vectors of ones, such as gains and variances, stay.
pub fn settled<M: Module>(model: M) -> M {
    struct Settle(usize);
    impl ModuleMapper for Settle {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            self.0 += 1;
            if param.to_data().iter::<f32>().all(|value| value == 1.0) {
                return param;
            }
            param.map(|old| {
                (wave(old.dims(), self.0, &old.device()) * 0.4)
                    .detach()
                    .set_require_grad(old.is_require_grad())
            })
        }
    }
    model.map(&mut Settle(0))
}

#[derive(Module, Debug)]
pub struct Net {
    pub stem: Linear,
    pub block: Linear,
    pub heads: Vec<Linear>,
}

/// One micro-batch, and the path it takes through [`Net`].
#[derive(Debug, Clone, Copy)]
pub struct Batch {
    pub seed: usize,
    pub size: usize,
    pub head: usize,
    pub repeats: usize,
}

pub fn batch(seed: usize) -> Batch {
    Batch { seed, size: 4, head: 0, repeats: 1 }
}

impl Net {
    pub fn new(device: &Device) -> Self {
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        settled(Self { stem: linear(5, 7), block: linear(7, 7), heads: vec![linear(7, 3), linear(7, 3)] })
    }

    pub fn loss(&self, batch: Batch) -> Tensor<1> {
        let device = self.stem.weight.device();
        let dtype = self.stem.weight.dtype();
        let x = self.stem.forward(wave([batch.size, 5], batch.seed, &device).cast(dtype)).tanh();
        let x = (0..batch.repeats).fold(x, |x, _| self.block.forward(x).tanh());
        (self.heads[batch.head].forward(x) - wave([batch.size, 3], batch.seed + 50, &device).cast(dtype))
            .square()
            .mean()
    }

    pub fn micro_batch(&self, batch: Batch) -> MicroBatch {
        if batch.size == 0 { MicroBatch::empty() } else { (self.loss(batch), batch.size).into() }
    }
}

pub fn sgd() -> ModuleOptimizer {
    let momentum = MomentumConfig::new().with_dampening(0.0);
    SgdConfig::new()
        .with_momentum(Some(momentum))
        .with_weight_decay(Some(WeightDecayConfig::new(0.01)))
        .init()
}

pub fn adamw() -> ModuleOptimizer {
    AdamWConfig::new().with_epsilon(1e-3).with_weight_decay(0.1).init()
}

/// The same as [`adamw`].
pub fn fused() -> Optimizer {
    FusedAdamWConfig::new().with_epsilon(1e-3).with_weight_decay(0.1).init().unwrap().into()
}

/// Buckets small enough that [`Net`] has several.
pub fn config(sharding: Sharding) -> DdpConfig {
    DdpConfig::new().with_sharding(sharding).with_bucket_bytes(200)
}

/// For each step, each rank's micro-batches.
pub type Schedule = Vec<Vec<Vec<Batch>>>;

pub fn plain_schedule(steps: std::ops::Range<usize>, world_size: usize) -> Schedule {
    steps.map(|step| (0..world_size).map(|rank| vec![batch(10 * step + rank)]).collect()).collect()
}

/// Accumulates all but the last of this rank's micro-batches of a step.
pub fn last_micro_batch(replica: &mut Replica<Net>, ranks: &[Vec<Batch>]) -> MicroBatch {
    let Some((last, first)) = ranks[replica.group().rank()].split_last() else { return MicroBatch::empty() };
    first.iter().for_each(|batch| replica.accumulate(replica.model().micro_batch(*batch)).unwrap());
    replica.model().micro_batch(*last)
}

pub fn train(replica: &mut Replica<Net>, schedule: &Schedule) -> Vec<StepReport> {
    let step = |ranks: &Vec<Vec<Batch>>| {
        let last = last_micro_batch(replica, ranks);
        replica.step(LR, last).unwrap()
    };
    schedule.iter().map(step).collect()
}

pub fn train_deferred(replica: &mut Replica<Net>, schedule: &Schedule) -> Vec<StepReport> {
    let mut reports = Vec::new();
    for ranks in schedule {
        let last = last_micro_batch(replica, ranks);
        reports.extend(replica.step_deferred(LR, last).unwrap().previous);
    }
    reports.extend(replica.confirm().unwrap());
    reports
}

/// Plain Burn on the joined batch of each step.
pub fn reference(mut net: Net, mut optimizer: ModuleOptimizer, schedule: &Schedule) -> Vec<f32> {
    for step in schedule {
        let batches: Vec<_> = step.iter().flatten().filter(|batch| batch.size > 0).collect();
        let losses = batches.iter().map(|batch| net.loss(**batch) * batch.size as f32).collect();
        let loss = Tensor::cat(losses, 0).sum() / batches.iter().map(|batch| batch.size as f32).sum::<f32>();
        let gradients = GradientsParams::from_grads(loss.backward(), &net);
        net = optimizer.step(LR, net, gradients);
    }
    values(&net)
}

/// Every float of the model, in visiting order.
pub fn values(model: &impl Module) -> Vec<f32> {
    struct Values(Vec<f32>);
    impl ModuleVisitor for Values {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(param.to_data().iter::<f32>());
        }
    }
    let mut values = Values(Vec::new());
    model.valid().visit(&mut values);
    values.0
}

/// The whole model's values, which must have the same bits on every rank.
pub fn agreed<M: Module>(replica: &mut Replica<M>) -> Vec<f32> {
    let own = values(&replica.whole_model().unwrap());
    assert!(replica.group().exchange(&own).unwrap().iter().all(|theirs| *theirs == own), "replicas differ");
    own
}

/// What a GPU's products add to the error of values near 1. Burn may round both factors to TF32, whose ten bits
/// of mantissa leave each within 2^-11, and the two runs that a test compares need not round alike.
fn product_tolerance() -> f32 {
    if std::env::var("BURN_DDP_TEST_DEVICE").as_deref() == Ok("cuda") { 2f32.powi(-10) } else { 0.0 }
}

#[track_caller]
pub fn assert_close(ours: &[f32], expected: &[f32], tolerance: f32) {
    let tolerance = tolerance + product_tolerance();
    assert_eq!(ours.len(), expected.len());
    for (at, (ours, expected)) in ours.iter().zip(expected).enumerate() {
        assert!((ours - expected).abs() <= tolerance, "value {at} is {ours}, not {expected}");
    }
}

/// Trains [`Net`] with AdamW at every stage, and compares it with the reference.
pub fn assert_equals_reference(group: &Group, device: &Device, schedule: &Schedule) {
    let expected = reference(Net::new(device), adamw(), schedule);
    for sharding in STAGES {
        println!("sharding: {sharding:?}");
        let mut replica = config(sharding).init(group, Net::new(device), adamw()).unwrap();
        train(&mut replica, schedule);
        assert_close(&agreed(&mut replica), &expected, 1e-5);
    }
}
