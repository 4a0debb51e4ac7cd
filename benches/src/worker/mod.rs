//! One rank of our side, which answers requests from its standard input.

#[cfg(feature = "cuda")]
mod built_in;
mod convolutions;
mod global_batch;
mod layers;
mod memory;
mod models;
mod ordinary;
mod recipe;
mod scale;

use std::collections::HashSet;
use std::collections::hash_map::{Entry, HashMap};
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{
    DdpConfig, FusedAdamWConfig, FusedSgdConfig, Group, GroupConfig, Hardware, Optimizer, Precision, Reduce,
    Replay, RunConfig, Sharding, Transport,
};
pub use memory::estimate;
pub use models::{parameter_count, tensor_bytes};

use self::models::{Input, Net};
use crate::request::{ANSWER, GlobalStep, Model, RecipeStep, Request, Trainer, Work};

const LR: f64 = 1e-4;
/// Steps before the first timing, which compile kernels and learn the bucket plan.
const WARM_UP: usize = 2;

type Step = Box<dyn FnMut() -> Result<()>>;

/// The steps that have been warmed up.
#[derive(Default)]
struct Steps {
    per_rank: HashMap<(Work, Trainer), Step>,
    recipe: HashMap<RecipeStep, Step>,
    global: HashMap<GlobalStep, Step>,
}

/// `folder` is for files that jobs leave to each other.
pub fn serve(hardware: Hardware, folder: &Path) -> Result<()> {
    // Each replica's start-up line would land between the table's rows.
    env_logger::Builder::new().parse_filters("burn_ddp=warn").init();
    // Naming NCCL makes even one rank go through it.
    let transport = if hardware == Hardware::Cuda { Transport::Nccl } else { Transport::Auto };
    let group =
        GroupConfig::new().with_hardware(hardware).with_share_gpus(true).with_transport(transport).init()?;
    let mut steps = Steps::default();
    for line in std::io::stdin().lines() {
        println!("{ANSWER}{}", answer(&group, folder, &mut steps, serde_json::from_str(&line?)?)?);
    }
    Ok(())
}

