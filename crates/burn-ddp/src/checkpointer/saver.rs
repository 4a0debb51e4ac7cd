//! Takes the state of replicas and extras, and has it written.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::First;
use burn_ddp_launch::internal::say;

use crate::checkpoint::{
    self, Access, Claim, Contribution, Draft, Extras, Folder, FrozenWeights, Guard, OwnExtras, RankState,
    Rescue, SharedBoundary,
};
use crate::error::Result;
use crate::job::clock::{self, Activity};
use crate::job::{Job, agree};
use crate::params::ReplicaState;
use crate::{DdpError, Together};

/// Writes the checkpoints of one folder in the background.
#[derive(Debug)]
pub(crate) struct Saver {
    group: Group,
    access: Access,
    folder: Folder,
    /// On rank 0.
    claim: Option<Arc<Claim>>,
    /// Tells this run's drafts from those of one that was killed.
    run: String,
    saves: u64,
    writing: Option<(Draft, JoinHandle<Contribution>)>,
    pub(crate) resumed_from: Option<PathBuf>,
}

impl Saver {
    pub(super) fn start(
        group: &Group,
        access: Access,
        folder: Folder,
        claim: Option<Claim>,
        damaged: &[&String],
        resumed_from: Option<PathBuf>,
    ) -> Result<Self> {
        let tidied = if group.rank() == 0 { folder.prepare(damaged) } else { Ok(String::new()) };
        let fail = |reason| DdpError::checkpoint(folder.path(""), reason);
        let First(run) = agree::on_outcome(group, "checkpoint folder", tidied.map(First), fail)?;
        Ok(Self {
            group: group.clone(),
            access,
            folder,
            claim: claim.map(Arc::new),
            run,
            saves: 0,
            writing: None,
            resumed_from,
        })
    }

    /// [`Checkpointer::save`](super::Checkpointer::save).
    pub(crate) fn save(&mut self, replicas: &mut Together, extras: &Extras) -> Result<()> {
        clock::during(&self.group.clone(), Activity::Aside, || {
            replicas.confirmed()?;
            self.wait()?;
            self.write(replicas.rank_states()?, &extras.names(), extras.own(self.group.rank()))
        })
    }

    /// Starts to write this rank's part of each replica, and its extras. The last save must be over. Collective.
    pub(crate) fn write(
        &mut self,
        replicas: Vec<Result<RankState, String>>,
        extra_names: &[String],
        extras: Result<OwnExtras, String>,
    ) -> Result<()> {
        let fail = |reason| DdpError::checkpoint(self.folder.path(""), reason);
        let replicas: Vec<_> =
            agree::on_success(&self.group, "checkpoint state", replicas.into_iter().collect(), fail)?;
        // Under PowerSGD every rank has a state of its own.
        let holds = |replica: &RankState| match replica.state.compression {
            Some(_) => self.group.world_size(),
            None => replica.layout.segments(),
        };
        let holders = replicas.iter().map(holds).max().expect("there is a replica");
        let stored = OwnExtras::store(extras, &self.group, fail)?;
        let rank = self.group.rank();
        let writers = checkpoint::writers(holders, &stored, self.group.world_size());
        self.saves += 1;
        let name = format!("{}-{}", self.run, self.saves);
        let frozen = self.link_frozen(&replicas, &name)?;
        let capture = |(position, RankState { state, layout, precision }): (usize, _)| {
            let state = ReplicaState { frozen_stamp: frozen.stamps[position], ..state };
            checkpoint::capture(state, &layout, precision, rank, frozen.must_be_written())
        };
        let parts = (self.claim.as_deref().map_or(Ok(()), Claim::note_save))
            .and_then(|()| replicas.into_iter().enumerate().map(capture).collect());
        let parts = agree::on_success(&self.group, "checkpoint copy", parts, fail);
        if parts.is_err() && rank == 0 {
            // It may have links to frozen weights.
            self.folder.discard(&name);
        }
        let (run, pieces) = checkpoint::join(parts?, extra_names, stored, rank);

        let draft = Draft::new(&self.folder, &name, run, writers, frozen);
        let write = draft.start(&self.access, pieces)?;
        self.writing = Some((draft, std::thread::spawn(write)));
        Ok(())
    }

    /// What lets the survivors of a fault save `replicas` here.
    pub(crate) fn guard(
        &self,
        replicas: &Together,
        extras: &Extras,
        boundary: &SharedBoundary,
    ) -> Result<Guard> {
        let segments = Vec::from_iter(replicas.drivers().map(|driver| driver.comm.layout().segments()));
        let most = *segments.iter().max().expect("there is a replica");
        let rescue =
            Rescue::new(&self.access, &self.folder, &self.run, self.claim.clone(), most, extras.names());
        Guard::new(&self.group, rescue, segments, boundary.clone())
    }

    /// Rank 0's stamps and links count. Collective.
    fn link_frozen(&self, replicas: &[RankState], draft: &str) -> Result<FrozenWeights> {
        let stamps: Vec<_> = replicas.iter().map(|replica| replica.state.frozen_stamp).collect();
        if stamps.iter().all(Option::is_none) {
            return Ok(FrozenWeights::unlinked(stamps));
        }
        let own = (self.group.rank() == 0).then(|| FrozenWeights::link(&self.folder, draft, stamps));
        Ok(agree::on_first(&self.group, "frozen weights", own)?.expect("rank 0 has looked"))
    }

    /// Whether this rank is still at work on the last save.
    pub(crate) fn is_writing(&self) -> bool {
        self.writing.as_ref().is_some_and(|(_, writer)| !writer.is_finished())
    }

    /// [`Checkpointer::wait`](super::Checkpointer::wait).
    pub(crate) fn wait(&mut self) -> Result<()> {
        let Some((draft, writer)) = self.writing.take() else { return Ok(()) };
        let fail = |reason| {
            DdpError::checkpoint(
                self.folder.path(""),
                format!("could not save step {}: {reason}", draft.step()),
            )
        };
        let panicked = |_| Contribution { is_committer: true, outcome: Err("the writer panicked".into()) };
        let Contribution { is_committer, outcome } = writer.join().unwrap_or_else(panicked);
        let has_committer = Job::of(&self.group).merge("checkpoint committer", &is_committer)?;
        let written = agree::on_outcome(&self.group, "checkpoint write", outcome, fail);
        if has_committer {
            return written;
        }
        let concluded = if self.group.rank() == 0 { draft.conclude(written.is_ok()) } else { Ok(()) };
        written?;
        agree::on_outcome(&self.group, "checkpoint commit", concluded, fail)
    }
}

impl Drop for Saver {
    /// Finishes this rank's part, so that a program that ends early still leaves its checkpoint.
    fn drop(&mut self) {
        if let Some((draft, writer)) = self.writing.take()
            && let Ok(Contribution { outcome: Err(reason), .. }) = writer.join()
        {
            say::error(format!("could not save step {}: {reason}", draft.step()));
        }
    }
}
