//! Runs one seeded case in f64, in f32 and through each family of kernels, and compares the results.

use burn::module::{Param, ParamId};
use burn::nn::Linear;
use burn::tensor::{DType, Device, Int, Shape, Tensor, TensorData};
use burn_ddp_layers::{Kernels, Path, paths};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

/// The CubeCL device under test, if there is one.
pub fn cube_device() -> Option<Device> {
    Some(match std::env::var("BURN_DDP_TEST_DEVICE").ok()?.as_str() {
        #[cfg(feature = "cuda")]
        "cuda" => Device::cuda(0),
        #[cfg(feature = "cubecl-cpu")]
        "cubecl-cpu" => {
            // SAFETY: the doubles have the signatures of NVIDIA's headers, and compute on host memory.
            #[allow(unsafe_code, reason = "the doubles stand in for C libraries")]
            unsafe {
                burn_ddp_layers::nvidia::use_doubles(&burn_ddp_testkit::cuda::symbol);
            }
            Device::cpu()
        }
        #[cfg(feature = "wgpu")]
        "wgpu" => Device::wgpu(Default::default()),
        "default" => Device::default(),
        other => panic!("this build has no device called {other}"),
    })
}

/// Each family of kernels under test, with its device and the path that it must report.
/// On a CubeCL device, a layer that has a library may report that instead.
pub fn subjects() -> Vec<(Kernels, Device, Path)> {
    if let Some(device) = cube_device() {
        return vec![(Kernels::Fused, device, Path::CubeCl)];
    }
    #[cfg(target_arch = "x86_64")]
    let sets = [
        (Kernels::Auto, Path::Avx512, is_x86_feature_detected!("avx512vl")),
        (Kernels::Avx2, Path::Avx2, is_x86_feature_detected!("avx2")),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let sets = [(Kernels::Auto, Path::Neon, cfg!(target_arch = "aarch64"))];
    let present = sets.into_iter().filter(|(_, _, is_present)| *is_present);
    let subjects: Vec<_> = present.map(|(kernels, path, _)| (kernels, Device::flex(), path)).collect();
    if subjects.is_empty() {
        burn_ddp_testkit::say_skipped(
            "this processor has neither AVX2 nor NEON, which the fused layers need",
        );
    }
    subjects
}

/// One run of a case. Every run of it draws the same sizes and values.
pub struct Case {
    rng: ChaCha8Rng,
    /// Whether to use Burn's operations instead of the layer under test.
    pub is_reference: bool,
    pub device: Device,
    pub dtype: DType,
    /// Values have few enough bits to be exact in either half-precision type.
    pub is_coarse: bool,
    /// What activations are centred on.
    offset: f32,
    /// Which operand, by position, takes no gradient.
    frozen: Option<usize>,
    leaves: Vec<Tensor<1>>,
    results: Vec<(String, Vec<f64>)>,
    description: String,
}

impl Case {
    pub fn new(seed: u64, device: &Device, dtype: DType) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let is_coarse = seed % 6 == 5;
        let device = device.clone().autodiff();
        Self {
            is_reference: false,
            device: if rng.random_bool(0.3) { device.gradient_checkpointing() } else { device },
            dtype,
            is_coarse,
            offset: if seed % 3 == 1 { 1000.0 } else { 0.0 },
            frozen: rng.random_bool(0.3).then(|| rng.random_range(0..3)),
            rng,
            leaves: Vec::new(),
            results: Vec::new(),
            description: format!("seed {seed}"),
        }
    }

    pub fn pick<T: Copy + std::fmt::Debug>(&mut self, choices: &[T]) -> T {
        let choice = choices[self.rng.random_range(0..choices.len())];
        self.description += &format!(" {choice:?}");
        choice
    }

    pub fn is_offset(&self) -> bool {
        self.offset != 0.0
    }

    pub fn flip(&mut self) -> bool {
        self.pick(&[false, true])
    }

    /// Of deviation 1.
    fn values(&mut self, len: usize, mean: f32) -> Tensor<1> {
        let draw = |_| {
            let value = (0..3).map(|_| self.rng.random_range(-1.0f32..1.0)).sum::<f32>();
            mean + if self.is_coarse { (value * 32.0).round() / 32.0 } else { value }
        };
        let values: Vec<_> = (0..len).map(draw).collect();
        Tensor::from_data(TensorData::new(values, [len]), (&self.device, self.dtype))
    }

    /// A tensor that lies in memory plainly, with two dimensions exchanged, or within a wider one.
    fn arranged<const D: usize>(&mut self, shape: [usize; D], mean: f32, is_leaf: bool) -> Tensor<D> {
        let [arrangement, first, second] = [3, D, D].map(|choices| self.rng.random_range(0..choices));
        let mut stored = shape;
        let arrangement = if shape.contains(&0) { 0 } else { arrangement };
        match arrangement {
            1 => stored.swap(first, second),
            2 => stored[first] += 2,
            _ => {}
        }
        let mut flat = self.values(stored.iter().product(), mean);
        if is_leaf {
            flat = flat.set_require_grad(self.frozen != Some(self.leaves.len()));
            self.leaves.push(flat.clone());
        }
        let tensor = flat.reshape(Shape::new(stored));
        match arrangement {
            1 => tensor.swap_dims(first, second),
            2 => tensor.narrow(first, 1, shape[first]),
            _ => tensor,
        }
    }

    /// In a third of the cases its mean is 1,000.
    pub fn activation<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        self.arranged(shape, self.offset, true)
    }

    pub fn weight<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        self.arranged(shape, 0.0, true)
    }

    pub fn param<const D: usize>(&mut self, shape: [usize; D]) -> Param<Tensor<D>> {
        Param::initialized(ParamId::new(), self.weight(shape))
    }

    /// It is scaled by a power of two, so that outputs are about as large as inputs.
    pub fn matrix(&mut self, inputs: usize, outputs: usize) -> Param<Tensor<2>> {
        let weight = self.weight([inputs, outputs]).div_scalar(inputs.isqrt().next_power_of_two() as f64);
        Param::initialized(ParamId::new(), weight)
    }

    pub fn linear(&mut self, inputs: usize, outputs: usize) -> Linear {
        Linear { weight: self.matrix(inputs, outputs), bias: self.flip().then(|| self.param([outputs])) }
    }

    /// Outside the graph, and centred as activations are if `is_offset`.
    pub fn constant(&mut self, len: usize, is_offset: bool) -> Tensor<1> {
        self.values(len, if is_offset { self.offset } else { 0.0 })
    }

    /// A quarter of them are negative.
    pub fn targets(&mut self, rows: usize, classes: usize) -> Tensor<1, Int> {
        let draw =
            |_| if self.rng.random_bool(0.25) { -100 } else { self.rng.random_range(0..classes as i32) };
        Tensor::from_data(TensorData::new((0..rows).map(draw).collect(), [rows]), &self.device)
    }

    pub fn compare_also<const D: usize>(&mut self, name: &str, tensor: Tensor<D>) {
        self.results.push((format!("{name} {:?}", tensor.dims()), read(tensor)));
    }

    /// Notes the output, and the gradient of each operand under a random gradient for it.
    pub fn finish<const D: usize>(&mut self, output: Tensor<D>) {
        self.compare_also("output", output.clone());
        let gradient = self.arranged(output.dims(), 0.0, false).cast(output.dtype());
        if output.is_tracked() {
            let gradients = (output * gradient).sum().backward();
            for (index, leaf) in
                self.leaves.clone().iter().enumerate().filter(|(_, leaf)| leaf.is_require_grad())
            {
                let gradient =
                    leaf.grad(&gradients).unwrap_or_else(|| panic!("operand {index} has no gradient"));
                assert_eq!(gradient.dtype(), self.dtype);
                self.compare_also(&format!("gradient {index}"), gradient);
            }
        }
    }

    pub fn results(&self) -> &[(String, Vec<f64>)] {
        &self.results
    }
}

