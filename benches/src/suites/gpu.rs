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
            let names = ["overhead", "pytorch", "layers"].map(|row| format!("{row}/{}", work.name()));
            if names.iter().any(|name| self.wants(name)) {
                self.one_gpu(work)?;
            }
        }
        self.rows("sync/resnet18", Self::cost_of_sync)?;
        let gpus = self.contenders.gpus.len().min(self.ranks);
        if gpus > 1 { self.rows("burn-built-in/resnet18", |bench| bench.built_in(gpus)) } else { Ok(()) }
    }

    /// One rank, with buckets, NCCL and the default checks all on: by default, and with the CubeCL kernels.
    fn one_gpu(&mut self, work: Work) -> Result<()> {
        let fused = self.contenders.ours_with(1, &[("BURN_DDP_LAYERS", "fused")])?;
        let mut jobs = [Some(self.contenders.ours(1, None)?), Some(fused), self.contenders.torch(1)?];
        let turns = [
            (0, Trainer::Plain),
            (0, Trainer::Parallel),
            (0, Trainer::Bf16),
            (1, Trainer::Parallel),
            (1, Trainer::Bf16),
            (2, Trainer::ChannelsLast),
            (2, Trainer::Bf16),
        ];
        let [plain, full, half, fused_full, fused_half, torch_full, torch_half] =
            interleave(self.rounds, |turn| {
                let (job, trainer) = turns[turn];
                jobs[job].as_mut().map(|job| job.mean(self.step(work, trainer))).transpose()
            })?;
        let name = work.name();
        self.table.add(format!("overhead/{name}"), Row::cost(&full, &plain).at_most(1.0));
        for (precision, ours, fused, theirs) in
            [("f32", full, fused_full, torch_full), ("bf16", half, fused_half, torch_half)]
        {
            for (suffix, ours) in [("", &ours), ("/fused", &fused)] {
                let row = Row::speedup(ours, &theirs).at_least(1.0).or_skipped(NO_TORCH);
                self.table.add(format!("pytorch/{name}/{precision}{suffix}"), row);
            }
            let row = Row::speedup(&fused, &ours).note(Some("the CubeCL kernels against the default"));
            self.table.add(format!("layers/{name}/{precision}"), row);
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
