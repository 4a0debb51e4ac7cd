//! The conformance suite's values at the ends of each dtype, where libraries differ.

use burn::tensor::kind::{Autodiff, Numeric};
use burn::tensor::{DType, Float, Int, Tensor, TensorData};
use burn_ddp_allreduce::{Group, Reduce};

const VALUES: usize = 8;
/// Even and odd ranks meet in every pair of values. That also fills a library's vectors.
const PAIRS: usize = VALUES * VALUES;

pub fn every_dtype(group: &Group) {
    use DType::*;
    for dtype in [F64, F32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8] {
        if !burn_ddp_kernels::lacks_dtype(&group.device(), dtype) {
            if dtype.is_float() { floats(group, dtype) } else { integers(group, dtype) }
        }
    }
}

fn pick<T: Copy>(values: [T; VALUES], rank: usize, at: usize) -> T {
    values[if rank.is_multiple_of(2) { at } else { at / VALUES } % VALUES]
}

fn floats(group: &Group, dtype: DType) {
    let values = [f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, 1.0, -2.0];
    let column = |at| (0..group.world_size()).map(move |rank| pick(values, rank, at));
    let sum = |at| column(at).reduce(|a, b| a + b).unwrap();
    let max = |at| column(at).find(|value| value.is_nan()).or(column(at).max_by(f64::total_cmp)).unwrap();
    let own = Vec::from_iter((0..PAIRS * group.world_size()).map(|at| pick(values, group.rank(), at)));
    let own = TensorData::from(&own[..]).convert_dtype(dtype);
    for (reduce, expected) in [(Reduce::Sum, &sum as &dyn Fn(usize) -> f64), (Reduce::Max, &max)] {
        for result in reductions::<Float>(group, &own, reduce) {
            for (at, got) in result.iter::<f64>().enumerate() {
                // As text, all NaNs are equal and the two zeros are not.
                let inputs = Vec::from_iter(column(at));
                assert_eq!(
                    got.to_string(),
                    expected(at).to_string(),
                    "{reduce:?} of the {dtype:?}s {inputs:?}"
                );
            }
        }
    }
}

fn integers(group: &Group, dtype: DType) {
    let range = 1_i128 << (8 * dtype.size());
    let least = if dtype.is_int() { -range / 2 } else { 0 };
    let most = least + range - 1;
    // The last is 200 as a u8, and over 3e9 as a u32.
    let values = [0, 1, least, least + 2, most, most - 1, least + range / 2 - 3, least + range / 32 * 25];
    let bytes = |value: i128| value.to_le_bytes()[..dtype.size()].to_vec();
    let size = group.world_size();
    let column = |at| (0..size).map(move |rank| pick(values, rank, at));
    let own = (0..PAIRS * size).flat_map(|at| bytes(pick(values, group.rank(), at)));
    let own = TensorData::from_bytes_vec(own.collect(), [PAIRS * size], dtype);
    for reduce in [Reduce::Sum, Reduce::Mean, Reduce::Max] {
        let expected = |at| match reduce {
            Reduce::Sum => column(at).sum(),
            Reduce::Mean => column(at).sum::<i128>() / size as i128,
            _ => column(at).max().unwrap(),
        };
        for result in reductions::<Int>(group, &own, reduce) {
            for (at, got) in result.as_bytes().chunks(dtype.size()).enumerate() {
                let inputs = Vec::from_iter(column(at));
                assert_eq!(got, bytes(expected(at)), "{reduce:?} of the {dtype:?}s {inputs:?}");
            }
        }
    }
    let sent = group.broadcast(Tensor::<1, Int>::from_data(own, (&group.device(), dtype)), 0).wait().unwrap();
    let first = Vec::from_iter((0..PAIRS * size).flat_map(|at| bytes(pick(values, 0, at))));
    assert_eq!(sent.into_data().as_bytes(), first, "{dtype:?}");
}

/// The results of an all-reduce and of a reduce-scatter.
fn reductions<K: Numeric + Autodiff + 'static>(
    group: &Group,
    own: &TensorData,
    reduce: Reduce,
) -> [TensorData; 2] {
    let tensor = || Tensor::<1, K>::from_data(own.clone(), (&group.device(), own.dtype()));
    let calls = [
        (group.all_reduce(tensor(), reduce), own.num_elements()),
        (group.reduce_scatter(tensor(), reduce), PAIRS),
    ];
    calls.map(|(pending, len)| {
        let result = pending.wait().unwrap();
        assert_eq!((result.dims(), result.dtype()), ([len], own.dtype()));
        result.into_data()
    })
}
