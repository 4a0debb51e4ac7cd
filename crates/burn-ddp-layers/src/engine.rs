//! Chooses the kernels for one call of a layer.

use burn::nn::Linear;
use burn::tensor::{DType, Device, Tensor};

use crate::cpu::simd::{Isa, Name};
use crate::family::{Family, Finding};
use crate::path::{self, Call, Kernels, Path, Reason};
use crate::shapes::{check_linear, is_half};

/// Where kernels run. The modules `cpu` and `cube` have functions of the same names, which [`run!`] calls.
#[derive(Clone, Copy)]
pub(crate) enum Engine {
    Cpu(Isa),
    #[cfg(feature = "cube")]
    Cube(crate::cube::Gpu),
}

/// `run!(engine, module::function(arguments))` calls the engine's version of that function.
macro_rules! run {
    ($engine:expr, $module:ident::$function:ident($($argument:expr),*)) => {
        match $engine {
            $crate::engine::Engine::Cpu(isa) => $crate::cpu::$module::$function(isa, $($argument),*),
            #[cfg(feature = "cube")]
            $crate::engine::Engine::Cube(gpu) => $crate::cube::$module::$function(gpu, $($argument),*),
        }
    };
}
pub(crate) use run;

/// What decides the path of one call. It looks at parameters without their `val()`, which may communicate.
#[cfg_attr(not(feature = "cube"), expect(dead_code))]
pub(crate) struct Choice {
    layer: &'static str,
    device: Device,
    dtype: DType,
    multiplies: bool,
    calls_cudnn: bool,
    /// What the device and the settings allow, and the trial's finding if that decided it.
    offer: Result<Engine, Reason>,
    finding: Option<Finding>,
    obstacle: Option<Reason>,
}

impl Choice {
    pub(crate) fn new<const D: usize>(family: Family, layer: &'static str, input: &Tensor<D>) -> Self {
        crate::inputs::note_input(layer, input);
        let device = input.device().without_autodiff();
        let dtype = input.dtype();
        let (offer, finding) = offer(family, &device, dtype);
        let choice = Self {
            layer,
            device,
            dtype,
            multiplies: false,
            calls_cudnn: false,
            offer,
            finding,
            obstacle: None,
        };
        choice.unless(!matches!(dtype, DType::F32 | DType::BF16 | DType::F16), Reason::Dtype)
    }

    #[track_caller]
    pub(crate) fn of_linear<const D: usize>(module: &Linear, input: &Tensor<D>) -> Self {
        check_linear("linear", &input.dims(), module.weight.dims(), module.bias.as_deref());
        let choice = Self::new(Family::Products, "linear", input).multiplying();
        let choice = choice.with_matrix(&module.weight).with(module.bias.as_deref());
        choice.unless_on_cube(input.dims()[D - 1] == 0, Reason::Module)
    }

    /// For a layer that has matrix products.
    pub(crate) fn multiplying(self) -> Self {
        Self { multiplies: true, ..self }
    }

    /// Whether a GPU's kernels for this call are cuDNN's.
    pub(crate) fn through_cudnn(self, calls_cudnn: bool) -> Self {
        Self { calls_cudnn, ..self }
    }

