//! When communication happens, and how much of it there is.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn_ddp::{DdpConfig, Group, GroupConfig, Sharding};
use burn_ddp_testkit::{ranks, scratch};

use crate::common::*;

#[derive(Module, Debug)]
struct Residual {
    layers: Vec<(Conv2d, BatchNorm)>,
}

fn residual(device: &Device) -> Residual {
    let conv = Conv2dConfig::new([8, 8], [3, 3]).with_padding(PaddingConfig2d::Same).with_bias(false);
    Residual { layers: (0..6).map(|_| (conv.init(device), BatchNormConfig::new(8).init(device))).collect() }
}

fn residual_loss(model: &Residual, device: &Device) -> Tensor<1> {
    let layer =
        |x: Tensor<4>, (conv, norm): &(Conv2d, BatchNorm)| relu(norm.forward(conv.forward(x.clone())) + x);
    model.layers.iter().fold(wave([2, 8, 6, 6], 1, device), layer).square().mean()
}

/// Most buckets must leave while gradients are still being produced, and none without overlap.
fn assert_overlaps<M: Module>(group: &Group, model: impl Fn() -> M, loss: impl Fn(&M) -> Tensor<1>) {
    for overlap in [true, false] {
        let config =
            DdpConfig::new().with_bucket_bytes(2500).with_overlap(overlap).with_allow_same_batches(true);
        let mut replica = config.init(group, model(), sgd()).unwrap();
        replica.step(LR, loss(replica.model())).unwrap();
        let before = group.counters().collectives;
        let early = replica.step(LR, loss(replica.model())).unwrap().overlapped_buckets as u64;
        let buckets = group.counters().collectives - before;
        assert!(buckets >= 5 && early == if overlap { buckets - 1 } else { 0 }, "{early} of {buckets}");
    }
}

#[test]
fn a_resnets_buckets_leave_before_backward_ends() {
    ranks(2, || {
        let (group, device) = join();
        assert_overlaps(&group, || residual(&device), |model| residual_loss(model, &device));
    });
}

#[test]
fn a_transformers_buckets_leave_before_backward_ends() {
    ranks(2, || {
        let (group, device) = join();
        let model = || TransformerEncoderConfig::new(16, 32, 2, 3).init(&device);
        assert_overlaps(&group, model, |model| {
            model.forward(TransformerEncoderInput::new(wave([2, 5, 16], 1, &device))).square().mean()
        });
    });
}

/// With 32 tokens, `Linear` reshapes its weight, and Burn would leave that for the end of backward.
/// The gate's gradient marks the moment when backward has been through every layer.
#[test]
fn a_transformers_weight_gradients_arrive_layer_by_layer() {
    ranks(2, || {
        let (group, _) = join();
        for sharding in STAGES {
            let config = config(sharding);
            let folder = scratch().join(format!("{sharding:?}"));
            let device = config.device(&group);
            let gate = burn::module::Param::from_tensor(Tensor::<3>::ones([1, 1, 16], &device));
            let model = (gate, TransformerEncoderConfig::new(16, 32, 2, 3).init(&device));
            let mut replica = config.init(&group, model, sgd()).unwrap();
            let (gate, layers) = replica.model();
            let input = wave([2, 32, 16], 1, &device).tanh().tanh().tanh() * gate.val();
            replica.step(LR, layers.forward(TransformerEncoderInput::new(input)).square().mean()).unwrap();

            let mut checkpoints = burn_ddp::CheckpointConfig::new(&folder).init(&mut replica, &[]).unwrap();
            checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
            let manifest = std::fs::read(folder.join("step-00000001/manifest.json")).unwrap();
            let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
            let order = manifest["run"]["arrival_order"]
                .as_array()
                .unwrap()
                .iter()
                .map(|path| path.as_str().unwrap());
            let weights = order.take_while(|path| *path != "0").filter(|path| path.ends_with("weight"));
            let layers: String = weights.map(|path| path.split('.').nth(2).unwrap()).collect();
            assert_eq!(layers, "222222111111000000", "{sharding:?}");
        }
    });
}

