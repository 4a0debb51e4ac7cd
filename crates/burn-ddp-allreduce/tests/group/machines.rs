//! What a job exposes, and jobs across machines. Network namespaces stand in for the machines.
#![cfg(target_os = "linux")]

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use burn::tensor::{DType, Tensor};
use burn_ddp_allreduce::{Group, GroupConfig, GroupError, Reduce, Transport};
use burn_ddp_testkit::{
    Network, Running, Signal, assert_mentions, ranks, ranks_on, scratch, signal_self, this_test_under,
};

#[test]
fn a_job_on_one_machine_listens_on_loopback_and_keeps_its_memory_private() {
    ranks(2, || {
        let group = GroupConfig::new().init().unwrap();
        let open: Vec<_> = std::fs::read_dir("/proc/self/fd")
            .unwrap()
            .flat_map(|entry| entry.ok()?.path().read_link().ok())
            .collect();
        let tables = ["tcp", "tcp6"]
            .map(|table| std::fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default())
            .concat();
        let rows = tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let own: Vec<_> = rows.filter(|row| open.contains(&format!("socket:[{}]", row[9]).into())).collect();
        assert!(!own.is_empty() && own.iter().all(|row| row[1].starts_with("0100007F:")), "{own:?}");

        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let mapping = maps.lines().find(|line| line.contains("/dev/shm")).unwrap();
        assert!(mapping.ends_with("(deleted)"), "{mapping}");
        // Following this link takes a privilege, so it is checked where the test has it.
        let file = format!("/proc/self/map_files/{}", mapping.split(' ').next().unwrap());
        assert!(std::fs::metadata(file).map_or(true, |file| file.permissions().mode() & 0o777 == 0o600));
        group.barrier().unwrap();
    });
}

fn is_rank() -> bool {
    std::env::var_os("RANK").is_some()
}

/// Runs this test as a rank, with these further `variables`. `nodes` has each rank's node.
fn start(network: &Network, nodes: &[usize], rank: usize, variables: &[(&str, &str)]) -> Running {
    Running::start(this_test_under(network.rank(nodes, rank).envs(variables.iter().copied())))
}

fn sum(group: &Group, len: usize, dtype: DType) -> Result<(), GroupError> {
    group.all_reduce(Tensor::<1>::ones([len], (&group.device(), dtype)), Reduce::Sum).wait().map(drop)
}

/// Sums without end, and prints the error that stops it.
fn sum_until_a_fault() {
    let error = GroupConfig::new().with_heartbeat_timeout(3.0).init().and_then(|group| {
        sum(&group, 1, DType::F32)?;
        println!("met over {}", group.equipment().transport);
        std::iter::repeat_with(|| sum(&group, 1 << 20, DType::F32)).find(Result::is_err).unwrap()
    });
    println!("{}", error.unwrap_err());
}

#[test]
#[ignore = "needs MPICH and network namespaces"]
fn only_the_secret_admits_and_a_cable_that_is_cut_during_a_sum_is_named() {
    if is_rank() {
        return sum_until_a_fault();
    }
    let network = Network::new(2);
    let mut first = start(&network, &[0, 1], 0, &[]);
    assert_mentions(
        start(&network, &[0, 1], 1, &[("BURN_DDP_SECRET", "another")]).finish().output,
        &["secret"],
    );
    let mut second = start(&network, &[0, 1], 1, &[]);
    first.wait_for("met over");
    second.wait_for("met over");
    network.cut(1);
    assert_mentions(first.finish().succeeded(), &["rank 1 has been silent"]);
    assert_mentions(second.finish().succeeded(), &["rank 0 has been silent"]);
}

/// Debian's MPICH goes over UCX, and the one from `pip` over libfabric.
#[test]
#[ignore = "needs both of those, and network namespaces"]
fn survivors_outlive_a_machine_that_dies_during_a_sum_under_either_mpich() {
    if is_rank() {
        return sum_until_a_fault();
    }
    let network = Network::new(3);
    for (library, version) in [("", "MPICH 5"), ("libmpich.so.12", "MPICH 4")] {
        for victim in 0..3 {
            let start = |rank| start(&network, &[0, 1, 2], rank, &[("BURN_DDP_MPI_LIBRARY", library)]);
            let mut ranks = Vec::from_iter((0..3).map(start));
            ranks.iter_mut().for_each(|rank| rank.wait_for(&format!("met over {version}")));
            drop(ranks.remove(victim));
            for survivor in ranks {
                assert_mentions(survivor.finish().succeeded(), &[&format!("rank {victim} died")]);
            }
        }
    }
}

