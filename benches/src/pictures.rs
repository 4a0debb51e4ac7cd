//! The benchmark's two SVG pictures.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::timeline::{Span, Timeline};

const OURS: RGBColor = RGBColor(31, 102, 178);
const THEIRS: RGBColor = RGBColor(230, 159, 0);
const FONT: (&str, i32) = ("sans-serif", 17);

/// Each point has a world size, and our samples a second and PyTorch's, which may be NaN.
pub fn scaling_curve(file: &Path, title: &str, points: &[(usize, [f64; 2])]) -> Result<()> {
    let area = SVGBackend::new(file, (720, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let curve = |speed: &dyn Fn(usize, [f64; 2]) -> f64| -> Vec<_> {
        points
            .iter()
            .map(|(size, speeds)| (*size as f64, speed(*size, *speeds)))
            .filter(|point| point.1.is_finite())
            .collect()
    };
    let curves = [
        ("burn-ddp, if linear", curve(&|size, _| size as f64 * points[0].1[0]), RGBColor(170, 170, 170)),
        ("burn-ddp", curve(&|_, speeds| speeds[0]), OURS),
        ("PyTorch DDP", curve(&|_, speeds| speeds[1]), THEIRS),
    ];
    let top = 1.1 * curves.iter().flat_map(|curve| &curve.1).map(|point| point.1).fold(0.0, f64::max);
    let mut builder = ChartBuilder::on(&area);
    builder.caption(title, FONT).margin(16).x_label_area_size(42).y_label_area_size(70);
    // An integer axis without light lines sends plotters into an endless loop.
    let mut chart = builder.build_cartesian_2d(0.0..points[points.len() - 1].0 as f64 + 0.2, 0.0..top)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(FONT)
        .x_labels(points.len() + 2)
        .x_label_formatter(&|size| size.to_string())
        .x_desc("ranks")
        .y_desc("samples a second")
        .draw()?;
    for (name, curve, colour) in curves.into_iter().filter(|curve| !curve.1.is_empty()) {
        let series =
            chart.draw_series(LineSeries::new(curve, colour.filled().stroke_width(2)).point_size(4))?;
        series
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2)));
    }
    chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).label_font(FONT).draw()?;
    Ok(area.present()?)
}

pub fn overlap(file: &Path, timeline: &Timeline) -> Result<()> {
    let area = SVGBackend::new(file, (900, 270)).into_drawing_area();
    area.fill(&WHITE)?;
    let forward = Span { dur: timeline.named("backward").map(|span| span.ts).sum(), ..Span::default() };
    let of = |category: &str| timeline.0.iter().filter(|span| span.cat == category).collect();
    let lanes: [(&str, Vec<&Span>, RGBColor); 5] = [
        ("optimizer", timeline.named("optimizer").collect(), OURS),
        ("waiting", of("waiting"), RGBColor(204, 70, 60)),
        ("all-reduce", of("communication"), THEIRS),
        ("backward", timeline.named("backward").collect(), OURS),
        ("forward", vec![&forward], OURS),
    ];
    let end = timeline.0.iter().map(Span::end).fold(0.0, f64::max) / 1e3;
    let mut builder = ChartBuilder::on(&area);
    builder
        .caption("One step on rank 0, over a simulated link as slow as backward", FONT)
        .margin(14)
        .x_label_area_size(42)
        .y_label_area_size(90);
    let mut chart = builder.build_cartesian_2d(0.0..end, -0.5..4.5)?;
    let name = |lane: &f64| lanes[lane.round() as usize].0.to_owned();
    chart
        .configure_mesh()
        .disable_mesh()
        .y_labels(5)
        .y_label_formatter(&name)
        .label_style(FONT)
        .x_desc("milliseconds")
        .draw()?;
    for ((_, spans, colour), lane) in lanes.iter().zip((0..).map(f64::from)) {
        for style in [colour.filled(), WHITE.stroke_width(1)] {
            chart.draw_series(spans.iter().map(|span| {
                Rectangle::new([(span.ts / 1e3, lane - 0.35), (span.end() / 1e3, lane + 0.35)], style)
            }))?;
        }
    }
    Ok(area.present()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_curve_is_drawn_with_or_without_the_peer() {
        let file = burn_ddp_testkit::scratch().join("curve.svg");
        for theirs in [30.0, f64::NAN] {
            super::scaling_curve(&file, "mlp", &[(1, [10.0, theirs]), (2, [19.0, theirs])]).unwrap();
            assert_eq!(std::fs::read_to_string(&file).unwrap().contains("PyTorch DDP"), theirs == 30.0);
        }
    }
}
