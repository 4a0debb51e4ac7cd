//! One backward pass for the replicas of a step. Most steps have only one.
//!
//! The first replica runs the pass, and overlaps its buckets. The others' gradients are kept, and each
//! then takes them as if they came from a pass of its own.

use super::admit::{Admitted, Origin};
use super::averaged::Averaged;
use super::decide::Action;
use super::driver::Driver;
use super::facts::Intent;
use super::report::MicroBatch;
use crate::autodiff::tap::Kept;
use crate::error::Result;
use crate::params::walk::AnyModel;
use crate::update::Change;

pub(crate) type Member<'a> = (&'a dyn AnyModel, &'a mut Driver);

pub(crate) fn accumulate(members: &mut [Member], micro_batch: MicroBatch) -> Result<()> {
    let admitted = admit(members, micro_batch)?;
    any_rank_has_more(members, true)?;
    accumulate_each(members, admitted)
}

fn accumulate_each(members: &mut [Member], admitted: Vec<Admitted>) -> Result<()> {
    let mut kept = Vec::new();
    for (mut own, (_, driver)) in admitted.into_iter().zip(members) {
        hand_over(&mut kept, &mut own);
        kept.extend(driver.accumulate(own)?);
    }
    Ok(())
}

/// Whether any rank has another micro-batch. With sharded gradients, the replicas' rounds alternate, so all ranks
/// must take equally many passes.
fn any_rank_has_more(members: &[Member], own: bool) -> Result<bool> {
    if members.len() == 1 || !members.iter().any(|(_, driver)| driver.config().shards_gradients()) {
        return Ok(false);
    }
    Ok(members[0].1.comm().any("joint pass", own)?)
}

/// All members get the same decision to fail, to skip a non-finite step, or to stop. The result is empty
/// if all ranks were joining.
pub(crate) fn average(
    members: &mut [Member],
    micro_batch: MicroBatch,
    intents: Vec<Intent>,
    mut change: Option<Change>,
) -> Result<Vec<Averaged>> {
    let mut admitted = admit(members, micro_batch)?;
    while any_rank_has_more(members, false)? {
        accumulate_each(members, admitted)?;
        admitted = admit(members, MicroBatch::empty())?;
    }
    let mut kept = Vec::new();
    let mut all = Vec::new();
    for (position, (mut own, intent)) in admitted.into_iter().zip(intents).enumerate() {
        hand_over(&mut kept, &mut own);
        // If the first replica takes a step, the others do too, so only the first can be joining.
        let intent = Intent { joining: intent.joining && position == 0, ..intent };
        match members[position].1.average(own, intent, change.take()) {
            Ok(Some(mut averaged)) => {
                kept.append(&mut averaged.kept);
                all.push(averaged);
            }
            Ok(None) => return Ok(Vec::new()),
            Err(error) => {
                let others = members.iter_mut().enumerate().filter(|(other, _)| *other != position);
                others.for_each(|(_, (model, driver))| driver.abandon(*model));
                return Err(error);
            }
        }
    }
    let skip = Action::Skip { is_non_finite: true };
    let decisions: Vec<_> = all.iter_mut().filter_map(Averaged::decision).collect();
    let skips = decisions.iter().any(|decision| decision.action == skip);
    let stop = decisions.iter().any(|decision| decision.stop);
    for decision in decisions {
        decision.stop = stop;
        if skips {
            decision.action = skip;
        }
    }
    Ok(all)
}

fn admit<'a>(members: &[Member<'a>], micro_batch: MicroBatch) -> Result<Vec<Admitted<'a>>> {
    let replicas: Vec<_> = members.iter().map(|(model, driver)| (*model, driver.comm())).collect();
    let first = Admitted::check(&replicas, micro_batch)?;
    let others: Vec<_> = members[1..].iter().map(|(model, _)| first.for_follower(*model)).collect();
    Ok([first].into_iter().chain(others).collect())
}

fn hand_over(kept: &mut Vec<Kept>, to: &mut Admitted) {
    if !kept.is_empty() {
        to.origin = Origin::Kept(kept.remove(0));
    }
}
