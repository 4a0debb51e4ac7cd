//! The step of several replicas that share a loss. It has the parts of [`Core::step`], each for all in turn.
//!
//! The replica with the most gradients *leads*: it runs backward, and overlaps its buckets. The others' gradients are
//! kept, and each then takes them as if they came from a pass of its own.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;

use super::admit::{MicroBatchFor, Origin};
use super::decide::Action;
use super::{Averaged, Core, Driver, MicroBatch, Request, StepReport, state};
use crate::autodiff::tap::Kept;
use crate::checkpoint::Call;
use crate::error::Result;
use crate::params::Role;
use crate::params::walk::AnyModel;
use crate::update::Rates;

/// A model and its driver. In a list of them the leader is first.
type Member<'a> = (&'a dyn AnyModel, &'a mut Driver);

pub(crate) fn accumulate(cores: &mut [&mut Core], micro_batch: MicroBatch) -> Result<()> {
    cores.iter().for_each(|core| core.pass_boundary(Call::Train));
    let members = &mut members(cores).1;
    let admitted = admit(members, micro_batch)?;
    any_rank_has_more(members, true)?;
    accumulate_each(members, admitted)
}

/// Takes one step, and gives each replica's report. There are none if all ranks were joining. Collective.
///
/// `given` has a learning rate for each replica, unless this rank is joining. It then calls `ask` if there is a step.
pub(crate) fn step(
    cores: &mut [&mut Core],
    micro_batch: MicroBatch,
    given: Option<Vec<ModuleLearningRate>>,
    ask: Box<dyn FnOnce() -> Vec<ModuleLearningRate> + '_>,
) -> Result<Vec<StepReport>> {
    let is_joining = given.is_none();
    if is_joining && cores.iter().any(|core| core.driver.stop.report.is_some()) {
        return Ok(Vec::new());
    }
    cores.iter().for_each(|core| core.pass_boundary(if is_joining { Call::Join } else { Call::Train }));

    let rates_of =
        |position: usize| Some(Rates::of(&given.as_ref()?[position], cores[position].driver.comm.catalog()));
    let mut rates: Vec<_> = (0..cores.len()).map(rates_of).collect();
    let (leader, mut members) = members(cores);
    rates.swap(0, leader);
    let averaged = average(&mut members, micro_batch, rates);
    let mut averaged =
        averaged.inspect_err(|error| cores.iter().for_each(|core| core.note_error(error, 0)))?;
    if averaged.is_empty() {
        return Ok(Vec::new());
    }
    averaged.swap(0, leader);
    if is_joining {
        cores.iter().for_each(|core| core.pass_boundary(Call::Train));
    }
    let rates = given.unwrap_or_else(ask);

    let commit = |(core, averaged): (&mut &mut Core, _)| core.driver.commit(core.model.get(), averaged);
    let committed = cores.iter_mut().zip(averaged).map(commit).collect::<Result<Vec<_>>>()?;

    let is_guarded =
        state::guard(&Vec::from_iter(cores.iter().map(|core| &**core)), committed[0].report.mode)?;

    // An error in one replica, such as drift, must not leave another halfway through its step.
    let update = |(position, committed): (usize, _)| {
        cores[position].update(rates.get(position), committed, is_guarded)
    };
    Vec::from_iter(committed.into_iter().enumerate().map(update)).into_iter().collect()
}

/// The leader's position, and the members.
fn members<'a>(cores: &'a mut [&mut Core]) -> (usize, Vec<Member<'a>>) {
    let bytes = |position: &usize| {
        let catalog = cores[*position].driver.comm.catalog();
        catalog.with_role(Role::Trainable).map(|index| catalog[index].bytes()).sum::<usize>()
    };
    let leader = (0..cores.len()).max_by_key(bytes).expect("there is at least one");
    let mut members: Vec<_> = cores.iter_mut().map(|core| (core.model.get(), &mut core.driver)).collect();
    members.swap(0, leader);
    (leader, members)
}

fn admit<'a>(members: &[Member<'a>], micro_batch: MicroBatch) -> Result<Vec<MicroBatchFor<'a>>> {
    let replicas: Vec<_> = members.iter().map(|(model, driver)| (*model, &**driver)).collect();
    let first = MicroBatchFor::check(&replicas, micro_batch)?;
    let others: Vec<_> = members[1..].iter().map(|(model, _)| first.for_follower(*model)).collect();
    Ok([first].into_iter().chain(others).collect())
}

/// Whether any rank has another micro-batch. With sharded gradients, the replicas' rounds alternate, so all ranks
/// must take equally many passes.
fn any_rank_has_more(members: &[Member], own: bool) -> Result<bool> {
    if members.len() == 1 || !members.iter().any(|(_, driver)| driver.comm.config().shards_gradients()) {
        return Ok(false);
    }
    Ok(members[0].1.comm.job().merge("joint pass", &own)?)
}

fn accumulate_each(members: &mut [Member], admitted: Vec<MicroBatchFor>) -> Result<()> {
    let mut kept = Vec::new();
    for (mut own, (_, driver)) in admitted.into_iter().zip(members) {
        hand_over(&mut kept, &mut own);
        kept.extend(driver.accumulate(own)?);
    }
    Ok(())
}

/// All members get the same decision to fail, to skip a non-finite step, or to stop. The result is empty
/// if all ranks were joining.
fn average(
    members: &mut [Member],
    micro_batch: MicroBatch,
    rates: Vec<Option<Rates>>,
) -> Result<Vec<Averaged>> {
    let mut admitted = admit(members, micro_batch)?;
    while any_rank_has_more(members, false)? {
        accumulate_each(members, admitted)?;
        admitted = admit(members, MicroBatch::empty())?;
    }
    let mut kept = Vec::new();
    let mut all = Vec::new();
    for (position, (mut own, rates)) in admitted.into_iter().zip(rates).enumerate() {
        hand_over(&mut kept, &mut own);
        // If the leader takes a step, the others do too, so only the leader can be joining.
        let is_joining = rates.is_none() && position == 0;
        // The ranks that have data may defer, unless they step several replicas.
        let request =
            Request { rates, is_joining, may_defer: is_joining && members.len() == 1, change: None };
        match members[position].1.average(own, request) {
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
    let skips = all.iter().any(|averaged| matches!(averaged.action, Action::Skip { is_non_finite: true }));
    let stops = all.iter().any(|averaged| averaged.measured.summary.says_stop());
    for averaged in &mut all {
        averaged.measured.summary.stop = stops;
        if skips {
            averaged.action = Action::Skip { is_non_finite: true };
        }
    }
    Ok(all)
}

fn hand_over(kept: &mut Vec<Kept>, to: &mut MicroBatchFor) {
    if !kept.is_empty() {
        to.origin = Origin::Kept(kept.remove(0));
    }
}
