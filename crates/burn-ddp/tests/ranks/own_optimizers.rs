//! Optimizers that look like Burn's element-wise ones on a tiny tensor, for a few steps.

use burn::module::{Param, ParamGroup};
use burn::optim::{AdamW, AdamWConfig, AdamWState, GradientsParams, ModuleOptimizer, Optimizer as Rule};
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::ranks;

use crate::common::*;

/// AdamW, on a gradient that is centred if the tensor is this large and has had so many updates.
#[derive(Clone)]
struct Centring {
    adamw: AdamW,
    from_len: usize,
    from_step: usize,
}

fn centring(from_len: usize, from_step: usize) -> Centring {
    Centring { adamw: AdamWConfig::new().with_epsilon(1e-3).build(), from_len, from_step }
}

impl Rule for Centring {
    type State<const D: usize> = AdamWState<D>;

    fn step<const D: usize>(
        &self,
        lr: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<AdamWState<D>>,
    ) -> (Tensor<D>, Option<AdamWState<D>>) {
        let steps = state.as_ref().map_or(0, |state| state.momentum.time);
        let centres = weight.shape().num_elements() >= self.from_len && steps >= self.from_step;
        let mean: f32 = if centres { gradient.clone().mean().into_scalar() } else { 0.0 };
        self.adamw.step(lr, weight, gradient - mean, state)
    }

    fn to_device<const D: usize>(state: AdamWState<D>, device: &Device) -> AdamWState<D> {
        AdamW::to_device(state, device)
    }
}

type Weights = Vec<Param<Tensor<2>>>;

fn assert_equals_plain_burn(
    group: &Group,
    stages: &[Sharding],
    count: usize,
    shape: [usize; 2],
    optimizer: ModuleOptimizer,
) {
    let device = group.device().autodiff();
    let model = || Weights::from_iter((0..count).map(|seed| Param::from_tensor(wave(shape, seed, &device))));
    let loss = |model: &Weights| Tensor::cat(model.iter().map(Param::val).collect(), 0).exp().sum();
    let mut plain = model();
    let mut plain_optimizer = optimizer.clone();
    for _ in 0..7 {
        let gradients = GradientsParams::from_grads(loss(&plain).backward(), &plain);
        plain = plain_optimizer.step(LR, plain, gradients);
    }
    for sharding in stages {
        let config = DdpConfig::new().with_sharding(*sharding).with_allow_same_batches(true);
        let mut replica = config.init(group, model(), optimizer.clone()).unwrap();
        (0..7).for_each(|_| _ = replica.step(LR, loss(replica.model())).unwrap());
        assert_close(&agreed(&mut replica), &values(&plain), 1e-4);
    }
}

#[test]
fn one_that_looks_at_whole_tensors_only_when_they_are_large_or_old_is_not_sliced() {
    ranks(2, || {
        let (group, _) = join();
        for optimizer in [centring(1000, 0), centring(0, 5)] {
            assert_equals_plain_burn(&group, &STAGES, 2, [40, 30], optimizer.into());
        }
    });
}

#[test]
fn tiny_weights_are_not_joined_for_one_that_would_notice_later_or_at_their_joined_size() {
    ranks(2, || {
        let (group, _) = join();
        let late = ModuleOptimizer::from(centring(usize::MAX, 0)).with_group(
            ParamGroup::from_predicate("7"),
            centring(0, 5),
            None,
        );
        for optimizer in [centring(1000, 0).into(), late] {
            assert_equals_plain_burn(&group, &[Sharding::None], 512, [2, 3], optimizer);
        }
    });
}
