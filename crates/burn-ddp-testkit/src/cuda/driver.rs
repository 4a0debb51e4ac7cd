//! The recorder's CUDA driver. It has eight GPUs, which are H100s unless `BURN_DDP_RECORDED_ARCH` is 80.
//!
//! Device memory does not exist, and reads as zeros. Only a deferred step's verdict is made up, to go ahead.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crate::cuda::recording::{self, note};

/// CubeCL's calibration launches ever more kernels until they take over 20 ms. Autotune's winner is then whichever
/// has the fewest launches, and on a tie the first.
const MILLISECONDS_A_LAUNCH: f32 = 25.0;
const ALIGNMENT: usize = 512;

static LAUNCHES: AtomicU64 = AtomicU64::new(0);
static NEXT_ADDRESS: AtomicUsize = AtomicUsize::new(1 << 44);
/// Where the last verdict is, until it is read.
static VERDICT: Mutex<Option<usize>> = Mutex::new(None);

struct Module {
    ptx: Vec<u8>,
}

/// The launches before its last recording.
#[derive(Default)]
struct Event(AtomicU64);

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Copy2d {
    source: [usize; 7],
    target_start: [usize; 3],
    target_host: usize,
    target_device: [usize; 2],
    target_pitch: usize,
    width: usize,
    height: usize,
}

fn is_ampere() -> bool {
    std::env::var("BURN_DDP_RECORDED_ARCH").as_deref() == Ok("80")
}

/// By its number in `CUdevice_attribute`.
fn attribute(which: c_int) -> c_int {
    match which {
        1..=3 => 1024,
        4 => 64,
        5 => c_int::MAX,
        6 | 7 => 65535,
        10 => 32,
        16 => {
            if is_ampere() {
                108
            } else {
                132
            }
        }
        75 => {
            if is_ampere() {
                8
            } else {
                9
            }
        }
        97 => {
            if is_ampere() {
                166_912
            } else {
                232_448
            }
        }
        115 => 1,
        _ => 0,
    }
}

