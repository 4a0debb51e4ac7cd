//! The survivors of a fault save a checkpoint, with only the folder to talk through.
//!
//! Each puts its peer copies in a meeting folder, and queues up to write its segment of the step that it has whole.
//! The first of each queue that lives writes into an ordinary draft. So a checkpoint appears only if one step has all its segments.
//!
//! They do not form a new group, because that would need a hub. This way rank 0 can be lost like any other.
//!
//! Only ranks that see the folder take part. If some do not, each step leaves the others with all the peer copies that
//! a save needs, since a rank's peer may be remote.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use burn_ddp_allreduce::{Group, GroupError};

use super::draft::Desk;
use super::peer_copy::{FlatBuffers, PeerCopy, peer_distance};
use super::turns::{Queues, Turn};
use super::{Access, Claim, Draft, Folder, FrozenWeights, capture, join};
use crate::config::Precision;
use crate::job::Job;
use crate::params::{Layout, ReplicaState};

/// How long a survivor waits for those that it needs, which may be busy with a forward pass.
const MUSTER: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(20);
const NO_WHOLE_COPY: &str = "the machine that keeps the folder has no whole copy of the model: \
    shard within each machine, or share the folder";
const REMOTE: &str = "it does not see the folder, which leaves the save to the first machine's ranks";

/// One replica's state on this rank, apart from its buffers.
pub(crate) struct RankState {
    pub(crate) state: ReplicaState,
    pub(crate) layout: Arc<Layout>,
    pub(crate) precision: Precision,
}

pub(crate) struct Rescue {
    group: Group,
    access: Access,
    folder: Folder,
    /// A run's own saves count from 1.
    name: String,
    /// The most that any replica has.
    segments: usize,
    extra_names: Vec<String>,
    _claim: Option<Arc<Claim>>,
}

impl Rescue {
    pub(crate) fn new(
        access: &Access,
        folder: &Folder,
        run: &str,
        claim: Option<Arc<Claim>>,
        segments: usize,
        extra_names: Vec<String>,
    ) -> Self {
        // Survivors may save two steps, and the earlier must not push out the later.
        let folder = folder.keeping_at_least(2);
        Self {
            group: access.group.clone(),
            access: access.clone(),
            folder,
            name: format!("{run}-0"),
            segments,
            extra_names,
            _claim: claim,
        }
    }

