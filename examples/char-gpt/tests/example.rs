//! The example, run as a user runs it.

use std::process::Command;

use burn_ddp_testkit::{Ended, Network, Running, Signal, assert_mentions, scratch, signal};

const PROGRAM: &str = env!("CARGO_BIN_EXE_char-gpt");

fn start(command: &mut Command, flags: &str) -> Running {
    Running::start(command.args("--width 32 --layers 1 --context 16".split(' ')).args(flags.split(' ')))
}

fn run(flags: &str) -> Ended {
    start(Command::new(PROGRAM).current_dir(scratch()), flags).finish()
}

fn weights_hash(folder: &str) -> String {
    let summary = std::fs::read_to_string(scratch().join(folder).join("summary.json")).unwrap();
    summary.split_once("weights_sha256").unwrap().1.split('"').nth(2).unwrap().to_owned()
}

fn held_out_loss(flags: &str) -> f64 {
    let output = run(flags).succeeded();
    assert_mentions(&output, &["memory of rank 0", "sample: "]);
    output.split_once("held-out loss ").unwrap().1.lines().next().unwrap().parse().unwrap()
}

/// The global batch has the same passages however it is cut, so only token weights make these equal.
#[test]
fn char_gpt_learns_the_same_at_every_stage_and_world_size() {
    let alone = held_out_loss("--max-steps 30 --sharding none --batch-size 12 --accumulate 1");
    assert!(alone < 3.4, "{alone}");
    for sharding in ["none", "optimizer", "gradients", "parameters"] {
        let loss = held_out_loss(&format!("--max-steps 30 --sharding {sharding} --ranks 3 --batch-size 2"));
        assert!((loss - alone).abs() < 1e-3, "{sharding}: {loss}, not {alone}");
    }
}

#[test]
fn any_utf8_text_trains_and_anything_else_is_named() {
    std::fs::write(scratch().join("greek.txt"), "\u{feff}αβγ δεζ 🦀\r\n".repeat(9)).unwrap();
    assert!(
        held_out_loss("--max-steps 2 --ranks 2 --text greek.txt --precision bf16 --out greek").is_finite()
    );
    assert!(scratch().join("greek/model.bpk").exists());
    for (bytes, cause) in [(&b"caf\xe9 au lait"[..], "UTF-8"), (b"", "too short"), (b"hello", "too short")] {
        std::fs::write(scratch().join("bad.txt"), bytes).unwrap();
        assert_mentions(run("--text bad.txt").failed(), &["bad.txt", cause]);
    }
}

#[test]
fn a_resumed_run_equals_an_undisturbed_one_and_without_a_folder_nothing_is_written() {
    let undisturbed = held_out_loss("--ranks 2 --max-steps 12");
    assert_eq!(scratch().read_dir().unwrap().count(), 0);
    held_out_loss("--ranks 2 --max-steps 5 --out gpt --checkpoint-every 2");
    assert_eq!(held_out_loss("--ranks 2 --max-steps 12 --out gpt --resume"), undisturbed);
    assert_eq!(std::fs::read_to_string(scratch().join("gpt/metrics.jsonl")).unwrap().lines().count(), 12);
    assert_mentions(run("--max-steps 12 --out gpt --resume").succeeded(), &["resumed at step 12"]);
}

#[test]
fn a_trained_model_is_never_replaced() {
    held_out_loss("--max-steps 3 --out gpt");
    let model = || std::fs::read(scratch().join("gpt/model.bpk")).unwrap();
    let trained = model();
    assert_mentions(run("--max-steps 1 --out gpt").failed(), &["gpt/model.bpk is a trained model"]);
    assert!(model() == trained);
}

