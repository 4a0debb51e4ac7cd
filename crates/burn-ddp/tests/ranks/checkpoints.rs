//! Saving, resuming, and what damage does.

use std::path::{Path, PathBuf};

use burn::data::dataset::InMemDataset;
use burn::nn::{BatchNorm, BatchNormConfig, DropoutConfig};
use burn::optim::{AdafactorConfig, LambConfig};
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;
use crate::data::Keep;
use crate::extras::Number;

pub fn open(replica: &mut Replica<Net>, folder: impl AsRef<Path>) -> Result<Checkpointer<'static>, DdpError> {
    CheckpointConfig::new(scratch().join(folder)).with_resume(true).with_keep(2).init(replica, &[])
}

pub fn save(replica: &mut Replica<Net>, checkpoints: &mut Checkpointer) -> Result<(), DdpError> {
    checkpoints.save(replica).and_then(|()| checkpoints.wait())
}

/// What `folder` has, apart from the file that names the job which holds it.
pub fn names(folder: &str) -> Vec<String> {
    let mut names: Vec<_> = scratch()
        .join(folder)
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .filter(|name| name != ".holder")
        .collect();
    names.sort();
    names
}

/// A run with dropout, augmentation, batch norm, accumulation and a schedule, to `steps`. It gives the step that
/// it started from, and its weights.
fn full_run(
    group: &Group,
    config: &DdpConfig,
    optimizer: Optimizer,
    folder: Option<PathBuf>,
    steps: u64,
) -> (u64, Vec<f32>) {
    let device = group.device().autodiff();
    let model: (Net, BatchNorm) = (Net::new(&device), BatchNormConfig::new(7).init(&device));
    let mut replica = config.clone().with_seed(3).init(group, model, optimizer).unwrap();
    let loader = ShardedLoaderConfig::new(2).with_accumulation(2).with_shuffle(1).with_workers(2);
    let loader = loader.init(group, InMemDataset::new((0..23).collect()), Keep).unwrap();
    let loader = loader.with_augmentation(|sample: usize, rng| sample + 100 * rng.below(9));
    let lr = Extra::new(LrScalingConfig::new(0.01, 4).with_warmup_epochs(2.0).init(loader.plan()).unwrap());
    let config = folder.map(|folder| CheckpointConfig::new(folder).with_resume(true));
    let mut checkpoints =
        config.map(|config| config.init(&mut replica, &[("loader", &loader), ("lr", &lr)]).unwrap());
    let first = replica.steps();
    'epochs: while replica.steps() < steps {
        for samples in loader.iter() {
            let x =
                Tensor::cat(samples.unwrap().iter().map(|seed| wave([1, 5], *seed, &device)).collect(), 0);
            let (net, norm) = replica.model();
            let x = DropoutConfig::new(0.3).init().forward(norm.forward(net.stem.forward(x)));
            let loss = net.heads[0].forward(net.block.forward(net.block.forward(x).tanh())).square().mean();
            if !loader.ends_step() {
                replica.accumulate(loss).unwrap();
                continue;
            }
            let step = replica.step(lr.step(), loss).unwrap().step;
            checkpoints.iter_mut().for_each(|checkpoints| checkpoints.save(&mut replica).unwrap());
            if step == steps {
                break 'epochs;
            }
        }
    }
    checkpoints.iter_mut().for_each(|checkpoints| checkpoints.wait().unwrap());
    (first, agreed(&mut replica))
}

#[test]
fn resuming_mid_epoch_or_between_epochs_equals_a_run_that_never_saved() {
    ranks(2, || {
        let (group, _) = join();
        let optimizers: [Make<Optimizer>; 3] =
            [|| sgd().into(), fused, || AdafactorConfig::new().init().into()];
        for sharding in STAGES {
            for (number, optimizer) in optimizers.iter().enumerate() {
                let config = config(sharding).with_max_grad_norm(0.5);
                let folder = scratch().join(format!("{sharding:?}-{number}"));
                let resumed = [2, 3, 7]
                    .map(|steps| full_run(&group, &config, optimizer(), Some(folder.clone()), steps));
                assert_eq!(resumed.each_ref().map(|run| run.0), [0, 2, 3]);
                let undisturbed = full_run(&group, &config, optimizer(), None, 7);
                assert_eq!(resumed[2].1, undisturbed.1, "{sharding:?} {number}");
            }
        }
    });
}

