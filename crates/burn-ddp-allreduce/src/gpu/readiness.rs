//! Readies a rank's GPU before its first use: the kernel cache, warnings of what is missing, and the start hooks.

use std::path::PathBuf;

use burn_ddp_launch::internal::{Cores, GpuChoice, say};

use super::{Gpus, Model};
use crate::context::Setup;
use crate::merge::First;
use crate::transport::Equipment;
use crate::{GroupConfig, GroupError, Hardware};

/// Where CubeCL looks for the CUDA toolkit, unless `CUDA_PATH` is set.
const USUAL_FOLDERS: [&str; 4] = ["/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda", "/usr"];

/// Lets a crate that builds on this one take part in [`GroupConfig::init`]. It submits its hook with `inventory`,
/// because programs call `init` directly, before any code of that crate has run.
pub struct StartHook {
    /// Runs as `init` begins, in every process.
    pub on_entry: fn(),
    /// Runs on every rank of a job that has a GPU, before any rank has opened its GPU. Collective.
    pub before_gpus_open: fn(&Setup, Option<&OwnGpu>, &mut Equipment) -> Result<(), GroupError>,
}
inventory::collect!(StartHook);

/// This rank's GPU.
#[allow(missing_docs)]
pub struct OwnGpu {
    pub hardware: Hardware,
    pub index: usize,
    pub model: Model,
    pub lacks_libdevice: bool,
    pub cores: Cores,
    /// CubeCL's cache folder.
    pub cache_folder: PathBuf,
}

/// Collective. A rank on the CPU has no `gpu`, and its build may have none either.
pub(crate) fn prepare(
    setup: &Setup,
    config: &GroupConfig,
    gpu: Option<(&dyn Gpus, GpuChoice)>,
    cores: Cores,
    equipment: &mut Equipment,
) -> Result<(), GroupError> {
    let rank = setup.rank();
    let mut own = None;
    let mut problems = Vec::new();
    if let Some((gpus, GpuChoice { index, .. })) = gpu {
        let model = gpus.model(index).map_err(|error| setup.abort(error))?;
        equipment.driver = Some(model.to_string());
        equipment.gpu_bytes = model.memory;
        let cache_folder = gpus.set_kernel_cache(config.kernel_cache, &model);
        if gpus.is_real() {
            let hardware = config.hardware;
            let libdevice = if hardware == Hardware::Cuda { lack_of_libdevice(rank) } else { None };
            let lacks_libdevice = libdevice.is_some();
            let software = model.is_software.then(|| software_warning(rank, &model));
            problems.extend([software, cores.shortage(rank), libdevice].map(|problem| problem.map(First)));
            equipment.is_software = model.is_software;
            own = Some(OwnGpu { hardware, index, model, lacks_libdevice, cores, cache_folder });
        }
    }
    // Each kind of problem is reported for the first rank that has it.
    let problems = setup.context.post_merge("the GPUs' problems".into(), &problems, setup.limit)?.wait()?;
    equipment.problems.extend(problems.into_iter().flatten().map(|First(problem)| problem));
    equipment.problems.iter().for_each(say::warn_for_job);
    inventory::iter::<StartHook>()
        .try_for_each(|hook| (hook.before_gpus_open)(setup, own.as_ref(), equipment))
}

fn software_warning(rank: usize, Model { name, .. }: &Model) -> String {
    format!(
        "rank {rank} has no GPU but {name}, which computes on the CPU and is far slower than `--device cpu`: install \
         the GPU's Vulkan driver"
    )
}

/// CubeCL links `libdevice` into each kernel that calls `exp`, `log` or `tanh`, as it compiles that kernel.
fn lack_of_libdevice(rank: usize) -> Option<String> {
    let folders = match std::env::var_os("CUDA_PATH") {
        Some(folder) => vec![PathBuf::from(folder)],
        None => USUAL_FOLDERS.map(PathBuf::from).into(),
    };
    let is_there = folders.iter().any(|folder| folder.join("nvvm/libdevice/libdevice.10.bc").is_file());
    (!is_there).then(|| {
        format!(
            "rank {rank} has no nvvm/libdevice/libdevice.10.bc under {}, so a softmax, or any other `exp`, `log` or \
             `tanh`, will fail. Install the CUDA toolkit or `pip install nvidia-nvvm`, and set CUDA_PATH to the \
             folder that holds `nvvm`",
            folders[0].display()
        )
    })
}
