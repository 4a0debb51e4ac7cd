//! Matches a file's tensors to a model's, and has the model read each when it needs it.

use std::collections::BTreeMap;

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{DType, Device, Tensor};
use burn_ddp_kernels::{AnyTensor, lacks_dtype};

use super::CHUNK;
use super::names::{Item, Place};
use super::read::Stored;
use crate::params::walk::{declare_dtype, lift, without_values};
use crate::params::{Catalog, Entry, Role, discrete};
use crate::room;

/// The most names of one kind that an error lists.
const MOST_LISTED: usize = 20;

pub(super) fn into<M: Module>(
    model: M,
    catalog: &Catalog,
    items: Vec<Item>,
    mut stored: BTreeMap<String, Stored>,
    keeps_frozen_dtype: bool,
) -> Result<M, String> {
    check(&items, &stored)?;
    if catalog.device == Device::flex()
        && let Some(largest) = catalog.entries.iter().max_by_key(|entry| entry.bytes())
    {
        room::check(largest.bytes() as u64).map_err(|shortage| format!("`{}` {shortage}", largest.path))?;
    }
    let mut floats = BTreeMap::new();
    let mut others = discrete::read(&model);
    for item in items {
        let stored = stored.remove(&item.key).expect("none is missing");
        match item.place {
            Place::Float(index) => {
                let entry = &catalog[index];
                let kept =
                    stored.dtype().filter(|own| keeps_frozen_dtype && can_stay(entry, *own, &catalog.device));
                let dtype = kept.unwrap_or(entry.dtype);
                floats.insert(index, Source { stored, is_transposed: item.is_transposed, dtype });
            }
            Place::Discrete(index) => {
                others[index] =
                    stored.read(0..item.shape.iter().product(), &item.shape)?.convert_dtype(DType::I64);
            }
        }
    }
    Ok(discrete::write(model.map(&mut Defer { next: 0, catalog, floats }), others))
}

/// Whether the fused layers can use this weight in the type that its file has.
fn can_stay(entry: &Entry, stored: DType, device: &Device) -> bool {
    let is_served = entry.is_in("Linear") || entry.is_in("Embedding");
    let is_half = matches!(stored, DType::BF16 | DType::F16);
    entry.role == Role::Frozen
        && entry.shape.len() == 2
        && is_served
        && is_half
        && !lacks_dtype(device, stored)
}

fn check(items: &[Item], stored: &BTreeMap<String, Stored>) -> Result<(), String> {
    let mut missing = Vec::new();
    let mut misfits = Vec::new();
    let mut extra = BTreeMap::from_iter(stored);
    for Item { place, key, shape, .. } in items {
        let is_float = matches!(place, Place::Float(_));
        match extra.remove(key) {
            None => missing.push(format!("`{key}`")),
            Some(found) if found.shape != *shape => {
                misfits.push(format!("`{key}` is {:?} there, and {shape:?} is needed", found.shape));
            }
            Some(found) if found.dtype().is_none_or(|dtype| dtype.is_float() != is_float) => {
                let needed = if is_float { "F64, F32, F16 or BF16" } else { "an integer type" };
                misfits.push(format!("`{key}` is {} there, and {needed} is needed", found.format));
            }
            Some(_) => {}
        }
    }
    let extra = extra.keys().map(|key| format!("`{key}`")).collect();
    let kinds = [
        ("missing from the file", missing),
        ("not in the model", extra),
        ("of the wrong shape or type", misfits),
    ];
    let lines = kinds.into_iter().filter(|(_, names)| !names.is_empty()).map(|(kind, names)| {
        let more = if names.len() > MOST_LISTED { ", and more" } else { "" };
        format!("\n  {} {kind}: {}{more}", names.len(), names[..names.len().min(MOST_LISTED)].join(", "))
    });
    match lines.collect::<String>() {
        lines if lines.is_empty() => Ok(()),
        lines => Err(format!("its tensors do not fit the model:{lines}")),
    }
}

struct Source {
    stored: Stored,
    is_transposed: bool,
    /// What the model gets.
    dtype: DType,
}

impl Source {
    /// Converts a few rows at a time, so that there is only one copy of the whole.
    fn read(&self, device: &Device) -> Result<AnyTensor, String> {
        let dtype = self.dtype;
        let rows = self.stored.shape[0];
        let columns = self.stored.shape[1..].iter().product::<usize>();
        burn_ddp_kernels::make_room(rows * columns * dtype.size());
        let shape = if self.is_transposed { [columns, rows] } else { [rows, columns] };
        let mut whole = Tensor::<2>::empty(shape, (device, dtype));
        let step = CHUNK.div_ceil(columns.max(1));
        for start in (0..rows).step_by(step).filter(|_| columns > 0) {
            let end = rows.min(start + step);
            let data = self.stored.read(start * columns..end * columns, &[end - start, columns])?;
            let chunk = Tensor::<2>::from_data(data, (device, dtype));
            whole = match self.is_transposed {
                true => whole.slice_assign([0..columns, start..end], chunk.transpose()),
                false => whole.slice_assign([start..end, 0..columns], chunk),
            };
        }
        Ok(whole.into())
    }
}

struct Defer<'a> {
    next: usize,
    catalog: &'a Catalog,
    floats: BTreeMap<usize, Source>,
}

impl ModuleMapper for Defer<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let entry = self.catalog[self.next].clone();
        let source = self.floats.remove(&self.next);
        self.next += 1;
        let Some(source) = source else { return param };
        let device = param.lazy_device();
        let dtype = source.dtype;
        let twin = without_values(&param);
        let read = move |device: &Device, trains: bool| {
            let read = source.read(&device.clone().without_autodiff());
            let whole = read.unwrap_or_else(|reason| panic!("{reason}")).reshape(&entry.shape).typed();
            lift(whole, Tensor::<1>::empty([1], device).into_dispatch().autodiff).set_require_grad(trains)
        };
        let zeros = Tensor::<D>::zeros([1; D], &device);
        // The new parameter keeps the old one's conversions to and from Burn's records, and declares the shape that
        // it has in a record.
        let trains = twin.clone().train().is_require_grad();
        let (id, old, loading) = twin.consume();
        let saving = loading.clone();
        let shape = loading.on_save(zeros.expand(old.shape())).shape();
        Param::uninitialized(id, read, device, trains, shape)
            .load_mapper(move |tensor| declare_dtype(loading.on_load(tensor), dtype))
            .save_mapper(move |tensor| saving.on_save(tensor))
    }
}