fn answer(group: &Group, folder: &Path, steps: &mut Steps, request: Request) -> Result<f64> {
    let device = group.device().autodiff();
    match request {
        Request::AllReduce { bytes, count } => {
            let mut buffer = Some(Tensor::<1>::zeros([bytes / 4], &group.device()));
            seconds_each(group, count, &mut || {
                buffer =
                    buffer.take().map(|buffer| group.all_reduce(buffer, Reduce::Sum).wait()).transpose()?;
                Ok(())
            })
        }
        #[cfg(feature = "cuda")]
        Request::Step { work, trainer: Trainer::BuiltIn(gpus), count } => {
            built_in::seconds_each(work, gpus, count)
        }
        Request::Step { work, trainer, count } => {
            seconds_each(group, count, kept_step(steps, group, work, trainer)?)
        }
        Request::GlobalStep(request) => {
            let step = match steps.global.entry(request) {
                Entry::Occupied(step) => step.into_mut(),
                Entry::Vacant(place) => place.insert(global_batch::warm_step(group, request)?),
            };
            seconds_each(group, 1, step)
        }
        Request::Recipe(kind) => {
            let step = match steps.recipe.entry(kind) {
                Entry::Occupied(step) => step.into_mut(),
                Entry::Vacant(place) => {
                    let mut step = recipe::step(group, kind)?;
                    (0..WARM_UP).try_for_each(|_| step())?;
                    place.insert(step)
                }
            };
            seconds_each(group, if group.equipment().gpu.is_some() { 20 } else { 1 }, step)
        }
        Request::Backward { work } => {
            let net = Net::new(work, &device);
            let input = Input::new(work, &device, DType::F32);
            let time = |_| {
                let loss = net.loss(&input);
                device.sync()?;
                let start = Instant::now();
                let _gradients = loss.backward();
                device.sync()?;
                Ok(start.elapsed().as_secs_f64())
            };
            Ok(crate::table::Samples((0..3).map(time).collect::<Result<_>>()?).median())
        }
        Request::Gpus => {
            let ids = group.exchange(&group.equipment().gpu.map(|(_, id)| id))?;
            Ok(HashSet::<_>::from_iter(ids.into_iter().flatten()).len() as f64)
        }
        Request::Traffic { work } => {
            let mut step = warm_step(group, work, Trainer::Parallel)?;
            let before = group.counters().bytes;
            step()?;
            Ok((group.counters().bytes - before) as f64)
        }
        Request::Link { speed } => {
            group.simulate_link(speed);
            Ok(0.0)
        }
        Request::Memory { work, sharding } => {
            memory::training(group, work, sharding, AdamWConfig::new().init().into(), 1)
        }
        Request::Accumulating { work, sharding } => {
            memory::training(group, work, sharding, FusedAdamWConfig::new().init()?.into(), 2)
        }
        Request::Publish { work } => memory::publish(group, work, folder).map(|()| 0.0),
        Request::Files { work, exports } => memory::files(group, work, exports, folder),
        Request::Adapting { work, trainer, as_stored } => {
            memory::adapting(group, work, trainer, as_stored, folder)
        }
        Request::Activations { work, trainer } => memory::activations(group, work, trainer),
        Request::Growth { work } => {
            let idle = memory::peak(group)?;
            warm_step(group, work, Trainer::Parallel)?()?;
            Ok(memory::peak(group)? - idle)
        }
        Request::Convolutions { work } => Ok(convolutions::flops(work, &device)),
        Request::Layer { layer, .. } => {
            seconds_each(group, layers::PASSES, &mut layers::pass(layer, &device))
        }
        Request::Peak => Ok(burn_ddp::layers::internal::peak_flops().unwrap_or(f64::NAN)),
        Request::ControlBytes { work, trainer } => {
            scale::growth_each(|| group.control_bytes(), kept_step(steps, group, work, trainer)?)
        }
        Request::Exchanges { work, trainer } => {
            scale::growth_each(|| group.counters().exchanges, kept_step(steps, group, work, trainer)?)
        }
        Request::Merges { count, bytes } => {
            scale::growth_each(|| group.control_bytes(), &mut || scale::merges(group, count, bytes))
        }
        Request::MergeTime => seconds_each(group, 200, &mut || scale::merges(group, 1, 200)),
        Request::SharedMemory => scale::shared_memory(),
        Request::Culprit => scale::culprit(group),
        Request::AcrossCopies { work, shard_size } => scale::across_copies(group, work, shard_size),
    }
}

fn kept_step<'a>(steps: &'a mut Steps, group: &Group, work: Work, trainer: Trainer) -> Result<&'a mut Step> {
    Ok(match steps.per_rank.entry((work, trainer)) {
        Entry::Occupied(step) => step.into_mut(),
        Entry::Vacant(place) => place.insert(warm_step(group, work, trainer)?),
    })
}

fn burn_sgd() -> ModuleOptimizer {
    SgdConfig::new().with_momentum(Some(MomentumConfig::new().with_dampening(0.0))).init()
}

fn plain_step(net: Net, input: &Input, optimizer: &mut ModuleOptimizer) -> Net {
    let gradients = GradientsParams::from_grads(net.loss(input).backward(), &net);
    optimizer.step(LR, net, gradients)
}

