//! The NCCL transport and its watchdog, against what only NCCL can do wrong.
#![cfg(feature = "nccl-double")]

use std::time::Duration;

use burn::tensor::Tensor;
use burn_ddp_allreduce::internal::nccl_double::{Quirk, init};
use burn_ddp_allreduce::{Group, GroupConfig, GroupError, Reduce};
use burn_ddp_testkit::{Signal, assert_mentions, ranks, ranks_ending, signal_self};

/// It blocks in the read, as a training loop would.
fn sum(group: &Group) -> Result<f32, GroupError> {
    let ones = Tensor::<1>::from_floats([1.0], &group.device());
    let sum = group.vouched_for().all_reduce(ones, Reduce::Sum).wait()?.into_scalar();
    group.check().map(|()| sum)
}

/// A group that has worked once. Its deadline is far beyond the test's own, unless one is given.
fn working(timeout: f64) -> Group {
    let group = init(GroupConfig::new().with_timeout(timeout).with_heartbeat_timeout(3.0)).unwrap();
    let first_step_timeout = group.extend_timeout();
    assert_eq!(sum(&group).unwrap(), group.world_size() as f32);
    group.barrier().unwrap();
    drop(first_step_timeout);
    group
}

#[test]
fn a_dead_peer_is_named_and_the_rank_ends_even_if_the_abort_never_returns() {
    for is_stuck in [false, true] {
        let ended = ranks_ending(2, || {
            let group = working(600.0);
            if group.rank() == 1 {
                std::thread::sleep(Duration::from_millis(500));
                signal_self(Signal::KILL);
            }
            if is_stuck {
                Quirk::StuckAbort.turn_on();
            }
            println!("got: {}", sum(&group).unwrap_err());
        });
        for survivor in ended.into_iter().flatten().take(1) {
            if is_stuck {
                assert_mentions(survivor.failed(), &["burn-ddp: rank 1 died", "did not let go"]);
            } else {
                assert_mentions(survivor.succeeded(), &["got: rank 1 died"]);
            }
        }
    }
}

#[test]
fn a_peer_that_leaves_early_is_named_however_slowly_it_closes() {
    for leaver in [0, 1] {
        ranks(2, || {
            let group = working(600.0);
            if group.rank() == leaver {
                return Quirk::SlowClose.turn_on();
            }
            assert_mentions(sum(&group).unwrap_err(), &[&format!("rank {leaver} left the job")]);
        });
    }
}

/// The double aborts the process if a communicator is ended while a call is inside it.
#[test]
fn an_enqueue_that_is_late_or_never_ends_fails_at_the_deadline() {
    for quirk in [Quirk::StuckEnqueue, Quirk::SlowEnqueue] {
        ranks(2, || {
            let group = working(2.0);
            if group.rank() == 1 {
                quirk.turn_on();
            }
            assert_mentions(sum(&group).unwrap_err(), &["all_reduce", "within 2 s"]);
        });
    }
}

/// Before 2.14 every call blocks, and nothing may free a thread that is inside one.
#[test]
fn a_rank_that_is_stuck_inside_an_old_nccl_names_the_fault_and_exits() {
    let ended = ranks_ending(2, || {
        Quirk::Old.turn_on();
        let group = working(2.0);
        if group.rank() == 1 {
            Quirk::StuckEnqueue.turn_on();
        }
        println!("got: {}", sum(&group).unwrap_err());
    });
    let Some([peer, stuck]) = ended.map(|ended| <[_; 2]>::try_from(ended).ok().unwrap()) else { return };
    assert_mentions(peer.succeeded(), &["got: ", "all_reduce", "within 2 s"]);
    assert_mentions(stuck.failed(), &["all_reduce", "within 2 s", "did not let go"]);
}

#[test]
fn an_asynchronous_error_reaches_every_rank_with_its_cause() {
    ranks(2, || {
        let group = working(600.0);
        if group.rank() == 1 {
            Quirk::AsyncError.turn_on();
        }
        assert_mentions(
            sum(&group).unwrap_err(),
            &["rank 1 stopped the job", "NCCL error 6", "its last warning"],
        );
    });
}

