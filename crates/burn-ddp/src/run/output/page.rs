//! `report.html`: one page, with nothing to fetch. The template escapes all text.

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde_json::Value;

use super::chart::{self, Axis, Curve};
use crate::run::advice::Diagnosis;
use crate::run::metrics::OWN_NAMES;
use crate::run::models::Record;

const MOST_RANKS: usize = 16;
const PARTS: [&str; 3] = ["compute", "data", "waiting"];

/// What a report says beside its curves.
pub(crate) struct Overview {
    pub(in crate::run) state: &'static str,
    pub(in crate::run) steps: u64,
    /// What the losses' counts are of.
    pub(in crate::run) unit: String,
    pub(in crate::run) world_size: usize,
    pub(in crate::run) notes: BTreeMap<String, Value>,
    pub(in crate::run) setup: BTreeMap<String, Value>,
    pub(in crate::run) best: Option<Record>,
    pub(in crate::run) diagnosis: Option<Diagnosis>,
}

pub(super) fn render(
    title: &str,
    overview: &Overview,
    curves: &BTreeMap<String, Curve>,
    resumes: &[u64],
) -> String {
    let Overview { state, steps, unit, world_size, notes, setup, best, diagnosis } = overview;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width";
            title { (title) }
            style { (PreEscaped(include_str!("page.css"))) }
            h1 { (title) }
            p { (state) " at step " (steps) ", at a world size of " (world_size) "." }
            @if !resumes.is_empty() {
                p { "A red line marks each resume. The last was at step " (resumes[resumes.len() - 1]) "." }
            }
            dl {
                @for (name, value) in notes {
                    div { dt { (name) } dd { (text(value)) } }
                }
                @if let Some(Record { name, value, step }) = best {
                    div { dt { "best " (name) ", at step " (step) } dd { (chart::number(*value)) } }
                }
            }
            main { (figures(curves, *steps, resumes, unit)) }
            @if let Some(diagnosis) = diagnosis {
                h2 { "Where a step's time goes" }
                (ranks(diagnosis))
                h2 { "Advice" }
                ul {
                    @for sentence in diagnosis.advice() { li { (sentence) } }
                    @if diagnosis.noise.is_none() {
                        li { "To learn whether more ranks would pay, turn on the noise meter." }
                    }
                }
            }
            h2 { "Setup" }
            ul { @for (name, value) in setup { li { (name) ": " (text(value)) } } }
        }
    };
    page.into_string()
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.as_f64().map(chart::number).unwrap_or_default(),
        other => other.to_string(),
    }
}

fn figures(curves: &BTreeMap<String, Curve>, last_step: u64, resumes: &[u64], unit: &str) -> Markup {
    let points = |name: &str| curves.get(name).map(Curve::points).unwrap_or_default();
    let figure = |caption: Markup, curves: &[Vec<(f64, f64)>], axis| {
        html! {
            @if curves.iter().any(|points| !points.is_empty()) {
                figure {
                    figcaption { (caption) }
                    @match chart::draw(curves, last_step, resumes, axis) {
                        Ok(svg) => (PreEscaped(svg)),
                        Err(error) => p { "It could not be drawn: " (error) },
                    }
                }
            }
        }
    };
    let single = |caption: &str, name: &str, axis| figure(html! { (caption) }, &[points(name)], axis);
    let milliseconds = PARTS.map(|part| {
        points(&format!("{part}_seconds")).into_iter().map(|(step, seconds)| (step, 1e3 * seconds)).collect()
    });
    let legend = html! { "Milliseconds:" @for part in PARTS { " " span class=(part) { (part) } } };
    html! {
        (single("Training loss", "loss", Axis::Fitted))
        @for name in curves.keys().filter(|name| !OWN_NAMES.contains(&name.as_str())) {
            (single(name, name, Axis::Fitted))
        }
        (single("Learning rate", "lr", Axis::FromZero))
        (single("Gradient norm", "grad_norm", Axis::FromZero))
        (single(&format!("Speed, in {unit} a second"), "samples_per_second", Axis::FromZero))
        (figure(legend, &milliseconds, Axis::FromZero))
        (single(&format!("Noise scale, in {unit}"), "noise_scale", Axis::Logarithmic))
    }
}

/// Of many ranks, the busiest.
fn ranks(diagnosis: &Diagnosis) -> Markup {
    let mut shown: Vec<_> = diagnosis.ranks.iter().enumerate().collect();
    shown.sort_by(|a, b| b.1.busy().total_cmp(&a.1.busy()));
    shown.truncate(MOST_RANKS);
    shown.sort_by_key(|(rank, _)| *rank);
    let shares = diagnosis.shares();
    let longest = shown.iter().map(|(_, times)| times.total()).fold(f64::MIN_POSITIVE, f64::max);
    html! {
        table {
            tr { th { "rank" } th { "share" } @for part in PARTS { th class=(part) { (part) } } th {} }
            @for (rank, times) in &shown {
                @let parts = [times.compute, times.data, times.waiting];
                tr {
                    td { (rank) }
                    td { (format!("{:.0}%", 100.0 * shares[*rank])) }
                    @for seconds in parts { td { (format!("{:.1}", 1e3 * seconds)) } }
                    td { div {
                        @for (part, seconds) in PARTS.iter().zip(parts) {
                            span class=(part) style=(format!("width: {:.1}%", 100.0 * seconds / longest)) {}
                        }
                    } }
                }
            }
        }
        small {
            "Each rank's share of the micro-batches, and its mean milliseconds without evaluations and saves, since this job's first step."
            @if shown.len() < diagnosis.ranks.len() { " These are the " (shown.len()) " busiest ranks." }
        }
    }
}
