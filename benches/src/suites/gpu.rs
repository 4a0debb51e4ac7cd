//! The training rows that only GPUs have.

use anyhow::Result;

use super::Bench;
use crate::contenders::NO_TORCH;
use crate::job::Job;
use crate::request::{Model, Trainer, Work};
use crate::table::{Row, interleave};

pub(super) const RESNET20: Work = Work { model: Model::Resnet20, batch: 128 };
pub(super) const RESNET18: Work = Work { model: Model::Resnet18, batch: 128 };
pub(super) const GPT: Work = Work { model: Model::Gpt, batch: 16 };
const LLAMA: Work = Work { model: Model::Llama(2048), batch: 8 };

impl Bench {
    pub(super) fn on_gpus(&mut self) -> Result<()> {
        // Starting a job takes longer than measuring a model, so these two serve them all.
        let mut jobs = None;
        for work in [RESNET20, RESNET18, GPT, LLAMA] {
            if ["overhead", "pytorch"].iter().any(|row| self.wants(&format!("{row}/{}", work.name()))) {
                let jobs = match &mut jobs {
                    Some(jobs) => jobs,
                    None => jobs.insert([Some(self.contenders.ours(1, None)?), self.contenders.torch(1)?]),
                };
                self.one_gpu(work, jobs)?;
            }
        }
        drop(jobs);
        for work in [RESNET20, RESNET18, GPT, LLAMA] {
            self.rows(&format!("pytorch/{}/compiled", work.name()), |bench| {
                bench.compiled("compiled", work, 1, [Trainer::Bf16, Trainer::CompiledBf16])
            })?;
        }
        for work in [RESNET20, RESNET18, GPT] {
            self.rows(&format!("pytorch/{}/graphs", work.name()), |bench| {
                bench.compiled("graphs", work, 1, [Trainer::ReplayedBf16; 2])
            })?;
            self.rows(&format!("layers/{}", work.name()), |bench| bench.against_burn_on_a_gpu(work))?;
        }
        self.rows("sync/resnet18", Self::cost_of_sync)?;
        let gpus = self.contenders.gpus.len().min(self.ranks);
        if gpus > 1 { self.rows("burn-built-in/resnet18", |bench| bench.built_in(gpus)) } else { Ok(()) }
    }

    /// One rank with its defaults: buckets, NCCL, the checks, and the kernels that the GPU's trial chose.
    /// PyTorch takes turns with both layouts of images, and the faster one counts.
    ///
    /// Each turn compiles kernels, so only those of the wanted rows are taken.
    fn one_gpu(&mut self, work: Work, jobs: &mut [Option<Job>; 2]) -> Result<()> {
        let name = work.name();
        let wants = |kind: &str| self.wants(&format!("pytorch/{name}/{kind}"));
        let has_overhead = work != LLAMA && self.wants(&format!("overhead/{name}"));
        let has_full = work != LLAMA && wants("f32");
        let has_half = wants("bf16");
        let has_replay = work != LLAMA && wants("replay");
        let has_images = [RESNET20, RESNET18].contains(&work);
        let turns = [
            (has_full || has_overhead, 0, Trainer::Parallel),
            (has_overhead, 0, Trainer::Plain),
            (has_half, 0, Trainer::Bf16),
            (has_replay, 0, Trainer::Replayed),
            (has_full || has_replay, 1, Trainer::Parallel),
            ((has_full || has_replay) && has_images, 1, Trainer::ChannelsLast),
            (has_half, 1, Trainer::Bf16),
        ];
        let [full, plain, half, replayed, torch_first, torch_last, torch_half] =
            interleave(self.rounds, |turn| {
                let (true, job, trainer) = turns[turn] else { return Ok(None) };
                jobs[job].as_mut().map(|job| job.mean(self.step(work, trainer))).transpose()
            })?;
        let torch_full = if torch_last.median() < torch_first.median() { torch_last } else { torch_first };
        if has_overhead {
            self.table.add(format!("overhead/{name}"), Row::cost(&full, &plain).at_most(1.0));
        }
        let rows = [
            (has_full, "f32", full, &torch_full, 1.2),
            (has_half, "bf16", half, &torch_half, 1.2),
            (has_replay, "replay", replayed, &torch_full, 2.0),
        ];
        for (_, kind, ours, theirs, target) in rows.into_iter().filter(|(is_wanted, ..)| *is_wanted) {
            let row = Row::speedup(&ours, theirs).at_least(target).or_skipped(NO_TORCH);
            self.table.add(format!("pytorch/{name}/{kind}"), row);
        }
        Ok(())
    }

    /// Burn's operations take minutes to compile and tune.
    fn against_burn_on_a_gpu(&mut self, work: Work) -> Result<()> {
        let mut jobs =
            [self.contenders.ours(1, None)?, self.contenders.ours_with(1, &[("BURN_DDP_LAYERS", "burn")])?];
        let [fused, burns] =
            interleave(self.rounds, |turn| jobs[turn].mean(self.step(work, Trainer::Parallel)).map(Some))?;
        let row = Row::speedup(&fused, &burns).note(Some("against Burn's operations"));
        self.table.add(format!("layers/{}", work.name()), row);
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
