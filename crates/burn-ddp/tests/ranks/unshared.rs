//! Jobs whose ranks do not all see the folder. Folders of different names stand in for machines' own disks.

use std::fs;
use std::path::PathBuf;

use burn::module::ParamGroup;
use burn::nn::{BatchNormConfig, LinearConfig};
use burn_ddp::*;
use burn_ddp_testkit::{
    Signal, assert_mentions, limit_file_size, ranks, ranks_ending, ranks_on, scratch, signal_self,
};

use crate::checkpoints::{names, open, save, save_steps};
use crate::common::*;
use crate::extras::Number;

/// The first `local` ranks share the folder `name`. Each other has its own, under `elsewhere`.
fn folder(group: &Group, name: &str, local: usize) -> PathBuf {
    let rank = group.rank();
    scratch().join(if rank < local { name.into() } else { format!("elsewhere/{rank}/{name}") })
}

/// A job of two replicas. The first has buffers, a frozen layer and an average. One extra may differ by rank.
#[derive(Clone)]
struct Job {
    name: String,
    config: DdpConfig,
    /// How many ranks see the folder.
    local: usize,
    per_rank: PerRank,
    /// The rank that dies before step 3.
    victim: Option<usize>,
}

impl Job {
    fn new(name: impl ToString, config: DdpConfig, local: usize) -> Self {
        Self { name: name.to_string(), config, local, per_rank: PerRank::Always, victim: None }
    }

    /// Trains to step `last` and saves. It returns the step that it resumed at, and all that it ended with.
    fn run(&self, group: &Group, last: u64) -> Result<(u64, Vec<f32>), DdpError> {
        let device = group.device().autodiff();
        let model = (Net::new(&device), BatchNormConfig::new(7).init(&device));
        let model = burn::module::Module::freeze_group(model, ParamGroup::from_predicate("block"));
        let config = self.config.clone().with_seed(3);
        let mut first = config.clone().with_ema_decay(0.5).init(group, model, fused())?;
        let mut second = config.init(group, Net::new(&device), adamw())?;
        let offset = if self.per_rank == PerRank::Always { 10 * group.rank() as u8 } else { 0 };
        let cursor = Extra::new(Number(offset, self.per_rank));
        let config = RunConfig::new(folder(group, &self.name, self.local)).with_resume(true);
        let mut run = config.init(first.with(&mut second), &[("cursor", &cursor)])?;
        let resumed = first.steps();
        for step in resumed + 1..=last {
            group.barrier()?;
            if step == 3 && self.victim == Some(group.rank()) {
                std::thread::sleep(std::time::Duration::from_millis(100));
                signal_self(Signal::KILL);
            }
            cursor.with(|number| number.0 += 1);
            let own = batch(cursor.with(|number| usize::from(number.0)) + group.rank());
            let (net, norm) = first.model();
            let normed = norm.forward(net.stem.forward(wave([4, 5], own.seed, &device))).tanh().mean();
            let loss = net.loss(own) * second.model().loss(own) + normed;
            run.guard_step(first.with(&mut second))?;
            first.with(&mut second).step([LR; 2], loss)?;
            run.end_step(first.with(&mut second))?;
        }
        let average = values(&first.ema()?.whole_model()?);
        let weights = [agreed(&mut first), agreed(&mut second), average].concat();
        run.finish(first.with(&mut second))?;
        Ok((resumed, weights))
    }

    /// The same job in a folder that all ranks share.
    fn shared(&self) -> Self {
        Self { name: format!("{}-shared", self.name), local: usize::MAX, victim: None, ..self.clone() }
    }

    /// Each file of a checkpoint, with its size.
    fn files(&self, step: u64) -> Vec<(String, u64)> {
        let checkpoint = format!("{}/checkpoints/step-{step:08}", self.name);
        let size = |name: &str| scratch().join(&checkpoint).join(name).metadata().unwrap().len();
        let tensors = names(&checkpoint).into_iter().filter(|name| name.ends_with(".bpk"));
        tensors.map(|name| (name.clone(), size(&name))).collect()
    }

    fn assert_resumes_as_if_shared(&self, group: &Group) {
        self.run(group, 2).unwrap();
        let shared = self.shared();
        assert_eq!(self.run(group, 4).unwrap(), (2, shared.run(group, 4).unwrap().1), "{}", self.name);
        assert_eq!(self.files(4), shared.files(4));
        assert!(scratch().join(&self.name).join("model-2.bpk").exists());
        assert!(!scratch().join("elsewhere").exists());
    }

    /// What the survivors printed.
    fn fail(&self, world_size: usize) -> Option<String> {
        let ended =
            ranks_ending(world_size, || assert_mentions(self.run(&join().0, 4).unwrap_err(), &["died"]))?;
        let survivors = ended.into_iter().enumerate().filter(|(rank, _)| self.victim != Some(*rank));
        Some(survivors.map(|(_, ended)| ended.succeeded()).collect())
    }

