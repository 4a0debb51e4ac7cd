//! Whole steps on the CPU, against PyTorch DDP at its best.

use anyhow::Result;
use resnet_cifar::airbench::{GLOBAL_BATCH, MICRO_BATCH, WHITENING_SHARE};

use super::{Bench, CPU_MODELS};
use crate::contenders::{KEEP_FREED_MEMORY, NO_TORCH, Variable};
use crate::job::Job;
use crate::request::{Model, RecipeStep, Request, Trainer, Work};
use crate::table::{Row, Samples, interleave};

/// Keeps ATen, oneDNN and MKL from AVX-512.
const TORCH_AVX2: [Variable; 3] =
    [("ATEN_CPU_CAPABILITY", "avx2"), ("ONEDNN_MAX_CPU_ISA", "AVX2"), ("MKL_ENABLE_INSTRUCTIONS", "AVX2")];

impl Bench {
    pub(super) fn against_pytorch(&mut self) -> Result<()> {
        for (work, target) in CPU_MODELS {
            self.rows(&format!("pytorch/{}/f32", work.name()), |bench| {
                bench.eager(&work.name(), work, target)
            })?;
        }
        // No kernel was tuned on these.
        for (name, model, batch) in
            [("resnet56", Model::Resnet56, 20), ("resnet20-batch100", Model::Resnet20, 100)]
        {
            self.rows(&format!("pytorch/{name}/f32"), |bench| bench.eager(name, Work { model, batch }, 1.3))?;
        }
        if cfg!(target_arch = "x86_64") {
            self.rows("pytorch/resnet20/avx2", Self::avx2)?;
        }
        for (work, _) in CPU_MODELS {
            self.rows(&format!("pytorch/{}/compiled", work.name()), |bench| {
                bench.compiled("compiled", work, bench.ranks, [Trainer::Parallel, Trainer::Compiled])
            })?;
        }
        Ok(())
    }

    /// A run's mean step, of which some train the whitening layer and others do not. Each side takes turns in both
    /// precisions, and on the CPU PyTorch also with a micro-batch that suits the cache. A side's fastest counts.
    pub(super) fn fast_recipe(&mut self) -> Result<()> {
        let [batch, small] =
            if self.contenders.on_gpus { [GLOBAL_BATCH.div_ceil(self.ranks); 2] } else { [MICRO_BATCH, 125] };
        let mut jobs = [Some(self.contenders.ours(self.ranks, None)?), self.contenders.torch(self.ranks)?];
        let turns =
            [(0, batch, false), (0, batch, true), (1, small, false), (1, small, true), (1, batch, true)];
        let samples: [_; 5] = interleave(self.rounds, |turn| {
            let (side, batch, in_bf16) = turns[turn];
            let Some(job) = &mut jobs[side] else { return Ok(None) };
            let mut step =
                |trains_whitening| job.mean(Request::Recipe(RecipeStep { batch, in_bf16, trains_whitening }));
            Ok(Some(WHITENING_SHARE * step(true)? + (1.0 - WHITENING_SHARE) * step(false)?))
        })?;
        let [(own, ours), (other, theirs)] = [0, 1].map(|side| {
            let of_side = samples.iter().zip(turns).filter(|(_, turn)| turn.0 == side);
            let (samples, (_, batch, in_bf16)) = of_side
                .min_by(|one, other| one.0.median().total_cmp(&other.0.median()))
                .expect("it has turns");
            (samples, format!("{} at {batch}", if in_bf16 { "bf16" } else { "f32" }))
        });
        let row =
            Row::speedup(own, other).or_skipped(NO_TORCH).note(Some(&format!("{ours} against {theirs}")));
        self.table
            .add("recipe/fast", row.note(self.contenders.sharing(self.ranks)).at_least(self.cpu_target(1.1)));
        Ok(())
    }

    fn eager(&mut self, name: &str, work: Work, target: f64) -> Result<()> {
        let row =
            self.race(work, self.contenders.ours(self.ranks, None)?, self.contenders.torch(self.ranks)?)?;
        self.table.add(format!("pytorch/{name}/f32"), row.at_least(self.cpu_target(target)));
        Ok(())
    }

    fn avx2(&mut self) -> Result<()> {
        let ours = self.contenders.ours_with(self.ranks, &[("BURN_DDP_LAYERS", "avx2")])?;
        let torch =
            self.contenders.torch_with(self.ranks, &[&TORCH_AVX2[..], &KEEP_FREED_MEMORY].concat())?;
        let row = self.race(self.resnet20(), ours, torch)?;
        self.table.add("pytorch/resnet20/avx2", row.note(Some("both sides without AVX-512")));
        Ok(())
    }

    /// PyTorch takes turns with both layouts of images, and the faster one counts.
    pub(super) fn race(&self, work: Work, mut ours: Job, mut torch: Option<Job>) -> Result<Row> {
        let has_images = !matches!(work.model, Model::Gpt | Model::Mlp);
        let [own, first, last] = interleave(self.rounds, |turn| {
            let (job, trainer) = match turn {
                0 => (Some(&mut ours), Trainer::Parallel),
                1 => (torch.as_mut(), Trainer::Parallel),
                _ if has_images => (torch.as_mut(), Trainer::ChannelsLast),
                _ => return Ok(None),
            };
            job.map(|job| job.mean(self.step(work, trainer))).transpose()
        })?;
        let (best, layout) =
            if last.median() < first.median() { (last, Some("channels_last")) } else { (first, None) };
        Ok(Row::speedup(&own, &best)
            .or_skipped(NO_TORCH)
            .note(layout)
            .note(self.contenders.sharing(self.ranks)))
    }

    /// `trainers` are ours and PyTorch's.
    pub(super) fn compiled(
        &mut self,
        row: &str,
        work: Work,
        ranks: usize,
        trainers: [Trainer; 2],
    ) -> Result<()> {
        let mut ours = self.contenders.ours(ranks, None)?;
        let torch = self.contenders.torch(ranks)?;
        let request = self.step(work, trainers[1]);
        let reason = if torch.is_some() { "torch.compile failed" } else { NO_TORCH };
        // It needs a C++ compiler, which a box may lack.
        let mut torch = torch.and_then(|mut job| job.mean(request).ok().map(|_| job));
        let [own, theirs]: [Samples; 2] = interleave(self.rounds, |turn| match turn {
            0 => ours.mean(self.step(work, trainers[0])).map(Some),
            _ => torch.as_mut().map(|job| job.mean(request)).transpose(),
        })?;
        self.table
            .add(format!("pytorch/{}/{row}", work.name()), Row::speedup(&own, &theirs).or_skipped(reason));
        Ok(())
    }
}