#[test]
fn a_changed_text_is_refused_and_a_new_run_starts_from_the_weights() {
    let write = |line: &str| std::fs::write(scratch().join("book.txt"), line.repeat(40)).unwrap();
    write("the cat sat on the mat\n");
    let trained = held_out_loss("--text book.txt --max-steps 40 --out first --resume");
    write("the cat sat on the Mat\n");
    let refusal = run("--text book.txt --max-steps 41 --out first --resume").failed();
    assert_mentions(refusal, &["book.txt has changed", "--weights"]);
    let [fresh, kept] = ["", " --weights first"]
        .map(|flag| held_out_loss(&format!("--text book.txt --ranks 2 --max-steps 1{flag}")));
    assert!(kept < (trained + fresh) / 2.0, "{trained}, then {kept}, and {fresh} from scratch");
}

#[test]
fn exact_sums_give_one_hash_on_any_number_of_ranks_with_dropout() {
    let hash = |ranks: usize, more: &str| {
        let flags = format!(
            "--max-steps 4 --global-batch 16 --batch-size 2 --exact --out {ranks} --ranks {ranks} {more}"
        );
        run(&flags).succeeded();
        weights_hash(&ranks.to_string())
    };
    let alone = hash(1, "--dropout 0.1");
    assert_eq!(hash(3, "--dropout 0.1 --sharding none --balance"), alone);
    assert_eq!(hash(5, "--dropout 0.1"), alone);
    assert_ne!(hash(2, "--dropout 0"), alone);
}

#[test]
fn a_new_run_starts_from_the_model_if_the_checkpoints_are_older() {
    let trained = held_out_loss("--max-steps 4 --out first --checkpoint-every 2");
    std::fs::remove_dir_all(scratch().join("first/checkpoints/step-00000004")).unwrap();
    assert_eq!(held_out_loss("--max-steps 0 --weights first"), trained);
}

#[test]
#[ignore = "needs MPICH and network namespaces"]
fn three_machines_without_a_shared_folder_stop_and_two_resume_to_the_bits_of_one_rank() {
    let flags = "--sharding parameters --exact --global-batch 6 --batch-size 2 --dropout 0.1";
    let network = Network::new(3);
    let disk = scratch().join("disk");
    let job = |nodes: &[usize], more: &str| {
        let flags = format!("{flags} {more}");
        let rank = |rank| {
            let mut command = network.rank(nodes, rank);
            command.current_dir(scratch()).env_remove("OMP_NUM_THREADS");
            start(Network::with_own_disk(&mut command, rank, &disk).arg(PROGRAM), &flags)
        };
        Vec::from_iter((0..nodes.len()).map(rank))
    };
    let mut three = job(&[0, 1, 2], "--out disk/run");
    three[0].wait_for("step 1/");
    signal(three[2].pid(), Signal::TERM);
    let output = String::from_iter(three.into_iter().map(|rank| rank.finish().failed()));
    let (_, rest) = output.split_once("stopped and saved at step ").expect(&output);
    let stopped: u64 = rest.split(':').next().unwrap().parse().unwrap();
    assert!(scratch().join(format!("disk-0/run/checkpoints/step-{stopped:08}/rank-2.bpk")).exists());

    let end = format!("--max-steps {}", stopped + 4);
    let two = job(&[0, 1], &format!("{end} --out disk/run --resume"));
    let output = String::from_iter(two.into_iter().map(|rank| rank.finish().succeeded()));
    assert_mentions(output, &[&format!("resumed at step {stopped}"), "rank 1 does not see"]);
    run(&format!("{flags} {end} --out alone")).succeeded();
    assert_eq!(weights_hash("disk-0/run"), weights_hash("alone"));
    assert!(scratch().join("disk-0/run/model.bpk").exists());

    for rank in job(&[0, 1], "--max-steps 0 --weights disk/run --out disk/next") {
        rank.finish().succeeded();
    }
    assert_eq!(weights_hash("disk-0/next"), weights_hash("alone"));
    for other in ["disk", "disk-1", "disk-2"] {
        assert_eq!(scratch().join(other).read_dir().unwrap().count(), 0, "{other}");
    }
}
