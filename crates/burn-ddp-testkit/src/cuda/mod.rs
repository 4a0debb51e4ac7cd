//! Stand-ins for NVIDIA's libraries. Neither use shows anything about a GPU's speed.
//!
//! - Linked into a test, [`symbol`] gives a cuBLASLt and a cuDNN that compute on host memory, from their
//!   descriptors alone.
//! - Loaded as `libcuda.so`, `libnccl.so.2` and the others, it is *the recorder*: the unchanged `cuda` build
//!   takes whole steps on it, and it writes down each call and runs no kernel.
//!
//! Either way it can keep its [`calls`] for the real libraries to judge.
#![allow(unsafe_code, reason = "it stands in for C libraries")]
#![allow(non_snake_case, reason = "the functions have NVIDIA's names")]

pub mod calls;
pub mod cublas_lt;
pub mod cudnn;
mod driver;
mod nccl;
mod quirks;
mod recording;
mod values;

use std::ffi::c_void;

pub use self::quirks::QUIRK;

/// The address of one of cuBLASLt's or cuDNN's functions.
pub fn symbol(name: &str) -> Option<*const c_void> {
    cublas_lt::symbol(name).or_else(|| cudnn::symbol(name))
}

/// Exports C functions that return a status, and lists them in `symbol`. A body that ends with no value succeeds.
macro_rules! exports {
    ($(fn $name:ident($($argument:tt: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            #[allow(clippy::too_many_arguments, clippy::unused_unit, reason = "the signature is NVIDIA's")]
            extern "C" fn $name($($argument: $type),*) -> $crate::cuda::exports!(@result $($result)?) {
                $crate::cuda::exports!(@body $body $($result)?)
            }
        )*

        #[allow(dead_code, reason = "the driver and NCCL are only ever loaded")]
        pub(crate) fn symbol(name: &str) -> Option<*const std::ffi::c_void> {
            match name {
                $(stringify!($name) => Some($name as *const _),)*
                _ => None,
            }
        }
    };
    (@result) => { std::ffi::c_int };
    (@result $result:ty) => { $result };
    (@body $body:block) => {{ $body; 0 }};
    (@body $body:block $result:ty) => { $body };
}
use exports;
