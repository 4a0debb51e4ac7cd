//! Training, its outputs, and stopping.

use burn_ddp_testkit::{Signal, assert_mentions, is_alive, scratch, signal, wait_until};
use serde_json::Value;

use crate::{run, start, summary};

pub fn lines(out: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(scratch().join(out).join("metrics.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn two_ranks_learn_the_digits_and_write_their_results() {
    let summary = run("out", "--ranks 2 --epochs 6 --noise-scale");
    assert!(summary["test_accuracy"].as_f64().unwrap() > 0.95, "{summary}");
    assert_eq!(
        (&summary["world_size"], &summary["steps"], &summary["test_samples"]),
        (&2.into(), &138.into(), &359.into())
    );
    assert_eq!(summary["weights_sha256"][0], summary["weights_sha256"][1]);
    assert!(
        summary["noise_scale"].as_f64().unwrap() > 0.0
            && summary["samples_per_second"].as_f64().unwrap() > 0.0
    );
    let lines = lines("out");
    assert_eq!(lines.len(), 138);
    assert!(
        lines.iter().all(|line| line["local_norm_sq"].as_f64().unwrap()
            >= 0.999 * line["global_norm_sq"].as_f64().unwrap())
    );
    let page = std::fs::read_to_string(scratch().join("out/report.html")).unwrap();
    assert!(page.matches("<svg").count() == 7 && !page.contains("src=") && !page.contains("href="));
    let plain =
        resnet_cifar::ResNet::new(resnet_cifar::Architecture::Resnet8, 1, 10, &burn::tensor::Device::flex());
    for file in ["out/model.bpk", "out/best.bpk"] {
        burn::module::Module::try_load_file(plain.clone(), scratch().join(file)).unwrap();
    }
    let scored = lines.iter().filter(|line| line["test_accuracy"].is_f64());
    let scored = scored.map(|line| ["step", "epoch"].map(|key| line[key].as_u64().unwrap()));
    assert!(scored.eq((1..=6).map(|epoch| [23 * epoch, epoch])));
}

#[test]
fn the_resnet_converges_in_bf16_with_sharded_parameters() {
    let summary = run("out", "--ranks 2 --epochs 6 --precision bf16 --sharding parameters");
    assert!(summary["test_accuracy"].as_f64().unwrap() > 0.95, "{summary}");
}

#[test]
fn evaluation_alone_gives_the_same_accuracy_at_any_world_size() {
    let [one, three] = [1, 3].map(|ranks| run("out", &format!("--ranks {ranks} --max-steps 0")));
    assert_eq!(
        (&one["test_accuracy"], &one["test_samples"]),
        (&three["test_accuracy"], &three["test_samples"])
    );
    assert_eq!(one["weights_sha256"][0], three["weights_sha256"][2]);
}

#[test]
fn a_signal_saves_and_the_resumed_run_equals_an_undisturbed_one() {
    let flags = "--ranks 2 --batch-size 8 --accumulate 2 --max-steps 120";
    for (out, which) in [("term", Signal::TERM), ("int", Signal::INT)] {
        let mut job = start(out, flags);
        job.wait_for("step 1/");
        signal(job.pid(), which);
        assert_mentions(job.finish().output, &["stopped and saved"]);
        assert_mentions(start(out, flags).finish().failed(), &["already holds step-"]);
    }
    let resumed = run("term", &format!("{flags} --resume"));
    assert_eq!(resumed["weights_sha256"], run("undisturbed", flags)["weights_sha256"]);
    let losses = |out| lines(out).iter().map(|line| line["loss"].clone()).collect::<Vec<_>>();
    assert_eq!(losses("term"), losses("undisturbed"));
}

#[test]
fn a_killed_launcher_or_rank_leaves_no_process_and_no_shared_memory() {
    for victim in [None, Some(1)] {
        let mut job = start("out", "--ranks 2 --epochs 1000");
        job.wait_for("step 1/");
        let ranks = job.children();
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", ranks[1])).unwrap();
        let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
        assert!(!shared.is_empty() && shared.iter().all(|line| line.ends_with("(deleted)")), "{shared:?}");
        signal(victim.map_or(job.pid(), |rank| ranks[rank]), Signal::KILL);
        let output = job.finish().failed();
        assert!(victim.is_none() || output.contains("rank 1 was killed by signal 9"), "{output}");
        wait_until(|| !ranks.iter().copied().any(is_alive));
    }
}

#[test]
fn two_jobs_share_a_machine() {
    let jobs = ["a", "b"].map(|out| start(out, "--ranks 2 --max-steps 5"));
    jobs.into_iter().for_each(|job| drop(job.finish().succeeded()));
    assert_eq!(summary("a")["weights_sha256"], summary("b")["weights_sha256"]);
}

#[test]
fn exact_sums_give_one_hash_on_any_number_of_ranks() {
    let flags = "--global-batch 32 --batch-size 4 --exact --max-steps 3 --noise-scale";
    let hash = |out, more: &str| run(out, &format!("{flags} {more}"))["weights_sha256"][0].clone();
    let alone = hash("alone", "--ranks 1");
    assert!(alone.is_string());
    assert_eq!(hash("three", "--ranks 3 --sharding parameters --balance"), alone);
    assert_eq!(hash("one-is-idle", "--ranks 9"), alone);
}
