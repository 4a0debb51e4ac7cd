//! The survivors of a fault save the last step that completed.

use burn::module::{ModuleMapper, ParamGroup};
use burn::nn::{BatchNorm, BatchNormConfig, DropoutConfig};
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{Signal, assert_mentions, ranks, ranks_ending, scratch, signal_self};

use crate::checkpoints::names;
use crate::common::*;
use crate::extras::Number;

/// When in step 4 the victims die.
#[derive(Clone, Copy, PartialEq)]
enum Moment {
    BeforeIt,
    /// All have agreed on it, and the others' gathers break.
    InItsUpdate,
}

#[derive(Clone)]
struct Job {
    folder: String,
    config: DdpConfig,
    victims: Vec<usize>,
    moment: Moment,
    /// What the program does between a step and its end.
    meddle: fn(&mut Replica<(Net, BatchNorm)>, &mut Number),
}

/// Plain SGD, which ends its process at the update that it is given.
#[derive(Clone)]
struct Doomed(Option<f64>);

impl burn::optim::Optimizer for Doomed {
    type State<const D: usize> = ();

    fn step<const D: usize>(
        &self,
        lr: f64,
        tensor: Tensor<D>,
        gradient: Tensor<D>,
        _: Option<()>,
    ) -> (Tensor<D>, Option<()>) {
        if self.0 == Some(lr) {
            std::thread::sleep(std::time::Duration::from_millis(300));
            signal_self(Signal::KILL);
        }
        (tensor - gradient * lr, None)
    }

    fn to_device<const D: usize>((): (), _: &Device) {}
}

fn rate(step: u64) -> f64 {
    LR / step as f64
}

impl Job {
    fn new(folder: impl Into<String>, config: DdpConfig, victims: &[usize]) -> Self {
        Self {
            folder: folder.into(),
            config,
            victims: victims.into(),
            moment: Moment::BeforeIt,
            meddle: |_, _| {},
        }
    }

    /// Goes on to step 6 with dropout, batch norm, a frozen layer, an average and an extra that differs by rank.
    /// It gives the step that it started from, and all that it ended with.
    fn run(&self, group: &Group) -> Result<(u64, Vec<f32>), DdpError> {
        let device = group.device().autodiff();
        let is_victim = self.victims.contains(&group.rank());
        let model = (Net::new(&device), BatchNormConfig::new(7).init(&device))
            .freeze_group(ParamGroup::from_predicate("block"));
        let optimizer = match self.moment {
            Moment::BeforeIt => fused(),
            Moment::InItsUpdate => {
                burn::optim::ModuleOptimizer::from(Doomed(is_victim.then(|| rate(4)))).into()
            }
        };
        let mut replica =
            self.config.clone().with_seed(3).with_ema_decay(0.5).init(group, model, optimizer)?;
        let cursor = Extra::new(Number(10 * group.rank() as u8, PerRank::Always));
        let config = RunConfig::new(scratch().join(&self.folder)).with_resume(true).with_export(false);
        let mut run = config.init(&mut replica, &[("cursor", &cursor)])?;
        let first = replica.steps();
        for step in first + 1..=6 {
            if step == 4 && self.moment == Moment::BeforeIt {
                group.barrier()?;
                if is_victim {
                    std::thread::sleep(std::time::Duration::from_millis(100));
                    signal_self(Signal::KILL);
                }
            }
            cursor.with(|number| number.0 += 1);
            let (net, norm) = replica.model();
            let x =
                norm.forward(net.stem.forward(wave([4, 5], cursor.with(|number| number.0.into()), &device)));
            let loss = net.heads[0]
                .forward(net.block.forward(DropoutConfig::new(0.3).init().forward(x)))
                .square()
                .mean();
            run.guard_step(&mut replica)?;
            replica.step_deferred(rate(step), loss)?;
            cursor.with(|number| (self.meddle)(&mut replica, number));
            run.end_step(&mut replica)?;
        }
        Ok((first, [agreed(&mut replica), values(&replica.ema()?.whole_model()?)].concat()))
    }

    /// What the survivors printed.
    fn fail(&self, world_size: usize) -> Option<String> {
        let ended =
            ranks_ending(world_size, || assert_mentions(self.run(&join().0).unwrap_err(), &["died"]))?;
        let survivors = ended.into_iter().enumerate().filter(|(rank, _)| !self.victims.contains(rank));
        Some(survivors.map(|(_, ended)| ended.succeeded()).collect())
    }

