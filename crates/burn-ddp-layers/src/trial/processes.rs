//! Starts and watches the processes of a trial. They compile side by side, and are then timed one at a time.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use super::judge::{ANSWER, Answer, REQUEST, Request};
use super::{Family, Report, Trial};
use crate::family::Finding;

/// The most of a failed process's output that its report quotes.
const MOST_QUOTED: usize = 300;

pub(super) fn run(trial: &Trial, families: &[Family], mut report: impl FnMut(Family, Report)) {
    let deadline = Instant::now() + trial.limit;
    let started: Vec<_> = families.iter().map(|family| (*family, Process::start(trial, *family))).collect();
    let mut ready = Vec::new();
    for (family, process) in started {
        match process.map(|mut process| (process.answer(deadline), process)) {
            Ok((Answer::Ready, process)) => ready.push((family, process)),
            Ok((Answer::Done(done), _)) => report(family, done),
            Err(error) => report(family, crashed(format!("its process did not start: {error}"))),
        }
    }
    for (family, process) in ready {
        report(family, process.time(trial.limit));
    }
}

fn crashed(detail: String) -> Report {
    Report { finding: Finding::Crashed, detail: Some(detail) }
}

/// It is killed when dropped, and ends by itself if this process does.
struct Process {
    child: Option<Child>,
    lines: Receiver<String>,
    /// The line that says best why it failed: its first panic's message, or else its last line.
    cause: Cause,
}

enum Cause {
    Last(String),
    /// The next line is a panic's message.
    Coming,
    Panic(String),
}

impl Process {
    fn start(trial: &Trial, family: Family) -> std::io::Result<Self> {
        let request = serde_json::to_string(&Request { family, gpu: trial.gpu, libraries: trial.libraries })?;
        let (output, writer) = std::io::pipe()?;
        let mut command = (trial.program)()?;
        command.env(REQUEST, request).env("RUST_BACKTRACE", "0");
        let child = command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Ok(Self { child: Some(child), lines, cause: Cause::Last(String::new()) })
    }

    fn child(&mut self) -> &mut Child {
        self.child.as_mut().expect("only dropping takes it")
    }

    fn time(mut self, limit: Duration) -> Report {
        // If it has died, its output says so.
        let _ = self.child().stdin.as_mut().map(|input| writeln!(input));
        match self.answer(Instant::now() + limit) {
            Answer::Done(report) => report,
            Answer::Ready => crashed("its process answered out of turn".into()),
        }
    }

    fn answer(&mut self, deadline: Instant) -> Answer {
        loop {
            let line = match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => line,
                Err(RecvTimeoutError::Disconnected) => return Answer::Done(crashed(self.failure())),
                Err(RecvTimeoutError::Timeout) => {
                    return Answer::Done(Report { finding: Finding::Hung, detail: None });
                }
            };
            if let Some(answer) =
                line.split_once(ANSWER).and_then(|(_, answer)| serde_json::from_str(answer).ok())
            {
                return answer;
            }
            match self.cause {
                Cause::Last(_) if line.contains("panicked at") => self.cause = Cause::Coming,
                Cause::Last(_) if !line.trim().is_empty() => self.cause = Cause::Last(line),
                Cause::Coming => self.cause = Cause::Panic(line),
                _ => {}
            }
        }
    }

    /// Once its output has closed.
    fn failure(&mut self) -> String {
        // A process closes its files just before its status is known.
        std::thread::sleep(Duration::from_millis(100));
        let status = self.child().try_wait().ok().flatten();
        let status = status.map_or("its output closed".into(), |status| status.to_string());
        match &self.cause {
            Cause::Last(line) | Cause::Panic(line) if !line.is_empty() => {
                format!("{status}: {}", String::from_iter(line.trim().chars().take(MOST_QUOTED)))
            }
            _ => status,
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
