//! Estimates and measures a rank's memory, to choose a sharding stage and a micro-batch.

use burn::module::Module;
use burn::tensor::{Device, Tensor};

use crate::error::Result;
use crate::params::{Catalog, Role, bucket_cap, gather_window};
use crate::{DdpConfig, DdpError, Precision, Sharding};

/// Bytes on one rank, apart from activations.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryEstimate {
    /// Weights and buffers, with their bf16 copies under mixed precision.
    pub weights: usize,
    /// Gradients, or their exact sums.
    pub gradients: usize,
    /// Optimizer state, any average of the weights, and PowerSGD's errors.
    pub optimizer: usize,
    /// What is in flight: three buckets, which are at least as large as the largest weight, or gathered weights.
    pub buckets: usize,
}

impl MemoryEstimate {
    /// All four together.
    pub fn total(&self) -> usize {
        self.weights + self.gradients + self.optimizer + self.buckets
    }

    /// The largest micro-batch that fits in `budget` bytes, which is 0 if the model alone does not.
    /// [`activation_bytes`] gives `bytes_per_sample`.
    pub fn largest_micro_batch(&self, budget: usize, bytes_per_sample: usize) -> usize {
        budget.saturating_sub(self.total()) / bytes_per_sample.max(1)
    }
}

impl DdpConfig {
    /// What each of `world_size` ranks would need for `model`, whose lazy parameters stay
    /// uninitialised. `state_tensors` is 2 for Adam, 1 for SGD with momentum, and 0 without. If the shard size is a
    /// machine's, pass [`shard_count`](Self::shard_count) as `world_size`.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, tensor::Device};
    /// # use burn_ddp::{DdpConfig, Sharding};
    /// let model = LinearConfig::new(100_000, 100_000).with_bias(false).init(&Device::flex().autodiff());
    /// let estimate = DdpConfig::new().with_sharding(Sharding::Parameters).estimate_memory(&model, 8, 2)?;
    /// assert_eq!(estimate.optimizer, 10_000_000_000);
    /// # Ok::<(), burn_ddp::DdpError>(())
    /// ```
    pub fn estimate_memory<M: Module>(
        &self,
        model: &M,
        world_size: usize,
        state_tensors: usize,
    ) -> Result<MemoryEstimate> {
        if world_size == 0 {
            return Err(DdpError::Config("`world_size` is 0, but must be at least 1".into()));
        }
        let catalog = Catalog::of(model)
            .and_then(|catalog| catalog.check_trainable().map(|()| catalog))
            .map_err(DdpError::Model)?;
        let shards = if self.sharding == Sharding::None { 1 } else { self.shard_size.among(world_size)? };
        let share = |bytes: usize, sharded: bool| if sharded { bytes.div_ceil(shards) } else { bytes };
        let mut weights = 0;
        let mut trained = 0;
        let mut trained_elements = 0;
        let mut largest = 0;
        let mut largest_gathered = 0;
        let window = gather_window(&catalog, self.bucket_bytes);
        for entry in &catalog.entries {
            let gathered = self.sharding == Sharding::Parameters && entry.is_gathered();
            if gathered || self.precision != Precision::Full {
                weights += share(entry.bytes(), self.sharding != Sharding::None);
            }
            if !gathered || self.keep_gathered {
                weights += entry.len() * self.precision.of(entry.dtype).size();
            }
            if gathered {
                largest_gathered = largest_gathered.max(entry.bytes());
            }
            if entry.role == Role::Trainable {
                trained += entry.bytes();
                trained_elements += entry.len();
                largest = entry.bytes().max(largest);
            }
        }
        // A tied weight has a gradient from each use, and then its bucket.
        let mut of_gradients = 3 * bucket_cap(&catalog, self.bucket_bytes).max(largest).min(trained);
        let mut gradients = trained;
        if self.exact_sums {
            gradients = trained_elements * size_of::<i64>();
            of_gradients = (of_gradients as f64 * gradients as f64 / trained.max(1) as f64) as usize;
        }
        let of_weights = if largest_gathered > 0 { largest_gathered + window } else { 0 };
        let state_tensors = state_tensors + usize::from(self.ema_decay.is_some());
        // The old errors are kept until the step that made the new ones counts.
        let errors = if self.power_sgd.is_some() { 2 * trained } else { 0 };
        Ok(MemoryEstimate {
            weights,
            gradients: share(gradients, self.shards_gradients()),
            optimizer: share(trained * state_tensors + errors, self.sharding != Sharding::None),
            buckets: of_gradients.max(of_weights),
        })
    }
}

/// Measures the bytes that one more sample adds to a forward pass's graph.
///
/// `loss` computes a loss on `device` for a micro-batch of the size it is given, with a plain
/// model: it runs forward passes that no backward follows, at sizes that double until they take
/// tens of megabytes. Backward needs room for about one layer's activations more. On a GPU this
/// reads the memory pool, and on a CPU the resident size that Linux reports.
pub fn activation_bytes(device: &Device, mut loss: impl FnMut(usize) -> Tensor<1>) -> Result<usize> {
    /// Growth this large cannot have come out of what the allocator had spare.
    const CLEAR: usize = 32 << 20;
    // The first graph also initialises the weights. All stay alive, so that none reuses another's memory.
    let mut graphs = vec![loss(1)];
    let mut last = (0, 0);
    for size in (0..=24).map(|power| 1 << power) {
        let before = bytes_in_use(device)?;
        graphs.push(loss(size));
        let growth = bytes_in_use(device)?.saturating_sub(before);
        if last.1 >= CLEAR && growth > last.1 {
            drop(graphs);
            // Burn frees abandoned graphs only after a backward pass.
            Tensor::<1>::zeros([1], &device.clone().autodiff()).require_grad().sum().backward();
            return Ok((growth - last.1) / (size - last.0));
        }
        last = (size, growth);
    }
    Err(DdpError::Config("memory did not grow with the batch: is the loss on an autodiff device?".into()))
}

fn bytes_in_use(device: &Device) -> Result<usize> {
    device.sync().map_err(DdpError::device)?;
    if let Some(usage) = device.memory_pool_usage() {
        return Ok(usage.bytes_in_use as usize);
    }
    burn_ddp_kernels::return_freed_memory();
    burn_ddp_common::process::resident_bytes()
        .ok_or(DdpError::Config("this device does not report its memory".into()))
}

/// The most bytes that this rank has held: what a GPU's pool has reserved, since it does not shrink
/// by itself, or on a CPU the peak resident size that Linux reports.
pub fn peak_bytes(device: &Device) -> Option<usize> {
    device.sync().ok()?;
    let reserved = device.memory_pool_usage().map(|usage| usage.bytes_reserved as usize);
    reserved.filter(|bytes| *bytes > 0).or_else(burn_ddp_common::process::peak_resident_bytes)
}
