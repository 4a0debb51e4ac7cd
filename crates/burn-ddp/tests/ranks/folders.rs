//! Mishaps with the folder of checkpoints.

use std::fs;
use std::path::Path;

use burn_ddp::*;
use burn_ddp_testkit::{Running, assert_mentions, ranks, scratch, this_test};

use crate::checkpoints::{names, open, save, save_steps};
use crate::common::*;
use crate::extras::Number;

fn fresh(group: &Group) -> Replica<Net> {
    config(Sharding::Optimizer).init(group, Net::new(&group.device().autodiff()), adamw()).unwrap()
}

#[test]
fn a_second_job_is_refused_until_the_first_is_killed() {
    let mut replica = fresh(&GroupConfig::new().init().unwrap());
    if std::env::var_os("HOLDS").is_some() {
        let mut checkpoints = open(&mut replica, "run").unwrap();
        save(&mut replica, &mut checkpoints).unwrap();
        println!("holding");
        loop {
            std::thread::park();
        }
    }
    let mut first = Running::start(this_test().env("HOLDS", "1"));
    first.wait_for("holding");
    let host = Running::start(&mut std::process::Command::new("hostname")).finish().succeeded();
    let refusal = format!("another job is using it (process {} on {})", first.pid(), host.trim());
    assert_mentions(open(&mut replica, "run/../run").unwrap_err(), &[&refusal]);
    drop(first);
    assert!(open(&mut replica, "run").unwrap().resumed_from().is_some());
}

#[test]
fn two_checkpointers_of_one_job_cannot_take_turns_in_a_folder() {
    ranks(2, || {
        let mut replica = fresh(&join().0);
        let [mut first, mut second] = [(); 2].map(|()| open(&mut replica, "run").unwrap());
        save(&mut replica, &mut first).and_then(|()| save(&mut replica, &mut second)).unwrap();
        assert_mentions(save(&mut replica, &mut first).unwrap_err(), &["its own folder"]);
    });
}

#[test]
fn a_folder_one_level_off_is_named() {
    let output = outputs(2, || {
        let (group, _) = join();
        save_steps(&group, "out/checkpoints", 1);
        let error = open(&mut fresh(&group), "out/checkpoints/step-00000001").unwrap_err();
        assert_mentions(error, &[&format!("use {},", scratch().join("out/checkpoints").display())]);
        assert!(open(&mut fresh(&group), "out").unwrap().resumed_from().is_none());
    });
    let hint = format!("starts at step 0; there are some in {}", scratch().join("out/checkpoints").display());
    output.iter().for_each(|output| assert_mentions(output, &[&hint]));
}

#[test]
fn a_rewind_is_announced_and_a_folder_can_be_opened_without_one() {
    let output = outputs(2, || {
        let (group, _) = join();
        save_steps(&group, "best", 1);
        save_steps(&group, "run", 3);
        let mut replica = fresh(&group);
        open(&mut replica, "run").unwrap();
        let mut best = CheckpointConfig::new(scratch().join("best")).open(&group, &[]).unwrap();
        assert!(replica.steps() == 3 && best.resumed_from().is_none());
        save(&mut replica, &mut best).unwrap();
        assert_eq!(names("best"), ["step-00000001", "step-00000003"]);
        train(&mut replica, &plain_schedule(3..5, 2));
        open(&mut replica, "best").unwrap();
    });
    for output in output.iter() {
        assert_mentions(output, &["rewinds training from step 5 to step 3", "CheckpointConfig::open"]);
        assert_eq!(output.matches("resuming from").count(), 1);
    }
}

