//! Records what computed and what communicated when, and writes it for Perfetto.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, Once};
use std::time::Instant;

use burn_ddp_launch::internal::{lock, say};
use serde_json::json;

/// A long run keeps its first spans only.
const MAX_SPANS: usize = 100_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    Compute,
    Communication,
    /// Compute that stood still for a collective: the exposed part of communication.
    Waiting,
    /// The host stood still until other ranks had made a call. It may be inside a span of compute.
    OtherRanks,
    /// Moments at which a rank was found to be behind.
    Delays,
}

const LANES: [&str; 5] = ["compute", "communication", "waiting", "other ranks", "delays"];

/// A moment on the host's clock or on a GPU stream.
#[derive(Clone)]
pub(crate) enum Stamp {
    Host(Instant),
    #[cfg(feature = "cuda")]
    Device(std::sync::Arc<dyn crate::transport::nccl::platform::Event>),
}

impl Stamp {
    pub(crate) fn now() -> Self {
        Self::Host(Instant::now())
    }

    /// Microseconds since `origin`, which may be later. `None` across different clocks.
    fn since(&self, origin: &Self) -> Option<f64> {
        match (self, origin) {
            (Self::Host(at), Self::Host(origin)) => {
                let after = at.duration_since(*origin);
                let before = origin.duration_since(*at);
                Some((after.as_secs_f64() - before.as_secs_f64()) * 1e6)
            }
            #[cfg(feature = "cuda")]
            (Self::Device(at), Self::Device(origin)) => Some(at.milliseconds_since(&**origin)? * 1e3),
            #[cfg(feature = "cuda")]
            _ => None,
        }
    }
}

pub(crate) struct Trace {
    folder: PathBuf,
    spans: Mutex<Vec<(Lane, String, Stamp, Stamp)>>,
    delays: Mutex<Delays>,
    finished: Once,
}

/// For a rank and a cause, the number of delays and their seconds.
type Delays = BTreeMap<(usize, String), (usize, f64)>;

impl Trace {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { folder, spans: Mutex::default(), delays: Mutex::default(), finished: Once::new() }
    }

    pub(crate) fn record(&self, lane: Lane, name: &str, start: Stamp, end: Stamp) {
        let mut spans = lock(&self.spans);
        if spans.len() < MAX_SPANS {
            spans.push((lane, name.to_owned(), start, end));
        }
    }

    pub(crate) fn record_delay(&self, rank: usize, cause: String, seconds: f64, at: Stamp) {
        let name = format!("rank {rank} is {:.1} ms behind in {cause}", 1e3 * seconds);
        self.record(Lane::Delays, &name, at.clone(), at);
        let mut delays = lock(&self.delays);
        let (count, total) = delays.entry((rank, cause)).or_default();
        *count += 1;
        *total += seconds;
    }

    /// A clause for the trace's summary line, which names the costliest delay.
    fn worst_delay(&self) -> Option<String> {
        let delays = lock(&self.delays);
        let ((rank, cause), (count, total)) = delays.iter().max_by(|a, b| a.1.1.total_cmp(&b.1.1))?;
        let mean = 1e3 * total / *count as f64;
        Some(format!("; rank {rank} was {mean:.1} ms behind in {cause}, on average over {count} steps"))
    }

    /// Writes the file, and prints how much communication was exposed, the first time that it is called.
    pub(crate) fn finish(&self, rank: usize, has_failed: bool) {
        self.finished.call_once(|| self.write(rank, has_failed));
    }

    fn write(&self, rank: usize, has_failed: bool) {
        let spans = lock(&self.spans);
        // After a failure a device's timestamps may never arrive.
        if has_failed && !spans.iter().all(|span| matches!(span.2, Stamp::Host(_))) {
            return;
        }
        // The trace starts with training, because start-up's broadcasts cannot overlap with anything.
        let first = spans.iter().find(|span| span.0 == Lane::Compute).or(spans.first());
        let Some((_, _, origin, _)) = first else { return };
        let name_lane = |(tid, name)| json!({"ph": "M", "name": "thread_name", "pid": rank, "tid": tid, "args": {"name": name}});
        let mut events: Vec<_> = LANES.iter().enumerate().map(name_lane).collect();
        let mut totals = [0.0; LANES.len()];
        for (lane, name, start, end) in spans.iter() {
            if let (Some(ts @ 0.0..), Some(dur)) = (start.since(origin), end.since(start)) {
                let tid = *lane as usize;
                totals[tid] += dur / 1e3;
                let kind = if *lane == Lane::Delays { "i" } else { "X" };
                events.push(json!({"ph": kind, "name": name, "cat": LANES[tid], "pid": rank, "tid": tid, "ts": ts, "dur": dur}));
            }
        }
        let path = self.folder.join(format!("trace-rank-{rank}.json"));
        let text = json!({"traceEvents": events}).to_string();
        match std::fs::create_dir_all(&self.folder).and_then(|()| std::fs::write(&path, text)) {
            Ok(()) => say::info(format!(
                "{:.1} ms of communication, {:.1} ms exposed{}; trace in {}",
                totals[Lane::Communication as usize],
                totals[Lane::Waiting as usize],
                self.worst_delay().unwrap_or_default(),
                path.display()
            )),
            Err(error) => say::warn(format!("could not write {}: {error}", path.display())),
        }
    }
}
