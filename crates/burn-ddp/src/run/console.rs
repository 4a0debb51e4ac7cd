//! A bar on a terminal, and a line now and then anywhere else.

use std::fmt::Display;
use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::StepMetrics;

const BETWEEN_LINES: Duration = Duration::from_secs(5);

pub(super) struct Console {
    bar: ProgressBar,
    last_line: Option<Instant>,
}

impl Console {
    pub(super) fn new(done: u64, planned: Option<u64>) -> Self {
        let (bar, template) = match planned {
            Some(planned) => (ProgressBar::new(planned), "{wide_bar} {pos}/{len} {msg}"),
            None => (ProgressBar::no_length(), "{spinner} step {pos} {msg}"),
        };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = bar.with_style(style).with_position(done).with_message("starting");
        // The tick shows the estimator the steps before a resume, so that the reset forgets them.
        bar.tick();
        bar.reset_eta();
        Self { bar, last_line: None }
    }

    /// Unlike `println!`, it survives a closed pipe, so that the run can still save.
    pub(super) fn say(&self, text: impl Display) {
        self.bar.suspend(|| _ = writeln!(std::io::stdout(), "{text}"));
    }

    pub(super) fn show(&mut self, metrics: &StepMetrics) {
        let StepMetrics { step, epoch, loss, lr, samples_per_second, .. } = *metrics;
        let seconds = metrics.data_seconds + metrics.compute_seconds + metrics.waiting_seconds;
        let speed = match samples_per_second {
            Some(speed) => format!("{speed:.0} samples/s"),
            None => format!("{:.1} steps/s", seconds.recip()),
        };
        self.bar.set_position(step);
        let parts = [
            epoch.map(|epoch| format!("epoch {epoch}")),
            loss.map(|loss| format!("loss {loss:.3}")),
            lr.map(|lr| format!("rate {lr:.2e}")),
            Some(speed),
            self.bar.length().map(|_| format!("{} left", HumanDuration(self.bar.eta()))),
        ];
        let status = Vec::from_iter(parts.into_iter().flatten()).join(", ");
        if !self.bar.is_hidden() {
            return self.bar.set_message(status);
        }
        if self.last_line.is_none_or(|last| last.elapsed() > BETWEEN_LINES) {
            self.say(match self.bar.length() {
                Some(planned) => format!("step {step}/{planned}: {status}"),
                None => format!("step {step}: {status}"),
            });
            self.last_line = Some(Instant::now());
        }
    }

    pub(super) fn clear(&self) {
        self.bar.finish_and_clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_before_a_resume_do_not_shorten_the_time_left() {
        let console = Console::new(1000, Some(1101));
        std::thread::sleep(Duration::from_millis(20));
        console.bar.set_position(1001);
        assert!(console.bar.eta() > Duration::from_secs(1), "100 steps of 20 ms are left");
        console.clear();
    }
}
