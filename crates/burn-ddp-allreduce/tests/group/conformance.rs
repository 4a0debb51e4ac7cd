//! One suite for every transport.

use std::ops::Range;

use burn::tensor::kind::{Autodiff, Numeric};
use burn::tensor::{DType, Float, Int, Tensor, TensorData};
use burn_ddp_allreduce::internal::Exchange;
use burn_ddp_allreduce::{Group, GroupConfig, GroupError, Reduce, Transport};
use burn_ddp_testkit::{MPI_OVER_TCP, Running, assert_mentions, ranks, this_test_under};

use crate::{extremes, join};

fn suite(group: &Group) {
    every_call(group);
    let rank = group.rank();
    let size = group.world_size();
    let part = group.split(rank % 2).unwrap();
    assert_eq!(part.exchange(&rank).unwrap(), Vec::from_iter((rank % 2..size).step_by(2)));
    assert_eq!(part.rank(), rank / 2);
    every_call(&part);
    // Sub-groups need not make the same calls, and can be split again.
    if rank.is_multiple_of(2) {
        collectives::<Float>(&part.split(part.rank() / 2).unwrap(), 7, DType::F32);
    }
    collectives::<Float>(group, 7, DType::F32);
}

fn every_call(group: &Group) {
    for len in [0, 1, 7, 1000] {
        [DType::F32, DType::F16, DType::BF16, DType::F64]
            .into_iter()
            .for_each(|dtype| collectives::<Float>(group, len, dtype));
        [DType::I32, DType::I64, DType::U32, DType::U8]
            .into_iter()
            .for_each(|dtype| collectives::<Int>(group, len, dtype));
    }
    uneven_parts_are_gathered(group);
    // Several rounds of shared memory, with a ragged end.
    collectives::<Float>(group, 300_007, DType::F32);
    results_are_bit_identical_and_inputs_survive(group);
    half_precision_means_do_not_overflow(group);
    small_values(group);
    one_rank_sends_to_another(group);
    bad_arguments_leave_the_group_usable(group);
}

/// Whole numbers so small that every dtype holds them and their sums exactly.
fn value(rank: usize, at: usize) -> f64 {
    ((at * 7 + rank * 5) % 11) as f64
}

fn collectives<K: Numeric + Autodiff + 'static>(group: &Group, len: usize, dtype: DType) {
    let rank = group.rank();
    let size = group.world_size();
    let own = |len: usize| {
        let data = TensorData::new((0..len).map(|at| value(rank, at)).collect(), [len]);
        Tensor::<1, K>::from_data(data.convert_dtype(dtype), (&group.device(), dtype))
    };
    if burn_ddp_kernels::lacks_dtype(&group.device(), dtype) {
        let error = group.all_reduce(own(len), Reduce::Sum).wait().unwrap_err();
        return assert_mentions(error, &["this wgpu device has no", dtype.name()]);
    }
    let sum = |at: usize| (0..size).map(|rank| value(rank, at)).sum::<f64>();
    let mean = |at| if dtype.is_float() { sum(at) / size as f64 } else { (sum(at) / size as f64).trunc() };
    let max = |at| (0..size).map(|rank| value(rank, at)).fold(0.0, f64::max);
    let tolerance = if dtype.is_float() && dtype.size() == 2 { 0.1 } else { 1e-5 };
    let cases: [(_, _, &dyn Fn(usize) -> f64); 7] = [
        (group.all_reduce(own(len), Reduce::Sum), len, &sum),
        (group.all_reduce(own(len), Reduce::Mean), len, &mean),
        (group.all_reduce(own(len), Reduce::Max), len, &max),
        (group.broadcast(own(len), size - 1), len, &|at| value(size - 1, at)),
        (group.all_gather(own(len)), len * size, &|at| value(at / len, at % len)),
        (group.reduce_scatter(own(len * size), Reduce::Sum), len, &|at| sum(rank * len + at)),
        (group.reduce_scatter(own(len * size), Reduce::Mean), len, &|at| mean(rank * len + at)),
    ];
    // All are in flight together, and are waited for in the opposite order.
    for (number, (pending, len, expected)) in cases.into_iter().enumerate().rev() {
        let result = pending.wait().unwrap();
        assert_eq!((result.dims(), result.dtype()), ([len], dtype));
        for (at, got) in result.into_data().iter::<f64>().enumerate() {
            assert!((got - expected(at)).abs() < tolerance, "case {number}, {dtype:?}[{at}] of {len}: {got}");
        }
    }
}

