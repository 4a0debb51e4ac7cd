//! The results: one row for each comparison, printed as it is made.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value};

/// One contender's figure from each round.
#[derive(Debug, Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let at = share * sorted.len().saturating_sub(1) as f64;
        let value = |at: f64| sorted.get(at as usize).copied().unwrap_or(f64::NAN);
        value(at.floor()) + at.fract() * (value(at.ceil()) - value(at.floor()))
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Half the interquartile range, as a share of the median.
    fn spread(&self) -> f64 {
        (self.quantile(0.75) - self.quantile(0.25)) / 2.0 / self.median().abs()
    }

    pub fn map(&self, change: impl Fn(f64) -> f64) -> Self {
        Self(self.0.iter().copied().map(change).collect())
    }
}

impl From<f64> for Samples {
    fn from(value: f64) -> Self {
        Self(vec![value])
    }
}

/// Gives contenders turns, starting with another in each round. One that is missing gives `None`.
pub fn interleave<const N: usize>(
    rounds: usize,
    mut turn: impl FnMut(usize) -> Result<Option<f64>>,
) -> Result<[Samples; N]> {
    let mut samples: [Samples; N] = std::array::from_fn(|_| Samples::default());
    for contender in (0..rounds).flat_map(|round| (round..round + N).map(|at| at % N)) {
        samples[contender].0.extend(turn(contender)?);
    }
    Ok(samples)
}

#[derive(Debug, Default, Serialize)]
pub struct Row {
    ours: f64,
    baseline: f64,
    ratio: f64,
    unit: &'static str,
    ours_spread: f64,
    baseline_spread: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    met: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped: Option<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
    #[serde(flatten)]
    figures: Map<String, Value>,
}

impl Row {
    /// The ratio is ours ÷ the baseline's.
    pub fn share(unit: &'static str, ours: &Samples, baseline: &Samples) -> Self {
        let ours_spread = ours.spread();
        let baseline_spread = baseline.spread();
        let ours = ours.median();
        let baseline = baseline.median();
        Self { ours, baseline, ratio: ours / baseline, unit, ours_spread, baseline_spread, ..Self::default() }
    }

    /// From seconds. The ratio is our time ÷ the baseline's.
    pub fn cost(ours: &Samples, baseline: &Samples) -> Self {
        Self::share("ms", &ours.map(|seconds| 1e3 * seconds), &baseline.map(|seconds| 1e3 * seconds))
    }

    /// From seconds. The ratio is the baseline's time ÷ ours.
    pub fn speedup(ours: &Samples, baseline: &Samples) -> Self {
        let cost = Self::cost(ours, baseline);
        Self { ratio: 1.0 / cost.ratio, ..cost }
    }

    pub fn ratio(&self) -> f64 {
        self.ratio
    }

    pub fn at_least(self, target: impl Into<Option<f64>>) -> Self {
        self.aim(">=", target.into(), f64::ge)
    }

    pub fn at_most(self, target: impl Into<Option<f64>>) -> Self {
        self.aim("<=", target.into(), f64::le)
    }

    /// The ratio may be this far from 1.
    pub fn within(self, distance: impl Into<Option<f64>>) -> Self {
        self.aim("1 ±", distance.into(), |ratio, distance| (ratio - 1.0).abs() <= *distance)
    }

    fn aim(self, sign: &str, target: Option<f64>, meets: fn(&f64, &f64) -> bool) -> Self {
        let target = target.filter(|target| target.is_finite() && self.ratio.is_finite());
        Self {
            met: target.map(|target| meets(&self.ratio, &target)),
            target: target.map(|target| format!("{sign} {target:.2}")),
            ..self
        }
    }

    pub fn or_skipped(self, reason: &'static str) -> Self {
        Self { skipped: self.ratio.is_nan().then_some(reason), ..self }
    }

    pub fn note(mut self, note: Option<impl Into<String>>) -> Self {
        self.notes.extend(note.map(Into::into));
        self
    }

    /// A further figure, which is left out if it is NaN.
    pub fn with(mut self, key: &str, value: f64) -> Self {
        self.figures.extend(value.is_finite().then(|| (key.into(), value.into())));
        self
    }
}

#[derive(Default, Serialize)]
pub struct Table(Map<String, Value>);

impl Table {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A row that is no comparison, and that its suite has printed.
    pub fn add_counts(&mut self, name: String, row: Value) {
        self.0.insert(name, row);
    }

    pub fn add(&mut self, name: impl Into<String>, row: Row) {
        let name = name.into();
        if self.is_empty() {
            println!("{:<34} {:>20} {:>20} {:>7}  target", "row", "ours", "baseline", "ratio");
        }
        let (scale, unit) = if row.unit == "bytes" { (1e-6, "MB") } else { (1.0, row.unit) };
        let cell = |value: f64, spread: f64| match (value * scale, spread) {
            (value, _) if value.is_nan() => "-".into(),
            (value, 0.0) => format!("{value:.1} {unit}"),
            (value, spread) => {
                format!("{value:.*} {unit} ±{:.0}%", if value < 10.0 { 3 } else { 1 }, 100.0 * spread)
            }
        };
        let verdict = row
            .target
            .as_ref()
            .map(|target| format!("{target} {}", if row.met == Some(true) { "met" } else { "MISSED" }));
        let figures =
            row.figures.iter().map(|(key, value)| format!("{key} {:.2}", value.as_f64().unwrap_or(f64::NAN)));
        let remarks: Vec<_> = verdict
            .into_iter()
            .chain(row.skipped.map(|reason| format!("skipped: {reason}")))
            .chain(figures)
            .chain(row.notes.clone())
            .collect();
        let ratio = if row.ratio.is_nan() { "-".into() } else { format!("{:.3}", row.ratio) };
        println!(
            "{name:<34} {:>20} {:>20} {ratio:>7}  {}",
            cell(row.ours, row.ours_spread),
            cell(row.baseline, row.baseline_spread),
            remarks.join("; ")
        );
        self.0.insert(name, serde_json::json!(row));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_medians_and_a_verdict_or_is_skipped() {
        let ours = Samples(vec![9.0, 1.0, 2.0, 3.0, 2.0]);
        let row = serde_json::json!(Row::speedup(&ours, &5.0.into()).at_least(3.0).or_skipped("absent"));
        assert_eq!(
            (&row["ours"], &row["ratio"], &row["met"], &row["ours_spread"]),
            (&2000.0.into(), &2.5.into(), &false.into(), &0.25.into())
        );
        let row =
            serde_json::json!(Row::speedup(&ours, &Samples::default()).at_least(3.0).or_skipped("absent"));
        assert!(row["ratio"].is_null() && row["met"].is_null() && row["skipped"] == "absent");
    }
}
