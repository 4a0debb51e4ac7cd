//! Models with hundreds of tiny weights, which an optimizer gets joined.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::{Param, ParamGroup};
use burn::optim::{AdamWConfig, LambConfig, ModuleOptimizer};
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{ranks, scratch};

use crate::common::*;

type Model = (Vec<Param<Tensor<1>>>, Vec<Param<Tensor<2>>>);

/// The last matrix is not tiny.
fn model(device: &Device) -> Model {
    let shape = |at: usize| if at == 259 { [40, 40] } else { [1 + at % 3, 2] };
    let vectors = (0..260).map(|at| Param::from_tensor(wave([1 + at % 4], at, device)));
    (vectors.collect(), (0..260).map(|at| Param::from_tensor(wave(shape(at), at, device))).collect())
}

/// In step 2 some weights have no gradient.
fn loss((vectors, matrices): &Model, step: u64, rank: usize) -> Tensor<1> {
    let all = vectors.iter().map(Param::val).chain(matrices.iter().map(|matrix| matrix.val().flatten(0, 1)));
    let used = all.enumerate().filter(|(at, _)| step != 2 || at % 7 > 0).map(|(_, weight)| weight);
    let flat = Tensor::cat(used.collect(), 0);
    (flat.clone() - wave(flat.dims(), 2 * step as usize + rank, &flat.device())).square().mean()
}

/// Its groups differ only in epsilon, or look at whole tensors.
fn optimizer() -> ModuleOptimizer {
    let adamw = |epsilon| AdamWConfig::new().with_epsilon(epsilon);
    let group = |path| ParamGroup::from_predicate(path);
    adamw(1e-8).init().with_group(group("11"), adamw(1e-10).build(), None).with_group(
        group("22"),
        LambConfig::new().build(),
        None,
    )
}

fn train_to(replica: &mut Replica<Model>, end: u64) {
    for step in replica.steps()..end {
        if step == 4 {
            replica.freeze(ParamGroup::from_predicate("33")).unwrap();
        }
        let lr = ModuleLrScheduler::new(LR)
            .with_group(ParamGroup::from_predicate("44"), LR * step.max(1) as f64)
            .step();
        replica.step(lr, loss(replica.model(), step, replica.group().rank())).unwrap();
    }
}

#[test]
fn joining_changes_no_bit_through_groups_gaps_freezing_and_a_resume() {
    ranks(2, || {
        let (group, device) = join();
        let init = |config: DdpConfig| {
            config.with_bucket_bytes(3000).init(&group, model(&device), optimizer()).unwrap()
        };
        let mut apart = init(DdpConfig::new().with_slicing(Slicing::Never));
        train_to(&mut apart, 5);
        for (first, then) in [(Sharding::None, Sharding::Parameters), (Sharding::Optimizer, Sharding::None)] {
            let folder = CheckpointConfig::new(scratch().join(format!("{first:?}"))).with_resume(true);
            let mut replica = init(DdpConfig::new().with_sharding(first));
            let mut checkpoints = folder.init(&mut replica, &[]).unwrap();
            train_to(&mut replica, 3);
            checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
            train_to(&mut replica, 5);
            assert!(agreed(&mut replica) == agreed(&mut apart));

            let mut resumed = init(DdpConfig::new().with_sharding(then));
            folder.init(&mut resumed, &[]).unwrap();
            train_to(&mut resumed, 5);
            assert!(agreed(&mut resumed) == agreed(&mut apart));
        }
    });
}

#[test]
fn a_step_calls_the_optimizer_once_for_all_the_tiny_weights() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);

    #[derive(Clone)]
    struct Counted;

    impl burn::optim::Optimizer for Counted {
        type State<const D: usize> = ();

        fn step<const D: usize>(
            &self,
            lr: f64,
            weight: Tensor<D>,
            gradient: Tensor<D>,
            _: Option<()>,
        ) -> (Tensor<D>, Option<()>) {
            CALLS.fetch_add(1, Relaxed);
            (weight - gradient * lr, None)
        }

        fn to_device<const D: usize>((): (), _: &Device) {}
    }

    ranks(1, || {
        let (group, device) = join();
        let mut replica =
            DdpConfig::new().init(&group, model(&device), ModuleOptimizer::from(Counted)).unwrap();
        CALLS.store(0, Relaxed);
        replica.step(LR, loss(replica.model(), 0, 0)).unwrap();
        assert_eq!(CALLS.load(Relaxed), if group.device() == Device::flex() { 2 } else { 520 });
    });
}
