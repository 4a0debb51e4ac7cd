//! What a steady step of the real CUDA build asks of the driver, counted on the recorder. No kernel runs.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Bench;
use super::gpu::{GPT, RESNET18, RESNET20};
use crate::instructions;
use crate::job::Job;
use crate::recorder::{self, Calls, Recorder};
use crate::request::{Model, Request, Trainer, Work};

const LLAMA: Work = Work { model: Model::Llama(256), batch: 2 };
const LONG_LLAMA: Work = Work { model: Model::Llama(2048), batch: 8 };
/// In the names of the kernels and the calls that attention is made of, apart from cuBLASLt's products.
const ATTENTION: [&str; 4] = ["cudnn_attention", "masked_softmax", "move_heads", "clear_blind"];
/// Requests of so many steps. The first lets the pool settle, and the difference of the others is a steady step's.
const STEPS: [usize; 3] = [6, 2, 6];

/// One row, with its budgets for a step.
#[derive(Clone, Copy)]
struct Setting {
    name: &'static str,
    work: Work,
    trainer: Trainer,
    ranks: usize,
    /// Whether cuBLASLt and cuDNN serve.
    has_libraries: bool,
    arch: u32,
    launches: f64,
    /// Of those, attention's. Where it is fused there are two for each layer, at any length.
    attention_launches: Option<f64>,
    bytes_copied: f64,
    waits: f64,
    /// Summed over the step's kernels.
    bytes_spilled: u64,
}

/// A row in bf16 without fused attention may have a tenth more launches than in f32.
fn settings() -> Vec<Setting> {
    let deferred = |name, work, launches, bytes_copied| Setting {
        name,
        work,
        trainer: Trainer::Parallel,
        ranks: 1,
        has_libraries: true,
        arch: 90,
        launches,
        attention_launches: None,
        bytes_copied,
        // One for the verdict. CubeCL also waits once in 64 uploads, for those that are long done.
        waits: 1.75,
        bytes_spilled: 16,
    };
    let half =
        |name, own: Setting| Setting { name, trainer: Trainer::Bf16, launches: 1.1 * own.launches, ..own };
    // Without the libraries the products and convolutions are Burn's. Those that win on the recorder spill in bf16.
    let alone = |name, own: Setting, launches| Setting {
        name,
        has_libraries: false,
        arch: 80,
        launches,
        bytes_spilled: 128,
        ..own
    };
    let half_alone = |name, own: Setting| Setting { bytes_spilled: 16_000, ..half(name, own) };
    let fused = |name, own: Setting, launches, layers: f64| Setting {
        launches,
        attention_launches: Some(2.0 * layers),
        ..half(name, own)
    };
    let resnet20 = deferred("resnet20/f32", RESNET20, 220.0, 2e3);
    let resnet18 = deferred("resnet18/f32", RESNET18, 210.0, 2e3);
    let gpt = deferred("gpt/f32", GPT, 600.0, 8e3);
    let llama = deferred("llama/f32", LLAMA, 1500.0, 8e3);
    let resnet20_alone = alone("resnet20/cubecl/f32", resnet20, 350.0);
    let gpt_alone = alone("gpt/cubecl/f32", gpt, 750.0);
    vec![
        resnet20,
        half("resnet20/bf16", resnet20),
        Setting { name: "resnet20/plain", trainer: Trainer::Waiting, ranks: 2, arch: 80, ..resnet20 },
        Setting {
            name: "resnet20/sharded",
            trainer: Trainer::Sharded,
            ranks: 2,
            arch: 80,
            launches: 260.0,
            ..resnet20
        },
        Setting { name: "resnet20/replay", trainer: Trainer::Replayed, launches: 30.0, ..resnet20 },
        resnet20_alone,
        half_alone("resnet20/cubecl/bf16", resnet20_alone),
        resnet18,
        half("resnet18/bf16", resnet18),
        gpt,
        fused("gpt/bf16", gpt, 500.0, 12.0),
        gpt_alone,
        half_alone("gpt/cubecl/bf16", gpt_alone),
        llama,
        Setting { arch: 80, ..fused("llama/bf16", llama, 1400.0, 30.0) },
        Setting { work: LONG_LLAMA, ..fused("llama/long", llama, 1400.0, 30.0) },
    ]
}

