//! Says in plain words what limits a run.

use burn_ddp_optim::NoiseScale;

use crate::comm::Merge;
use crate::job::Assignment;
use crate::job::clock::Times;
use crate::step::{Cause, Pace, Straggler};

/// A smaller share of the step is not worth a user's time.
const NOTABLE: f64 = 0.1;

const COMPRESS: &str = "Over a slow network, `with_power_sgd(4)`, or `--power-sgd 4` in the examples, sends far less. \
    It changes the optimisation, so compare the results.";

const BALANCE: &str =
    "`with_balance(true)`, or `--balance` in the examples, gives faster ranks more of each step.";
const GLOBAL_BATCH_FIRST: &str = "It needs a global batch of several micro-batches a rank.";

pub(super) struct Diagnosis {
    /// Each rank's mean step.
    pub(super) ranks: Vec<Times>,
    /// Each rank's mean number of micro-batches in a step.
    pub(super) micro_batches: Vec<f64>,
    pub(super) assignment: Assignment,
    /// The mean over steps of how far the slowest rank was behind the mean one.
    pub(super) spread: f64,
    pub(super) noise: Option<NoiseScale>,
    /// Whether whole gradients travel between copies on different machines.
    pub(super) could_compress: bool,
}

impl Diagnosis {
    pub(super) fn pace(&self) -> Pace {
        let paces = self.ranks.iter().enumerate().map(|(rank, times)| Pace::of_rank(rank, *times));
        paces.reduce(Merge::merge).expect("a group has a rank")
    }

    /// Each rank's part of all the micro-batches.
    pub(super) fn shares(&self) -> Vec<f64> {
        let total = self.micro_batches.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        self.micro_batches.iter().map(|own| own / total).collect()
    }

    /// On the step's time, and then on the batch size.
    pub(super) fn advice(&self) -> Vec<String> {
        let mut advice = self.on_time();
        advice.extend(self.noise.and_then(|noise| on_noise(noise, self.ranks.len())));
        advice
    }

    fn on_straggler(&self, Straggler { rank, seconds, cause }: Straggler) -> String {
        let lag = format!("Rank {rank} is {:.0} ms a step behind the others", 1e3 * seconds);
        if self.assignment != Assignment::PerRank && self.micro_batches.contains(&0.0) {
            return format!("{lag}, because some are idle: more micro-batches in a step would use them.");
        }
        let own = self.micro_batches[rank];
        let all: f64 = self.micro_batches.iter().sum();
        let mean_each = self.ranks.iter().map(|times| times.busy()).sum::<f64>() / all;
        let is_as_fast = self.ranks[rank].busy() / own < (1.0 + NOTABLE / 2.0) * mean_each;
        let has_more = own > all / self.ranks.len() as f64;
        if self.assignment != Assignment::PerRank && has_more && is_as_fast {
            return format!(
                "{lag}, because it takes {own:.1} of the {all:.0} micro-batches: smaller ones would divide more evenly."
            );
        }
        let cure = match cause {
            Cause::Data => "check its disk, or add workers with the loader's `with_workers`",
            Cause::Compute => "check what else uses its cores or its GPU, and whether its batches are larger",
        };
        let finding = format!("{lag}, in {cause}: {cure}.");
        match self.assignment {
            Assignment::PerRank => format!("{finding} {BALANCE} {GLOBAL_BATCH_FIRST}"),
            Assignment::Even => format!("{finding} {BALANCE}"),
            Assignment::Balanced => finding,
        }
    }

    fn on_time(&self) -> Vec<String> {
        let pace = self.pace();
        let mut advice = Vec::new();
        let step = pace.mean().total();
        let percent =
            |seconds: f64| (seconds >= NOTABLE * step).then(|| format!("{:.0}%", 100.0 * seconds / step));
        advice.extend(pace.straggler().map(|straggler| self.on_straggler(straggler)));
        let least_data = self.ranks.iter().map(|times| times.data).fold(f64::INFINITY, f64::min);
        let data = if advice.is_empty() { pace.mean().data } else { least_data };
        advice.extend(percent(data).map(|share| {
            format!("{share} of each step waits for data: add workers with the loader's `with_workers`, or make samples cheaper to load. A batcher runs on the workers only if it makes its batch on the CPU.")
        }));
        advice.extend(percent(self.spread - pace.spread()).map(|share| {
            format!(
                "{share} of each step waits for a rank that differs from step to step: \
                 give each rank cores of its own, and batches of equal cost."
            )
        }));
        if let Some(share) = percent(pace.mean().waiting - self.spread) {
            advice.push(format!(
                "{share} of each step waits for communication: \
                 give each rank more samples in a step, or send gradients in bf16 with `with_bf16_wire`."
            ));
            advice.extend(self.could_compress.then(|| COMPRESS.into()));
        }
        if advice.is_empty() {
            let share = 100.0 * pace.mean().compute / step;
            advice
                .push(format!("{share:.0}% of each step is compute, so data and communication cost little."));
        }
        advice
    }
}

