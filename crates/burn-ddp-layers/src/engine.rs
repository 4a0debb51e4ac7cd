//! Chooses the kernels for one call of a layer.

use burn::tensor::{DType, Device, Tensor};

use crate::cpu::simd::{Isa, Name};
use crate::path::{self, Kernels, Path, Reason};

/// A family of kernels. The modules `cpu` and `cube` have functions of the same names, which [`run!`] calls.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Engine {
    Cpu(Isa),
    #[cfg(feature = "cube")]
    Cube,
}

/// `run!(engine, module::function(arguments))` calls the engine's version of that function.
macro_rules! run {
    ($engine:expr, $module:ident::$function:ident($($argument:expr),*)) => {
        match $engine {
            $crate::engine::Engine::Cpu(isa) => $crate::cpu::$module::$function(isa, $($argument),*),
            #[cfg(feature = "cube")]
            $crate::engine::Engine::Cube => $crate::cube::$module::$function($($argument),*),
        }
    };
}
pub(crate) use run;

/// What decides the path of one call. It looks at parameters without their `val()`, which may communicate.
pub(crate) struct Choice {
    layer: &'static str,
    device: Device,
    dtype: DType,
    obstacle: Option<Reason>,
}

impl Choice {
    pub(crate) fn new<const D: usize>(layer: &'static str, input: &Tensor<D>) -> Self {
        let choice =
            Self { layer, device: input.device().without_autodiff(), dtype: input.dtype(), obstacle: None };
        choice.unless(!matches!(input.dtype(), DType::F32 | DType::BF16 | DType::F16), Reason::Dtype)
    }

    /// A further operand, if there is one.
    pub(crate) fn with<'a, const D: usize>(self, operand: impl Into<Option<&'a Tensor<D>>>) -> Self {
        let Some(operand) = operand.into() else { return self };
        let (dtype, is_elsewhere) = (self.dtype, operand.device().without_autodiff() != self.device);
        self.unless(operand.dtype() != dtype, Reason::Dtype).unless(is_elsewhere, Reason::Device)
    }

    pub(crate) fn unless(mut self, is_obstacle: bool, reason: Reason) -> Self {
        self.obstacle = self.obstacle.or(is_obstacle.then_some(reason));
        self
    }

    /// `None` stands for Burn's operations.
    pub(crate) fn engine(self) -> Option<Engine> {
        let engine = self.obstacle.map_or_else(|| engine_on(&self.device), Err);
        path::note(self.layer, engine.map_or_else(Path::Burn, Engine::path));
        engine.ok()
    }

    /// For a layer whose kernels in Burn are the best that CubeCL has.
    pub(crate) fn cpu_only(self) -> Option<Isa> {
        let is_elsewhere = self.device != Device::flex();
        match self.unless(is_elsewhere, Reason::Device).engine()? {
            Engine::Cpu(isa) => Some(isa),
            #[cfg(feature = "cube")]
            Engine::Cube => None,
        }
    }
}

impl Engine {
    fn path(self) -> Path {
        match self {
            Self::Cpu(isa) => match isa.name() {
                Name::Avx512 => Path::Avx512,
                Name::Avx2 => Path::Avx2,
                Name::Neon => Path::Neon,
            },
            #[cfg(feature = "cube")]
            Self::Cube => Path::CubeCl,
        }
    }
}

fn engine_on(device: &Device) -> Result<Engine, Reason> {
    let kernels = Kernels::current();
    if kernels == Kernels::Burn {
        return Err(Reason::Setting);
    }
    #[cfg(feature = "cube")]
    if matches!(device.as_dispatch(), burn::backend::DispatchDevice::Cube(_)) {
        return if kernels == Kernels::Fused { Ok(Engine::Cube) } else { Err(Reason::Setting) };
    }
    let isa = instruction_set(kernels).filter(|_| *device == Device::flex()).ok_or(Reason::Device)?;
    burn_ddp_kernels::keep_freed_memory();
    Ok(Engine::Cpu(isa))
}

pub(crate) fn instruction_set(kernels: Kernels) -> Option<Isa> {
    Isa::available().find(|isa| kernels != Kernels::Avx2 || isa.name() != Name::Avx512)
}
