//! The files that data comes from, so that a resumed run notices when one has changed.

use serde::{Deserialize, Serialize};

/// Something that data is read from, such as a file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    name: String,
    digest: String,
    #[serde(skip)]
    advice: Option<String>,
}

impl Source {
    /// `name` is for messages, and may change. `digest` is anything short that changes with the contents.
    pub fn new(name: impl ToString, digest: impl ToString) -> Self {
        Self { name: name.to_string(), digest: digest.to_string(), advice: None }
    }

    /// Adds to the error how this program starts a new run from a checkpoint's weights.
    #[must_use]
    pub fn with_advice(self, advice: impl ToString) -> Self {
        Self { advice: Some(advice.to_string()), ..self }
    }
}

/// Names the first source that differs from the one that a checkpoint has in its place.
pub(crate) fn check_unchanged(saved: &[Source], own: &[Source]) -> Result<(), String> {
    match saved.iter().zip(own).find(|(saved, own)| saved.digest != own.digest) {
        None => Ok(()),
        Some((_, Source { name, advice, .. })) => Err(format!(
            "{name} has changed since the checkpoint: restore it, or start a new run from the checkpoint's weights{}",
            advice.as_ref().map_or(String::new(), |advice| format!(" ({advice})"))
        )),
    }
}
