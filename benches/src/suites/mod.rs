//! The comparisons. `docs/performance.md` defines each row.

mod collectives;
mod gpu;
mod memory;
mod overlap;
mod training;

use std::path::PathBuf;

use crate::contenders::Contenders;
use crate::request::{Model, Request, Trainer, Work};
use crate::table::Table;

pub struct Bench {
    pub contenders: Contenders,
    pub ranks: usize,
    pub rounds: usize,
    pub out: PathBuf,
    pub table: Table,
}

const MLP: Work = Work { model: Model::Mlp, batch: 64 };

impl Bench {
    /// The CPU's targets are for two ranks.
    fn cpu_target(&self, target: f64) -> Option<f64> {
        (!self.contenders.on_gpus && self.ranks == 2).then_some(target)
    }

    fn resnet20(&self) -> Work {
        Work { model: Model::Resnet20, batch: if self.contenders.on_gpus { 128 } else { 32 } }
    }

    fn step(&self, work: Work, trainer: Trainer) -> Request {
        let count = match work.model {
            _ if self.contenders.on_gpus => 20,
            Model::Resnet20 => 1,
            _ => 3,
        };
        Request::Step { work, trainer, count }
    }
}
