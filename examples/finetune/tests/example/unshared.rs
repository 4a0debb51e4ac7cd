//! Two ranks whose working folders stand in for machines with their own disks.

use burn_ddp_testkit::{Ended, Running, assert_mentions, free_port, scratch};
use serde_json::json;

use crate::{command, losses, losses_in, make_model, read, set_up, write};

/// Rank 0 works in the scratch folder, and rank 1 in its folder `second`.
fn run_apart(flags: &str) -> Vec<Ended> {
    let port = free_port().to_string();
    let start = |(rank, folder)| {
        let mut command = command(flags);
        command.envs([
            ("RANK", rank),
            ("WORLD_SIZE", "2"),
            ("MASTER_ADDR", "127.0.0.1"),
            ("MASTER_PORT", &port),
        ]);
        Running::start(command.env("BURN_DDP_SECRET", "test").current_dir(scratch().join(folder)))
    };
    [("0", "."), ("1", "second")].map(start).map(Running::finish).into()
}

fn losses_apart(out: &str, flags: &str) -> [f64; 2] {
    run_apart(&format!("--out {out} {flags}")).into_iter().for_each(|rank| drop(rank.succeeded()));
    losses_in(out)
}

fn set_up_both() {
    set_up();
    write("second/notes.txt", read("notes.txt"));
    std::os::unix::fs::symlink(scratch().join("tiny"), scratch().join("second/tiny")).unwrap();
}

#[test]
fn a_run_without_a_shared_folder_resumes_and_writes_what_a_shared_one_does() {
    set_up_both();
    let flags = "--lora 2 --decay none --warmup 0 --resume";
    let shared = losses("shared", &format!("{flags} --max-steps 4 --ranks 2"));
    // The second machine has a finished run of another kind under the same name.
    losses("second/out", "--max-steps 3 --resume");
    let stale = read("second/out/model/model.safetensors");
    std::fs::remove_dir_all(scratch().join("second/out/tokens")).unwrap();

    losses_apart("out", &format!("{flags} --max-steps 2"));
    assert_eq!(losses_apart("out", &format!("{flags} --max-steps 4")), shared);
    for file in ["model/model.safetensors", "adapter/adapter_model.safetensors", "held-out.json"] {
        assert!(read(&format!("out/{file}")) == read(&format!("shared/{file}")), "{file}");
    }
    assert!(read("second/out/model/model.safetensors") == stale);
    let [before, _] = losses_apart("next", "--lora 2 --max-steps 1 --weights out/checkpoints");
    assert!((before - shared[1]).abs() < 1e-5, "{before}, not {}", shared[1]);
}

#[test]
fn a_rank_with_other_data_or_another_base_is_named_before_the_first_step() {
    set_up_both();
    write("second/notes.txt", [read("notes.txt"), b" the cat".to_vec()].concat());
    for rank in run_apart("--out out") {
        assert_mentions(rank.failed(), &["rank 1", "notes.txt differs from rank 0's"]);
    }
    make_model("base", json!({}));
    make_model("second/base", json!({"rope_theta": 5.0}));
    for rank in run_apart("--out out --model base") {
        assert_mentions(rank.failed(), &["rank 1 has another config.json"]);
    }
}