#[test]
fn any_stage_and_world_size_loads_into_any_other() {
    let kinds: [(Make<Optimizer>, Make<Optimizer>, Make<burn::optim::ModuleOptimizer>); 3] = [
        (fused, || adamw().into(), adamw),
        (|| adamw().into(), fused, adamw),
        (|| LambConfig::new().init().into(), || LambConfig::new().init().into(), || LambConfig::new().init()),
    ];
    ranks(4, || {
        let (group, device) = join();
        for (sharding, (number, (optimizer, ..))) in
            STAGES.into_iter().flat_map(|stage| kinds.iter().enumerate().map(move |kind| (stage, kind)))
        {
            let mut replica = config(sharding).init(&group, Net::new(&device), optimizer()).unwrap();
            let mut checkpoints = open(&mut replica, format!("{sharding:?}-{number}")).unwrap();
            train(&mut replica, &plain_schedule(0..2, 4));
            save(&mut replica, &mut checkpoints).unwrap();
            let plain =
                load_checkpoint(scratch().join(format!("{sharding:?}-{number}")), Net::new(&device)).unwrap();
            assert_eq!(values(&plain), agreed(&mut replica));
        }
    });
    for world_size in [3, 1] {
        ranks(world_size, || {
            let (group, device) = join();
            // The second head has no state in the checkpoint.
            let mut next = plain_schedule(2..4, world_size);
            next[1][0][0].head = 1;
            for (number, (_, optimizer, plain)) in kinds.iter().enumerate() {
                let expected =
                    reference(Net::new(&device), plain(), &[plain_schedule(0..2, 4), next.clone()].concat());
                for (saved, sharding) in
                    STAGES.into_iter().flat_map(|saved| STAGES.map(|sharding| (saved, sharding)))
                {
                    let mut replica = config(sharding).init(&group, Net::new(&device), optimizer()).unwrap();
                    assert!(
                        open(&mut replica, format!("{saved:?}-{number}")).unwrap().resumed_from().is_some()
                    );
                    assert_eq!(train(&mut replica, &next)[0].step, 3);
                    assert_close(&agreed(&mut replica), &expected, 2e-5);
                }
            }
        });
    }
}

pub fn save_steps(group: &Group, folder: &str, steps: usize) {
    let mut replica =
        config(Sharding::Optimizer).init(group, Net::new(&group.device().autodiff()), adamw()).unwrap();
    let mut checkpoints = open(&mut replica, folder).unwrap();
    for step in replica.steps() as usize..steps {
        train(&mut replica, &plain_schedule(step..step + 1, 2));
        save(&mut replica, &mut checkpoints).unwrap();
    }
}

#[test]
fn a_damaged_checkpoint_is_named_and_the_one_before_it_used() {
    let damages: [fn(&Path); 4] = [
        |path| std::fs::remove_file(path.join("rank-1.bpk")).unwrap(),
        |path| std::fs::write(path.join("manifest.json"), "{\"format_ver").unwrap(),
        |path| {
            std::fs::File::options().write(true).open(path.join("rank-0.bpk")).unwrap().set_len(100).unwrap()
        },
        |path| {
            let mut bytes = std::fs::read(path.join("rank-1.bpk")).unwrap();
            *bytes.last_mut().unwrap() ^= 1;
            std::fs::write(path.join("rank-1.bpk"), bytes).unwrap();
        },
    ];
    let ended = burn_ddp_testkit::ranks_ending(2, || {
        let (group, device) = join();
        for (folder, damage) in ["a", "b", "c", "d"].into_iter().zip(damages) {
            save_steps(&group, folder, 4);
            assert_eq!(names(folder), ["step-00000003", "step-00000004"]);
            let spoil = |name: &str| {
                group.barrier().unwrap();
                (group.rank() == 0).then(|| damage(&scratch().join(folder).join(name)));
                group.barrier().unwrap();
            };
            spoil("step-00000004");
            let mut replica = config(Sharding::None).init(&group, Net::new(&device), adamw()).unwrap();
            assert!(open(&mut replica, folder).unwrap().resumed_from().unwrap().ends_with("step-00000003"));
            assert!(names(folder)[0].starts_with("damaged-step-00000004"));
            spoil("step-00000003");
            assert_mentions(
                open(&mut replica, folder).unwrap_err(),
                &["no checkpoint is whole", "step-00000003"],
            );
        }
    });
    let output: String = ended.into_iter().flatten().map(|rank| rank.succeeded()).collect();
    assert_mentions(
        output,
        &["a/step-00000004 is damaged: rank-1.bpk is missing", "d/step-00000004 is damaged: rank-1.bpk"],
    );
}

