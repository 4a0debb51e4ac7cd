//! Blocks that keep only their inputs, and run again in backward.

use burn::module::RunningState;
use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{Group, SyncBatchNorm, layers, recompute};
use burn_ddp_testkit::ranks;

use crate::common::*;

#[derive(Module, Debug)]
struct Block {
    layer: Linear,
    norm: BatchNorm,
    shared_norm: SyncBatchNorm,
    /// Training both reads and moves it.
    offset: RunningState<Tensor<2>>,
}

impl Block {
    fn forward(&self, [x, side]: [Tensor<2>; 2]) -> Tensor<2> {
        let offset = self.offset.value_sync();
        self.offset.update(offset.clone() + 0.25);
        let y = self.norm.forward(layers::linear(&self.layer, x.clone()) * side);
        x + (self.shared_norm.forward(y.tanh()) + offset).tanh()
    }
}

#[derive(Module, Debug)]
struct Stack {
    side: Linear,
    blocks: Vec<Block>,
}

impl Stack {
    fn new(group: &Group, device: &Device) -> Self {
        let linear = || LinearConfig::new(5, 5).init(device);
        let norm = || BatchNormConfig::new(5).init(device);
        let block = |_| Block {
            layer: linear(),
            norm: norm(),
            shared_norm: SyncBatchNorm::new(norm(), group),
            offset: RunningState::new(Tensor::zeros([1, 5], device)),
        };
        let mut stack = settled(Self { side: linear(), blocks: (0..3).map(block).collect() });
        stack.blocks[1].layer = stack.blocks[1].layer.clone().no_grad();
        stack
    }

    /// The first block's main input is outside the graph, and the last block runs twice.
    fn loss(&self, seed: usize, recomputes: bool) -> Tensor<1> {
        let x = wave([6, 5], seed, &self.devices()[0]);
        let side = self.side.forward(x.clone());
        let run = |x, at: usize| {
            if recomputes {
                recompute(&self.blocks[at], [x, side.clone()], Block::forward)
            } else {
                self.blocks[at].forward([x, side.clone()])
            }
        };
        [0, 1, 2, 2].into_iter().fold(x, run).square().mean()
    }
}

#[test]
fn weights_and_buffers_come_out_as_without_it_at_every_stage() {
    ranks(2, || {
        let (group, _) = join();
        for config in STAGES.map(config) {
            let [kept, recomputed] = [false, true].map(|recomputes| {
                let mut replica =
                    config.init(&group, Stack::new(&group, &config.device(&group)), adamw()).unwrap();
                let mut overlapped = 0;
                for seed in (0..3).map(|step| 10 * step + group.rank()) {
                    replica.accumulate(replica.model().loss(seed + 5, recomputes)).unwrap();
                    overlapped =
                        replica.step(LR, replica.model().loss(seed, recomputes)).unwrap().overlapped_buckets;
                }
                assert!(overlapped > 0 || !recomputes);
                agreed(&mut replica)
            });
            assert_close(&recomputed, &kept, 1e-4);
        }
    });
}

#[test]
fn ranks_may_recompute_different_blocks() {
    ranks(3, || {
        let (group, device) = join();
        let mut schedule = plain_schedule(0..3, 3);
        schedule[1][1] = vec![Batch { repeats: 2, head: 1, ..batch(7) }, batch(8)];
        let expected = reference(crate::lora::adapted(&device), adamw(), &schedule);
        for sharding in STAGES {
            let mut replica = config(sharding).init(&group, crate::lora::adapted(&device), adamw()).unwrap();
            for step in &schedule {
                let (last, first) = step[group.rank()].split_last().unwrap();
                let loss = |net: &Net, batch: Batch| match group.rank() {
                    0 => (net.loss(batch), batch.size),
                    _ => (recompute(net, [] as [Tensor<1>; 0], move |net, []| net.loss(batch)), batch.size),
                };
                first.iter().for_each(|batch| replica.accumulate(loss(replica.model(), *batch)).unwrap());
                replica.step(LR, loss(replica.model(), *last)).unwrap();
            }
            assert_close(&agreed(&mut replica), &expected, 1e-5);
        }
    });
}

#[test]
fn both_runs_drop_the_same_elements_and_the_next_pass_drops_others() {
    ranks(1, || {
        let (_group, device) = join();
        let dropout = DropoutConfig::new(0.5).init();
        let nested = |dropout: &Dropout, [x]: [Tensor<1>; 1]| {
            dropout.forward(recompute(dropout, [dropout.forward(x)], |dropout, [x]| dropout.forward(x)))
        };
        let mut masks = Vec::new();
        for _ in 0..3 {
            let inputs = [(); 2].map(|()| Tensor::<1>::ones([400], &device).require_grad());
            let outputs = inputs.clone().map(|x| recompute(&dropout, [x], nested));
            let gradients = Tensor::cat(outputs.to_vec(), 0).sum().backward();
            for (x, y) in inputs.into_iter().zip(outputs) {
                let mask: Vec<f32> = y.to_data().iter().collect();
                assert!(x.grad(&gradients).unwrap().to_data().iter::<f32>().eq(mask.iter().copied()));
                assert!((20..90).contains(&mask.iter().filter(|value| **value == 8.0).count()));
                assert!(!masks.contains(&mask));
                masks.push(mask);
            }
        }
    });
}

#[test]
fn it_needs_no_replica_and_no_autodiff() {
    let device = Device::flex().autodiff();
    let net = Net::new(&device);
    let unused = Tensor::<1>::ones([2], &device).require_grad();
    let recomputed = |net: &Net, unused| recompute(net, [unused], |net, [_]| net.loss(batch(1)));
    let [kept, again] = [net.loss(batch(1)), recomputed(&net, unused * 2.0)]
        .map(|loss| GradientsParams::from_grads(loss.backward(), &net));
    assert_eq!(values(&sgd().step(LR, net.clone(), again)), values(&sgd().step(LR, net.clone(), kept)));
    let plain = recomputed(&net.valid(), Tensor::ones([2], &Device::flex()));
    assert_eq!(plain.to_data(), net.loss(batch(1)).to_data());
}

#[test]
#[should_panic(expected = "pass it among the inputs")]
fn a_tracked_tensor_from_outside_is_refused() {
    let device = Device::flex().autodiff();
    let layer = LinearConfig::new(2, 2).init(&device);
    let outside = Tensor::<2>::ones([1, 2], &device).require_grad();
    recompute(&layer, [Tensor::<2>::ones([1, 2], &device)], move |layer, [x]| {
        layer.forward(x) * outside.clone()
    });
}

#[test]
#[cfg(target_os = "linux")]
fn only_the_inputs_are_kept() {
    ranks(1, || {
        let (_group, device) = join();
        let gain = burn::module::Param::from_tensor(Tensor::<2>::ones([1, 50_000], &device));
        // Each of the 2 blocks would keep 4 inputs of 200 kB a sample.
        let block =
            |x, _| recompute(&gain, [x], |gain, [x]| (0..4).fold(x, |x: Tensor<2>, _| x * gain.val()));
        let loss = |size| (0..2).fold(Tensor::<2>::ones([size, 50_000], &device), block).mean();
        let bytes = burn_ddp::activation_bytes(&device, loss).unwrap();
        assert!((350_000..500_000).contains(&bytes), "{bytes}");
    });
}
