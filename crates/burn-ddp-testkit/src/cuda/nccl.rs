//! The recorder's NCCL, whose collectives move nothing. They ignore their arguments, as C lets them.

use std::ffi::{c_char, c_int};

use crate::cuda::recording::note;

crate::cuda::exports! {
    fn ncclGetVersion(version: &mut c_int) { *version = 22809; }
    fn ncclGetErrorString(_: c_int) -> *const c_char { c"the recorder failed".as_ptr() }
    fn ncclGetUniqueId() {}
    fn ncclCommInitRank() {}
    fn ncclCommInitRankConfig() {}
    fn ncclCommGetAsyncError(_: usize, code: &mut c_int) { *code = 0; }
    fn ncclCommAbort() {}
    fn ncclCommDestroy() {}
    fn ncclGroupStart() {}
    fn ncclGroupEnd() {}
    fn ncclAllReduce() { note(format_args!("collective")); }
    fn ncclReduce() { note(format_args!("collective")); }
    fn ncclReduceScatter() { note(format_args!("collective")); }
    fn ncclAllGather() { note(format_args!("collective")); }
    fn ncclBroadcast() { note(format_args!("collective")); }
    fn ncclSend() { note(format_args!("collective")); }
    fn ncclRecv() { note(format_args!("collective")); }
}
