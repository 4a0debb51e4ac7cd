//! Training, its outputs, and resuming.

use burn_ddp_testkit::{Running, Signal, assert_mentions, scratch, signal};

use crate::{command, losses, run, set_up};

#[test]
fn every_stage_learns_the_same_and_its_model_folder_has_what_was_learned() {
    set_up();
    for (name, method) in [("full", "--accumulate 2"), ("lora", "--lora 4")] {
        let flags = format!("--ranks 2 --max-steps 15 {method}");
        let [before, after] = losses(name, &format!("{flags} --sharding none"));
        assert!(after < before - 0.1, "{name}: from {before} to {after}");
        for (number, other) in ["gradients", "parameters", "parameters --recompute"].iter().enumerate() {
            let [_, loss] = losses(&format!("{name}-{number}"), &format!("{flags} --sharding {other}"));
            assert!((loss - after).abs() < 1e-3, "{name}, {other}: {loss}, not {after}");
        }
        let [reloaded, _] = losses(&format!("{name}-again"), &format!("--model {name}/model --max-steps 0"));
        assert!((reloaded - after).abs() < 1e-4, "{name}: {reloaded}, not {after}");
        assert_eq!(scratch().join(name).join("adapter/adapter_model.safetensors").exists(), name == "lora");
    }
}

#[test]
fn by_default_it_reads_the_text_once_and_ends_with_the_losses_and_a_sample() {
    set_up();
    let output = run("--ranks 3 --precision bf16 --lora 2 --recompute").succeeded();
    // There are 88 passages, of which 9 are held out.
    assert_mentions(output, &["finished at step 14", " before, ", " after", "sample: \""]);
}

#[test]
fn a_stopped_run_resumes_to_the_same_result_and_a_finished_one_is_not_replaced() {
    set_up();
    let flags = "--ranks 2 --lora 2 --max-steps 150";
    let undisturbed = losses("whole", flags);
    let mut stopped = Running::start(&mut command(&format!("{flags} --out parts --checkpoint-every 3")));
    stopped.wait_for("step 1/");
    signal(stopped.pid(), Signal::TERM);
    assert_mentions(stopped.finish().output, &["stopped and saved"]);
    assert!(!scratch().join("parts/model").exists());
    assert_eq!(losses("parts", &format!("{flags} --resume")), undisturbed);

    assert_mentions(run("--out whole --resume").failed(), &["whole/model already holds a model"]);
    assert_mentions(run("--out parts --resume --ranks 2").failed(), &["another model", "lora"]);
    assert_mentions(run(&format!("{flags} --out parts --resume --context 9")).failed(), &["--context 12"]);
}
