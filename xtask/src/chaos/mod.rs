//! Kills or freezes a random rank at a random moment, again and again, in a run that saves every step or
//! only after a fault. It can restart the run on other ranks each time.

mod args;
mod results;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub use self::args::Args;
use self::args::Layout;
use self::results::Results;
use crate::cargo;

/// A job that takes longer than this to end has hung.
const DEADLINE: Duration = Duration::from_secs(120);
/// What each step adds to that, for the undisturbed run.
const SLOWEST_STEP: Duration = Duration::from_millis(500);

/// The example, and the folder for its runs.
struct Stage {
    program: PathBuf,
    flags: String,
    folder: TempDir,
}

impl Stage {
    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn start(&self, out: &str, flags: &str) -> Result<Job> {
        let mut command = Command::new(&self.program);
        let sink = fs::File::create(self.path("log"))?;
        command.args(self.flags.split(' ')).args(flags.split(' ')).arg("--out").arg(self.path(out));
        if self.path("trace").exists() {
            fs::remove_dir_all(self.path("trace"))?;
        }
        command.env("BURN_DDP_TRACE", self.path("trace"));
        Ok(Job(command.stdout(sink.try_clone()?).stderr(sink).spawn()?))
    }

    fn output(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    fn checkpoints(&self) -> Vec<String> {
        names(&self.path("disturbed/checkpoints"))
    }

    fn saved_step(&self) -> u64 {
        self.checkpoints()
            .iter()
            .filter_map(|name| name.strip_prefix("step-")?.parse().ok())
            .max()
            .unwrap_or(0)
    }

    /// A rank that is in the middle of the survivors' save. An earlier job has left the folders in `stale`.
    fn writing_survivor(&self, stale: &[String]) -> Option<usize> {
        let is_meeting =
            |name: &String| name.starts_with(".draft") && name.ends_with("-0") && !stale.contains(name);
        let drafts = self.checkpoints().into_iter().filter(is_meeting);
        let mut desks = drafts.flat_map(|draft| names(&self.path("disturbed/checkpoints").join(draft)));
        desks.find_map(|desk| desk.strip_prefix("rank-")?.parse().ok())
    }

    /// The most steps in which a survivor has traced a backward pass. No rank can have completed more.
    fn steps_begun(&self) -> Result<u64> {
        let mut most = 0;
        for file in names(&self.path("trace")) {
            let trace = cargo::read_json(&self.path("trace").join(file))?;
            let events = trace["traceEvents"].as_array().context("a trace has no events")?;
            let starts = |name: &'static str| {
                events
                    .iter()
                    .filter(move |event| event["name"] == name)
                    .filter_map(|event| event["ts"].as_f64())
            };
            let last_update = starts("optimizer").fold(f64::NEG_INFINITY, f64::max);
            let has_begun_another = starts("backward").any(|start| start > last_update);
            most = most.max(starts("optimizer").count() as u64 + u64::from(has_begun_another));
        }
        Ok(most)
    }
}

/// What became of one fault.
struct Outcome {
    hit_a_save: bool,
    ended_after: Duration,
    /// The last step whose backward pass had begun.
    begun: u64,
    repeated_steps: u64,
    was_aimed_at_an_evaluation: bool,
    hit_a_writer: bool,
}

pub fn run(args: Args) -> Result<()> {
    let build = || if args.plateau { cargo::example("plateau") } else { cargo::program("resnet-cifar", &[]) };
    let stage = Stage {
        program: args.program.clone().map_or_else(build, Ok)?,
        flags: args.common_flags(),
        folder: tempfile::tempdir()?,
    };
    let mut rng = ChaCha8Rng::seed_from_u64(args.seed);
    let shared_before = names(Path::new("/dev/shm"));
    let strike = |number| strike(&stage, &args, number, &mut rng).with_context(|| stage.output());
    let outcomes = (1..=args.faults).map(strike).collect::<Result<Vec<_>>>()?;

    let steps = outcomes.iter().map(|outcome| outcome.begun).fold(stage.saved_step(), u64::max) + 5;
    let last = args.layout(&mut rng);
    let calm = if args.resize { Layout::ALONE } else { last };
    for (out, flags) in [("disturbed", format!("{last} --resume")), ("calm", calm.to_string())] {
        let status = stage
            .start(out, &format!("--max-steps {steps} {flags}"))?
            .finish_within(DEADLINE + steps as u32 * SLOWEST_STEP)?;
        ensure!(status.success(), "{}", stage.output());
    }
    let calm = Results::read(&stage.path("calm"))?;
    Results::read(&stage.path("disturbed"))?.check_against(&calm)?;
    for Outcome { begun, repeated_steps, .. } in &outcomes {
        ensure!(
            !args.rescue || *repeated_steps <= 1 || calm.has_score(*begun),
            "a fault in step {begun} repeated {repeated_steps} steps, and no evaluation follows that step"
        );
    }
    ensure!(stage.checkpoints().iter().all(|name| name.starts_with("step-")), "a draft was left behind");
    ensure!(
        names(Path::new("/dev/shm")).iter().all(|name| shared_before.contains(name)),
        "shared memory was left behind"
    );
    let count = |is_so: fn(&Outcome) -> bool| outcomes.iter().filter(|outcome| is_so(outcome)).count();
    let which = if args.rescue {
        format!(
            "{} of them with a second fault during the save; {} repeated one step, and {} at an evaluation more",
            count(|outcome| outcome.hit_a_writer),
            count(|outcome| outcome.repeated_steps == 1),
            count(|outcome| outcome.repeated_steps > 1)
        )
    } else {
        format!("{} of them during a save", count(|outcome| outcome.hit_a_save))
    };
    println!(
        "{} faults, {which}; {} were aimed at an evaluation; every job ended within {:.1} s; after {steps} steps the \
         weights, the metrics and the best model equal an undisturbed run's",
        args.faults,
        count(|outcome| outcome.was_aimed_at_an_evaluation),
        outcomes.iter().map(|outcome| outcome.ended_after).max().unwrap_or_default().as_secs_f64()
    );
    Ok(())
}