fn results_are_bit_identical_and_inputs_survive(group: &Group) {
    let values: Vec<_> =
        (0..6000).map(|at| ((at * (group.rank() + 2)) as f32).sin() * 10f32.powi(at as i32 % 7)).collect();
    let input = Tensor::<2>::from_data(TensorData::new(values.clone(), [60, 100]), &group.device());
    let before = group.counters();
    let sum = group.all_reduce(input.clone().transpose(), Reduce::Sum).wait().unwrap();
    assert_eq!(sum.dims(), [100, 60]);
    let after = group.counters();
    assert_eq!(after.collectives - before.collectives, 1);
    assert_eq!(
        after.bytes - before.bytes,
        (2 * 24_000 * (group.world_size() - 1) / group.world_size()) as u64
    );
    assert_eq!(input.into_data().iter::<f32>().collect::<Vec<_>>(), values);
    let all =
        group.exchange(&(values, sum.transpose().into_data().iter::<f32>().collect::<Vec<_>>())).unwrap();
    assert!(all.iter().all(|theirs| theirs.1 == all[0].1));
    assert!((all.iter().map(|theirs| theirs.0[701]).sum::<f32>() - all[0].1[701]).abs() < 1e-4);
}

fn half_precision_means_do_not_overflow(group: &Group) {
    let large = Tensor::<1>::full([5], 40_000, (&group.device(), DType::F16));
    let mean = group.all_reduce(large, Reduce::Mean).wait().unwrap();
    assert!(mean.into_data().iter::<f32>().all(|mean| (mean - 40_000.0).abs() <= 64.0));
}

fn uneven_parts_are_gathered(group: &Group) {
    let part = |rank: usize| vec![rank as f32; rank * 2 % 3];
    let own = TensorData::new(part(group.rank()), [part(group.rank()).len()]);
    let all = group.all_gather_uneven(Tensor::<1>::from_data(own, &group.device())).unwrap();
    assert!(all.into_data().iter::<f32>().eq((0..group.world_size()).flat_map(part)));
}

fn one_rank_sends_to_another(group: &Group) {
    let last = group.world_size() - 1;
    if last > 0 {
        let own = Tensor::<1>::from_floats([group.rank() as f32], &group.device());
        let received = group.send(own, last, 0).wait().unwrap().into_scalar::<f32>();
        assert!(group.rank() > 0 || received == last as f32);
    }
}

fn small_values(group: &Group) {
    let greeting = |rank: usize| (format!("rank {rank}"), vec![Some(rank); rank]);
    assert_eq!(
        group.exchange(&greeting(group.rank())).unwrap(),
        (0..group.world_size()).map(greeting).collect::<Vec<_>>()
    );
    group.barrier().unwrap();
}

fn bad_arguments_leave_the_group_usable(group: &Group) {
    let ones = || Tensor::<1>::ones([1], &group.device());
    assert!(matches!(group.broadcast(ones(), group.world_size()).wait(), Err(GroupError::Argument(_))));
    if group.world_size() > 1 {
        assert_mentions(group.reduce_scatter(ones(), Reduce::Sum).wait().unwrap_err(), &["1 rows"]);
    }
    assert_eq!(
        group.all_reduce(ones(), Reduce::Sum).wait().unwrap().into_scalar::<f32>(),
        group.world_size() as f32
    );
}

#[test]
fn the_default_transport_conforms() {
    for world_size in [1, 2, 3, 5] {
        ranks(world_size, || suite(&join(GroupConfig::new()).unwrap()));
    }
}

#[test]
fn the_default_transport_conforms_at_the_ends_of_every_dtype() {
    ranks(3, || extremes::every_dtype(&join(GroupConfig::new()).unwrap()));
}

#[test]
fn a_large_exchange_delays_no_heartbeat() {
    ranks(4, || {
        let group = GroupConfig::new().with_heartbeat_timeout(2.0).init().unwrap();
        let text = |rank: usize| rank.to_string().repeat(30 << 20);
        assert!(group.exchange(&text(group.rank())).unwrap().into_iter().eq((0..4).map(text)));
        group.barrier().unwrap();
    });
}

#[test]
fn a_merge_costs_no_rank_more_than_its_three_neighbours() {
    ranks(12, || {
        let group = GroupConfig::new().init().unwrap();
        let value = vec![0.5; 100_000];
        let before = group.control_bytes();
        assert!(Exchange::new(&group, "numbers").merge(&value).unwrap().iter().all(|sum| *sum == 6.0));
        let moved = group.control_bytes() - before;
        let each = 9 * value.len() as u64;
        assert!(moved < 7 * each, "{moved}");
    });
}

