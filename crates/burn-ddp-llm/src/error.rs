//! The errors of this crate. Inside it, `anyhow` collects the file and the line that a cause belongs to.

use burn_ddp::{DdpError, GroupError};

/// Why a model or its data could not be used. Control characters from files are escaped in its text.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LlmError {
    /// The model could not be downloaded.
    #[error("{0}")]
    Hub(String),
    /// A file of the model or its adapter is missing, damaged, or has a setting that is not implemented.
    #[error("{0}")]
    Model(String),
    /// A file or a record cannot be read, or the chat template cannot render it.
    #[error("{0}")]
    Data(String),
    /// A result could not be written.
    #[error("{0}")]
    Publish(String),
    /// The work given to [`on_rank_0`](crate::on_rank_0) has failed.
    #[error("{0}")]
    Rank0(String),
    /// Training or communication failed.
    #[error(transparent)]
    Ddp(#[from] DdpError),
}

impl From<GroupError> for LlmError {
    fn from(error: GroupError) -> Self {
        Self::Ddp(error.into())
    }
}

/// Runs `work`, and gives its error this `kind`, unless it has one already or is the group's.
pub(crate) fn typed<T>(
    kind: fn(String) -> LlmError,
    work: impl FnOnce() -> anyhow::Result<T>,
) -> Result<T, LlmError> {
    work().map_err(|error| {
        let text = printable(&format!("{error:#}"));
        match error.downcast::<LlmError>().or_else(|error| error.downcast::<GroupError>().map(Into::into)) {
            Ok(LlmError::Rank0(_)) => kind(text),
            Ok(error) => error,
            Err(error) => match error.downcast() {
                Ok(error @ DdpError::Group(_)) => LlmError::Ddp(error),
                _ => kind(text),
            },
        }
    })
}

/// `text` with every control character but the line feed escaped, so that a terminal obeys none.
pub(crate) fn printable(text: &str) -> String {
    let escape = |sign: char| {
        if sign.is_control() && sign != '\n' { sign.escape_default().to_string() } else { sign.into() }
    };
    text.chars().map(escape).collect()
}
