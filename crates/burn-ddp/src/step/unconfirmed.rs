//! A deferred step, from the device's verdict until the host has read that and the other ranks' headers.

use burn_ddp_kernels::verdict::{Awaited, Verdict};

use super::facts::Facts;
use super::report::StepReport;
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
    /// Set just before the update is queued.
    pub(super) verdict: Option<Awaited>,
    /// Whether the verdict itself shows if the step's collectives were sound. It then holds even after a fault.
    pub(super) is_sealed: bool,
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

/// What a deferred step did to the weights and the optimizer's state.
pub(crate) enum Effect {
    /// It updated these parameters.
    Updated(Vec<bool>),
    /// They are as before the step.
    LeftOut,
    /// They may be anything.
    Unknown,
}

/// What the host has learned of a deferred step. A step can have a known effect and still give an error.
pub(crate) struct Confirmation {
    pub(crate) effect: Effect,
    pub(crate) report: Result<StepReport>,
}

impl Unconfirmed {
    /// Takes the headers now, since they could not be had after a fault.
    pub(super) fn await_header(&mut self) -> Result<()> {
        let posted = std::mem::replace(&mut self.header, Merging::Merged(Header::default()));
        self.header = Merging::Merged(posted.wait()?);
        Ok(())
    }

    /// Waits for the headers, and then for the device. The headers come first, because only that exchange can name a
    /// rank that is missing or has made other calls.
    ///
    /// `None` means that a collective broke, so the seal has kept the device from updating.
    pub(super) fn wait(self, comm: &Comm) -> Result<Option<Outcome>> {
        let weight = self.header.wait()?.weight;
        let outcome = self.verdict.ok_or_else(|| comm.abort("a step broke off before its update"))?.wait();
        if !self.is_sealed {
            // An aborted collective may have left any values in the verdict.
            comm.check()?;
        }
        let Some(outcome) = outcome.map_err(|error| comm.abort(DdpError::Device(error)))? else {
            return Ok(None);
        };

        let mut facts = self.facts;
        outcome
            .own_norms_sq
            .iter()
            .enumerate()
            .for_each(|(rank, norms_sq)| facts.note_norms(rank, *norms_sq));
        facts.loss = (outcome.loss * weight, weight);
        Ok(Some(Outcome {
            facts,
            weight,
            norm_sq: outcome.norm_sq,
            updated: outcome.goes.then_some(self.present),
            overlapped: self.overlapped,
        }))
    }
}
