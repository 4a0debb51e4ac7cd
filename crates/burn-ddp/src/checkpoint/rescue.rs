//! The survivors of a fault save a checkpoint, with only the folder to talk through.
//!
//! Each puts its keepsakes in a meeting folder, and tries to claim its segment of the step that it has whole.
//! Those that succeed write an ordinary draft. So a checkpoint appears only if one step has all its segments.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use burn_ddp_allreduce::Group;

use super::keepsake::{HostBuffers, Keepsake, peer_distance};
use super::{Claim, Draft, Folder, FrozenWeights, capture, join};
use crate::config::Precision;
use crate::params::{Layout, State};

/// How long a survivor waits for those that it needs, which may be busy with a forward pass.
const MUSTER: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(20);

/// One replica's state on this rank, apart from its buffers.
pub(crate) struct Share {
    pub(crate) state: State,
    pub(crate) layout: Arc<Layout>,
    pub(crate) precision: Precision,
}

/// The right to write one segment. Its lock shows the others that the writer lives.
pub(crate) struct Duty {
    pub(crate) segment: usize,
    _locked: File,
}

pub(crate) struct Rescue {
    group: Group,
    folder: Folder,
    /// A run's own saves count from 1.
    name: String,
    /// The most that any replica has.
    segments: usize,
    _claim: Option<Arc<Claim>>,
}

impl Rescue {
    pub(crate) fn new(
        group: &Group,
        folder: &Folder,
        run: &str,
        claim: Option<Arc<Claim>>,
        segments: usize,
    ) -> Self {
        // Survivors may save two steps, and the earlier must not push out the later.
        let folder = folder.keeping_at_least(2);
        Self { group: group.clone(), folder, name: format!("{run}-0"), segments, _claim: claim }
    }

    pub(crate) fn segment(&self) -> usize {
        self.group.rank() % self.segments
    }

    /// Keeps the launcher from killing the survivors while they find each other.
    pub(crate) fn ask_for_time(&self) {
        self.group.ask_for_grace(MUSTER + Duration::from_secs(5));
    }

    pub(crate) fn is_saved(&self, step: u64) -> bool {
        self.folder.newest_step() >= Some(step)
    }

    pub(crate) fn publish(&self, keepsakes: &[&Keepsake]) -> io::Result<()> {
        let file = self.meeting(format!("keepsakes-{}", self.group.rank()));
        let unfinished = file.with_extension("part");
        fs::create_dir_all(self.folder.draft_path(&self.name))?;
        fs::write(&unfinished, postcard::to_stdvec(keepsakes).map_err(io::Error::other)?)?;
        fs::rename(unfinished, file)
    }

    /// `None` if another survivor was first.
    pub(crate) fn claim(&self, step: u64) -> io::Result<Option<Duty>> {
        let file = match File::create_new(self.claim_file(step, self.segment())) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
            file => file?,
        };
        // Without locks, the others wait for a dead writer until the deadline.
        let _ = file.lock();
        self.group.ask_for_grace(MUSTER + self.group.timeout());
        Ok(Some(Duty { segment: self.segment(), _locked: file }))
    }

    /// Writes the segment's file, and those of its copies' ranks if there are `differences` in the extras. It
    /// returns once the checkpoint is there.
    pub(crate) fn write(
        &self,
        duty: Duty,
        step: u64,
        shares: Vec<Share>,
        differences: &[bool],
    ) -> Result<(), String> {
        let deadline = Instant::now() + MUSTER;
        let first = self.keepsake(0, step, deadline)?;
        let writers = if differences.contains(&true) { self.group.world_size() } else { self.segments };
        let extras = |rank| {
            let own = if differences.contains(&true) {
                self.keepsake(rank, step, deadline)?.extras
            } else {
                first.extras.clone()
            };
            Ok::<_, String>(own.into_stored(rank, differences))
        };
        let frozen = FrozenWeights::unlinked(shares.iter().map(|share| share.state.frozen_stamp).collect());
        let part = |(Share { state, layout, precision }, buffers): (Share, &HostBuffers)| {
            let state = State { buffers: buffers.clone().into_snapshot(&layout.catalog), ..state };
            capture(state, &layout, precision, duty.segment, true)
        };
        let parts = shares.into_iter().zip(&first.buffers).map(part).collect::<Result<_, _>>()?;
        let (run, pieces) = join(parts, extras(duty.segment)?, duty.segment);
        let draft = Draft::new(&self.folder, &format!("{}-{step}", self.name), run, writers, frozen);
        draft.contribute(duty.segment, pieces).outcome?;
        for rank in (duty.segment..writers).step_by(self.segments).skip(1) {
            draft.contribute(rank, extras(rank)?.into_pieces(rank)).outcome?;
        }
        self.wait_while(step, || draft.commit_if_complete())
    }

    /// Stays until the checkpoint is there, so that the job does not start again without it.
    pub(crate) fn wait(&self, step: u64) -> Result<(), String> {
        self.wait_while(step, || Ok(()))
    }

    fn wait_while(&self, step: u64, each_time: impl Fn() -> Result<(), String>) -> Result<(), String> {
        let started = Instant::now();
        let has_writer = |segment: &usize| {
            File::open(self.claim_file(step, *segment)).is_ok_and(|file| file.try_lock_shared().is_err())
        };
        while !self.is_saved(step) {
            if started.elapsed() > MUSTER
                && let Some(segment) = (0..self.segments).find(|segment| !has_writer(segment))
            {
                return Err(format!("no survivor has written shard {segment} of it"));
            }
            if started.elapsed() > MUSTER + self.group.timeout() {
                return Err(
                    "its files were not finished in time, or the machines do not share the folder".into()
                );
            }
            each_time()?;
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    fn keepsake(&self, rank: usize, step: u64, deadline: Instant) -> Result<Keepsake, String> {
        let size = self.group.world_size();
        let peer = (rank + peer_distance(size)) % size;
        let read = |holder: usize| {
            let bytes = fs::read(self.meeting(format!("keepsakes-{holder}"))).ok()?;
            let all: Vec<Keepsake> = postcard::from_bytes(&bytes).ok()?;
            all.into_iter().find(|keepsake| (keepsake.rank, keepsake.step) == (rank, step))
        };
        loop {
            if let Some(keepsake) = read(rank).or_else(|| read(peer)) {
                return Ok(keepsake);
            }
            if Instant::now() > deadline {
                return Err(format!(
                    "rank {rank} is lost, and so is rank {peer}, which had a copy of its own state"
                ));
            }
            std::thread::sleep(POLL);
        }
    }

    fn claim_file(&self, step: u64, segment: usize) -> PathBuf {
        self.meeting(format!("writer-{step}-{segment}"))
    }

    fn meeting(&self, file: String) -> PathBuf {
        self.folder.draft_path(&self.name).join(file)
    }
}
