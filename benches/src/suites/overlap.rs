//! How much communication hides behind backward: over a simulated link, and projected to many ranks.

use anyhow::Result;

use super::{Bench, MLP};
use crate::pictures;
use crate::request::{Model, Request, Trainer, Work};
use crate::table::{Row, Samples, interleave};
use crate::timeline::Timeline;

/// The projection's network: a hop's latency in seconds, and bytes a second (200 Gbit/s).
const LATENCY: f64 = 5e-6;
const BANDWIDTH: f64 = 25e9;

impl Bench {
    /// What overlap saves of a step, as a share of the time that its buckets spend on the link.
    pub(super) fn overlap(&mut self) -> Result<()> {
        if self.ranks == 1 {
            return Ok(());
        }
        let mut job = self.contenders.ours(self.ranks, None)?;
        let backward = job.mean(Request::Backward { work: MLP })?;
        let link = Request::Link { speed: Some(job.mean(Request::Traffic { work: MLP })? / backward) };
        job.mean(link)?;
        let [with, without] = interleave(self.rounds, |turn| {
            job.mean(self.step(MLP, [Trainer::Parallel, Trainer::NoOverlap][turn])).map(Some)
        })?;
        let saved = Samples(without.0.iter().zip(&with.0).map(|(without, with)| without - with).collect());
        let row = Row::cost(&saved, &backward.into()).at_least(self.cpu_target(0.75));
        self.table
            .add("overlap/mlp", row.note(Some("simulated link")).note(self.contenders.sharing(self.ranks)));
        drop(job);
        pictures::overlap(&self.out.join("overlap.svg"), &self.timeline(MLP, "slow-link", Some(link))?)
    }

    fn timeline(&self, work: Work, name: &str, link: Option<Request>) -> Result<Timeline> {
        let folder = self.out.join(format!("trace-{name}"));
        let ranks = if self.contenders.on_gpus {
            self.ranks.min(self.contenders.gpus.len())
        } else {
            self.ranks.max(2)
        };
        let mut job = self.contenders.ours(ranks, Some(&folder))?;
        link.into_iter()
            .chain([self.step(work, Trainer::Parallel)])
            .try_for_each(|request| job.mean(request).map(drop))?;
        drop(job);
        Timeline::of_last_step(&folder.join("trace-rank-0.json"))
    }

    /// Not a measurement: a ring all-reduce of each bucket, from the moment it was measured to be ready.
    pub(super) fn projection(&mut self) -> Result<()> {
        let work = if self.contenders.on_gpus { Work { model: Model::Gpt, batch: 16 } } else { MLP };
        let timeline = self.timeline(work, &work.name(), None)?;
        let free = timeline.step_seconds(|_| 0.0);
        for ranks in [8.0, 64.0, 256.0, 1024.0] {
            let step =
                timeline.step_seconds(|bytes| 2.0 * (ranks - 1.0) * (LATENCY + bytes / ranks / BANDWIDTH));
            let row = Row::speedup(&step.into(), &free.into())
                .note(Some("a model, not a measurement: ring, 5 µs a hop, 25 GB/s"));
            self.table.add(format!("model/{}/{ranks}", work.name()), row);
        }
        Ok(())
    }
}
