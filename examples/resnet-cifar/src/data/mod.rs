//! The images: where they come from, and how they become batches.

mod cifar;
mod download;

use std::time::Duration;

use anyhow::{Result, anyhow};
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError};
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{Group, SampleRng};
pub use cifar::Edition;

use super::args::Args;

/// Labelled images as bytes, channel by channel.
pub struct Images {
    pub shape: [usize; 3],
    pub classes: usize,
    pixels: Vec<u8>,
    labels: Vec<u8>,
    /// Each channel's mean and deviation over the training set.
    moments: Vec<(f32, f32)>,
}

/// One normalised image.
#[derive(Clone)]
pub struct Image {
    pixels: Vec<f32>,
    label: i32,
    index: usize,
}

pub struct Batch {
    pub images: Tensor<4>,
    pub labels: Tensor<1, Int>,
}

/// The training set and the test set.
pub fn load(args: &Args, group: &Group) -> Result<(Images, Images)> {
    let place = args.data.clone().or(args.download.map(|_| "data".into()));
    if let (Some(edition), Some(place)) = (args.download, &place) {
        let fetched =
            if group.local_rank() == 0 { download::ensure(edition, place, &args.mirror) } else { Ok(()) };
        group.barrier_within(Duration::from_secs(24 * 3600))?;
        let failures = group.exchange(&fetched.err().map(|error| format!("{error:#}")))?;
        failures.into_iter().flatten().next().map_or(Ok(()), |failure| Err(anyhow!(failure)))?;
    }
    let [mut train, mut test] =
        place.map_or_else(|| Ok(digits()), |place| cifar::read(&place, args.download))?;
    train.moments = train.measure();
    test.moments.clone_from(&train.moments);
    Ok((train, test))
}

/// The UCI handwritten digits of Alpaydin and Kaynak, with every fifth held out.
fn digits() -> [Images; 2] {
    let digits = smartcore::dataset::digits::load_dataset();
    let mut sets = [(); 2].map(|()| Images::new([1, 8, 8], 10));
    for (index, (pixels, label)) in digits.data.chunks(64).zip(digits.target).enumerate() {
        let set = &mut sets[usize::from(index % 5 == 4)];
        set.pixels.extend(pixels.iter().map(|pixel| *pixel as u8));
        set.labels.push(label as u8);
    }
    sets
}

impl Images {
    fn new(shape: [usize; 3], classes: usize) -> Self {
        Self { shape, classes, pixels: Vec::new(), labels: Vec::new(), moments: Vec::new() }
    }

    fn planes(&self) -> std::slice::Chunks<'_, u8> {
        self.pixels.chunks(self.shape[1] * self.shape[2])
    }

    fn measure(&self) -> Vec<(f32, f32)> {
        let moments = |channel| {
            let pixels =
                self.planes().skip(channel).step_by(self.shape[0]).flatten().map(|pixel| u64::from(*pixel));
            let (sum, squares) =
                pixels.fold((0, 0), |(sum, squares), pixel| (sum + pixel, squares + pixel * pixel));
            let [mean, square] =
                [sum, squares].map(|total| total as f64 / (self.pixels.len() / self.shape[0]) as f64);
            (mean as f32, (square - mean * mean).max(1.0).sqrt() as f32)
        };
        (0..self.shape[0]).map(moments).collect()
    }
}

impl Dataset<Image> for Images {
    fn get(&self, index: usize) -> Result<Image, DatasetError> {
        let mut pixels = Vec::with_capacity(self.shape.iter().product());
        for (plane, (mean, deviation)) in self.planes().skip(index * self.shape[0]).zip(&self.moments) {
            pixels.extend(plane.iter().map(|pixel| (f32::from(*pixel) - mean) / deviation));
        }
        Ok(Image { pixels, label: self.labels[index].into(), index })
    }

    fn len(&self) -> usize {
        self.labels.len()
    }
}

/// Augmentation: pads a 32×32 image by 4 pixels, takes a random 32×32 crop, and flips it half of the time.
pub fn crop_and_flip(image: Image, rng: &mut SampleRng) -> Image {
    let down = rng.below(9);
    let right = rng.below(9);
    let flip = rng.below(2) == 1;
    let mut pixels = vec![0.0; image.pixels.len()];
    let mut padded = [0.0; 40];
    for (to, from) in pixels.chunks_mut(32 * 32).zip(image.pixels.chunks(32 * 32)) {
        let rows = to.chunks_mut(32).skip(4usize.saturating_sub(down));
        for (to, from) in rows.zip(from.chunks(32).skip(down.saturating_sub(4))) {
            padded[4..36].copy_from_slice(from);
            to.copy_from_slice(&padded[right..right + 32]);
            if flip {
                to.reverse();
            }
        }
    }
    Image { pixels, ..image }
}

/// Augmentation: shifts a 32×32 image by up to 2 pixels, with its borders reflected, and flips it in every other epoch.
pub fn shift_and_alternate(image: Image, rng: &mut SampleRng) -> Image {
    let [rows, mut cols] = [(); 2].map(|()| {
        let shift = rng.below(5);
        std::array::from_fn::<_, 32, _>(|at| 31 - (at + shift).abs_diff(2).abs_diff(31))
    });
    if (image.index as u64 + rng.epoch()) % 2 == 1 {
        cols.reverse();
    }
    let mut pixels = Vec::with_capacity(image.pixels.len());
    for plane in image.pixels.chunks(32 * 32) {
        rows.iter().for_each(|row| pixels.extend(cols.map(|col| plane[32 * row + col])));
    }
    Image { pixels, ..image }
}

/// Stacks images into a batch of the dtype that the model computes in.
#[derive(Clone, Copy)]
pub struct Stack {
    pub shape: [usize; 3],
    pub dtype: DType,
}

impl Batcher<Image, Batch> for Stack {
    fn batch(&self, images: Vec<Image>, device: &Device) -> Batch {
        let labels: Vec<_> = images.iter().map(|image| image.label).collect();
        let pixels = images.iter().map(|image| &image.pixels[..]).collect::<Vec<_>>().concat();
        let pixels = TensorData::new(pixels, [images.len(), self.shape[0], self.shape[1], self.shape[2]]);
        Batch {
            images: Tensor::from_data(pixels, (device, self.dtype)),
            labels: Tensor::from_data(&labels[..], device),
        }
    }
}
