//! NVIDIA's own libraries judge what the doubles have been asked. That needs no GPU, and proves no values.
//!
//! Run the other tests with `BURN_DDP_TEST_CALLS` set to a folder, and then these with the libraries on
//! `LD_LIBRARY_PATH`.
#![allow(unsafe_code, reason = "it calls C libraries")]

mod cublas_lt;
mod cudnn;

use std::ffi::OsStr;
use std::path::PathBuf;

use burn_ddp_testkit::cuda::calls::{Call, FOLDER};
use libloading::Library;

/// Each with its file.
fn kept_calls() -> Vec<(PathBuf, Call)> {
    let folder = PathBuf::from(std::env::var_os(FOLDER).expect("a folder of calls is named"));
    let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let read = |file: PathBuf| (file.clone(), serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap());
    files.filter(|file| file.extension() == Some("json".as_ref())).map(read).collect()
}

fn load(name: impl AsRef<OsStr>) -> &'static Library {
    // SAFETY: these libraries have harmless initialisers.
    Box::leak(Box::new(unsafe { Library::new(name.as_ref()) }.unwrap()))
}

/// `call!(library.name(arguments))` gives the status. Integers and pointers all travel as `usize`.
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr),*)) => {{
        let arguments = [$($argument as usize),*];
        // SAFETY: each use gives the arguments in NVIDIA's header.
        unsafe { $crate::call_by_name($library, stringify!($name), &arguments) }
    }};
}
use call;

/// # Safety
/// The function must take these arguments, each an integer or a pointer.
unsafe fn call_by_name(library: &Library, name: &str, arguments: &[usize]) -> i32 {
    #[rustfmt::skip]
    type Function = unsafe extern "C" fn(
        usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize,
    ) -> i32;
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p] =
        std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    // SAFETY: on Linux a C function ignores further arguments.
    unsafe { library.get::<Function>(name).unwrap()(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p) }
}
