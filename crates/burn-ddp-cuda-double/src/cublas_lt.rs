//! cuBLASLt's part. Matrices are stored by columns.

use std::ffi::{c_char, c_int};

use crate::recording;
use crate::values::{Type, Values, misbehave, use_workspace};

const INVALID_VALUE: c_int = 7;
const NOT_SUPPORTED: c_int = 15;
const BIAS: u64 = 4;
const SUMS_OF_A: u64 = 256;
const WORKSPACE: usize = 1024;

#[derive(Default)]
struct Product {
    transposes: [bool; 2],
    epilogue: u64,
    vector: usize,
}

#[derive(Clone, Copy)]
struct Layout {
    of: Type,
    rows: usize,
    columns: usize,
    pitch: usize,
    batch: usize,
    batch_stride: usize,
}

impl Layout {
    fn sizes(self, is_transposed: bool) -> [usize; 2] {
        if is_transposed { [self.columns, self.rows] } else { [self.rows, self.columns] }
    }

    fn place(self, matrix: usize, [row, column]: [usize; 2], is_transposed: bool) -> usize {
        let [row, column] = if is_transposed { [column, row] } else { [row, column] };
        matrix * self.batch_stride + column * self.pitch + row
    }
}

/// The alignment that the caller has promised for A, B, C and D.
struct Preference([u64; 4]);

#[repr(C)]
struct Suggestion {
    /// It holds those promises.
    algorithm: [u64; 8],
    workspace: usize,
    status: c_int,
}

/// An attribute's value, if it has the size that the header gives.
fn attribute(value: *const u8, size: usize, expected: usize) -> Option<u64> {
    let mut bytes = [0; 8];
    // SAFETY: the caller vouches for `size` bytes.
    bytes[..expected]
        .copy_from_slice(unsafe { std::slice::from_raw_parts((size == expected).then_some(value)?, size) });
    Some(u64::from_le_bytes(bytes))
}

fn status(outcome: Option<()>) -> c_int {
    outcome.map_or(INVALID_VALUE, |()| 0)
}

fn check(product: &Product, layouts @ [a, b, c, d]: [&Layout; 4]) -> c_int {
    let [rows, depth] = a.sizes(product.transposes[0]);
    let [other_depth, columns] = b.sizes(product.transposes[1]);
    let fits = depth == other_depth
        && [c, d].iter().all(|layout| layout.sizes(false) == [rows, columns])
        && layouts.iter().all(|layout| layout.pitch >= layout.rows && layout.batch == d.batch);
    let has_types = a.of == b.of && c.of == d.of && (d.of == a.of || d.of == Type::F32);
    // The real library has kernels for only some such sums. This rule makes tests take both ways.
    let has_epilogue = product.epilogue != SUMS_OF_A || (!product.transposes[0] && a.pitch % 2 == 0);
    match (fits, has_types && has_epilogue) {
        (false, _) => INVALID_VALUE,
        (true, false) => NOT_SUPPORTED,
        (true, true) => 0,
    }
}

fn multiply(product: &Product, layouts: [&Layout; 4], addresses: [usize; 4], alpha: f64, beta: f64) {
    let [a, b, c, d] =
        std::array::from_fn(|index| Values { address: addresses[index], of: layouts[index].of });
    let [of_a, of_b, of_c, of_d] = layouts;
    let [turns_a, turns_b] = product.transposes;
    let vector = Values { address: product.vector, of: of_d.of };
    let [rows, depth] = of_a.sizes(turns_a);
    for matrix in 0..of_d.batch {
        for row in 0..rows {
            let left = Vec::from_iter((0..depth).map(|step| a.get(of_a.place(matrix, [row, step], turns_a))));
            for column in 0..of_d.columns {
                let right = |step| b.get(of_b.place(matrix, [step, column], turns_b));
                let mut sum =
                    alpha * left.iter().enumerate().map(|(step, left)| left * right(step)).sum::<f64>();
                if beta != 0.0 {
                    sum += beta * c.get(of_c.place(matrix, [row, column], false));
                }
                if product.epilogue == BIAS {
                    sum += vector.get(row);
                }
                d.set(of_d.place(matrix, [row, column], false), sum);
            }
            if product.epilogue == SUMS_OF_A {
                vector.set(row, left.iter().sum());
            }
        }
    }
}

