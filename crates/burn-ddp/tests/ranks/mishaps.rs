//! No lesser failure of a run costs a greater thing. A limit on file size fails a write the way a full disk does.

use std::fs;

use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, limit_file_size, ranks, scratch};

use crate::checkpoints::names;
use crate::common::*;
use crate::extras::Number;
use crate::run::{in_folder, lines, start, text};

fn step(run: &mut Run, replica: &mut Replica<Net>) {
    let loss = replica.model().loss(batch(10 * replica.steps() as usize + replica.group().rank()));
    run.step(replica, LR, loss).unwrap();
}

fn stored(file: &str) -> Vec<f32> {
    values(&Net::new(&Device::flex()).load_file(scratch().join(file)))
}

fn with_a_full_disk(work: impl FnOnce()) {
    limit_file_size(Some(700));
    work();
    limit_file_size(None);
}

#[test]
fn logs_checkpoints_and_the_best_model_catch_up_after_a_full_disk() {
    let output = outputs(2, || {
        let (group, _) = join();
        let config = in_folder("out").with_max_steps(12).with_checkpoint_every(4).with_keep(9);
        let (mut replica, mut run) = start(&group, config.with_best(Best::Lowest("error".into())));
        let mut best = Vec::new();
        let mut batches = run.batches(1..);
        let mut train = |steps| {
            for number in batches.by_ref().take(steps) {
                step(&mut run, &mut replica);
                run.score(&mut replica, "error", (f64::from(number) - 3.0).abs(), 1).unwrap();
                if number == 3 {
                    best = agreed(&mut replica);
                }
            }
        };
        train(2);
        with_a_full_disk(|| train(6));
        train(9);
        run.finish(&mut replica).unwrap();
        assert!(
            lines("out")
                .iter()
                .map(|line| line["error"].as_f64().unwrap() as i32)
                .eq((-2..10i32).map(i32::abs))
        );
        assert_eq!(stored("out/best.bpk"), best);
        assert_mentions(text("out", "best.json"), &[r#""step": 3"#]);
        assert_eq!(names("out/checkpoints"), ["step-00000008", "step-00000012"]);
        let events = scratch().join("out/tensorboard").read_dir().unwrap().next().unwrap().unwrap();
        let events = fs::read(events.path()).unwrap();
        assert_eq!(events.windows(5).filter(|name| name == b"error").count(), 12);
    });
    if let Some(output) = output {
        assert_mentions(output, &["metrics.jsonl has caught up", "best model is now written", "saved again"]);
    }
}

#[test]
fn a_disk_with_room_for_the_model_but_not_for_a_checkpoint_gets_the_model() {
    let output = outputs(2, || {
        let (group, _) = join();
        let (mut replica, mut run) = start(&group, in_folder("out").with_max_steps(3).with_resume(true));
        // The model has 2.5 KB, and with Adam's state a checkpoint has over twice that.
        limit_file_size(Some(4_500));
        run.batches(0..).for_each(|_| step(&mut run, &mut replica));
        run.finish(&mut replica).unwrap();
        limit_file_size(None);
        assert_eq!(stored("out/model.bpk"), agreed(&mut replica));
        assert!(names("out/checkpoints").is_empty());
        assert_mentions(text("out", "summary.json"), &["could not save step 3"]);
    });
    if let Some(output) = output {
        assert_mentions(output, &["the model is written, but the last checkpoint is not"]);
    }
}

#[test]
fn a_gradient_that_explodes_leaves_the_last_good_step() {
    ranks(2, || {
        let (group, _) = join();
        let optimizers: [Make<Optimizer>; 2] = [fused, || adamw().into()];
        for (sharding, optimizer) in STAGES.into_iter().flat_map(|stage| [(stage, 0), (stage, 1)]) {
            let train = |folder: &str, explodes: bool| {
                let config = config(sharding);
                let mut replica =
                    config.init(&group, Net::new(&config.device(&group)), optimizers[optimizer]())?;
                let turns = Extra::new(Number(0, PerRank::IfItDiffers));
                let config = in_folder(folder).with_max_steps(7).with_resume(true);
                let mut run = config.init(&mut replica, &[("turns", &turns)])?;
                let first = (replica.steps(), turns.with(|turns| turns.0));
                for step in run.batches(first.0 as usize + 1..) {
                    let factor = if explodes && (step, group.rank()) == (5, 1) { f32::INFINITY } else { 1.0 };
                    let loss = replica.model().loss(batch(10 * step + group.rank())) * factor;
                    run.step(&mut replica, LR, loss)?;
                    turns.with(|turns| turns.0 += 1);
                }
                run.finish(&mut replica)?;
                Ok((first, agreed(&mut replica), lines(folder).len()))
            };
            let folder = format!("{sharding:?}-{optimizer}");
            assert!(matches!(train(&folder, true), Err(DdpError::NonFinite { step: 5, .. })));
            let (_, calm, _) = train(&format!("{folder}-calm"), false).unwrap();
            assert_eq!(train(&folder, false).unwrap(), ((4, 4), calm, 7), "{folder}");
        }
    });
}

#[test]
fn a_finished_runs_automatic_checkpoints_make_way_for_a_new_run() {
    ranks(2, || {
        let (group, _) = join();
        let train = |config: RunConfig| {
            let (mut replica, mut run) = start(&group, config.with_max_steps(8));
            run.batches(0..).for_each(|_| step(&mut run, &mut replica));
            run.finish(&mut replica).unwrap();
        };
        train(in_folder("out").with_default_minutes(1e-9));
        let saved = names("out/checkpoints");
        assert!(saved.len() > 1 && saved.last().unwrap() == "step-00000008", "{saved:?}");
        train(in_folder("out").with_default_minutes(1e-9).with_checkpoint_minutes(0.0));
        assert_eq!((names("out/checkpoints").len(), names("out/earlier-1/checkpoints")), (0, saved));

        train(in_folder("asked").with_checkpoint_minutes(10.0));
        let (mut replica, _) = start(&group, RunConfig::default());
        assert_mentions(in_folder("asked").init(&mut replica, &[]).unwrap_err(), &["already holds"]);
    });
}

#[test]
fn the_clock_saves_a_run_that_scores_every_step() {
    ranks(2, || {
        let (group, _) = join();
        let (mut replica, mut run) = start(&group, in_folder("out").with_default_minutes(1e-9));
        for _ in run.batches(0..6) {
            step(&mut run, &mut replica);
            run.score(&mut replica, "error", 1.0, 1).unwrap();
        }
        run.finish(&mut replica).unwrap();
        assert_eq!(names("out/checkpoints"), ["step-00000002", "step-00000004", "step-00000006"]);
    });
}