#[test]
fn only_what_a_save_wrote_is_ever_deleted() {
    let files = [
        "step-1",
        "step-2/notes.txt",
        "step-00000003",
        "step-00000004/manifest.txt",
        ".draft-letter/text",
        "step-00000001/model.bpk",
    ];
    ranks(2, || {
        let (group, _) = join();
        let write = |file: &str| {
            let file = scratch().join("run").join(file);
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, "mine")).unwrap();
        };
        files[..5].iter().copied().filter(|_| group.rank() == 0).for_each(write);
        save_steps(&group, "run", 1);
        write(files[5]);
        save_steps(&group, "run", 6);
        let mut replica = fresh(&group);
        assert!(open(&mut replica, "run").unwrap().resumed_from().unwrap().ends_with("step-00000006"));
    });
    for file in files {
        assert_eq!(fs::read_to_string(scratch().join("run").join(file)).unwrap(), "mine", "{file}");
    }
    let is_checkpoint =
        |name: &String| Path::new(&scratch()).join("run").join(name).join("rank-0.bpk").exists();
    assert_eq!(
        Vec::from_iter(names("run").into_iter().filter(is_checkpoint)),
        ["step-00000005", "step-00000006"]
    );
}

#[test]
fn an_export_makes_its_folder() {
    ranks(2, || fresh(&join().0).export(scratch().join("not/yet/there.bpk")).unwrap());
    assert_eq!(names("not/yet"), ["there.bpk"]);
}

/// A limit on file size fails a write the way a full disk does.
#[test]
fn the_launcher_names_the_rank_whose_disk_is_full_unless_the_job_got_over_it() {
    if let Ok(role) = std::env::var("ROLE") {
        let group = GroupConfig::new().with_ranks(2).init().unwrap();
        let mut replica = fresh(&group);
        let mut checkpoints = open(&mut replica, role.as_str()).unwrap();
        burn_ddp_testkit::limit_file_size((group.rank() == 1).then_some(100));
        save(&mut replica, &mut checkpoints).unwrap_err();
        if role == "goes on" {
            group.barrier().unwrap();
        }
        // Rank 0 is the first to exit.
        std::thread::sleep(std::time::Duration::from_millis(500 * group.rank() as u64));
        std::process::exit(3);
    }
    for (role, line) in
        [("stops", "burn-ddp: rank 1 failed with exit code 3: "), ("goes on", "burn-ddp: rank 0 failed")]
    {
        assert_mentions(Running::start(this_test().env("ROLE", role)).finish().failed(), &[line]);
    }
}

/// A simulation of NFS, which may go on showing a renamed folder under its old name.
#[test]
fn a_checkpoint_that_still_shows_as_its_draft_is_left_alone() {
    ranks(2, || {
        let mut replica = fresh(&join().0);
        let mut checkpoints = open(&mut replica, "run").unwrap();
        checkpoints.save(&mut replica).unwrap();
        let described = format!("{checkpoints:?}");
        let name = described.split(['/', '"']).find(|part| part.starts_with(".draft-")).unwrap();
        let stale = scratch().join("run").join(name);
        burn_ddp_testkit::wait_until(|| scratch().join("run/step-00000000").exists());
        fs::create_dir_all(stale.join("contents")).unwrap();
        replica.group().barrier().unwrap();
        checkpoints.wait().unwrap();
        replica.group().barrier().unwrap();
        assert!(stale.join("contents").exists());
    });
}

/// The ranks' files fit under the limit, and the manifest does not.
#[test]
fn a_save_that_fails_at_its_manifest_frees_its_draft() {
    ranks(2, || {
        let (group, _) = join();
        let mut replica =
            config(Sharding::Optimizer).init(&group, Net::new(&group.device().autodiff()), sgd()).unwrap();
        let extras = Vec::from_iter(
            (0..2).map(|number| (format!("{number}").repeat(20_000), Extra::new(Number(0, PerRank::Never)))),
        );
        let extras = Vec::from_iter(extras.iter().map(|(name, extra)| (name.as_str(), extra as _)));
        let mut checkpoints =
            CheckpointConfig::new(scratch().join("run")).init(&mut replica, &extras).unwrap();
        burn_ddp_testkit::limit_file_size(Some(30_000));
        assert_mentions(save(&mut replica, &mut checkpoints).unwrap_err(), &["could not save step 0"]);
        burn_ddp_testkit::limit_file_size(None);
        assert_eq!(names("run"), [""; 0]);
        save(&mut replica, &mut checkpoints).unwrap();
        assert_eq!(names("run"), ["step-00000000"]);
    });
}