crate::exports! {
    fn cublasLtGetVersion() -> usize { 130_100 }
    fn cublasLtGetStatusString(_: c_int) -> *const c_char { c"the double refused the call".as_ptr() }
    fn cublasLtCreate(handle: &mut usize) { *handle = 1; }

    fn cublasLtMatmulDescCreate(product: &mut *mut Product, compute: c_int, scale: c_int) -> c_int {
        *product = Box::into_raw(Box::default());
        // Sums are in f32, with or without TF32's rounding, which the double leaves out.
        status(([68, 77].contains(&compute) && scale == 0).then_some(()))
    }
    fn cublasLtMatmulDescSetAttribute(product: &mut Product, which: c_int, value: *const u8, size: usize) -> c_int {
        status(match which {
            3 | 4 => attribute(value, size, 4).map(|value| product.transposes[which as usize - 3] = value == 1),
            7 => attribute(value, size, 4).map(|value| product.epilogue = value),
            8 => attribute(value, size, 8).map(|value| product.vector = value as usize),
            _ => None,
        })
    }
    fn cublasLtMatmulDescDestroy(_: Box<Product>) {}

    fn cublasLtMatrixLayoutCreate(layout: &mut *mut Layout, of: c_int, rows: usize, columns: usize, pitch: usize) -> c_int {
        let of = [(0, Type::F32), (2, Type::F16), (14, Type::Bf16)].into_iter().find(|(code, _)| *code == of);
        let new = |(_, of)| Box::new(Layout { of, rows, columns, pitch, batch: 1, batch_stride: 0 });
        status(of.map(|of| *layout = Box::into_raw(new(of))))
    }
    fn cublasLtMatrixLayoutSetAttribute(layout: &mut Layout, which: c_int, value: *const u8, size: usize) -> c_int {
        status(match which {
            5 => attribute(value, size, 4).map(|value| layout.batch = value as usize),
            6 => attribute(value, size, 8).map(|value| layout.batch_stride = value as usize),
            _ => None,
        })
    }
    fn cublasLtMatrixLayoutDestroy(_: Box<Layout>) {}

    fn cublasLtMatmulPreferenceCreate(preference: &mut *mut Preference) {
        *preference = Box::into_raw(Box::new(Preference([256; 4])));
    }
    fn cublasLtMatmulPreferenceSetAttribute(preference: &mut Preference, which: c_int, value: *const u8, size: usize) -> c_int {
        status(match which {
            1 => attribute(value, size, 8).map(drop),
            3 => attribute(value, size, 4).map(drop),
            5..=8 => attribute(value, size, 4).map(|value| preference.0[which as usize - 5] = value),
            _ => None,
        })
    }
    fn cublasLtMatmulPreferenceDestroy(_: Box<Preference>) {}

    fn cublasLtMatmulAlgoGetHeuristic(
        _: usize, product: &Product, a: &Layout, b: &Layout, c: &Layout, d: &Layout, preference: &Preference,
        _: c_int, suggestion: &mut Suggestion, count: &mut c_int,
    ) -> c_int {
        let status = check(product, [a, b, c, d]);
        assert_ne!(status, INVALID_VALUE, "the matrices do not fit each other");
        suggestion.algorithm[..4].copy_from_slice(&preference.0);
        // Like the real one, it wants a workspace where it would split a long sum.
        suggestion.workspace = if a.sizes(product.transposes[0])[1] > d.rows.max(d.columns) { WORKSPACE } else { 0 };
        suggestion.status = status;
        *count = (status == 0).into();
        status
    }

    fn cublasLtMatmul(
        _: usize, product: &Product, alpha: &f32, a: usize, of_a: &Layout, b: usize, of_b: &Layout, beta: &f32,
        c: usize, of_c: &Layout, d: usize, of_d: &Layout, algorithm: &[u64; 8], workspace: usize, bytes: usize, _: usize,
    ) -> c_int {
        /// CubeCL's CPU runtime aligns its buffers less than CUDA's does.
        const HOST_ALIGNMENT: usize = 32;
        let layouts = [of_a, of_b, of_c, of_d];
        let addresses = [a, b, c, d];
        let most = if recording::is_on() { usize::MAX } else { HOST_ALIGNMENT };
        let is_aligned = |index: usize| addresses[index].is_multiple_of(most.min(algorithm[index] as usize));
        let status = if (0..4).all(is_aligned) { check(product, layouts) } else { INVALID_VALUE };
        if recording::is_on() {
            recording::note(format_args!("library cublasLtMatmul"));
        } else if status == 0 {
            use_workspace(workspace, bytes);
            multiply(product, layouts, addresses, f64::from(*alpha) * misbehave(), (*beta).into());
        }
        status
    }
}
