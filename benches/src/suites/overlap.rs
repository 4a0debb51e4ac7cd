//! How much communication hides behind backward: over a simulated link, and projected to many ranks.

use anyhow::Result;

use super::{Bench, MLP};
use crate::job::Job;
use crate::pictures;
use crate::request::{Model, Request, Trainer, Work};
use crate::table::{Row, Samples};
use crate::timeline::Timeline;

/// The projection's network: a hop's latency in seconds, and bytes a second (200 Gbit/s).
const LATENCY: f64 = 5e-6;
const BANDWIDTH: f64 = 25e9;

impl Bench {
    /// The share of its time on the link during which compute did not wait for it, from the trace.
    pub(super) fn overlap(&mut self) -> Result<()> {
        if self.ranks == 1 {
            return Ok(());
        }
        let rounds = self.rounds;
        let step = self.step(MLP, Trainer::Parallel);
        let mut steps = self.traced("slow-link", self.ranks, |job| {
            let bytes = job.mean(Request::Traffic { work: MLP })?;
            // A machine's speed drifts, so the link is matched to backward anew in each round.
            (0..rounds).try_for_each(|_| {
                let speed = Some(bytes / job.mean(Request::Backward { work: MLP })?);
                job.mean(Request::Link { speed }).and_then(|_| job.mean(step)).map(drop)
            })
        })?;
        // The first steps ran on the real link, or were still learning the buckets' order.
        steps.drain(..steps.len().saturating_sub(4 * rounds));
        // The first of a round's four steps starts with the pause since the round before.
        let mut position = 0..;
        steps.retain(|_| position.next().is_some_and(|position| position % 4 > 0));
        let sent = |step: &Timeline| step.seconds_in("communication");
        let hidden = |step: &Timeline| sent(step) - step.seconds_in("waiting");
        steps.sort_by(|a, b| (hidden(a) / sent(a)).total_cmp(&(hidden(b) / sent(b))));
        let row = Row::cost(
            &Samples(steps.iter().map(hidden).collect()),
            &Samples(steps.iter().map(sent).collect()),
        );
        let row = row.at_least(self.cpu_target(0.75)).note(Some("simulated link"));
        self.table.add("overlap/mlp", row.note(self.contenders.sharing(self.ranks)));
        pictures::overlap(&self.out.join("overlap.svg"), &steps[steps.len() / 2])
    }

    /// Rank 0's steps in a job that does `work`.
    fn traced(
        &self,
        name: &str,
        ranks: usize,
        work: impl FnOnce(&mut Job) -> Result<()>,
    ) -> Result<Vec<Timeline>> {
        let folder = self.out.join(format!("trace-{name}"));
        work(&mut self.contenders.ours(ranks, Some(&folder))?)?;
        Timeline::steps(&folder.join("trace-rank-0.json"))
    }

    /// Not a measurement: a ring all-reduce of each bucket, from the moment it was measured to be ready,
    /// and the measured control plane, none of which is taken to overlap.
    pub(super) fn projection(&mut self) -> Result<()> {
        let work = if self.contenders.on_gpus { Work { model: Model::Gpt, batch: 16 } } else { MLP };
        let ranks = if self.contenders.on_gpus {
            self.ranks.min(self.contenders.gpus.len())
        } else {
            self.ranks.max(2)
        };
        let steps =
            self.traced(&work.name(), ranks, |job| job.mean(self.step(work, Trainer::Parallel)).map(drop))?;
        let timeline = &steps[steps.len() - 1];
        let free = timeline.step_seconds(|_| 0.0);
        // Between two ranks, a merge is one level of the tree, up and down.
        let mut pair = self.contenders.ours(2, None)?;
        let exchanges =
            pair.max(Request::Exchanges { work: Work { batch: 1, ..MLP }, trainer: Trainer::Parallel })?;
        let level = pair.mean(Request::MergeTime)? + 2.0 * LATENCY;
        for ranks in [8.0, 64.0, 256.0, 1024.0_f64] {
            let control = exchanges * ranks.log2() * level;
            let step = control
                + timeline.step_seconds(|bytes| 2.0 * (ranks - 1.0) * (LATENCY + bytes / ranks / BANDWIDTH));
            let row = Row::speedup(&step.into(), &free.into())
                .with("control_ms", 1e3 * control)
                .note(Some("a model, not a measurement: ring, 5 µs a hop, 25 GB/s"));
            self.table.add(format!("model/{}/{ranks}", work.name()), row);
        }
        Ok(())
    }
}
