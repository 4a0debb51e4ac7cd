//! A bar on a terminal, and a line now and then anywhere else.

use std::fmt::Display;
use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::StepMetrics;
use super::work::{GROWN_BATCH, Work};

const BETWEEN_LINES: Duration = Duration::from_secs(5);

pub(super) struct Console {
    bar: ProgressBar,
    unit: String,
    pace: Pace,
    work: Option<Work>,
    last_line: Option<Instant>,
}

impl Console {
    pub(super) fn new(done: u64, planned: Option<u64>, work: Option<Work>, unit: &str) -> Self {
        let (bar, template) = match planned {
            Some(planned) => (ProgressBar::new(planned), "{wide_bar} {pos}/{len} {msg}"),
            None => (ProgressBar::no_length(), "{spinner} step {pos} {msg}"),
        };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = bar.with_style(style).with_position(done).with_message("starting");
        bar.tick();
        Self { bar, unit: unit.into(), pace: Pace::default(), work, last_line: None }
    }

    /// Unlike `println!`, it survives a closed pipe, so that the run can still save.
    pub(super) fn say(&self, text: impl Display) {
        self.bar.suspend(|| _ = writeln!(std::io::stdout(), "{text}"));
    }

    pub(super) fn show(&mut self, metrics: &StepMetrics) {
        let StepMetrics { step, epoch, loss, lr, samples_per_second, .. } = *metrics;
        let seconds = metrics.data_seconds + metrics.compute_seconds + metrics.waiting_seconds;
        let speed = match samples_per_second {
            Some(speed) => format!("{} {}/s", rounded(speed), self.unit),
            None => format!("{} steps/s", rounded(seconds.recip())),
        };
        self.bar.set_position(step);
        let left = self.bar.length().and_then(|planned| {
            let (done, planned) =
                self.work.as_mut().map_or((step, planned), |work| (work.done_after(step), work.total));
            self.pace.time_left(done, planned, metrics.time)
        });
        let parts = [
            epoch.map(|epoch| format!("epoch {epoch}")),
            loss.map(|loss| format!("loss {loss:.3}")),
            lr.map(|lr| format!("lr {lr:.2e}")),
            metrics.scalars.get(GROWN_BATCH).map(|size| format!("batch {size}")),
            Some(speed),
            left.map(|left| format!("{} left", HumanDuration(left))),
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

/// The mean time of a step since this start's first one, which pays for the warm-up. The bar's own estimate
/// remembers only some seconds, so every evaluation or save would double it.
///
/// It goes by the times at which steps ended, since all but the first are shown two steps later.
#[derive(Default)]
struct Pace {
    first: Option<(u64, f64)>,
}

impl Pace {
    fn time_left(&mut self, step: u64, planned: u64, ended: f64) -> Option<Duration> {
        let (first, since) = *self.first.get_or_insert((step, ended));
        let timed = step.checked_sub(first).filter(|steps| *steps > 0)?;
        let each = (ended - since) / timed as f64;
        Duration::try_from_secs_f64(each * planned.saturating_sub(step) as f64).ok()
    }
}

/// A speed with at least two digits that count, so that a slow run does not show 0.
fn rounded(speed: f64) -> String {
    let decimals = if speed > 0.0 { (1.0 - speed.log10().floor()).clamp(0.0, 6.0) as usize } else { 0 };
    format!("{speed:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds left of 2,000 steps, after steps that ended at these seconds.
    fn seconds_left(ends: &[(u64, u64)]) -> Vec<Option<u64>> {
        let mut pace = Pace::default();
        let left = ends.iter().map(|(step, at)| pace.time_left(*step, 2000, *at as f64));
        left.map(|left| Some(left?.as_secs())).collect()
    }

    #[test]
    fn neither_the_steps_before_a_resume_nor_the_warm_up_count() {
        assert_eq!(seconds_left(&[(999, 100), (1000, 102)]), [None, Some(2000)]);
    }

    #[test]
    fn a_pause_is_spread_over_all_the_steps() {
        assert_eq!(seconds_left(&[(960, 0), (999, 78), (1000, 90)]), [None, Some(2002), Some(2250)]);
    }

    #[test]
    fn a_slow_step_does_not_show_a_speed_of_0() {
        assert_eq!([5245.4, 12.3, 1.26, 0.0421].map(rounded), ["5245", "12", "1.3", "0.042"]);
    }

    #[test]
    fn nothing_is_left_past_the_plan() {
        assert_eq!(seconds_left(&[(1, 0), (2001, 10)]), [None, Some(0)]);
    }
}
