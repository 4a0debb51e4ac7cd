//! The program's own state in a checkpoint.

use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::{ModuleLrScheduler, ModuleLrSchedulerConfig};
use burn::lr_scheduler::noam::NoamLrSchedulerConfig;
use burn::lr_scheduler::step::StepLrSchedulerConfig;
use burn::module::{ParamGroup, ParamId};
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;

pub struct Number(pub u8, pub PerRank);

impl Resumable for Number {
    fn save(&self) -> Result<Vec<u8>, String> {
        if self.0 == u8::MAX { Err("it is not kept here".into()) } else { Ok(vec![self.0]) }
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        self.0 = saved[0];
        Ok(())
    }

    fn per_rank(&self) -> PerRank {
        self.1
    }
}

fn open(
    group: &Group,
    sharding: Sharding,
    folder: &str,
    extra: &mut dyn Resumable,
) -> Result<(Replica<Net>, Checkpointer), DdpError> {
    let mut replica = config(sharding).init(group, Net::new(&group.device().autodiff()), sgd())?;
    let folder = scratch().join(format!("{folder}-{sharding:?}"));
    let checkpoints = CheckpointConfig::new(folder).with_resume(true).init(&mut replica, &mut [extra])?;
    Ok((replica, checkpoints))
}

fn save(group: &Group, sharding: Sharding, folder: &str, mut extra: Number) {
    let (mut replica, mut checkpoints) = open(group, sharding, folder, &mut extra).unwrap();
    checkpoints.save(&mut replica, &[&extra]).and_then(|()| checkpoints.wait()).unwrap();
}

fn resume(group: &Group, sharding: Sharding, folder: &str, per_rank: PerRank) -> Result<u8, DdpError> {
    let mut extra = Number(0, per_rank);
    open(group, sharding, folder, &mut extra).map(|_| extra.0)
}

#[test]
fn each_rank_gets_its_own_extra_back_and_another_world_size_is_told() {
    let same_size = outputs(2, || {
        let (group, _) = join();
        let own = [10, 25][group.rank()];
        for sharding in STAGES {
            for (folder, saved, per_rank, expected) in [
                ("differing", own, PerRank::IfItDiffers, own),
                ("declared", own, PerRank::Always, own),
                ("equal", 7, PerRank::Always, 7),
                ("shared", own, PerRank::Never, 10),
                ("first-only", [10, u8::MAX][group.rank()], PerRank::IfItDiffers, 10),
            ] {
                save(&group, sharding, folder, Number(saved, per_rank));
                assert_eq!(resume(&group, sharding, folder, per_rank).unwrap(), expected, "{folder}");
            }
        }
    });
    assert!(same_size.is_none_or(|output| !output.contains("differs")));
    for world_size in [1, 3] {
        let output = outputs(world_size, || {
            let (group, _) = join();
            for sharding in STAGES {
                assert_eq!(resume(&group, sharding, "equal", PerRank::Always).unwrap(), 7);
                assert_eq!(resume(&group, sharding, "differing", PerRank::IfItDiffers).unwrap(), 10);
                let error = resume(&group, sharding, "declared", PerRank::Always).unwrap_err();
                assert_mentions(error, &["extra 0 differs among the 2 ranks", "per rank"]);
            }
        });
        assert!(output.is_none_or(|output| output.matches("so all get rank 0's").count() == STAGES.len()));
    }
}

#[test]
fn every_schedule_that_burns_configs_build_resumes() {
    let grouped = || {
        ModuleLrSchedulerConfig::new(LinearLrSchedulerConfig::new(0.1, 0.5, 20).into())
            .with_group(ParamGroup::from_predicate("head"), ExponentialLrSchedulerConfig::new(0.3, 0.8))
            .init()
    };
    let schedules: [Make<Result<ModuleLrScheduler, String>>; 6] = [
        || CosineAnnealingLrSchedulerConfig::new(0.1, 20).init(),
        || ExponentialLrSchedulerConfig::new(0.1, 0.9).init(),
        || LinearLrSchedulerConfig::new(0.1, 0.5, 20).init(),
        || NoamLrSchedulerConfig::new(1.0).init(),
        || StepLrSchedulerConfig::new(0.1, 2).init(),
        grouped,
    ];
    ranks(2, || {
        let (group, _) = join();
        let rates = |schedule: &mut ResumableSchedule| {
            [(); 5]
                .map(|()| schedule.step())
                .map(|lr| (lr.base(), lr.lr_from_param(ParamId::new(), Some("head"))))
        };
        for (number, build) in schedules.iter().enumerate() {
            let [mut first, mut resumed] = [(); 2].map(|()| ResumableSchedule::new(build().unwrap()));
            let (mut replica, mut checkpoints) =
                open(&group, Sharding::None, &number.to_string(), &mut first).unwrap();
            let early = rates(&mut first);
            checkpoints.save(&mut replica, &[&first]).and_then(|()| checkpoints.wait()).unwrap();
            open(&group, Sharding::None, &number.to_string(), &mut resumed).unwrap();
            let late = rates(&mut resumed);
            assert!(late == rates(&mut first) && late != early, "schedule {number}");
        }
    });
}
