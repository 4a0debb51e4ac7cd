//! Which kernels the layers may use, and a record of those that they did use.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::{LazyLock, Mutex, PoisonError};

use crate::family::Finding;

const VARIABLE: &str = "BURN_DDP_LAYERS";

/// Which kernels the layers use. The variable `BURN_DDP_LAYERS` sets it for a whole process, as
/// `auto`, `fused`, `cubecl`, `burn` or `avx2`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kernels {
    /// The CPU's kernels, and on a GPU those that have passed their trial there.
    #[default]
    Auto,
    /// All kernels, whether or not they have passed a trial.
    Fused,
    /// As `Fused`, but without cuBLASLt and cuDNN.
    CubeCl,
    /// None: every layer takes Burn's operations.
    Burn,
    /// As `Auto`, but without AVX-512.
    Avx2,
}

impl FromStr for Kernels {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.trim().to_lowercase().as_str() {
            "auto" | "" => Ok(Self::Auto),
            "fused" => Ok(Self::Fused),
            "cubecl" => Ok(Self::CubeCl),
            "burn" => Ok(Self::Burn),
            "avx2" => Ok(Self::Avx2),
            _ => Err(format!("{name:?} is not auto, fused, cubecl, burn or avx2")),
        }
    }
}

static CALLED: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());

thread_local! {
    static CHOSEN: Cell<Option<Kernels>> = const { Cell::new(None) };
    static CALLS: RefCell<Option<Vec<Call>>> = const { RefCell::new(None) };
}

/// Runs a function when it is dropped, so that a panic cannot leave a thread's setting behind.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Kernels {
    /// Uses these kernels for the layers that `run` calls on this thread, and for their backward passes.
    pub fn scope<T>(self, run: impl FnOnce() -> T) -> T {
        let before = CHOSEN.replace(Some(self));
        let _restore = Finally(|| CHOSEN.set(before));
        run()
    }

    /// What `BURN_DDP_LAYERS` says, or why that is no setting.
    #[doc(hidden)]
    pub fn from_environment() -> Result<Self, String> {
        static FROM_ENVIRONMENT: LazyLock<Result<Kernels, String>> =
            LazyLock::new(|| std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy().parse());
        FROM_ENVIRONMENT.clone().map_err(|error| format!("{VARIABLE}: {error}"))
    }

    pub(crate) fn current() -> Self {
        CHOSEN.get().unwrap_or_else(|| Self::from_environment().unwrap_or_else(|error| panic!("{error}")))
    }
}

/// The code that ran a layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
#[non_exhaustive]
pub enum Path {
    /// The CPU kernels, with AVX-512.
    #[display("fused, AVX-512")]
    Avx512,
    /// The CPU kernels, with AVX2 and FMA.
    #[display("fused, AVX2")]
    Avx2,
    /// The CPU kernels, with NEON.
    #[display("fused, NEON")]
    Neon,
    /// The CubeCL kernels.
    #[display("fused, CubeCL")]
    CubeCl,
    /// cuBLASLt's products, with CubeCL kernels around them.
    #[display("fused, cuBLASLt")]
    CublasLt,
    /// cuDNN.
    #[display("fused, cuDNN")]
    Cudnn,
    /// Burn's own operations.
    #[display("{_0}")]
    Burn(Reason),
}

/// Why a layer took Burn's operations.
#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
#[non_exhaustive]
pub enum Reason {
    /// The [`Kernels`] setting excludes this device's kernels.
    #[display("Burn's operations, unless BURN_DDP_LAYERS=fused")]
    Setting,
    /// The layer has no kernel for this backend or processor.
    #[display("Burn's operations, on this device")]
    Device,
    /// The tensors are not all of one type out of f32, bf16 and f16. Only a matrix in half precision may differ.
    #[display("Burn's operations, for these dtypes")]
    Dtype,
    /// The kernel does not cover one of the module's settings, such as a convolution's groups.
    #[display("Burn's operations, for this module's settings")]
    Module,
    /// The kernel is cuDNN's, which is not installed or is not to be used.
    #[display("Burn's operations, without cuDNN")]
    Library,
    /// The kernels did not pass their trial on this GPU. [`Call::finding`] says why.
    #[display("Burn's operations")]
    Trial,
}

/// One use of a layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// The layer's name, such as `conv2d`.
    pub layer: &'static str,
    /// What ran it, forward and backward.
    pub path: Path,
    /// What the trial on this GPU found, if that chose the path.
    pub finding: Option<Finding>,
}

impl Call {
    pub(crate) fn new(layer: &'static str, path: Path) -> Self {
        Self { layer, path, finding: None }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.layer, self.path)?;
        self.finding.map_or(Ok(()), |finding| write!(f, " ({finding})"))
    }
}

/// Calls `run`, and lists the layers that it used on this thread, in order.
///
/// ```
/// # use burn::tensor::{DType, Device, Tensor};
/// use burn_ddp_layers::{Path, Reason, gelu, paths};
///
/// let x = Tensor::<1>::ones([4], (&Device::flex(), DType::F64));
/// let (_, calls) = paths(|| gelu(x));
/// assert_eq!(calls[0].path, Path::Burn(Reason::Dtype));
/// ```
pub fn paths<T>(run: impl FnOnce() -> T) -> (T, Vec<Call>) {
    let mut outer = CALLS.replace(Some(Vec::new()));
    let mut calls = Vec::new();
    let restore = Finally(|| {
        calls = CALLS.take().unwrap_or_default();
        CALLS.set(outer.take().map(|outer| [&outer[..], &calls].concat()));
    });
    let result = run();
    drop(restore);
    (result, calls)
}

/// How often this process has called a layer of this name, on any path.
pub fn times_called(layer: &str) -> usize {
    CALLED.lock().unwrap_or_else(PoisonError::into_inner).get(layer).copied().unwrap_or(0)
}

pub(crate) fn count(layer: &'static str, calls: usize) {
    *CALLED.lock().unwrap_or_else(PoisonError::into_inner).entry(layer).or_default() += calls;
}

pub(crate) fn note(call: Call) {
    count(call.layer, 1);
    CALLS.with_borrow_mut(|calls| {
        if let Some(calls) = calls {
            calls.push(call);
        }
    });
}
