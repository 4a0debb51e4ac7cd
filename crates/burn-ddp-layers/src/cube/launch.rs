//! Launches one kernel through Burn's fusion layer.

use burn::tensor::{DType, Shape};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::{CubeTensor, allocate, flat_arg, queue};
use cubecl::prelude::*;

pub(super) use burn::backend::cubecl::dtype_to_storage_type as element;

/// How a kernel's work is laid out.
#[derive(Clone, Copy)]
pub(super) enum Work {
    /// One unit for each of this many items.
    Items(usize),
    /// One cube for each of these rows, whose units are a power of two.
    Rows { rows: usize, width: usize },
}

/// The first three arguments of a launch, and the units in a cube.
pub(super) struct Grid {
    pub(super) client: Client,
    pub(super) count: CubeCount,
    pub(super) dim: CubeDim,
    pub(super) units: usize,
}

/// Calls `kernel` with `inputs` and with new `outputs`, all as flat, row-major buffers.
///
/// The grid can be larger than the work, so kernels check their position.
pub(super) fn launch<const I: usize, const O: usize>(
    name: &'static str,
    work: Work,
    inputs: [AnyTensor; I],
    outputs: [(&[usize], DType); O],
    kernel: impl FnOnce(Grid, [BufferArg; I], [BufferArg; O]) + Send + 'static,
) -> [AnyTensor; O] {
    let outputs = outputs.map(|(shape, dtype)| (Shape::from(shape), dtype));
    for shape in inputs.iter().map(AnyTensor::shape).chain(outputs.iter().map(|(shape, _)| shape.clone())) {
        let fits = u32::try_from(shape.num_elements()).is_ok();
        assert!(fits, "{name}: a tensor of {:?} is past the kernel's limit of 2^32 elements", shape.to_vec());
    }
    let declared = outputs.to_vec();
    let run = move |inputs: Vec<CubeTensor>| {
        let outputs = outputs.map(|(shape, dtype)| {
            let flat = allocate(&inputs[0], shape.num_elements(), dtype);
            CubeTensor::new_contiguous(
                flat.client.clone(),
                flat.device.clone(),
                shape,
                flat.handle.clone(),
                dtype,
            )
        });
        let arguments = std::array::from_fn(|index| flat_arg(&inputs[index]));
        kernel(grid(inputs[0].client.clone(), work), arguments, outputs.each_ref().map(flat_arg));
        outputs.to_vec()
    };
    let mut results = queue(name, inputs.map(AnyTensor::into_dispatch).into(), declared, run).into_iter();
    std::array::from_fn(|_| AnyTensor::new(results.next().expect("one result for each output")))
}

fn grid(client: Client, work: Work) -> Grid {
    let (dim, threads) = match work {
        Work::Items(items) => (CubeDim::new(&client, items), items),
        Work::Rows { rows, width } => {
            let units = 1 << CubeDim::new(&client, width).num_elems().ilog2();
            (CubeDim::new_1d(units), rows * units as usize)
        }
    };
    let count = cubecl::calculate_cube_count_elemwise(&client, threads, dim);
    Grid { client, count, dim, units: dim.num_elems() as usize }
}
