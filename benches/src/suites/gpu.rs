//! The training rows that only GPUs have.

use anyhow::Result;

use super::Bench;
use crate::contenders::NO_TORCH;
use crate::request::{Model, Trainer, Work};
use crate::table::{Row, interleave};

const RESNET18: Work = Work { model: Model::Resnet18, batch: 128 };

impl Bench {
    pub(super) fn on_gpus(&mut self) -> Result<()> {
        for work in [self.resnet20(), RESNET18, Work { model: Model::Gpt, batch: 16 }] {
            self.one_gpu(work)?;
        }
        self.cost_of_sync()?;
        let gpus = self.contenders.gpus.len().min(self.ranks);
        if gpus > 1 { self.built_in(gpus) } else { Ok(()) }
    }

    /// One rank, with buckets, NCCL and the default checks all on.
    fn one_gpu(&mut self, work: Work) -> Result<()> {
        let (mut ours, mut torch) = (self.contenders.ours(1, None)?, self.contenders.torch(1)?);
        let trainers = [Trainer::Plain, Trainer::Parallel, Trainer::Bf16, Trainer::Parallel, Trainer::Bf16];
        let [plain, full, half, torch_full, torch_half] = interleave(self.rounds, |turn| {
            let job = if turn < 3 { Some(&mut ours) } else { torch.as_mut() };
            job.map(|job| job.mean(self.step(work, trainers[turn]))).transpose()
        })?;
        self.table.add(format!("overhead/{}", work.name()), Row::cost(&full, &plain).at_most(1.0));
        for (precision, ours, theirs) in [("f32", full, torch_full), ("bf16", half, torch_half)] {
            let row = Row::speedup(&ours, &theirs).at_least((work.model == Model::Resnet20).then_some(1.0));
            self.table.add(format!("pytorch/{}/{precision}", work.name()), row.or_skipped(NO_TORCH));
        }
        Ok(())
    }

    /// Our step without sync is an accumulation, which has no update, so this errs against us.
    fn cost_of_sync(&mut self) -> Result<()> {
        let mut jobs = [Some(self.contenders.ours(self.ranks, None)?), self.contenders.torch(self.ranks)?];
        let [with, without, torch_with, torch_without] = interleave(self.rounds, |turn| {
            let request = self.step(RESNET18, [Trainer::Parallel, Trainer::NoSync][turn % 2]);
            jobs[turn / 2].as_mut().map(|job| job.mean(request)).transpose()
        })?;
        let theirs = Row::cost(&torch_with, &torch_without).ratio();
        let row = Row::cost(&with, &without).at_most(theirs).with("pytorch_ratio", theirs);
        self.table.add("sync/resnet18", row.note(self.contenders.sharing(self.ranks)));
        Ok(())
    }

    /// Burn's strategy sets itself up once in a process, so each of its turns has a new one.
    fn built_in(&mut self, gpus: usize) -> Result<()> {
        let mut ours = self.contenders.ours(gpus, None)?;
        let [own, theirs] = interleave(self.rounds.min(3), |turn| match turn {
            0 => ours.mean(self.step(RESNET18, Trainer::Parallel)).map(Some),
            _ => {
                let answer = self.contenders.ours(1, None)?.mean(self.step(RESNET18, Trainer::BuiltIn(gpus)));
                Ok(answer.inspect_err(|error| eprintln!("{error:#}")).ok())
            }
        })?;
        self.table
            .add("burn-built-in/resnet18", Row::speedup(&own, &theirs).or_skipped("Burn's strategy failed"));
        Ok(())
    }
}