#[test]
fn overlap_comes_back_after_one_step_that_reused_a_cell_more_often() {
    ranks(2, || {
        let (group, device) = join();
        let run = |repeats: &[usize]| {
            let mut replica =
                config(Sharding::None).with_bucket_bytes(8).init(&group, Net::new(&device), sgd()).unwrap();
            let mut checkpoints = crate::checkpoints::open(&mut replica, "run").unwrap();
            let step = |repeats: &usize| {
                [1, 2].map(|seed| vec![Batch { repeats: *repeats, ..batch(seed) }]).to_vec()
            };
            let reports = train(&mut replica, &repeats.iter().map(step).collect());
            crate::checkpoints::save(&mut replica, &mut checkpoints).unwrap();
            Vec::from_iter(reports.iter().map(|report| report.overlapped_buckets))
        };
        let before = run(&[4, 4, 4, 5, 4]);
        let resumed = run(&[4, 4]);
        assert!(before[4] < before[2] && resumed == [before[4], before[2]], "{before:?} {resumed:?}");
    });
}

#[test]
fn the_trace_shows_a_collective_that_starts_inside_backward() {
    ranks(2, || {
        let (group, device) = join_with(GroupConfig::new().with_trace(scratch()));
        let config = DdpConfig::new().with_bucket_bytes(2500).with_allow_same_batches(true);
        let mut replica = config.init(&group, residual(&device), sgd()).unwrap();
        for _ in 0..3 {
            replica.step(LR, residual_loss(replica.model(), &device)).unwrap();
        }
    });
    assert_eq!(spans(0, "optimizer").len(), 3);
    assert!(a_bucket_left_during_backward(0));
}

/// The starts and lengths of the spans in a rank's trace whose names begin with `name`.
fn spans(rank: usize, name: &str) -> Vec<(f64, f64)> {
    let trace = std::fs::read(scratch().join(format!("trace-rank-{rank}.json"))).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&trace).unwrap();
    let events = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["name"].as_str().unwrap().starts_with(name));
    events.map(|event| (event["ts"].as_f64().unwrap(), event["dur"].as_f64().unwrap())).collect()
}

/// Packing a bucket and starting its collective is a span on the compute thread, so this does not
/// depend on when the communication thread gets a core.
pub fn a_bucket_left_during_backward(rank: usize) -> bool {
    let sends = spans(rank, "send bucket");
    spans(rank, "backward")
        .iter()
        .any(|(start, length)| sends.iter().any(|(at, _)| (*start..start + length).contains(at)))
}

#[test]
fn accumulating_makes_no_collective_call() {
    ranks(2, || {
        let (group, device) = join();
        for sharding in [Sharding::None, Sharding::Optimizer] {
            let mut replica = config(sharding).init(&group, residual(&device), sgd()).unwrap();
            let before = group.counters();
            (0..3).for_each(|_| replica.accumulate(residual_loss(replica.model(), &device)).unwrap());
            assert_eq!(group.counters(), before);
            assert!(!replica.step(LR, None).unwrap().skipped);
        }
    });
}

#[test]
fn a_step_moves_at_most_2p_bytes_or_3p_with_sharded_parameters() {
    for world_size in [2, 4, 8] {
        ranks(world_size, || {
            let (group, device) = join();
            let cases = STAGES.map(|stage| (stage, false)).into_iter().chain([(Sharding::Parameters, true)]);
            for (sharding, keep) in cases {
                let model: Vec<Linear> = (0..6).map(|_| LinearConfig::new(67, 67).init(&device)).collect();
                let bytes = 4 * model.num_params();
                let passes = if sharding == Sharding::Parameters && !keep { 3 } else { 2 };
                let config = config(sharding).with_bucket_bytes(40_000).with_keep_gathered(keep);
                let mut replica = config.init(&group, model, adamw()).unwrap();
                for _ in 0..3 {
                    let before = group.counters().bytes;
                    let output = replica
                        .model()
                        .iter()
                        .fold(wave([2, 67], group.rank(), &device), |x, layer| layer.forward(x));
                    replica.step(LR, output.mean()).unwrap();
                    let moved = (group.counters().bytes - before) as usize;
                    assert!(
                        (bytes * 9 / 10..=passes * bytes).contains(&moved),
                        "{sharding:?} moved {moved} bytes of {bytes}"
                    );
                }
            }
        });
    }
}
