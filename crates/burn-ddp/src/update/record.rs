//! Converts between a Burn optimizer's record, keyed by `ParamId`, and state keyed by parameter.
//!
//! A record's fields are private, so the way in and out is its serialised form. Names there are
//! `<id>.<name>`, and `<id>.__rank` holds the number of dimensions.

use std::collections::{BTreeMap, HashMap};

use burn::optim::ModuleOptimizer;
use burn::tensor::TensorData;
use burn_ddp_allreduce::internal::on_the_host;
use burn_pack::{Reader, Scalar, Writer};

use crate::params::{Catalog, OptimizerState};

const DIMENSIONS: &str = "__rank";

pub(super) fn read(
    optimizer: &ModuleOptimizer,
    catalog: &Catalog,
) -> Result<BTreeMap<usize, OptimizerState>, String> {
    let by_id: HashMap<_, _> =
        catalog.weights().map(|index| (catalog[index].id.val().to_string(), index)).collect();
    let locate = |key: &str| {
        let (id, name) = key.split_once('.').unwrap_or((key, ""));
        let index =
            by_id.get(id).ok_or("the optimizer has state for a parameter that is not in the model")?;
        Ok::<_, String>((*index, name.to_owned()))
    };
    let bytes = optimizer.into_bytes().map_err(|error| error.to_string())?;
    let reader = Reader::from_bytes(bytes).map_err(|error| error.to_string())?;
    let mut states = BTreeMap::<usize, OptimizerState>::new();
    for (key, value) in reader.scalars() {
        let (index, name) = locate(key)?;
        if name != DIMENSIONS {
            states.entry(index).or_default().scalars.insert(name, *value);
        }
    }
    for tensor in reader.into_tensors().map_err(|error| error.to_string())? {
        let (key, dtype, shape, _, bytes) = tensor.into_parts().map_err(|error| error.to_string())?;
        let (index, name) = locate(&key)?;
        states.entry(index).or_default().tensors.insert(name, TensorData::from_bytes(bytes, shape, dtype));
    }
    Ok(states)
}

pub(super) fn write(
    optimizer: &ModuleOptimizer,
    catalog: &Catalog,
    states: BTreeMap<usize, OptimizerState>,
) -> Result<ModuleOptimizer, String> {
    let mut tensors = Vec::new();
    let mut scalars = Vec::new();
    let mut paths = Vec::new();
    for (index, state) in states {
        let entry = &catalog[index];
        let id = catalog[index].id.val();
        let key = |name: &str| if name.is_empty() { id.to_string() } else { format!("{id}.{name}") };
        paths.push((id.to_string(), &entry.path));
        scalars.push((key(DIMENSIONS), Scalar::from(entry.shape.len())));
        scalars.extend(state.scalars.into_iter().map(|(name, value)| (key(&name), value)));
        for (name, data) in state.tensors {
            let (bytes, shape, dtype) = data.into_parts();
            tensors.push(burn_pack::Tensor::new(key(&name), dtype, shape, Some(id), bytes));
        }
    }
    let writer =
        scalars.iter().fold(Writer::new(tensors), |writer, (key, value)| writer.with_scalar(key, *value));
    let writer = paths.iter().fold(writer, |writer, (id, path)| writer.with_metadata(id, path));
    let bytes = writer.into_bytes().map_err(|error| error.to_string())?;
    // Burn loads onto its default device, and moves each state to its weight's at the next update.
    on_the_host(|| optimizer.clone().from_bytes(bytes)).map_err(|error| error.to_string())
}
