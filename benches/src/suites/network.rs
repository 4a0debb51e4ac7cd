//! Two machines on a link of a given speed. They are network namespaces, so every row is a simulation.

use anyhow::{Context, Result, ensure};
use burn_ddp_testkit::Network;

use super::{Bench, CPU_MODELS, MLP};
use crate::contenders::NO_TORCH;
use crate::request::{Request, Trainer, Work};
use crate::table::{Row, interleave};

const SIMULATION: Option<&str> = Some("simulation: network namespaces");
const GIGABIT: u64 = 1_000_000_000;
const BYTES: usize = 25 << 20;

impl Bench {
    pub fn network(&mut self) -> Result<()> {
        ensure!(!self.contenders.on_gpus, "the network's rows are for CPUs: pass --device cpu");
        let probe = std::process::Command::new("unshare").args(["--net", "tc", "qdisc", "show"]).output();
        probe
            .ok()
            .filter(|output| output.status.success())
            .context("network namespaces need root, and iproute2")?;
        self.rows("network/allreduce", Self::all_reduce_on_a_link)?;
        self.rows("network/bytes", Self::bytes_on_a_link)?;
        self.rows("network/resnet18", Self::resnet18_on_a_link)?;
        self.rows("network/power-sgd", Self::power_sgd_on_a_link)
    }

    fn all_reduce_on_a_link(&mut self) -> Result<()> {
        let network = link(GIGABIT);
        let mut ours = self.contenders.ours_on(&network, &[0, 1])?;
        let mut torch = self.contenders.torch_on(&network, &[0, 1])?;
        let request = Request::AllReduce { bytes: BYTES, count: 3 };
        let [own, by_gloo] = interleave(self.rounds, |turn| match turn {
            0 => ours.mean(request).map(Some),
            _ => torch.as_mut().map(|torch| torch.mean(request)).transpose(),
        })?;
        // Each machine sends the whole tensor's bytes once.
        let at_line_rate = (8 * BYTES) as f64 / GIGABIT as f64;
        self.table.add(
            "network/allreduce/line",
            Row::speedup(&own, &at_line_rate.into()).at_least(0.9).note(SIMULATION),
        );
        let row = Row::speedup(&own, &by_gloo).at_least(1.0).or_skipped(NO_TORCH);
        self.table.add("network/allreduce/gloo", row.note(SIMULATION));
        Ok(())
    }

    fn bytes_on_a_link(&mut self) -> Result<()> {
        let sent = |nodes: &[usize]| -> Result<f64> {
            let network = link(GIGABIT);
            let mut job = self.contenders.ours_on(&network, nodes)?;
            let request = Request::AllReduce { bytes: BYTES, count: 1 };
            let total = || network.bytes_sent(0) + network.bytes_sent(1);
            job.mean(request)?;
            let before = total();
            job.mean(request)?;
            Ok((total() - before) as f64)
        };
        let row = Row::share("bytes", &sent(&[0, 0, 0, 1, 1, 1])?.into(), &sent(&[0, 1])?.into());
        self.table.add("network/bytes", row.at_most(1.05).note(SIMULATION));
        Ok(())
    }

    /// PyTorch takes turns with both layouts of images, and the faster one counts.
    fn resnet18_on_a_link(&mut self) -> Result<()> {
        let network = link(GIGABIT);
        let ours = self.contenders.ours_on(&network, &[0, 1])?;
        let row = self.race(CPU_MODELS[1].0, ours, self.contenders.torch_on(&network, &[0, 1])?)?;
        self.table.add("network/resnet18", row.at_least(1.2).note(SIMULATION));
        Ok(())
    }

    fn power_sgd_on_a_link(&mut self) -> Result<()> {
        let network = link(GIGABIT / 10);
        let mut ours = self.contenders.ours_on(&network, &[0, 1])?;
        let mut torch = self.contenders.torch_on(&network, &[0, 1])?;
        let step = |work: Work, trainer, count| Request::Step { work, trainer, count };
        let compressed = step(MLP, Trainer::PowerSgd, 5);
        let [own, whole, by_hook] = interleave(self.rounds, |turn| match turn {
            0 => ours.mean(compressed).map(Some),
            1 => ours.mean(step(MLP, Trainer::Parallel, 1)).map(Some),
            _ => torch.as_mut().map(|torch| torch.mean(compressed)).transpose(),
        })?;
        self.table.add(
            "network/power-sgd/uncompressed",
            Row::speedup(&own, &whole).at_least(10.0).note(SIMULATION),
        );
        let row = Row::speedup(&own, &by_hook).at_least(1.0).or_skipped(NO_TORCH);
        self.table.add("network/power-sgd/pytorch", row.note(SIMULATION));
        Ok(())
    }
}

fn link(bits_per_second: u64) -> Network {
    let network = Network::new(2);
    network.limit(bits_per_second);
    network
}
