//! The fused layers on the CPU: against Burn's operations, PyTorch's and the core's peak, and on two threads.

use anyhow::Result;

use super::{Bench, CPU_MODELS};
use crate::contenders::{NO_TORCH, cores};
use crate::request::{Layer, Request, Trainer, Work};
use crate::table::{Row, interleave};

/// Each with its name, and the least speedup over PyTorch that we aim for.
const SINGLE_LAYERS: [(&str, Layer, f64); 6] = [
    ("bidirectional", Layer::Bidirectional, 1.1),
    ("causal-dropout", Layer::CausalDropout, 1.1),
    ("depthwise3", Layer::Depthwise3, 1.0),
    ("depthwise7", Layer::Depthwise7, 1.0),
    ("group-norm", Layer::GroupNorm, 1.0),
    ("smoothed-loss", Layer::SmoothedLoss, 1.0),
];

impl Bench {
    pub(super) fn layers(&mut self) -> Result<()> {
        for (work, _) in CPU_MODELS {
            self.rows(&format!("layers/{}", work.name()), |bench| bench.against_burn(work))?;
        }
        for (work, _) in &CPU_MODELS[..2] {
            self.rows(&format!("convolution/{}", work.name()), |bench| bench.share_of_peak(*work))?;
        }
        self.rows("threads/resnet20", Self::two_threads)
    }

    pub(super) fn single_layers(&mut self) -> Result<()> {
        SINGLE_LAYERS.into_iter().try_for_each(|(name, layer, target)| {
            let name = format!("pytorch/layer/{name}");
            self.rows(&name, |bench| bench.single_layer(&name, layer, target))
        })
    }

    /// PyTorch takes turns with both layouts of images, and the faster one counts.
    fn single_layer(&mut self, name: &str, layer: Layer, target: f64) -> Result<()> {
        let has_images = matches!(layer, Layer::Depthwise3 | Layer::Depthwise7 | Layer::GroupNorm);
        let mut ours = self.contenders.ours(1, None)?;
        let mut torch = self.contenders.torch(1)?;
        let [own, first, last] = interleave(self.rounds, |turn| {
            let job = match turn {
                0 => Some(&mut ours),
                2 if !has_images => None,
                _ => torch.as_mut(),
            };
            job.map(|job| job.mean(Request::Layer { layer, channels_last: turn == 2 })).transpose()
        })?;
        let (best, layout) =
            if last.median() < first.median() { (last, Some("channels_last")) } else { (first, None) };
        self.table.add(name, Row::speedup(&own, &best).or_skipped(NO_TORCH).note(layout).at_least(target));
        Ok(())
    }

    /// Burn's steps take seconds, and the gap is far wider than the spread, so a few rounds do.
    fn against_burn(&mut self, work: Work) -> Result<()> {
        let burns = self.contenders.ours_with(self.ranks, &[("BURN_DDP_LAYERS", "burn")])?;
        let mut jobs = [burns, self.contenders.ours(self.ranks, None)?];
        let [burns, fused] = interleave(self.rounds.min(3), |turn| {
            jobs[turn].mean(self.step(work, Trainer::Parallel)).map(Some)
        })?;
        let row = Row::speedup(&fused, &burns).note(Some("against Burn's operations"));
        self.table.add(format!("layers/{}", work.name()), row);
        Ok(())
    }

    fn share_of_peak(&mut self, work: Work) -> Result<()> {
        let mut job = self.contenders.ours(1, None)?;
        let [convolutions, peak] = interleave(self.rounds, |turn| {
            Ok(Some(job.mean([Request::Convolutions { work }, Request::Peak][turn])? / 1e9))
        })?;
        let row = Row::share("GFLOP/s", &convolutions, &peak).note(Some("against one core's FMA peak"));
        self.table
            .add(format!("convolution/{}", work.name()), row.or_skipped("no kernels for this processor"));
        Ok(())
    }

    /// Two processes that share nothing show what the machine's second core is worth at that time.
    fn two_threads(&mut self) -> Result<()> {
        let threaded = self.contenders.ours_with(1, &[("RAYON_NUM_THREADS", "2")])?;
        let mut jobs = [threaded, self.contenders.ours(1, None)?, self.contenders.ours(2, None)?];
        let [two, one, apart] = interleave(2 * self.rounds, |turn| {
            let trainer = if turn < 2 { Trainer::Parallel } else { Trainer::Plain };
            jobs[turn].mean(self.step(self.resnet20(), trainer)).map(Some)
        })?;
        let row = Row::speedup(&two, &one).at_least((cores() > 1).then_some(1.7));
        let row = row.with("two_processes", 2.0 * one.median() / apart.median());
        self.table.add("threads/resnet20", row.note(Some("one rank, on two threads and on one")));
        Ok(())
    }
}
