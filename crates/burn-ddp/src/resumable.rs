//! State beside the replica that a checkpoint keeps.

use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn::tensor::Bytes;

/// Something that is saved with a checkpoint. Loaders and all of Burn's `LrScheduler`s are.
pub trait Resumable {
    /// Its state, or why that cannot be had.
    fn save(&self) -> Result<Vec<u8>, String>;

    /// Takes on a state that `save` gave, or says why it does not fit.
    fn restore(&mut self, saved: &[u8]) -> Result<(), String>;
}

impl<S: LrScheduler> Resumable for S {
    fn save(&self) -> Result<Vec<u8>, String> {
        Ok(self.to_record().into_bytes().map_err(|error| error.to_string())?.to_vec())
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        let record = LrSchedulerRecord::from_bytes(Bytes::from_bytes_vec(saved.to_vec()));
        self.load_record(record.map_err(|_| "it is not a schedule's state")?);
        Ok(())
    }
}
