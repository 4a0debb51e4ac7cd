//! Start-up: checks that ranks built the same model, chooses the strategy, and gives the ranks rank 0's values.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::{Alike, First, LongTimeout};
use burn_ddp_kernels::{AnyTensor, lacks_dtype};
use burn_ddp_launch::internal::say;
use sha2::{Digest, Sha256};

use super::{Comm, Mesh};
use crate::autodiff::stand_in;
use crate::error::Result;
use crate::job::{Job, agree};
use crate::params::walk::{self, Install};
use crate::params::{Catalog, Entry, Layout, Role, difference, discrete};
use crate::strategy::{Conditions, Strategy, UpdatedBy};
use crate::{DdpConfig, DdpError, Sharding, room};

/// Everything that a replica, a reducer and a frozen model do before their weights travel. Collective.
///
/// `find_sliceable` says which parameters the optimizer lets sharding cut. Deadlines stay long while the result's
/// timeout lives.
pub(crate) fn connect<M: Module>(
    config: &DdpConfig,
    group: &Group,
    model: &M,
    updated_by: UpdatedBy,
    find_sliceable: impl FnOnce(&Strategy, &Catalog) -> Result<Vec<bool>, String>,
) -> Result<(Comm, LongTimeout)> {
    config.agree(group)?;
    let timeout = group.extend_timeout();
    let trains = updated_by != UpdatedBy::Nothing;
    let catalog = Arc::new(catalog(config, group, model, trains)?);
    let is_sharded = config.sharding != Sharding::None;
    let conditions = Conditions {
        updated_by,
        world_size: group.world_size(),
        shard_size: if is_sharded { config.shard_count(group)? } else { 1 },
        devices_differ: catalog.devices_differ,
        has_bf16: !lacks_dtype(&catalog.device, DType::BF16),
    };
    let strategy =
        agree::on_success(group, "strategy", Strategy::choose(config, conditions), DdpError::Config)?;
    let sliceable = sliceable(group, find_sliceable(&strategy, &catalog))?;
    if trains && group.rank() == 0 {
        say::info(format!("training with {strategy}"));
        strategy.unused.iter().for_each(say::warn);
    }
    let mesh = Mesh::new(&strategy, group)?;
    let layout = if is_sharded {
        Layout::sharded(catalog, mesh.shards.rank(), mesh.shards.world_size(), &sliceable)
    } else {
        Layout::unsharded(catalog)
    };
    Ok((Comm::new(strategy.into(), mesh, Job::of(group).next_number("replica"), layout.into()), timeout))
}

/// The catalog, once it is known to be the same on every rank, and usable.
fn catalog<M: Module>(config: &DdpConfig, group: &Group, model: &M, trains: bool) -> Result<Catalog> {
    let check = if trains { Catalog::check_trainable } else { Catalog::check_tensors };
    if let (Some(seed), Some(device)) = (config.seed, model.devices().first()) {
        device.seed(seed);
    }
    if config.exact_sums {
        burn_ddp_layers::internal::require_equal_bits(true);
    }
    let list = || {
        let catalog = Catalog::of(model)?;
        check(&catalog)?;
        check_room(config, &catalog, group.world_size())?;
        check_step_kernels(&catalog.device)?;
        if config.sharding == Sharding::Parameters {
            stand_in::check_model(&catalog)?;
            return Ok(catalog.with_scales(model));
        }
        // A lazy parameter may turn out otherwise than it declares.
        walk::values(model);
        let catalog = Catalog::of(model)?;
        check(&catalog)?;
        Ok(catalog.with_scales(model))
    };
    let catalog: Result<Catalog, String> = list();
    let lines = catalog.as_ref().map(describe).map_err(String::clone);
    let digest =
        lines.as_ref().map(|lines| Sha256::digest(format!("{lines:?}")).to_vec()).map_err(String::clone);
    let device = catalog.as_ref().map(|catalog| arithmetic(group, &catalog.device)).unwrap_or_default();
    let own = digest.map(|digest| (Alike::new(group.rank(), digest), Alike::new(group.rank(), device)));
    let (models, devices) = agree::on_outcome(group, "model check", own, DdpError::Model)?;
    if let Some((rank, _)) = models.other {
        let own = |wanted| if group.rank() == wanted { lines.clone().ok().map(First) } else { None };
        let (Some(First(theirs)), Some(First(first))) =
            Job::of(group).merge("model comparison", &(own(rank), own(0)))?
        else {
            unreachable!("both have a digest")
        };
        let difference = difference(&theirs, &first, "on rank 0").unwrap_or("their order differs".into());
        return Err(DdpError::Model(format!("rank {rank}'s model differs from rank 0's: {difference}")));
    }
    let mut catalog = catalog.map_err(DdpError::Model)?;
    if let Alike { first: (_, first), other: Some((rank, theirs)) } = devices {
        catalog.devices_differ = true;
        if group.rank() == 0 && Job::of(group).next_number("model on unlike devices") == 1 {
            say::info(format!("this job mixes devices: rank 0 has {first}, and rank {rank} {theirs}"));
        }
    }
    Ok(catalog)
}

