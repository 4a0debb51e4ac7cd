//! Keeps track of which step this rank could save alone, and does so after a fault.
//!
//! A guarded step changes no weight until every rank's extras are with a peer, all ranks have rank 0's buffers, and
//! all collectives so far are known to have been sound. If the host waits for the step, a merge shows that. If the
//! step is deferred, a seal on its verdict does.
//!
//! The update needs no other rank. So a survivor has either that step whole, or the one before. It saves that only
//! if the loop has got to the [boundary](super::Boundary) after it, since a resumed run cannot enter a loop halfway.

use burn_ddp_allreduce::{Group, GroupError};
use burn_ddp_launch::internal::{StopSignal, lock, say};

use super::boundary::SharedBoundary;
use super::extras::OwnExtras;
use super::peer_copy::{FlatBuffers, PeerCopy, peer_distance};
use super::rescue::{RankState, Rescue};
use super::turns::Turn;
use crate::comm::Comm;
use crate::error::Result;
use crate::params::ReplicaState;
use crate::params::buffers::Snapshot;

const ONE_COPY: &str = "each shard has only one copy: set a shard size below the world size";
const CHANGING_EXTRAS: &str = "an extra changes between `guard_step` and `end_step`: step the schedule first";
const UNGUARDED: &str = "its weights have changed outside a guarded step of all the run's replicas";
const UNFINISHED: &str = "the loop was not done with its last step, and a resumed run would skip the rest, such as an \
    evaluation";
const UNKNOWN_EXTRAS: &str = "the lost rank may have changed extras that differ by rank since its last step";

/// A step that all ranks agreed to take.
struct Agreed {
    step: u64,
    /// Which extras differ by rank.
    differences: Vec<bool>,
    /// Which extras some rank has changed after a step, without evaluating.
    changes_quietly: Vec<bool>,
    /// Rank 0's, of each replica.
    buffers: Vec<FlatBuffers>,
}

/// What this rank does after a fault.
enum Role {
    /// It writes this step's segment, either now or if the survivors before it in the queue fail.
    Writer(u64, Turn),
    Witness(u64),
    Unable(String),
}

/// A run and its replicas share one guard. It saves when the last of them is dropped.
pub(crate) struct Guard {
    group: Group,
    rescue: Rescue,
    boundary: SharedBoundary,
    /// Each replica's number of segments.
    segments: Vec<usize>,
    /// Why no step is guarded. All ranks learn it together.
    off: Option<&'static str>,
    /// The extras as they will be after the coming step.
    extras: Option<OwnExtras>,
    /// For the agreed step and for the newest: this rank's state, and then that of the ranks that it stands in for.
    peer_copies: Vec<Vec<PeerCopy>>,
    /// Whether the extras have stayed the same from `guard_step` to `end_step`. `None` before the first `end_step`.
    are_extras_steady: Option<bool>,
    agreed: Option<Agreed>,
    /// A deferred step, until the device is known to have updated the weights.
    pending: Option<Agreed>,
    /// Each replica's state without its tensors. It is `None` unless the replica's tensors are those of the agreed
    /// step.
    marks: Vec<Option<ReplicaState>>,
    role: Option<Role>,
    shares: Vec<Option<Result<RankState, String>>>,
    /// Launchers ask the survivors to stop, which must not kill them.
    _signal: StopSignal,
}

impl Guard {
    pub(crate) fn new(
        group: &Group,
        rescue: Rescue,
        segments: Vec<usize>,
        boundary: SharedBoundary,
    ) -> Result<Self> {
        let off = segments.contains(&group.world_size()).then_some(ONE_COPY).or(rescue.obstacle());
        if off.is_none() && group.rank() == 0 {
            rescue.ask_for_time();
        }
        Ok(Self {
            group: group.clone(),
            rescue,
            boundary,
            off,
            extras: None,
            peer_copies: Vec::new(),
            are_extras_steady: None,
            agreed: None,
            pending: None,
            marks: segments.iter().map(|_| None).collect(),
            role: None,
            shares: segments.iter().map(|_| None).collect(),
            segments,
            _signal: StopSignal::listen().map_err(GroupError::from)?,
        })
    }

    pub(crate) fn is_on(&self) -> bool {
        self.off.is_none()
    }

