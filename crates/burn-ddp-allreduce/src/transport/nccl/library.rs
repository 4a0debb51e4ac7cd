//! Loads NCCL at run time. cudarc's loader never tries `libnccl.so.2`, the only name that runtime
//! packages ship, and panics when it finds nothing, so only its types are used.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use burn_ddp_kernels::c_library::{Find, Loaded};
use cudarc::driver::sys::CUstream;
pub use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];
/// 2.10 brought `ncclAvg` and bf16.
const OLDEST: c_int = 21000;
/// From 2.17 on, NCCL takes its defaults for all that a config of an older version lacks.
const OLDEST_NON_BLOCKING: c_int = 21700;
/// What a call on a non-blocking communicator returns until it has been carried out.
pub const IN_PROGRESS: c_int = 7;

/// `ncclConfig_t`, as of 2.14.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    /// 0 lets another thread abort the communicator at any time.
    pub blocking: c_int,
}

impl Config {
    pub(super) fn non_blocking() -> Self {
        Self { size: size_of::<Self>(), magic: 0xcafe_beef, version: 21400, blocking: 0 }
    }
}

/// A loaded NCCL.
pub struct Library {
    functions: Functions,
    version: c_int,
}

impl std::ops::Deref for Library {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

burn_ddp_kernels::c_functions! {
    required {
        get_version = "ncclGetVersion"(*mut c_int) -> c_int;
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
        send = "ncclSend"(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
        receive = "ncclRecv"(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
    }
    newer {
        last_error = "ncclGetLastError"(ncclComm_t) -> *const c_char;
        init_rank_config = "ncclCommInitRankConfig"(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut Config) -> c_int;
    }
}

impl Library {
    /// The NCCL whose functions `find` locates by name.
    ///
    /// # Safety
    /// Each address must be that of a function with the signature in `nccl.h`, for good.
    pub unsafe fn from_symbols(find: Find) -> Result<Self, String> {
        // SAFETY: the caller vouches for the addresses.
        let functions =
            unsafe { Functions::find(find) }.map_err(|error| format!("could not use NCCL: {error}"))?;
        let mut library = Self { functions, version: 0 };
        let mut version = 0;
        // SAFETY: it writes one integer.
        library.check(unsafe { (library.get_version)(&mut version) })?;
        if version < OLDEST {
            return Err(format!("NCCL's version is {version}, and 2.10 or newer is needed"));
        }
        library.version = version;
        library.functions.init_rank_config.take_if(|_| version < OLDEST_NON_BLOCKING);
        Ok(library)
    }

    pub(super) fn installed() -> Result<&'static Self, String> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        LIBRARY.get_or_init(Self::load).as_ref().map_err(String::clone)
    }

    fn load() -> Result<Self, String> {
        // SAFETY: NCCL's initialisers are harmless.
        let file = unsafe { Loaded::nvidia(&NAMES) }.map_err(|error| {
            format!(
                "could not load {}: {error}. Install NCCL, as `pip install nvidia-nccl-cu13` or PyTorch does, or add \
                 its folder to LD_LIBRARY_PATH",
                NAMES[0]
            )
        })?;
        // SAFETY: these are NCCL's own functions, and it stays loaded.
        unsafe { Self::from_symbols(&|name| file.find(name)) }
    }

    pub(super) fn version(&self) -> String {
        format!("{}.{}.{}", self.version / 10000, self.version % 10000 / 100, self.version % 100)
    }

    pub(super) fn check(&self, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: both return static strings, and the second ignores its argument.
        let (kind, cause) = unsafe {
            let cause = self.last_error.map(|last_error| CStr::from_ptr(last_error(std::ptr::null_mut())));
            (
                CStr::from_ptr((self.error_string)(code)).to_string_lossy(),
                cause.filter(|cause| !cause.is_empty()),
            )
        };
        let cause = cause.map(|cause| format!(" ({})", cause.to_string_lossy().trim())).unwrap_or_default();
        Err(format!("NCCL error {code}: {kind}{cause}"))
    }
}
