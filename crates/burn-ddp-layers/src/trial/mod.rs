//! The trial that decides which kernels a kind of GPU gets by default.
//!
//! Each family is compared with Burn's operations in a process of its own, which can crash or hang without harm.
//! [`Trial`] starts and watches those processes, and [`serve_if_asked`] is what they run.
//!
//! Those processes are the program itself, started again. So users add one dependency, and ship one file.

mod cache;
mod case;
mod cases;
mod compare;
mod judge;
mod processes;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{PoisonError, RwLock};
use std::time::Duration;

use burn::tensor::{DType, Device};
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
        let all =
            [FusedAttention, Attention, Losses, Convolution, Products, BatchNorm, Norms, Activations, Step];
        all.into_iter()
            .filter(|family| self.cudnn || !matches!(family, Convolution | FusedAttention))
            .collect()
    }
}

/// The dtypes that the kernels take.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Float {
    F32,
    Bf16,
    F16,
}

impl Float {
    const ALL: [Self; 3] = [Self::F32, Self::Bf16, Self::F16];

    fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }
}

/// What is judged as one: a family's kernels for one dtype.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Subject {
    pub family: Family,
    pub float: Float,
}

impl Subject {
    /// A family in each dtype that it has kernels for.
    pub fn all_of(family: Family) -> impl Iterator<Item = Self> {
        let floats = Float::ALL
            .into_iter()
            .filter(move |float| family != Family::FusedAttention || *float != Float::F32);
        floats.map(move |float| Self { family, float })
    }
}

/// A finding, with what went wrong if anything did.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Report {
    pub finding: Finding,
    pub detail: Option<String>,
}

impl Report {
    const AGREED: Self = Self { finding: Finding::Agreed, detail: None };

    fn failed(finding: Finding, detail: String) -> Self {
        Self { finding, detail: Some(detail) }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.finding)?;
        self.detail.as_ref().map_or(Ok(()), |detail| write!(f, " ({detail})"))
    }
}

/// A subject has none if the GPU lacks its dtype.
pub type Reports = BTreeMap<Subject, Report>;

/// A line for each family's dtypes that have one finding, with the first one's report.
pub fn summarize(reports: &Reports) -> Vec<(Finding, String)> {
    let all = Vec::from_iter(reports);
    let alike = all
        .chunk_by(|first, second| first.0.family == second.0.family && first.1.finding == second.1.finding);
    let line = |run: &[(&Subject, &Report)]| {
        let (subject, report) = run[0];
        let dtypes = Vec::from_iter(run.iter().map(|(subject, _)| subject.float.dtype().name())).join(", ");
        (report.finding, format!("{} in {dtypes}: {report}", subject.family))
    };
    alike.map(line).collect()
}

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
    /// How many processes may run at once.
    pub at_once: usize,
    /// How long the program may take to reach [`serve_if_asked`].
    pub start_limit: Duration,
    /// How long a process may take to open the GPU, and again for each dtype.
    pub limit: Duration,
    /// Shows a line of progress.
    pub say: &'a dyn Fn(String),
}

impl Trial<'_> {
    /// Tries those of `families` that have no report yet. Each report is kept as soon as it is known.
    pub fn run(&self, families: &[Family]) -> Reports {
        let mut cache = cache::Cache::open(&self.folder, &self.setup);
        let subjects = Vec::from_iter(families.iter().copied().flat_map(Subject::all_of));
        let open = Vec::from_iter(subjects.iter().copied().filter(|subject| !cache.is_settled(*subject)));
        if !open.is_empty() {
            (self.say)(format!(
                "trying the fused kernels on {}, which is done once. BURN_DDP_LAYERS=burn or =fused skips it",
                self.setup
            ));
        }
        let mut done = 0;
        processes::run(self, &open, |subject, report| {
            done += 1;
            if let Some(report) = report.as_ref().filter(|report| report.finding != Finding::Untried) {
                let dtype = subject.float.dtype();
                (self.say)(format!(
                    "[{done}/{}] {} in {}: {report}",
                    open.len(),
                    subject.family,
                    dtype.name()
                ));
            }
            if let Err(error) = cache.add(subject, report) {
                (self.say)(format!("could not keep that in {}: {error}", self.folder.display()));
            }
        });
        cache.reports(&subjects)
    }
}

/// The worst report on each subject that all have tried.
pub fn worst(all: impl IntoIterator<Item = Reports>) -> Reports {
    let both = |first: Reports, mut second: Reports| {
        first
            .into_iter()
            .filter_map(|(subject, own)| Some((subject, own.min(second.remove(&subject)?))))
            .collect()
    };
    all.into_iter().reduce(both).unwrap_or_default()
}

static ADOPTED: RwLock<Option<(Libraries, Reports)>> = RwLock::new(None);

/// Makes the subjects that have passed this process's default.
pub fn adopt(libraries: Libraries, reports: Reports) {
    *ADOPTED.write().unwrap_or_else(PoisonError::into_inner) = Some((libraries, reports));
}

/// `None` if the family has not been tried in that dtype. One that lacks its library needs no trial, and has no finding.
pub(crate) fn adopted(family: Family, device: &Device, dtype: DType) -> Option<(Libraries, Option<Finding>)> {
    let adopted = ADOPTED.read().unwrap_or_else(PoisonError::into_inner);
    let (libraries, reports) = adopted.as_ref().filter(|_| burn_ddp_kernels::has_cube_kernels(device))?;
    let float = Float::ALL.into_iter().find(|float| float.dtype() == dtype)?;
    match reports.get(&Subject { family, float }) {
        Some(report) => Some((*libraries, Some(report.finding))),
        None => (!libraries.families().contains(&family)).then_some((*libraries, None)),
    }
}

/// What the step's own kernels got wrong in their trial, if anything.
pub(crate) fn wrong_step() -> Option<String> {
    let adopted = ADOPTED.read().unwrap_or_else(PoisonError::into_inner);
    let mut reports = adopted.as_ref()?.1.iter();
    let (subject, report) = reports
        .find(|(subject, report)| subject.family == Family::Step && report.finding == Finding::Wrong)?;
    Some(format!("{} in {}: {report}", subject.family, subject.float.dtype().name()))
}
