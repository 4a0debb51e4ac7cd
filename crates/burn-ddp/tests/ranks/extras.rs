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
use crate::data::Keep;
use crate::sampling::Numbers;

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

fn open<'a>(
    group: &Group,
    sharding: Sharding,
    folder: &str,
    extras: &[(&str, &'a dyn Checkpointed)],
) -> Result<(Replica<Net>, Checkpointer<'a>), DdpError> {
    let mut replica = config(sharding).init(group, Net::new(&group.device().autodiff()), sgd())?;
    let folder = scratch().join(format!("{folder}-{sharding:?}"));
    let checkpoints = CheckpointConfig::new(folder).with_resume(true).init(&mut replica, extras)?;
    Ok((replica, checkpoints))
}

fn save(group: &Group, sharding: Sharding, folder: &str, number: Number) {
    let extra = Extra::new(number);
    let (mut replica, mut checkpoints) = open(group, sharding, folder, &[("count", &extra)]).unwrap();
    checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
}

fn resume(group: &Group, sharding: Sharding, folder: &str, per_rank: PerRank) -> Result<u8, DdpError> {
    let extra = Extra::new(Number(0, per_rank));
    open(group, sharding, folder, &[("count", &extra)])?;
    Ok(extra.into_inner().0)
}

#[test]
fn extras_are_found_by_name_and_errors_use_the_names() {
    ranks(2, || {
        let (group, _) = join();
        let open =
            |extras: &[(&str, &dyn Checkpointed)]| open(&group, Sharding::None, "named", extras).map(drop);
        let [first, second, broken] = [1, 2, u8::MAX].map(|value| Extra::new(Number(value, PerRank::Always)));
        let save = |extras: &[(&str, &dyn Checkpointed)]| {
            let (mut replica, mut checkpoints) = self::open(&group, Sharding::None, "named", extras)?;
            checkpoints.save(&mut replica).and_then(|()| checkpoints.wait())
        };
        assert_mentions(save(&[("log", &broken)]).unwrap_err(), &["`log` cannot be saved", "not kept here"]);
        save(&[("a", &first), ("b", &second)]).unwrap();

        let [a, b] = [0; 2].map(|value| Extra::new(Number(value, PerRank::Always)));
        open(&[("b", &b), ("a", &a)]).unwrap();
        assert_eq!([&a, &b].map(|extra| extra.with(|number| number.0)), [1, 2]);

        assert_mentions(open(&[("a", &a), ("c", &b)]).unwrap_err(), &["`a`, `b` there", "`a`, `c` here"]);
        assert_mentions(open(&[("a", &a)]).unwrap_err(), &["`a`, `b` there", "`a` here"]);
        assert_mentions(open(&[("a", &a), ("a", &b)]).unwrap_err(), &["two extras have the name `a`"]);
        assert_mentions(open(&[("a", &a), ("", &b)]).unwrap_err(), &["number 2", "empty name"]);
        assert_mentions(open(&[(["a", "b"][group.rank()], &a)]).unwrap_err(), &["`names`", "on rank 1"]);
        assert_mentions(a.with(|_| open(&[("a", &a), ("b", &b)])).unwrap_err(), &["`a`", "`Extra::with`"]);
        let schedule = Extra::new(burn::lr_scheduler::constant::ConstantLr::new(0.1));
        assert_mentions(open(&[("a", &a), ("b", &schedule)]).unwrap_err(), &["`b` does not fit", "schedule"]);
    });
}

#[test]
fn an_iterator_from_before_a_resume_starts_where_the_checkpoint_does() {
    ranks(2, || {
        let (group, _) = join();
        let loader = || ShardedLoaderConfig::new(1).init(&group, Numbers(8), Keep).unwrap();
        let first = loader();
        let (mut replica, mut checkpoints) =
            open(&group, Sharding::None, "early", &[("data", &first)]).unwrap();
        first.iter().next();
        replica.step(LR, replica.model().loss(batch(0))).unwrap();
        checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();

        let resumed = loader();
        let unused = resumed.iter().take(2);
        let mut begun = resumed.iter();
        begun.next();
        open(&group, Sharding::None, "early", &[("data", &resumed)]).unwrap();
        assert_mentions(begun.next().unwrap().unwrap_err(), &["moved during this epoch"]);
        assert!(begun.next().is_none());
        assert_eq!(Vec::from_iter(unused.flatten().flatten()), [2 + group.rank(), 4 + group.rank()]);
    });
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
                assert_mentions(error, &["`count` differs among the 2 ranks", "per rank"]);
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
        let rates = |schedule: &Extra<ResumableSchedule>| {
            [(); 5]
                .map(|()| schedule.step())
                .map(|lr| (lr.base(), lr.lr_from_param(ParamId::new(), Some("head"))))
        };
        for (number, build) in schedules.iter().enumerate() {
            let [first, resumed] = [(); 2].map(|()| Extra::new(ResumableSchedule::new(build().unwrap())));
            let (mut replica, mut checkpoints) =
                open(&group, Sharding::None, &number.to_string(), &[("lr", &first)]).unwrap();
            let early = rates(&first);
            checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
            open(&group, Sharding::None, &number.to_string(), &[("lr", &resumed)]).unwrap();
            let late = rates(&resumed);
            assert!(late == rates(&first) && late != early, "schedule {number}");
        }
    });
}
