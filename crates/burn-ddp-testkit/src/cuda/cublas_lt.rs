//! cuBLASLt's part. Matrices are stored by columns.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};

use serde::{Deserialize, Serialize};

use crate::cuda::calls::{self, Call};
use crate::cuda::quirks::Quirk;
use crate::cuda::recording;
use crate::cuda::values::{Type, Values, as_on_a_gpu, use_workspace};

/// `CUBLAS_STATUS_INVALID_VALUE`.
pub const INVALID_VALUE: c_int = 7;
const NOT_SUPPORTED: c_int = 15;

/// A product's attributes.
const TRANSPOSES: [c_int; 2] = [3, 4];
/// Which epilogue a product has.
pub const EPILOGUE: c_int = 7;
/// The address of a product's bias.
pub const BIAS_POINTER: c_int = 8;
/// A layout's number of matrices.
pub const BATCH: c_int = 5;
const BATCH_STRIDE: c_int = 6;
/// A preference's attributes: the alignment that the caller promises for A, B, C and D.
const ALIGNMENTS: [c_int; 4] = [5, 6, 7, 8];

const BIAS_EPILOGUE: usize = 4;
const WORKSPACE: usize = 1024;
const WORKSPACE_ALIGNMENT: usize = 256;

/// A descriptor, as its caller has made it.
#[derive(Debug, Clone, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct Settings {
    /// Those of the call that created it.
    pub arguments: Vec<usize>,
    /// The bytes of each attribute that was set.
    pub attributes: BTreeMap<c_int, Vec<u8>>,
}

impl Settings {
    fn create(place: &mut *mut Self, arguments: &[usize]) {
        *place = Box::into_raw(Box::new(Self { arguments: arguments.into(), attributes: BTreeMap::new() }));
    }

    /// `sizes` has the attributes that the double knows, each with the size that the header gives.
    fn set(&mut self, sizes: &[(c_int, usize)], which: c_int, value: *const u8, size: usize) -> c_int {
        if !sizes.contains(&(which, size)) {
            return INVALID_VALUE;
        }
        // SAFETY: the caller vouches for `size` bytes.
        self.attributes.insert(which, unsafe { std::slice::from_raw_parts(value, size) }.into());
        0
    }

    fn get(&self, which: c_int) -> Option<usize> {
        Some(self.attributes.get(&which)?.iter().rev().fold(0, |value, byte| value << 8 | usize::from(*byte)))
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Layout {
    of: Type,
    rows: usize,
    columns: usize,
    pitch: usize,
    batch: usize,
    batch_stride: usize,
}

impl Layout {
    fn new(settings: &Settings) -> Self {
        let [of, rows, columns, pitch] = settings.arguments[..] else { panic!("this is no layout") };
        let of = match of {
            0 => Type::F32,
            2 => Type::F16,
            14 => Type::Bf16,
            _ => panic!("the double has no type {of}"),
        };
        let batch = settings.get(BATCH).unwrap_or(1);
        Self { of, rows, columns, pitch, batch, batch_stride: settings.get(BATCH_STRIDE).unwrap_or(0) }
    }

    fn sizes(self, is_transposed: bool) -> [usize; 2] {
        if is_transposed { [self.columns, self.rows] } else { [self.rows, self.columns] }
    }

    fn place(self, matrix: usize, [row, column]: [usize; 2], is_transposed: bool) -> usize {
        let [row, column] = if is_transposed { [column, row] } else { [row, column] };
        matrix * self.batch_stride + column * self.pitch + row
    }
}

/// The arguments of one product.
#[derive(Debug, Clone, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Matmul {
    pub product: Settings,
    /// Of A, B, C and D.
    pub layouts: [Settings; 4],
    pub addresses: [usize; 4],
    /// What its algorithm was chosen under.
    pub preference: Settings,
    /// Whether beta is not 0.
    pub reads_c: bool,
    pub workspace: usize,
    pub workspace_bytes: usize,
}

/// What the heuristic and the product both check. Each rule is one of cuBLASLt 13.1's, as its log states it.
fn check_descriptors(product: &Settings, layouts @ [a, b, c, d]: [Layout; 4]) -> c_int {
    let [turns_a, turns_b] = TRANSPOSES.map(|which| product.get(which) == Some(1));
    let [rows, depth] = a.sizes(turns_a);
    let [other_depth, columns] = b.sizes(turns_b);
    let is_valid = depth == other_depth
        && [c, d].iter().all(|layout| layout.sizes(false) == [rows, columns])
        && layouts.iter().all(|layout| layout.pitch >= layout.rows && layout.batch == d.batch)
        && a.of == b.of
        && c.of == d.of
        && product.get(BIAS_POINTER).unwrap_or(0).is_multiple_of(d.of.size());
    // Sums are in f32. TF32 is for f32 factors only, and the double leaves its rounding out.
    let has_kernel = (d.of == a.of || d.of == Type::F32)
        && (product.arguments == [68, 0] || product.arguments == [77, 0] && a.of == Type::F32)
        && layouts.iter().all(|layout| i32::try_from(layout.pitch).is_ok());
    match (is_valid, has_kernel) {
        (false, _) => INVALID_VALUE,
        (true, false) => NOT_SUPPORTED,
        (true, true) => 0,
    }
}

impl Matmul {
    /// What `cublasLtMatmul` returns for it.
    pub fn status(&self) -> c_int {
        let layouts = self.layouts.each_ref().map(Layout::new);
        let [a, b, c, d] = self.addresses;
        let has_bias = self.product.get(BIAS_POINTER).unwrap_or(0) != 0;
        let is_valid = has_bias == (self.product.get(EPILOGUE) == Some(BIAS_EPILOGUE))
            && self.workspace.is_multiple_of(WORKSPACE_ALIGNMENT)
            && (self.workspace != 0 || self.workspace_bytes == 0)
            && ![a, b, d].contains(&0)
            && (c != 0 || !self.reads_c)
            && (c != d || layouts[2] == layouts[3]);
        if is_valid { check_descriptors(&self.product, layouts) } else { INVALID_VALUE }
    }