    fn assert_costs_nothing(&self, world_size: usize, saved: u64) {
        if let Some(output) = self.fail(world_size) {
            assert_mentions(output, &[&format!("saved step {saved} after the fault")]);
        }
        ranks(world_size, || {
            let group = join().0;
            let resumed = Self { victims: Vec::new(), ..self.clone() };
            let calm = Self { folder: format!("{}-calm", self.folder), ..resumed.clone() };
            assert_eq!(resumed.run(&group).unwrap(), (saved, calm.run(&group).unwrap().1));
        });
    }

    fn assert_saves_nothing(&self, world_size: usize, words: &[&str]) {
        if let Some(output) = self.fail(world_size) {
            assert_mentions(output, words);
            assert!(
                !names(&format!("{}/checkpoints", self.folder)).iter().any(|name| name.starts_with("step"))
            );
        }
    }
}

fn hybrid(sharding: Sharding) -> DdpConfig {
    config(sharding).with_shard_size(2)
}

#[test]
fn unsharded_survivors_save_whichever_rank_dies() {
    for (world_size, victim) in [(2, 0), (2, 1), (3, 0)] {
        Job::new(format!("{world_size}-{victim}"), config(Sharding::None), &[victim])
            .assert_costs_nothing(world_size, 3);
    }
}

#[test]
fn a_copy_saves_the_shards_of_a_rank_or_of_a_whole_machine() {
    for (sharding, victims) in
        [(Sharding::Optimizer, &[3][..]), (Sharding::Gradients, &[0]), (Sharding::Parameters, &[0, 1])]
    {
        Job::new(format!("{sharding:?}"), hybrid(sharding), victims).assert_costs_nothing(4, 3);
    }
}

#[test]
fn a_step_whose_gathers_break_is_saved_whole() {
    for (sharding, victim) in [(Sharding::Optimizer, 0), (Sharding::Parameters, 3)] {
        let job = Job::new(format!("{sharding:?}"), hybrid(sharding), &[victim]);
        Job { moment: Moment::InItsUpdate, ..job }.assert_costs_nothing(4, 4);
    }
}

#[test]
fn survivors_without_a_second_copy_say_so() {
    Job::new("one", config(Sharding::Optimizer), &[1])
        .assert_saves_nothing(2, &["saves nothing", "only one copy"]);
    Job::new("both", hybrid(Sharding::Parameters), &[1, 3])
        .assert_saves_nothing(4, &["step 3 could not be saved", "older checkpoints stay"]);
}

#[test]
fn state_that_changes_behind_the_guard_is_not_saved() {
    struct Same;
    impl ModuleMapper for Same {}

    let job = |folder| Job::new(folder, config(Sharding::None), &[0]);
    Job { meddle: |_, cursor| cursor.0 += 1, ..job("extras") }
        .assert_saves_nothing(2, &["saves nothing", "step the schedule first"]);
    Job { meddle: |replica, _| replica.change_weights(&mut Same).unwrap(), ..job("weights") }
        .assert_saves_nothing(2, &["outside a guarded step"]);
}

#[test]
fn replicas_that_step_together_are_saved_together() {
    let run = |group: &Group, folder: &str, victim: Option<usize>| {
        let device = group.device().autodiff();
        let mut first = config(Sharding::None).init(group, Net::new(&device), adamw())?;
        let mut second = hybrid(Sharding::Parameters).init(group, Net::new(&device), fused())?;
        let mut run =
            RunConfig::new(scratch().join(folder)).with_resume(true).init(first.with(&mut second), &[])?;
        let start = first.steps();
        for step in start as usize..4 {
            group.barrier()?;
            if step == 2 && victim == Some(group.rank()) {
                std::thread::sleep(std::time::Duration::from_millis(100));
                signal_self(Signal::KILL);
            }
            let own = batch(10 * step + group.rank());
            let loss = first.model().loss(own) * second.model().loss(own);
            run.guard_step(first.with(&mut second))?;
            first.with(&mut second).step([LR; 2], loss)?;
            run.end_step(first.with(&mut second))?;
        }
        Ok::<_, DdpError>((start, [agreed(&mut first), agreed(&mut second)]))
    };
    ranks_ending(4, || _ = run(&join().0, "hit", Some(0)));
    ranks(4, || {
        let (group, _) = join();
        assert_eq!(run(&group, "hit", None).unwrap(), (2, run(&group, "calm", None).unwrap().1));
    });
}

