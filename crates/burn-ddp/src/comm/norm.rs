//! The norm of the averaged gradient. Each rank measures a share, so all get the same bits.

use std::ops::Range;

use burn::tensor::Tensor;
use burn_ddp_allreduce::GroupError;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::fixed::Squares;
use burn_ddp_kernels::pack::SquaredNorm;
use serde::{Deserialize, Serialize};

use super::{Comm, Merge};

/// The sums of [`Squares`], as ranks exchange them.
#[derive(Serialize, Deserialize)]
struct Sums(Vec<u128>);

impl Merge for Sums {
    fn merge(self, later: Self) -> Self {
        Self(self.0.iter().zip(later.0).map(|(own, later)| own + later).collect())
    }
}

impl Comm {
    /// The squared norm of the whole gradient, of which this rank has `kept` a segment of each bucket.
    pub(crate) fn norm_sq(&self, kept: &[Tensor<1>]) -> Result<f64, GroupError> {
        if self.has_exact_sums {
            return self.exact_norm_sq(kept);
        }
        let own = SquaredNorm::total(self.norm_shares(kept)).map_err(|error| self.abort(error))?;
        self.job.merge("gradient norm", &own)
    }

    /// It does not depend on where the shares are cut.
    fn exact_norm_sq(&self, kept: &[Tensor<1>]) -> Result<f64, GroupError> {
        let mut own = Squares::default();
        for (flat, range) in self.shares(kept) {
            own.add(AnyTensor::section(&flat, range).into());
        }
        let Sums(all) = self.job.merge("gradient norm", &Sums(own.0))?;
        Ok(Squares(all).total())
    }

    /// This rank's share of the whole gradient's squared norm, in parts.
    pub(crate) fn norm_shares(&self, kept: &[Tensor<1>]) -> Vec<SquaredNorm> {
        SquaredNorm::of_ranges(self.shares(kept))
    }

    fn shares(&self, kept: &[Tensor<1>]) -> Vec<(Tensor<1>, Range<usize>)> {
        let (copy, copies) = self.copy();
        let share = |flat: &Tensor<1>| {
            let [len] = flat.dims();
            (flat.clone(), len * copy / copies..len * (copy + 1) / copies)
        };
        kept.iter().map(share).collect()
    }
}
