//! Ordinary user mistakes, none of which may lose a run.

use std::fs;
use std::io::{BufRead, BufReader};

use burn_ddp_testkit::{Signal, assert_mentions, scratch, signal, wait_until};

use crate::runs::lines;
use crate::{command, run, start};

#[test]
fn a_signal_saves_although_the_pipe_to_tee_has_closed() {
    burn_ddp_testkit::undo_nohup();
    for (out, which, ranks) in
        [("two", Signal::INT, 2), ("one", Signal::TERM, 1), ("hung up", Signal::HUP, 2)]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut command = command("", out, &format!("--ranks {ranks} --epochs 1000"));
        let mut job = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        drop(command);
        assert!(BufReader::new(reader).lines().any(|line| line.unwrap().contains("step 1/")));
        signal(job.id(), which);
        wait_until(|| job.try_wait().unwrap().is_some());
        assert_eq!(job.wait().unwrap().code(), Some(128 + which.as_raw()));
        assert_eq!(scratch().join(out).join("checkpoints").read_dir().unwrap().count(), 1);
    }
}

#[test]
fn a_trained_model_is_not_replaced_by_an_untrained_one() {
    run("out", "--max-steps 3");
    let model = || fs::read(scratch().join("out/model.bpk")).unwrap();
    let trained = model();
    for flags in
        ["--ranks 2 --resume --max-steps 0", "--max-steps 0", "--resume --max-steps 1", "--max-steps 9"]
    {
        assert_mentions(
            start("out", flags).finish().failed(),
            &["model.bpk is a trained model", "another folder"],
        );
        assert!(model() == trained && lines("out").len() == 3);
    }
}

#[test]
fn metrics_keep_their_history_however_an_editor_saved_them() {
    let edits: [fn(&str) -> String; 4] = [
        |text| format!("\u{feff}{text}"),
        |text| text.replace('\n', "\r\n\r\n"),
        |text| text.trim_end().into(),
        |text| format!("{text}{{\"step\":9"),
    ];
    let file = scratch().join("out/metrics.jsonl");
    run("out", "--max-steps 1 --resume");
    for (edit, steps) in edits.into_iter().zip(2..) {
        fs::write(&file, edit(&fs::read_to_string(&file).unwrap())).unwrap();
        run("out", &format!("--max-steps {steps} --resume"));
        assert!(lines("out").iter().map(|line| line["step"].as_u64().unwrap()).eq(1..=steps));
    }
}

#[test]
fn the_learning_rate_follows_the_samples_that_a_step_really_has() {
    run("out", "--ranks 2 --batch-size 8000 --max-steps 1 --warmup-epochs 0 --lr 0.02");
    assert!((lines("out")[0]["lr"].as_f64().unwrap() - 0.02 * 1438.0 / 128.0).abs() < 1e-9);
}

#[test]
fn under_nohup_a_closed_terminal_does_not_stop_the_run() {
    let mut job = burn_ddp_testkit::Running::start(&mut command("nohup", "out", "--ranks 2 --max-steps 40"));
    job.wait_for("step 1/");
    job.children().into_iter().chain([job.pid()]).for_each(|pid| signal(pid, Signal::HUP));
    assert_mentions(job.finish().succeeded(), &["finished at step 40"]);
}
