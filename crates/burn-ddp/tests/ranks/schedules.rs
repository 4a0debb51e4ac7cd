//! Settings that change across a resume take effect, or are named.

use burn::lr_scheduler::LrScheduler;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::optim::AdamConfig;
use burn::optim::decay::WeightDecayConfig;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, scratch};

use crate::common::*;

/// The rates of `new`, once it has taken over from `old` after so many steps.
fn resumed(old: ModuleLrScheduler, steps: usize, new: ModuleLrScheduler) -> [f32; 3] {
    let [mut old, mut new] = [old, new].map(ResumableSchedule::new);
    (0..steps).for_each(|_| drop(old.step()));
    new.restore(&old.save().unwrap()).unwrap();
    [(); 3].map(|()| new.step().base() as f32)
}

#[test]
fn a_schedule_with_other_settings_goes_on_at_the_same_step() {
    let exponential = |first| ExponentialLrSchedulerConfig::new(first, 0.5).init().unwrap();
    assert_close(&resumed(exponential(0.1), 2, exponential(0.01)), &[0.0025, 0.00125, 0.000625], 1e-9);
    let linear = |steps| LinearLrSchedulerConfig::new(0.1, 0.0, steps).init().unwrap();
    assert_close(&resumed(linear(10), 8, linear(20)), &[0.06, 0.055, 0.05], 1e-8);
}

#[test]
fn burns_own_record_of_a_schedule_still_resumes() {
    let linear = || LinearLrSchedulerConfig::new(0.1, 0.0, 10).init().unwrap();
    let mut old = linear();
    let mut schedule = ResumableSchedule::new(linear());
    (0..8).for_each(|_| drop(old.step()));
    schedule.restore(&old.to_record().into_bytes().unwrap()).unwrap();
    schedule.restore(&schedule.save().unwrap()).unwrap();
    assert_eq!(schedule.step().base(), old.step().base());
    let mut other = ResumableSchedule::new(ExponentialLrSchedulerConfig::new(0.1, 0.5).init().unwrap());
    assert_mentions(other.restore(&schedule.save().unwrap()).unwrap_err(), &["another kind of schedule"]);
}

#[test]
fn warmup_rises_from_zero_at_or_below_the_reference_batch() {
    for (batch, scaled) in [(128, 0.1), (64, 0.05)] {
        let config = LrScalingConfig::new(0.1, 128).with_warmup_steps(4);
        let mut schedule = config.init(BatchPlan::new(batch, 10)).unwrap();
        let rates = [(); 6].map(|()| schedule.step() as f32);
        assert_close(&rates, &[0.0, 0.25, 0.5, 0.75, 1.0, 1.0].map(|share| share * scaled), 1e-8);
    }
}

#[test]
fn one_line_says_that_adams_state_goes_on_under_adamw() {
    let output = outputs(2, || {
        let (group, device) = join();
        let adam = AdamConfig::new().with_weight_decay(Some(WeightDecayConfig::new(0.1))).init();
        for optimizer in [adam.clone().into(), adam.into(), adamw().into(), fused()] {
            let mut replica = config(Sharding::Optimizer).init(&group, Net::new(&device), optimizer).unwrap();
            let checkpoints = CheckpointConfig::new(scratch()).with_resume(true).init(&mut replica, &[]);
            let mut checkpoints = checkpoints.unwrap();
            train(&mut replica, &plain_schedule(0..1, 2));
            checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
        }
    });
    if let Some(output) = output {
        let lines: Vec<_> = output.lines().filter(|line| line.contains("Adam")).collect();
        assert!(
            matches!(lines[..], [line] if line.contains("was Adam with") && line.ends_with("AdamW")),
            "{output}"
        );
    }
}
