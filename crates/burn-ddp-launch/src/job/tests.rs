use super::*;

fn detect(line: &str, ranks: Option<usize>) -> Result<Option<Job>, String> {
    let get = |name: &str| {
        let mut pairs = line.split_whitespace().filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
    };
    Job::detect(&Vars(&get), ranks)
}

fn job(line: &str) -> Job {
    detect(line, None).unwrap().unwrap()
}

#[test]
fn a_partial_environment_names_what_is_wrong() {
    for (line, word) in [
        ("RANK=0", "WORLD_SIZE"),
        ("WORLD_SIZE=2", "RANK is not"),
        ("LOCAL_RANK=1", "RANK is not"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "70000"),
        ("RANK=2 WORLD_SIZE=2", "RANK is 2"),
        ("RANK=x WORLD_SIZE=2", "`x`"),
        ("MASTER_ADDR=a", "RANK"),
        ("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=2", "MASTER_ADDR"),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", "srun"),
        ("SLURM_PROCID=1", "SLURM_STEP_ID"),
    ] {
        let error = detect(line, None).err().unwrap_or_else(|| panic!("{line} passed"));
        assert!(error.contains(word), "{line}: {error}");
    }
}

#[test]
fn a_launcher_and_a_program_must_agree_on_the_world_size() {
    let line = "RANK=0 WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=1";
    assert!(detect(line, Some(2)).err().unwrap().contains("started 4"));
    assert!(detect(line, Some(4)).is_ok());
}

#[test]
fn a_batch_script_may_start_its_own_ranks() {
    let line = "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290";
    assert!(detect(line, Some(4)).unwrap().is_none());
    assert!(detect("", None).unwrap().is_none());
}

#[test]
fn a_slurm_shell_or_a_single_task_may_start_its_own_ranks() {
    for line in [
        "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_ID=-5",
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_ID=0 PMI_RANK=0 PMI_SIZE=1",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1",
    ] {
        assert!(detect(line, Some(4)).unwrap().is_none(), "{line}");
        let child = job(&format!("{line} RANK=3 WORLD_SIZE=4 MASTER_ADDR=127.0.0.1 MASTER_PORT=1"));
        assert_eq!((child.rank, child.world_size), (3, 4));
    }
}

#[test]
fn srun_meets_on_the_first_node_at_a_port_of_its_step() {
    let srun = |rank: usize, step: usize| {
        job(&format!(
            "SLURM_PROCID={rank} SLURM_NTASKS=4 SLURM_JOB_ID=9 SLURM_STEP_ID={step} PMI_RANK={rank} \
             WORLD_SIZE=4 SLURM_STEP_NODELIST=gpu[07-08]"
        ))
    };
    assert_eq!((srun(3, 0).rank, srun(3, 0).world_size), (3, 4));
    assert_eq!(srun(3, 0).meeting.host, "gpu07");
    assert!(!srun(3, 0).one_machine);
    assert!(srun(0, 0).meeting == srun(3, 0).meeting);
    assert_ne!(srun(0, 0).meeting.port, srun(0, 1).meeting.port);
}

#[test]
fn a_job_on_one_machine_meets_on_loopback() {
    for line in [
        "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu07",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=7",
        "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2",
        "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=gpu07 MASTER_PORT=1",
    ] {
        let job = job(line);
        assert_eq!((job.rank, job.one_machine, &*job.meeting.host), (1, true, LOOPBACK), "{line}");
    }
}

#[test]
fn rank_0_listens_widely_if_the_job_spans_machines_whatever_it_calls_itself() {
    let line = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=1";
    let is_local = |more: &str| job(&format!("{line} {more}")).one_machine;
    assert!(is_local("") && is_local("KUBERNETES_SERVICE_HOST=api LOCAL_WORLD_SIZE=2"));
    assert!(!is_local("KUBERNETES_SERVICE_HOST=api") && !is_local("LOCAL_WORLD_SIZE=1"));
}

#[test]
fn the_innermost_launcher_wins() {
    let srun = "SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[1-2]";
    assert_eq!(job(&format!("{srun} RANK=5 WORLD_SIZE=8 MASTER_ADDR=a MASTER_PORT=1")).rank, 5);
    assert_eq!(job(&format!("{srun} PMI_RANK=6 PMI_SIZE=8 MPI_LOCALRANKID=2")).rank, 6);
}

#[test]
fn a_launcher_whose_variables_are_not_read_is_an_error_and_not_a_single_rank() {
    let srun = "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n1";
    for (line, word) in [
        ("PMI_PORT=a:1 PMI_ID=0 MPI_LOCALNRANKS=2", "-pmi-port"),
        (&format!("{srun} PMI_PORT=a:1 PMI_ID=0"), "-pmi-port"),
        (&format!("{srun} FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2"), "Flux"),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "MVAPICH"),
        ("JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2", "jsrun"),
        ("HOROVOD_RANK=1 HOROVOD_SIZE=2", "Horovod"),
        ("PALS_RANKID=0", "PALS"),
        ("ALPS_APP_PE=3", "aprun"),
        ("PMIX_RANK=0", "PMIx"),
    ] {
        let error = detect(line, None).err().unwrap_or_else(|| panic!("{line} passed"));
        assert!(error.contains(word) && error.contains("set RANK, WORLD_SIZE"), "{line}: {error}");
        assert_eq!(job(&format!("{line} RANK=1 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1")).rank, 1);
    }
    assert!(detect("PMI_ID=1", Some(2)).is_err() && detect("PMI_ID=0", Some(2)).unwrap().is_none());
    assert!(detect("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 PMIX_RANK=0", None).unwrap().is_none());
    assert_eq!(job(&format!("{srun} PMIX_RANK=0 PALS_RANKID=0")).world_size, 1);
}