fn write_text(text: &str, target: *mut u8, room: c_int) {
    assert!(text.len() < room as usize);
    // SAFETY: the caller vouches for `room` bytes.
    unsafe { target.copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
}

fn allocate(address: &mut usize, bytes: usize) {
    note(format_args!("allocate {bytes}"));
    *address = NEXT_ADDRESS.fetch_add(bytes.next_multiple_of(ALIGNMENT), Relaxed);
}

fn allocate_on_host(address: &mut *mut u8, bytes: usize) {
    note(format_args!("allocate {bytes}"));
    let layout = std::alloc::Layout::from_size_align(bytes.max(1), ALIGNMENT).expect("it is a possible size");
    // SAFETY: the size is not zero. The memory is never freed, which a test can afford.
    *address = unsafe { std::alloc::alloc(layout) };
}

fn read(target: *mut u8, source: usize, bytes: usize) {
    /// It goes ahead, at a scale of 1, for a weight of 1.
    const GOES: [f32; 3] = [1.0; 3];
    note(format_args!("copy {bytes}"));
    let is_verdict = VERDICT.lock().unwrap().take_if(|address| *address == source).is_some();
    // SAFETY: the caller vouches for `bytes`.
    unsafe {
        target.write_bytes(0, bytes);
        if is_verdict {
            target.copy_from(GOES.as_ptr().cast(), bytes.min(size_of_val(&GOES)));
        }
    }
}

crate::cuda::exports! {
    fn cuInit(_: c_uint) {}
    fn cuDriverGetVersion(version: &mut c_int) { *version = 13000; }
    fn cuGetErrorName(_: c_int, name: &mut *const c_char) { *name = c"the recorder failed".as_ptr(); }
    fn cuGetErrorString(_: c_int, text: &mut *const c_char) { *text = c"the recorder failed".as_ptr(); }

    fn cuDeviceGetCount(count: &mut c_int) { *count = 8; }
    fn cuDeviceGet(device: &mut c_int, index: c_int) { *device = index; }
    fn cuDeviceGetAttribute(value: &mut c_int, which: c_int, _: c_int) { *value = attribute(which); }
    fn cuDeviceGetName(name: *mut u8, room: c_int, _: c_int) {
        write_text(if is_ampere() { "A100 on the recorder" } else { "H100 on the recorder" }, name, room);
    }
    fn cuDeviceGetPCIBusId(id: *mut u8, room: c_int, device: c_int) { write_text(&format!("ffff:0{device}:00.0"), id, room); }
    fn cuDeviceGetUuid(id: &mut [u8; 16], device: c_int) { *id = [device as u8; 16]; }
    fn cuDeviceGetUuid_v2(id: &mut [u8; 16], device: c_int) { *id = [device as u8; 16]; }
    fn cuDeviceTotalMem_v2(bytes: &mut usize, _: c_int) { *bytes = 80 << 30; }

    fn cuDevicePrimaryCtxRetain(context: &mut usize, _: c_int) { *context = 1; }
    fn cuDevicePrimaryCtxRelease_v2(_: c_int) {}
    fn cuCtxGetCurrent(context: &mut usize) { *context = 1; }
    fn cuCtxSetCurrent(_: usize) {}
    fn cuCtxSynchronize() { note(format_args!("wait")); }

    fn cuStreamCreate(stream: &mut usize, _: c_uint) { *stream = 1; }
    fn cuStreamDestroy_v2(_: usize) {}
    fn cuStreamWaitEvent(_: usize, _: &Event, _: c_uint) {}
    fn cuStreamSynchronize(_: usize) { note(format_args!("wait")); }

    fn cuThreadExchangeStreamCaptureMode(_: &mut c_int) {}
    fn cuStreamBeginCapture_v2(_: usize, _: c_int) {}
    fn cuStreamEndCapture(_: usize, graph: &mut usize) { *graph = 1; }
    fn cuGraphGetNodes(_: usize, _: usize, count: &mut usize) { *count = 0; }
    fn cuGraphInstantiateWithFlags(executable: &mut usize, _: usize, _: u64) { *executable = 1; }
    fn cuGraphUpload(_: usize, _: usize) {}
    fn cuGraphLaunch(_: usize, _: usize) { note(format_args!("library cuGraphLaunch")); }
    fn cuGraphDestroy(_: usize) {}
    fn cuGraphExecDestroy(_: usize) {}

    fn cuEventCreate(event: &mut *mut Event, _: c_uint) { *event = Box::into_raw(Box::default()); }
    fn cuEventDestroy_v2(_: Box<Event>) {}
    fn cuEventRecord(event: &Event, _: usize) { event.0.store(LAUNCHES.load(Relaxed), Relaxed); }
    fn cuEventQuery(_: &Event) {}
    fn cuEventSynchronize(_: &Event) { note(format_args!("wait")); }
    fn cuEventElapsedTime_v2(milliseconds: &mut f32, start: &Event, end: &Event) {
        let launches = end.0.load(Relaxed).saturating_sub(start.0.load(Relaxed));
        *milliseconds = MILLISECONDS_A_LAUNCH * launches.max(1) as f32;
    }

    fn cuMemAlloc_v2(address: &mut usize, bytes: usize) { allocate(address, bytes); }
    fn cuMemAllocAsync(address: &mut usize, bytes: usize, _: usize) { allocate(address, bytes); }
    fn cuMemAllocHost_v2(address: &mut *mut u8, bytes: usize) { allocate_on_host(address, bytes); }
    fn cuMemFree_v2(_: usize) {}
    fn cuMemFreeAsync(_: usize, _: usize) {}
    fn cuMemFreeHost(_: usize) {}
    fn cuMemcpyHtoDAsync_v2(_: usize, _: usize, bytes: usize, _: usize) { note(format_args!("copy {bytes}")); }
    fn cuMemcpyDtoDAsync_v2(_: usize, _: usize, bytes: usize, _: usize) { note(format_args!("copy {bytes}")); }
    fn cuMemcpyDtoHAsync_v2(target: *mut u8, source: usize, bytes: usize, _: usize) { read(target, source, bytes); }
    fn cuMemcpy2DAsync_v2(copy: &Copy2d, _: usize) {
        match copy.target_host {
            0 => note(format_args!("copy {}", copy.width * copy.height)),
            host => read(host as *mut u8, 0, copy.target_pitch * (copy.height - 1) + copy.width),
        }
    }

    fn cuModuleLoadData(module: &mut *mut Module, ptx: *const c_char) {
        // SAFETY: CubeCL gives PTX, which is a C string.
        *module = Box::into_raw(Box::new(Module { ptx: unsafe { CStr::from_ptr(ptx) }.to_bytes().into() }));
    }
    fn cuModuleGetFunction(function: &mut *mut String, module: &Module, kernel: *const c_char) {
        let mut hasher = DefaultHasher::new();
        module.ptx.hash(&mut hasher);
        // SAFETY: it is a C string.
        let name = format!("{}-{:016x}", unsafe { CStr::from_ptr(kernel) }.to_string_lossy(), hasher.finish());
        recording::keep_module(&name, &module.ptx);
        *function = Box::into_raw(Box::new(name));
    }
    fn cuFuncSetAttribute(_: usize, _: c_int, _: c_int) {}
    fn cuLaunchKernel(
        module: &String, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: usize,
        arguments: *const *const usize, _: *const c_void,
    ) {
        LAUNCHES.fetch_add(1, Relaxed);
        note(format_args!("launch {module}"));
        if module.starts_with("reach_verdict") || module.starts_with("seal_verdict") {
            // SAFETY: those kernels' second argument is the verdict's buffer.
            *VERDICT.lock().unwrap() = Some(unsafe { **arguments.add(1) });
        }
    }
}
