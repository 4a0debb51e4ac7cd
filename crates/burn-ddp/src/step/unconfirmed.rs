//! A deferred step, from the device's verdict until the host has read that and the other ranks' headers.

use burn_ddp_kernels::verdict::{Awaited, Verdict};

use super::facts::Facts;
use super::round::Header;
use crate::comm::{Comm, Merging};
use crate::error::{DdpError, Result};
use crate::update::Rates;

/// A step that the device decides, before its update.
pub(super) struct Deferral {
    pub(super) verdict: Verdict,
    /// The learning rates of the ranks that gave any.
    pub(super) rates: Option<Rates>,
    pub(super) unconfirmed: Unconfirmed,
}

pub(super) struct Unconfirmed {
    pub(super) header: Merging<Header>,
    pub(super) facts: Facts,
    pub(super) verdict: Awaited,
    /// Which parameters had a gradient on any rank.
    pub(super) present: Vec<bool>,
    pub(super) overlapped: usize,
}

/// All that a plain step would have known before its update.
pub(super) struct Outcome {
    pub(super) facts: Facts,
    pub(super) weight: f64,
    pub(super) norm_sq: f64,
    /// Which parameters the device updated, if it went ahead.
    pub(super) updated: Option<Vec<bool>>,
    pub(super) overlapped: usize,
}

impl Unconfirmed {
    /// Waits for the headers, and then for the device. The headers come first, because only that exchange can name a
    /// rank that is missing or has made other calls.
    pub(super) fn wait(self, comm: &Comm) -> Result<Outcome> {
        let weight = self.header.wait()?.weight;
        let outcome = self.verdict.wait();
        // An aborted collective may have left any values in the verdict.
        comm.check()?;
        let outcome = outcome.map_err(|error| comm.abort(DdpError::Device(error)))?;

        let mut facts = self.facts;
        outcome
            .own_norms_sq
            .iter()
            .enumerate()
            .for_each(|(rank, norms_sq)| facts.note_norms(rank, *norms_sq));
        facts.loss = (outcome.loss * weight, weight);
        Ok(Outcome {
            facts,
            weight,
            norm_sq: outcome.norm_sq,
            updated: outcome.goes.then_some(self.present),
            overlapped: self.overlapped,
        })
    }
}
