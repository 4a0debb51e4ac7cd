//! Every fault ends in an error that names the rank and the cause.

use std::time::Duration;

use burn::tensor::{DType, Device, Tensor};
use burn_ddp_allreduce::{Fault, Group, GroupConfig, GroupError, Reduce};
use burn_ddp_testkit::{Signal, assert_mentions, ranks, ranks_ending, signal_self};

use crate::join;

/// NCCL's faults show only once the result is needed. Elsewhere, a sum that returns must be right.
fn sum(group: &Group, len: usize, dtype: DType) -> Result<(), GroupError> {
    let sum = group.all_reduce(Tensor::<1>::ones([len], (&group.device(), dtype)), Reduce::Sum).wait()?;
    let sum = sum.try_into_data();
    if group.device() != Device::flex() {
        group.barrier()?;
    }
    assert!(sum.unwrap().iter::<f32>().all(|value| value == group.world_size() as f32));
    Ok(())
}

/// The deadline is 600 s, far beyond the test's own, so only noticing the loss can pass.
#[test]
fn a_rank_that_dies_or_freezes_is_named_without_waiting_for_the_deadline() {
    for (victim, signal, cause) in [
        (1, Signal::KILL, "died"),
        (0, Signal::KILL, "died"),
        (2, Signal::STOP, "has been silent"),
        (0, Signal::STOP, "has been silent"),
    ] {
        let ended = ranks_ending(3, || {
            let group = join(GroupConfig::new().with_heartbeat_timeout(3.0)).unwrap();
            sum(&group, 10, DType::F32).unwrap();
            if group.rank() == victim {
                std::thread::sleep(Duration::from_millis(200));
                signal_self(signal);
            }
            for _ in 0..2 {
                assert_mentions(
                    sum(&group, 100_000, DType::F32).unwrap_err(),
                    &[&format!("rank {victim} {cause}")],
                );
            }
        });
        for (rank, ended) in ended.into_iter().flatten().enumerate() {
            assert_eq!(ended.status.success(), rank != victim, "{}", ended.output);
        }
    }
}

#[test]
fn calls_that_differ_in_kind_size_dtype_or_order_are_listed_by_rank() {
    type Odd = fn(&Group) -> Result<(), GroupError>;
    let cases: [(Odd, &str); 4] = [
        (|group| sum(group, 5, DType::F32), "f32 [5]"),
        (|group| sum(group, 4, DType::F16), "f16 [4]"),
        (
            |group| group.broadcast(Tensor::<1>::ones([4], &group.device()), 0).wait().and(group.barrier()),
            "broadcast",
        ),
        (|group| group.barrier().and(sum(group, 4, DType::F32)), "barrier"),
    ];
    for (odd, words) in cases {
        ranks(3, || {
            let group = join(GroupConfig::new()).unwrap();
            group.sum(1.0).unwrap();
            let error = if group.rank() == 2 { odd(&group) } else { sum(&group, 4, DType::F32) }.unwrap_err();
            assert!(matches!(error, GroupError::Failed(Fault::Mismatch { .. })), "{error}");
            assert_mentions(error, &["all_reduce(Sum, f32 [4])", words, "rank 2", "last calls", "sum #"]);
        });
    }
}

#[test]
fn a_rank_that_is_alive_but_absent_is_named_at_the_deadline() {
    ranks(3, || {
        let group = join(GroupConfig::new().with_timeout(2.0)).unwrap();
        if group.rank() == 1 {
            return burn_ddp_testkit::wait_until(|| group.check().is_err());
        }
        assert_mentions(
            sum(&group, 4, DType::F32).unwrap_err(),
            &["rank 1 did not join all_reduce", "within 2 s"],
        );
    });
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    ranks(2, || {
        let group = join(GroupConfig::new()).unwrap();
        if group.rank() == 0 {
            assert_mentions(sum(&group, 4, DType::F32).unwrap_err(), &["rank 1 left the job"]);
        }
    });
}

