//! Starts and watches the processes of a trial. Each takes one family, and another takes over if it fails midway.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant};

use super::judge::{ANSWER, Answer, REQUEST, Request};
use super::{Report, Subject, Trial};
use crate::family::Finding;

/// The most of a failed process's output that its report quotes.
const MOST_QUOTED: usize = 300;
const POLL: Duration = Duration::from_millis(20);
/// A crash that mentions one of these comes of what else runs on the machine. Linux kills a process when memory is short.
const SHORTAGES: [&str; 4] = ["out of memory", "out_of_memory", "allocat", "sigkill"];

/// Calls `report` once for each subject, with `None` if the GPU lacks its dtype.
pub(super) fn run(trial: &Trial, subjects: &[Subject], mut report: impl FnMut(Subject, Option<Report>)) {
    let mut waiting: VecDeque<Vec<Subject>> =
        subjects.chunk_by(|first, second| first.family == second.family).map(Vec::from).collect();
    let mut running: Vec<Process> = Vec::new();
    let mut at_once = trial.at_once.max(1);
    // It is why no process gets as far as the kernels.
    let mut obstacle = None;
    while !(waiting.is_empty() && running.is_empty()) {
        while running.len() < at_once
            && let Some(subjects) = waiting.pop_front()
        {
            if obstacle.is_none() {
                match Process::start(trial, &subjects, at_once == 1) {
                    Ok(process) => running.push(process),
                    Err(error) => obstacle = Some(format!("the program did not start again: {error}")),
                }
            }
            if let Some(obstacle) = &obstacle {
                let untried = Report::failed(Finding::Untried, obstacle.clone());
                subjects.into_iter().for_each(|subject| report(subject, Some(untried.clone())));
            }
        }
        std::thread::sleep(POLL);
        running.retain_mut(|process| {
            let Err((finding, cause)) = process.poll(trial, &mut report) else { return !process.left.is_empty() };
            let is_shortage = SHORTAGES.iter().any(|words| cause.to_lowercase().contains(words));
            match process.stage {
                Stage::Program => {
                    let cure = "call `GroupConfig::init` before the program takes a lock or a port, or does long work";
                    obstacle = Some(format!("the program, started again, did not reach `init`: {cause}. To mend that, {cure}"));
                }
                // A GPU in exclusive mode takes one process at a time, and a busy one may have room for only one.
                stage if !process.is_alone && (stage == Stage::Gpu || is_shortage) => at_once = 1,
                Stage::Gpu => obstacle = Some(format!("the GPU could not be used: {cause}")),
                Stage::Kernels => {
                    let finding = if is_shortage { Finding::Untried } else { finding };
                    report(process.left.remove(0), Some(Report::failed(finding, cause)));
                }
            }
            waiting.extend((!process.left.is_empty()).then(|| process.left.clone()));
            false
        });
    }
}

/// What a process is busy with, and so what its failure is blamed on.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Program,
    Gpu,
    Kernels,
}

/// It is killed when dropped, and ends by itself if this process does.
struct Process {
    child: Option<Child>,
    lines: Receiver<String>,
    /// Whether no other process of the trial runs beside it.
    is_alone: bool,
    stage: Stage,
    /// When it started, or last answered.
    since: Instant,
    /// The subjects that it has yet to answer for.
    left: Vec<Subject>,
    /// Its first panic's message.
    panic: Option<String>,
    last_line: String,
}

impl Process {
    fn start(trial: &Trial, subjects: &[Subject], is_alone: bool) -> std::io::Result<Self> {
        let request = Request { subjects: subjects.into(), gpu: trial.gpu, libraries: trial.libraries };
        let (output, writer) = std::io::pipe()?;
        let mut command = (trial.program)()?;
        command.env(REQUEST, serde_json::to_string(&request)?).env("RUST_BACKTRACE", "0");
        let child = command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Ok(Self {
            child: Some(child),
            lines,
            is_alone,
            stage: Stage::Program,
            since: Instant::now(),
            left: request.subjects,
            panic: None,
            last_line: String::new(),
        })
    }

    /// Takes in what it has said so far. The error is how it has failed, and why.
    fn poll(
        &mut self,
        trial: &Trial,
        report: &mut impl FnMut(Subject, Option<Report>),
    ) -> Result<(), (Finding, String)> {
        while !self.left.is_empty() {
            let line = match self.lines.try_recv() {
                Ok(line) => line,
                Err(TryRecvError::Disconnected) => return Err((Finding::Crashed, self.failure())),
                Err(TryRecvError::Empty) => {
                    let limit = if self.stage == Stage::Program { trial.start_limit } else { trial.limit };
                    let silence = || (Finding::Hung, format!("no answer within {} s", limit.as_secs()));
                    return if self.since.elapsed() < limit { Ok(()) } else { Err(silence()) };
                }
            };
            let Some(answer) =
                line.split_once(ANSWER).and_then(|(_, answer)| serde_json::from_str(answer).ok())
            else {
                if !line.trim().is_empty() {
                    self.last_line = line;
                }
                continue;
            };
            match answer {
                Answer::Started => self.stage = Stage::Gpu,
                Answer::Opened => self.stage = Stage::Kernels,
                Answer::Done(done) => {
                    self.panic = None;
                    report(self.left.remove(0), done);
                }
                Answer::Panicked(message) => {
                    self.panic.get_or_insert(message);
                    continue;
                }
            }
            self.since = Instant::now();
        }
        Ok(())
    }

    /// Once its output has closed.
    fn failure(&mut self) -> String {
        // A process closes its files just before its status is known.
        std::thread::sleep(Duration::from_millis(100));
        let status = self.child.as_mut().and_then(|child| child.try_wait().ok()?);
        let status = status.map_or("its output closed".into(), |status| status.to_string());
        let words = Vec::from_iter(self.panic.as_ref().unwrap_or(&self.last_line).split_whitespace());
        match String::from_iter(words.join(" ").chars().take(MOST_QUOTED)) {
            quoted if quoted.is_empty() => status,
            quoted => format!("{status}: {quoted}"),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        /// Long enough for a driver to free a process's memory on the GPU.
        const GRACE: Duration = Duration::from_secs(5);
        let Some(mut child) = self.child.take() else { return };
        let _ = child.kill();
        // A process that is stuck in the driver may never end.
        let (sender, ended) = channel();
        std::thread::spawn(move || sender.send(child.wait()));
        let _ = ended.recv_timeout(GRACE);
    }
}
