//! A run's metrics, saves and end.

use std::time::Duration;

use burn::tensor::Tensor;
use burn_ddp::{Best, DdpError, Group, Optimizer, Replica, Run, RunConfig, Sharding};
use burn_ddp_testkit::{Signal, assert_mentions, ranks, scratch, signal_self};
use serde_json::Value;

use crate::common::*;

pub fn text(folder: &str, file: &str) -> String {
    std::fs::read_to_string(scratch().join(folder).join(file)).unwrap()
}

pub fn lines(folder: &str) -> Vec<Value> {
    text(folder, "metrics.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn saved_steps(folder: &str) -> Vec<u64> {
    let names = crate::checkpoints::names(&format!("{folder}/checkpoints"));
    let mut steps: Vec<_> = names.iter().map(|name| name[5..].parse().unwrap()).collect();
    steps.sort();
    steps
}

pub fn in_folder(folder: &str) -> RunConfig {
    RunConfig::new(scratch().join(folder))
}

fn replica(group: &Group, sharding: Sharding, optimizer: impl Into<Optimizer>) -> Replica<Net> {
    let config = config(sharding);
    config.init(group, Net::new(&config.device(group)), optimizer).unwrap()
}

pub fn start(group: &Group, config: RunConfig) -> (Replica<Net>, Run<'static>) {
    let mut replica = replica(group, Sharding::None, fused());
    let run = config.init(&mut replica, &[]).unwrap();
    (replica, run)
}

pub fn step(replica: &mut Replica<Net>) {
    let own = batch(10 * replica.steps() as usize + replica.group().rank());
    replica.step_deferred(LR, replica.model().micro_batch(own)).unwrap();
}

/// `before_end` comes between each step and `end_step`.
fn train_run(
    group: &Group,
    config: RunConfig,
    mut before_end: impl FnMut(&mut Run, &mut Replica<Net>),
) -> Replica<Net> {
    let (mut replica, mut run) = start(group, config);
    for _ in run.batches(0..1000) {
        step(&mut replica);
        before_end(&mut run, &mut replica);
        run.end_step(&mut replica).unwrap();
    }
    run.finish(&mut replica).unwrap();
    replica
}

#[test]
fn every_step_yields_its_loss_samples_and_norm_and_training_is_as_without_a_run() {
    ranks(2, || {
        let (group, _) = join();
        let schedule = plain_schedule(0..4, 2);
        for (sharding, defers) in STAGES.into_iter().flat_map(|stage| [(stage, false), (stage, true)]) {
            let train = if defers { train_deferred } else { train };
            let measuring = config(sharding).with_max_grad_norm(1e9);
            let mut measuring = measuring.init(&group, Net::new(&measuring.device(&group)), fused()).unwrap();
            let expected = train_deferred(&mut measuring, &schedule);
            let [mut watched, mut alone] = [(); 2].map(|()| replica(&group, sharding, fused()));
            let mut run = RunConfig::default().with_max_steps(4).init(&mut watched, &[]).unwrap();
            let mut metrics = Vec::new();
            for ranks in run.batches(schedule.iter().cycle()) {
                let last = last_micro_batch(&mut watched, ranks);
                if defers {
                    _ = watched.step_deferred(LR, last).unwrap()
                } else {
                    _ = watched.step(LR, last).unwrap()
                }
                metrics.extend(run.end_step(&mut watched).unwrap());
            }
            run.finish(&mut watched).unwrap();
            train(&mut alone, &schedule);
            assert_eq!(agreed(&mut watched), agreed(&mut alone));
            assert_eq!(metrics.len(), 4);
            for (ours, report) in metrics.iter().zip(&expected) {
                assert_eq!((ours.step, ours.samples, ours.lr), (report.step, Some(8), Some(LR)));
                let both =
                    |loss: Option<f64>, norm: Option<f64>| [loss, norm].map(|value| value.unwrap() as f32);
                assert_close(&both(ours.loss, ours.grad_norm), &both(report.loss, report.grad_norm), 1e-4);
                assert!(ours.compute_seconds > 0.0 && ours.waiting_seconds > 0.0);
            }
        }
    });
}

#[test]
fn metrics_are_averaged_by_weight_over_the_ranks_that_log_them() {
    ranks(2, || {
        let (group, device) = join();
        let rank = group.rank();
        let (mut replica, mut run) = start(&group, in_folder("out").with_max_steps(4));
        for number in run.batches(1..) {
            let tensor = Tensor::<1>::from_floats([[1.0, 3.0], [9.0, 11.0]][rank], &device) * number;
            run.log("weighted", (tensor, [3, 1][rank])).unwrap();
            run.log("weighted", (f64::NAN, 0)).unwrap();
            (0..=rank).for_each(|call| run.log("plain", (6 * call) as f64).unwrap());
            if rank == 1 && number == 2 {
                run.log("rare", 7.0).unwrap();
            }
            step(&mut replica);
            run.end_step(&mut replica).unwrap();
        }
        run.log("afterwards", rank as f64).unwrap();
        run.finish(&mut replica).unwrap();
        let column = |name: &str| Vec::from_iter(lines("out").iter().map(|line| line[name].as_f64()));
        assert_eq!(column("weighted"), [4.0, 8.0, 12.0, 16.0].map(Some));
        assert_eq!(column("plain"), [Some(2.0); 4]);
        assert_eq!(column("rare"), [None, Some(7.0), None, None]);
        assert_eq!(column("afterwards"), [None, None, None, Some(0.5)]);
    });
}

#[test]
fn names_and_notes_stay_text_in_the_page_and_unusable_names_are_refused() {
    let name = "<script>alert(1)</script> & \"é\"";
    let folder = "<i>out";
    train_run(&join().0, in_folder(folder).with_max_steps(3), |run, replica| {
        let extreme = [f64::MAX, -1e30, f64::NAN][replica.steps() as usize - 1];
        run.log(name, extreme).and_then(|()| run.log("flat", 0.0)).unwrap();
        run.note("<b>", "<img src=x>");
        for (bad, cause) in
            [("loss", "itself"), (" ", "blank"), ("a\x1b[2J", "control"), (&"a".repeat(201), "200")]
        {
            assert_mentions(run.log(bad, 1.0).unwrap_err(), &[cause]);
        }
    });
    let page = text(folder, "report.html");
    assert!(
        ["<script", "<img", "<b>", "<i>", "not be drawn"].iter().all(|tag| !page.contains(tag)),
        "{page}"
    );
    assert_mentions(
        page,
        &["&lt;script&gt;alert(1)&lt;/script&gt; &amp; &quot;é&quot;", "&lt;img src=x&gt;"],
    );
    assert_eq!(lines(folder)[1][name], -1e30);
}

#[test]
fn it_saves_by_steps_and_by_any_ranks_clock() {
    ranks(2, || {
        let (group, _) = join();
        train_run(
            &group,
            in_folder("steps").with_max_steps(8).with_checkpoint_every(3).with_keep(9),
            |_, _| {},
        );
        assert_eq!(saved_steps("steps"), [3, 6, 8]);

        let config = in_folder("minutes").with_max_steps(12).with_checkpoint_minutes(0.02).with_keep(99);
        train_run(&group, config, |_, replica| {
            std::thread::sleep(Duration::from_millis(if (replica.steps(), group.rank()) == (5, 1) {
                1300
            } else {
                0
            }));
        });
        let saved = saved_steps("minutes");
        assert!(
            saved.len() < 6 && saved.ends_with(&[12]) && saved.iter().any(|step| *step <= 6),
            "{saved:?}"
        );
    });
}

#[test]
fn a_signal_saves_and_leaves_the_run_unfinished_but_a_request_finishes_it() {
    ranks(2, || {
        let (group, _) = join();
        let config = in_folder("asked").with_resume(true);
        let mut replica = train_run(&group, config, |_, replica| {
            if (replica.steps(), group.rank()) == (3, 1) {
                replica.request_stop();
            }
        });
        assert!(
            replica.steps() == 5 && saved_steps("asked") == [5] && scratch().join("asked/model.bpk").exists()
        );
        replica.confirm().unwrap();

        // The loop takes three steps between ends, and none of them may fail.
        let (mut replica, mut run) = start(&group, in_folder("signalled"));
        for number in run.batches(0..9) {
            if (number, group.rank()) == (1, 1) {
                signal_self(Signal::TERM);
            }
            (0..3).for_each(|_| step(&mut replica));
            run.end_step(&mut replica).unwrap();
        }
        assert!(run.was_stopped());
        step(&mut replica);
        assert!(matches!(run.end_step(&mut replica), Err(DdpError::Interrupted)));
        drop(run);
        assert_eq!(saved_steps("signalled"), [6]);
        assert_eq!(Vec::from_iter(lines("signalled").iter().map(|line| line["samples"].clone())), [24, 24]);
        assert!(!scratch().join("signalled/model.bpk").exists());
    });
}

#[test]
fn after_a_crash_and_a_resume_no_step_appears_twice() {
    ranks(2, || {
        let (group, _) = join();
        let config = in_folder("out").with_max_steps(9).with_checkpoint_every(4).with_resume(true);
        let (mut replica, mut run) = start(&group, config.clone());
        for _ in 0..7 {
            step(&mut replica);
            run.end_step(&mut replica).unwrap();
        }
        drop((run, replica));
        group.barrier().unwrap();
        assert_eq!(lines("out").len(), 5);
        train_run(&group, config, |_, _| {});
        train_run(&group, in_folder("calm").with_max_steps(9), |_, _| {});
        let curve = |folder| {
            Vec::from_iter(lines(folder).iter().map(|line| [&line["step"], &line["loss"]].map(Value::clone)))
        };
        assert!(curve("out") == curve("calm") && curve("out").len() == 9);
        let report =
            |folder: &str| std::fs::read_to_string(scratch().join(folder).join("report.html")).unwrap();
        assert!(report("out").contains("The last was at step 4.") && !report("calm").contains("red line"));
        let files = scratch().join("out/tensorboard").read_dir().unwrap().flatten();
        assert_eq!(files.filter(|file| file.metadata().unwrap().len() > 0).count(), 1);
    });
}

#[test]
fn the_best_model_is_that_of_the_best_score_also_across_a_resume() {
    ranks(2, || {
        let (group, device) = join();
        let scores = [f64::NAN, 4.0, 2.0, 3.0, 2.0, 2.5];
        let mut third = Vec::new();
        for max_steps in [4, 6] {
            let config = in_folder("out").with_max_steps(max_steps).with_resume(true);
            let (mut replica, mut run) = start(&group, config.with_best(Best::Lowest("error".into())));
            for _ in run.batches(0..) {
                step(&mut replica);
                let steps = replica.steps() as usize;
                // A score may come on either side of `end_step`.
                if steps % 2 == 1 {
                    run.end_step(&mut replica).unwrap();
                }
                let count = 1 + group.rank();
                run.score(&mut replica, "error", scores[steps - 1] * count as f64, count).unwrap();
                if steps == 3 {
                    third = agreed(&mut replica);
                }
                run.end_step(&mut replica).unwrap();
            }
            run.finish(&mut replica).unwrap();
        }
        let best = burn::module::Module::try_load_file(Net::new(&device), scratch().join("out/best.bpk"));
        assert_eq!(values(&best.unwrap()), third);
        assert_mentions(text("out", "best.json"), &[r#""step": 3"#, r#""value": 2.0"#]);
        assert!(
            lines("out")
                .iter()
                .map(|line| line["error"].as_f64())
                .eq(scores.map(|score| score.is_finite().then_some(score)))
        );
    });
}

#[test]
fn a_best_score_that_never_comes_is_an_error_once_the_results_are_written() {
    ranks(1, || {
        let config = in_folder("out").with_best(Best::Highest("acuracy".into()));
        let (mut replica, mut run) = start(&join().0, config);
        step(&mut replica);
        run.score(&mut replica, "accuracy", 1.0, 1).unwrap();
        run.end_step(&mut replica).unwrap();
        assert_mentions(run.finish(&mut replica).unwrap_err(), &["`acuracy`", "matches no score"]);
        assert!(scratch().join("out/model.bpk").exists());
    });
}

#[test]
fn bad_settings_and_unusable_folders_fail_on_all_ranks_before_the_first_step() {
    ranks(2, || {
        let (group, _) = join();
        std::fs::write(scratch().join("file"), "").unwrap();
        std::fs::create_dir_all(scratch().join("odd/report.html")).unwrap();
        group.barrier().unwrap();
        let mut own = replica(&group, Sharding::None, sgd());
        for (config, cause) in [
            (in_folder("out").with_checkpoint_every(0), "checkpoint_every"),
            (in_folder("out").with_checkpoint_minutes(f64::NAN), "checkpoint_minutes"),
            (in_folder("out").with_epochs(3), "loader"),
            (in_folder("out").with_max_steps(group.rank() as u64), "`max_steps` is 1 on rank 1"),
            (RunConfig::default().with_resume(true), "`folder`"),
            (in_folder("file/out"), "file/out"),
            (in_folder("odd"), "report.html"),
        ] {
            assert_mentions(config.init(&mut own, &[]).unwrap_err(), &[cause]);
        }
        let (_, mut run) = start(&group, RunConfig::default());
        assert_mentions(run.end_step(&mut own).unwrap_err(), &["replicas that it started with"]);
    });
}
