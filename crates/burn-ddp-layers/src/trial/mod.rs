//! The trial that decides which kernels a kind of GPU gets by default.
//!
//! Each family is compared with Burn's operations in a process of its own, which can crash or hang without harm.
//! [`Trial`] starts and watches those processes, and [`serve_if_asked`] is what they run.
//!
//! Those processes are the program itself, started again. So users add one dependency, and ship one file.

mod cache;
mod cases;
mod judge;
mod processes;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{PoisonError, RwLock};
use std::time::Duration;

use burn::tensor::Device;
use serde::{Deserialize, Serialize};

pub use self::judge::{Method, serve_if_asked};
pub use crate::family::Family;
use crate::family::Finding;

/// Which of NVIDIA's libraries the layers may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Libraries {
    pub cublas_lt: bool,
    pub cudnn: bool,
}

#[allow(missing_docs)]
impl Libraries {
    pub const BOTH: Self = Self { cublas_lt: true, cudnn: true };
    pub const NONE: Self = Self { cublas_lt: false, cudnn: false };

    /// The families that have kernels with these libraries. Those whose trial takes longest come first.
    pub fn families(self) -> Vec<Family> {
        use Family::*;
        let all = [Convolution, Products, Attention, Losses, BatchNorm, Norms, Activations];
        all.into_iter().filter(|family| self.cudnn || *family != Convolution).collect()
    }
}

/// A finding, with what went wrong if anything did.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Report {
    pub finding: Finding,
    pub detail: Option<String>,
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let choice = if self.finding.has_passed() { "fused" } else { "Burn's operations" };
        write!(f, "{choice}: {}", self.finding)?;
        self.detail.as_ref().map_or(Ok(()), |detail| write!(f, " ({detail})"))
    }
}

/// One for each family that was tried.
pub type Reports = BTreeMap<Family, Report>;

/// The trial of one GPU.
pub struct Trial<'a> {
    /// Gives a program that calls [`serve_if_asked`].
    pub program: &'a dyn Fn() -> std::io::Result<Command>,
    /// The GPU's index.
    pub gpu: usize,
    /// Those that the kernels will use.
    pub libraries: Libraries,
    /// The GPU's model, and the versions of its driver and libraries. Equal setups share their reports.
    pub setup: String,
    /// Where reports are kept.
    pub folder: PathBuf,
    /// How many processes may compile their kernels at once.
    pub at_once: usize,
    /// How long a process may take to compile and check, and again to be timed.
    pub limit: Duration,
    /// Shows a line of progress.
    pub say: &'a dyn Fn(String),
}

impl Trial<'_> {
    /// Tries those of `families` that have no report yet.
    pub fn run(&self, families: &[Family]) -> Reports {
        let mut cache = cache::Cache::open(&self.folder, &self.setup);
        let open: Vec<_> = families.iter().copied().filter(|family| !cache.is_settled(*family)).collect();
        if !open.is_empty() {
            (self.say)(format!(
                "trying the fused kernels on {}, which takes a few minutes and is done once. BURN_DDP_LAYERS=burn \
                 or =fused skips it",
                self.setup
            ));
        }
        let mut done = 0;
        for wave in open.chunks(self.at_once.max(1)) {
            processes::run(self, wave, |family, report| {
                done += 1;
                (self.say)(format!("[{done}/{}] {family}: {report}", open.len()));
                if let Err(error) = cache.add(family, report) {
                    (self.say)(format!("could not keep that in {}: {error}", self.folder.display()));
                }
            });
        }
        cache.reports(families)
    }
}

/// The worst report on each family that all have tried.
pub fn worst(all: impl IntoIterator<Item = Reports>) -> Reports {
    let both = |first: Reports, mut second: Reports| {
        first
            .into_iter()
            .filter_map(|(family, own)| Some((family, own.min(second.remove(&family)?))))
            .collect()
    };
    all.into_iter().reduce(both).unwrap_or_default()
}

static ADOPTED: RwLock<Option<(Libraries, Reports)>> = RwLock::new(None);

/// Makes the families that have passed this process's default.
pub fn adopt(libraries: Libraries, reports: Reports) {
    *ADOPTED.write().unwrap_or_else(PoisonError::into_inner) = Some((libraries, reports));
}

/// `None` if the family has not been tried. One that lacks its library needs no trial, and has no finding.
pub(crate) fn adopted(family: Family, device: &Device) -> Option<(Libraries, Option<Finding>)> {
    let adopted = ADOPTED.read().unwrap_or_else(PoisonError::into_inner);
    let (libraries, reports) = adopted.as_ref().filter(|_| burn_ddp_kernels::has_cube_kernels(device))?;
    match reports.get(&family) {
        Some(report) => Some((*libraries, Some(report.finding))),
        None => (!libraries.families().contains(&family)).then_some((*libraries, None)),
    }
}