#[test]
fn what_does_not_fit_is_refused_and_left_alone() {
    ranks(2, || {
        let (group, device) = join();
        save_steps(&group, "run", 2);
        let replica = |net, optimizer| config(Sharding::None).init(&group, net, optimizer).unwrap();
        let mut fitting = replica(Net::new(&device), adamw());
        let unasked = CheckpointConfig::new(scratch().join("run")).init(&mut fitting, &[]);
        assert_mentions(unasked.unwrap_err(), &["already holds step-00000002"]);
        let smaller = Net { heads: Net::new(&device).heads[..1].to_vec(), ..Net::new(&device) };
        assert_mentions(
            open(&mut replica(smaller, adamw()), "run").unwrap_err(),
            &["another model", "heads.1.weight"],
        );
        assert_mentions(
            open(&mut replica(Net::new(&device), sgd()), "run").unwrap_err(),
            &["another optimizer", "stem.weight"],
        );

        let mut checkpoints = open(&mut fitting, "run").unwrap();
        fitting.accumulate((group.rank() == 1).then(|| fitting.model().loss(batch(1)))).unwrap();
        assert_mentions(checkpoints.save(&mut fitting).unwrap_err(), &["on rank 1", "save after a step"]);
        if group.rank() == 0 {
            std::fs::write(scratch().join("run/step-00000002/manifest.json"), r#"{"format_version": 99}"#)
                .unwrap();
        }
        assert_mentions(
            open(&mut replica(Net::new(&device), adamw()), "run").unwrap_err(),
            &["format version 99", "upgrade"],
        );
        assert_eq!(names("run"), ["step-00000001", "step-00000002"]);
    });
}

/// A limit on file size fails a write the way a full disk does, and needs no privileges.
#[test]
fn a_write_that_fails_on_one_rank_is_an_error_on_all_and_leaves_older_checkpoints_whole() {
    ranks(2, || {
        let (group, device) = join();
        save_steps(&group, "run", 2);
        let mut replica = config(Sharding::Gradients).init(&group, Net::new(&device), adamw()).unwrap();
        let mut checkpoints = open(&mut replica, "run").unwrap();
        train(&mut replica, &plain_schedule(2..3, 2));
        burn_ddp_testkit::limit_file_size((group.rank() == 1).then_some(600));
        let outcome = save(&mut replica, &mut checkpoints);
        burn_ddp_testkit::limit_file_size(None);
        assert_mentions(outcome.unwrap_err(), &["could not save step 3", "on rank 1"]);
        group.barrier().unwrap();
        assert_eq!(names("run"), ["step-00000001", "step-00000002"]);
        load_checkpoint(scratch().join("run"), Net::new(&device)).unwrap();
        group.barrier().unwrap();
        (0..2).for_each(|_| save(&mut replica, &mut checkpoints).unwrap());
        assert_eq!(names("run"), ["step-00000003", "step-00000003.1"]);
    });
}

/// `to` ends in the checkpoint's name.
pub fn copy_fixture(group: &Group, folder: &str, to: &str) {
    let copy = scratch().join(to);
    let fixture =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(folder).join(copy.file_name().unwrap());
    for file in fixture.read_dir().unwrap().flatten().filter(|_| group.rank() == 0) {
        std::fs::create_dir_all(&copy).unwrap();
        std::fs::copy(file.path(), copy.join(file.file_name())).unwrap();
    }
}

/// The fixture is the first two steps of this run, on two ranks. It must never be rewritten.
#[test]
fn format_version_1_still_resumes() {
    ranks(2, || {
        let group = GroupConfig::new().init().unwrap();
        copy_fixture(&group, "format-1", "step-00000002");
        let run = |folder| full_run(&group, &config(Sharding::Parameters), adamw().into(), folder, 5);
        let (first, resumed) = run(Some(scratch()));
        assert_eq!(first, 2);
        assert_close(&resumed, &run(None).1, 1e-4);
        let manifest = std::fs::read_to_string(scratch().join("step-00000005/manifest.json")).unwrap();
        assert_mentions(manifest, &[r#""format_version": 6"#]);
    });
}

/// A run that writes every piece that version 2 added, at its third step.
fn extended_run(group: &Group, folder: &Path, steps: u64) -> (u64, u8, Vec<f32>) {
    let device = group.device().autodiff();
    let model: (Net, BatchNorm) = (Net::new(&device), BatchNormConfig::new(7).init(&device));
    let config = config(Sharding::None).with_seed(3).with_precision(Precision::Bf16);
    let mut replica = config.init(group, model, sgd()).unwrap();
    let extra = Extra::new(Number(0, PerRank::Always));
    let checkpoints =
        CheckpointConfig::new(folder).with_resume(true).init(&mut replica, &[("extra", &extra)]);
    let mut checkpoints = checkpoints.unwrap();
    let first = replica.steps();
    for step in first..steps {
        if step == 1 {
            replica.freeze(burn::module::ParamGroup::from_predicate("stem")).unwrap();
        }
        let (net, norm) = replica.model();
        let x = net.stem.forward(wave([4, 5], step as usize + group.rank(), &device).cast(replica.dtype()));
        let x = DropoutConfig::new(0.3).init().forward(layers::batch_norm(norm, x));
        let x = (0..if step < 2 { 3 } else { 2 }).fold(x, |x, _| net.block.forward(x).tanh());
        replica.step(0.3, x.square().mean()).unwrap();
        extra.with(|number| number.0 += 1 + group.rank() as u8);
        // A draw between the step and the save.
        Tensor::<1>::random([1], burn::tensor::Distribution::Default, &device).into_data();
        checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
    }
    (first, extra.into_inner().0, agreed(&mut replica))
}

/// The fixture is the first three steps of that run, on two ranks. It must never be rewritten.
#[test]
fn format_version_2_still_resumes() {
    ranks(2, || {
        let group = GroupConfig::new().init().unwrap();
        copy_fixture(&group, "format-2", "step-00000003");
        let (first, extra, resumed) = extended_run(&group, &scratch(), 6);
        assert_eq!((first, extra), (3, [6, 12][group.rank()]));
        let undisturbed = extended_run(&group, &scratch().join("undisturbed"), 6).2;
        assert_close(&resumed, &undisturbed, 5e-3);
        extended_run(&group, &scratch().join("own"), 3);
        assert_eq!(extended_run(&group, &scratch().join("own"), 6), (3, extra, undisturbed));
    });
}

/// Its tensors are so small that the files are mostly headers, which do not shrink with the shards.
#[test]
#[cfg(target_os = "linux")]
fn a_rank_reads_no_more_to_resume_in_a_larger_job() {
    let bytes_read = || {
        let counts = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse::<f64>().unwrap()
    };
    let most = |world_size: usize| {
        let output = outputs(world_size, || {
            let (group, device) = join();
            let init = || {
                let layers =
                    Vec::from_iter((0..20).map(|_| burn::nn::LinearConfig::new(12, 12).init(&device)));
                DdpConfig::new().with_sharding(Sharding::Optimizer).init(&group, layers, fused()).unwrap()
            };
            let folder = CheckpointConfig::new(scratch().join(world_size.to_string())).with_resume(true);
            let mut first = init();
            let mut resumed = init();
            let mut checkpoints = folder.init(&mut first, &[]).unwrap();
            let loss = first.model().iter().fold(wave([2, 12], 0, &device), |x, layer| layer.forward(x));
            first.step(LR, loss.mean()).unwrap();
            checkpoints.save(&mut first).and_then(|()| checkpoints.wait()).unwrap();
            let before = bytes_read();
            folder.init(&mut resumed, &[]).unwrap();
            println!("read {}", bytes_read() - before);
        })?;
        output.lines().filter_map(|line| line.split_once("read ")?.1.parse().ok()).reduce(f64::max)
    };
    if let (Some(few), Some(many)) = (most(4), most(12)) {
        assert!(few > 0.0 && many < 1.05 * few, "{few} bytes on 4 ranks, and {many} on 12");
    }
}

/// A run that writes what version 5 added: its extras' names, an adapter's scale, the kind of Adam, a schedule's steps, and an epoch's
/// early end with its loader's source.
fn run_of_version_5(
    group: &Group,
    folder: &Path,
    alpha: f64,
    steps: u64,
) -> Result<(u64, Vec<f32>), DdpError> {
    let device = group.device().autodiff();
    let model = settled(apply_lora(Net::new(&device), burn::module::Lora::new(2, alpha)));
    let mut replica = config(Sharding::Optimizer).with_seed(3).init(group, model, fused())?;
    let dataset = burn::data::dataset::InMemDataset::new((0..24).collect::<Vec<usize>>());
    let loader = ShardedLoaderConfig::new(1).with_shuffle(1).init(group, dataset, crate::data::Keep)?;
    let loader = loader.with_source(Source::new("numbers", 24));
    let schedule = burn::lr_scheduler::linear::LinearLrSchedulerConfig::new(0.1, 0.0, 10).init().unwrap();
    let schedule = Extra::new(ResumableSchedule::new(schedule));
    let config = CheckpointConfig::new(folder).with_resume(true);
    let mut checkpoints = config.init(&mut replica, &[("loader", &loader), ("schedule", &schedule)])?;
    let first = replica.steps();
    for samples in std::iter::repeat_with(|| loader.iter().take(3)).flatten().take((steps - first) as usize) {
        replica.step(schedule.step(), replica.model().loss(batch(samples?[0])))?;
    }
    checkpoints.save(&mut replica).and_then(|()| checkpoints.wait())?;
    Ok((first, agreed(&mut replica)))
}

/// The fixture is the first two steps of that run, on two ranks. It must never be rewritten.
#[test]
fn format_version_5_still_resumes() {
    ranks(2, || {
        let group = GroupConfig::new().init().unwrap();
        copy_fixture(&group, "format-5", "step-00000002");
        assert_mentions(run_of_version_5(&group, &scratch(), 2.0, 5).unwrap_err(), &["alpha"]);
        let (first, resumed) = run_of_version_5(&group, &scratch(), 4.0, 5).unwrap();
        assert_eq!(first, 2);
        assert_close(
            &resumed,
            &run_of_version_5(&group, &scratch().join("undisturbed"), 4.0, 5).unwrap().1,
            1e-4,
        );
    });
}

/// A run that writes what version 6 added: a fitted batch size, a batch that grows, and the fused Muon's velocity. It gives the
/// step that it began at, its batch size and its weights.
fn run_of_version_6(group: &Group, folder: &Path, steps: u64) -> (u64, usize, Vec<f32>) {
    let muon = FusedMuonConfig::new()
        .init(burn::module::ParamGroup::from_predicate("weight"), FusedAdamWConfig::new().init().unwrap())
        .unwrap();
    let model = Net::new(&group.device().autodiff());
    let mut replica = config(Sharding::Optimizer).with_seed(3).init(group, model, muon).unwrap();
    let dataset = burn::data::dataset::InMemDataset::new((0..48).collect::<Vec<usize>>());
    let loader = ShardedLoaderConfig::new(1).with_global_batch(4).with_shuffle(1);
    let mut loader = loader.init(group, dataset, crate::data::Keep).unwrap();
    let loss = |model: &Net, samples: Vec<usize>| model.loss(batch(samples.iter().sum()));
    loader.fit_batch_size(&mut replica, Some(usize::MAX), loss).unwrap();
    let sizes = BatchGrowth::ByStep(vec![(1, 8), (3, 12)]);
    let schedule = Extra::new(loader.grow_batch(sizes, &LrScalingConfig::new(0.01, 4)).unwrap());
    let config = CheckpointConfig::new(folder).with_resume(true);
    let mut checkpoints = config.init(&mut replica, &[("loader", &loader), ("schedule", &schedule)]).unwrap();
    let first = replica.steps();
    let mut batches = loader.cycle();
    while replica.steps() < steps {
        let loss = loss(replica.model(), batches.next().unwrap().unwrap());
        if loader.ends_step() {
            _ = replica.step(schedule.step(), loss).unwrap()
        } else {
            replica.accumulate(loss).unwrap()
        }
    }
    checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
    (first, loader.batch_size(), agreed(&mut replica))
}

/// The fixture is the first two steps of that run, on two ranks. It must never be rewritten.
#[test]
fn format_version_6_still_resumes() {
    ranks(2, || {
        let group = GroupConfig::new().init().unwrap();
        copy_fixture(&group, "format-6", "step-00000002");
        let (first, _, resumed) = run_of_version_6(&group, &scratch(), 5);
        assert_eq!(first, 2);
        assert_close(&resumed, &run_of_version_6(&group, &scratch().join("undisturbed"), 5).2, 1e-4);
    });
    // A new choice on one rank would be the whole global batch.
    ranks(1, || {
        let group = GroupConfig::new().init().unwrap();
        copy_fixture(&group, "format-6", "alone/step-00000002");
        assert_eq!(run_of_version_6(&group, &scratch().join("alone"), 3).1, 2);
    });
}
