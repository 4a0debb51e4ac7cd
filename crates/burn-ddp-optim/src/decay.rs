//! How the learning rate falls after warmup.

use burn_ddp_common::{require, require_not_negative, require_positive};
use serde::{Deserialize, Serialize};

/// What happens to the scaled learning rate over the run. Epochs and steps count from the start, warmup included.
///
/// A gradual decay ends at zero, or at the config's `final_share`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Decay {
    /// It stays.
    #[default]
    Constant,
    /// It is multiplied by `factor` at each of `epochs`.
    Step {
        /// When it drops.
        epochs: Vec<f64>,
        /// What each drop multiplies it by.
        factor: f64,
    },
    /// It follows half a cosine from the end of warmup.
    Cosine {
        /// When that ends.
        epochs: f64,
    },
    /// The same, in steps.
    CosineBySteps {
        /// When it ends.
        steps: u64,
    },
    /// It falls in a straight line from the end of warmup.
    Linear {
        /// When that ends.
        epochs: f64,
    },
    /// The same, in steps.
    LinearBySteps {
        /// When it ends.
        steps: u64,
    },
    /// Warmup-stable-decay: it stays, and then falls in a straight line.
    StableThenLinear {
        /// The epoch at which it starts to fall.
        from: f64,
        /// When that ends.
        epochs: f64,
    },
    /// The same, in steps.
    StableThenLinearBySteps {
        /// The step at which it starts to fall.
        from: u64,
        /// When that ends.
        steps: u64,
    },
}

/// A point of a run, in both units.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub(crate) steps: f64,
    pub(crate) epochs: f64,
}

/// A gradual decay, in the unit that it counts in.
struct Slope {
    key: &'static str,
    in_steps: bool,
    /// Without it, the end of warmup.
    from: Option<f64>,
    end: f64,
}

impl Slope {
    fn read(&self, moment: Moment) -> f64 {
        if self.in_steps { moment.steps } else { moment.epochs }
    }
}

impl Decay {
    fn slope(&self) -> Option<Slope> {
        let (key, in_steps, from, end) = match *self {
            Self::Constant | Self::Step { .. } => return None,
            Self::Cosine { epochs } => ("cosine", false, None, epochs),
            Self::CosineBySteps { steps } => ("cosine_by_steps", true, None, steps as f64),
            Self::Linear { epochs } => ("linear", false, None, epochs),
            Self::LinearBySteps { steps } => ("linear_by_steps", true, None, steps as f64),
            Self::StableThenLinear { from, epochs } => ("stable_then_linear", false, Some(from), epochs),
            Self::StableThenLinearBySteps { from, steps } => {
                ("stable_then_linear_by_steps", true, Some(from as f64), steps as f64)
            }
        };
        Some(Slope { key, in_steps, from, end })
    }

    pub(crate) fn counts_epochs(&self) -> bool {
        matches!(self, Self::Step { .. }) || self.slope().is_some_and(|slope| !slope.in_steps)
    }

    pub(crate) fn check(&self, warmup: Moment) -> Result<(), String> {
        if let Self::Step { epochs, factor } = self {
            require_positive("decay.step.factor", *factor)?;
            return epochs.iter().try_for_each(|epoch| require_not_negative("decay.step.epochs", *epoch));
        }
        let Some(slope @ Slope { key, in_steps, from, end }) = self.slope() else { return Ok(()) };
        let warmed = slope.read(warmup);
        let unit = if in_steps { "steps" } else { "epochs" };
        let start = from.unwrap_or(warmed);
        require(start >= warmed, &format!("decay.{key}.from"), start, "no earlier than the end of warmup")?;
        let need = if from.is_some() { "after `from`" } else { "after warmup" };
        require(end.is_finite() && end > start, &format!("decay.{key}.{unit}"), end, need)
    }

    /// What is left of the scaled rate.
    pub(crate) fn share(&self, now: Moment, warmup: Moment, final_share: f64) -> f64 {
        if let Self::Step { epochs, factor } = self {
            return factor.powi(epochs.iter().filter(|at| now.epochs >= **at).count() as i32);
        }
        let Some(slope) = self.slope() else { return 1.0 };
        let start = slope.from.unwrap_or(slope.read(warmup));
        let progress = ((slope.read(now) - start) / (slope.end - start)).clamp(0.0, 1.0);
        let height = match self {
            Self::Cosine { .. } | Self::CosineBySteps { .. } => {
                0.5 * (1.0 + (progress * std::f64::consts::PI).cos())
            }
            _ => 1.0 - progress,
        };
        final_share + (1.0 - final_share) * height
    }
}
