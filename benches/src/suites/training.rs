//! Whole steps: what ranks, and the library itself, add to plain Burn.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::{Bench, MLP};
use crate::contenders::ONE_THREAD;
use crate::pictures;
use crate::request::{Model, Request, Trainer, Work};
use crate::table::{Row, Samples, interleave};

impl Bench {
    pub fn training(&mut self, data: Option<&Path>) -> Result<()> {
        if self.contenders.on_gpus {
            self.on_gpus()?;
        } else {
            self.against_pytorch()?;
            self.ordinary_models()?;
            self.layers()?;
            self.single_layers()?;
            self.rows("scaling/resnet20", |bench| bench.scaling(bench.resnet20(), 0.95))?;
            self.rows("scaling/mlp", |bench| bench.scaling(MLP, 0.88))?;
            self.rows("overhead/resnet20", |bench| bench.overhead(bench.resnet20(), 1.02))?;
            self.rows("overlap/mlp", Self::overlap)?;
        }
        self.rows("recipe/fast", Self::fast_recipe)?;
        self.rows("pytorch/llama/f32", Self::against_fsdp)?;
        self.rows("pytorch/chats/lora", Self::against_peft)?;
        self.rows("run/resnet20", |bench| bench.recording("resnet20", Trainer::Recorded, Some(1.01)))?;
        self.rows("run/guarded", |bench| bench.recording("guarded", Trainer::Guarded, None))?;
        self.global_batch()?;
        self.rows("host/", Self::host_cost)?;
        self.rows("throughput/", Self::scaling_curve)?;
        self.rows("model/", Self::projection)?;
        data.map_or(Ok(()), |data| self.rows("example/resnet20", |bench| bench.example(data)))
    }

    /// The independent processes are the job's own ranks, each training a plain model of its own.
    fn scaling(&mut self, work: Work, target: f64) -> Result<()> {
        let mut ours = self.contenders.ours(self.ranks, None)?;
        let mut torch = self.contenders.torch(self.ranks)?;
        let own = [Trainer::Plain, Trainer::Lockstep, Trainer::Parallel, Trainer::BurnOptimizer];
        let trainers = [&own[..], &[Trainer::Plain, Trainer::Parallel]].concat();
        let [plain, lockstep, fused, burns, torch_plain, torch_parallel] = interleave(self.rounds, |turn| {
            let job = if turn < own.len() { Some(&mut ours) } else { torch.as_mut() };
            job.map(|job| job.mean(self.step(work, trainers[turn]))).transpose()
        })?;
        let theirs = Row::speedup(&torch_parallel, &torch_plain);
        let sharing = self.contenders.sharing(self.ranks);
        let target = self.cpu_target(if work == MLP { target.max(theirs.ratio()) } else { target });
        let name = format!("scaling/{}", work.name());
        self.table.add(
            &name,
            Row::speedup(&fused, &plain).at_least(target).with("pytorch_ratio", theirs.ratio()).note(sharing),
        );
        let waiting =
            Row::speedup(&lockstep, &plain).note(Some("plain processes that only wait for each other"));
        self.table.add(format!("{name}/lockstep"), waiting.note(sharing));
        self.table.add(format!("{name}/burn-optimizer"), Row::speedup(&burns, &plain).note(sharing));
        self.table.add(
            format!("{name}/pytorch"),
            theirs.or_skipped(crate::contenders::NO_TORCH).note(Some("PyTorch DDP against plain PyTorch")),
        );
        Ok(())
    }

    fn overhead(&mut self, work: Work, target: f64) -> Result<()> {
        let mut job = self.contenders.ours(1, None)?;
        let [plain, ours] = interleave(2 * self.rounds, |turn| {
            job.mean(self.step(work, [Trainer::Plain, Trainer::Parallel][turn])).map(Some)
        })?;
        self.table.add(format!("overhead/{}", work.name()), Row::cost(&ours, &plain).at_most(target));
        Ok(())
    }

    /// What a run adds does not depend on the batch, and would drown in a whole step's spread. So it is measured
    /// on a single image, in pairs of turns, and then added to the whole step.
    fn recording(&mut self, name: &str, trainer: Trainer, target: Option<f64>) -> Result<()> {
        let work = self.resnet20();
        let mut job = self.contenders.ours(self.ranks, None)?;
        let trainers = [Trainer::Parallel, trainer];
        let [short, short_recorded] = interleave(4 * self.rounds, |turn| {
            job.mean(Request::Step { work: Work { batch: 1, ..work }, trainer: trainers[turn], count: 20 })
                .map(Some)
        })?;
        let added =
            Samples(short_recorded.0.iter().zip(&short.0).map(|(with, without)| with - without).collect());
        let [whole, whole_recorded] =
            interleave(self.rounds, |turn| job.mean(self.step(work, trainers[turn])).map(Some))?;
        let row = Row::cost(&whole.map(|seconds| seconds + added.median()), &whole)
            .at_most(target)
            .with("added_ms", 1e3 * added.median())
            .with("direct_ratio", whole_recorded.median() / whole.median());
        self.table.add(format!("run/{name}"), row.note(self.contenders.sharing(self.ranks)));
        Ok(())
    }

