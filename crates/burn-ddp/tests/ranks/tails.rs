//! A checkpoint holds all that the loop did after its step, and before it asked for the next batch.

use std::fs;

use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::*;
use burn_ddp_testkit::{Signal, assert_mentions, ranks, ranks_ending, scratch, signal_self};
use serde_json::{Value, json};

use crate::checkpoints::names;
use crate::common::*;
use crate::data::Keep;
use crate::extras::Number;
use crate::run::{in_folder, lines, start, text};
use crate::sampling::Numbers;

const STEPS_IN_AN_EPOCH: u64 = 3;

struct Jitter;

impl ModuleMapper for Jitter {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|weight| weight.random_like(Distribution::Normal(0.0, 0.01)) + weight)
    }
}

/// Where in the turn of a step a rank is.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    BeforeStep,
    AfterStep,
    InEvaluation,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Form {
    /// One loop over `run.batches`.
    Flat,
    /// A loop for each epoch, over batches of unknown number. The evaluation follows it, wherever it has ended.
    Nested,
    /// A loop for each epoch, which it leaves with `break` after two steps.
    Breaking,
    /// It asks `is_over` before each batch.
    Asking,
    /// It counts its steps by itself.
    Silent,
}

/// The loop of `docs/runs.md` on two ranks. The learning rate starts at 0.4, and halves after each epoch's score.
/// It draws random numbers before its step and after it.
#[derive(Clone)]
struct Plateau {
    folder: String,
    config: RunConfig,
    sharding: Sharding,
    /// Who gets which signal, and when.
    fault: Option<(usize, Signal, u64, Place)>,
    /// Whether each turn changes the weights before its step and after it.
    changes_weights: bool,
    form: Form,
    ends_early_from: Option<u64>,
}

impl Plateau {
    fn new(folder: &str, epochs: u64) -> Self {
        Self {
            folder: folder.into(),
            config: in_folder(folder)
                .with_epochs(epochs)
                .with_resume(true)
                .with_best(Best::Lowest("error".into())),
            sharding: Sharding::None,
            fault: None,
            changes_weights: false,
            form: Form::Flat,
            ends_early_from: None,
        }
    }

    fn every(self, steps: u64) -> Self {
        Self { config: self.config.with_checkpoint_every(steps), ..self }
    }

    /// It gives the step that it started from.
    fn train(&self, group: &Group) -> Result<u64, DdpError> {
        let config = config(self.sharding).with_seed(5);
        let mut replica = config.init(group, Net::new(&config.device(group)), fused())?;
        let loader =
            ShardedLoaderConfig::new(2).init(group, Numbers(4 * STEPS_IN_AN_EPOCH as usize), Keep)?;
        let halvings = Extra::new(Number(0, PerRank::IfItDiffers));
        let mut run = self.config.init(&mut replica, &[("loader", &loader), ("halvings", &halvings)])?;
        let first = replica.steps();
        let noise = || Tensor::<1>::random([1], Distribution::Default, &group.device()).into_scalar::<f32>();
        let pass = |step, place| {
            if let Some((victim, signal, ..)) = self.fault.filter(|fault| (fault.2, fault.3) == (step, place))
                && victim == group.rank()
            {
                std::thread::sleep(std::time::Duration::from_millis(200));
                signal_self(signal);
            }
        };
        let evaluate = |run: &mut Run, replica: &mut Replica<Net>| {
            let step = replica.steps();
            let error = replica.evaluate(|net| {
                pass(step, Place::InEvaluation);
                net.loss(batch(99)).into_scalar::<f64>()
            })?;
            run.score(replica, "error", error, 1)?;
            halvings.with(|number| number.0 += 1);
            if self.ends_early_from.is_some_and(|first| step >= first) { run.end_early() } else { Ok(()) }
        };
        let turn = |run: &mut Run, replica: &mut Replica<Net>, numbers: Vec<usize>| {
            let step = replica.steps() + 1;
            if self.changes_weights {
                replica.change_weights(&mut Jitter)?;
            }
            let loss = replica.model().loss(batch(numbers[0])) * noise();
            pass(step, Place::BeforeStep);
            run.step(replica, 0.4 / f64::from(1 << halvings.with(|number| number.0)), loss)?;
            pass(step, Place::AfterStep);
            if self.form == Form::Flat {
                noise();
            }
            if self.changes_weights {
                replica.change_weights(&mut Jitter)?;
            }
            if loader.ends_epoch() && self.form != Form::Nested && !run.was_stopped() {
                evaluate(run, replica)
            } else {
                Ok(())
            }
        };
        let mut batches = loader.cycle();
        match self.form {
            Form::Flat => {
                run.batches(batches).try_for_each(|numbers| turn(&mut run, &mut replica, numbers?))?
            }
            Form::Nested => {
                while !run.is_over() {
                    let mut epoch = loader.iter();
                    let mut epoch = run.batches(std::iter::from_fn(|| epoch.next()));
                    epoch.try_for_each(|numbers| turn(&mut run, &mut replica, numbers?))?;
                    evaluate(&mut run, &mut replica)?;
                }
            }
            Form::Breaking => {
                while !run.is_over() {
                    for numbers in run.batches(loader.iter()) {
                        turn(&mut run, &mut replica, numbers?)?;
                        if replica.steps().is_multiple_of(2) {
                            evaluate(&mut run, &mut replica)?;
                            break;
                        }
                    }
                }
            }
            Form::Asking => {
                while !run.is_over() {
                    turn(&mut run, &mut replica, batches.next().unwrap()?)?;
                }
            }
            Form::Silent => {
                while loader.epoch() < 3 {
                    turn(&mut run, &mut replica, batches.next().unwrap()?)?;
                }
            }
        }
        if self.changes_weights {
            replica.change_weights(&mut Jitter)?;
        }
        run.finish(&mut replica).map(|_| first)
    }

