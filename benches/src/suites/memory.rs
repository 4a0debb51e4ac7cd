//! The worst rank's peak memory at each stage, against the stage's formula.

use anyhow::Result;
use burn_ddp::Sharding;

use super::Bench;
use crate::request::{Model, Request, Work};
use crate::table::Row;
use crate::worker::parameter_count;

const TWO_BUCKETS: f64 = (50 << 20) as f64;

impl Bench {
    pub fn memory(&mut self, ranks: usize) -> Result<()> {
        let work = Work { model: Model::ShortGpt, batch: 1 };
        let (p, n) = (parameter_count(work) as f64, ranks as f64);
        let stages = [
            ("none", Sharding::None, 16.0 * p),
            ("optimizer", Sharding::Optimizer, 8.0 * p + 8.0 * p / n),
            ("gradients", Sharding::Gradients, 4.0 * p + 12.0 * p / n),
            ("parameters", Sharding::Parameters, 16.0 * p / n),
        ];
        for (stage, sharding, formula) in stages {
            let peak = self.contenders.ours(ranks, None)?.max(Request::Memory { work, sharding })?;
            let row = Row::share("bytes", &peak.into(), &(formula + TWO_BUCKETS).into());
            self.table.add(format!("memory/{stage}"), row.at_most((!self.contenders.on_gpus).then_some(1.2)));
        }
        Ok(())
    }
}
