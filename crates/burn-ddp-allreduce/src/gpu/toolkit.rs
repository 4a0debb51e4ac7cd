//! What of NVIDIA's software a rank has, beside the driver and NCCL.

use std::path::PathBuf;

use burn_ddp_layers::nvidia::{installed_cublas_lt, installed_cudnn};
use burn_ddp_layers::trial::Libraries;
use serde::{Deserialize, Serialize};

/// Where CubeCL looks for the CUDA toolkit, unless `CUDA_PATH` is set.
const USUAL_FOLDERS: [&str; 4] = ["/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda", "/usr"];

/// Each library's version, or why it did not load.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Toolkit {
    cublas_lt: Result<String, String>,
    cudnn: Result<String, String>,
}

impl Toolkit {
    pub(super) fn here() -> Self {
        Self {
            cublas_lt: installed_cublas_lt().map(|library| library.version()).map_err(Into::into),
            cudnn: installed_cudnn().map(|library| library.version()).map_err(Into::into),
        }
    }

    /// The libraries that every rank has.
    pub(super) fn common(all: &[&Self]) -> Libraries {
        Libraries {
            cublas_lt: all.iter().all(|own| own.cublas_lt.is_ok()),
            cudnn: all.iter().all(|own| own.cudnn.is_ok()),
        }
    }

    /// The versions of the libraries that are `used`.
    pub(super) fn describe(&self, used: Libraries) -> String {
        let one = |name, version: &Result<String, String>, is_used| match version {
            Ok(version) if is_used => format!("{name} {version}"),
            _ => format!("no {name}"),
        };
        format!(
            "{}, {}",
            one("cuBLASLt", &self.cublas_lt, used.cublas_lt),
            one("cuDNN", &self.cudnn, used.cudnn)
        )
    }

    /// One line on what `rank` should install, if anything.
    pub(super) fn lack(&self, rank: usize) -> Option<String> {
        let all = [
            ("cuBLASLt", "nvidia-cublas", &self.cublas_lt),
            ("cuDNN 9", "nvidia-cudnn-cu13 nvidia-cuda-nvrtc", &self.cudnn),
        ];
        let missing: Vec<_> = all
            .iter()
            .filter_map(|(name, package, version)| Some((*name, *package, version.as_ref().err()?)))
            .collect();
        let (_, _, cause) = missing.first()?;
        let names = Vec::from_iter(missing.iter().map(|(name, ..)| *name)).join(" and ");
        let packages = Vec::from_iter(missing.iter().map(|(_, package, _)| *package)).join(" ");
        Some(format!(
            "rank {rank} lacks {names} ({cause}), so CubeCL's slower kernels serve. Install the system's package, or \
             `pip install {packages}` for CUDA 13"
        ))
    }
}

/// CubeCL links `libdevice` into each kernel that calls `exp`, `log` or `tanh`, as it compiles that kernel.
pub(super) fn lack_of_libdevice(rank: usize) -> Option<String> {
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
