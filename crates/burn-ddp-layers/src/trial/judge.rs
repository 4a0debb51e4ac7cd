//! One family's trial, in the process that was started for it.

use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use burn::tensor::{DType, Device};
use serde::{Deserialize, Serialize};

use super::cases::{Case, Size};
use super::{Family, Libraries, Report, adopt};
use crate::Kernels;
use crate::family::Finding;

/// The variable that makes a process a trial's.
pub(super) const REQUEST: &str = "BURN_DDP_TRIAL";
/// The prefix that marks an answer among whatever else the program prints.
pub(super) const ANSWER: &str = "burn-ddp trial: ";

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) family: Family,
    pub(super) gpu: usize,
    pub(super) libraries: Libraries,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    /// The kernels agree and are compiled. A line of input starts the timing.
    Ready,
    Done(Report),
}

/// How a process tries its family. Tests have no GPU, and change both fields.
#[derive(Clone, Copy)]
pub struct Method {
    /// Whether it goes on from odd shapes to a typical one.
    pub takes_typical_shapes: bool,
    /// The seconds that a forward and a backward pass take with these kernels.
    pub seconds: fn(&Device, Kernels, &dyn Fn()) -> f64,
}

impl Default for Method {
    fn default() -> Self {
        Self { takes_typical_shapes: true, seconds }
    }
}

/// In a process that was started for a trial, it runs that trial and **exits**. `open` takes a GPU's index.
pub fn serve_if_asked(open: impl FnOnce(usize) -> (Device, Method)) {
    let Ok(request) = std::env::var(REQUEST) else { return };
    let request: Request =
        serde_json::from_str(&request).unwrap_or_else(|error| panic!("{REQUEST}: {error}"));
    let (sender, go) = channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).for_each(|_| _ = sender.send(()));
        // The job that asked has ended.
        std::process::exit(1);
    });
    // Every family counts as passed here, with the libraries that the job will have.
    let passed = Report { finding: Finding::Agreed { speed: u32::MAX }, detail: None };
    adopt(
        request.libraries,
        request.libraries.families().into_iter().map(|family| (family, passed.clone())).collect(),
    );

    let family = request.family;
    let (device, method) = open(request.gpu);
    let sizes = if method.takes_typical_shapes { &[Size::Odd, Size::Typical][..] } else { &[Size::Odd] };
    let report = match sizes.iter().try_for_each(|size| check(family, *size, &device)) {
        Err(detail) => Report { finding: Finding::Wrong, detail: Some(detail) },
        Ok(()) => {
            let case = Case::new(family, sizes[sizes.len() - 1], &device, DType::F32);
            let time =
                |kernels: Kernels| (method.seconds)(&device, kernels, &|| drop(kernels.scope(|| case.run())));
            // The first turn compiles and tunes Burn's kernels.
            time(Kernels::Burn);
            answer(&Answer::Ready);
            let _ = go.recv();
            let speed = 100.0 * time(Kernels::Burn) / time(Kernels::Auto);
            Report { finding: Finding::Agreed { speed: speed as u32 }, detail: None }
        }
    };
    answer(&Answer::Done(report));
    std::process::exit(0);
}

fn answer(answer: &Answer) {
    println!("{ANSWER}{}", serde_json::to_string(answer).expect("it is plain data"));
}

/// Burn's operations run on the CPU for this, where they need no tuning and round no factor to TF32.
fn check(family: Family, size: Size, device: &Device) -> Result<(), String> {
    let expected = Kernels::Burn.scope(|| Case::new(family, size, &Device::flex(), DType::F32).results());
    let half = match crate::nvidia::runtime(device) {
        Some(cubecl::RuntimeId::Cpu) => Some(DType::F16),
        _ => [DType::BF16, DType::F16].into_iter().find(|half| device.supports_dtype(*half)),
    };
    // TF32 leaves each factor within 2^-11, and bf16 each value within 2^-9. Several roundings lie in a row.
    for (dtype, allowed) in [(DType::F32, 2f64.powi(-8))].into_iter().chain(half.zip(Some(2f64.powi(-5)))) {
        let results = Kernels::Auto.scope(|| Case::new(family, size, device, dtype).results());
        for ((name, values), (_, expected)) in results.iter().zip(&expected) {
            let error = relative_error(values, expected);
            if error.is_nan() || error > allowed {
                let size = format!("{size:?}").to_lowercase();
                return Err(format!(
                    "{name} is off by {error:.1e} of its norm, in {} on {size} shapes",
                    dtype.name()
                ));
            }
        }
    }
    Ok(())
}

fn relative_error(values: &[f32], expected: &[f32]) -> f64 {
    let square = |value: f32| f64::from(value).powi(2);
    let error: f64 = values.iter().zip(expected).map(|(value, expected)| square(value - expected)).sum();
    (error / expected.iter().copied().map(square).sum::<f64>()).sqrt()
}

/// The best of a few turns, which leaves out passing disturbances. It counts the host's time, as a step does.
fn seconds(device: &Device, _: Kernels, passes: &dyn Fn()) -> f64 {
    const TURNS: usize = 5;
    const PASSES: usize = 10;
    /// After this long no further turn starts, so that a slow GPU stays within the trial's deadline.
    const ENOUGH: Duration = Duration::from_secs(20);
    let began = Instant::now();
    let turn = |_| {
        let start = Instant::now();
        (0..PASSES).for_each(|_| passes());
        device.sync().expect("the GPU works");
        start.elapsed().as_secs_f64() / PASSES as f64
    };
    (0..TURNS).take_while(|_| began.elapsed() < ENOUGH).map(turn).fold(f64::INFINITY, f64::min)
}
