//! The comparisons. `docs/performance.md` defines each row.

mod collectives;
mod fine_tuning;
mod global_batch;
mod gpu;
mod launches;
mod layers;
mod memory;
mod network;
mod ordinary;
mod overlap;
mod pytorch;
mod scale;
mod training;
mod wgpu;

use std::path::PathBuf;

use anyhow::Result;

use crate::contenders::Contenders;
use crate::request::{Model, Request, Trainer, Work};
use crate::table::Table;

pub struct Bench {
    pub contenders: Contenders,
    pub ranks: usize,
    pub rounds: usize,
    pub out: PathBuf,
    /// The starts of the names of the rows to measure, or none for all.
    pub only: Vec<String>,
    pub table: Table,
}

const MLP: Work = Work { model: Model::Mlp, batch: 64 };

/// The models that are held against PyTorch on the CPU, each with the least speedup that we aim for.
const CPU_MODELS: [(Work, f64); 4] = [
    (Work { model: Model::Resnet20, batch: 32 }, 1.3),
    (Work { model: Model::Resnet18, batch: 32 }, 1.0),
    (Work { model: Model::Gpt, batch: 2 }, 1.1),
    (MLP, 1.0),
];

impl Bench {
    /// The CPU's targets are for two ranks.
    fn cpu_target(&self, target: f64) -> Option<f64> {
        (!self.contenders.on_gpus && self.ranks == 2).then_some(target)
    }

    /// Whether `--only` lets in any of the rows whose names start with `name`.
    fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|only| name.starts_with(only) || only.starts_with(name))
    }

    fn rows(&mut self, name: &str, measure: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.wants(name) { measure(self) } else { Ok(()) }
    }

    fn resnet20(&self) -> Work {
        if self.contenders.on_gpus { gpu::RESNET20 } else { CPU_MODELS[0].0 }
    }

    fn step(&self, work: Work, trainer: Trainer) -> Request {
        let count = match work.model {
            Model::Llama(_) if self.contenders.on_gpus => 5,
            _ if self.contenders.on_gpus => 20,
            Model::Resnet18 | Model::Gpt | Model::Llama(_) | Model::Chats => 1,
            Model::Ordinary(_) if work.batch > 32 => 1,
            _ => 3,
        };
        Request::Step { work, trainer, count }
    }
}