    /// A kernel may fault otherwise.
    fn keeps_its_promises(&self) -> bool {
        let promised = ALIGNMENTS.map(|which| self.preference.get(which).unwrap_or(256));
        self.addresses.iter().zip(promised).all(|(address, alignment)| address.is_multiple_of(alignment))
    }

    /// With made-up addresses that keep what the checks look at: which are null or equal, and their alignment.
    fn without_addresses(&self) -> Self {
        let bias = self.product.get(BIAS_POINTER);
        let all = Vec::from_iter(self.addresses.into_iter().chain(bias).chain([self.workspace]));
        let made_up = |address: usize| match all.iter().position(|other| *other == address) {
            Some(first) if address != 0 => ((first + 1) << 32) + as_on_a_gpu(address),
            _ => 0,
        };
        let mut own = Self {
            addresses: self.addresses.map(made_up),
            workspace: made_up(self.workspace),
            ..self.clone()
        };
        own.product.attributes.extend(bias.map(|bias| (BIAS_POINTER, made_up(bias).to_le_bytes().into())));
        own
    }

    fn multiply(&self, alpha: f64, beta: f64, quirk: Quirk) {
        let layouts @ [of_a, of_b, of_c, of_d] = self.layouts.each_ref().map(Layout::new);
        let [a, b, c, d] =
            std::array::from_fn(|index| Values { address: self.addresses[index], of: layouts[index].of });
        let [turns_a, turns_b] = TRANSPOSES.map(|which| self.product.get(which) == Some(1));
        let bias = self
            .product
            .get(BIAS_POINTER)
            .filter(|address| *address != 0)
            .map(|address| Values { address, of: of_d.of });
        let [rows, depth] = of_a.sizes(turns_a);
        for matrix in 0..of_d.batch {
            let right = |at: usize| b.get(of_b.place(matrix, [at % depth, at / depth], turns_b));
            let right = Vec::from_iter((0..of_d.columns * depth).map(right));
            for row in 0..rows {
                let left =
                    Vec::from_iter((0..depth).map(|step| a.get(of_a.place(matrix, [row, step], turns_a))));
                for column in 0..of_d.columns {
                    let mut sum = alpha
                        * left
                            .iter()
                            .zip(&right[column * depth..])
                            .map(|(left, right)| left * right)
                            .sum::<f64>();
                    if self.reads_c {
                        sum += beta * c.get(of_c.place(matrix, [row, column], false));
                    }
                    sum += bias.map_or(0.0, |bias| bias.get(row));
                    // Its caller stores matrices by rows.
                    d.set(of_d.place(matrix, [row, column], false), quirk.apply(column, sum));
                }
            }
        }
    }
}

#[repr(C)]
struct Suggestion {
    algorithm: Algorithm,
    workspace: usize,
    status: c_int,
}

#[repr(C)]
struct Algorithm {
    preference: &'static Settings,
    unused: [u64; 7],
}

crate::cuda::exports! {
    fn cublasLtGetVersion() -> usize { 130_100 }
    fn cublasLtGetStatusString(_: c_int) -> *const c_char { c"the double refused the call".as_ptr() }
    fn cublasLtCreate(handle: &mut usize) { *handle = 1; }

    fn cublasLtMatmulDescCreate(product: &mut *mut Settings, compute: c_int, scale: c_int) {
        Settings::create(product, &[compute as usize, scale as usize]);
    }
    fn cublasLtMatmulDescSetAttribute(product: &mut Settings, which: c_int, value: *const u8, size: usize) -> c_int {
        product.set(&[(TRANSPOSES[0], 4), (TRANSPOSES[1], 4), (EPILOGUE, 4), (BIAS_POINTER, 8)], which, value, size)
    }
    fn cublasLtMatmulDescDestroy(_: Box<Settings>) {}

    fn cublasLtMatrixLayoutCreate(layout: &mut *mut Settings, of: c_int, rows: usize, columns: usize, pitch: usize) {
        Settings::create(layout, &[of as usize, rows, columns, pitch]);
    }
    fn cublasLtMatrixLayoutSetAttribute(layout: &mut Settings, which: c_int, value: *const u8, size: usize) -> c_int {
        layout.set(&[(BATCH, 4), (BATCH_STRIDE, 8)], which, value, size)
    }
    fn cublasLtMatrixLayoutDestroy(_: Box<Settings>) {}

    fn cublasLtMatmulPreferenceCreate(preference: &mut *mut Settings) { Settings::create(preference, &[]); }
    fn cublasLtMatmulPreferenceSetAttribute(preference: &mut Settings, which: c_int, value: *const u8, size: usize) -> c_int {
        preference.set(&[(1, 8), (3, 4), (5, 4), (6, 4), (7, 4), (8, 4)], which, value, size)
    }
    fn cublasLtMatmulPreferenceDestroy(_: Box<Settings>) {}

    fn cublasLtMatmulAlgoGetHeuristic(
        _: usize, product: &Settings, a: &Settings, b: &Settings, c: &Settings, d: &Settings, preference: &Settings,
        _: c_int, suggestion: &mut std::mem::MaybeUninit<Suggestion>, count: &mut c_int,
    ) -> c_int {
        let layouts @ [a, _, _, d] = [a, b, c, d].map(Layout::new);
        let status = if Quirk::of(d.of).is("no-kernel") { NOT_SUPPORTED } else { check_descriptors(product, layouts) };
        // Like the real one, it wants a workspace where it would split a long sum.
        let depth = a.sizes(product.get(TRANSPOSES[0]) == Some(1))[1];
        let workspace = if depth > d.rows.max(d.columns) { WORKSPACE } else { 0 };
        let algorithm = Algorithm { preference: Box::leak(Box::new(preference.clone())), unused: [0; 7] };
        suggestion.write(Suggestion { algorithm, workspace, status });
        *count = (status == 0).into();
        status
    }

    fn cublasLtMatmul(
        _: usize, product: &Settings, alpha: &f32, a: usize, of_a: &Settings, b: usize, of_b: &Settings, beta: &f32,
        c: usize, of_c: &Settings, d: usize, of_d: &Settings, algorithm: &Algorithm, workspace: usize,
        workspace_bytes: usize, _: usize,
    ) -> c_int {
        let call = Matmul {
            product: product.clone(),
            layouts: [of_a, of_b, of_c, of_d].map(Settings::clone),
            addresses: [a, b, c, d],
            preference: algorithm.preference.clone(),
            reads_c: *beta != 0.0,
            workspace,
            workspace_bytes,
        };
        let mut checked = call.without_addresses();
        calls::keep(|| Call::Matmul(Box::new(checked.clone())));
        let quirk = Quirk::of(Layout::new(of_d).of);
        if quirk.is("bias") {
            checked.product.attributes.insert(BIAS_POINTER, checked.addresses[3].to_le_bytes().into());
        } else if quirk.is("workspace") && workspace_bytes == 0 {
            checked.workspace = checked.addresses[3] + 16;
        }
        let status = if checked.keeps_its_promises() { checked.status() } else { INVALID_VALUE };
        if recording::is_on() {
            recording::note(format_args!("library cublasLtMatmul"));
        } else if status == 0 {
            use_workspace(workspace, workspace_bytes);
            call.multiply((*alpha).into(), (*beta).into(), quirk);
        }
        status
    }
}