fn on_noise(noise: NoiseScale, world_size: usize) -> Option<String> {
    if noise.noise_scale.is_none() && !noise.has_two_sizes() {
        return Some("The noise meter needs two micro-batches in a step: lower the batch size.".into());
    }
    if !noise.is_settled {
        return Some("The noise scale has yet to settle: it needs more steps than this run has had.".into());
    }
    let scale = noise.noise_scale?;
    let share = noise.efficiency()?;
    let ranks = noise.largest_useful_world_size()?;
    let verdict = if ranks > world_size && share > 0.5 {
        format!("More ranks would pay, up to about {ranks} with one micro-batch each.")
    } else {
        "A larger global batch would save few steps, so add ranks only to share this one.".into()
    };
    Some(format!(
        "The noise scale is a batch of {scale:.0}, so {:.0}% of the compute still helps. {verdict}",
        100.0 * share
    ))
}

#[cfg(test)]
mod tests {
    use burn_ddp_optim::NoiseMeter;

    use super::*;

    /// Each rank's data, compute and waiting, and the spread, in milliseconds.
    fn diagnose(ranks: &[[f64; 3]], spread: f64) -> Diagnosis {
        let times =
            |[data, compute, waiting]: &[f64; 3]| Times { data: *data, compute: *compute, waiting: *waiting };
        let ranks: Vec<_> = ranks.iter().map(|rank| times(rank) * 1e-3).collect();
        let micro_batches = vec![1.0; ranks.len()];
        Diagnosis {
            ranks,
            micro_batches,
            assignment: Assignment::PerRank,
            spread: spread / 1e3,
            noise: None,
            could_compress: false,
        }
    }

    #[test]
    fn balancing_is_advised_for_a_slow_rank_but_not_for_one_that_was_dealt_more() {
        let advise = |micro_batches: [f64; 2], assignment| {
            let diagnosis = diagnose(&[[0.0, 90.0, 0.0], [0.0, 60.0, 30.0]], 15.0);
            Diagnosis { micro_batches: micro_batches.into(), assignment, ..diagnosis }.advice().concat()
        };
        assert!(advise([1.0, 1.0], Assignment::PerRank).contains(GLOBAL_BATCH_FIRST));
        assert!(advise([4.0, 4.0], Assignment::Even).ends_with(BALANCE));
        assert!(!advise([4.0, 4.0], Assignment::Balanced).contains(BALANCE));
        assert!(advise([1.0, 0.0], Assignment::Even).contains("some are idle"));
        let uneven = advise([3.0, 2.0], Assignment::Even);
        assert!(uneven.contains("3.0 of the 5 micro-batches") && !uneven.contains(BALANCE), "{uneven}");
    }

    #[test]
    fn each_kind_of_slowness_gets_its_own_advice_and_no_other() {
        let waits = [1.0, 49.0, 50.0];
        for (ranks, spread, expected) in [
            (
                &[waits, waits, [51.0, 49.0, 0.0]][..],
                33.3,
                "Rank 2 is 50 ms a step behind the others, in data",
            ),
            (&[waits, [1.0, 99.0, 0.0], waits], 33.3, "Rank 1 is 50 ms a step behind the others, in compute"),
            (&[[38.0, 62.0, 0.0]], 0.0, "38% of each step waits for data"),
            (&[[0.0, 70.0, 30.0]; 2], 28.0, "28% of each step waits for a rank that differs"),
            (&[[0.0, 70.0, 30.0]; 2], 2.0, "28% of each step waits for communication"),
            (&[[1.0, 95.0, 4.0]; 2], 2.0, "95% of each step is compute"),
        ] {
            let advice = diagnose(ranks, spread).advice();
            assert!(advice.len() == 1 && advice[0].starts_with(expected), "{advice:?}");
        }
    }

    #[test]
    fn more_ranks_are_advised_only_below_the_noise_scale() {
        let at = |batch: f64| (batch, 2.0 + 1024.0 / batch);
        let advice = |global| on_noise(NoiseMeter::new(0.0).observe(at(16.0), at(global)), 2).unwrap();
        assert!(advice(32.0).contains("a batch of 512") && advice(32.0).contains("More ranks would pay"));
        assert!(advice(2048.0).contains("20% of the compute") && advice(2048.0).contains("few steps"));
        let early = on_noise(NoiseMeter::new(0.98).observe(at(16.0), at(32.0)), 2).unwrap();
        assert!(early.contains("yet to settle") && !early.contains("ranks"), "{early}");
    }
}
