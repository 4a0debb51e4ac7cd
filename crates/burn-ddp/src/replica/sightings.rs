//! Remembers which weights the program has just looked at, so that a run keeps the model that was scored.

/// One of a replica's two sets of weights.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Version {
    Live,
    Average,
}

/// What has been handed out since the last step or score.
#[derive(Default)]
pub(super) struct Sightings {
    step: u64,
    evaluated: Vec<Version>,
    copied: Vec<Version>,
    /// Several scores may come from one evaluation, so the lists last until the next.
    is_scored: bool,
}

impl Sightings {
    pub(super) fn note_evaluation(&mut self, step: u64, version: Version) {
        self.start_anew_if_due(step);
        self.evaluated.retain(|other| *other != version);
        self.evaluated.push(version);
    }

    pub(super) fn note_copy(&mut self, step: u64, version: Version) {
        self.start_anew_if_due(step);
        self.copied.retain(|other| *other != version);
        self.copied.push(version);
    }

    fn start_anew_if_due(&mut self, step: u64) {
        if self.step != step || self.is_scored {
            *self = Self { step, ..Self::default() };
        }
    }

    /// The weights that a score is of. `None` if it could be of either.
    pub(super) fn score(&mut self, step: u64) -> Option<Version> {
        self.is_scored = true;
        match (&self.evaluated[..], &self.copied[..]) {
            _ if self.step != step => Some(Version::Live),
            ([], []) => Some(Version::Live),
            ([only], _) | ([], [only]) => Some(*only),
            _ => None,
        }
    }
}