/// A name that ranks share only if an element-wise update gives them the same bits.
fn arithmetic(group: &Group, device: &Device) -> String {
    let gpu = if *device == group.device() { group.equipment().driver } else { None };
    burn_ddp_kernels::arithmetic(device, gpu.as_deref())
}

/// Refuses a model whose weights and gradients alone are more than a rank on the CPU may hold.
fn check_room(config: &DdpConfig, catalog: &Catalog, world_size: usize) -> Result<(), String> {
    if catalog.device != Device::flex() {
        return Ok(());
    }
    let bytes = |entry: &Entry| entry.shape.iter().product::<usize>() as f64 * entry.dtype.size() as f64;
    let share = |is_sharded: bool| if is_sharded { 1.0 / world_size as f64 } else { 1.0 };
    let weights: f64 = catalog.entries.iter().map(bytes).sum();
    let gradients: f64 = catalog.with_role(Role::Trainable).map(|index| bytes(&catalog[index])).sum();
    let held = weights * share(config.sharding == Sharding::Parameters)
        + gradients * share(config.sharding != Sharding::None);
    let largest = catalog.entries.iter().map(bytes).fold(0.0, f64::max);
    room::check(held.max(largest) as u64)
        .map_err(|shortage| format!("the model {shortage}: shard it over more ranks"))
}

fn describe(catalog: &Catalog) -> Vec<(String, String)> {
    let float = |entry: &Entry| {
        let role = if entry.role == Role::Frozen { "frozen " } else { "" };
        let scale =
            catalog.scales.get(&entry.path).map(|scale| format!(" with LoRA's alpha at {scale} of the rank"));
        (
            entry.path.clone(),
            format!("{role}{} {:?}{}", entry.dtype.name(), entry.shape, scale.unwrap_or_default()),
        )
    };
    let discrete = catalog.discrete.iter().map(|(path, shape)| (path.clone(), format!("{shape:?}")));
    catalog.entries.iter().map(float).chain(discrete).collect()
}

/// The parameters that every rank's optimizer allows to be sliced, or the first rank's error.
pub(crate) fn sliceable(group: &Group, own: Result<Vec<bool>, String>) -> Result<Vec<bool>> {
    let negate = |answers: Vec<bool>| Vec::from_iter(answers.into_iter().map(|answer| !answer));
    agree::on_outcome(group, "optimizer check", own.map(negate), DdpError::Model).map(negate)
}

/// Broadcasts the tensors one at a time, and leaves in the model what `keep` makes of each.
pub(crate) fn broadcast<M: Module>(
    group: &Group,
    catalog: &Catalog,
    model: M,
    mut keep: impl FnMut(usize, AnyTensor) -> AnyTensor,
) -> Result<M> {
    let model = if group.rank() == 0 { model } else { walk::skip_initialisation(model) };
    let mut outcome = Ok(());
    let model = walk::rewrite(model, Install::Training(catalog), |index, own| {
        let Entry { path, shape, dtype, .. } = &catalog[index];
        if outcome.is_ok() && (*own.shape() != **shape || own.dtype() != *dtype) {
            let reason = format!("the lazy parameter `{path}` has another shape or dtype than it declares");
            outcome = Err(group.abort(reason));
        }
        let stand_in = Tensor::<1>::zeros([1], &catalog.device);
        let received = outcome.clone().and_then(|()| group.broadcast(own.flat(), 0).wait());
        match received {
            Ok(flat) => keep(index, AnyTensor::from(flat).reshape(shape)),
            Err(error) => {
                outcome = Err(error);
                AnyTensor::from(stand_in).reshape(&vec![1; shape.len()])
            }
        }
    });
    outcome?;
    let broadcast = |data: TensorData| {
        let (bytes, shape, dtype) = data.into_parts();
        let flat = TensorData::from_bytes(bytes, [shape.num_elements()], dtype);
        // Not every GPU has 64-bit integers.
        let flat = Tensor::<1, Int>::from_data(flat, (&Device::flex(), DType::I64));
        let flat = group.broadcast(flat, 0).wait()?;
        Ok(TensorData::from_bytes(flat.into_data().into_parts().0, shape, dtype))
    };
    let values = discrete::read(&model).into_iter().map(broadcast).collect::<Result<_>>()?;
    Ok(discrete::write(model, values))
}

/// Unlike a layer's, these kernels have nothing to take their place.
fn check_step_kernels(device: &Device) -> Result<(), String> {
    match burn_ddp_layers::internal::wrong_step() {
        Some(finding) if burn_ddp_kernels::has_cube_kernels(device) => Err(format!(
            "this GPU would train wrongly, so try another driver or GPU. The trial found, for {finding}"
        )),
        _ => Ok(()),
    }
}

/// The job's seed: rank 0's setting, or a draw from its device so that `Device::seed` decides it.
pub(crate) fn seed(comm: &Comm) -> Result<u64> {
    let own = comm.config().seed.unwrap_or_else(|| crate::seed::draw(&comm.catalog().device));
    Ok(agree::on_first(comm.group(), "seed", own)?)
}
