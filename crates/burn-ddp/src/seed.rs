//! Derives independent seeds from one, so that no generator's state ever needs saving.

use burn::tensor::{Device, Distribution, Tensor};

/// What a seed is for. The numbers are part of the checkpoint format.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Step = 1,
    Order = 2,
    Sample = 3,
    Restart = 4,
    Evaluation = 5,
    Turns = 6,
    LazyOrder = 7,
    Draw = 8,
    Ties = 9,
    Buffer = 10,
    MicroBatch = 11,
    Tail = 12,
}

pub(crate) fn derive(seed: u64, purpose: Purpose, coordinates: [u64; 2]) -> u64 {
    [purpose as u64, coordinates[0], coordinates[1]]
        .into_iter()
        .fold(seed, |state, word| scramble(scramble(state) ^ word))
}

/// A seed from the device's generator.
pub(crate) fn draw(device: &Device) -> u64 {
    let random = Tensor::<1>::random([4], Distribution::Default, device).into_data();
    random.iter::<f32>().fold(0, |seed, value| seed << 16 | (value * 65536.0) as u64)
}

/// Calls `run`, and tells whether that drew from the device's generator. The generator moves to another stream.
pub(crate) fn watch_draws<T>(device: &Device, run: impl FnOnce() -> T) -> (T, bool) {
    let seed = draw(device);
    device.seed(seed);
    let result = run();
    let next = draw(device);
    device.seed(seed);
    let has_drawn = next != draw(device);
    device.seed(next);
    (result, has_drawn)
}

/// SplitMix64's output function.
pub(crate) fn scramble(state: u64) -> u64 {
    let x = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
