use super::*;

/// A job of two machines, whose time the test moves.
struct Job {
    launch: Launch,
    roster: Roster,
    reports: [Report; 2],
    now: Duration,
}

fn report(launch: &Launch, node_rank: usize, command: &str) -> Report {
    let command = command.split(' ').map(Into::into).collect();
    let launcher = Launcher::of(&Launch { node_rank, command, ..launch.clone() }).unwrap();
    Report { launcher, activity: Activity::Waiting, attempt: None, code: 0, news: News::default() }
}

impl Job {
    fn gathering(change: impl FnOnce(&mut Launch)) -> Self {
        let mut launch = Launch { nodes: 2, min_nodes: 2, max_restarts: 1, ..Launch::local(Vec::new(), 1) };
        change(&mut launch);
        let reports =
            [report(&launch, 0, "./train --device wgpu"), report(&launch, 1, "bin/train --device cpu")];
        Self {
            roster: Roster::new(&launch, reports[0].launcher.clone()),
            launch,
            reports,
            now: Duration::ZERO,
        }
    }

    fn running(change: impl FnOnce(&mut Launch)) -> Self {
        let mut job = Self::gathering(change);
        job.next(1);
        for node in [0, 1] {
            assert_eq!(nodes(job.next(node)), [0, 1]);
            job.set(node, Activity::Running, 0);
        }
        job
    }

    fn next(&mut self, node: usize) -> Next {
        match self.roster.answer(self.reports[node].clone(), self.now) {
            Reply::Admitted(status) => status.next,
            Reply::Refused(reason) | Reply::Undecided(reason) => panic!("{reason}"),
        }
    }

    /// Reports on the first attempt.
    fn set(&mut self, node: usize, activity: Activity, code: i32) -> Next {
        let report = &mut self.reports[node];
        (report.attempt, report.activity, report.code) = (Some(0), activity, code);
        self.next(node)
    }

    fn pass(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
    }

    fn ask(&mut self, report: &Report) -> &'static str {
        match self.roster.answer(report.clone(), self.now) {
            Reply::Admitted(_) => "admitted",
            Reply::Refused(_) => "refused",
            Reply::Undecided(_) => "undecided",
        }
    }
}

#[track_caller]
fn nodes(next: Next) -> Vec<usize> {
    let Next::Start(start) = next else { panic!("{next:?}") };
    start.nodes
}

#[test]
fn a_restart_waits_ten_minutes_for_a_machine_and_that_costs_no_further_restart() {
    for (seconds, comes_back) in [(70, true), (599, true), (601, false)] {
        let mut job = Job::running(|_| {});
        job.set(0, Activity::Waiting, 1);
        job.pass(seconds);
        let next = job.next(0);
        if comes_back {
            let Next::Start(start) = job.set(1, Activity::Waiting, 1) else { panic!("{next:?}") };
            assert_eq!(start.remarks, ["restart 1 of 1"]);
        } else {
            assert_eq!(
                next,
                Next::GiveUp("machine 1 did not come in 601 s, and the job needs 2 of 2".into())
            );
        }
    }
}

#[test]
fn a_place_changes_hands_only_once_its_holder_is_silent_and_its_attempt_is_over() {
    let mut job = Job::running(|_| {});
    let [twin, late_twin] = [(); 2].map(|()| report(&job.launch, 1, "bin/train --device cpu"));
    assert_eq!(job.ask(&twin), "undecided");
    job.pass(1);
    job.next(1);
    job.next(1);
    assert_eq!(job.ask(&twin), "refused");
    for _ in 0..2 {
        job.pass(100);
        assert_eq!(job.ask(&late_twin), "undecided");
    }
    job.set(0, Activity::Waiting, 1);
    assert_eq!(job.ask(&report(&job.launch, 1, "bin/train --device cpu --seed 2")), "refused");
    assert_eq!(job.ask(&late_twin), "admitted");
    assert_eq!(job.ask(&job.reports[1].clone()), "undecided");
}

#[test]
fn a_launcher_that_was_cut_off_keeps_its_place_though_a_second_one_reaches_machine_0_first() {
    let mut job = Job::running(|_| {});
    job.set(0, Activity::Waiting, 1);
    job.pass(70);
    let twin = report(&job.launch, 1, "bin/train --device cpu");
    assert_eq!(job.ask(&twin), "undecided");
    job.pass(2);
    job.next(0);
    assert_eq!(nodes(job.set(1, Activity::Waiting, 1)), [0, 1]);
    job.next(1);
    assert_eq!(job.ask(&twin), "refused");
}

#[test]
fn a_dead_launchers_late_report_does_not_turn_its_successor_away() {
    let mut job = Job::running(|_| {});
    job.set(0, Activity::Waiting, 1);
    job.pass(10);
    let successor = report(&job.launch, 1, "bin/train --device cpu");
    assert_eq!(job.ask(&successor), "undecided");
    job.pass(1);
    job.next(1);
    assert_eq!(job.ask(&successor), "undecided");
    job.pass(3);
    assert_eq!(job.ask(&successor), "admitted");
}

#[test]
fn a_short_job_does_not_end_before_every_machine_has_started_its_ranks() {
    let mut job = Job::gathering(|_| {});
    job.next(1);
    assert_eq!(nodes(job.next(0)), [0, 1]);
    job.set(0, Activity::Waiting, 0);
    assert_eq!(nodes(job.next(1)), [0, 1]);
    job.set(1, Activity::Running, 0);
    assert_eq!(job.next(0), Next::End(0, Some(0)));
}

#[test]
fn a_job_name_admits_any_command_and_no_other_name() {
    let mut unnamed = Job::gathering(|_| {});
    assert_eq!(unnamed.ask(&report(&unnamed.launch, 1, "./evaluate")), "refused");
    let mut named = Job::gathering(|launch| launch.job_name = Some("a".into()));
    let other = Launch { job_name: Some("b".into()), ..named.launch.clone() };
    for launch in [other, unnamed.launch] {
        assert_eq!(named.ask(&report(&launch, 1, "./train --device wgpu")), "refused");
    }
    assert_eq!(named.ask(&report(&named.launch, 1, "./evaluate")), "admitted");
}

#[test]
fn a_wrong_secret_ends_no_job_that_has_started() {
    let mut job = Job::running(|_| {});
    job.set(0, Activity::Waiting, 1);
    job.roster.note_wrong_secret("a stranger".into(), job.now);
    assert_eq!(nodes(job.set(1, Activity::Waiting, 1)), [0, 1]);
}

#[test]
fn a_restart_does_not_leave_out_a_machine_that_is_still_saving() {
    let mut job = Job::running(|launch| (launch.min_nodes, launch.node_wait) = (1, Duration::from_secs(30)));
    job.set(0, Activity::Waiting, 1);
    job.pass(100);
    job.next(1);
    assert!(matches!(job.next(0), Next::Wait(_)));
    assert_eq!(nodes(job.set(1, Activity::Waiting, 1)), [0, 1]);
}

#[test]
fn a_launcher_that_is_stopped_before_it_has_started_its_ranks_costs_no_restart() {
    let mut job = Job::gathering(|launch| (launch.min_nodes, launch.max_restarts) = (1, 0));
    job.next(1);
    assert_eq!(nodes(job.next(0)), [0, 1]);
    job.reports[1].activity = Activity::Leaving;
    job.next(1);
    assert!(job.roster.attempts[0].news.cause.is_some());
    assert_eq!(nodes(job.set(0, Activity::Waiting, 1)), [0]);
}
