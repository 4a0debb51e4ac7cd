//! cuBLASLt and cuDNN, which are loaded at run time and may be missing.
//!
//! We declare their few calls ourselves, and a test compares those with NVIDIA's headers. The bindings in `cudarc`
//! panic on a missing library, and their features would rebuild all of Burn.
#![allow(unsafe_code, reason = "these kernels are in NVIDIA's C libraries")]

pub mod cublas_lt;
pub mod cudnn;
mod plans;
mod toolkit;

use std::sync::{LazyLock, OnceLock};

use burn::tensor::Device;
use burn_ddp_kernels::c_library::{Find, Loaded};
use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::start;
use cubecl::RuntimeId;

use self::cublas_lt::CublasLt;
use self::cudnn::Cudnn;
pub(crate) use self::plans::refusals;
pub use self::toolkit::Toolkit;

/// Declares constants of a library's header, and lists them for the test that holds them to it.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(super) const $name: $type = $value;)*
        /// The header's constants that we use, with the values that we take them to have.
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}
use constants;

static CUBLAS_LT: LazyLock<Result<CublasLt, String>> = LazyLock::new(|| {
    let library = load(&["libcublasLt.so.13", "libcublasLt.so.12"])?;
    // SAFETY: these are cuBLASLt's own functions, and it stays loaded.
    unsafe { CublasLt::from_symbols(&|name| library.find(name)) }
});

static CUDNN: LazyLock<Result<Cudnn, String>> = LazyLock::new(|| {
    let library = load(&["libcudnn.so.9"])?;
    // cuDNN loads its graph API when that is first called, and aborts the process if it is missing.
    load(&["libcudnn_graph.so.9"])?;
    load_nvrtc_builtins();
    // SAFETY: these are cuDNN's own functions, and it stays loaded.
    unsafe { Cudnn::from_symbols(&|name| library.find(name)) }
});

static DOUBLES: OnceLock<(CublasLt, Cudnn)> = OnceLock::new();

fn load(names: &[&str]) -> Result<Loaded, String> {
    // SAFETY: NVIDIA's libraries have harmless initialisers.
    unsafe { Loaded::nvidia(names) }
}

/// cuDNN compiles attention with NVRTC. NVRTC's wheel does not find its own second library, unless that is loaded.
fn load_nvrtc_builtins() {
    let files = burn_ddp_common::python::nvidia_folders()
        .iter()
        .flat_map(|folder| folder.read_dir())
        .flatten()
        .flatten();
    for file in files.filter(|file| file.file_name().to_string_lossy().starts_with("libnvrtc-builtins.so")) {
        // SAFETY: it holds only data. If it fails to load, the trial finds no kernel for attention.
        let _ = unsafe { Loaded::first_of(&[file.path()]) };
    }
}

/// The installed cuBLASLt, or why it did not load.
pub fn installed_cublas_lt() -> Result<&'static CublasLt, &'static str> {
    CUBLAS_LT.as_ref().map_err(String::as_str)
}

/// The installed cuDNN, or why it did not load.
pub fn installed_cudnn() -> Result<&'static Cudnn, &'static str> {
    CUDNN.as_ref().map_err(String::as_str)
}

/// For tests: gives CubeCL's CPU runtime stand-ins for both libraries.
///
/// # Safety
/// Each address must be that of a function with the signature in NVIDIA's headers, which works on host memory.
pub unsafe fn use_doubles(find: Find) {
    // SAFETY: the caller vouches for the addresses.
    DOUBLES.get_or_init(|| unsafe {
        let complete = "the doubles have every function";
        (CublasLt::from_symbols(find).expect(complete), Cudnn::from_symbols(find).expect(complete))
    });
}

pub(crate) fn cublas_lt_on(device: &Device) -> Option<&'static CublasLt> {
    match runtime(device)? {
        RuntimeId::Cuda => installed_cublas_lt().ok(),
        RuntimeId::Cpu => DOUBLES.get().map(|doubles| &doubles.0),
        _ => None,
    }
}

pub(crate) fn cudnn_on(device: &Device) -> Option<&'static Cudnn> {
    match runtime(device)? {
        RuntimeId::Cuda => installed_cudnn().ok(),
        RuntimeId::Cpu => DOUBLES.get().map(|doubles| &doubles.1),
        _ => None,
    }
}

/// Whether a library may reach `bytes` from the tensor's address, and count on that `alignment`.
fn holds(tensor: &CubeTensor, bytes: usize, alignment: usize) -> bool {
    tensor.handle.size_in_used() >= bytes as u64
        && (start(tensor) * tensor.dtype.size()).is_multiple_of(alignment)
}

pub(crate) fn runtime(device: &Device) -> Option<RuntimeId> {
    match device.as_dispatch() {
        burn::backend::DispatchDevice::Cube(cube) => Some(cube.runtime()),
        _ => None,
    }
}