#[test]
fn shared_memory_conforms_on_any_device() {
    ranks(2, || {
        let group = join(GroupConfig::new().with_transport(Transport::Shm)).unwrap();
        suite(&group);
        extremes::every_dtype(&group);
    });
}

#[test]
#[ignore = "needs mpirun and mpiexec"]
fn mpi_conforms_under_the_launchers_of_open_mpi_and_mpich() {
    if !is_under_mpi() {
        return under_each_mpi(&[]);
    }
    let group = join(GroupConfig::new().with_transport(Transport::Mpi)).unwrap();
    suite(&group);
    extremes::every_dtype(&group);
    println!("{} conforms", group.equipment().transport);
}

fn is_under_mpi() -> bool {
    ["OMPI_COMM_WORLD_RANK", "PMI_RANK"].iter().any(|name| std::env::var_os(name).is_some())
}

/// Runs this test's ranks, each of which must print that its library conforms.
fn under_each_mpi(variables: &[(&str, &str)]) {
    for (launcher, library, name, world_size) in [
        ("mpirun.openmpi", "", "Open MPI", 2),
        ("mpirun.openmpi", "", "Open MPI", 3),
        ("mpiexec.mpich", "", "MPICH", 3),
        ("mpiexec.mpich", "libmpich.so.12", "MPICH 4", 3),
    ] {
        let mut command = std::process::Command::new(launcher);
        command.args(["-n", &world_size.to_string()]).envs(MPI_OVER_TCP);
        command.env("BURN_DDP_MPI_LIBRARY", library).envs(variables.iter().copied());
        let output = Running::start(this_test_under(&mut command)).finish().succeeded();
        assert_eq!(output.matches(" conforms\n").count(), world_size, "{output}");
        assert_mentions(output, &[name]);
    }
}

#[test]
#[ignore = "needs MPICH and network namespaces"]
fn machines_conform_whichever_ranks_they_have() {
    for nodes in [&[0, 1][..], &[0, 0, 1, 1, 1], &[0, 1, 2, 0, 1]] {
        burn_ddp_testkit::ranks_on(nodes, || {
            let group = join(GroupConfig::new()).unwrap();
            assert_mentions(group.equipment().transport, &["MPICH"]);
            suite(&group);
            extremes::every_dtype(&group);
            a_sum_of_more_pieces_than_travel_at_once(&group);
        });
    }
}

/// Between machines, a collective above 1 GiB goes in pieces. Here a piece has 4 KiB.
#[test]
#[ignore = "needs mpirun and mpiexec"]
fn collectives_in_pieces_arrive_whole_under_each_mpi() {
    if !is_under_mpi() {
        return under_each_mpi(&[("BURN_DDP_TEST_SMALL_PIECES", "1")]);
    }
    let group = join(GroupConfig::new().with_transport(Transport::Mpi)).unwrap();
    for len in [700, 1024, 5003] {
        collectives::<Float>(&group, len, DType::F32);
        collectives::<Int>(&group, len, DType::U8);
    }
    let numbers = |range: Range<usize>| {
        Tensor::<1>::from_data(&Vec::from_iter(range.map(|at| at as f32))[..], &group.device())
    };
    let cuts = [&[0, 2500, 2501][..group.world_size()], &[9000]].concat();
    let own = cuts[group.rank()]..cuts[group.rank() + 1];
    let gathered = group.gather_parts(numbers(own.clone()), cuts.clone()).wait().unwrap();
    assert_eq!(gathered.into_data(), numbers(0..9000).into_data());
    let scattered = group.reduce_parts(numbers(0..9000), cuts).wait().unwrap();
    assert_eq!(
        scattered.slice(own.clone()).into_data(),
        (numbers(own) * group.world_size() as f32).into_data()
    );
    let sent = group.send(numbers(0..9000) * group.rank() as f32, 1, 0).wait().unwrap();
    assert!(group.rank() > 0 || sent.into_data() == numbers(0..9000).into_data());
    println!("{} conforms", group.equipment().transport);
}

fn a_sum_of_more_pieces_than_travel_at_once(group: &Group) {
    let positions = Tensor::<1, Int>::arange(0..1_400_003, &group.device()).float();
    let sum = group.all_reduce(positions.clone(), Reduce::Sum).wait().unwrap();
    assert!(sum.equal(positions * group.world_size() as f32).all().into_scalar::<bool>());
}