#[test]
fn a_kernels_fault_is_named_and_not_taken_for_a_timeout() {
    ranks(2, || {
        let group = working(600.0);
        if group.rank() == 1 {
            Quirk::KernelFault.turn_on();
        }
        let error = std::iter::repeat_with(|| sum(&group)).find_map(Result::err).unwrap();
        assert_mentions(error, &["rank 1 stopped the job", "a kernel failed", "illegal memory access"]);
    });
}

/// The double aborts the process if that thread has ended.
#[test]
fn the_thread_that_set_nccl_up_is_alive_at_the_first_collective() {
    ranks(2, || {
        let group = init(GroupConfig::new()).unwrap();
        std::thread::sleep(Duration::from_millis(300));
        assert_eq!(sum(&group).unwrap(), 2.0);
    });
}

#[test]
fn a_tensor_may_change_while_its_clone_is_reduced() {
    ranks(2, || {
        let group = working(600.0);
        let add_one = |x: Tensor<1>| {
            let x = x + 1.0;
            group.device().sync().unwrap();
            x
        };
        // The first addition compiles the kernel.
        let x = add_one(Tensor::<1>::from_floats([1.0; 4], &group.device()));
        Quirk::SlowRead.turn_on();
        let pending = group.all_reduce(x.clone(), Reduce::Sum);
        let x = add_one(x);
        assert_eq!(
            [pending.wait().unwrap(), x].map(|sums| sums.into_data().iter::<f32>().next().unwrap()),
            [4.0, 3.0]
        );
    });
}

#[test]
fn a_call_that_ranks_disagree_on_gives_no_result() {
    ranks(2, || {
        let group = working(600.0);
        let values = Tensor::<1>::from_floats([1.0], &group.device());
        let outcome = group.all_reduce(values, [Reduce::Sum, Reduce::Max][group.rank()]).wait();
        assert_mentions(outcome.unwrap_err(), &["different collective calls"]);
    });
}

/// Rank 0 waits for its peer's result before it touches the device again.
#[test]
fn a_collective_is_under_way_once_it_is_started() {
    ranks(2, || {
        let group = working(20.0);
        for _ in 0..4 {
            let pending = group.all_reduce(Tensor::<1>::ones([4], &group.device()) * 3.0, Reduce::Sum);
            if group.rank() == 1 {
                assert_eq!(pending.wait().unwrap().into_data().iter::<f32>().sum::<f32>(), 24.0);
            }
            group.barrier().unwrap();
        }
    });
}

#[test]
fn ranks_pose_as_machines_only_if_they_really_share_a_gpu() {
    for shares in [false, true] {
        ranks(2, || {
            if shares {
                Quirk::OneGpu.turn_on();
            }
            let group = init(GroupConfig::new().with_share_gpus(true)).unwrap();
            let [host, interface] =
                ["NCCL_HOSTID", "NCCL_SOCKET_IFNAME"].map(|name| std::env::var(name).unwrap_or_default());
            let hosts = group.exchange(&host).unwrap();
            assert_eq!([hosts[0] != hosts[1], interface == "lo"], [shares; 2]);
        });
    }
}

#[test]
fn a_failed_set_up_among_hidden_gpus_names_the_slurm_flag() {
    ranks(2, || {
        Quirk::HiddenPeers.turn_on();
        assert_mentions(init(GroupConfig::new()).unwrap_err(), &["NCCL error 1", "--gpus-per-node"]);
    });
}

#[test]
fn a_panic_on_one_of_our_threads_fails_the_job() {
    let ended = ranks_ending(2, || {
        if std::env::var("RANK").as_deref() == Ok("1") {
            Quirk::MissingSymbol.turn_on();
        }
        println!("got: {}", init(GroupConfig::new()).and_then(|group| sum(&group)).unwrap_err());
    });
    let Some([survivor, panicked]) = ended.map(|ended| <[_; 2]>::try_from(ended).ok().unwrap()) else {
        return;
    };
    assert_eq!(panicked.status.code(), Some(1));
    assert_mentions(panicked.output, &["the driver has no cu", "threads has panicked"]);
    assert_mentions(survivor.output, &["rank 1 died"]);
}
