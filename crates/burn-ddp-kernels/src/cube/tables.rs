//! Small tables of 32-bit values, as kernel arguments.

use std::cell::RefCell;
use std::collections::HashMap;

use burn::tensor::{DType, Shape};
use cubecl::prelude::*;

use super::CubeTensor;
use crate::costs::{self, Cost};

/// A model has a few tables for each bucket. When the cache has this many, it is cleared.
const MOST_KEPT: usize = 1024;

thread_local! {
    /// Each device has a thread of its own that runs its queue.
    static KEPT: RefCell<HashMap<Vec<u32>, CubeTensor>> = RefCell::default();
}

/// A table that changes from step to step.
pub(super) fn fresh(beside: &CubeTensor, values: &[f32]) -> BufferArg {
    upload(beside, values, DType::F32).into_buffer_arg()
}

/// A table that comes again in every step, and so stays on the device.
pub(super) fn kept(beside: &CubeTensor, values: Vec<u32>) -> BufferArg {
    KEPT.with_borrow_mut(|kept| {
        if kept.len() == MOST_KEPT || kept.values().next().is_some_and(|table| table.device != beside.device)
        {
            kept.clear();
        }
        kept.entry(values)
            .or_insert_with_key(|values| upload(beside, values, DType::U32))
            .clone()
            .into_buffer_arg()
    })
}

fn upload<T: bytemuck::Pod>(beside: &CubeTensor, values: &[T], dtype: DType) -> CubeTensor {
    costs::count(Cost::Upload);
    let handle = beside.client.create_from_slice(bytemuck::cast_slice(values));
    CubeTensor::new_contiguous(
        beside.client.clone(),
        beside.device.clone(),
        Shape::new([values.len()]),
        handle,
        dtype,
    )
}

/// The first row that ends after `at`. Rows have `width` values, the first of which is the row's end.
#[cube]
pub(super) fn find(table: &[u32], #[comptime] width: usize, at: usize) -> usize {
    let mut low = 0usize;
    let mut high = table.len() / width - 1;
    while low < high {
        let middle = (low + high) / 2;
        if at < table[middle * width] as usize {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    low
}
