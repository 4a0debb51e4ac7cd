//! The two models of the study, and how an example is run on them. Each run's result is kept, and never made twice.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cargo::{self, Device};

const WARMUP_STEPS: f64 = 20.0;
const CIFAR_IMAGES: f64 = 50_000.0;
/// The length of a whole run.
const RESNET_EPOCHS: usize = 8;
const GPT_PASSAGES: usize = 1 << 17;

#[derive(Clone, Copy, PartialEq)]
pub enum Model {
    ResNet,
    Gpt,
}

impl Model {
    pub fn program(self) -> &'static str {
        if self == Self::ResNet { "resnet-cifar" } else { "char-gpt" }
    }

    pub fn title(self) -> &'static str {
        if self == Self::ResNet { "ResNet-8 under SGD" } else { "The GPT under AdamW" }
    }

    /// What a batch counts.
    pub fn unit(self) -> &'static str {
        if self == Self::ResNet { "images" } else { "passages" }
    }

    pub fn batches(self) -> &'static [usize] {
        if self == Self::ResNet { &[64, 128, 256, 512, 1024] } else { &[8, 16, 32, 64, 128, 256] }
    }

    /// The training loss that a run of the sweep must reach.
    pub fn goal(self) -> f64 {
        if self == Self::ResNet { 1.1 } else { 2.2 }
    }

    /// Where the search for the smallest batch's learning rate starts.
    pub fn first_lr(self) -> f64 {
        if self == Self::ResNet { 0.05 } else { 2e-3 }
    }

    /// The samples in a whole run.
    pub fn samples(self) -> usize {
        if self == Self::ResNet { RESNET_EPOCHS * CIFAR_IMAGES as usize } else { GPT_PASSAGES }
    }
}

/// A line of `metrics.jsonl`.
#[derive(Deserialize)]
pub struct Line {
    pub loss: f64,
    /// Images, or characters.
    pub samples: f64,
    pub noise_scale: Option<f64>,
}

#[derive(Clone, Copy)]
pub struct Setting {
    pub batch: usize,
    pub lr: f64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Outcome {
    pub steps: usize,
    /// The test accuracy in per cent, or the held-out loss.
    pub score: f64,
}

pub struct Subject {
    pub model: Model,
    program: PathBuf,
    data: PathBuf,
    device: Device,
    results: PathBuf,
}

impl Subject {
    pub fn new(model: Model, program: PathBuf, data: &Path, device: Device, out: &Path) -> Result<Self> {
        let name = data.file_name().unwrap_or_default().display();
        let results = out.join(format!("{}-on-{name}", model.program()));
        std::fs::create_dir_all(&results)?;
        Ok(Self { model, program, data: data.into(), device, results })
    }

    /// What `measure` gave under this name, now or in an earlier study.
    pub fn kept<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        measure: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let file = self.results.join(format!("{name}.json"));
        if let Some(result) = std::fs::read(&file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok())
        {
            return Ok(result);
        }
        let result = measure()?;
        let text = serde_json::to_string(&result)?;
        println!("{}, {name}: {text}", self.model.program());
        std::fs::write(file, text)?;
        Ok(result)
    }

    fn command(&self, Setting { batch, lr }: Setting, out: &Path) -> Command {
        let mut command = Command::new(&self.program);
        let (data_flag, flags) = match self.model {
            // Batch norm sees 32 images in every run.
            Model::ResNet => {
                let warmup = WARMUP_STEPS * batch as f64 / CIFAR_IMAGES;
                (
                    "--data",
                    format!(
                        "--download --model resnet8 --batch-size 32 --no-lr-scaling --lr {lr} --warmup-epochs {warmup}"
                    ),
                )
            }
            Model::Gpt => {
                let at_16 = lr * (16.0 / batch as f64).sqrt();
                ("--text", format!("--sharding none --batch-size {} --lr {at_16}", (batch / 2).min(16)))
            }
        };
        let ranks = if self.device == Device::Cpu { 2 } else { 1 };
        let common = format!("--device {} --ranks {ranks} --global-batch {batch}", self.device.name());
        command
            .args(flags.split(' '))
            .args(common.split(' '))
            .arg(data_flag)
            .arg(&self.data)
            .arg("--out")
            .arg(out);
        command.stdout(Stdio::null());
        command
    }

    /// Trains at a constant learning rate, with the noise meter on, until `is_enough` or until the loss explodes.
    pub fn train_until(&self, setting: Setting, is_enough: impl Fn(&[Line]) -> bool) -> Result<Vec<Line>> {
        let folder = tempfile::tempdir()?;
        let mut command = self.command(setting, folder.path());
        command.args(if self.model == Model::ResNet {
            ["--epochs", "1000"]
        } else {
            ["--max-steps", "1000000"]
        });
        let mut job = command.arg("--noise-scale").stderr(Stdio::piped()).spawn()?;
        loop {
            std::thread::sleep(Duration::from_millis(250));
            let has_ended = job.try_wait()?.is_some();
            let lines = read_lines(folder.path());
            if has_ended {
                let said = String::from_utf8_lossy(&job.wait_with_output()?.stderr).into_owned();
                ensure!(said.contains("not finite"), "{} failed: {said}", self.model.program());
                return Ok(lines);
            }
            if is_enough(&lines) {
                job.kill()?;
                job.wait()?;
                return Ok(lines);
            }
        }
    }

    /// A whole run, whose learning rate decays. Its batch grows to `largest`, if that is given.
    pub fn train(&self, setting: Setting, largest: Option<usize>, seed: u64) -> Result<Outcome> {
        let growth = largest.map_or(String::new(), |largest| format!("-to-{largest}"));
        self.kept(&format!("whole-{}{growth}-lr-{}-seed-{seed}", setting.batch, setting.lr), || {
            let folder = tempfile::tempdir()?;
            let (length, name, factor) = match self.model {
                Model::ResNet => (format!("--epochs {RESNET_EPOCHS}"), "test_accuracy", 100.0),
                Model::Gpt => {
                    (format!("--cosine --max-steps {}", GPT_PASSAGES / setting.batch), "held-out loss", 1.0)
                }
            };
            let mut command = self.command(setting, folder.path());
            command.args(length.split(' ')).arg(format!("--seed={seed}"));
            cargo::run(command.args(largest.map(|largest| format!("--grow-batch={largest}"))))?;
            let summary = cargo::read_json(&folder.path().join("summary.json"))?;
            let score = summary[name].as_f64().with_context(|| format!("the summary has no `{name}`"))?;
            Ok(Outcome {
                steps: summary["steps"].as_u64().context("the summary has no `steps`")? as usize,
                score: factor * score,
            })
        })
    }
}

/// The last line may be half written.
fn read_lines(folder: &Path) -> Vec<Line> {
    let text = std::fs::read_to_string(folder.join("metrics.jsonl")).unwrap_or_default();
    text.lines().map_while(|line| serde_json::from_str(line).ok()).collect()
}
