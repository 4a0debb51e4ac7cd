//! What a run shows and writes. Every rank calls it, and only rank 0 has output.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::Tensor;
use burn_ddp::layers::Call;
use burn_ddp::{Group, NoiseScale, StepReport};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};

use crate::metrics::{self, Line};

/// Unlike `println!`, it survives a closed pipe, so that the run can still save.
pub fn print(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

pub struct Log {
    group: Group,
    out: PathBuf,
    /// Rank 0's.
    output: Option<(File, ProgressBar)>,
    lines: Vec<Line>,
    has_shown_layers: bool,
    /// The epoch, rate and seconds of the last step, whose report is yet to come.
    taken: (u64, f64, f64),
    step_began: Instant,
    last_printed: Instant,
    /// Samples and seconds of training, without evaluation.
    trained: (usize, f64),
    noise: Option<NoiseScale>,
}

impl Log {
    /// For a run that has `done` steps behind it.
    pub fn start(group: &Group, out: &Path, done: u64, planned: u64) -> Result<Self> {
        let (mut lines, mut output, path) = (Vec::<Line>::new(), None, out.join("metrics.jsonl"));
        if group.rank() == 0 {
            let file;
            (file, lines) = metrics::reopen(&path, done)
                .with_context(|| format!("could not reopen {}", path.display()))?;
            let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}, {eta} left")?;
            let bar = ProgressBar::new(planned).with_style(style).with_position(done);
            bar.reset_eta();
            output = Some((file, bar));
        }
        let (group, out, now) = (group.clone(), out.into(), Instant::now());
        let log = Self {
            group,
            out,
            output,
            lines,
            has_shown_layers: false,
            taken: (0, 0.0, 0.0),
            step_began: now,
            last_printed: now,
            trained: (0, 0.0),
            noise: None,
        };
        if done > 0 {
            log.say(format!("resumed at step {done}"));
        }
        Ok(log)
    }

    pub fn say(&self, text: String) {
        self.output.iter().for_each(|(_, bar)| bar.suspend(|| print(&text)));
    }

    /// Says which code runs each kind of layer, before the first step.
    pub fn layers(&mut self, calls: &[Call]) {
        if !std::mem::replace(&mut self.has_shown_layers, true) {
            let kinds: BTreeSet<_> = calls.iter().map(Call::to_string).collect();
            self.say(Vec::from_iter(kinds).join("\n"));
        }
    }

    pub fn took_step(&mut self, epoch: u64, lr: f64) {
        self.taken = (epoch, lr, self.step_began.elapsed().as_secs_f64());
        self.restart_clock();
    }

    /// The time so far does not count as training.
    pub fn restart_clock(&mut self) {
        self.step_began = Instant::now();
    }

    fn measure(&mut self, report: StepReport, score: Option<(f64, usize)>) -> Line {
        let ((epoch, lr, seconds), samples) = (self.taken, report.samples.unwrap_or(0));
        self.trained = (self.trained.0 + samples, self.trained.1 + seconds);
        // Noise can drown the gradient for a few steps, and then the last estimate stands.
        self.noise = report.noise.filter(|noise| noise.noise_scale.is_some()).or(self.noise).or(report.noise);
        Line {
            step: report.step,
            epoch: epoch + 1,
            loss: report.loss.unwrap_or(f64::NAN),
            lr,
            samples_per_second: samples as f64 / seconds,
            test_accuracy: score.map(|score| score.0),
            local_norm_sq: report.noise.map(|noise| noise.local_norm_sq),
            global_norm_sq: report.noise.map(|noise| noise.global_norm_sq),
            noise_scale: report.noise.and_then(|noise| noise.noise_scale),
        }
    }

    /// Takes the report on the last step that it was told of.
    pub fn write(&mut self, report: Option<StepReport>, score: Option<(f64, usize)>) -> Result<()> {
        let Some(line) = report.map(|report| self.measure(report, score)) else { return Ok(()) };
        if let Some((file, bar)) = &mut self.output {
            file.write_all(format!("{}\n", serde_json::to_string(&line)?).as_bytes())
                .context("could not write metrics.jsonl")?;
            let status = format!(
                "loss {:.3}, rate {:.4}, {:.0} samples/s",
                line.loss, line.lr, line.samples_per_second
            );
            bar.set_position(line.step);
            bar.set_message(status.clone());
            if bar.is_hidden() && (line.step == 1 || self.last_printed.elapsed() > Duration::from_secs(5)) {
                let (planned, left) = (bar.length().unwrap_or(0), HumanDuration(bar.eta()));
                print(format!("step {}/{planned}: {status}, {left} left", line.step));
                self.last_printed = Instant::now();
            }
            if let Some(accuracy) = line.test_accuracy {
                self.say(format!("epoch {}: {status}, test accuracy {:.2}%", line.epoch, 100.0 * accuracy));
            }
            self.lines.push(line);
        }
        Ok(())
    }

    pub fn finish(
        self,
        steps: u64,
        (accuracy, test_samples): (f64, usize),
        model: &impl Module,
    ) -> Result<()> {
        let mut hash = Hash(Sha256::new());
        model.visit(&mut hash);
        let hashes = self.group.exchange(&format!("{:x}", hash.0.finalize()))?;
        let Some((_, bar)) = &self.output else { return Ok(()) };
        bar.finish_and_clear();
        let mut summary = serde_json::json!({
            "world_size": self.group.world_size(),
            "steps": steps,
            "test_samples": test_samples,
            "test_accuracy": accuracy,
            "samples_per_second": self.trained.0 as f64 / self.trained.1.max(f64::MIN_POSITIVE),
            "weights_sha256": hashes,
        });
        if let Some(noise) = self.noise {
            summary["noise_scale"] = noise.noise_scale.into();
            if let (Some(scale), Some(share), Some(ranks)) =
                (noise.noise_scale, noise.efficiency(), noise.largest_useful_world_size())
            {
                print(format!(
                    "noise scale {scale:.0}: {:.0}% of the compute still helps, and up to {ranks} ranks are useful",
                    100.0 * share
                ));
            }
        }
        let headline = format!(
            "{:.2}% of {test_samples} test images after {steps} steps, at a world size of {}",
            100.0 * accuracy,
            hashes.len()
        );
        for (name, text) in [
            ("summary.json", format!("{summary:#}\n")),
            ("report.html", crate::report::page(&headline, &self.lines)?),
        ] {
            std::fs::write(self.out.join(name), text).with_context(|| format!("could not write {name}"))?;
        }
        print(format!("{headline}; results are in {}", self.out.display()));
        Ok(())
    }
}

/// Refuses a run that would put a model of only `steps` in the place of a better trained one.
pub fn protect_model(group: &Group, out: &Path, steps: u64) -> Result<()> {
    let model = out.join("model.bpk");
    let summary = std::fs::read(out.join("summary.json")).unwrap_or_default();
    let trained = serde_json::from_slice::<serde_json::Value>(&summary)
        .ok()
        .and_then(|summary| summary["steps"].as_u64());
    let trained = if model.exists() { trained.unwrap_or(1) } else { 0 };
    ensure!(
        group.exchange(&trained)?[0] <= steps,
        "{} is a trained model, and this run would replace it after {steps} steps: move it, or choose another --out",
        model.display()
    );
    Ok(())
}

struct Hash(Sha256);

impl ModuleVisitor for Hash {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.update(param.val().into_data().as_bytes());
    }
}
