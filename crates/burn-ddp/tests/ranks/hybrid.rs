//! Sharding within groups of ranks, with copies across them.

use burn::optim::SgdConfig;
use burn::optim::decay::WeightDecayConfig;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::checkpoints::{open, save};
use crate::common::*;

fn hybrid(sharding: Sharding, size: usize) -> DdpConfig {
    config(sharding).with_shard_size(size)
}

/// Ranks differ in their branches, their reuse and their numbers of micro-batches. Step 2 ends with a round in
/// which none has samples.
fn ragged(world_size: usize) -> Schedule {
    let own = |step: usize, rank: usize| {
        let one = |at| Batch {
            seed: 100 * step + 10 * rank + at,
            size: 1 + (rank + at) % 3,
            head: rank % 2,
            repeats: 1 + step % 3,
        };
        let mut batches: Vec<_> = (0..(step + rank) % 3).map(one).collect();
        batches.extend((step == 2).then_some(Batch { size: 0, ..batch(0) }));
        batches
    };
    (0..4).map(|step| (0..world_size).map(|rank| own(step, rank)).collect()).collect()
}

#[test]
fn every_shard_size_equals_the_reference_at_every_stage() {
    for (world_size, sizes) in [(4, [1, 2]), (6, [2, 3])] {
        ranks(world_size, || {
            let (group, device) = join();
            let schedule = ragged(world_size);
            let expected = reference(Net::new(&device), adamw(), &schedule);
            for (sharding, size) in STAGES[1..].iter().flat_map(|stage| sizes.map(|size| (*stage, size))) {
                for (slicing, optimizer) in [(Slicing::Never, adamw().into()), (Slicing::Probe, fused())] {
                    println!("{sharding:?} in {size}s, {slicing:?}");
                    let config = hybrid(sharding, size).with_slicing(slicing).with_drift_check_every(1);
                    let mut replica = config.init(&group, Net::new(&device), optimizer).unwrap();
                    train(&mut replica, &schedule);
                    assert_close(&agreed(&mut replica), &expected, 1e-5);
                }
            }
        });
    }
}

#[test]
fn clipping_deferring_and_a_narrow_wire_act_as_without_copies() {
    ranks(4, || {
        let (group, device) = join();
        let run = |config: DdpConfig| {
            let mut replica =
                config.with_max_grad_norm(0.1).init(&group, Net::new(&device), fused()).unwrap();
            let norms = train_deferred(&mut replica, &plain_schedule(0..4, 4))
                .into_iter()
                .map(|report| report.grad_norm.unwrap() as f32);
            [norms.collect(), agreed(&mut replica)].concat()
        };
        let expected = run(config(Sharding::None));
        assert_close(&run(hybrid(Sharding::Optimizer, 2)), &expected, 1e-5);
        assert_close(&run(hybrid(Sharding::Parameters, 2).with_bf16_wire(true)), &expected, 2e-2);
    });
}

#[test]
fn only_a_ranks_shard_crosses_between_copies_and_once_a_step() {
    ranks(4, || {
        let (group, device) = join();
        let whole = 4.0 * values(&Net::new(&device)).len() as f64;
        for sharding in &STAGES[1..] {
            let mut replica = hybrid(*sharding, 2).init(&group, Net::new(&device), sgd()).unwrap();
            train(&mut replica, &vec![vec![vec![batch(1); 3]; 4]]);
            // Between two copies, each rank receives its shard once, and each copy's shards add up to the model.
            assert_eq!(group.sum(replica.bytes_across_copies() as f64).unwrap(), 2.0 * whole);
        }
    });
}

#[test]
fn a_shard_size_that_does_not_divide_is_refused_and_a_machines_is_found() {
    ranks(4, || {
        let (group, device) = join();
        let error = hybrid(Sharding::Parameters, 3).init(&group, Net::new(&device), sgd()).unwrap_err();
        assert_mentions(error, &["shard size of 3", "world size, which is 4"]);
        let by_machine = config(Sharding::Parameters).with_shard_size(ShardSize::Machine);
        assert_eq!(by_machine.shard_count(&group).unwrap(), 4);
        let estimate =
            |config: DdpConfig, ranks| config.estimate_memory(&Net::new(&device), ranks, 2).unwrap();
        assert_eq!(estimate(hybrid(Sharding::Parameters, 2), 8), estimate(config(Sharding::Parameters), 2));
    });
}

#[test]
fn copies_of_a_shard_that_drift_apart_are_caught() {
    ranks(4, || {
        let (group, device) = join();
        let decay = WeightDecayConfig::new(0.01 * (group.rank() / 3) as f32);
        let odd = SgdConfig::new().with_weight_decay(Some(decay)).build();
        let optimizer = sgd().with_group(burn::module::ParamGroup::from_path("block.weight"), odd, None);
        let config = hybrid(Sharding::Parameters, 2).with_drift_check_every(1);
        let mut replica = config.init(&group, Net::new(&device), optimizer).unwrap();
        let error = replica.step(LR, replica.model().loss(batch(1))).unwrap_err();
        assert_mentions(error, &["rank 2's `block.weight` differs"]);
    });
}

#[test]
fn a_checkpoint_goes_from_each_layout_to_the_next() {
    let layouts = [
        (4, hybrid(Sharding::Parameters, 2)),
        (6, hybrid(Sharding::Gradients, 3).with_slicing(Slicing::Never)),
        (3, config(Sharding::None)),
        (4, hybrid(Sharding::Optimizer, 2)),
        (5, config(Sharding::Parameters)),
        (6, hybrid(Sharding::Parameters, 2)),
    ];
    let schedule: Schedule =
        layouts.iter().zip(0..).flat_map(|((size, _), step)| plain_schedule(step..step + 1, *size)).collect();
    for (step, (world_size, config)) in layouts.iter().enumerate() {
        ranks(*world_size, || {
            let (group, device) = join();
            let mut replica = config.init(&group, Net::new(&device), adamw()).unwrap();
            let mut checkpoints = open(&mut replica, "chain").unwrap();
            train(&mut replica, &schedule[step..=step].to_vec());
            let expected = reference(Net::new(&device), adamw(), &schedule[..=step].to_vec());
            assert_close(&agreed(&mut replica), &expected, 1e-5);
            save(&mut replica, &mut checkpoints).unwrap();
        });
    }
    // One copy has written it.
    assert_eq!(scratch().join("chain/step-00000006").read_dir().unwrap().count(), 3);
}

#[test]
fn a_frozen_model_and_a_replica_can_have_different_shard_sizes() {
    ranks(4, || {
        let (group, device) = join();
        let teacher = hybrid(Sharding::Parameters, 2).init_frozen(&group, Net::new(&device)).unwrap();
        let mut replica = config(Sharding::Parameters).init(&group, Net::new(&device), sgd()).unwrap();
        let own = batch(group.rank());
        let losses =
            replica.evaluate(|student| [&teacher, student].map(|net| net.loss(own).into_scalar::<f32>()));
        assert_close(&losses.unwrap(), &[Net::new(&device).loss(own).into_scalar(); 2], 1e-6);
    });
}