impl Bench {
    /// It fails if a budget is broken, since counts do not depend on the machine.
    pub fn launches(&mut self, counts_instructions: bool) -> Result<()> {
        recorder::ptxas()?;
        println!("Counts for one steady step on the recorder. No kernel has run, and these are no speeds.");
        println!(
            "{:<30} {:>8} {:>7} {:>9} {:>7} {:>7} {:>7} {:>6} {:>7} {:>13}",
            "row",
            "launches",
            "budget",
            "attention",
            "copies",
            "bytes",
            "allocs",
            "waits",
            "spills",
            "instructions"
        );
        let mut spills = BTreeMap::new();
        let mut broken = Vec::new();
        for setting in settings() {
            let name = format!("launches/{}", setting.name);
            if !self.wants(&name) {
                continue;
            }
            let recorder = Recorder::new(setting.arch)?;
            let calls = self.record(setting, &recorder)?;
            recorder.assemble(&mut spills)?;
            let spilling: BTreeMap<_, _> = spills
                .iter()
                .filter(|(module, bytes)| **bytes > 0 && calls.launches.contains_key(*module))
                .collect();
            let spilled: u64 = spilling.values().copied().sum();
            let millions = if counts_instructions { self.instructions(setting, &recorder)? } else { None };
            let millions = millions.map(|count| count / 1e6);
            let launches = calls.count(|_| true);
            let attention = calls.count(|name| ATTENTION.iter().any(|word| name.contains(word)));
            let copies = calls.copies();
            println!(
                "{name:<30} {launches:>8.0} {:>7.0} {attention:>9.0} {copies:>7.0} {:>7.0} {:>7.0} {:>6.2} {spilled:>7} {:>13}",
                setting.launches,
                calls.bytes_copied,
                calls.allocations,
                calls.waits,
                millions.map_or("-".into(), |millions| format!("{millions:.1} M")),
            );
            let limits_copies =
                setting.has_libraries && matches!(setting.trainer, Trainer::Parallel | Trainer::Waiting);
            let budgets = [
                ("launches", launches <= setting.launches),
                ("attention", setting.attention_launches.is_none_or(|budget| attention == budget)),
                ("copies", !limits_copies || copies <= 0.1 * launches),
                ("bytes", calls.bytes_copied <= setting.bytes_copied),
                ("allocations", calls.allocations == 0.0),
                ("waits", calls.waits <= setting.waits),
                ("spills", spilled <= setting.bytes_spilled),
            ];
            broken.extend(
                budgets.iter().filter(|(_, holds)| !holds).map(|(what, _)| format!("{what} in {name}")),
            );
            let row = serde_json::json!({"calls": calls, "bytes_spilled": spilling, "million_instructions": millions});
            self.table.add_counts(name, row);
        }
        println!("{} modules assemble", spills.len());
        anyhow::ensure!(broken.is_empty(), "over budget: {}", broken.join(", "));
        Ok(())
    }

    /// The recorder's GPUs have names of their own, so what they tune never reaches a real one's cache.
    fn start(
        &self,
        setting: Setting,
        recorder: &Recorder,
        under: Option<std::process::Command>,
    ) -> Result<Job> {
        let mut command = self.contenders.worker_under(under, "cuda")?;
        let kernels = if setting.has_libraries { "fused" } else { "cubecl" };
        command.envs(recorder.variables.clone()).env("BURN_DDP_LAYERS", kernels);
        Job::start(command, setting.ranks)
    }

    fn record(&self, setting: Setting, recorder: &Recorder) -> Result<Calls> {
        let mut job = self.start(setting, recorder, None)?;
        let mut calls_in = |count| {
            job.mean(Request::Step { work: setting.work, trainer: setting.trainer, count })?;
            recorder.take()
        };
        calls_in(STEPS[0])?;
        let mut steady = || {
            let fewer = calls_in(STEPS[1])?;
            anyhow::Ok(calls_in(STEPS[2])?.each_beyond(fewer, (STEPS[2] - STEPS[1]) as f64))
        };
        // On a busy machine the pool can grow once more, some steps later. A step that allocates does so every time.
        let calls = steady()?;
        if calls.allocations == 0.0 { Ok(calls) } else { steady() }
    }

    /// The kernels are in the cache by now. `None` without Valgrind, and for several ranks, which wait for each other.
    fn instructions(&self, setting: Setting, recorder: &Recorder) -> Result<Option<f64>> {
        if setting.ranks > 1 {
            return Ok(None);
        }
        let Some(counter) = instructions::counter(recorder.folder()) else {
            return Ok(None);
        };
        let mut job = self.start(setting, recorder, Some(counter))?;
        for count in STEPS.into_iter().chain([0]) {
            job.mean(Request::Step { work: setting.work, trainer: setting.trainer, count })?;
        }
        let [fewer, more] = [2, 3].map(|number| instructions::of_request(recorder.folder(), number));
        Ok(Some((more? - fewer?) / (STEPS[2] - STEPS[1]) as f64))
    }
}
