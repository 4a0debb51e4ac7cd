//! Given a GPU's properties in the place of a handle, cuDNN chooses and compiles a graph's kernels for that GPU.
//! `CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr` prints why it does not.

use std::path::{Path, PathBuf};
use std::process::Command;

use burn_ddp_testkit::cuda::calls::Call;
use burn_ddp_testkit::cuda::cudnn::{Attribute, DESCRIPTORS, Descriptor, HANDLE, size_of_type};
use libloading::Library;

use crate::{call, kept_calls, load};

/// A folder that remembers the graphs which have a plan, since cuDNN compiles an attention for half a second.
const PLANNED: &str = "BURN_DDP_TEST_PLANNED";

/// An A100, an RTX 4090 and an H100: the architecture, the multiprocessors, and the most shared memory of a block.
const GPUS: [[usize; 3]; 3] = [[80, 108, 166_912], [89, 128, 101_376], [90, 132, 232_448]];

/// cuDNN loads a kernel that it has compiled through the first four. It needs the others only to exist.
const DRIVER: [(&str, i32); 2] = [
    ("cuLibraryLoadData cuLibraryGetKernel cuKernelGetFunction cuLibraryUnload", 0),
    (
        "cuCtxGetCurrent cuCtxGetLimit cuCtxPopCurrent cuCtxPushCurrent cuDeviceGet cuDeviceGetCount cuDriverGetVersion \
         cuGetErrorName cuGetErrorString cuKernelGetAttribute cuKernelSetAttribute cuLaunchCooperativeKernel \
         cuLaunchKernel cuLaunchKernelEx cuLibraryLoadFromFile cuLinkAddData cuLinkComplete cuLinkCreate cuLinkDestroy \
         cuOccupancyMaxPotentialClusterSize cuStreamGetCtx",
        801,
    ),
];

/// Loads a `libcuda.so.1` of those functions, which cuDNN then finds by that name.
fn load_driver(folder: &Path) {
    let define = |(names, status): (&'static str, i32)| {
        names.split(' ').map(move |name| match name {
            "cuLibraryLoadData" | "cuLibraryGetKernel" | "cuKernelGetFunction" => {
                format!("int {name}(void **made) {{ *made = (void *)1; return {status}; }}\n")
            }
            _ => format!("int {name}() {{ return {status}; }}\n"),
        })
    };
    std::fs::write(folder.join("driver.c"), String::from_iter(DRIVER.into_iter().flat_map(define))).unwrap();
    let flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "driver.c", "-o", "driver.so"];
    assert!(Command::new("cc").args(flags).current_dir(folder).status().unwrap().success());
    load(folder.join("driver.so"));
}

