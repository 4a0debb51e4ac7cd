//! What a job exposes, and jobs across machines. Network namespaces stand in for the machines.
#![cfg(target_os = "linux")]

use std::os::unix::fs::PermissionsExt;

use burn_ddp_allreduce::GroupConfig;
use burn_ddp_testkit::{Network, Running, assert_mentions, ranks, this_test_under};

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

/// Runs this test as the one rank of a node, behind the words of `wrapper`.
fn start(network: &Network, node: usize, wrapper: &[&str], secret: &str) -> Running {
    let mut command = network.on(node);
    command.envs([
        ("WORLD_SIZE", "2"),
        ("LOCAL_RANK", "0"),
        ("LOCAL_WORLD_SIZE", "1"),
        ("RANK", &node.to_string()),
    ]);
    command.envs([("MASTER_ADDR", Network::FIRST), ("MASTER_PORT", "29500"), ("BURN_DDP_SECRET", secret)]);
    Running::start(this_test_under(command.args(wrapper)))
}

#[test]
#[ignore = "needs network namespaces"]
fn across_namespaces_only_the_secret_admits_and_a_cut_cable_is_named() {
    if std::env::var_os("RANK").is_some() {
        let error = GroupConfig::new().with_heartbeat_timeout(3.0).init().and_then(|group| {
            println!("met {:?}", group.exchange(&group.rank())?);
            std::iter::repeat_with(|| group.barrier()).find(Result::is_err).unwrap()
        });
        return println!("{}", error.unwrap_err());
    }
    let network = Network::new("cut", 2);
    let mut first = start(&network, 0, &[], "ours");
    assert_mentions(start(&network, 1, &[], "another").finish().output, &["secret"]);
    let mut second = start(&network, 1, &[], "ours");
    first.wait_for("met [0, 1]");
    second.wait_for("met [0, 1]");
    network.cut(1);
    assert_mentions(first.finish().succeeded(), &["rank 1 has been silent"]);
    assert_mentions(second.finish().succeeded(), &["rank 0 has been silent"]);
}

#[test]
#[ignore = "needs network namespaces"]
fn a_job_that_spans_machines_without_nccl_or_mpi_is_told_what_to_enable() {
    if std::env::var_os("RANK").is_some() {
        let config = GroupConfig::new().with_transport(burn_ddp_allreduce::Transport::Shm);
        return println!("{}", config.init().unwrap_err());
    }
    let network = Network::new("span", 2);
    let elsewhere = ["unshare", "--uts", "sh", "-c", "hostname elsewhere && exec \"$0\" \"$@\""];
    for rank in [start(&network, 0, &[], "ours"), start(&network, 1, &elsewhere, "ours")] {
        assert_mentions(rank.finish().succeeded(), &["rank 1 on elsewhere", "`cuda`", "`mpi`"]);
    }
}
