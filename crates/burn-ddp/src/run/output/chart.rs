//! Curves as inline SVG. It has no text but numbers.

use std::error::Error;
use std::ops::Range;

use plotters::prelude::*;

pub(super) const INKS: [RGBColor; 3] =
    [RGBColor(31, 102, 178), RGBColor(222, 132, 20), RGBColor(120, 120, 120)];

const RESUME_INK: RGBColor = RGBColor(200, 40, 40);

const MOST_POINTS: usize = 600;

/// A metric over any number of steps, in bounded memory: the means of stretches of equally many values.
#[derive(Default)]
pub(super) struct Curve {
    /// The sums of each stretch's steps and values, and their number.
    stretches: Vec<[f64; 3]>,
    /// How often the stretches have doubled.
    doublings: u32,
}

impl Curve {
    /// A value past an f32's range cannot be drawn, and is left out.
    pub(super) fn add(&mut self, step: u64, value: f64) {
        if !(value as f32).is_finite() {
            return;
        }
        let sum = |a: [f64; 3], b: [f64; 3]| std::array::from_fn(|at| a[at] + b[at]);
        let point = [step as f64, value, 1.0];
        let full = (1u64 << self.doublings) as f64;
        if let Some(last) = self.stretches.last_mut().filter(|last| last[2] < full) {
            *last = sum(*last, point);
            return;
        }
        if self.stretches.len() == MOST_POINTS {
            self.stretches = self.stretches.chunks(2).map(|pair| sum(pair[0], pair[1])).collect();
            self.doublings += 1;
        }
        self.stretches.push(point);
    }

    pub(super) fn points(&self) -> Vec<(f64, f64)> {
        self.stretches.iter().map(|[steps, values, count]| (steps / count, values / count)).collect()
    }
}

/// The vertical axis.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Axis {
    /// From the lowest value to the highest, so that a loss that falls by a tenth shows.
    Fitted,
    FromZero,
    /// From 1.
    Logarithmic,
}

/// The heights that the axis spans, with a margin.
fn span(heights: impl Iterator<Item = f64>, axis: Axis) -> Range<f64> {
    let zero = (axis != Axis::Fitted).then_some(0.0);
    let heights: Vec<_> = heights.chain(zero).collect();
    let low = heights.iter().copied().reduce(f64::min).unwrap_or(0.0);
    let high = heights.iter().copied().reduce(f64::max).unwrap_or(0.0);
    // Labels have four digits, so a narrower axis would repeat them.
    let margin = (0.05 * (high - low)).max(0.005 * low.abs().max(high.abs()));
    let margin = if margin > 1e-30 { margin } else { 1.0 };
    let bottom = if low >= 0.0 { (low - margin).max(0.0) } else { low - margin };
    bottom..high + margin
}

/// At most three curves, over steps up to `last_step`, with a vertical line at each of the `resumes`.
pub(super) fn draw(
    curves: &[Vec<(f64, f64)>],
    last_step: u64,
    resumes: &[u64],
    axis: Axis,
) -> Result<String, Box<dyn Error>> {
    let is_logarithmic = axis == Axis::Logarithmic;
    let height = |value: f64| if is_logarithmic { value.max(1.0).log10() } else { value };
    let heights = curves.iter().flatten().map(|point| height(point.1));
    let span = span(heights, axis);

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (520, 260)).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(8)
        .margin_right(28)
        .x_label_area_size(28)
        .y_label_area_size(62)
        .build_cartesian_2d(0.0..last_step.max(5) as f64, span.clone())?;
    let label = |value: &f64| number(if is_logarithmic { 10f64.powf(*value).round() } else { *value });
    let mut mesh = chart.configure_mesh();
    mesh.x_labels(6).y_labels(6).max_light_lines(0).bold_line_style(BLACK.mix(0.1));
    mesh.label_style(("sans-serif", 18))
        .x_label_formatter(&|step| number(*step))
        .y_label_formatter(&label)
        .draw()?;
    let line =
        |step: &u64| PathElement::new([span.start, span.end].map(|end| (*step as f64, end)), RESUME_INK);
    chart.draw_series(resumes.iter().map(line))?;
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
    fn a_losss_axis_fits_its_values_and_a_speeds_starts_at_zero() {
        assert_eq!(span([30.0, 50.0].into_iter(), Axis::Fitted), 29.0..51.0);
        assert_eq!(span([30.0, 40.0].into_iter(), Axis::FromZero), 0.0..42.0);
    }

    #[test]
    fn each_resume_has_a_red_line() {
        let svg = draw(&[vec![(0.0, 2.0), (9.0, 1.0)]], 9, &[3, 6], Axis::Fitted).unwrap();
        assert_eq!(svg.matches("#C82828").count(), 2);
    }

    #[test]
    fn values_of_any_size_and_sign_are_drawn() {
        for (power, last_step) in (-46..=38).zip([0, 1, 7, 1 << 40].into_iter().cycle()) {
            for [first, second] in [[1.0, 3.0], [-3.0, -1.0], [-1.0, 3.0], [0.0, 0.0], [2.0, 2.0]] {
                let size = 10f64.powi(power);
                let points = [vec![(0.0, first * size), (last_step as f64, second * size)]];
                let axis = [Axis::Fitted, Axis::FromZero, Axis::Logarithmic][power.rem_euclid(3) as usize];
                let svg = draw(&points, last_step, &[], axis).unwrap();
                assert!(svg.contains("<polyline") && svg.len() < 20_000, "{points:?}");
            }
        }
    }

    #[test]
    fn a_long_line_stays_on_that_line_in_few_points() {
        let mut curve = Curve::default();
        (1..=100_001).for_each(|step| curve.add(step, 3.0 * step as f64));
        curve.add(100_002, f64::MAX);
        let points = curve.points();
        assert!(
            (MOST_POINTS / 2..=MOST_POINTS).contains(&points.len()) && points[points.len() - 1].0 > 99_800.0
        );
        assert!(points.iter().all(|(step, value)| (value - 3.0 * step).abs() < 1e-6));
    }
}
