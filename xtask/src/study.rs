//! Do the large-batch rules work? Trains the example on CIFAR-10 with and without them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use plotters::prelude::*;
use serde::Deserialize;

use crate::cargo::{self, Device};

const RUNS: [&str; 4] = ["small", "unscaled", "scaled", "warmup"];
const COLOURS: [RGBColor; 4] =
    [RGBColor(60, 60, 60), RGBColor(230, 159, 0), RGBColor(204, 70, 60), RGBColor(31, 102, 178)];

#[derive(clap::Args)]
pub struct Args {
    /// CIFAR-10, as the example takes it. It is downloaded if it is not there.
    #[arg(long, default_value = "data")]
    data: PathBuf,
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// 1, 2, 4 or 8, so that on GPUs batch norm sees at least 128 samples of the large batch.
    /// [default: 2 on the CPU, 1 on GPUs]
    #[arg(long)]
    ranks: Option<usize>,
    /// [default: 2 of ResNet-8 on the CPU, 164 of ResNet-20 on GPUs]
    #[arg(long)]
    epochs: Option<usize>,
    /// Which runs to make, with commas.
    #[arg(long, value_delimiter = ',', default_values = RUNS, value_parser = RUNS)]
    runs: Vec<String>,
    /// Where the runs, study.svg and study.md go. The same command resumes an interrupted study.
    #[arg(long, default_value = "runs/study")]
    out: PathBuf,
}

#[derive(Deserialize)]
struct Line {
    loss: f64,
    test_accuracy: Option<f64>,
    noise_scale: Option<f64>,
}

pub fn run(args: Args) -> Result<()> {
    let (model, ranks, epochs) =
        if args.device == Device::Cpu { ("resnet8", 2, 2) } else { ("resnet20", 1, 164) };
    let ranks = args.ranks.unwrap_or(ranks);
    let epochs = args.epochs.unwrap_or(epochs);
    ensure!([1, 2, 4, 8].contains(&ranks), "--ranks is {ranks}, but must be 1, 2, 4 or 8");
    let program = cargo::program("resnet-cifar", &args.device.features())?;
    let warmup = format!("--warmup-epochs {}", (epochs as f64 / 3.0).min(5.0));
    let settings = [
        ("batch 128", 128, "--warmup-epochs 0"),
        ("batch 1024, unscaled", 1024, "--no-lr-scaling"),
        ("batch 1024, scaled", 1024, "--warmup-epochs 0"),
        ("batch 1024, scaled with warmup", 1024, &warmup),
    ];
    let mut table = String::from(
        "| Run | Steps | Final training loss | Test accuracy | Noise scale at half time |\n|---|---|---|---|---|\n",
    );
    let mut curves = Vec::new();
    for (((title, global_batch, flags), name), colour) in settings.into_iter().zip(RUNS).zip(COLOURS) {
        if !args.runs.iter().any(|run| run == name) {
            continue;
        }
        println!("== {title}");
        let out = args.out.join(format!("{model}-{epochs}-epochs-{ranks}-ranks-{name}"));
        // On the CPU the large batch is accumulated, so that batch norm sees as many samples in every run.
        let accumulate = if args.device == Device::Cpu { global_batch / 128 } else { 1 };
        let common = format!(
            "--device {} --ranks {ranks} --model {model} --epochs {epochs} --batch-size {} --accumulate {accumulate} --checkpoint-every 200 --resume {flags}",
            args.device.name(),
            global_batch / ranks / accumulate
        );
        if !out.join("summary.json").exists() {
            let mut example = Command::new(&program);
            example.args(common.split(' ')).args((ranks > 1).then_some("--noise-scale"));
            cargo::run(example.arg("--data").arg(&args.data).arg("--download").arg("--out").arg(&out))?;
            ensure!(out.join("summary.json").exists(), "the run was stopped: repeat the command to resume");
        }
        let text = std::fs::read_to_string(out.join("metrics.jsonl"))?;
        let lines = text.lines().map(serde_json::from_str).collect::<Result<Vec<Line>, _>>()?;
        let losses = smooth(&lines, epochs);
        let last = lines.last().context("the run took no step")?;
        let loss = losses[losses.len() - 1].1;
        let accuracy = 100.0 * last.test_accuracy.unwrap_or(f64::NAN);
        let noise = lines[(lines.len() - 1) / 2]
            .noise_scale
            .map_or("not measured".into(), |scale| format!("{scale:.0}"));
        table += &format!("| {title} | {} | {loss:.3} | {accuracy:.2}% | {noise} |\n", lines.len());
        let accuracies = lines
            .iter()
            .filter_map(|line| line.test_accuracy)
            .zip(1..)
            .map(|(accuracy, epoch)| (f64::from(epoch), 100.0 * accuracy));
        curves.push((title, [losses, accuracies.collect()], colour));
    }
    plot(&args.out.join("study.svg"), &curves, epochs as f64)?;
    std::fs::write(args.out.join("study.md"), &table)?;
    println!("\n{table}\nThe plot and the table are in {}.", args.out.display());
    Ok(())
}

type Curve = Vec<(f64, f64)>;

/// The mean loss over each thirtieth of the run, by epoch.
fn smooth(lines: &[Line], epochs: usize) -> Curve {
    let parts = lines.len().min(30);
    let point = |part: usize| {
        let stretch = &lines[lines.len() * part / parts..lines.len() * (part + 1) / parts];
        (
            (part as f64 + 0.5) / parts as f64 * epochs as f64,
            stretch.iter().map(|line| line.loss).sum::<f64>() / stretch.len() as f64,
        )
    };
    (0..parts).map(point).collect()
}

fn plot(file: &Path, runs: &[(&str, [Curve; 2], RGBColor)], epochs: f64) -> Result<()> {
    let area = SVGBackend::new(file, (1000, 400)).into_drawing_area();
    area.fill(&WHITE)?;
    for (panel, (area, title)) in
        area.split_evenly((1, 2)).iter().zip(["Training loss", "Test accuracy, %"]).enumerate()
    {
        let top = 1.1 * runs.iter().flat_map(|run| &run.1[panel]).map(|point| point.1).fold(0.0, f64::max);
        let mut builder = ChartBuilder::on(area);
        builder.caption(title, ("sans-serif", 20)).margin(14).x_label_area_size(40).y_label_area_size(40);
        let mut chart = builder.build_cartesian_2d(0.0..epochs, 0.0..top)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .label_style(("sans-serif", 16))
            .x_desc("epoch")
            .draw()?;
        for (title, curves, colour) in runs {
            let dots = if curves[panel].len() < 20 { 3 } else { 0 };
            let series = chart.draw_series(
                LineSeries::new(curves[panel].clone(), colour.filled().stroke_width(2)).point_size(dots),
            )?;
            series
                .label(*title)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2)));
        }
        if panel == 0 {
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::LowerLeft)
                .label_font(("sans-serif", 16))
                .draw()?;
        }
    }
    Ok(area.present()?)
}
