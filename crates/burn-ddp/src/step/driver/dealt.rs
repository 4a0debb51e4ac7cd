//! What a step checks and learns, when a loader deals its micro-batches from a global batch.

use super::Driver;
use crate::error::{DdpError, Result};
use crate::job::Ticket;
use crate::step::admit::Admitted;
use crate::step::facts::{Facts, Intent};
use crate::step::open::OpenStep;

const TOO_EARLY: &str =
    "the loader has more micro-batches for this step: accumulate until `loader.ends_step()`";
const TOO_LATE: &str =
    "the loader has gone on to its next global batch: take a step when `loader.ends_step()`";
const LOOKED_AHEAD: &str = "the loop took a batch from the loader before it had trained on the one before, as `peekable()` \
    does, which moves the ends of steps: train on each batch before you take the next, and ask `loader.ends_epoch()` \
    whether it is the last. To skip a batch, pass `MicroBatch::empty()`";

impl Driver {
    /// Comes with the step's last micro-batch.
    pub(super) fn check_look_ahead(&self, step: &mut OpenStep) {
        step.tally.note_objection(self.usage.take_shortfall().then(|| LOOKED_AHEAD.into()));
    }

    /// That of the micro-batch that was last handed out, unless an earlier step has had it.
    fn ticket(&self) -> Option<Ticket> {
        self.comm.job().ticket().filter(|ticket| ticket.serial > self.spent_ticket)
    }

    pub(super) fn balances(&self) -> bool {
        self.ticket().as_ref().is_some_and(Ticket::is_balanced)
    }

    /// The micro-batch's ticket, if it has one. Every rank's first micro-batch gets the same refusal.
    pub(super) fn admit_ticket(&self, micro_batch: &Admitted) -> Result<Option<Ticket>> {
        let ranks = self.comm.group().world_size();
        match self.ticket() {
            Some(Ticket { of, .. }) if micro_batch.is_mixed && of > ranks => Err(DdpError::Step(format!(
                "`SyncBatchNorm` and differentiable collectives join the micro-batches that run side by side, but the \
                 global batch has {of} and the job {ranks} ranks: give each rank one"
            ))),
            ticket => Ok(ticket),
        }
    }

    /// Comes with the step's last micro-batch.
    pub(super) fn spend_ticket(&mut self, step: &mut OpenStep, intent: &Intent) {
        let Some(ticket) = &step.ticket else { return };
        self.spent_ticket = ticket.serial;
        let is_too_early = !ticket.is_last() && !intent.joining;
        step.tally.note_objection(is_too_early.then(|| TOO_EARLY.into()));
    }

    /// `facts` are those of all ranks, so all come to the same shares.
    pub(super) fn note_speeds(&self, step: &OpenStep, facts: &Facts) {
        let has_all = facts.seconds_each.len() == self.comm.group().world_size();
        if let Some(ticket) = step.ticket.as_ref().filter(|_| has_all) {
            self.comm.job().note_speeds(ticket.of, &facts.seconds_each, self.config.shards_gradients());
        }
    }
}

impl OpenStep {
    /// Two global batches in one step would draw the same random numbers.
    pub(super) fn note_ticket(&mut self, ticket: Option<Ticket>) {
        let starts_again = |(earlier, new): (&Ticket, &Ticket)| {
            new.is_first() && new.dealer == earlier.dealer && new.serial != earlier.serial
        };
        let is_too_late = self.ticket.as_ref().zip(ticket.as_ref()).is_some_and(starts_again);
        self.tally.note_objection(is_too_late.then(|| TOO_LATE.into()));
        self.ticket = ticket;
    }
}
