//! One family's trial, in the process that was started for it.

use std::io::Write;
use std::sync::Mutex;

use burn::tensor::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

use super::case::Case;
use super::{Family, Libraries, Report, Subject, adopt, cases, compare};
use crate::family::Finding;
use crate::{Kernels, Path, nvidia, paths};

/// The variable that makes a process a trial's.
pub(super) const REQUEST: &str = "BURN_DDP_TRIAL";
/// The prefix that marks an answer among whatever else the program prints.
pub(super) const ANSWER: &str = "burn-ddp trial: ";

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    /// They are of one family.
    pub(super) subjects: Vec<Subject>,
    pub(super) gpu: usize,
    pub(super) libraries: Libraries,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    /// The program has come as far as the trial.
    Started,
    /// The GPU has run one of Burn's kernels.
    Opened,
    /// On the next subject. `None` if the GPU lacks its dtype.
    Done(Option<Report>),
    /// On any thread. CubeCL survives some.
    Panicked(String),
}

/// How a process tries its family.
pub struct Method {
    /// Whether it goes on from small, odd shapes to those of real models.
    pub takes_typical_shapes: bool,
    /// The dtypes that the device has.
    pub dtypes: Vec<DType>,
}

impl Method {
    /// For every dtype of `device`.
    pub fn new(device: &Device, takes_typical_shapes: bool) -> Self {
        let dtypes =
            [DType::F32, DType::BF16, DType::F16].into_iter().filter(|dtype| device.supports_dtype(*dtype));
        Self { takes_typical_shapes, dtypes: dtypes.collect() }
    }
}

/// In a process that was started for a trial, it runs that trial and **exits**. `open` takes a GPU's index.
pub fn serve_if_asked(open: impl FnOnce(usize) -> (Device, Method)) {
    let Ok(request) = std::env::var(REQUEST) else { return };
    // Several tests of one program can come here, each on its thread.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    std::panic::set_hook(Box::new(|panic| {
        answer(&Answer::Panicked(panic.payload_as_str().unwrap_or_default().into()))
    }));
    std::thread::spawn(|| {
        std::io::stdin().lines().map_while(Result::ok).for_each(drop);
        // The job that asked has ended.
        std::process::exit(1);
    });
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| serve(&request, open)));
    std::process::exit(outcome.is_err().into());
}

fn serve(request: &str, open: impl FnOnce(usize) -> (Device, Method)) {
    let Request { subjects, gpu, libraries } =
        serde_json::from_str(request).unwrap_or_else(|error| panic!("{REQUEST}: {error}"));
    answer(&Answer::Started);
    let (device, method) = open(gpu);
    drop((Tensor::<1>::from_data([1.0], &device) + 1.0).into_data());
    answer(&Answer::Opened);

    // Every family counts as passed here, except that cuDNN must not take the place of our own attention.
    let mut families = libraries.families();
    families.retain(|family| (*family, subjects[0].family) != (Family::FusedAttention, Family::Attention));
    let passed = families.into_iter().flat_map(Subject::all_of).map(|subject| (subject, Report::AGREED));
    adopt(libraries, passed.collect());
    for subject in subjects {
        let has_dtype = method.dtypes.contains(&subject.float.dtype());
        answer(&Answer::Done(
            has_dtype.then(|| check(subject, &device, &method).err().unwrap_or(Report::AGREED)),
        ));
    }
}

/// Rust's test harness would capture a `println!`.
fn answer(answer: &Answer) {
    let line = format!("{ANSWER}{}\n", serde_json::to_string(answer).expect("it is plain data"));
    let _ = std::io::stdout().write_all(line.as_bytes());
}

/// Burn's operations run on the CPU for this, where they need no tuning and round no factor to TF32.
fn check(Subject { family, float }: Subject, device: &Device, method: &Method) -> Result<(), Report> {
    let dtype = float.dtype();
    let odd = cases::odd(family);
    let typical = if method.takes_typical_shapes { cases::typical(family) } else { Vec::new() };
    // A product that cuBLASLt has no kernel for is Burn's. That is no loss, if it is only for an odd shape.
    let is_cudnns = matches!(family, Family::Convolution | Family::FusedAttention);
    let may_lack_kernels = if is_cudnns || typical.is_empty() { 0 } else { odd.len() };
    for (number, (name, compute)) in odd.into_iter().chain(typical).enumerate() {
        let refusals = nvidia::refusals();
        let mut own = Case::new(device, dtype);
        let ((), calls) = Kernels::Auto.scope(|| paths(|| compute(&mut own)));
        let lacks_kernel = nvidia::refusals() > refusals && number >= may_lack_kernels;
        if lacks_kernel || calls.iter().any(|call| matches!(call.path, Path::Burn(_))) {
            return Err(Report::failed(Finding::NoKernel, format!("for {name}")));
        }
        let mut reference = own.reference();
        Kernels::Burn.scope(|| compute(&mut reference));
        compare::all(&own.results, &reference.results, dtype)
            .map_err(|difference| Report::failed(Finding::Wrong, format!("for {name}, {difference}")))?;
    }
    Ok(())
}
