//! Compiles the Rust blocks of the README and the docs, and runs none.
//!
//! A block may use the variables of [`Scope`], and the types and functions here, as if its program had made them.
#![allow(unused, clippy::all, reason = "a block shows a few lines of a program")]

use std::borrow::Borrow;
use std::io;
use std::path::PathBuf;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::LrScheduler;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::{Lora, ParamGroup};
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamWConfig, MuonConfig};
use burn::prelude::*;
use burn_ddp::*;

include!(concat!(env!("OUT_DIR"), "/blocks.rs"));

/// `scope.txt` lists these fields again, to bind them in each block.
struct Scope {
    group: Group,
    device: Device,
    world_size: usize,
    config: DdpConfig,
    dataset: InMemDataset<Vec<i32>>,
    files: SafetensorsConfig,
    model: Net,
    optimizer: Optimizer,
    replica: Replica<Net>,
    run: Run<'static>,
    lr: LrScaling,
    schedule: Extra<LrScaling>,
    loader: ShardedLoader<Vec<i32>, Batch>,
    test_loader: ShardedLoader<Vec<i32>, Batch>,
    batcher: Pad,
    paths: Vec<PathBuf>,
    own_batches: Vec<Batch>,
    batch: Batch,
    loss: Tensor<1>,
    batch_size: usize,
    budget_bytes: usize,
    epochs: u64,
    seed: u64,
}

#[derive(Module, Debug)]
struct Net {
    blocks: Vec<Linear>,
}

impl Net {
    fn new(device: &Device) -> Self {
        Self { blocks: vec![LinearConfig::new(4, 4).init(device)] }
    }

    fn forward(&self, images: Tensor<2>) -> Tensor<2> {
        self.blocks[0].forward(images)
    }

    fn loss(&self, batch: impl Borrow<Batch>) -> Tensor<1> {
        self.forward(batch.borrow().images.clone()).mean()
    }
}

struct Batch {
    images: Tensor<2>,
    labels: Tensor<1, Int>,
}

impl Batch {
    fn len(&self) -> usize {
        self.labels.dims()[0]
    }
}

struct Pad;

impl Batcher<Vec<i32>, Batch> for Pad {
    fn batch(&self, _: Vec<Vec<i32>>, _: &Device) -> Batch {
        the_programs_own()
    }
}

fn tokenize(_: &str) -> Vec<i32> {
    the_programs_own()
}

fn count_right(_: &Net, _: &ShardedLoader<Vec<i32>, Batch>) -> (usize, usize) {
    the_programs_own()
}

fn predict(_: &Net, _: &ShardedLoader<Vec<i32>, Batch>) -> Tensor<2> {
    the_programs_own()
}

fn score(_: &Net) -> f64 {
    the_programs_own()
}

fn loss_on_a_batch_of(_: usize) -> Tensor<1> {
    the_programs_own()
}

fn log(_: Option<StepReport>) {}

fn after_step(_: &mut Replica<Net>, _: StepReport, _: f64, _: usize) -> Result<(), DdpError> {
    the_programs_own()
}

fn the_programs_own<T>() -> T {
    unreachable!("no block is run")
}
