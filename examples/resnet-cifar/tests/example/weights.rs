//! Starting from a saved model.

use std::fs;

use burn_ddp_testkit::{assert_mentions, scratch};

use crate::runs::lines;
use crate::{run, start};

#[test]
fn a_saved_model_scores_what_it_did_and_trains_on() {
    let trained = run("first", "--max-steps 30");
    let checked = run("check", "--ranks 2 --sharding parameters --weights first/model.bpk --max-steps 0");
    assert_eq!(checked["test_accuracy"], trained["test_accuracy"]);

    let tuned = run("second", "--weights first/model.bpk --max-steps 2");
    let first_loss = |out| lines(out)[0]["loss"].as_f64().unwrap();
    assert!(first_loss("second") < 0.5 * first_loss("first"));
    assert_ne!(tuned["weights_sha256"], trained["weights_sha256"]);
}

#[test]
fn a_file_that_is_not_this_model_is_named_before_any_output() {
    run("first", "--max-steps 1");
    let whole = fs::read(scratch().join("first/model.bpk")).unwrap();
    fs::write(scratch().join("cut.bpk"), &whole[..whole.len() / 2]).unwrap();
    for (flags, cause) in [
        ("--weights missing.bpk", "cannot read a model from missing.bpk"),
        ("--weights cut.bpk", "cannot read a model from cut.bpk"),
        ("--weights first/summary.json", "cannot read a model from first/summary.json"),
        ("--weights first/model.bpk --model resnet20 --ranks 2", "first/model.bpk is not a Resnet20"),
    ] {
        assert_mentions(start("out", flags).finish().failed(), &[cause]);
        assert!(!scratch().join("out").exists());
    }
}
