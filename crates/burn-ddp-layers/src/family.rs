//! The families of kernels that a GPU's trial judges, what it can find, and the findings that this process goes by.
#![cfg_attr(not(feature = "cube"), allow(dead_code, reason = "only a GPU has a trial"))]

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{PoisonError, RwLock};

use burn::tensor::{DType, Device};
use serde::{Deserialize, Serialize};

/// Layers whose kernels are tried, and turned on, together.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display,
)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    /// Convolutions.
    #[display("convolution")]
    Convolution,
    /// Linear layers.
    #[display("linear layers")]
    Products,
    /// Our own attention.
    #[display("attention")]
    Attention,
    /// cuDNN's attention, in half precision.
    #[display("cuDNN's attention")]
    FusedAttention,
    /// Cross-entropy and embeddings.
    #[display("losses and embeddings")]
    Losses,
    /// Batch norm, the identity shortcut and global average pooling.
    #[display("batch norm")]
    BatchNorm,
    /// Layer norm, RMS norm and group norm.
    #[display("layer, RMS and group norm")]
    Norms,
    /// GELU, SwiGLU's gate, dropout and rotary positions.
    #[display("activations, dropout and rotary positions")]
    Activations,
    /// The kernels that pack buckets and update weights. They are no layers, and nothing can take their place.
    #[display("packing and updates")]
    Step,
}

impl Family {
    /// Whether its layers have matrix products.
    pub fn multiplies(self) -> bool {
        matches!(
            self,
            Self::Convolution | Self::Products | Self::Attention | Self::FusedAttention | Self::Losses
        )
    }
}

/// What the trial of a family of kernels found on a GPU, for one dtype. A worse finding compares as less.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finding {
    /// A result differed from that of Burn's operations.
    #[display("the fused kernels gave a wrong result in their trial")]
    Wrong,
    /// The trial's process failed.
    #[display("the fused kernels crashed in their trial")]
    Crashed,
    /// The trial's process did not end in time.
    #[display("the fused kernels did not finish their trial")]
    Hung,
    /// cuBLASLt or cuDNN has no kernel for one of the cases on this GPU.
    #[display("NVIDIA's library had no kernel in the trial")]
    NoKernel,
    /// The trial could not run, through no fault of the kernels. The next job tries again.
    #[display("the fused kernels could not be tried")]
    Untried,
    /// All results agreed, so the kernels are used.
    #[display("the fused kernels passed their trial")]
    Agreed,
}

impl Finding {
    /// Whether the kernels agreed.
    pub fn has_passed(self) -> bool {
        self == Self::Agreed
    }
}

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
    pub(crate) const ALL: [Self; 3] = [Self::F32, Self::Bf16, Self::F16];

    pub(crate) fn dtype(self) -> DType {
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
    pub(crate) const AGREED: Self = Self { finding: Finding::Agreed, detail: None };

    pub(crate) fn failed(finding: Finding, detail: String) -> Self {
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
    if !burn_ddp_kernels::has_cube_kernels(device) {
        return None;
    }
    let adopted = ADOPTED.read().unwrap_or_else(PoisonError::into_inner);
    let (libraries, reports) = adopted.as_ref()?;
    let float = Float::ALL.into_iter().find(|float| float.dtype() == dtype)?;
    match reports.get(&Subject { family, float }) {
        Some(report) => Some((*libraries, Some(report.finding))),
        None => (!libraries.families().contains(&family)).then_some((*libraries, None)),
    }
}

/// Why the kernels that pack and update must not be used on this process's GPU, if their trial has shown that.
pub fn wrong_step() -> Option<String> {
    let adopted = ADOPTED.read().unwrap_or_else(PoisonError::into_inner);
    let mut reports = adopted.as_ref()?.1.iter();
    let (subject, report) = reports
        .find(|(subject, report)| subject.family == Family::Step && report.finding == Finding::Wrong)?;
    Some(format!("{} in {}: {report}", subject.family, subject.float.dtype().name()))
}
