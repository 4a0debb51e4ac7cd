//! Data that can only be read in order, and whose length is not known.

mod buffer;
mod loader;
mod saved;
mod shards;
mod text;

use std::io;

pub use self::loader::StreamLoader;
pub use self::text::TextLines;
use super::Source;

/// One part of a [`Stream`], from its start.
pub type Items<'a, I> = Box<dyn Iterator<Item = io::Result<I>> + 'a>;

/// Items in parts, such as files. A part must give the same items each time that it is read.
///
/// Ranks share out the parts, so many of a similar size keep all ranks busy until an epoch ends. With fewer
/// parts than ranks, those that share one all read it, and each keeps every so many items.
///
/// A [`StreamLoader`] gives `None` to a rank whose share has run out:
///
/// ```
/// # use burn::{data::dataloader::batcher::Batcher, nn::LinearConfig, optim::SgdConfig, prelude::*};
/// # use burn_ddp::{MicroBatch, Stream, StreamLoaderConfig, TextLines};
/// # struct Column;
/// # impl Batcher<f32, Tensor<2>> for Column {
/// #     fn batch(&self, items: Vec<f32>, device: &Device) -> Tensor<2> {
/// #         Tensor::<1>::from_data(&items[..], device).unsqueeze_dim(1)
/// #     }
/// # }
/// # let group = burn_ddp::GroupConfig::new().init()?;
/// # let model = LinearConfig::new(1, 1).init(&group.device().autodiff());
/// # let mut replica = burn_ddp::DdpConfig::new().init(&group, model, SgdConfig::new().init())?;
/// let lengths = TextLines::new(["LICENSE-MIT", "LICENSE-APACHE"])?.map(|line| line.len() as f32);
/// let loader = StreamLoaderConfig::new(32).with_shuffle(0).init(&group, lengths, Column)?;
/// for batch in loader.iter() {
///     let loss = batch?.map_or(MicroBatch::empty(), |x: Tensor<2>| {
///         (replica.model().forward(x.clone()).square().mean(), x.dims()[0]).into()
///     });
///     replica.step(1e-5, loss)?;
/// }
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
#[doc(alias("IterableDataset"))]
pub trait Stream: Send + Sync + 'static {
    /// What a batch is made of.
    type Item: Send + 'static;

    /// How many parts there are.
    fn parts(&self) -> usize;

    /// The items of a part. It is called on the loader's threads.
    fn read(&self, part: usize) -> io::Result<Items<'_, Self::Item>>;

    /// Something short that changes if the items do. Ranks must agree on it, and so must a checkpoint.
    fn fingerprint(&self) -> String {
        String::new()
    }

    /// What it reads from. A resume is refused, by name, if one of these has changed.
    fn sources(&self) -> Vec<Source> {
        Vec::new()
    }

    /// The same stream, with each item passed through `change` as it is read.
    fn map<T: Send + 'static, F: Fn(Self::Item) -> T + Send + Sync + 'static>(
        self,
        change: F,
    ) -> impl Stream<Item = T>
    where
        Self: Sized,
    {
        Map(self, move |_, item| change(item))
    }
}

/// Passes each item through a function, with its part and its number in that part.
struct Map<S, F>(S, F);

impl<S: Stream, T: Send + 'static, F: Fn([u64; 2], S::Item) -> T + Send + Sync + 'static> Stream
    for Map<S, F>
{
    type Item = T;

    fn parts(&self) -> usize {
        self.0.parts()
    }

    fn read(&self, part: usize) -> io::Result<Items<'_, T>> {
        let items = self.0.read(part)?.zip(0..);
        Ok(Box::new(items.map(move |(item, number)| Ok(self.1([part as u64, number], item?)))))
    }

    fn fingerprint(&self) -> String {
        self.0.fingerprint()
    }

    fn sources(&self) -> Vec<Source> {
        self.0.sources()
    }
}
