//! The rows on wgpu. PyTorch has no such device, so the peer is plain Burn on the same one.

use anyhow::Result;

use super::{Bench, CPU_MODELS, MLP};
use crate::job::Job;
use crate::request::{Request, Trainer, Work};
use crate::table::{Row, Samples, interleave};

const SHARED: &str = "ranks share a GPU: this is not scaling";

impl Bench {
    pub fn on_wgpu(&mut self) -> Result<()> {
        for work in [MLP, CPU_MODELS[0].0] {
            self.rows(&format!("overhead/{}", work.name()), |bench| bench.against_plain_burn(work, 1))?;
            if self.ranks > 1 {
                self.rows(&format!("scaling/{}", work.name()), |bench| {
                    bench.against_plain_burn(work, bench.ranks)
                })?;
            }
        }
        if self.ranks > 1 { self.rows("overlap/mlp", Self::hidden_link) } else { Ok(()) }
    }

    /// The plain processes are the job's own ranks, each training a model of its own.
    fn against_plain_burn(&mut self, work: Work, ranks: usize) -> Result<()> {
        let mut job = self.contenders.ours(ranks, None)?;
        let [plain, ours] = interleave(self.rounds, |turn| {
            job.mean(self.step(work, [Trainer::Plain, Trainer::Parallel][turn])).map(Some)
        })?;
        let (name, row) = match ranks {
            1 => ("overhead", Row::cost(&ours, &plain)),
            _ => ("scaling", Row::speedup(&ours, &plain).note(sharing(&mut job, ranks)?)),
        };
        self.table.add(format!("{name}/{}", work.name()), row);
        Ok(())
    }

    /// The share of a slow link's time that does not lengthen the step. The host runs ahead of a GPU, so the
    /// host's trace cannot tell that.
    fn hidden_link(&mut self) -> Result<()> {
        let mut job = self.contenders.ours(self.ranks, None)?;
        let step = self.step(MLP, Trainer::Parallel);
        let bytes = job.mean(Request::Traffic { work: MLP })?;
        let mut hidden = Vec::new();
        let mut sent = Vec::new();
        for _ in 0..self.rounds {
            // The link takes as long as backward does.
            let link = job.mean(Request::Backward { work: MLP })?;
            let mut step_at = |speed| job.mean(Request::Link { speed }).and_then(|_| job.mean(step));
            let added = step_at(Some(bytes / link))? - step_at(None)?;
            hidden.push(link - added);
            sent.push(link);
        }
        let row = Row::cost(&Samples(hidden), &Samples(sent)).note(Some("simulated link"));
        self.table.add("overlap/mlp", row.note(sharing(&mut job, self.ranks)?));
        Ok(())
    }
}

fn sharing(job: &mut Job, ranks: usize) -> Result<Option<&'static str>> {
    Ok((job.max(Request::Gpus)? < ranks as f64).then_some(SHARED))
}
