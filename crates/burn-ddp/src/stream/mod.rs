//! Data that can only be read in order, and whose length is not known.

mod config;
mod lanes;
mod loader;
mod reader;
mod saved;
mod shuffler;
mod text;

use std::io;

use crate::Source;

pub use config::StreamLoaderConfig;
pub use loader::StreamLoader;
pub use text::TextLines;

/// One part of a [`Stream`], from its start.
pub type Items<'a, I> = Box<dyn Iterator<Item = io::Result<I>> + 'a>;

/// Items in parts, such as files. A part must give the same items each time that it is read.
///
/// Ranks share out the parts, so many of a similar size keep all ranks busy until an epoch ends. With fewer
/// parts than ranks, those that share one all read it, and each keeps every so many items.
#[doc(alias("IterableDataset"))]
pub trait Stream: Send + Sync + 'static {
    /// What a batch is made of.
    type Item: Send + 'static;

    /// How many parts there are.
    fn parts(&self) -> usize;

    /// The items of a part. It is called on the loader's thread.
    fn read(&self, part: usize) -> io::Result<Items<'_, Self::Item>>;

    /// Something short that changes if the items do. Ranks must agree on it, and so must a checkpoint.
    fn fingerprint(&self) -> String {
        String::new()
    }

    /// What it reads from. A resume is refused, by name, if one of these has changed.
    fn sources(&self) -> Vec<Source> {
        Vec::new()
    }

    /// The same stream, with each item passed through `change` on the loader's thread.
    fn map<T: Send + 'static, F: Fn(Self::Item) -> T + Send + Sync + 'static>(
        self,
        change: F,
    ) -> impl Stream<Item = T>
    where
        Self: Sized,
    {
        Map(self, change)
    }
}

struct Map<S, F>(S, F);

impl<S: Stream, T: Send + 'static, F: Fn(S::Item) -> T + Send + Sync + 'static> Stream for Map<S, F> {
    type Item = T;

    fn parts(&self) -> usize {
        self.0.parts()
    }

    fn read(&self, part: usize) -> io::Result<Items<'_, T>> {
        Ok(Box::new(self.0.read(part)?.map(|item| item.map(&self.1))))
    }

    fn fingerprint(&self) -> String {
        self.0.fingerprint()
    }

    fn sources(&self) -> Vec<Source> {
        self.0.sources()
    }
}
