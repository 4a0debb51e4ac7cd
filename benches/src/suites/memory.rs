//! The worst rank's peak memory: at each stage against the stage's formula, and against PyTorch's.

use anyhow::Result;
use burn_ddp::Sharding;

use super::{Bench, CPU_MODELS};
use crate::contenders::NO_TORCH;
use crate::request::{Model, Request, Work};
use crate::table::Row;
use crate::worker::parameter_count;

const TWO_BUCKETS: f64 = (50 << 20) as f64;
pub(super) const STAGES: [(&str, Sharding); 4] = [
    ("none", Sharding::None),
    ("optimizer", Sharding::Optimizer),
    ("gradients", Sharding::Gradients),
    ("parameters", Sharding::Parameters),
];

impl Bench {
    pub fn memory(&mut self, ranks: usize) -> Result<()> {
        self.stages(ranks)?;
        if !self.contenders.on_gpus {
            self.growth()?;
        }
        if self.wants("memory/load") || self.wants("memory/export") {
            self.files(ranks)?;
        }
        self.rows("memory/lora", Self::frozen_base)?;
        self.rows("memory/recompute", Self::recomputing)?;
        self.rows("memory/estimate", |bench| bench.estimates(ranks))
    }

    fn stages(&mut self, ranks: usize) -> Result<()> {
        let work = Work { model: Model::ShortGpt, batch: 1 };
        let p = parameter_count(work) as f64;
        let n = ranks as f64;
        let formulas = [16.0 * p, 8.0 * p + 8.0 * p / n, 4.0 * p + 12.0 * p / n, 16.0 * p / n];
        for ((stage, sharding), formula) in STAGES.into_iter().zip(formulas) {
            let name = format!("memory/{stage}");
            if !self.wants(&name) {
                continue;
            }
            let peak = self.contenders.ours(ranks, None)?.max(Request::Memory { work, sharding })?;
            let row = Row::share("bytes", &peak.into(), &(formula + TWO_BUCKETS).into());
            self.table.add(name, row.at_most((!self.contenders.on_gpus).then_some(1.2)));
        }
        Ok(())
    }

    /// PyTorch keeps its allocator's defaults here, which hold less than its fastest settings do.
    fn growth(&mut self) -> Result<()> {
        for (work, _) in CPU_MODELS {
            let name = format!("memory/{}/pytorch", work.name());
            if !self.wants(&name) {
                continue;
            }
            let ours = self.contenders.ours(self.ranks, None)?.max(Request::Growth { work })?;
            let torch = self.contenders.torch_with(self.ranks, &[])?;
            let theirs = torch.map(|mut job| job.max(Request::Growth { work })).transpose()?;
            let row = Row::share("bytes", &ours.into(), &theirs.unwrap_or(f64::NAN).into());
            self.table.add(name, row.at_most(1.0).or_skipped(NO_TORCH));
        }
        Ok(())
    }
}
