//! Curves as inline SVG. It has no text but numbers.

use std::error::Error;

use plotters::prelude::*;

pub(super) const INKS: [RGBColor; 3] =
    [RGBColor(31, 102, 178), RGBColor(222, 132, 20), RGBColor(120, 120, 120)];

/// At most three curves, over steps up to `last_step`.
pub(super) fn draw(
    curves: &[Vec<(f64, f64)>],
    last_step: u64,
    is_logarithmic: bool,
) -> Result<String, Box<dyn Error>> {
    let height = |value: f64| if is_logarithmic { value.max(1.0).log10() } else { value };
    let heights = curves.iter().flatten().map(|point| height(point.1));
    let (bottom, top) = heights.fold((0.0, 0.0), |(low, high), value| (value.min(low), value.max(high)));
    let top = if top - bottom > 1e-30 { top } else { 1.0 };

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (520, 260)).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(8)
        .margin_right(28)
        .x_label_area_size(28)
        .y_label_area_size(62)
        .build_cartesian_2d(0.0..last_step.max(5) as f64, 1.05 * bottom..1.05 * top)?;
    let label = |value: &f64| number(if is_logarithmic { 10f64.powf(*value).round() } else { *value });
    let mut mesh = chart.configure_mesh();
    mesh.x_labels(6).y_labels(6).max_light_lines(0).bold_line_style(BLACK.mix(0.1));
    mesh.label_style(("sans-serif", 18))
        .x_label_formatter(&|step| number(*step))
        .y_label_formatter(&label)
        .draw()?;
    for (points, ink) in curves.iter().zip(INKS) {
        let dots = if points.len() < 40 { 3 } else { 0 };
        let points = points.iter().map(|(step, value)| (*step, height(*value)));
        chart.draw_series(LineSeries::new(points, ink.filled().stroke_width(2)).point_size(dots))?;
    }
    drop((chart, area));
    Ok(svg)
}

/// To four significant digits.
pub(super) fn number(value: f64) -> String {
    let rounded: f64 = format!("{value:.3e}").parse().expect("a float's own text");
    if rounded == 0.0 || (1e-4..1e6).contains(&rounded.abs()) {
        format!("{}", rounded + 0.0)
    } else {
        format!("{rounded:e}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_any_size_and_sign_are_drawn() {
        for (power, last_step) in (-46..=38).zip([0, 1, 7, 1 << 40].into_iter().cycle()) {
            for [first, second] in [[1.0, 3.0], [-3.0, -1.0], [-1.0, 3.0], [0.0, 0.0], [2.0, 2.0]] {
                let size = 10f64.powi(power);
                let points = [vec![(0.0, first * size), (last_step as f64, second * size)]];
                let svg = draw(&points, last_step, power % 3 == 0).unwrap();
                assert!(svg.contains("<polyline") && svg.len() < 20_000, "{points:?}");
            }
        }
    }
}
