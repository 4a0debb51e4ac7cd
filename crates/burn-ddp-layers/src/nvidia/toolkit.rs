//! Which of cuBLASLt and cuDNN a process has.

use serde::{Deserialize, Serialize};

use super::{installed_cublas_lt, installed_cudnn};
use crate::family::Libraries;

/// Each library's version, or why it did not load.
#[derive(Clone, Serialize, Deserialize)]
pub struct Toolkit {
    cublas_lt: Result<String, String>,
    cudnn: Result<String, String>,
}

impl Toolkit {
    /// Loads both libraries.
    pub fn here() -> Self {
        Self {
            cublas_lt: installed_cublas_lt().map(|library| library.version()).map_err(Into::into),
            cudnn: installed_cudnn().map(|library| library.version()).map_err(Into::into),
        }
    }

    /// The libraries that `all` processes have.
    pub fn common(all: &[&Self]) -> Libraries {
        Libraries {
            cublas_lt: all.iter().all(|own| own.cublas_lt.is_ok()),
            cudnn: all.iter().all(|own| own.cudnn.is_ok()),
        }
    }

    /// The versions of the libraries that are `used`.
    pub fn describe(&self, used: Libraries) -> String {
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

    /// The libraries that are missing and how to install them, if any is.
    pub fn missing(&self) -> Option<String> {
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
            "{names} ({cause}), so CubeCL's slower kernels serve. Install the system's package, or \
             `pip install {packages}` for CUDA 13"
        ))
    }
}