/// MPICH 5 at times does that when a peer dies in the middle of a collective.
#[test]
#[ignore = "needs MPICH and network namespaces"]
fn a_call_into_mpi_that_never_returns_is_left_behind() {
    if is_rank() {
        return sum_until_a_fault();
    }
    let network = Network::new(2);
    let source = "int MPI_Iallreduce() { write(1, \"stuck in MPI\", 12); for (;;) pause(); }";
    let library = changed_mpich("libmpich.so.12", source);
    let mut first = start(&network, &[0, 1], 0, &[("BURN_DDP_MPI_LIBRARY", &library)]);
    let second = start(&network, &[0, 1], 1, &[("BURN_DDP_MPI_LIBRARY", "libmpich.so.12")]);
    first.wait_for("stuck in MPI");
    drop(second);
    assert_mentions(first.finish().succeeded(), &["rank 1 died"]);
}

/// MPICH's own way out of a connection that breaks under a transfer, which also tells its peers to exit.
#[test]
#[ignore = "needs both MPICHs, and network namespaces"]
fn an_error_that_is_fatal_to_mpich_ends_no_process() {
    if is_rank() {
        return sum_until_a_fault();
    }
    let network = Network::new(2);
    let source =
        "int MPI_Iallreduce(long a, long b, int c, int d, int e, int comm) { MPI_Abort(comm, 143); }";
    for mpich in [&pips_library("libmpi.so.12"), "libmpich.so.12"] {
        let failing = changed_mpich(mpich, source);
        let start = |rank, library| start(&network, &[0, 1], rank, &[("BURN_DDP_MPI_LIBRARY", library)]);
        for rank in [start(0, mpich), start(1, &failing)] {
            assert_mentions(rank.finish().succeeded(), &["rank 1", "MPI gave up"]);
        }
    }
}

#[test]
#[ignore = "needs MPICH and network namespaces"]
fn an_abort_outside_mpi_still_ends_the_process() {
    if is_rank() {
        let _group = GroupConfig::new().with_transport(Transport::Mpi).init().unwrap();
        signal_self(Signal::ABORT);
        return std::thread::sleep(std::time::Duration::from_secs(10));
    }
    let network = Network::new(1);
    let no_core = ["sh", "-c", "ulimit -c 0 && exec \"$0\" \"$@\""];
    let ended = Running::start(this_test_under(network.rank(&[0], 0).args(no_core))).finish();
    assert_eq!(ended.status.signal(), Some(Signal::ABORT.as_raw()), "{}", ended.output);
}

fn pips_library(name: &str) -> String {
    let mut files = burn_ddp_common::python::prefixes().map(|prefix| prefix.join("lib").join(name));
    files.find(|file| file.exists()).expect("`pip install mpich` has been run").display().to_string()
}

/// A library that is `mpich`, except for the functions in `source`.
fn changed_mpich(mpich: &str, source: &str) -> String {
    const HEADERS: &str = "#include <stdlib.h>\n#include <unistd.h>
        int MPI_Abort(int, int), PMPI_Init_thread(long, long, int, long);\n";
    std::fs::write(scratch().join("changed.c"), format!("{HEADERS}{source}")).unwrap();
    let (folder, file) = mpich.rsplit_once('/').unwrap_or((".", mpich));
    let mut cc = Command::new("cc");
    cc.args("-w -shared -fPIC changed.c -o changed.so -Wl,--no-as-needed".split(' '));
    cc.args([format!("-L{folder}"), format!("-Wl,-rpath,{folder}"), format!("-l:{file}")]);
    Running::start(cc.current_dir(scratch())).finish().succeeded();
    scratch().join("changed.so").display().to_string()
}

