//! One binary under every launcher. `cargo test -- --ignored` runs those that need installing.

use burn_ddp_testkit::{MPI_OVER_TCP, Network, Running, Signal, assert_mentions, free_port, scratch, signal};

use crate::{PROGRAM, command, run, summary};

const FLAGS: &str = "--max-steps 20 --seed 9";

fn assert_same_weights_as_our_launcher(out: &str) {
    assert_eq!(summary(out)["weights_sha256"], run("own", &format!("{FLAGS} --ranks 2"))["weights_sha256"]);
}

#[test]
#[ignore = "needs torchrun"]
fn torchrun_gives_the_same_weights_through_a_restart() {
    let torchrun = "torchrun --no-python --nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1";
    let mut job =
        Running::start(&mut command(torchrun, "torch", &format!("{FLAGS} --checkpoint-every 1 --resume")));
    burn_ddp_testkit::wait_until(|| {
        burn_ddp_testkit::scratch().join("torch/checkpoints/step-00000002").exists()
            || !burn_ddp_testkit::is_alive(job.pid())
    });
    signal(job.children()[1], Signal::KILL);
    job.wait_for("resumed at step");
    job.finish().succeeded();
    assert_same_weights_as_our_launcher("torch");
}

#[test]
#[ignore = "needs mpirun"]
fn bare_mpirun_gives_the_same_weights() {
    Running::start(command("mpirun -n 2", "mpi", FLAGS).envs(MPI_OVER_TCP)).finish().succeeded();
    assert_same_weights_as_our_launcher("mpi");
}

#[test]
#[ignore = "needs MPICH"]
fn mpichs_launcher_gives_the_same_weights() {
    // Without `exec`, each rank has a parent of its own.
    std::fs::write(scratch().join("wrap.sh"), "\"$@\"\nexit $?\n").unwrap();
    let launcher = "mpiexec.hydra -launcher fork -hosts localhost -n 2 sh wrap.sh";
    Running::start(&mut command(launcher, "mpich", FLAGS)).finish().succeeded();
    assert_same_weights_as_our_launcher("mpich");
}

#[test]
#[ignore = "needs MPICH"]
fn mpichs_launcher_with_a_pmi_port_is_an_error_and_not_two_single_ranks() {
    let launcher = "mpiexec.hydra -pmi-port -launcher fork -hosts localhost -n 2";
    let output = Running::start(&mut command(launcher, "mpich", FLAGS)).finish().failed();
    assert_mentions(output, &["`mpiexec -pmi-port` has started this process", "plain mpiexec"]);
    assert!(!scratch().join("mpich").exists());
}

/// A simulation: the variables are those that `srun` documents, and no Slurm runs.
#[test]
fn slurms_variables_are_enough_to_start_a_job() {
    let job_id = std::process::id().to_string();
    let task = |rank: &str| {
        let shared = [
            ("SLURM_JOB_ID", &job_id[..]),
            ("SLURM_STEP_ID", "0"),
            ("SLURM_NTASKS", "2"),
            ("SLURM_STEP_NUM_TASKS", "2"),
            ("SLURM_STEP_NODELIST", "localhost"),
            ("SLURM_STEP_NUM_NODES", "1"),
        ];
        Running::start(
            command("", "slurm", FLAGS).envs(shared).envs([("SLURM_PROCID", rank), ("SLURM_LOCALID", rank)]),
        )
    };
    [task("0"), task("1")].into_iter().for_each(|task| drop(task.finish().succeeded()));
    assert_same_weights_as_our_launcher("slurm");
}

#[test]
fn a_partial_environment_is_an_error_and_not_a_single_rank() {
    let output = Running::start(command("", "out", FLAGS).env("RANK", "1")).finish().failed();
    assert_mentions(output, &["WORLD_SIZE"]);
}

#[test]
#[ignore = "needs mpirun"]
fn sigusr1_to_mpirun_stops_and_saves() {
    let mut job = Running::start(command("mpirun -n 2", "mpi", "--epochs 1000").envs(MPI_OVER_TCP));
    job.wait_for("step 1/");
    signal(job.pid(), Signal::USR1);
    assert_mentions(job.finish().failed(), &["stopped and saved"]);
    assert_eq!(scratch().join("mpi/checkpoints").read_dir().unwrap().count(), 1);
}

#[test]
fn a_rank_with_another_users_key_cannot_join_and_both_sides_say_why() {
    let port = free_port().to_string();
    let start = |rank: &str| {
        let mut command = command("", "out", FLAGS);
        command.envs([
            ("RANK", rank),
            ("WORLD_SIZE", "2"),
            ("MASTER_ADDR", "127.0.0.1"),
            ("MASTER_PORT", &port),
        ]);
        Running::start(command.env_remove("BURN_DDP_SECRET").env("XDG_CONFIG_HOME", scratch().join(rank)))
    };
    for rank in ["0", "1"].map(start) {
        assert_mentions(rank.finish().failed(), &["another secret", "BURN_DDP_SECRET", "burn-ddp/secret"]);
    }
}

/// A simulation: the machines are network namespaces, which share only a network link and a folder.
#[test]
#[ignore = "needs MPICH and network namespaces"]
fn three_machines_lose_one_resume_on_two_and_take_it_back() {
    let network = Network::new(3);
    let start = |node: usize| {
        let mut command = network.on(node);
        // Cargo builds it for the launcher's own tests.
        command.arg(std::path::Path::new(PROGRAM).with_file_name("burn-ddp-run"));
        command.args("--nnodes 3 --min-nodes 2 --node-wait 8 --max-restarts 1".split(' '));
        command.args(["--node-rank", &node.to_string(), "--master-addr", Network::FIRST, PROGRAM]);
        command.args("--out out --resume --epochs 1000 --heartbeat-timeout 3".split(' '));
        Running::start(command.current_dir(scratch()).env("OMP_NUM_THREADS", "1"))
    };
    let metrics = || std::fs::read_to_string(scratch().join("out/metrics.jsonl")).unwrap_or_default();
    let wait_for_steps = |job: &Running, resumes: usize| {
        burn_ddp_testkit::wait_until(|| job.output().matches("resumed at step").count() == resumes);
        let before = metrics().lines().count();
        burn_ddp_testkit::wait_until(|| metrics().lines().count() > before + 5);
    };
    let [last, lost, mut first] = [2, 1, 0].map(start);
    first.wait_for("step 1/");
    wait_for_steps(&first, 0);
    network.cut(1);
    drop(lost);
    first.wait_for("going on with 2 of 3 machines");
    wait_for_steps(&first, 1);

    network.mend(1);
    let mut back = start(1);
    back.wait_for("machine 1 has come back");
    wait_for_steps(&first, 2);
    signal(first.pid(), Signal::TERM);
    // Either survivor may have saved after the fault.
    let output = first.finish().failed() + &last.output();
    assert_mentions(output, &["saved step", "machine 1 has come back", "stopped and saved"]);
    drop((back, last));
    let report = std::fs::read_to_string(scratch().join("out/report.html")).unwrap();
    assert_mentions(report, &["at a world size of 3"]);
}
