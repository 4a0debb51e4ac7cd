//! The steps of a rank's Perfetto trace.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

/// In microseconds.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Span {
    pub name: String,
    pub cat: String,
    pub ts: f64,
    pub dur: f64,
}

impl Span {
    pub fn end(&self) -> f64 {
        self.ts + self.dur
    }

    /// The bytes of a span such as `all_reduce(Sum, f32 [1024])`.
    fn f32_bytes(&self) -> Option<f64> {
        Some(
            4.0 * self
                .name
                .strip_prefix("all_reduce")?
                .split_once('[')?
                .1
                .split_once(']')?
                .0
                .parse::<f64>()
                .ok()?,
        )
    }
}

/// Spans from the end of the step before, which is time 0.
pub struct Timeline(pub Vec<Span>);

impl Timeline {
    /// Every step but the first.
    pub fn steps(file: &Path) -> Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct Trace {
            #[serde(rename = "traceEvents")]
            spans: Vec<Span>,
        }
        let Trace { spans } = serde_json::from_slice(
            &std::fs::read(file).with_context(|| format!("{} is missing", file.display()))?,
        )?;
        let ends: Vec<_> = spans.iter().filter(|span| span.name == "optimizer").map(Span::end).collect();
        ensure!(ends.len() > 1, "{} has no whole step", file.display());
        let step = |ends: &[f64]| {
            let within = spans.iter().filter(|span| (ends[0]..ends[1]).contains(&span.ts));
            Self(within.map(|span| Span { ts: span.ts - ends[0], ..span.clone() }).collect())
        };
        Ok(ends.windows(2).map(step).collect())
    }

    pub fn seconds_in(&self, category: &str) -> f64 {
        self.0.iter().filter(|span| span.cat == category).map(|span| span.dur / 1e6).sum()
    }

    pub fn named(&self, name: &'static str) -> impl Iterator<Item = &Span> {
        self.0.iter().filter(move |span| span.name == name)
    }

    /// The step's time if buckets went one at a time, each taking `seconds` of its bytes.
    pub fn step_seconds(&self, seconds: impl Fn(f64) -> f64) -> f64 {
        let buckets = self.named("send bucket").zip(self.0.iter().filter_map(Span::f32_bytes));
        let sent =
            buckets.fold(0.0, |free: f64, (packed, bytes)| free.max(packed.end() / 1e6) + seconds(bytes));
        let computed = self.named("backward").map(Span::end).sum::<f64>() / 1e6;
        sent.max(computed) + self.named("optimizer").map(|span| span.dur).sum::<f64>() / 1e6
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_waits_for_backward_and_for_the_bucket_before_it() {
        let span = |name: &str, ts: f64, dur: f64| Span {
            name: name.into(),
            ts: ts * 1e6,
            dur: dur * 1e6,
            cat: String::new(),
        };
        let bucket = |ready| [span("send bucket", ready, 0.0), span("all_reduce(Sum, f32 [25])", 0.0, 0.0)];
        let timeline = Timeline(
            [bucket(2.0), bucket(3.0), [span("backward", 1.0, 4.0), span("optimizer", 9.0, 1.0)]].concat(),
        );
        assert_eq!(timeline.step_seconds(|_| 0.5), 6.0);
        assert_eq!(timeline.step_seconds(|bytes| bytes / 25.0), 11.0);
    }
}