#[test]
#[ignore = "needs MPICH and network namespaces"]
fn a_sum_crosses_the_cable_once_for_each_machine_and_in_its_own_precision() {
    const LEN: usize = 1 << 21;
    if is_rank() {
        let group = GroupConfig::new().init().unwrap();
        sum(&group, LEN, DType::F32).unwrap();
        return sum(&group, LEN, DType::BF16).unwrap();
    }
    let network = Network::new(2);
    let nodes = [0, 0, 0, 1, 1, 1];
    let ranks = Vec::from_iter((0..6).map(|rank| start(&network, &nodes, rank, &[])));
    ranks.into_iter().for_each(|rank| drop(rank.finish().succeeded()));
    let share = network.bytes_sent(1) as f64 / (LEN * (4 + 2)) as f64;
    assert!((1.0..1.05).contains(&share), "{share}");
}

#[test]
#[ignore = "needs MPICH and network namespaces"]
fn mpi_leaves_the_variables_and_all_signals_but_abort_as_they_were() {
    let caught =
        || u32::from_str_radix(&burn_ddp_common::proc::status("self", "SigCgt").unwrap()[8..], 16).unwrap();
    ranks_on(&[0, 1], || {
        let before = (caught(), BTreeMap::from_iter(std::env::vars()));
        let _group = GroupConfig::new().init().unwrap();
        assert_eq!(caught(), before.0 | 1 << (Signal::ABORT.as_raw() - 1));
        let mut changed = std::env::vars().filter(|(name, value)| before.1.get(name) != Some(value));
        assert_eq!(
            changed.find(|(name, _)| ["PMI", "MPIR", "FI_", "UCX"].iter().any(|ours| name.starts_with(ours))),
            None
        );
    });
}

#[test]
#[ignore = "needs both MPICHs, and network namespaces"]
fn a_machine_without_mpi_or_with_another_is_named_on_all_with_the_cure() {
    if is_rank() {
        let transport = std::env::var("TRANSPORT").map_or(Transport::Auto, |name| name.parse().unwrap());
        return println!("{}", GroupConfig::new().with_transport(transport).init().unwrap_err());
    }
    let network = Network::new(2);
    let errors = |first: &[(&str, &str)], second: &[(&str, &str)], words: &[&str]| {
        for rank in [start(&network, &[0, 1], 0, first), start(&network, &[0, 1], 1, second)] {
            assert_mentions(rank.finish().succeeded(), words);
        }
    };
    let library = |file| [("BURN_DDP_MPI_LIBRARY", file)];
    errors(&[], &library("absent.so"), &["rank 1", "BURN_DDP_MPI_LIBRARY is absent.so"]);
    errors(&[], &library("libm.so.6"), &["rank 1", "it has no MPI_"]);
    errors(&[], &library("libmpi.so.40"), &["rank 1", "Open MPI", "`mpirun`"]);
    errors(&[], &library("libmpich.so.12"), &["rank 0 has MPICH 5", "rank 1 has MPICH 4", "the same MPI"]);
    let standard = pips_library("libmpi_abi.so.1");
    errors(&[], &library(&standard), &["rank 1", &standard, "binary interface", "`libmpi` instead"]);
    // A build that speaks only PMIx finds no launcher, and starts alone.
    let source = "int MPI_Init_thread(long a, long b, int c, long d) {
        unsetenv(\"PMI_FD\");
        return PMPI_Init_thread(a, b, c, d);
    }";
    let alone = changed_mpich("libmpich.so.12", source);
    errors(&library(&alone), &library(&alone), &["as rank 0 of 1", "PMIx", "`pip install mpich`"]);
    let shm = [("TRANSPORT", "shm")];
    errors(&shm, &shm, &["rank 1 on node1", "leave `transport` unset"]);

    // This machine has no Python, and an empty file in the place of the system's MPICH.
    let hide = "mount --bind /dev/null $(realpath /usr/lib/*/libmpich.so.12) && PATH= exec \"$0\" \"$@\"";
    let bare = Running::start(this_test_under(network.rank(&[0, 1], 1).args(["sh", "-c", hide])));
    for rank in [start(&network, &[0, 1], 0, &[]), bare] {
        assert_mentions(rank.finish().succeeded(), &["rank 1", "`pip install mpich`"]);
    }
}
