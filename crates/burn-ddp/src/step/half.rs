//! Finds Burn's layers that would train wrongly under mixed precision.
//!
//! Both add many small terms in bf16, where most are lost. Our layers of the same names add them in f32.

use burn_ddp_layers::internal::has_looked_up;

use super::facts::Tally;
use crate::config::Precision;
use crate::params::Catalog;
use crate::params::buffers::Rollback;

pub(super) struct HalfSums {
    /// The embeddings that `layers::embedding` is not yet known to read.
    tables: Vec<usize>,
    /// True until the first pass has been checked. Checking the statistics reads from the device, so later passes
    /// skip it.
    checks_statistics: bool,
}

impl HalfSums {
    pub(super) fn new(catalog: &Catalog, precision: Precision) -> Self {
        let is_mixed = precision != Precision::Full;
        let tables = catalog.weights().filter(|index| is_mixed && catalog[*index].is_in("Embedding"));
        Self { tables: tables.collect(), checks_statistics: is_mixed }
    }

    /// Why the pass that has just ended must not count.
    pub(super) fn objection(
        &mut self,
        catalog: &Catalog,
        tally: &Tally,
        buffers: &Rollback,
    ) -> Option<String> {
        self.tables.retain(|index| !has_looked_up(catalog[*index].id));
        let learns = |index: &&usize| tally.has_gradient(**index + usize::from(catalog.has_adapter(**index)));
        if let Some(index) = self.tables.iter().find(learns) {
            return Some(format!(
                "Burn's embedding adds up the gradient of `{}` in half precision, which loses most of a frequent \
                 token's: call `burn_ddp::layers::embedding`",
                catalog[*index].path
            ));
        }
        if self.checks_statistics
            && let Some(index) = buffers.coarse_statistic(catalog)
        {
            return Some(format!(
                "Burn's batch norm keeps `{}` in half precision, where small updates are lost: \
                 call `burn_ddp::layers::batch_norm`",
                catalog[index].path
            ));
        }
        self.checks_statistics = false;
        None
    }
}
