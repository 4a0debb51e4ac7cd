//! C libraries that are loaded at run time, such as NCCL, cuDNN and MPI.
#![allow(unsafe_code, reason = "the kernels and the transports call C libraries")]

use std::ffi::{OsStr, c_void};
use std::path::PathBuf;

/// Gives the address of a function by its name.
pub type Find<'a> = &'a dyn Fn(&str) -> Option<*const c_void>;

/// A library that stays loaded, since its threads and handles outlive any one user.
#[derive(Clone, Copy)]
pub struct Loaded(&'static libloading::Library);

impl Loaded {
    /// Loads the first of `names` that the system's loader can. The error is the first name's.
    ///
    /// # Safety
    /// The library's initialisers must be harmless.
    pub unsafe fn first_of(names: &[impl AsRef<OsStr>]) -> Result<Self, String> {
        let mut errors = Vec::new();
        for name in names {
            // SAFETY: the caller vouches for the initialisers.
            match unsafe { libloading::Library::new(name.as_ref()) } {
                Ok(library) => return Ok(Self(Box::leak(Box::new(library)))),
                Err(error) => errors.push(std::error::Error::source(&error).unwrap_or(&error).to_string()),
            }
        }
        Err(errors.into_iter().next().unwrap_or_default())
    }

    /// Loads the first of `names` that is where the system's loader looks, in the CUDA toolkit, or in one of the wheels
    /// that PyTorch installs. The error is the loader's for the first name.
    ///
    /// # Safety
    /// The library's initialisers must be harmless.
    pub unsafe fn nvidia(names: &[&str]) -> Result<Self, String> {
        let load = |folders: &[PathBuf]| {
            let files = names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
            // SAFETY: the caller vouches for the initialisers.
            unsafe { Self::first_of(&Vec::from_iter(files)) }
        };
        let toolkit = std::env::var_os("CUDA_PATH").map_or("/usr/local/cuda".into(), PathBuf::from);
        // Python is started only if it is needed.
        load(&[PathBuf::new(), toolkit.join("lib64")])
            .or_else(|error| load(burn_ddp_common::python::nvidia_folders()).map_err(|_| error))
    }

    /// The address of one of its functions.
    pub fn find(self, name: &str) -> Option<*const c_void> {
        // SAFETY: the symbol is taken as a plain address, and is not called here.
        unsafe { self.0.get::<*const c_void>(name) }.ok().map(|symbol| *symbol)
    }
}

/// Declares `Functions`, a table of a C library's functions. Those under `newer` may be missing.
#[macro_export]
macro_rules! c_functions {
    (
        required { $($field:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)* }
        $(newer { $($new_field:ident = $new_symbol:literal ($($new_argument:ty),*) -> $new_result:ty;)* })?
    ) => {
        /// The library's functions. Enums are plain integers, because a newer version may give a value that
        /// ours would lack.
        #[allow(clippy::type_complexity, reason = "these are the library's signatures")]
        pub struct Functions {
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) -> $result,)*
            $($(pub(super) $new_field: Option<unsafe extern "C" fn($($new_argument),*) -> $new_result>,)*)?
        }

        impl Functions {
            /// # Safety
            /// Each address must be that of a function with the signature in the library's header, and must stay
            /// valid until the process ends.
            #[allow(clippy::missing_transmute_annotations, reason = "the fields have the types")]
            pub(super) unsafe fn find(find: $crate::c_library::Find) -> Result<Self, String> {
                // SAFETY: the caller vouches for the addresses.
                unsafe {
                    Ok(Self {
                        $($field: std::mem::transmute(find($symbol).ok_or(concat!("it has no ", $symbol))?),)*
                        $($($new_field: find($new_symbol).map(|address| std::mem::transmute(address)),)*)?
                    })
                }
            }

            /// Each required function's name, with the types of its result and of its arguments.
            pub fn signatures() -> Vec<(&'static str, Vec<&'static str>)> {
                use std::any::type_name;
                vec![$(($symbol, vec![type_name::<$result>(), $(type_name::<$argument>()),*])),*]
            }
        }
    };
}