#[test]
fn a_rank_that_never_arrives_is_named() {
    ranks(3, || {
        if std::env::var("RANK").unwrap() != "2" {
            assert_mentions(
                join(GroupConfig::new().with_join_timeout(4.0)).unwrap_err(),
                &["rank 2 did not arrive"],
            );
        }
    });
}

#[test]
fn ranks_can_wait_past_the_deadline_while_rank_0_prepares_data() {
    ranks(2, || {
        let group = join(GroupConfig::new().with_timeout(1.0).with_heartbeat_timeout(3.0)).unwrap();
        std::thread::sleep(Duration::from_secs(if group.rank() == 0 { 4 } else { 0 }));
        group.barrier_within(Duration::from_secs(3600)).unwrap();
    });
}

#[test]
fn an_abort_reaches_every_rank_with_its_reason() {
    ranks(2, || {
        let group = join(GroupConfig::new()).unwrap();
        let error = if group.rank() == 1 { group.abort("bad shard") } else { group.barrier().unwrap_err() };
        assert_mentions(error, &["rank 1 stopped the job: bad shard"]);
    });
}

/// A limit on file size refuses the reservation the way a full `/dev/shm` does.
#[test]
fn shared_memory_that_cannot_be_reserved_is_an_error_on_every_rank() {
    ranks(2, || {
        burn_ddp_testkit::limit_file_size(Some(64 << 10));
        assert_mentions(GroupConfig::new().init().unwrap_err(), &["rank 0", "/dev/shm", "--shm-size"]);
    });
}

#[test]
fn a_fault_in_one_sub_group_reaches_all_and_names_the_jobs_rank() {
    for (signal, cause) in [(Signal::KILL, "rank 3 died"), (Signal::STOP, "rank 3 has been silent")] {
        let ended = ranks_ending(4, || {
            let group = join(GroupConfig::new().with_heartbeat_timeout(3.0)).unwrap();
            let pair = group.split(group.rank() / 2).unwrap();
            group.barrier().unwrap();
            if group.rank() == 3 {
                std::thread::sleep(Duration::from_millis(200));
                signal_self(signal);
            }
            let error = std::iter::repeat_with(|| sum(&pair, 1000, DType::F32)).find_map(Result::err);
            assert_mentions(error.unwrap(), &[cause]);
        });
        for (rank, ended) in ended.into_iter().flatten().enumerate() {
            assert_eq!(ended.status.success(), rank != 3, "{}", ended.output);
        }
    }
}

#[test]
fn a_sub_groups_mismatch_and_deadline_name_the_jobs_ranks() {
    type Odd = fn(&Group) -> Result<(), GroupError>;
    let absent: Odd = |pair| {
        burn_ddp_testkit::wait_until(|| pair.check().is_err());
        pair.check()
    };
    let cases: [(Odd, &[&str]); 2] = [
        (
            |pair| sum(pair, 5, DType::F32),
            &["rank 2 called all_reduce(Sum, f32 [4]) in sub-group 1", "rank 3 called"],
        ),
        (absent, &["rank 3 did not join all_reduce", "sub-group 1"]),
    ];
    for (odd, words) in cases {
        ranks(4, || {
            let group = join(GroupConfig::new().with_timeout(4.0)).unwrap();
            let pair = group.split(group.rank() / 2).unwrap();
            let outcome = match group.rank() {
                2 => sum(&pair, 4, DType::F32),
                3 => odd(&pair),
                _ => absent(&pair),
            };
            assert_mentions(outcome.unwrap_err(), words);
        });
    }
}

#[test]
fn a_sub_group_goes_on_after_rank_0_has_finished() {
    ranks(4, || {
        let group = join(GroupConfig::new()).unwrap();
        let pair = group.split(group.rank() / 2).unwrap();
        if group.rank() >= 2 {
            std::thread::sleep(Duration::from_secs(1));
            sum(&pair, 4, DType::F32).unwrap();
        }
    });
}