    /// With parameters this small, a step is all bookkeeping.
    fn host_cost(&mut self) -> Result<()> {
        for tensors in [100, 1000, 10_000] {
            let work = Work { model: Model::Tensors(tensors), batch: 1 };
            let mut job = self.contenders.ours(1, None)?;
            let times: [Samples; 2] = interleave(self.rounds.min(5), |turn| {
                job.mean(self.step(work, [Trainer::Plain, Trainer::Parallel][turn])).map(Some)
            })?;
            let [plain, ours] = times.map(|time| time.map(|seconds| 1e6 * seconds / tensors as f64));
            self.table.add(
                format!("host/{tensors}"),
                Row::share("µs", &ours, &plain).note(Some("for each parameter tensor")),
            );
        }
        Ok(())
    }

    fn scaling_curve(&mut self) -> Result<()> {
        let work = if self.contenders.on_gpus {
            Work { model: Model::Resnet18, batch: 128 }
        } else {
            self.resnet20()
        };
        let sizes =
            std::iter::successors(Some(1), |size| (*size < self.ranks).then(|| (2 * size).min(self.ranks)));
        let mut points = Vec::new();
        for size in sizes.collect::<Vec<_>>() {
            let mut jobs = [Some(self.contenders.ours(size, None)?), self.contenders.torch(size)?];
            let requests = [Trainer::Parallel, Trainer::ChannelsLast].map(|trainer| self.step(work, trainer));
            let times: [Samples; 2] = interleave(self.rounds.min(5), |turn| {
                jobs[turn].as_mut().map(|job| job.mean(requests[turn])).transpose()
            })?;
            let [ours, torch] = times.map(|time| time.map(|seconds| (size * work.batch) as f64 / seconds));
            let row = Row::share("/s", &ours, &torch)
                .or_skipped(crate::contenders::NO_TORCH)
                .note(Some("samples, against PyTorch DDP"));
            self.table
                .add(format!("throughput/{}/{size}", work.name()), row.note(self.contenders.sharing(size)));
            points.push((size, [ours.median(), torch.median()]));
        }
        let title = format!(
            "{}, batch {} a rank. {}",
            work.name(),
            work.batch,
            self.contenders.sharing(self.ranks).unwrap_or_default()
        );
        pictures::scaling_curve(&self.out.join("scaling.svg"), &title, &points)
    }

    /// The example as users run it, loader and logging included. On the CPU its ranks leave no core spare.
    fn example(&mut self, data: &Path) -> Result<()> {
        let work = self.resnet20();
        let on_gpus = self.contenders.on_gpus;
        let ranks = if on_gpus { 1 } else { self.ranks };
        let mut job = self.contenders.ours(ranks, None)?;
        let [example, resident] =
            interleave(self.rounds.min(if on_gpus { 1 } else { 7 }), |turn| match turn {
                0 => self.run_example(data, work, ranks).map(Some),
                _ => {
                    let seconds = job.mean(Request::Step { work, trainer: Trainer::Parallel, count: 30 })?;
                    Ok(Some((ranks * work.batch) as f64 / seconds))
                }
            })?;
        let target = if on_gpus { Some(0.95) } else { self.cpu_target(0.9) };
        self.table.add("example/resnet20", Row::share("/s", &example, &resident).at_least(target));
        Ok(())
    }

    /// Its samples a second, after the first steps.
    fn run_example(&self, data: &Path, work: Work, ranks: usize) -> Result<f64> {
        let out = tempfile::tempdir()?;
        let (device, steps) = if self.contenders.on_gpus { ("cuda", 300) } else { ("cpu", 40) };
        let flags = format!(
            "--model resnet20 --ranks {ranks} --device {device} --batch-size {} --max-steps {steps}",
            work.batch
        );
        let mut example = Command::new(std::env::current_exe()?.with_file_name("resnet-cifar"));
        example.args(flags.split(' ')).arg("--data").arg(data).arg("--out").arg(out.path());
        let status = example.envs(ONE_THREAD).stdout(Stdio::null()).status();
        ensure!(status.context("resnet-cifar is not beside the benchmark")?.success(), "the example failed");
        let lines = std::fs::read_to_string(out.path().join("metrics.jsonl"))?;
        let speed =
            |line| serde_json::from_str::<serde_json::Value>(line).ok()?["samples_per_second"].as_f64();
        let speeds: Vec<_> = lines.lines().skip(10).filter_map(speed).collect();
        Ok(speeds.len() as f64 / speeds.iter().map(|speed| speed.recip()).sum::<f64>())
    }
}