pub fn read<const D: usize>(tensor: Tensor<D>) -> Vec<f64> {
    tensor.into_data().iter().collect()
}

/// The largest difference, or infinity if one is NaN.
pub fn distance(values: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(values.len(), expected.len());
    let differences = values.iter().zip(expected).map(|(value, expected)| (value - expected).abs());
    differences
        .map(|difference| if difference.is_nan() { f64::INFINITY } else { difference })
        .fold(0.0, f64::max)
}

/// The error must be at most 1e-5 of a tensor's largest value, or twice that of Burn's operations in f32.
/// Every sixth case also runs in half precision, where the bound is 2^-6 or twice Burn's in that type.
///
/// CubeCL compiles anew for most shapes, so it gets fewer cases.
pub fn check(cases: u64, body: impl Fn(&mut Case)) {
    check_seeds(0..if cube_device().is_some() { cases.min(30) } else { cases }, None, body);
}

/// For cuDNN's attention, which must serve every case. They run only in half precision.
pub fn check_fused(cases: u64, body: impl Fn(&mut Case)) {
    if !has_cudnn() {
        return burn_ddp_testkit::say_skipped("only cuDNN has these kernels");
    }
    check_seeds((0..cases).map(|case| 6 * case + 5), Some(Path::Cudnn), body);
}