    fn assert_resumes_at(&self, world_size: usize, step: u64) {
        ranks(world_size, || {
            let (group, _) = join();
            let resumed = Self { victim: None, ..self.clone() }.run(&group, 4).unwrap();
            assert_eq!(resumed, (step, self.shared().run(&group, 4).unwrap().1));
            assert!(!scratch().join("elsewhere").exists());
        });
    }
}

#[test]
fn every_stage_saves_and_resumes_without_a_shared_folder() {
    ranks(3, || {
        let (group, _) = join();
        for (sharding, local) in STAGES.into_iter().zip([1, 2, 2, 1]) {
            Job::new(format!("{sharding:?}"), config(sharding), local).assert_resumes_as_if_shared(&group);
        }
    });
}

#[test]
fn power_sgds_state_resumes_without_a_shared_folder() {
    ranks(4, || {
        let (group, device) = join();
        let run = |name: &str, local: usize, last: usize| {
            let config = config(Sharding::Parameters).with_shard_size(2).with_power_sgd(1);
            let mut replica = config.init(&group, Net::new(&device), fused()).unwrap();
            let mut checkpoints = open(&mut replica, folder(&group, name, local)).unwrap();
            let resumed = replica.steps() as usize;
            train(&mut replica, &plain_schedule(resumed..last, 4));
            save(&mut replica, &mut checkpoints).unwrap();
            (resumed, agreed(&mut replica))
        };
        run("apart", 1, 2);
        assert_eq!(run("apart", 1, 4), (2, run("shared", 4, 4).1));
    });
}

#[test]
fn a_checkpoint_travels_back_to_any_stage_and_world_size() {
    let job = |name: &str, sharding| Job { per_rank: PerRank::Never, ..Job::new(name, config(sharding), 1) };
    ranks(3, || {
        let (group, _) = join();
        let sharded = job("sharded", Sharding::Parameters).run(&group, 2).unwrap().1;
        let whole = job("whole", Sharding::None).run(&group, 2).unwrap().1;
        if group.rank() == 0 {
            fs::write(scratch().join("saved"), serde_json::to_vec(&[sharded, whole]).unwrap()).unwrap();
        }
    });
    for world_size in [2, 4] {
        ranks(world_size, || {
            let (group, _) = join();
            let saved: [Vec<f32>; 2] =
                serde_json::from_slice(&fs::read(scratch().join("saved")).unwrap()).unwrap();
            for (name, saved) in ["sharded", "whole"].into_iter().zip(saved) {
                for sharding in [Sharding::None, Sharding::Parameters] {
                    assert_eq!(job(name, sharding).run(&group, 2).unwrap(), (2, saved.clone()));
                }
            }
        });
    }
}

#[test]
fn another_disks_checkpoints_are_neither_used_nor_changed() {
    let output = outputs(2, || {
        let (group, device) = join();
        let fresh = || config(Sharding::Optimizer).init(&group, Net::new(&device), adamw()).unwrap();
        save_steps(&group, "two", 2);
        save_steps(&group, "three", 3);
        let mut other = fresh();
        let mut checkpoints = open(&mut other, "other").unwrap();
        train(&mut other, &plain_schedule(7..9, 2));
        save(&mut other, &mut checkpoints).unwrap();
        for disks in
            [["none", "two"], ["two", "missing"], ["two", "three"], ["three", "two"], ["two", "other"]]
        {
            let [mut apart, mut shared] = [fresh(), fresh()];
            open(&mut apart, disks[group.rank()]).unwrap();
            open(&mut shared, disks[0]).unwrap();
            assert_eq!((apart.steps(), agreed(&mut apart)), (shared.steps(), agreed(&mut shared)));
        }
        let mut replica = fresh();
        let config = CheckpointConfig::new(scratch().join(["new", "three"][group.rank()]));
        let mut checkpoints = config.init(&mut replica, &[]).unwrap();
        save(&mut replica, &mut checkpoints).unwrap();
        assert_eq!(names("new"), ["step-00000000"]);
        assert_eq!(names("three"), ["step-00000002", "step-00000003"]);
        assert!(!scratch().join("missing").exists());
    });
    for output in output.iter() {
        assert_mentions(output, &["three/step-00000003 on rank 1's machine is not used"]);
        assert_eq!(output.matches("is not used").count(), 2);
    }
}

#[test]
fn a_remote_ranks_damaged_file_is_named_and_the_checkpoint_before_it_used() {
    let output = outputs(2, || {
        let (group, device) = join();
        save_steps(&group, "run", 2);
        if group.rank() == 0 {
            fs::write(scratch().join("run/step-00000002/rank-1.bpk"), "damaged").unwrap();
        }
        let mut replica = config(Sharding::Optimizer).init(&group, Net::new(&device), adamw()).unwrap();
        open(&mut replica, folder(&group, "run", 1)).unwrap();
        assert_eq!(replica.steps(), 1);
    });
    output.iter().for_each(|output| assert_mentions(output, &["step-00000002 is damaged: rank-1.bpk"]));
}