    /// Guards the coming step, after which the program's state will be `extras`.
    pub(crate) fn arm(&mut self, extras: impl FnOnce() -> Result<OwnExtras>) -> Result<()> {
        self.extras = self.off.is_none().then(extras).transpose()?;
        Ok(())
    }

    /// Comes before the updates of `step`, in which replicas with these `buffers` take part. Collective.
    ///
    /// Returns true if this step can be saved after a fault, once each replica is [marked](Self::mark). A step that
    /// `is_deferred` must first be [adopted](Self::adopt_pending).
    pub(crate) fn secure(
        &mut self,
        comm: &Comm,
        step: u64,
        buffers: &[&Snapshot],
        is_deferred: bool,
    ) -> Result<bool> {
        let has_all_replicas = buffers.len() == self.marks.len();
        let (Some(extras), true) = (self.extras.take(), has_all_replicas) else { return Ok(false) };
        let rank = comm.rank();
        let dtypes = if rank == 0 { buffers.iter().map(|own| own.dtypes()).collect() } else { Vec::new() };
        let share = |own: &&Snapshot| FlatBuffers::of_rank_0(comm, own, is_deferred);
        let buffers = buffers.iter().map(share).collect::<Result<_>>()?;

        let own = PeerCopy { rank, step, extras, dtypes };
        let bytes = postcard::to_stdvec(&own).expect("plain data");
        let bytes = comm
            .job()
            .exchange("copy for a peer")?
            .ring_shift(bytes, peer_distance(self.group.world_size()))?;
        let theirs =
            postcard::from_bytes(&bytes).map_err(|_| comm.abort("its peer's copy does not parse"))?;
        let changes = (self.are_extras_steady == Some(false), lock(&self.boundary).changes_quietly.clone());
        let facts = (own.extras.digests(rank), changes);
        let agreed_step = self.agreed.as_ref().map(|agreed| agreed.step);
        self.peer_copies.retain(|copies| Some(copies[0].step) == agreed_step);
        self.peer_copies.push(vec![own, theirs]);

        let (digests, (have_extras_changed, changes_quietly)) = comm.job().merge("guarded step", &facts)?;
        if have_extras_changed {
            say::warn_for_job(format!(
                "a fault will not be followed by a checkpoint, because {CHANGING_EXTRAS}"
            ));
            self.off = Some(CHANGING_EXTRAS);
        }
        let differences = digests.differences();
        let copies = self.peer_copies.last_mut().expect("they were just added");
        let others = self.rescue.gather_copies(&copies[0], &differences)?;
        copies.extend(others);
        self.pending = Some(Agreed { step, differences, changes_quietly, buffers });
        if !is_deferred {
            self.adopt_pending();
        }
        Ok(true)
    }

    /// Makes the step that was last secured the one to save.
    pub(crate) fn adopt_pending(&mut self) {
        self.marks.fill_with(|| None);
        self.agreed = self.pending.take();
    }

    /// Notes what describes the replica's tensors, or with `None` that they are changing. Gives the earlier mark.
    pub(crate) fn mark(&mut self, replica: usize, state: Option<ReplicaState>) -> Option<ReplicaState> {
        std::mem::replace(&mut self.marks[replica], state)
    }

    /// Compares the extras at the end of `step` with those that were kept for it.
    pub(crate) fn check_extras(&mut self, step: u64, now: impl FnOnce() -> Result<OwnExtras>) -> Result<()> {
        if let Some(own) = self.peer_copies.last().map(|copies| &copies[0]).filter(|own| own.step == step) {
            self.are_extras_steady = Some(self.are_extras_steady != Some(false) && own.extras == now()?);
        }
        Ok(())
    }

    /// The replica is going. If this rank is to save it, `complete` gets its mark, and whether to add its tensors.
    pub(crate) fn save_on_drop(
        &mut self,
        replica: usize,
        complete: impl FnOnce(ReplicaState, bool) -> Result<RankState, String>,
    ) {
        let is_survivor = match self.group.check() {
            Err(GroupError::Failed(fault)) => fault.rank() != Some(self.group.job_rank(self.group.rank())),
            _ => false,
        };
        if is_survivor && self.role.is_none() {
            self.role = Some(self.choose_role().unwrap_or_else(Role::Unable));
        }
        if let (Some(mark), Some(Role::Writer(_, turn))) = (self.marks[replica].take(), &self.role) {
            self.shares[replica] = Some(complete(mark, turn.segment < self.segments[replica]));
        }
    }