fn warm_step(group: &Group, work: Work, trainer: Trainer) -> Result<Step> {
    let shards = matches!(
        trainer,
        Trainer::Sharded | Trainer::Recomputed | Trainer::ShardedBurnAdamW | Trainer::ShardedOnPlainDevice
    );
    let replays = matches!(trainer, Trainer::Replayed | Trainer::ReplayedBf16);
    let precision = if matches!(trainer, Trainer::Bf16 | Trainer::ReplayedBf16) {
        Precision::Bf16
    } else {
        Precision::Full
    };
    let sharding = if shards { Sharding::Parameters } else { Sharding::None };
    let config = DdpConfig::new().with_precision(precision).with_sharding(sharding);
    let config = config.with_power_sgd((trainer == Trainer::PowerSgd).then_some(4));
    let device = match trainer {
        Trainer::CheckpointingAdamW => group.device().autodiff().gradient_checkpointing(),
        Trainer::ShardedOnPlainDevice => group.device().autodiff(),
        _ => config.device(group),
    };
    let net = Net::new(work, &device).for_trainer(trainer);
    let is_plain_adamw = matches!(trainer, Trainer::PlainAdamW | Trainer::CheckpointingAdamW);
    let mut step: Step = if is_plain_adamw || matches!(trainer, Trainer::Plain | Trainer::Lockstep) {
        let mut optimizer = if is_plain_adamw { AdamWConfig::new().init() } else { burn_sgd() };
        let mut net = Some(net);
        let input = Input::new(work, &device, DType::F32);
        let group = group.clone();
        Box::new(move || {
            net = net.take().map(|net| plain_step(net, &input, &mut optimizer));
            if trainer == Trainer::Lockstep {
                group.barrier()?;
            }
            Ok(())
        })
    } else {
        let optimizer: Optimizer = match trainer {
            Trainer::BurnOptimizer => burn_sgd().into(),
            Trainer::BurnAdamW | Trainer::ShardedBurnAdamW | Trainer::ShardedOnPlainDevice => {
                AdamWConfig::new().init().into()
            }
            _ if shards || work.model == Model::Chats => FusedAdamWConfig::new().init()?.into(),
            _ => FusedSgdConfig::new().with_momentum(0.9).init()?.into(),
        };
        let mut replica = config.init(group, net, optimizer)?;
        let input = Input::new(work, &device, replica.dtype());
        // Only a GPU has a queue for a deferred step to keep full.
        let defers = group.equipment().gpu.is_some() && trainer != Trainer::Waiting;
        let mut replay =
            Replay::new(|net: &Net, (values, labels)| net.loss(&Input { values, labels, packed: None }));
        let mut recorded = None;
        if matches!(trainer, Trainer::Recorded | Trainer::Guarded) {
            let folder = tempfile::tempdir()?;
            recorded = Some((RunConfig::new(folder.path()).init(&mut replica, &[])?, folder));
        }
        Box::new(move || {
            let loss = if replays {
                replay.loss(&replica, (input.values.clone(), input.labels.clone()))?
            } else {
                replica.model().loss(&input)
            };
            ensure!(!replays || replica.steps() < 2 || replay.replays() > 0, "no graph was captured");
            if let Some((run, _)) = &mut recorded {
                run.log("own", loss.clone())?;
                if trainer == Trainer::Guarded {
                    run.guard_step(&mut replica)?;
                }
            }
            match trainer {
                Trainer::NoSync => replica.accumulate(loss),
                _ if defers => replica.step_deferred(LR, loss).map(drop),
                _ => replica.step(LR, loss).map(drop),
            }?;
            if let Some((run, _)) = &mut recorded {
                run.end_step(&mut replica)?;
            }
            Ok(())
        })
    };
    // The first replays are checked against ordinary passes more often than the later ones.
    let warm_up = if replays { 2 + 32 } else { WARM_UP };
    (0..warm_up).try_for_each(|_| step())?;
    Ok(step)
}

/// Before a run of short calls, an untimed one refills the caches that the other contenders emptied.
#[inline(never)]
fn seconds_each(group: &Group, count: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<f64> {
    if count > 1 {
        work()?;
    }
    group.device().sync()?;
    group.barrier()?;
    let start = Instant::now();
    (0..count).try_for_each(|_| work())?;
    group.device().sync()?;
    Ok(start.elapsed().as_secs_f64() / count as f64)
}
