//! No draw repeats, and resuming repeats them all.

use std::collections::HashSet;

use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::{CheckpointConfig, Checkpointer, Group, Replica, Sharding};
use burn_ddp_testkit::{ranks, scratch};

use crate::common::*;

fn draw(group: &Group) -> Vec<u8> {
    Tensor::<1>::random([4], Distribution::Default, &group.device()).into_data().as_bytes().to_vec()
}

fn open(group: &Group, folder: &str) -> (Replica<Net>, Checkpointer<'static>) {
    let net = Net::new(&group.device().autodiff());
    let mut replica = config(Sharding::Parameters).with_seed(5).init(group, net, sgd()).unwrap();
    let checkpoints = CheckpointConfig::new(scratch().join(folder)).with_resume(true).init(&mut replica, &[]);
    (replica, checkpoints.unwrap())
}

/// Plays `script` on two replicas of one seed, and returns its draws. `S` steps the second replica.
fn play(group: &Group, folder: &str, script: &str) -> Vec<Vec<u8>> {
    let (mut first, mut checkpoints) = open(group, &format!("{folder}-first"));
    let mut draws = Vec::new();
    let mut second = script.contains('S').then(|| open(group, &format!("{folder}-second")));
    for letter in script.chars() {
        let loss = |replica: &Replica<Net>| replica.model().loss(batch(group.rank()));
        match letter {
            'd' => draws.push(draw(group)),
            'e' => draws.push(first.evaluate(|_| draw(group)).unwrap()),
            'a' => first.accumulate(loss(&first)).unwrap(),
            's' => drop(first.step(LR, loss(&first)).unwrap()),
            'f' => drop(first.step(LR, loss(&first) * f32::NAN).unwrap_err()),
            'j' => drop(first.join(|| LR).unwrap()),
            'S' | 'E' => {
                let (second, _) = second.as_mut().unwrap();
                match letter {
                    'S' => drop(second.step(LR, loss(second)).unwrap()),
                    _ => draws.push(second.evaluate(|_| draw(group)).unwrap()),
                }
            }
            _ => {
                checkpoints.save(&mut first).and_then(|()| checkpoints.wait()).unwrap();
                if let Some((second, checkpoints)) = &mut second {
                    checkpoints.save(second).and_then(|()| checkpoints.wait()).unwrap();
                }
            }
        }
    }
    draws
}

#[test]
fn no_two_draws_of_a_job_are_equal_and_a_resumed_run_draws_the_same() {
    ranks(2, || {
        let (group, _) = join();
        let scripts = [
            "dseeds|eedsd",
            "dsdede|dedsd",
            "dsd|ded",
            "daedaedsdfdjdeds|d",
            "dsdSdsdSeE|eEdsdSd",
            "dsdsdSd|dSdsd",
        ];
        for script in scripts {
            let whole = play(&group, script, script);
            let all = group.exchange(&whole).unwrap().concat();
            assert_eq!(HashSet::<_>::from_iter(&all).len(), all.len(), "{script}");
            let resumed = play(&group, script, script.split_once('|').unwrap().1);
            assert!(whole.ends_with(&resumed), "{script}");
        }
    });
}

#[test]
fn evaluating_or_saving_after_a_step_does_not_change_what_training_draws() {
    ranks(2, || {
        let (group, _) = join();
        let plain = play(&group, "plain", "dsdsd");
        let busy = play(&group, "busy", "dse|dsed");
        assert_eq!(plain, [0, 2, 4].map(|at| busy[at].clone()));
    });
}

#[test]
fn a_program_that_seeds_before_it_evaluates_gets_the_same_draws_each_time() {
    ranks(2, || {
        let (group, _) = join();
        let (mut replica, _) = open(&group, "run");
        let [first, second] = [0, 1].map(|step| {
            train(&mut replica, &plain_schedule(step..step + 1, 2));
            group.device().seed(42);
            replica.evaluate(|_| draw(&group)).unwrap()
        });
        assert_eq!(first, second);
    });
}