/// Resumes the disturbed run, and ends it with a fault.
fn strike(stage: &Stage, args: &Args, number: usize, rng: &mut ChaCha8Rng) -> Result<Outcome> {
    let first_step = stage.saved_step();
    let stale = stage.checkpoints();
    let layout = args.layout(rng);
    let saving = if args.rescue { "--resume" } else { "--resume --checkpoint-every 1" };
    let mut job = stage.start("disturbed", &format!("{layout} {saving}"))?;
    let ranks = job.ranks(layout.ranks.into())?;
    // A single rank has no launcher, and nothing that would notice if it froze.
    let is_alone = ranks.len() == 1;
    // Most faults wait for training to be under way. The rest may hit start-up.
    let aims_at_an_evaluation = args.plateau && rng.random_bool(1.0 / 3.0);
    if aims_at_an_evaluation || rng.random_bool(0.8) {
        let is_training = || {
            if aims_at_an_evaluation {
                stage.output().contains("evaluating")
            } else if args.rescue {
                stage.output().contains(&format!("step {}/", first_step + 1))
            } else {
                stage.saved_step() > first_step
            }
        };
        poll(DEADLINE, || Ok((is_training() || job.0.try_wait()?.is_some()).then_some(())))?;
    }
    let latest = if aims_at_an_evaluation { 5_000 } else { 150_000 };
    std::thread::sleep(Duration::from_micros(rng.random_range(0..latest)));
    let victim = rng.random_range(0..ranks.len());
    let freeze = rng.random_bool(0.5) && !is_alone;
    ensure!(job.0.try_wait()?.is_none(), "the job ended before its fault");
    kill_process(ranks[victim], if freeze { Signal::STOP } else { Signal::KILL })?;
    let struck = Instant::now();
    let hit_a_save = stage.checkpoints().iter().any(|name| name.starts_with(".draft"));

    let mut second_victim = None;
    if args.rescue && layout.copies() > 2 && rng.random_bool(0.5) {
        let is_due = || Ok(stage.writing_survivor(&stale).map(Some).or(job.0.try_wait()?.map(|_| None)));
        second_victim = poll(DEADLINE, is_due)?;
        let signal = if rng.random_bool(0.5) { Signal::STOP } else { Signal::KILL };
        // It may have finished meanwhile.
        second_victim = second_victim.filter(|rank| kill_process(ranks[*rank], signal).is_ok());
    }
    let status = job.finish_within(DEADLINE)?;
    let ended_after = struck.elapsed();
    let output = stage.output();
    let verdict = output.lines().rfind(|line| line.starts_with("burn-ddp:")).unwrap_or_default();
    let is_named = is_alone || verdict.contains(&format!("rank {victim}"));
    ensure!(!status.success() && is_named, "rank {victim} was not named");
    ensure!(!output.contains("damaged") && !output.contains("panicked"), "a checkpoint or a rank broke");
    ensure!(
        !ranks.iter().any(|rank| Path::new(&format!("/proc/{rank}")).exists()),
        "a rank outlived its launcher"
    );

    let saved = stage.saved_step();
    // A single rank leaves no survivor, and so no trace.
    let begun = if is_alone { saved } else { first_step + stage.steps_begun()? };
    if args.rescue {
        ensure!(saved <= begun, "step {begun} had begun, and step {saved} is saved");
    }
    let what = if freeze { "froze " } else { "killed" };
    let then = second_victim.map_or(String::new(), |rank| format!(" and then rank {rank} as it saved"));
    println!(
        "{number:>3} {what} rank {victim} of {} in step {begun}{then}, with {saved} saved: {verdict}",
        layout.ranks
    );
    Ok(Outcome {
        hit_a_save,
        ended_after,
        begun,
        was_aimed_at_an_evaluation: aims_at_an_evaluation,
        repeated_steps: begun.saturating_sub(saved),
        hit_a_writer: second_victim.is_some(),
    })
}

/// A launcher, which is killed when dropped.
struct Job(Child);

impl Job {
    /// Its children in rank order, once there are `count`. A single rank is the process itself.
    fn ranks(&mut self, count: usize) -> Result<Vec<Pid>> {
        if count == 1 {
            return Ok(vec![Pid::from_child(&self.0)]);
        }
        poll(DEADLINE, || {
            ensure!(self.0.try_wait()?.is_none(), "the job ended before its fault");
            let children = burn_ddp_common::proc::children(self.0.id());
            let pids: Vec<_> = children.into_iter().flat_map(|pid| Pid::from_raw(pid as i32)).collect();
            Ok((pids.len() == count).then_some(pids))
        })
    }

    fn finish_within(&mut self, limit: Duration) -> Result<ExitStatus> {
        poll(limit, || Ok(self.0.try_wait()?))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn poll<T>(limit: Duration, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < limit {
        if let Some(found) = attempt()? {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    bail!("the job hung for {limit:?}")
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
