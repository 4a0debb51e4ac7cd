//! Losses that look at other ranks' samples.

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{Group, Reduce, differentiable};
use burn_ddp_testkit::{assert_mentions, ranks};

use crate::common::*;

fn embed(net: &Net, rows: usize, seed: usize) -> Tensor<2> {
    net.block.forward(net.stem.forward(wave([rows, 5], seed, &net.stem.weight.device())).tanh())
}

fn contrast(queries: Tensor<2>, keys: Tensor<2>) -> Tensor<1> {
    queries.matmul(keys.transpose()).tanh().exp().sum_dim(1).log().mean()
}

/// `distributed` gives a rank's keys from its queries, and `plain` from all ranks'. Each rank has `rows`.
fn assert_matches(
    group: &Group,
    rows: [usize; 3],
    distributed: impl Fn(Tensor<2>) -> Tensor<2>,
    plain: impl Fn(Vec<Tensor<2>>, usize) -> Tensor<2>,
) {
    let device = group.device().autodiff();
    let own = group.rank();
    // Rank 1 alone also uses a head, so that its buckets fill in another order.
    let loss = |net: &Net, rank: usize, queries: Tensor<2>, keys| match rank {
        1 => contrast(queries.clone(), keys) + net.heads[1].forward(queries).square().mean(),
        _ => contrast(queries, keys),
    };
    let mut net = Net::new(&device);
    let mut optimizer = sgd();
    for step in 0..3 {
        let mut total = Tensor::zeros([1], &device);
        for seed in [step, step + 20] {
            let all: Vec<_> = (0..3).map(|rank| embed(&net, rows[rank], 3 * seed + rank)).collect();
            for rank in (0..3).filter(|rank| rows[*rank] > 0) {
                total =
                    total + loss(&net, rank, all[rank].clone(), plain(all.clone(), rank)) * rows[rank] as f32;
            }
        }
        let gradients = (total / (2 * rows.iter().sum::<usize>()) as f32).backward();
        let gradients = GradientsParams::from_grads(gradients, &net);
        net = optimizer.step(0.5, net, gradients);
    }
    for sharding in STAGES {
        println!("{sharding:?} {rows:?}");
        let mut replica =
            config(sharding).with_bucket_bytes(40).init(group, Net::new(&device), sgd()).unwrap();
        let micro_batch = |net: &Net, seed: usize| {
            let queries = embed(net, rows[own], 3 * seed + own);
            (loss(net, own, queries.clone(), distributed(queries)), rows[own])
        };
        for step in 0..3 {
            replica.accumulate(micro_batch(replica.model(), step)).unwrap();
            replica.step(0.5, micro_batch(replica.model(), step + 20)).unwrap();
        }
        assert_close(&agreed(&mut replica), &values(&net), 2e-5);
    }
}

#[test]
fn a_contrastive_loss_over_gathered_keys_equals_the_reference() {
    ranks(3, || {
        let (group, _) = join();
        let joined = |all: Vec<Tensor<2>>, _| {
            Tensor::cat(all.into_iter().filter(|part| part.dims()[0] > 0).collect(), 0)
        };
        for rows in [[2, 2, 2], [1, 4, 2], [0, 3, 2]] {
            assert_matches(&group, rows, |own| differentiable::all_gather(&group, own).unwrap(), joined);
        }
    });
}

#[test]
fn gradients_flow_back_through_the_other_collectives() {
    ranks(3, || {
        let (group, device) = join();
        let sum = |all: Vec<Tensor<2>>| all.into_iter().reduce(Tensor::add).unwrap();
        for (reduce, divisor) in [(Reduce::Sum, 1.0), (Reduce::Mean, 3.0)] {
            let reduced = |own| differentiable::all_reduce(&group, own, reduce).unwrap();
            assert_matches(&group, [3; 3], reduced, |all, _| sum(all) / divisor);
            let scattered = |own| differentiable::reduce_scatter(&group, own, reduce).unwrap();
            assert_matches(&group, [3; 3], scattered, |all, rank| sum(all).narrow(0, rank, 1) / divisor);
        }
        let or_blank = |own| if group.rank() == 2 { own } else { Tensor::zeros([3, 7], &device) };
        let told = |own| differentiable::broadcast(&group, or_blank(own), 2).unwrap();
        assert_matches(&group, [3; 3], told, |all, _| all[2].clone());
        let largest = differentiable::all_reduce(&group, wave([2], 1, &device), Reduce::Max);
        assert_mentions(largest.unwrap_err(), &["Max", "all_gather"]);
    });
}