    /// The weights, the metrics, the newest score and the best model.
    fn results(&self) -> Value {
        let file = |name| serde_json::from_str::<Value>(&text(&self.folder, name)).unwrap();
        let numbers = |line: &Value| ["step", "epoch", "loss", "lr", "error"].map(|name| line[name].clone());
        let best = Net::new(&Device::flex()).load_file(scratch().join(&self.folder).join("best.bpk"));
        let summary = file("summary.json");
        let metrics = Vec::from_iter(lines(&self.folder).iter().map(numbers));
        json!([summary["weights_sha256"], metrics, summary["error"], file("best.json"), values(&best)])
    }

    /// Disturbs a run of three epochs. It must resume at `saved`, and end as an undisturbed one does.
    fn assert_survives(&self, fault: (usize, Signal, u64, Place), saved: u64) {
        ranks_ending(2, || _ = Self { fault: Some(fault), ..self.clone() }.train(&join().0));
        ranks(2, || {
            let (group, _) = join();
            assert_eq!(self.train(&group).unwrap(), saved, "{}", self.folder);
            let Self { folder, config, .. } = Self::new(&format!("{}-calm", self.folder), 3);
            let calm = Self { folder, config, ..self.clone() };
            calm.train(&group).unwrap();
            assert_eq!(self.results(), calm.results(), "{}", self.folder);
        });
    }
}

fn column(folder: &str, name: &str) -> Vec<Option<f64>> {
    lines(folder).iter().map(|line| line[name].as_f64()).collect()
}

#[test]
fn a_run_that_is_extended_has_the_learning_rate_that_its_last_score_gave_it() {
    ranks(2, || {
        let (group, _) = join();
        for form in [Form::Flat, Form::Nested, Form::Asking] {
            let folder = &format!("{form:?}");
            for epochs in [2, 4] {
                Plateau { form, ..Plateau::new(folder, epochs) }.train(&group).unwrap();
            }
            assert_eq!(column(folder, "lr"), [0.4, 0.2, 0.1, 0.05].map(|rate| [Some(rate); 3]).concat());
        }
    });
}

#[test]
fn a_rank_that_dies_while_it_evaluates_costs_no_score() {
    Plateau::new("middle", 3).every(3).assert_survives((1, Signal::KILL, 6, Place::InEvaluation), 3);
    Plateau::new("last", 3).every(3).assert_survives((0, Signal::KILL, 9, Place::AfterStep), 6);
    // The last cannot show what it has made of a score, so it is saved a step later.
    for (form, saved) in [(Form::Nested, 3), (Form::Asking, 3), (Form::Silent, 4)] {
        let job = Plateau { form, ..Plateau::new(&format!("{form:?}"), 3).every(3) };
        job.assert_survives((1, Signal::KILL, 6, Place::AfterStep), saved);
    }
}

#[test]
fn a_resume_does_not_go_back_into_an_epoch_that_the_loop_left_with_break() {
    let breaking = |folder| Plateau { form: Form::Breaking, ..Plateau::new(folder, 3) };
    breaking("rescued").assert_survives((1, Signal::KILL, 5, Place::BeforeStep), 4);
    // Only rank 0 has the loader's state, so the survivor leaves this boundary alone.
    breaking("saved").every(2).assert_survives((0, Signal::KILL, 5, Place::BeforeStep), 2);
    ranks(2, || {
        assert_eq!(breaking("saved").train(&join().0).unwrap(), 6);
        assert_eq!(column("saved", "epoch"), [1.0, 1.0, 2.0, 2.0, 3.0, 3.0].map(Some));
    });
}

