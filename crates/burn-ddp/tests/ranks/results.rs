//! A run's files have what was trained and scored, and nothing trained is lost.

use std::fs;

use burn::module::Param;
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, limit_file_size, ranks, scratch};
use serde_json::Value;

use crate::common::*;

fn last_line(file: &str) -> Value {
    let text = fs::read_to_string(scratch().join(file)).unwrap();
    serde_json::from_str(if file.ends_with("jsonl") { text.lines().last().unwrap() } else { &text }).unwrap()
}

fn loss(net: &Net) -> f64 {
    net.loss(batch(7)).into_scalar()
}

fn replica(group: &Group, sharding: Sharding) -> Replica<Net> {
    let config = config(sharding).with_ema_decay(0.9).with_allow_same_batches(true);
    config.init(group, Net::new(&group.device().autodiff()), sgd()).unwrap()
}

fn step(run: &mut Run, replica: &mut Replica<Net>) {
    replica.step(LR, replica.model().loss(batch(7))).unwrap();
    run.end_step(replica).unwrap();
}

#[test]
fn the_best_model_gives_the_best_score_whether_the_weights_or_their_average_were_scored() {
    ranks(2, || {
        let (group, _) = join();
        for (sharding, goal) in STAGES.into_iter().zip(["average", "live", "average", "average"]) {
            let folder = format!("{sharding:?}");
            let mut replica = replica(&group, sharding);
            let config = RunConfig::new(scratch().join(&folder)).with_best(Best::Lowest(goal.into()));
            let mut run = config.init(&mut replica, &[]).unwrap();
            for _ in 0..3 {
                step(&mut run, &mut replica);
                let average = replica.ema().unwrap().evaluate(loss).unwrap();
                run.score(&mut replica, "another of the same evaluation", 0.0, 1).unwrap();
                run.score(&mut replica, "average", average, 1).unwrap();
                let live = replica.evaluate(loss).unwrap();
                run.score(&mut replica, "live", live, 1).unwrap();
                assert!(live < average - 1e-3);
            }
            let best = Net::new(&group.device()).load_file(scratch().join(&folder).join("best.bpk"));
            let recorded = last_line(&format!("{folder}/best.json"))["value"].as_f64().unwrap();
            assert_close(&[loss(&best) as f32], &[recorded as f32], 1e-6);

            replica.ema().unwrap().evaluate(loss).and_then(|_| replica.evaluate(loss)).unwrap();
            assert_mentions(run.score(&mut replica, goal, 0.0, 1).unwrap_err(), &["not known which"]);
        }
    });
}

#[test]
fn a_name_that_is_scored_twice_has_its_last_value_in_the_metrics_and_the_summary() {
    ranks(2, || {
        let (group, _) = join();
        let mut replica = replica(&group, Sharding::None);
        let mut run = RunConfig::new(scratch()).init(&mut replica, &[]).unwrap();
        run.log("logged", 5.0).unwrap();
        replica.step(LR, replica.model().loss(batch(7))).unwrap();
        run.score(&mut replica, "logged", 6.0, 1).unwrap();
        run.end_step(&mut replica).unwrap();
        for value in [0.123456789, 2.0] {
            run.score(&mut replica, "twice", value, 1).unwrap();
        }
        run.finish(&mut replica).unwrap();
        for file in ["metrics.jsonl", "summary.json"].map(last_line) {
            assert_eq!([&file["logged"], &file["twice"]], [6.0, 2.0]);
        }
    });
}

#[test]
fn a_parameter_without_elements_comes_out_empty() {
    ranks(2, || {
        let (group, device) = join();
        for precision in [Precision::Full, Precision::Bf16] {
            for sharding in STAGES {
                let model = (Net::new(&device), Param::from_tensor(Tensor::<2>::zeros([0, 3], &device)));
                let mut replica =
                    config(sharding).with_precision(precision).init(&group, model, sgd()).unwrap();
                replica.step(LR, replica.model().0.loss(batch(0))).unwrap();
                let data = replica.whole_model().unwrap().1.val().into_data();
                assert_eq!(data, TensorData::new(Vec::<f32>::new(), [0, 3]));
            }
        }
    });
}

#[test]
fn a_line_that_was_cut_inside_a_character_is_dropped() {
    ranks(1, || {
        let (group, _) = join();
        for steps in 1..=2 {
            let mut replica = replica(&group, Sharding::None);
            let mut run = RunConfig::new(scratch()).with_resume(true).init(&mut replica, &[]).unwrap();
            run.log("λ", 1.0).unwrap();
            step(&mut run, &mut replica);
            run.finish(&mut replica).unwrap();
            let file = scratch().join("metrics.jsonl");
            let whole = fs::read_to_string(&file).unwrap();
            assert_eq!(whole.matches("\"λ\":1.0").count(), steps);
            fs::write(file, [whole.as_bytes(), b"{\"step\":9,\"\xce"].concat()).unwrap();
        }
    });
}

#[test]
fn a_new_run_moves_the_last_one_aside_or_is_refused() {
    ranks(2, || {
        let (group, _) = join();
        let config = RunConfig::new(scratch());
        let mut models = Vec::new();
        for steps in [3, 1] {
            let mut replica = replica(&group, Sharding::None);
            let mut run = config.init(&mut replica, &[]).unwrap();
            (0..steps).for_each(|_| step(&mut run, &mut replica));
            run.finish(&mut replica).unwrap();
            models.push(fs::read(scratch().join("model.bpk")).unwrap());
        }
        assert_eq!(fs::read(scratch().join("earlier-1/model.bpk")).unwrap(), models[0]);
        assert_eq!(last_line("earlier-1/metrics.jsonl")["step"], 3);
        let refused = config.with_reuse_folder(false).init(&mut replica(&group, Sharding::None), &[]);
        assert_mentions(refused.unwrap_err(), &["model.bpk is a trained model"]);
        assert_eq!(fs::read(scratch().join("model.bpk")).unwrap(), models[1]);
    });
}

/// A limit on file size fails a write the way a full disk does.
#[test]
fn a_model_that_will_not_fit_is_an_error_before_training_and_one_that_cannot_be_written_leaves_a_checkpoint()
{
    ranks(2, || {
        let (group, _) = join();
        let mut replica = replica(&group, Sharding::None);
        limit_file_size(Some(20_000));
        let refused = RunConfig::new(scratch()).init(&mut replica, &[]);
        limit_file_size(None);
        assert_mentions(refused.unwrap_err(), &["no room"]);

        let mut run = RunConfig::new(scratch()).init(&mut replica, &[]).unwrap();
        step(&mut run, &mut replica);
        fs::create_dir_all(scratch().join("model.bpk/in the way")).unwrap();
        assert_mentions(run.finish(&mut replica).unwrap_err(), &["model.bpk"]);
        let saved = load_checkpoint(scratch().join("checkpoints"), Net::new(&group.device())).unwrap();
        assert_eq!(values(&saved), agreed(&mut replica));
    });
}

#[test]
fn a_model_that_is_larger_than_memory_is_refused_with_the_limit() {
    ranks(2, || {
        let group = GroupConfig::new().init().unwrap();
        burn_ddp_testkit::limit_memory(1 << 30);
        for config in STAGES.map(config) {
            let model = burn::nn::LinearConfig::new(30_000, 30_000).init(&config.device(&group));
            assert_mentions(config.init_frozen(&group, model.clone()).unwrap_err(), &["limit", "1024 MiB"]);
            assert_mentions(config.init(&group, model, sgd()).unwrap_err(), &["limit", "1024 MiB"]);
        }
    });
}