/// It has few kernels, so that a simulated GPU can run it too.
#[test]
fn the_smallest_hybrid_job_is_saved() {
    let run = |victim: Option<usize>| {
        let (group, device) = join();
        let weight = burn::module::Param::from_tensor(Tensor::<2>::zeros([2, 2], &device));
        let mut replica = hybrid(Sharding::Parameters).init(&group, weight, FusedSgdConfig::new().init()?)?;
        let mut run = RunConfig::new(scratch()).with_resume(true).init(&mut replica, &[])?;
        let first = replica.steps();
        for step in first..3 {
            group.barrier()?;
            if step == 2 && victim == Some(group.rank()) {
                std::thread::sleep(std::time::Duration::from_millis(100));
                signal_self(Signal::KILL);
            }
            let loss = replica.model().val().sum() * group.rank() as f32;
            run.step(&mut replica, 1.0, loss)?;
        }
        Ok::<_, DdpError>((first, agreed(&mut replica)))
    };
    ranks_ending(4, || _ = run(Some(0)));
    ranks(4, || assert_eq!(run(None).unwrap(), (2, vec![-4.5; 4])));
}

/// Rank 0 dies in the third step's last collective. The other has queued its update by then, with a verdict to go ahead.
#[test]
#[ignore = "needs BURN_DDP_TEST_DEVICE=nccl-double"]
fn a_deferred_update_is_left_out_if_a_collective_before_it_breaks() {
    let run = |is_disturbed: bool| {
        let (group, device) = join();
        let weight = burn::module::Param::from_tensor(Tensor::<1>::zeros([2], &device));
        let mut replica = DdpConfig::new().init(&group, weight, FusedSgdConfig::new().init()?)?;
        let mut run = RunConfig::new(scratch()).with_resume(true).init(&mut replica, &[])?;
        let first = replica.steps();
        for step in first..3 {
            if step == 2 && is_disturbed {
                assert_eq!(replica.confirm()?.unwrap().mode, StepMode::Deferred);
                if group.rank() == 0 {
                    #[cfg(feature = "nccl-double")]
                    burn_ddp_allreduce::internal::nccl_double::Quirk::DeathInSeal.turn_on();
                }
            }
            let loss = replica.model().val().sum() * (1 + group.rank()) as f32;
            run.step(&mut replica, 1.0, loss)?;
        }
        replica.confirm()?;
        Ok::<_, DdpError>((first, agreed(&mut replica)))
    };
    ranks_ending(2, || assert_mentions(run(true).unwrap_err(), &["rank 0"]));
    ranks(2, || assert_eq!(run(false).unwrap(), (2, vec![-4.5; 2])));
}

/// Rank 2 is the first to queue up for shard 0, and fails before it has written anything.
#[test]
fn a_copy_takes_over_from_a_survivor_that_dies_or_freezes_as_it_saves() {
    let run = |folder: &str, second_fault: Option<Signal>| {
        let (group, device) = join_with(GroupConfig::new().with_heartbeat_timeout(3.0));
        let mut replica = hybrid(Sharding::Parameters).init(&group, Net::new(&device), fused()).unwrap();
        let config = RunConfig::new(scratch().join(folder)).with_resume(true);
        let mut run = config.init(&mut replica, &[]).unwrap();
        let first = replica.steps();
        for step in first as usize..3 {
            group.barrier().unwrap();
            if let (2, Some(signal)) = (step, second_fault) {
                std::thread::sleep(std::time::Duration::from_millis(100));
                if group.rank() == 1 {
                    signal_self(Signal::KILL);
                }
                burn_ddp_testkit::wait_until(|| group.check().is_err());
                if group.rank() == 2 {
                    drop(replica);
                    std::fs::write(scratch().join(folder).join("queued"), "").unwrap();
                    signal_self(signal);
                }
                burn_ddp_testkit::wait_until(|| scratch().join(folder).join("queued").exists());
                return (first, Vec::new());
            }
            let loss = replica.model().loss(batch(10 * step + group.rank()));
            run.guard_step(&mut replica).unwrap();
            replica.step(LR, loss).unwrap();
            run.end_step(&mut replica).unwrap();
        }
        (first, agreed(&mut replica))
    };
    for (folder, signal) in [("killed", Signal::KILL), ("frozen", Signal::STOP)] {
        if let Some(ended) = ranks_ending(6, || drop(run(folder, Some(signal)))) {
            assert_mentions(
                String::from_iter(ended.into_iter().map(|rank| rank.output)),
                &["saved step 2 after the fault"],
            );
        }
    }
    let calm = scratch().join("calm.json");
    ranks(6, || {
        std::fs::write(
            calm.with_extension(std::env::var("RANK").unwrap()),
            format!("{:?}", run("calm", None).1),
        )
        .unwrap()
    });
    for folder in ["killed", "frozen"] {
        ranks(6, || {
            let (first, weights) = run(folder, None);
            assert_eq!(
                (first, format!("{weights:?}")),
                (2, std::fs::read_to_string(calm.with_extension("0")).unwrap())
            );
        });
    }
}