/// A limit on file size fails a write the way a full disk does, here partway through rank 1's file.
#[test]
fn a_full_disk_on_the_first_machine_fails_one_save_on_all_ranks_and_frees_its_draft() {
    ranks(3, || {
        let (group, device) = join();
        let mut replica = config(Sharding::Parameters).init(&group, Net::new(&device), adamw()).unwrap();
        let mut checkpoints = open(&mut replica, folder(&group, "run", 1)).unwrap();
        train(&mut replica, &plain_schedule(0..1, 3));
        limit_file_size((group.rank() == 0).then_some(5000));
        let error = save(&mut replica, &mut checkpoints).unwrap_err().to_string();
        limit_file_size(None);
        assert_mentions(error, &["could not save step 1", "on rank 0", "rank-1.bpk"]);
        group.barrier().unwrap();
        assert_eq!(names("run"), [""; 0]);
        train(&mut replica, &plain_schedule(1..2, 3));
        save(&mut replica, &mut checkpoints).unwrap();
        let saved = load_checkpoint(scratch().join("run"), Net::new(&device)).unwrap();
        assert_eq!(values(&saved), agreed(&mut replica));
    });
}

/// Rank 0's peer is remote, and so are those of ranks 2 and 3.
#[test]
fn survivors_save_if_the_first_machine_has_a_whole_copy() {
    let hybrid = config(Sharding::Parameters).with_shard_size(2);
    let jobs = [
        (6, Job { victim: Some(3), ..Job::new("hybrid", hybrid, 2) }),
        (
            4,
            Job {
                victim: Some(0),
                per_rank: PerRank::Never,
                ..Job::new("unsharded", config(Sharding::None), 2)
            },
        ),
    ];
    for (world_size, job) in jobs {
        job.fail(world_size)
            .iter()
            .for_each(|output| assert_mentions(output, &["saved step 2 after the fault"]));
        job.assert_resumes_at(world_size, 2);
    }
}

#[test]
fn without_a_whole_copy_on_the_first_machine_the_job_resumes_from_its_last_checkpoint() {
    let job = Job { victim: Some(3), ..Job::new("run", config(Sharding::Parameters).with_shard_size(2), 1) };
    ranks(4, || drop(job.run(&join().0, 1).unwrap()));
    job.fail(4).iter().for_each(|output| assert_mentions(output, &["saves nothing", "no whole copy"]));
    job.assert_resumes_at(4, 1);
}

/// The model is frozen but for its last layer, so a rank copies almost nothing of its own. Each piece takes two chunks.
#[test]
#[cfg(target_os = "linux")]
fn rank_0_holds_one_piece_of_the_other_shards_at_a_time() {
    const WIDTH: usize = 2048;
    ranks(3, || {
        let (group, _) = join();
        let config = DdpConfig::new().with_sharding(Sharding::Parameters);
        let device = config.device(&group);
        let init = |value| {
            let layer = |value: f64| {
                let initializer = burn::nn::Initializer::Constant { value };
                LinearConfig::new(WIDTH, WIDTH).with_bias(false).with_initializer(initializer).init(&device)
            };
            let frozen = Vec::from_iter((1..=12).map(|number| layer(value * f64::from(number))));
            let model = (burn::module::Module::no_grad(frozen), LinearConfig::new(2, 2).init(&device));
            config.init(&group, model, fused()).unwrap()
        };
        let checkpoints = CheckpointConfig::new(folder(&group, "run", 1)).with_resume(true);
        let mut replica = init(1.0);
        let mut first = checkpoints.init(&mut replica, &[]).unwrap();
        // This resets the peak to what is resident now.
        fs::write("/proc/self/clear_refs", "5").unwrap();
        let before = peak_bytes(&group.device()).unwrap();
        first.save(&mut replica).and_then(|()| first.wait()).unwrap();
        let growth = peak_bytes(&group.device()).unwrap() - before;
        let tensor = WIDTH * WIDTH * 4;
        assert!(growth < 2 * tensor, "{growth} bytes more, where a shard has {}", 4 * tensor);

        let mut resumed = init(0.0);
        checkpoints.init(&mut resumed, &[]).unwrap();
        let ends = resumed.evaluate(|(frozen, _)| {
            let ends = |weight: burn::tensor::Tensor<2>| {
                [weight.clone().min(), weight.max()].map(|end| end.into_scalar::<f32>())
            };
            Vec::from_iter(frozen.iter().map(|layer| ends(layer.weight.val())))
        });
        assert_eq!(ends.unwrap(), Vec::from_iter((1..=12).map(|number| [number as f32; 2])));
    });
}

/// Ranks 2 and 3 get their tensors over MPI, both singly and by broadcast.
#[test]
#[ignore = "needs MPICH and network namespaces"]
fn two_machines_of_two_ranks_save_and_resume_on_the_first_ones_disk() {
    ranks_on(&[0, 0, 1, 1], || {
        let (group, _) = join();
        for sharding in [Sharding::None, Sharding::Parameters] {
            Job::new(format!("{sharding:?}"), config(sharding), 2).assert_resumes_as_if_shared(&group);
        }
    });
}
