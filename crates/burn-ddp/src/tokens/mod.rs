//! Tokenised texts and chats in a file, and their way into a language model's batches.

mod batch;
mod file;
mod packed;
mod writer;

pub use batch::{PackBatcher, PackedBatch};
pub use file::{TokenDataset, TokenRecord};
pub use packed::{Cuts, Pack, PackedDataset};
pub use writer::TokenWriter;