/// Its descriptors are never destroyed, which a test can afford.
#[derive(Clone, Copy)]
struct Cudnn(&'static Library);

impl Cudnn {
    fn create(self, kind: i32) -> usize {
        let Self(library) = self;
        let mut made = 0usize;
        assert_eq!(call!(library.cudnnBackendCreateDescriptor(kind, &raw mut made)), 0);
        made
    }

    /// Each attribute has its name, its type and its values' bits. The error is a status.
    fn make(self, kind: i32, attributes: Vec<(i32, i32, Vec<u64>)>) -> Result<u64, i32> {
        let Self(library) = self;
        let check = |status| if status == 0 { Ok(()) } else { Err(status) };
        let made = self.create(kind);
        for (name, of, values) in attributes {
            let bytes = Vec::from_iter(
                values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(size_of_type(of))),
            );
            check(call!(library.cudnnBackendSetAttribute(made, name, of, values.len(), bytes.as_ptr())))?;
        }
        check(call!(library.cudnnBackendFinalize(made))).map(|()| made as u64)
    }

    /// Makes it as the double's caller did, but without a handle.
    fn replay(self, descriptor: &Descriptor) -> Result<u64, i32> {
        let mut attributes = Vec::new();
        for (name, attribute) in &descriptor.attributes {
            attributes.push(match attribute {
                Attribute::Plain { of: HANDLE, .. } => continue,
                Attribute::Plain { of, values } => (*name, *of, values.clone()),
                Attribute::Parts(parts) => (
                    *name,
                    DESCRIPTORS,
                    parts.iter().map(|part| self.replay(part)).collect::<Result<_, _>>()?,
                ),
            });
        }
        self.make(descriptor.kind, attributes)
    }

    fn get<T>(self, descriptor: u64, name: i32, of: i32, mut values: Vec<T>) -> Vec<T> {
        let Self(library) = self;
        let mut count = 0i64;
        let room = values.len();
        let status = call!(library.cudnnBackendGetAttribute(
            descriptor,
            name,
            of,
            room,
            &raw mut count,
            values.as_mut_ptr()
        ));
        assert_eq!(status, 0, "attribute {name}");
        values.truncate(count as usize);
        values
    }

    fn parts(self, descriptor: u64, name: i32, kind: i32, most: usize) -> Vec<u64> {
        self.get(descriptor, name, DESCRIPTORS, (0..most).map(|_| self.create(kind) as u64).collect())
    }

    fn properties(self, [architecture, multiprocessors, shared_memory]: [usize; 3]) -> u64 {
        let json = serde_json::json!({
            "deviceVer": 10 * architecture, "driverVer": 13000, "deviceName": "a GPU", "cudaDeviceId": 0, "pciDeviceId": 0,
            "multiProcessorCount": multiprocessors, "warpSize": 32, "maxGridSize": [i32::MAX, 65535, 65535],
            "maxBlockSize": [1024, 1024, 64], "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32,
            "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152,
            "maxSharedMemoryPerBlockOptin": shared_memory, "reservedSharedMemoryPerBlock": 1024,
            "oversizedSharedMemoryPerBlock": 0, "l2CacheSize": 40 << 20, "totalGlobalMem": 24u64 << 30,
            "memoryBusWidth": 5120, "smClockRateKHz": 1_500_000, "memClockRateKHz": 1_500_000, "isTccDriver": 0,
            "supportCoopLaunch": 1,
        });
        self.make(38, vec![(2702, 24, json.to_string().bytes().chain([0]).map(u64::from).collect())]).unwrap()
    }

    /// As the layers look for one: in the modes A and then fallback, and without the three unsuitable numerical notes.
    fn has_plan(self, graph: u64, gpu: [usize; 3]) -> bool {
        let properties = self.properties(gpu);
        let part = |name, descriptor| (name, DESCRIPTORS, vec![descriptor]);
        let heuristic =
            |mode| self.make(4, vec![part(201, graph), (200, 8, vec![mode]), part(204, properties)]).ok();
        let mut configs =
            [3, 2].into_iter().filter_map(heuristic).flat_map(|heuristic| self.parts(heuristic, 202, 3, 64));
        configs.any(|config| {
            let notes = self.get(self.parts(config, 300, 2, 1)[0], 1303, 11, vec![0i32; 32]);
            !notes.iter().any(|note| [1, 2, 4].contains(note))
                && self.make(5, vec![part(401, config), part(407, properties)]).is_ok()
        })
    }
}

#[test]
#[ignore = "needs NVIDIA's libraries, a C compiler, and the other tests' calls"]
fn cudnn_builds_a_plan_for_every_graph() {
    let scratch = tempfile::tempdir().unwrap();
    load_driver(scratch.path());
    let library = load("libcudnn.so.9");
    let version = call!(library.cudnnGetVersion(0));
    let planned = std::env::var_os(PLANNED).map_or(scratch.path().into(), PathBuf::from);
    std::fs::create_dir_all(&planned).unwrap();
    let cudnn = Cudnn(library);

    let mut graphs = Vec::new();
    for (file, call) in kept_calls() {
        match call {
            Call::Graph(graph) => graphs.push((file, graph)),
            Call::Pack(pack) => assert_eq!(cudnn.replay(&pack).err(), None, "{}", file.display()),
            Call::Matmul(_) => {}
        }
    }
    assert!(!graphs.is_empty(), "no graph was kept");
    let judge = |gpu: [usize; 3]| {
        let fails = |(file, graph): &(PathBuf, Descriptor)| {
            let mark = planned.join(format!("{}-{version}-{}", file.file_stem()?.display(), gpu[0]));
            if mark.exists() || cudnn.replay(graph).is_ok_and(|graph| cudnn.has_plan(graph, gpu)) {
                std::fs::write(mark, "").unwrap();
                return None;
            }
            Some(format!("{} on sm_{}", file.display(), gpu[0]))
        };
        Vec::from_iter(graphs.iter().filter_map(fails))
    };
    let failures = std::thread::scope(|scope| {
        GPUS.map(|gpu| scope.spawn(move || judge(gpu))).map(|thread| thread.join().unwrap())
    });
    assert!(failures.concat().is_empty(), "no plan for:\n{}", failures.concat().join("\n"));
    println!("cuDNN {version} has plans for {} distinct graphs", graphs.len());
}
