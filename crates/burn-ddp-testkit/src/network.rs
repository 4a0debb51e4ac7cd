//! Network namespaces that stand in for machines.

use std::process::Command;

use crate::Running;

/// Each has a virtual cable to a switch in the first, and to nothing else.
pub struct Network(Vec<String>);

fn ip(arguments: &str) {
    Running::start(Command::new("ip").args(arguments.split(' '))).finish().succeeded();
}

impl Network {
    /// The address of node 0.
    pub const FIRST: &str = "192.0.2.1";

    /// So many `nodes`, whose names have `test` in them.
    pub fn new(test: &str, nodes: usize) -> Self {
        let network =
            Self((0..nodes).map(|node| format!("burn-ddp-{test}-{}-{node}", std::process::id())).collect());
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
        network
    }

    /// A command that runs its arguments on `node`.
    pub fn on(&self, node: usize) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.0[node]]);
        command
    }

    /// Pulls the cable out of `node`.
    pub fn cut(&self, node: usize) {
        ip(&format!("-n {} link set cable down", self.0[node]));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.0.iter().for_each(|name| drop(Command::new("ip").args(["netns", "delete", name]).status()));
    }
}