    fn lost_rank(&self) -> Option<usize> {
        let Err(GroupError::Failed(fault)) = self.group.check() else { return None };
        fault.rank()
    }

    fn choose_role(&self) -> Result<Role, String> {
        if let Some(reason) = self.off.or((self.are_extras_steady == Some(false)).then_some(CHANGING_EXTRAS))
        {
            return Err(reason.into());
        }
        let peer_copies = self.copies_at_the_boundary();
        self.rescue.publish(&Vec::from_iter(&peer_copies)).map_err(|error| error.to_string())?;
        let (Some(agreed @ &Agreed { step, .. }), Some(_)) = (self.agreed.as_ref(), self.are_extras_steady)
        else {
            return Err("no step of all the run's replicas has been guarded".into());
        };
        if self.marks.iter().any(Option::is_none) {
            return Err(UNGUARDED.into());
        }
        if lock(&self.boundary).is_unfinished(step) {
            return Err(UNFINISHED.into());
        }
        let is_lost =
            |copy: &PeerCopy| copy.step == step && self.lost_rank() == Some(self.group.job_rank(copy.rank));
        let is_needed = |copy: &PeerCopy| copy.rank == 0 || agreed.differences.contains(&true);
        if self.peer_copies.iter().flatten().any(|copy| is_lost(copy) && is_needed(copy))
            && !peer_copies.iter().any(is_lost)
        {
            return Err(UNKNOWN_EXTRAS.into());
        }
        // Replicas may be sharded differently, and a file has the same segment of each.
        let rank = self.group.rank();
        let segment = self.rescue.segment();
        let has_file = self.segments.iter().all(|count| segment >= *count || rank % count == segment);
        if !has_file || self.rescue.is_saved(step) {
            return Ok(Role::Witness(step));
        }
        let turn = self.rescue.queue_up(step).map_err(|error| error.to_string())?;
        Ok(turn.map_or(Role::Witness(step), |turn| Role::Writer(step, turn)))
    }

    /// The ranks' extras as the loop left them after each step, as far as this rank can tell.
    fn copies_at_the_boundary(&self) -> Vec<PeerCopy> {
        let boundary = lock(&self.boundary);
        let Some(newest) = self.pending.as_ref().or(self.agreed.as_ref()) else {
            // Another survivor may have the step on which this rank has yet to agree.
            return self.peer_copies.iter().flatten().cloned().collect();
        };
        let follow = |copy: &PeerCopy| {
            let extras = boundary.extras_after(copy.step, copy.rank, &copy.extras, &newest.changes_quietly);
            Some(PeerCopy { extras: extras?, ..copy.clone() })
        };
        self.peer_copies.iter().flatten().filter_map(follow).collect()
    }

    /// It says whether this rank has written.
    fn write(&mut self, step: u64, turn: Turn) -> Result<bool, String> {
        let shares = self.shares.drain(..).flatten().collect::<Result<_, _>>()?;
        let before_rescue = lock(&self.boundary).before_rescue.take();
        if let (Some(prepare), 0) = (before_rescue, turn.segment) {
            prepare(step);
        }
        let agreed = self.agreed.as_ref().expect("a writer has a step");
        self.rescue.take_turn(turn, step, shares, &agreed.differences, &agreed.buffers)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let (step, speaks, outcome) = match self.role.take() {
            None => return,
            Some(Role::Unable(reason)) => {
                return say::warn(format!("this rank saves nothing after the fault, because {reason}"));
            }
            Some(Role::Witness(step)) => (step, false, self.rescue.wait(step)),
            Some(Role::Writer(step, turn)) => {
                let is_first_segment = turn.segment == 0;
                let outcome = self.write(step, turn);
                (step, is_first_segment && outcome != Ok(false), outcome.map(drop))
            }
        };
        match outcome {
            Err(reason) if !self.rescue.is_saved(step) => {
                say::warn(format!(
                    "step {step} could not be saved after the fault, and the older checkpoints stay: {reason}"
                ));
            }
            _ if speaks => say::info(format!("saved step {step} after the fault: resume to continue")),
            _ => {}
        }
    }
}
