//! A Llama: its step against FSDP2's and PEFT's, and its memory on the way in, through and out.

use anyhow::Result;
use burn_ddp::Sharding;

use super::Bench;
use super::memory::STAGES;
use crate::contenders::{NO_PEFT, NO_TORCH};
use crate::request::{Model, Request, Trainer, Work};
use crate::table::{Row, interleave};
use crate::worker::{estimate, tensor_bytes};

const CHATS: Work = Work { model: Model::Chats, batch: 2 };

impl Bench {
    pub(super) fn against_fsdp(&mut self) -> Result<()> {
        let mut ours = self.contenders.ours(self.ranks, None)?;
        let mut torch = self.contenders.torch(self.ranks)?;
        let request = self.step(Work { model: Model::Llama(256), batch: 2 }, Trainer::Sharded);
        let [own, theirs] = interleave(self.rounds, |turn| match turn {
            0 => ours.mean(request).map(Some),
            _ => torch.as_mut().map(|job| job.mean(request)).transpose(),
        })?;
        let row = Row::speedup(&own, &theirs).or_skipped(NO_TORCH).note(self.contenders.sharing(self.ranks));
        self.table.add("pytorch/llama/f32", row.at_least(self.cpu_target(1.1)));
        Ok(())
    }

    pub(super) fn against_peft(&mut self) -> Result<()> {
        let mut ours = self.contenders.ours(self.ranks, None)?;
        let mut peft = self.contenders.peft(self.ranks)?;
        // The example shards its base by default.
        let [own, sharded, theirs] = interleave(self.rounds, |turn| match turn {
            0 => ours.mean(self.step(CHATS, Trainer::Parallel)).map(Some),
            1 => ours.mean(self.step(CHATS, Trainer::Sharded)).map(Some),
            _ => peft.as_mut().map(|job| job.mean(self.step(CHATS, Trainer::Parallel))).transpose(),
        })?;
        let row =
            |own| Row::speedup(own, &theirs).or_skipped(NO_PEFT).note(self.contenders.sharing(self.ranks));
        let rows = [("", row(&own).at_least(self.cpu_target(1.3))), ("/sharded", row(&sharded))];
        rows.into_iter().for_each(|(name, row)| self.table.add(format!("pytorch/chats/lora{name}"), row));
        Ok(())
    }

    /// A base that stays in bf16, against one in f32 that is trained in the same way.
    pub(super) fn frozen_base(&mut self) -> Result<()> {
        self.contenders.ours(1, None)?.max(Request::Publish { work: CHATS })?;
        for (name, trainer) in
            [("f32", Trainer::Sharded), ("recompute", Trainer::Recomputed), ("bf16", Trainer::Bf16)]
        {
            let peak = |as_stored| {
                self.contenders.ours(1, None)?.max(Request::Adapting { work: CHATS, trainer, as_stored })
            };
            let row = Row::share("bytes", &peak(true)?.into(), &peak(false)?.into());
            self.table
                .add(format!("memory/lora/{name}"), row.at_most((!self.contenders.on_gpus).then_some(0.65)));
        }
        Ok(())
    }

    pub(super) fn files(&mut self, ranks: usize) -> Result<()> {
        let work = Work { model: Model::Llama(8), batch: 1 };
        self.contenders.ours(1, None)?.max(Request::Publish { work })?;
        let sizes = tensor_bytes(work);
        let ideal = sizes.iter().sum::<usize>() / ranks + sizes.iter().max().unwrap_or(&0);
        for (name, exports) in [("load", false), ("export", true)] {
            let growth = self.contenders.ours(ranks, None)?.max(Request::Files { work, exports })?;
            let row = Row::share("bytes", &growth.into(), &(ideal as f64).into());
            self.table.add(format!("memory/{name}"), row.at_most((!self.contenders.on_gpus).then_some(1.25)));
        }
        Ok(())
    }

    pub(super) fn recomputing(&mut self) -> Result<()> {
        let work = Work { model: Model::Llama(1024), batch: 1 };
        let trainers = [Trainer::Recomputed, Trainer::Sharded];
        let bytes = |trainer| self.contenders.ours(1, None)?.max(Request::Activations { work, trainer });
        let row = Row::share("bytes", &bytes(trainers[0])?.into(), &bytes(trainers[1])?.into());
        self.table.add("memory/recompute", row.at_most(0.3));
        let mut job = self.contenders.ours(self.ranks, None)?;
        let turn = |turn: usize| job.mean(self.step(work, trainers[turn])).map(Some);
        let [with, without] = interleave(self.rounds.min(5), turn)?;
        self.table.add("memory/recompute/time", Row::cost(&with, &without).at_most(1.4));
        Ok(())
    }

    pub(super) fn estimates(&mut self, ranks: usize) -> Result<()> {
        let stages = STAGES.map(|(name, sharding)| (format!("llama/{name}"), Model::Llama(8), sharding));
        let wide = ("distilgpt2/parameters".into(), Model::DistilGpt2, Sharding::Parameters);
        for (name, model, sharding) in stages.into_iter().chain([wide]) {
            let work = Work { model, batch: 1 };
            let peak = self.contenders.ours(ranks, None)?.max(Request::Accumulating { work, sharding })?;
            let row = Row::share("bytes", &(estimate(work, sharding, ranks)? as f64).into(), &peak.into());
            self.table.add(
                format!("memory/estimate/{name}"),
                row.within((!self.contenders.on_gpus).then_some(0.15)),
            );
        }
        Ok(())
    }
}