/// Every case runs in bf16: with the processor's own instruction if the layers use it, and with its software form.
pub fn check_bf16(cases: u64, body: impl Fn(&mut Case)) {
    if cube_device().is_some() {
        return burn_ddp_testkit::say_skipped("only the CPU has these kernels");
    }
    let run = || check_seeds((0..cases).map(|case| 12 * case + 5), None, &body);
    run();
    burn_ddp_layers::internal::with_software_bf16(run);
}

fn check_seeds(seeds: impl Iterator<Item = u64>, only: Option<Path>, body: impl Fn(&mut Case)) {
    let mut failures = Vec::new();
    for seed in seeds {
        let reference = |dtype| {
            let mut case = Case { is_reference: true, ..Case::new(seed, &Device::flex(), dtype) };
            body(&mut case);
            case
        };
        let exact = reference(DType::F64);
        // CubeCL's CPU runtime cannot link the conversion to bf16.
        let half =
            if cube_device().is_some() && !is_cuda() || seed % 12 == 11 { DType::F16 } else { DType::BF16 };
        let precisions = [(DType::F32, 1e-5), (half, 1.0 / 64.0)];
        for (dtype, share) in
            precisions.into_iter().take(if exact.is_coarse { 2 } else { 1 }).skip(only.iter().len())
        {
            let burns = reference(dtype);
            let mut subjects = subjects();
            while let Some((kernels, device, path)) = subjects.pop() {
                let mut case = Case::new(seed, &device, dtype);
                let ((), calls) = kernels.scope(|| paths(|| body(&mut case)));
                let library = calls
                    .iter()
                    .map(|call| call.path)
                    .find(|path| [Path::CublasLt, Path::Cudnn].contains(path));
                let path = only.or(library).unwrap_or(path);
                assert!(calls.iter().any(|call| call.path == path), "{path:?} is not in {calls:?}");
                // On a GPU, Burn takes a minute to tune its products for each shape.
                if path == Path::CublasLt && !is_cuda() {
                    subjects.push((Kernels::CubeCl, device, Path::CubeCl));
                }
                let share = share + tf32_share(&calls);
                let names =
                    |case: &Case| case.results.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>();
                assert_eq!(names(&case), names(&exact), "{}", case.description);
                for (index, (name, expected)) in exact.results.iter().enumerate() {
                    let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
                    let [error, own] = [&case, &burns].map(|case| distance(&case.results[index].1, expected));
                    let allowed = (share * largest).max(if own.is_finite() { 2.0 * own } else { 0.0 });
                    if error > allowed {
                        let what = format!("{path:?} {dtype:?}, {}: {name}", case.description);
                        failures.push(format!(
                            "{what} is off by {error:.1e} of {largest:.1e}, and Burn by {own:.1e}"
                        ));
                    }
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// On a GPU, the libraries round both factors of a product to TF32, whose ten bits of mantissa leave each within
/// 2^-11. A gradient comes of at most four products in a row.
fn tf32_share(calls: &[burn_ddp_layers::Call]) -> f64 {
    let multiplies = |layer: &str| ["attention", "linear", "conv"].iter().any(|name| layer.contains(name));
    if is_cuda() && calls.iter().any(|call| multiplies(call.layer)) { 4.0 * 2f64.powi(-10) } else { 0.0 }
}

fn is_cuda() -> bool {
    std::env::var("BURN_DDP_TEST_DEVICE").as_deref() == Ok("cuda")
}

/// Whether the device under test has cuDNN, or its double.
pub fn has_cudnn() -> bool {
    ["cuda", "cubecl-cpu"].contains(&std::env::var("BURN_DDP_TEST_DEVICE").unwrap_or_default().as_str())
}

/// For what only the CPU's kernels do.
pub fn check_on_the_cpu(cases: u64, body: impl Fn(&mut Case)) {
    match cube_device() {
        None => check(cases, body),
        Some(_) => burn_ddp_testkit::say_skipped("only the CPU has these kernels"),
    }
}
