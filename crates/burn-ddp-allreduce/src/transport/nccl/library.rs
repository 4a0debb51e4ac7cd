//! Loads NCCL at run time. cudarc's loader never tries `libnccl.so.2`, the only name that runtime
//! packages ship, and panics when it finds nothing, so only its types are used.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];
/// 2.10 brought `ncclAvg` and bf16.
const OLDEST: c_int = 21000;

macro_rules! library {
    ($($field:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)*) => {
        /// Results are plain integers, because a newer NCCL may return a code that an enum lacks.
        pub(super) struct Library {
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) -> $result,)*
            _library: libloading::Library,
        }

        impl Library {
            fn open(name: &str) -> Result<Self, libloading::Error> {
                // SAFETY: NCCL's initialisers are harmless, the signatures are those of `nccl.h`,
                // and the pointers are stored beside the library that they point into.
                unsafe {
                    let library = libloading::Library::new(name)?;
                    Ok(Self { $($field: *library.get($symbol)?,)* _library: library })
                }
            }
        }
    };
}

library! {
    version = "ncclGetVersion"(*mut c_int) -> c_int;
    error_string = "ncclGetErrorString"(c_int) -> *const c_char;
    unique_id = "ncclGetUniqueId"(*mut ncclUniqueId) -> c_int;
    init_rank = "ncclCommInitRank"(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> c_int;
    async_error = "ncclCommGetAsyncError"(ncclComm_t, *mut c_int) -> c_int;
    abort = "ncclCommAbort"(ncclComm_t) -> c_int;
    destroy = "ncclCommDestroy"(ncclComm_t) -> c_int;
    group_start = "ncclGroupStart"() -> c_int;
    group_end = "ncclGroupEnd"() -> c_int;
    all_reduce = "ncclAllReduce"(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int;
    reduce = "ncclReduce"(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, c_int, ncclComm_t, CUstream) -> c_int;
    reduce_scatter = "ncclReduceScatter"(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int;
    all_gather = "ncclAllGather"(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, CUstream) -> c_int;
    broadcast = "ncclBroadcast"(*const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
}

impl Library {
    /// The process's NCCL, which is never unloaded: its threads outlive a communicator.
    pub(super) fn get() -> Result<&'static Self, String> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        LIBRARY.get_or_init(Self::load).as_ref().map_err(String::clone)
    }

    fn load() -> Result<Self, String> {
        let library = Self::open(NAMES[0]).or_else(|first| Self::open(NAMES[1]).map_err(|_| first));
        let library = library.map_err(|error| {
            format!(
                "could not load {}: {error}. Install NCCL, or add its folder to LD_LIBRARY_PATH",
                NAMES[0]
            )
        })?;
        let mut version = 0;
        // SAFETY: it writes one integer.
        library.check(unsafe { (library.version)(&mut version) })?;
        if version < OLDEST {
            return Err(format!("NCCL's version is {version}, and 2.10 or newer is needed"));
        }
        Ok(library)
    }

    pub(super) fn check(&self, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any code.
        let text = unsafe { CStr::from_ptr((self.error_string)(code)) }.to_string_lossy();
        Err(format!("NCCL error {code}: {text}"))
    }
}
