//! The fast recipe, and batches that grow or fit.

use burn_ddp_testkit::assert_mentions;

use crate::data::cifar_10;
use crate::{run, start};

#[test]
fn the_fast_recipe_ends_on_the_same_bits_on_any_ranks_and_across_a_resume() {
    cifar_10();
    let flags =
        "--recipe fast --data data --global-batch 4 --batch-size 2 --epochs 2 --exact --checkpoint-every 3";
    let alone = run("alone", flags);
    run("resumed", &format!("{flags} --ranks 2 --sharding parameters --max-steps 3"));
    let resumed = run("resumed", &format!("{flags} --ranks 2 --resume"));
    assert_eq!((&resumed["steps"], &resumed["weights_sha256"][0]), (&4.into(), &alone["weights_sha256"][0]));
    assert!(alone["weights_sha256"][0].is_string());
    assert!(["test_accuracy", "test_accuracy_one_view"].iter().all(|name| alone[name].is_f64()));
}

#[test]
fn flags_that_a_recipe_cannot_follow_are_named() {
    for (flags, cause) in [
        ("--recipe fast", "needs CIFAR"),
        ("--recipe fast --lr 0.3", "takes no --lr"),
        ("--batch-size auto", "needs --global-batch"),
        ("--balance", "needs --global-batch"),
        ("--recipe fast --balance", "needs CIFAR"),
        ("--grow-batch 256", "--global-batch"),
        ("--global-batch 64 --grow-batch 100", "at least twice"),
    ] {
        assert_mentions(start("out", flags).finish().failed(), &[cause]);
    }
}

#[test]
fn a_fitted_batch_that_grows_learns_the_digits_in_fewer_steps() {
    let summary = run("out", "--ranks 2 --global-batch 64 --batch-size auto --grow-batch 256 --epochs 4");
    assert_eq!(summary["steps"], 2 * 23 + 2 * 6);
    assert!(summary["test_accuracy"].as_f64().unwrap() > 0.9, "{summary}");
}
