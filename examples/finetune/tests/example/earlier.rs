//! Run folders of earlier releases.

use std::fs;
use std::path::Path;

use burn_ddp_testkit::{assert_mentions, scratch};

use crate::{held_out, losses, losses_in, read, run};

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().flatten() {
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &to.join(entry.file_name()))
        } else {
            fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

/// The fixture is this run up to step 3, with its model and its text. It must never be rewritten.
///
/// Its passages and its schedule are not those of a new run. The losses are those that it reached at step 12 before
/// records were packed.
#[test]
fn a_run_folder_of_format_4_resumes() {
    copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-4"), &scratch());
    let held_out_then = held_out("run");
    let flags = "--ranks 2 --lora 2 --resume";
    assert_mentions(
        run(&format!("--out run {flags} --decay cosine")).failed(),
        &["began without", "--decay"],
    );
    losses("run", &format!("{flags} --max-steps 7"));
    let [before, after] = losses("run", &format!("{flags} --max-steps 12"));
    assert!((before - 3.050180).abs() < 1e-5 && (after - 2.508934).abs() < 1e-4, "{before}, {after}");
    assert_eq!(held_out("run"), held_out_then);
    assert_eq!(read("run/metrics.jsonl").iter().filter(|byte| **byte == b'\n').count(), 12);
}

/// The fixture's two ranks were partway through an epoch of a stream.
#[test]
fn a_run_folder_of_format_4_resumes_on_another_world_size_and_with_a_global_batch() {
    let resume = |folder: &str, flags: &str| {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-4");
        copy_folder(&fixture, &scratch());
        fs::rename(scratch().join("run"), scratch().join(folder)).unwrap();
        losses(folder, &format!("--lora 2 --resume --max-steps 5 {flags}"))[1]
    };
    let as_it_was = resume("two", "--ranks 2");
    let alone = resume("one", "--ranks 1 --global-batch 4");
    assert!((alone - as_it_was).abs() < 1e-5, "{alone}, not {as_it_was}");
}

const FORMAT_5: &str =
    "--text data --context 28 --ranks 2 --lora 2 --resume --decay none --warmup 0 --max-steps 7";

/// The fixture is that run up to step 3. It must never be rewritten.
///
/// It trains on `data/NOTICE` too, and on what its template writes after a chat's last turn.
#[test]
fn a_run_folder_of_format_5_resumes_on_its_own_tokens() {
    copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-5"), &scratch());
    let held_out_then = held_out("run");
    let [before, after] = losses("run", FORMAT_5);
    assert!((before - 2.885415).abs() < 1e-5 && (after - 2.319798).abs() < 1e-4, "{before}, {after}");
    assert_eq!(held_out("run"), held_out_then);
}

#[test]
fn a_run_folder_of_format_5_without_its_tokens_continues_on_the_right_ones_and_says_so() {
    copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-5"), &scratch());
    let [_, at_step_3] = losses_in("run");
    fs::remove_dir_all(scratch().join("run/tokens")).unwrap();
    let output = run(&format!("--out run {FORMAT_5}")).succeeded();
    assert_mentions(output, &["own tokens are gone", "step 4/7", "leaving out 1 file: data/NOTICE"]);
    assert!(losses_in("run")[1] < at_step_3);
    assert!(held_out("run").iter().all(|record| record.ends_with(&[15, 1])));
}
