//! The host's instructions in a stretch of a rank's life, as Valgrind's callgrind counts them.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

/// The functions in which threads spin while they wait for each other.
const SPINNING: [&str; 4] = ["device::handle::channel", "oneshot", "sched_yield", "yield_now"];

/// Valgrind with its arguments, if it is installed. It starts a new file in `folder` at each timed request.
pub fn counter(folder: &Path) -> Option<Command> {
    Command::new("valgrind").arg("--version").output().ok()?;
    let mut valgrind = Command::new("valgrind");
    valgrind.args([
        "--tool=callgrind",
        "--quiet",
        "--fair-sched=yes",
        "--compress-strings=no",
        "--compress-pos=no",
    ]);
    valgrind.arg("--dump-before=burn_ddp_bench::worker::seconds_each");
    valgrind.arg(format!("--callgrind-out-file={}", folder.join("instructions").display()));
    Some(valgrind)
}

/// Outside spinning and the recorder, from the start of timed request `number` to that of the next. The first is 1.
pub fn of_request(folder: &Path, number: usize) -> Result<f64> {
    let profile = std::fs::read_to_string(folder.join(format!("instructions.{}", number + 1)))
        .context("Valgrind counted nothing: a stripped program needs --no-instructions")?;
    Ok(outside_spinning(&profile))
}

fn outside_spinning(profile: &str) -> f64 {
    let mut total = 0.0;
    let mut counts = false;
    let mut is_recorder = false;
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        if let Some(object) = line.strip_prefix("ob=") {
            is_recorder = object.contains("libburn_ddp_testkit");
        } else if let Some(function) = line.strip_prefix("fn=") {
            counts = !SPINNING.iter().any(|name| function.contains(name));
        } else if line.starts_with("calls=") {
            // The next line has what the call cost, which its function has counted.
            lines.next();
        } else if counts && !is_recorder && line.starts_with(|first: char| first.is_ascii_digit()) {
            total += line.split(' ').nth(1).and_then(|count| count.parse().ok()).unwrap_or(0.0);
        }
    }
    total
}

#[cfg(test)]
mod tests {
    #[test]
    fn calls_spinning_and_the_recorder_are_left_out() {
        let profile = "ob=/bench\nfn=step\n0 5\ncfn=work\ncalls=1 0\n0 70\n0 2\n\nfn=work\n0 70\n\
                       fn=cubecl_common::device::handle::channel::start\n0 900\n\
                       ob=/libburn_ddp_testkit.so\nfn=cuLaunchKernel\n0 300\n\ntotals: 1277\n";
        assert_eq!(super::outside_spinning(profile), 77.0);
    }
}
