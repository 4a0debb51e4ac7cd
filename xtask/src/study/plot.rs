//! Plots steps against samples, with the fitted critical batch size and the meter's reading on the curve.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::subject::Subject;
use super::sweep::Sweep;

const GREY: RGBColor = RGBColor(60, 60, 60);
const FIT: RGBColor = RGBColor(31, 102, 178);
const METER: RGBColor = RGBColor(230, 159, 0);

pub fn draw(file: &Path, subjects: &[Subject], sweeps: &[Sweep]) -> Result<()> {
    let area = SVGBackend::new(file, (500 * subjects.len() as u32, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    for ((area, subject), sweep) in area.split_evenly((1, subjects.len())).iter().zip(subjects).zip(sweeps) {
        let on_fit = |batch: f64| {
            let steps = sweep.fewest_steps * (1.0 + sweep.critical_batch / batch);
            (steps * batch, steps)
        };
        let batches = subject.model.batches();
        let low = sweep.noise_scale().min(batches[0] as f64) / 1.5;
        let high = sweep.critical_batch.max(batches[batches.len() - 1] as f64) * 1.5;
        let [(_, most_steps), (most_samples, _)] = [low, high].map(on_fit);
        let mut chart = ChartBuilder::on(area)
            .caption(subject.model.title(), ("sans-serif", 20))
            .margin(14)
            .x_label_area_size(44)
            .y_label_area_size(70)
            .build_cartesian_2d(0.0..most_samples, 0.0..most_steps)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(6)
            .y_labels(7)
            .bold_line_style(BLACK.mix(0.1))
            .label_style(("sans-serif", 14))
            .x_label_formatter(&|samples| format!("{:.0}k", samples / 1e3))
            .y_label_formatter(&|steps| format!("{steps:.0}"))
            .x_desc(format!("{} to a loss of {}", subject.model.unit(), subject.model.goal()))
            .y_desc("steps")
            .draw()?;
        let curve = (0..=50).map(|at| on_fit(low * (high / low).powf(f64::from(at) / 50.0)));
        chart.draw_series(LineSeries::new(curve, FIT.stroke_width(2)))?;
        chart.draw_series(sweep.best.iter().map(|(setting, arrival)| {
            EmptyElement::at(((arrival.steps * setting.batch) as f64, arrival.steps as f64))
                + Circle::new((0, 0), 4, GREY.filled())
                + Text::new(setting.batch.to_string(), (7, -15), ("sans-serif", 14))
        }))?;
        for (name, batch, colour) in
            [("fitted critical batch", sweep.critical_batch, FIT), ("the meter", sweep.noise_scale(), METER)]
        {
            chart
                .draw_series([TriangleMarker::new(on_fit(batch), 8, colour.filled())])?
                .label(format!("{name}: {batch:.0}"))
                .legend(move |(x, y)| TriangleMarker::new((x + 10, y), 7, colour.filled()));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .background_style(WHITE)
            .border_style(BLACK.mix(0.3))
            .label_font(("sans-serif", 16))
            .draw()?;
    }
    Ok(area.present()?)
}
