//! The average of the weights, and a frozen model beside the one that trains.

use burn::module::ParamGroup;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{CheckpointConfig, DdpConfig, NonFinite, Precision, Replica, SafetensorsConfig, Sharding};
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;

fn average(replica: &mut Replica<Net>) -> Vec<f32> {
    values(&replica.ema().unwrap().whole_model().unwrap())
}

fn follow(average: &mut [f32], weights: Vec<f32>) {
    average.iter_mut().zip(weights).for_each(|(old, new)| *old = 0.75 * *old + 0.25 * new);
}

#[test]
fn the_average_follows_its_formula_and_using_it_leaves_training_alone() {
    ranks(3, || {
        let (group, device) = join();
        let schedule = plain_schedule(0..4, 3);
        let mut expected = values(&Net::new(&device));
        (1..=4).for_each(|steps| {
            follow(&mut expected, reference(Net::new(&device), adamw(), &schedule[..steps].to_vec()))
        });
        for (sharding, optimizer) in
            STAGES.into_iter().flat_map(|stage| [(stage, fused()), (stage, adamw().into())])
        {
            let config = config(sharding).with_ema_decay(0.75).with_non_finite(NonFinite::Skip);
            let mut replica = config.init(&group, Net::new(&device), optimizer).unwrap();
            train(&mut replica, &schedule[..2].to_vec());
            average(&mut replica);
            replica.step_deferred(LR, (replica.model().loss(batch(1)) * f32::NAN, 4)).unwrap();
            train_deferred(&mut replica, &schedule[2..].to_vec());
            assert_close(&average(&mut replica), &expected, 1e-5);

            let mut ema = replica.ema().unwrap();
            let files = SafetensorsConfig::new();
            let whole = ema.whole_model().unwrap();
            let [burns, theirs] = ["a.bpk", "a.safetensors"].map(|name| scratch().join(name));
            let loss: f32 = ema.evaluate(|net| net.loss(batch(1)).into_scalar()).unwrap();
            assert_close(&[loss], &[whole.loss(batch(1)).into_scalar()], 1e-6);
            ema.export(&burns).unwrap();
            ema.export_safetensors(&files, &theirs).unwrap();
            assert_eq!(values(&Net::new(&device).load_file(burns)), values(&whole));
            assert_eq!(values(&files.load(theirs, Net::new(&device)).unwrap()), values(&whole));
            assert_close(&agreed(&mut replica), &reference(Net::new(&device), adamw(), &schedule), 1e-5);
        }
    });
}

#[test]
fn the_average_resumes_at_another_stage_and_takes_in_weights_that_start_to_train() {
    ranks(2, || {
        let (group, device) = join();
        let stem = || ParamGroup::from_predicate("stem");
        let net = || Net::new(&device).freeze_group(stem());
        let mut expected = values(&Net::new(&device));
        for (step, sharding) in
            [Sharding::Parameters, Sharding::None, Sharding::Optimizer].into_iter().enumerate()
        {
            let mut replica = config(sharding).with_ema_decay(0.75).init(&group, net(), fused()).unwrap();
            let checkpoints = CheckpointConfig::new(scratch().join("run")).with_resume(true);
            let mut checkpoints = checkpoints.init(&mut replica, &[]).unwrap();
            if step == 1 {
                replica.unfreeze(stem()).unwrap();
            }
            train(&mut replica, &plain_schedule(step..step + 1, 2));
            follow(&mut expected, agreed(&mut replica));
            assert_close(&average(&mut replica), &expected, 1e-6);
            checkpoints.save(&mut replica).unwrap();
            checkpoints.wait().unwrap();
        }
    });
}

#[test]
fn a_resume_starts_an_average_that_is_missing_and_refuses_to_drop_one() {
    let output = outputs(2, || {
        let (group, device) = join();
        let start =
            |decay| config(Sharding::None).with_ema_decay(decay).init(&group, Net::new(&device), sgd());
        let checkpoints = CheckpointConfig::new(scratch().join("run")).with_resume(true);
        for decay in [None, Some(0.5)] {
            let mut replica = start(decay).unwrap();
            let mut checkpoints = checkpoints.init(&mut replica, &[]).unwrap();
            match decay {
                Some(_) => assert_eq!(average(&mut replica), agreed(&mut replica)),
                None => assert_mentions(replica.ema().unwrap_err(), &["with_ema_decay"]),
            }
            train(&mut replica, &plain_schedule(0..1, 2));
            checkpoints.save(&mut replica).unwrap();
            checkpoints.wait().unwrap();
        }
        let mut replica = start(None).unwrap();
        assert_mentions(checkpoints.init(&mut replica, &[]).unwrap_err(), &["average", "with_ema_decay"]);
        assert_eq!(replica.steps(), 0);
        let config = |decay| DdpConfig::new().with_ema_decay(decay);
        assert_mentions(
            config(1.0).init(&group, Net::new(&device), sgd()).unwrap_err(),
            &["ema_decay", "below 1"],
        );
        assert_mentions(config(0.9).init_reducer(&group, Net::new(&device)).unwrap_err(), &["ema_decay"]);
    });
    output.iter().for_each(|output| assert_mentions(output, &["has no average"]));
}

#[test]
fn a_sharded_teacher_teaches_as_a_plain_one_while_ranks_use_it_unequally() {
    ranks(3, || {
        let (group, device) = join();
        // Rank 0's teacher counts, and rank r has r + 1 micro-batches.
        let teacher = |rank: usize| {
            if rank == 0 {
                crate::lora::adapted(&device)
            } else {
                crate::lora::adapted(&device).valid().map(&mut crate::lora::Halve)
            }
        };
        let loss = |student: &Net, teacher: &Net, seed| {
            (student.loss(batch(seed)) - teacher.loss(batch(seed))).square()
        };
        let seeds = |step: usize, rank: usize| (0..=rank).map(move |at| 20 * step + 5 * rank + at);
        let mut expected = Net::new(&device);
        let mut optimizer = adamw();
        let plain = teacher(0).valid();
        for step in 0..2 {
            let losses = (0..3).flat_map(|rank| seeds(step, rank)).map(|seed| loss(&expected, &plain, seed));
            let gradients =
                GradientsParams::from_grads(Tensor::cat(losses.collect(), 0).mean().backward(), &expected);
            expected = optimizer.step(LR, expected, gradients);
        }
        for (of_teacher, of_student) in
            [(3, 0), (3, 3), (0, 2)].map(|(one, other)| (STAGES[one], STAGES[other]))
        {
            let mut student = config(of_student).init(&group, Net::new(&device), adamw()).unwrap();
            let teacher = config(of_teacher).init_frozen(&group, teacher(group.rank())).unwrap();
            for step in 0..2 {
                let mut own = seeds(step, group.rank());
                let last = own.next_back().unwrap();
                own.for_each(|seed| student.accumulate(loss(student.model(), &teacher, seed)).unwrap());
                student.step(LR, loss(student.model(), &teacher, last)).unwrap();
            }
            assert_close(&agreed(&mut student), &values(&expected), 1e-5);
        }
        let halved = config(Sharding::Parameters)
            .with_precision(Precision::Bf16)
            .init_frozen(&group, teacher(0))
            .unwrap();
        let [ours, exact] = [&halved, &plain].map(|teacher| teacher.loss(batch(1)));
        assert_eq!(ours.dtype(), DType::BF16);
        assert_close(&[ours.into_scalar()], &[exact.into_scalar()], 0.05);
    });
}
