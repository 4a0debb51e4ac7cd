//! What exact sums cost, and what dealing by speed gains.

use anyhow::Result;

use super::Bench;
use crate::request::{GlobalStep, Request};
use crate::table::{Row, Samples, interleave};

const MICRO_BATCHES: usize = 8;
const RANKS: usize = 2;

impl Bench {
    pub(super) fn global_batch(&mut self) -> Result<()> {
        let work = self.resnet20();
        let plain =
            GlobalStep { work, micro_batches: MICRO_BATCHES, exact: false, balance: false, slowdown: 1 };
        let sharing = self.contenders.sharing(RANKS);
        self.rows("exact/resnet20", |bench| {
            let [exact, plain] = bench.global_steps([GlobalStep { exact: true, ..plain }, plain])?;
            bench.table.add("exact/resnet20", Row::cost(&exact, &plain).at_most(1.05).note(sharing));
            Ok(())
        })?;
        for (name, slowdown, target) in [("balance/slow", 3, 1.7), ("balance/equal", 1, 0.98)] {
            self.rows(name, |bench| {
                let even = GlobalStep { slowdown, ..plain };
                let [balanced, even] = bench.global_steps([GlobalStep { balance: true, ..even }, even])?;
                let simulation = (slowdown > 1).then_some("a simulation: the slow rank sleeps");
                bench.table.add(
                    name,
                    Row::speedup(&balanced, &even).at_least(target).note(simulation).note(sharing),
                );
                Ok(())
            })?;
        }
        Ok(())
    }

    /// A turn is one step, so that both contenders meet the same swings in the machine's speed.
    fn global_steps(&self, contenders: [GlobalStep; 2]) -> Result<[Samples; 2]> {
        let mut job = self.contenders.ours(RANKS, None)?;
        interleave(3 * self.rounds, |turn| job.max(Request::GlobalStep(contenders[turn])).map(Some))
    }
}