    /// Why no fault can be followed by a save.
    pub(crate) fn obstacle(&self) -> Option<&'static str> {
        let held = BTreeSet::from_iter(self.access.local_ranks().map(|rank| rank % self.segments));
        (held.len() < self.segments).then_some(NO_WHOLE_COPY)
    }

    /// If any rank is remote, gives rank 0's copy, and every rank's if there are `differences` in the extras. Collective.
    pub(crate) fn gather_copies(
        &self,
        own: &PeerCopy,
        differences: &[bool],
    ) -> Result<Vec<PeerCopy>, GroupError> {
        if self.access.first_remote().is_none() {
            return Ok(Vec::new());
        }
        let own = (own.rank == 0 || differences.contains(&true)).then(|| own.clone());
        let all = Job::of(&self.group).exchange("copies for the first machine")?.all_gather(&own)?;
        Ok(all.into_iter().flatten().collect())
    }

    fn is_remote(&self) -> bool {
        self.access.is_remote(self.group.rank())
    }

    pub(crate) fn segment(&self) -> usize {
        self.group.rank() % self.segments
    }

    /// Keeps the launcher from killing the survivors while they find each other.
    pub(crate) fn ask_for_time(&self) {
        self.group.ask_for_grace(MUSTER + Duration::from_secs(5));
    }

    pub(crate) fn is_saved(&self, step: u64) -> bool {
        !self.is_remote() && self.folder.newest_step() >= Some(step)
    }

    pub(crate) fn publish(&self, peer_copies: &[&PeerCopy]) -> io::Result<()> {
        if self.is_remote() {
            return Err(io::Error::other(REMOTE));
        }
        let file = self.meeting(format!("peer-copies-{}", self.group.rank()));
        fs::create_dir_all(self.folder.draft_path(&self.name))?;
        crate::whole_file::write(&file, postcard::to_stdvec(peer_copies).map_err(io::Error::other)?)
    }

    /// `None` if enough other survivors were first.
    pub(crate) fn queue_up(&self, step: u64) -> io::Result<Option<Turn>> {
        let turn = self.queues(step).join(self.segment())?;
        self.group.ask_for_grace(MUSTER + self.group.timeout());
        Ok(turn)
    }

    fn queues(&self, step: u64) -> Queues {
        Queues::new(&self.folder.draft_path(&self.name), step, self.group.heartbeat_timeout())
    }

    fn desk(&self, step: u64) -> Desk {
        Desk {
            own: self.meeting(format!("rank-{}", self.group.rank())),
            receipts: self.meeting(format!("receipts-{step}")),
        }
    }

    /// Waits for its turn, and then writes. It returns once the checkpoint is there, and says whether its turn came.
    pub(crate) fn take_turn(
        &self,
        turn: Turn,
        step: u64,
        shares: Vec<RankState>,
        differences: &[bool],
        buffers: &[FlatBuffers],
    ) -> Result<bool, String> {
        let desk = self.desk(step);
        let mut shares = Some(shares);
        let mut draft = None;
        self.wait_while(step, |queues| {
            if let Some(shares) = shares.take_if(|_| queues.first_alive(turn.segment) >= Some(turn.number)) {
                draft = Some(self.write(turn.segment, step, shares, differences, buffers)?);
            }
            draft
                .iter()
                .try_for_each(|draft| draft.commit_if_complete(&desk))
                .map_err(|error| error.to_string())
        })?;
        Ok(draft.is_some())
    }

    /// Writes the segment's file, and those of its copies' ranks if there are `differences` in the extras.
    fn write(
        &self,
        segment: usize,
        step: u64,
        shares: Vec<RankState>,
        differences: &[bool],
        buffers: &[FlatBuffers],
    ) -> Result<Draft, String> {
        let deadline = Instant::now() + MUSTER;
        let first = self.peer_copy(0, step, deadline)?;
        let writers = if differences.contains(&true) { self.group.world_size() } else { self.segments };
        let extras = |rank| {
            let own = if differences.contains(&true) {
                self.peer_copy(rank, step, deadline)?.extras
            } else {
                first.extras.clone()
            };
            Ok::<_, String>(own.into_stored(rank, differences))
        };
        let frozen = FrozenWeights::unlinked(shares.iter().map(|share| share.state.frozen_stamp).collect());
        let part = |(position, RankState { state, layout, precision }): (usize, _)| {
            let buffers = buffers[position].to_snapshot(&first.dtypes[position], &layout.catalog)?;
            capture(ReplicaState { buffers, ..state }, &layout, precision, segment, true)
        };
        let parts = shares.into_iter().enumerate().map(part).collect::<Result<_, _>>()?;
        let (run, pieces) = join(parts, &self.extra_names, extras(segment)?, segment);
        let draft = Draft::new(&self.folder, &format!("{}-{step}", self.name), run, writers, frozen);
        let contribute = |rank, pieces| {
            draft.contribute_from(&self.desk(step), rank, pieces).map_err(|error| error.to_string())
        };
        // The segment's own receipt comes last, and so stands for all.
        for rank in (segment..writers).step_by(self.segments).skip(1) {
            contribute(rank, extras(rank)?.into_pieces(rank))?;
        }
        contribute(segment, pieces)?;
        Ok(draft)
    }

    /// Stays until the checkpoint is there, so that the job does not start again without it.
    pub(crate) fn wait(&self, step: u64) -> Result<(), String> {
        self.wait_while(step, |_| Ok(()))
    }

    fn wait_while(
        &self,
        step: u64,
        mut each_time: impl FnMut(&mut Queues) -> Result<(), String>,
    ) -> Result<(), String> {
        let started = Instant::now();
        let desk = self.desk(step);
        let mut queues = self.queues(step);
        while !self.is_saved(step) {
            each_time(&mut queues)?;
            let unwritten = (0..self.segments).filter(|segment| !desk.is_written(*segment));
            let orphans: Vec<_> =
                unwritten.filter(|segment| queues.first_alive(*segment).is_none()).collect();
            if let (Some(segment), true) = (orphans.first(), started.elapsed() > MUSTER) {
                return Err(format!("no survivor has written shard {segment} of it"));
            }
            let is_deserted =
                |queues: &mut Queues| (0..self.segments).all(|segment| queues.first_alive(segment).is_none());
            if started.elapsed() > MUSTER && is_deserted(&mut queues) {
                return Err("no survivor is left to finish it".into());
            }
            if started.elapsed() > MUSTER + self.group.timeout() {
                return Err("its files were not finished in time".into());
            }
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    fn peer_copy(&self, rank: usize, step: u64, deadline: Instant) -> Result<PeerCopy, String> {
        let size = self.group.world_size();
        let peer = (rank + peer_distance(size)) % size;
        let is_wanted = |peer_copy: &PeerCopy| (peer_copy.rank, peer_copy.step) == (rank, step);
        let read = |holder: usize| {
            let bytes = fs::read(self.meeting(format!("peer-copies-{holder}"))).ok()?;
            let all: Vec<PeerCopy> = postcard::from_bytes(&bytes).ok()?;
            all.into_iter().find(is_wanted)
        };
        loop {
            if let Some(peer_copy) = [rank, peer, self.group.rank()].into_iter().find_map(read) {
                return Ok(peer_copy);
            }
            if Instant::now() > deadline {
                return Err(format!(
                    "rank {rank} is lost, and so is rank {peer}, which had a copy of its own state"
                ));
            }
            std::thread::sleep(POLL);
        }
    }

    fn meeting(&self, file: String) -> PathBuf {
        self.folder.draft_path(&self.name).join(file)
    }
}
