//! What must not grow with the job: a rank's control traffic, its shared memory, and its cost for each tensor.

use std::time::Instant;

use anyhow::Result;

use super::Bench;
use crate::request::{Model, Request, Trainer, Work};
use crate::table::{Row, interleave};
use crate::worker::parameter_count;

const SMALL: Work = Work { model: Model::Tensors(100), batch: 1 };

/// One job's figures.
struct Plane {
    /// Each rank's, in a step.
    control_bytes: Vec<f64>,
    exchanges: f64,
    shared_memory: f64,
}

impl Plane {
    fn busiest(&self, from_rank: usize) -> f64 {
        self.control_bytes[from_rank..].iter().copied().fold(0.0, f64::max)
    }
}

impl Bench {
    pub fn scale(&mut self) -> Result<()> {
        // So many ranks cannot share a GPU.
        if !self.contenders.on_gpus {
            if self.wants("control/128") || self.wants("shm/128") {
                self.many_ranks()?;
            }
            self.rows("control/1024", Self::a_thousand_clients)?;
            self.rows("hybrid/", Self::hybrid)?;
        }
        self.rows("tensors/vectors", |bench| bench.many_tensors("vectors", Model::Tensors(10_000)))?;
        self.rows("tensors/matrices", |bench| bench.many_tensors("matrices", Model::Matrices(10_000)))?;
        self.rows("tensors/layers", |bench| bench.many_tensors("layers", Model::Chain(5000)))
    }

    fn plane(&self, ranks: usize) -> Result<Plane> {
        let mut job = self.contenders.ours(ranks, None)?;
        let work = SMALL;
        let trainer = Trainer::Guarded;
        Ok(Plane {
            control_bytes: job.ask(Request::ControlBytes { work, trainer })?,
            exchanges: job.max(Request::Exchanges { work, trainer })?,
            shared_memory: job.max(Request::SharedMemory)?,
        })
    }

    fn many_ranks(&mut self) -> Result<()> {
        let few = self.plane(8)?;
        let many = self.plane(128)?;
        let row =
            |from_rank| Row::share("B", &many.busiest(from_rank).into(), &few.busiest(from_rank).into());
        self.table.add("control/128", row(0).at_most(16.0));
        self.table.add("control/128/others", row(1).at_most(1.1).note(Some("the busiest rank but 0")));
        let memory = Row::share("bytes", &many.shared_memory.into(), &few.shared_memory.into());
        self.table.add("shm/128", memory.at_most(16.0));
        Ok(())
    }

    /// Each is a process, and makes as many merges as a real step does, of values as large.
    fn a_thousand_clients(&mut self) -> Result<()> {
        let real = self.plane(8)?;
        // The last rank is a leaf, so it sends and receives each value once.
        let count = real.exchanges.ceil();
        let leaf = real.control_bytes[7];
        let step = Request::Merges { count: count as usize, bytes: (leaf / count / 2.0) as usize };
        let start = Instant::now();
        let mut job = self.contenders.ours(1024, None)?;
        job.ask(Request::SharedMemory)?;
        let start_up = start.elapsed().as_secs_f64();
        let bytes = job.ask(step)?;
        let others = bytes[1..].iter().copied().fold(0.0, f64::max);
        let against_limit =
            |unit, value: f64, limit: f64| Row::share(unit, &value.into(), &limit.into()).at_most(1.0);
        let row = against_limit("kB", bytes[0].max(others) / 1e3, 1e3).with("others_kb", others / 1e3);
        self.table.add("control/1024", row);
        self.table.add("control/1024/start", against_limit("s", start_up, 30.0));
        self.table.add("control/1024/fault", against_limit("ms", 1e3 * job.seconds_to_name(513)?, 1e3));
        Ok(())
    }

    /// Two copies of four shards. A ring of two moves its buffer once.
    fn hybrid(&mut self) -> Result<()> {
        let work = Work { model: Model::Mlp, batch: 1 };
        let moved = self.contenders.ours(8, None)?.max(Request::AcrossCopies { work, shard_size: 4 })?;
        let shard = 4.0 * parameter_count(work) as f64 / 4.0;
        self.table.add("hybrid/traffic", Row::share("bytes", &moved.into(), &shard.into()).at_most(1.0));
        Ok(())
    }

    fn many_tensors(&mut self, name: &str, model: Model) -> Result<()> {
        let work = Work { model, batch: 1 };
        let mut job = self.contenders.ours(self.ranks, None)?;
        let trainers = [
            Trainer::PlainAdamW,
            Trainer::BurnAdamW,
            Trainer::ShardedBurnAdamW,
            Trainer::ShardedOnPlainDevice,
            Trainer::CheckpointingAdamW,
        ];
        let [plain, wrapped, sharded, on_plain_device, checkpointing] =
            interleave(self.rounds.min(7), |turn| {
                job.mean(Request::Step { work, trainer: trainers[turn], count: 2 }).map(Some)
            })?;
        let name = format!("tensors/{name}");
        let target = self.cpu_target(1.5);
        self.table.add(&name, Row::cost(&wrapped, &plain).at_most(self.cpu_target(1.1)));
        let row = Row::cost(&sharded, &plain)
            .at_most(target)
            .with("plain_checkpointing_ratio", checkpointing.median() / plain.median());
        self.table.add(format!("{name}/parameters"), row);
        self.table.add(
            format!("{name}/parameters/plain-device"),
            Row::cost(&on_plain_device, &plain).at_most(target),
        );
        Ok(())
    }
}