#[test]
fn survivors_save_what_followed_the_last_step_and_every_step_keeps_its_line() {
    for victim in 0..2 {
        Plateau::new(&format!("scored-{victim}"), 3)
            .assert_survives((victim, Signal::KILL, 7, Place::BeforeStep), 6);
    }
    Plateau::new("plain", 3).assert_survives((0, Signal::KILL, 5, Place::AfterStep), 5);
}

#[test]
fn a_checkpoint_has_the_weights_as_they_were_when_the_loop_asked_for_its_next_batch() {
    for sharding in [Sharding::Optimizer, Sharding::Parameters] {
        let job =
            Plateau { sharding, changes_weights: true, ..Plateau::new(&format!("{sharding:?}"), 3).every(3) };
        job.assert_survives((1, Signal::KILL, 6, Place::BeforeStep), 3);
    }
}

/// A deferred step's stop comes with the step after it, which here ends an epoch.
#[test]
fn a_signal_in_an_epochs_last_step_keeps_that_epochs_evaluation() {
    let job = Plateau { changes_weights: true, ..Plateau::new("out", 3) };
    job.assert_survives((1, Signal::TERM, 5, Place::BeforeStep), 7);
}

#[test]
fn an_evaluation_that_only_a_stop_has_caused_is_no_part_of_the_run() {
    let job = Plateau { form: Form::Nested, ends_early_from: Some(5), ..Plateau::new("out", 3) };
    job.assert_survives((1, Signal::TERM, 4, Place::BeforeStep), 5);
}

#[test]
fn ranks_with_uneven_data_save_the_evaluation_that_follows_their_join() {
    ranks(2, || {
        let (group, device) = join();
        let mut replica = DdpConfig::new().init(&group, Net::new(&device), fused()).unwrap();
        let scores = Extra::new(Number(0, PerRank::Always));
        let config = in_folder("out").with_checkpoint_every(3).with_resume(true);
        let mut run = config.init(&mut replica, &[("scores", &scores)]).unwrap();
        for steps in [3, 2] {
            for number in run.batches(0..steps - group.rank()) {
                let loss = replica.model().loss(batch(10 * number + group.rank()));
                run.step(&mut replica, LR, loss).unwrap();
            }
            while run.guard_step(&mut replica).and_then(|()| replica.join_step(|| LR)).unwrap().is_some() {
                run.end_step(&mut replica).unwrap();
            }
            run.score(&mut replica, "error", 1.0, 1).unwrap();
            scores.with(|number| number.0 += 1);
        }
        drop(run);
        group.barrier().unwrap();
        let mut replica = DdpConfig::new().init(&group, Net::new(&device), fused()).unwrap();
        config.init(&mut replica, &[("scores", &scores)]).unwrap();
        assert_eq!((replica.steps(), scores.with(|number| number.0)), (3, 1));
    });
}

#[test]
fn a_run_that_has_ended_early_stays_finished() {
    ranks(2, || {
        let (group, _) = join();
        let job = Plateau { ends_early_from: Some(6), ..Plateau::new("out", 4) };
        job.train(&group).unwrap();
        let results = job.results();
        assert_eq!((job.train(&group).unwrap(), job.results(), lines("out").len()), (6, results, 6));
        group.barrier().unwrap();
        let _ = fs::remove_file(scratch().join("out/ended-early.json"));
        Plateau::new("out", 4).train(&group).unwrap();
        assert_eq!(lines("out").len(), 12);
    });
}

#[test]
fn save_writes_what_the_program_has_now_even_on_a_step_that_is_saved() {
    ranks(2, || {
        let (group, device) = join();
        let config = in_folder("out").with_checkpoint_every(1).with_resume(true);
        for expected in [0, 7] {
            let mut replica = DdpConfig::new().init(&group, Net::new(&device), sgd()).unwrap();
            let number = Extra::new(Number(0, PerRank::IfItDiffers));
            let mut run = config.init(&mut replica, &[("number", &number)]).unwrap();
            assert_eq!(number.with(|number| number.0), expected);
            let loss = replica.model().loss(batch(group.rank()));
            run.step(&mut replica, LR, loss).unwrap();
            number.with(|number| number.0 = 7);
            run.save(&mut replica).unwrap();
        }
    });
}

