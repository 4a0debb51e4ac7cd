//! Kills or freezes a random rank at a random moment, again and again, in a run that saves every step.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use rustix::process::{Pid, Signal, kill_process};

use crate::cargo;

/// A job that takes longer than this to end has hung.
const DEADLINE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 100)]
    faults: usize,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(2..))]
    ranks: u8,
    /// none, optimizer, gradients or parameters. With any but none, every rank writes a file.
    #[arg(long, default_value = "optimizer")]
    sharding: String,
    /// A resnet-cifar that is already built.
    #[arg(long)]
    program: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let program = args.program.clone().map_or_else(|| cargo::program("resnet-cifar", &[]), Ok)?;
    let (folder, mut rng) = (tempfile::tempdir()?, ChaCha8Rng::seed_from_u64(args.seed));
    let (disturbed, calm, log) =
        (folder.path().join("disturbed"), folder.path().join("calm"), folder.path().join("log"));
    let start = |out: &Path, flags: &str| {
        let mut command = Command::new(&program);
        command.args(["--ranks", &args.ranks.to_string(), "--sharding", &args.sharding, "--out"]).arg(out);
        command
            .args("--epochs 100000 --batch-size 8 --heartbeat-timeout 2 --join-timeout 4".split(' '))
            .args(flags.split(' '));
        let sink = std::fs::File::create(&log)?;
        anyhow::Ok(Job(command.stdout(sink.try_clone()?).stderr(sink).spawn()?))
    };
    let output = || std::fs::read_to_string(&log).unwrap_or_default();
    let (checkpoints, shared_before) = (disturbed.join("checkpoints"), names(Path::new("/dev/shm")));
    let (mut in_saves, mut slowest) = (0, Duration::ZERO);

    for fault in 1..=args.faults {
        let mut job = start(&disturbed, "--resume --checkpoint-every 1")?;
        let ranks = job.ranks(args.ranks.into()).with_context(output)?;
        // Most faults wait for training to be under way. The rest may hit start-up.
        let step = newest_step(&checkpoints);
        if rng.random_bool(0.8) {
            poll(|| Ok((newest_step(&checkpoints) > step || job.0.try_wait()?.is_some()).then_some(())))
                .with_context(output)?;
        }
        std::thread::sleep(Duration::from_micros(rng.random_range(0..150_000)));
        let (victim, freeze) = (rng.random_range(0..ranks.len()), rng.random_bool(0.5));
        ensure!(job.0.try_wait()?.is_none(), "the job ended before its fault:\n{}", output());
        kill_process(ranks[victim], if freeze { Signal::STOP } else { Signal::KILL })?;
        let struck = Instant::now();
        in_saves += usize::from(names(&checkpoints).iter().any(|name| name.starts_with(".draft")));

        let status = job.finish().with_context(output)?;
        slowest = slowest.max(struck.elapsed());
        let verdict =
            output().lines().rfind(|line| line.starts_with("burn-ddp:")).unwrap_or_default().to_owned();
        ensure!(
            !status.success() && verdict.contains(&format!("rank {victim}")),
            "rank {victim} was not named:\n{}",
            output()
        );
        ensure!(!output().contains("damaged") && !output().contains("panicked"), "{}", output());
        ensure!(
            !ranks.iter().any(|rank| Path::new(&format!("/proc/{rank}")).exists()),
            "a rank outlived its launcher"
        );
        println!(
            "{fault:>3} {} rank {victim} after step {}: {verdict}",
            if freeze { "froze " } else { "killed" },
            newest_step(&checkpoints)
        );
    }

    let steps = newest_step(&checkpoints) + 5;
    let mut hashes = Vec::new();
    for (out, flags) in
        [(&disturbed, format!("--resume --max-steps {steps}")), (&calm, format!("--max-steps {steps}"))]
    {
        ensure!(start(out, &flags)?.finish()?.success(), "{}", output());
        hashes.push(cargo::read_json(&out.join("summary.json"))?["weights_sha256"].take());
    }
    ensure!(hashes[0] == hashes[1], "the weights differ from an undisturbed run's");
    ensure!(names(&checkpoints).iter().all(|name| name.starts_with("step-")), "a draft was left behind");
    ensure!(
        names(Path::new("/dev/shm")).iter().all(|name| shared_before.contains(name)),
        "shared memory was left behind"
    );
    println!(
        "{} faults, {in_saves} of them during a save; every job ended within {:.1} s; after {steps} steps the weights equal an undisturbed run's",
        args.faults,
        slowest.as_secs_f64()
    );
    Ok(())
}

/// A launcher, which is killed when dropped.
struct Job(Child);

impl Job {
    /// Its children in rank order, once there are `count`.
    fn ranks(&mut self, count: usize) -> Result<Vec<Pid>> {
        let tasks = PathBuf::from(format!("/proc/{}/task", self.0.id()));
        poll(|| {
            ensure!(self.0.try_wait()?.is_none(), "the job ended before its fault");
            let lists: String = names(&tasks)
                .iter()
                .flat_map(|task| std::fs::read_to_string(tasks.join(task).join("children")))
                .collect();
            let pids: Vec<_> =
                lists.split_whitespace().flat_map(str::parse).flat_map(Pid::from_raw).collect();
            Ok((pids.len() == count).then_some(pids))
        })
    }

    fn finish(&mut self) -> Result<ExitStatus> {
        poll(|| Ok(self.0.try_wait()?))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn poll<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < DEADLINE {
        if let Some(found) = attempt()? {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    bail!("the job hung for {DEADLINE:?}")
}

fn names(folder: &Path) -> Vec<String> {
    folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .collect()
}

fn newest_step(checkpoints: &Path) -> u64 {
    names(checkpoints).iter().filter_map(|name| name.strip_prefix("step-")?.parse().ok()).max().unwrap_or(0)
}
