//! All-reduce against the peers', and traffic as ranks are added.

use anyhow::Result;

use super::Bench;
use crate::contenders::{NO_MPI, NO_TORCH};
use crate::request::{Model, Request, Work};
use crate::table::{Row, interleave};
use crate::worker::parameter_count;

impl Bench {
    pub fn collectives(&mut self) -> Result<()> {
        self.all_reduce()?;
        self.traffic()
    }

    fn all_reduce(&mut self) -> Result<()> {
        let ranks = self.ranks;
        let on_gpus = self.contenders.on_gpus;
        let mut ours = self.contenders.ours(ranks, None)?;
        let mut torch = self.contenders.torch(ranks)?;
        let sizes = [
            ("25MiB", 25 << 20, 10, Some([3.0, 1.1])),
            ("1MiB", 1 << 20, 100, Some([8.0, 1.0])),
            ("4B", 4, 200, None),
        ];
        for (size, bytes, count, targets) in sizes {
            let request = Request::AllReduce { bytes, count };
            let [own, by_torch, by_mpi] = interleave(self.rounds, |contender| match contender {
                0 => ours.mean(request).map(Some),
                1 => torch.as_mut().map(|torch| torch.mean(request)).transpose(),
                _ if on_gpus => Ok(None),
                _ => self.contenders.mpi_all_reduce(ranks, bytes, count),
            })?;
            // As nccl-tests defines it.
            let bus_bandwidth = bytes as f64 / own.median() * 2.0 * (ranks - 1) as f64 / ranks as f64;
            let peers =
                [(if on_gpus { "pytorch" } else { "gloo" }, by_torch, NO_TORCH), ("mpi", by_mpi, NO_MPI)];
            for (at, (peer, theirs, absent)) in
                peers.into_iter().enumerate().take(if on_gpus { 1 } else { 2 })
            {
                let row = Row::speedup(&own, &theirs)
                    .at_least(targets.and_then(|targets| self.cpu_target(targets[at])));
                let row = row
                    .with("bus_gb_per_s", bus_bandwidth / 1e9)
                    .or_skipped(absent)
                    .note(self.contenders.sharing(ranks));
                self.table.add(format!("allreduce/{size}/{peer}"), row);
            }
        }
        Ok(())
    }

    /// Shared memory counts what it copies. NCCL's counter is only a formula, so GPUs have no such rows.
    fn traffic(&mut self) -> Result<()> {
        if self.contenders.on_gpus {
            return Ok(());
        }
        let work = Work { model: Model::Mlp, batch: 1 };
        for ranks in [2, 4, 8, 16] {
            let moved = self.contenders.ours(ranks, None)?.max(Request::Traffic { work })?;
            let twice_the_model = 8.0 * parameter_count(work) as f64;
            self.table.add(
                format!("traffic/{ranks}"),
                Row::share("bytes", &moved.into(), &twice_the_model.into()).at_most(1.0),
            );
        }
        Ok(())
    }
}