#[test]
fn a_value_that_is_logged_after_its_step_is_on_that_steps_line() {
    ranks(2, || {
        let (group, _) = join();
        let (mut replica, mut run) =
            start(&group, in_folder("out").with_max_steps(6).with_checkpoint_every(5));
        for number in run.batches((1..).map(f64::from)) {
            run.log("both", 3.0 * number).unwrap();
            let loss = replica.model().loss(batch(group.rank()));
            run.step(&mut replica, LR, loss).unwrap();
            run.log("after", number).and_then(|()| run.log("both", number)).unwrap();
        }
        run.finish(&mut replica).unwrap();
        assert_eq!(column("out", "after"), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0].map(Some));
        assert_eq!(column("out", "both"), [2.0, 4.0, 6.0, 8.0, 10.0, 12.0].map(Some));
    });
}

#[test]
fn a_loop_of_two_steps_a_batch_is_saved_only_between_batches() {
    ranks(2, || {
        let (group, _) = join();
        let (mut replica, mut run) = start(&group, in_folder("out").with_checkpoint_every(3).with_keep(9));
        for _ in run.batches(0..5) {
            for _ in 0..2 {
                let loss = replica.model().loss(batch(group.rank()));
                run.step(&mut replica, LR, loss).unwrap();
            }
        }
        run.finish(&mut replica).unwrap();
        assert_eq!(names("out/checkpoints"), [4, 6, 10].map(|step| format!("step-{step:08}")));
    });
}

#[test]
fn the_last_turn_is_saved_if_the_loop_breaks_out_of_it_or_the_program_drops_the_run() {
    ranks(2, || {
        let (group, _) = join();
        for (folder, breaks) in [("broken", true), ("dropped", false)] {
            let (mut replica, mut run) = start(&group, in_folder(folder).with_max_steps(2).with_resume(true));
            for _ in run.batches(0..) {
                let loss = replica.model().loss(batch(group.rank()));
                run.step(&mut replica, LR, loss).unwrap();
                if breaks && run.is_over() {
                    replica.change_weights(&mut Jitter).unwrap();
                    break;
                }
            }
            if breaks {
                run.finish(&mut replica).unwrap();
            } else {
                drop(run);
            }
            let checkpoints = scratch().join(folder).join("checkpoints");
            let saved = load_checkpoint(checkpoints, Net::new(&group.device())).unwrap();
            assert_eq!(values(&saved), agreed(&mut replica));
        }
    });
}

#[test]
fn survivors_do_not_guess_a_lost_ranks_own_extra() {
    let ended = ranks_ending(2, || {
        let (group, device) = join();
        let mut replica = DdpConfig::new().init(&group, Net::new(&device), fused()).unwrap();
        let cursor = Extra::new(Number(group.rank() as u8, PerRank::Always));
        let mut run = in_folder("out").init(&mut replica, &[("cursor", &cursor)]).unwrap();
        let mut turn = |run: &mut Run, step| {
            group.barrier()?;
            if (step, group.rank()) == (3, 1) {
                std::thread::sleep(std::time::Duration::from_millis(200));
                signal_self(Signal::KILL);
            }
            let loss = replica.model().loss(batch(group.rank()));
            run.step(&mut replica, LR, loss).map(|_| cursor.with(|number| number.0 += 2))
        };
        run.batches(1..).try_for_each(|step| turn(&mut run, step)).unwrap_err();
    });
    if let Some(ended) = ended {
        assert_mentions(&ended[0].output, &["saves nothing", "extras that differ by rank"]);
        assert!(!names("out/checkpoints").iter().any(|name| name.starts_with("step")));
    }
}

/// It has few kernels, so that a simulated GPU can run it too. There the update is in place, and reads are lazy.
#[test]
fn a_checkpoint_that_is_written_after_the_next_update_has_its_own_steps_state() {
    ranks(2, || {
        let (group, device) = join();
        let train = || {
            let weight = Param::from_tensor(Tensor::<1>::zeros([2], &device));
            let optimizer = FusedSgdConfig::new().with_momentum(0.5).init().unwrap();
            let mut replica = DdpConfig::new().init(&group, weight, optimizer).unwrap();
            let config = in_folder("out").with_checkpoint_every(2).with_resume(true);
            let mut run = config.init(&mut replica, &[]).unwrap();
            let first = replica.steps();
            let draw =
                || Tensor::<1>::random([1], Distribution::Default, &group.device()).into_scalar::<f32>();
            let mut last_draw = 0.0;
            for _ in run.batches(first..3) {
                last_draw = draw();
                let loss = replica.model().val().sum() * (2 * group.rank()) as f32;
                run.step(&mut replica, 1.0, loss).unwrap();
                draw();
            }
            drop(run);
            (first, agreed(&mut replica), last_draw)
        };
        let (first, weights, last_draw) = train();
        assert_eq!((first, &weights[..]), (0, &[-4.25; 2][..]));
        assert_eq!(train(), (2, weights, last_draw));
    });
}
