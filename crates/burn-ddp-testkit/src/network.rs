//! Network namespaces that stand in for machines.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::Running;

/// Each has a virtual cable to a switch in the first, a host name and a `/dev/shm` of its own, and the same folders.
pub struct Network(Vec<String>);

fn ip(arguments: &str) {
    Running::start(Command::new("ip").args(arguments.split(' '))).finish().succeeded();
}

impl Network {
    /// The address of node 0.
    pub const FIRST: &str = "192.0.2.1";

    /// A network of this many `nodes`.
    pub fn new(nodes: usize) -> Self {
        static NETWORKS: AtomicUsize = AtomicUsize::new(0);
        let name = format!("burn-ddp-{}-{}", std::process::id(), NETWORKS.fetch_add(1, Relaxed));
        let network = Self((0..nodes).map(|node| format!("{name}-{node}")).collect());
        network.0.iter().for_each(|name| ip(&format!("netns add {name}")));
        let first = &network.0[0];
        ip(&format!("-n {first} link add cable type bridge"));
        for (node, name) in network.0.iter().enumerate() {
            if node > 0 {
                ip(&format!("-n {first} link add port{node} type veth peer name cable netns {name}"));
                ip(&format!("-n {first} link set port{node} master cable up"));
            }
            ip(&format!("-n {name} address add 192.0.2.{}/24 dev cable", node + 1));
            ["cable", "lo"].iter().for_each(|link| ip(&format!("-n {name} link set {link} up")));
        }
        // A link takes a moment to come up, and UCX does not start on one that is down.
        if nodes > 1 {
            crate::wait_until(|| (0..nodes).all(|node| network.read(node, "operstate") == "up"));
        }
        network
    }

    fn read(&self, node: usize, file: &str) -> String {
        let mut cat = Command::new("ip");
        cat.args(["netns", "exec", &self.0[node], "cat", &format!("/sys/class/net/cable/{file}")]);
        Running::start(&mut cat).finish().succeeded().trim().into()
    }

    /// How many bytes `node` has sent over its cable.
    pub fn bytes_sent(&self, node: usize) -> u64 {
        self.read(node, "statistics/tx_bytes").parse().expect("a count")
    }

    /// Lets each node send at most this many bits a second.
    pub fn limit(&self, bits_per_second: u64) {
        // The bucket holds 2 ms of traffic, and at least a few full frames.
        let burst = (bits_per_second / 4000).max(32 << 10);
        for name in &self.0 {
            ip(&format!(
                "netns exec {name} tc qdisc replace dev cable root tbf rate {bits_per_second}bit burst {burst} latency 20ms"
            ));
        }
    }

    /// A command that runs its arguments on `node`, as one of a job's ranks under no launcher. `nodes` has each
    /// rank's node.
    pub fn rank(&self, nodes: &[usize], rank: usize) -> Command {
        let mut command = self.on(nodes[rank]);
        let beside = nodes.iter().filter(|node| **node == nodes[rank]).count();
        for (name, number) in [("RANK", rank), ("WORLD_SIZE", nodes.len()), ("LOCAL_WORLD_SIZE", beside)] {
            command.env(name, number.to_string());
        }
        command.envs([("MASTER_ADDR", Self::FIRST), ("MASTER_PORT", "29500"), ("BURN_DDP_SECRET", "test")]);
        command.env("OMP_NUM_THREADS", "1");
        command
    }

    /// A command that runs its arguments on `node`.
    pub fn on(&self, node: usize) -> Command {
        let mut command = Command::new("ip");
        let apart = format!("hostname node{node} && mount -t tmpfs tmpfs /dev/shm && exec \"$0\" \"$@\"");
        command.args(["netns", "exec", &self.0[node], "unshare", "--uts", "--ipc", "sh", "-c", &apart]);
        command
    }

    /// Gives `node`, on which `command` runs its further arguments, a disk of its own at `folder`. The test sees that
    /// disk beside it, as `<folder>-<node>`.
    pub fn with_own_disk<'a>(command: &'a mut Command, node: usize, folder: &Path) -> &'a mut Command {
        let disk = format!("{}-{node}", folder.display());
        std::fs::create_dir_all(folder).and_then(|()| std::fs::create_dir_all(&disk)).expect("two folders");
        command.args(["sh", "-c", "mount --bind \"$0\" \"$1\" && shift && exec \"$@\"", &disk]).arg(folder)
    }

    /// Pulls the cable out of `node`.
    pub fn cut(&self, node: usize) {
        ip(&format!("-n {} link set cable down", self.0[node]));
    }

    /// Plugs it in again.
    pub fn mend(&self, node: usize) {
        ip(&format!("-n {} link set cable up", self.0[node]));
        crate::wait_until(|| self.read(node, "operstate") == "up");
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.0.iter().for_each(|name| drop(Command::new("ip").args(["netns", "delete", name]).status()));
    }
}
