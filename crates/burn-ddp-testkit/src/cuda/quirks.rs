//! The ways in which the doubles of cuBLASLt and cuDNN can be told to misbehave.

use crate::cuda::values::Type;

/// The variable that names a quirk. `NAME:f16` confines it to results in that dtype.
///
/// | Name | Products and graphs |
/// |---|---|
/// | `scale` | Are 3% too large |
/// | `row` | Have zeros in their second row |
/// | `crash`, `hang` | Abort the process, or never return |
/// | `memory` | Abort it for lack of memory |
/// | `no-kernel` | Find no kernel |
/// | `bias`, `workspace` | Products only: get a bias that they have no use for, or a misaligned, empty workspace |
pub const QUIRK: &str = "BURN_DDP_DOUBLE_QUIRK";

#[derive(Clone, Copy)]
pub(crate) struct Quirk(&'static str);

impl Quirk {
    /// This process's, for a result of this type.
    pub(crate) fn of(result: Type) -> Self {
        static SETTING: std::sync::LazyLock<String> =
            std::sync::LazyLock::new(|| std::env::var(QUIRK).unwrap_or_default());
        Self(match SETTING.strip_suffix(":f16") {
            Some(name) if result == Type::F16 => name,
            _ => &SETTING,
        })
    }

    pub(crate) fn is(self, name: &str) -> bool {
        self.0 == name
    }

    /// What becomes of a result's `value` in `row`.
    pub(crate) fn apply(self, row: usize, value: f64) -> f64 {
        match self.0 {
            "scale" => value * 1.03,
            "row" if row == 1 => 0.0,
            "crash" => std::process::abort(),
            "memory" => panic!("CUDA_ERROR_OUT_OF_MEMORY"),
            "hang" => loop {
                std::thread::park();
            },
            _ => value,
        }
    }
}
