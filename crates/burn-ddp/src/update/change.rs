//! Lets a program change weights or gradients as whole tensors, however they are divided.

use std::collections::HashMap;

use burn::module::ModuleMapper;
use burn_ddp_kernels::AnyTensor;

use super::parts;
use crate::comm::Comm;
use crate::error::{DdpError, Result};
use crate::job::agree;
use crate::params::{Bucket, Catalog, OwnedTensors, bucket_cap};

/// Takes a whole tensor and its position in the catalog.
pub(crate) type Change<'a> = &'a mut dyn Changer;

pub(crate) trait Changer {
    fn change(&mut self, catalog: &Catalog, index: usize, whole: AnyTensor) -> AnyTensor;
}

impl<M: ModuleMapper> Changer for M {
    fn change(&mut self, catalog: &Catalog, index: usize, whole: AnyTensor) -> AnyTensor {
        parts::map(self, catalog, index, whole)
    }
}

/// Runs the change on rank `root` for the tensors at `indices`, and gives this rank its parts of the results. Only
/// one bucket is whole at a time. Collective.
pub(crate) fn apply(
    comm: &Comm,
    values: &OwnedTensors,
    indices: &[usize],
    root: usize,
    mut change: Option<Change>,
) -> Result<OwnedTensors> {
    let layout = comm.layout();
    let catalog = comm.catalog();
    let mut changed = OwnedTensors::new(layout);
    let mut outcome = Ok(());
    // Runs of one dtype keep the model's order.
    let runs = indices.chunk_by(|one, next| catalog[*one].dtype == catalog[*next].dtype);
    for bucket in runs.flat_map(|run| Bucket::group(catalog, run, bucket_cap(catalog, None))) {
        let own = values.flat(&bucket, bucket.dtype);
        let mut whole: Vec<_> = if layout.is_divided() {
            comm.gather_whole(&bucket, own).wait()?
        } else {
            layout.own_views(&bucket.params, &own)
        };
        for (index, tensor) in &mut whole {
            let Some(change) = &mut change else { break };
            let new = change.change(catalog, *index, tensor.clone());
            if (new.shape(), new.dtype()) == (tensor.shape(), tensor.dtype()) {
                *tensor = new;
            } else {
                let [old, new] =
                    [&*tensor, &new].map(|one| format!("{} {:?}", one.dtype().name(), &one.shape()[..]));
                outcome = outcome
                    .and(Err(format!("the mapper turned `{}` from {old} into {new}", catalog[*index].path)));
            }
        }
        let mut whole: HashMap<_, _> = whole.into_iter().collect();
        let flat = layout.run(layout.pack_whole(&bucket.params, |index| whole.remove(&index)), bucket.dtype);
        let own = AnyTensor::section(
            &comm.calls.all.broadcast(flat, root).wait()?,
            layout.own_segment(&bucket.params),
        );
        for (index, part) in layout.own_views(&bucket.params, &own) {
            let part = if layout.is_divided() { layout.copy_part(index, part) } else { part };
            changed.put_part(index, Some(part));
        }
    }
    agree::on_success(&comm.calls.all, "change", outcome, DdpError::Step)?;
    Ok(changed)
}