    /// A further operand, if there is one.
    pub(crate) fn with<'a, const D: usize>(self, operand: impl Into<Option<&'a Tensor<D>>>) -> Self {
        let Some(operand) = operand.into() else { return self };
        let dtype = self.dtype;
        let is_elsewhere = operand.device().without_autodiff() != self.device;
        self.unless(operand.dtype() != dtype, Reason::Dtype).unless(is_elsewhere, Reason::Device)
    }

    /// The right factor of a product. In half precision it may differ from the input, and is converted as it is used.
    pub(crate) fn with_matrix(self, matrix: &Tensor<2>) -> Self {
        let is_elsewhere = matrix.device().without_autodiff() != self.device;
        if is_half(matrix.dtype()) { self.unless(is_elsewhere, Reason::Device) } else { self.with(matrix) }
    }

    pub(crate) fn unless(mut self, is_obstacle: bool, reason: Reason) -> Self {
        self.obstacle = self.obstacle.or(is_obstacle.then_some(reason));
        self
    }

    pub(crate) fn unless_on_cpu(self, is_obstacle: bool, reason: Reason) -> Self {
        let is_on_cpu = self.device == Device::flex();
        self.unless(is_obstacle && is_on_cpu, reason)
    }

    pub(crate) fn unless_on_cube(self, is_obstacle: bool, reason: Reason) -> Self {
        let is_on_cpu = self.device == Device::flex();
        self.unless(is_obstacle && !is_on_cpu, reason)
    }

    /// What [`engine`](Self::engine) would give, without recording the call.
    pub(crate) fn peek(&self) -> Option<Engine> {
        if self.obstacle.is_none() { self.offer.ok() } else { None }
    }

    /// Chooses the kernels, and records that for `paths`. `None` stands for Burn's operations.
    pub(crate) fn engine(self) -> Option<Engine> {
        path::note(match self.obstacle {
            Some(reason) => Call::new(self.layer, Path::Burn(reason)),
            None => {
                let path = self.offer.map_or_else(Path::Burn, |engine| self.path(engine));
                Call { finding: self.finding, ..Call::new(self.layer, path) }
            }
        });
        self.peek()
    }

    /// As [`engine`](Self::engine), for a layer that only the CPU has kernels for.
    pub(crate) fn cpu(self) -> Option<Isa> {
        match self.unless_on_cube(true, Reason::Device).engine()? {
            Engine::Cpu(isa) => Some(isa),
            #[cfg(feature = "cube")]
            Engine::Cube(_) => None,
        }
    }

    fn path(&self, engine: Engine) -> Path {
        match engine {
            Engine::Cpu(isa) => match isa.name() {
                Name::Avx512 => Path::Avx512,
                Name::Avx2 => Path::Avx2,
                Name::Neon => Path::Neon,
            },
            #[cfg(feature = "cube")]
            Engine::Cube(_) if self.calls_cudnn => Path::Cudnn,
            #[cfg(feature = "cube")]
            Engine::Cube(gpu) if self.multiplies && gpu.cublas_lt.is_some() => Path::CublasLt,
            #[cfg(feature = "cube")]
            Engine::Cube(_) => Path::CubeCl,
        }
    }
}

#[cfg_attr(not(feature = "cube"), expect(unused_variables))]
fn offer(family: Family, device: &Device, dtype: DType) -> (Result<Engine, Reason>, Option<Finding>) {
    let kernels = Kernels::current();
    if kernels == Kernels::Burn {
        return (Err(Reason::Setting), None);
    }
    #[cfg(feature = "cube")]
    if crate::nvidia::runtime(device).is_some() {
        return offer_on_cube(kernels, family, device, dtype);
    }
    if *device == Device::flex()
        && let Some(isa) = instruction_set(kernels)
    {
        burn_ddp_kernels::keep_freed_memory();
        return (Ok(Engine::Cpu(if dtype == DType::BF16 { isa.for_bf16() } else { isa })), None);
    }
    (Err(Reason::Device), None)
}

#[cfg(feature = "cube")]
fn offer_on_cube(
    kernels: Kernels,
    family: Family,
    device: &Device,
    dtype: DType,
) -> (Result<Engine, Reason>, Option<Finding>) {
    use crate::family::{Libraries, adopted};
    let (libraries, finding) = match kernels {
        Kernels::Fused => (Libraries::BOTH, None),
        Kernels::CubeCl => (Libraries::NONE, None),
        _ => match adopted(family, device, dtype) {
            None => return (Err(Reason::Setting), None),
            Some((_, Some(finding))) if !finding.has_passed() => return (Err(Reason::Trial), Some(finding)),
            Some(choice) => choice,
        },
    };
    let has_passed = |family| {
        adopted(family, device, dtype).and_then(|(_, finding)| finding).is_some_and(Finding::has_passed)
    };
    let wants_cudnn = match family {
        Family::Convolution => true,
        Family::Attention => kernels == Kernels::Fused || has_passed(Family::FusedAttention),
        _ => false,
    };
    let gpu = crate::cube::Gpu {
        cublas_lt: libraries.cublas_lt.then(|| crate::nvidia::cublas_lt_on(device)).flatten(),
        cudnn: (libraries.cudnn && wants_cudnn).then(|| crate::nvidia::cudnn_on(device)).flatten(),
    };
    if family == Family::Convolution && gpu.cudnn.is_none() {
        return (Err(Reason::Library), None);
    }
    (Ok(Engine::Cube(gpu)), finding)
}

pub(crate) fn instruction_set(kernels: Kernels) -> Option<Isa> {
    Isa::available().find(|isa| kernels != Kernels::Avx2 || isa.name() != Name::Avx512)
}
