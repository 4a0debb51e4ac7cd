//! `report.html`: the run's curves as inline SVG, with nothing to fetch.

use anyhow::Result;
use plotters::prelude::*;

use crate::metrics::Line;

/// Longer curves are drawn as the means of equal stretches.
const MOST_POINTS: usize = 400;
/// It spans orders of magnitude, so its logarithm is drawn.
const NOISE: &str = "Noise scale, samples";
const INK: RGBColor = RGBColor(31, 102, 178);

/// `headline` goes into the page as it is, so it must hold no text from the user.
pub fn page(headline: &str, lines: &[Line]) -> Result<String> {
    type Pick = fn(&Line) -> Option<f64>;
    let curves: [(&str, Pick); 5] = [
        ("Training loss", |line| Some(line.loss)),
        ("Test accuracy, %", |line| line.test_accuracy.map(|accuracy| 100.0 * accuracy)),
        ("Learning rate", |line| Some(line.lr)),
        ("Throughput, samples a second", |line| Some(line.samples_per_second)),
        (NOISE, |line| line.noise_scale.map(|scale| scale.max(1.0).log10())),
    ];
    let mut figures = String::new();
    for (title, pick) in curves {
        let points: Vec<_> = lines.iter().filter_map(|line| Some((line.step as f64, pick(line)?))).collect();
        let body = match lines.last() {
            Some(last) if !points.is_empty() => chart(&points, last.step as f64, title == NOISE)?,
            _ if title == NOISE => "<p>Not measured. Pass <code>--noise-scale</code>.</p>".into(),
            _ => "<p>No steps were taken.</p>".into(),
        };
        figures += &format!("<figure><figcaption>{title}</figcaption>{body}</figure>\n");
    }
    Ok(format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\n\
         <title>resnet-cifar</title>\n<style>\
         body {{ font: 16px system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #222; background: #fff }}\
         main {{ display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); gap: 1.5em }}\
         figure {{ margin: 0 }} figcaption {{ font-weight: 600 }} svg {{ width: 100%; height: auto }}\
         </style>\n<h1>resnet-cifar</h1><p>{headline}.</p>\n<main>\n{figures}</main></html>\n"
    ))
}

fn chart(points: &[(f64, f64)], last_step: f64, logarithmic: bool) -> Result<String> {
    let mean = |stretch: &[(f64, f64)]| {
        let sum = stretch.iter().fold((0.0, 0.0), |sum, point| (sum.0 + point.0, sum.1 + point.1));
        (sum.0 / stretch.len() as f64, sum.1 / stretch.len() as f64)
    };
    let points: Vec<_> = points.chunks(points.len().div_ceil(MOST_POINTS)).map(mean).collect();
    let top = 1.05 * points.iter().map(|point| point.1).fold(1e-9, f64::max);
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (520, 280)).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(12)
        .x_label_area_size(40)
        .y_label_area_size(55)
        .build_cartesian_2d(0.0..last_step, 0.0..top)?;
    let round = |value: &f64| format!("{}", (value * 1e6).round() / 1e6);
    let height = |value: &f64| if logarithmic { format!("{:.0}", 10f64.powf(*value)) } else { round(value) };
    let mut mesh = chart.configure_mesh();
    mesh.x_labels(6)
        .y_labels(6)
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(("sans-serif", 16));
    mesh.x_label_formatter(&round).y_label_formatter(&height).x_desc("step").draw()?;
    let dots = if points.len() < 40 { 3 } else { 0 };
    chart.draw_series(LineSeries::new(points, INK.filled().stroke_width(2)).point_size(dots))?;
    drop((chart, area));
    Ok(svg)
}
