//! One file of a checkpoint, in Burn's burnpack format.

use std::io;
use std::path::Path;

use burn_pack::{Reader, Scalar, Tensor, Writer};

/// A tensor's bytes may be in memory, on the disk or on another rank, and are fetched when they are used.
pub(crate) struct Pack {
    pub(super) tensors: Vec<Tensor>,
    pub(super) scalars: Vec<(String, Scalar)>,
}

impl Pack {
    /// Reads only the header.
    pub(super) fn read(checkpoint: &Path, file: &str) -> Result<Self, String> {
        let unreadable = |error| format!("could not read {file}: {error}");
        let reader = Reader::from_file_exact(checkpoint.join(file)).map_err(unreadable)?;
        let scalars = reader.scalars().clone().into_iter().collect();
        Ok(Self { tensors: reader.into_tensors().map_err(unreadable)?, scalars })
    }

    /// Writes one tensor at a time, and does not sync.
    pub(super) fn write(self, file: &Path) -> io::Result<()> {
        let add = |writer: Writer, (name, value): &(String, Scalar)| writer.with_scalar(name, *value);
        let writer = self.scalars.iter().fold(Writer::new(self.tensors), add);
        // Burn's other form has a sync of its own, which SMB refuses.
        writer.write_to_file_in_place(file).map_err(|error| io::Error::other(error.to_string()))
    }
}
