//! Whole steps on one thread: models that have only changed their import, and bf16 against autocast.

use anyhow::Result;

use super::{Bench, CPU_MODELS};
use crate::contenders::NO_TORCH;
use crate::request::{Model, Ordinary, Trainer, Work};
use crate::table::{Row, interleave};

/// Each model, its batches, and the least speedup that we aim for.
const IMPORTED: [(Ordinary, &[usize], f64); 11] = [
    (Ordinary::Vgg, &[32], 1.3),
    (Ordinary::Encoder, &[16], 1.2),
    (Ordinary::Lstm, &[32], 1.0),
    (Ordinary::Dcgan, &[64], 1.1),
    (Ordinary::Conv1d, &[32], 1.2),
    (Ordinary::Vit, &[3, 48], 1.0),
    (Ordinary::Mobilenet, &[3, 48], 1.0),
    (Ordinary::Unet, &[3, 48], 1.0),
    (Ordinary::Resnext, &[3, 48], 1.0),
    (Ordinary::Seq2seq, &[3, 48], 1.0),
    (Ordinary::Gru, &[3, 48], 1.0),
];

const GPT: Work = CPU_MODELS[2].0;
const IN_BF16: [Work; 3] =
    [GPT, CPU_MODELS[1].0, Work { model: Model::Ordinary(Ordinary::JoinedVgg), batch: 32 }];

impl Bench {
    pub(super) fn ordinary_models(&mut self) -> Result<()> {
        for (model, batches, target) in IMPORTED {
            for work in batches.iter().map(|batch| Work { model: Model::Ordinary(model), batch: *batch }) {
                let name = format!("import/{}/{}", work.name(), work.batch);
                self.rows(&name, |bench| {
                    let row =
                        bench.race(work, bench.contenders.ours(1, None)?, bench.contenders.torch(1)?)?;
                    bench.table.add(&name, row.at_least(target));
                    Ok(())
                })?;
            }
        }
        let by_hand = CPU_MODELS[0].0;
        let imported = Work { model: Model::Ordinary(Ordinary::ImportedResnet20), ..by_hand };
        let sides = [imported, by_hand].map(|work| (work, Trainer::Parallel));
        self.among_ours("import/resnet20/joined", sides, Some(0.9), "against layers joined by hand")?;

        let has_bf16 = burn_ddp::layers::internal::multiplies_bf16();
        for work in IN_BF16 {
            let name = format!("bf16/{}/autocast", work.name());
            self.rows(&name, |bench| bench.against_autocast(&name, work, has_bf16.then_some(1.1)))?;
        }
        let sides = [Trainer::Bf16, Trainer::Parallel].map(|trainer| (GPT, trainer));
        self.among_ours(
            "bf16/gpt/f32",
            sides,
            Some(if has_bf16 { 1.5 } else { 1.0 / 1.1 }),
            "against our f32",
        )
    }

    fn against_autocast(&mut self, name: &str, work: Work, target: Option<f64>) -> Result<()> {
        let mut jobs = [Some(self.contenders.ours(1, None)?), self.contenders.torch(1)?];
        let [own, theirs] = interleave(self.rounds, |turn| {
            jobs[turn].as_mut().map(|job| job.mean(self.step(work, Trainer::Bf16))).transpose()
        })?;
        self.table.add(name, Row::speedup(&own, &theirs).or_skipped(NO_TORCH).at_least(target));
        Ok(())
    }

    /// How many times as fast the first of `sides` is as the second.
    fn among_ours(
        &mut self,
        name: &str,
        sides: [(Work, Trainer); 2],
        target: Option<f64>,
        note: &str,
    ) -> Result<()> {
        self.rows(name, |bench| {
            let mut job = bench.contenders.ours(1, None)?;
            let [first, second] = interleave(bench.rounds, |turn| {
                job.mean(bench.step(sides[turn].0, sides[turn].1)).map(Some)
            })?;
            bench.table.add(name, Row::speedup(&first, &second).note(Some(note)).at_least(target));
            Ok(())
        })
    }
}
