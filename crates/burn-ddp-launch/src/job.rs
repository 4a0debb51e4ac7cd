//! Reads this process's place in a job from the variables that its launcher set.

use sha2::{Digest, Sha256};

use crate::{LaunchError, hostlist, secret};

pub(crate) const LAUNCHER_PID: &str = "BURN_DDP_LAUNCHER_PID";
/// Where a rank's own launcher listens, on loopback.
pub(crate) const LAUNCHER_PORT: &str = "BURN_DDP_LAUNCHER_PORT";
pub(crate) const JOB_ID: &str = "BURN_DDP_JOB_ID";
pub(crate) const ATTEMPT: &str = "TORCHELASTIC_RESTART_COUNT";
pub(crate) const LOOPBACK: &str = "127.0.0.1";
/// Slurm numbers its batch and interactive pseudo-steps from here up, which some versions print as negative.
const FIRST_PSEUDO_STEP: i64 = 0xffff_fff0;

/// Who serves the rendezvous store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoreHost {
    RankZero,
    Torchrun,
    OurLauncher { pid: i32, attempt: usize, port: Option<u16> },
}

/// Where the ranks of a job meet.
#[derive(Clone, PartialEq, Eq)]
pub struct Meeting {
    /// Rank 0's machine.
    pub host: String,
    /// The store's port.
    pub port: u16,
    /// What a connection must prove that it knows.
    pub secret: String,
}

impl Meeting {
    pub(crate) fn address(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    /// The meeting at `port` of this machine.
    pub(crate) fn on_loopback(&self, port: u16) -> Self {
        Self { host: LOOPBACK.into(), port, secret: self.secret.clone() }
    }
}

/// The protocol through which a launcher offers to start MPI.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LaunchersMpi {
    /// That of MPICH's `mpiexec`, and of `srun --mpi=pmi2`.
    Pmi,
    /// That of Open MPI's `mpirun`, and of `srun --mpi=pmix`.
    Pmix,
}

/// One rank's view of the job.
#[derive(Clone)]
pub struct Job {
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub world_size: usize,
    /// What tells it from another job at the same port. It is empty if the launcher gives none.
    pub(crate) id: String,
    pub(crate) one_machine: bool,
    pub(crate) meeting: Meeting,
    pub(crate) store: StoreHost,
    /// The variables that gave its rank and world size.
    variables: [&'static str; 2],
}

/// The names under which one launcher passes the same facts.
struct Dialect {
    rank: &'static str,
    world_size: &'static [&'static str],
    local_world_size: &'static [&'static str],
    job_id: &'static [&'static str],
}

const TORCHRUN: Dialect = Dialect {
    rank: "RANK",
    world_size: &["WORLD_SIZE"],
    local_world_size: &["LOCAL_WORLD_SIZE"],
    job_id: &[JOB_ID],
};
const OPEN_MPI: Dialect = Dialect {
    rank: "OMPI_COMM_WORLD_RANK",
    world_size: &["OMPI_COMM_WORLD_SIZE"],
    local_world_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
    job_id: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
};
const MPICH: Dialect = Dialect {
    rank: "PMI_RANK",
    world_size: &["PMI_SIZE"],
    local_world_size: &["MPI_LOCALNRANKS"],
    job_id: &["PMI_JOBID", "PMI_KVSNAME", "SLURM_JOB_ID"],
};
const SLURM: Dialect = Dialect {
    rank: "SLURM_PROCID",
    world_size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"],
    local_world_size: &[],
    job_id: &["SLURM_JOB_ID", "SLURM_JOBID", "SLURM_STEP_ID"],
};

/// A launcher whose variables do not say enough for its processes to meet.
struct Unread {
    name: &'static str,
    rank: &'static str,
    world_size: &'static [&'static str],
    /// Whether `srun` can set its variables too. The others can only have been started by `srun`.
    may_be_slurm: bool,
}

const UNREAD: [Unread; 8] = [
    Unread {
        name: "MVAPICH",
        rank: "MV2_COMM_WORLD_RANK",
        world_size: &["MV2_COMM_WORLD_SIZE"],
        may_be_slurm: false,
    },
    Unread { name: "`mpiexec -pmi-port`", rank: "PMI_ID", world_size: &[], may_be_slurm: false },
    Unread { name: "Flux", rank: "FLUX_TASK_RANK", world_size: &["FLUX_JOB_SIZE"], may_be_slurm: false },
    Unread {
        name: "jsrun",
        rank: "JSM_NAMESPACE_RANK",
        world_size: &["JSM_NAMESPACE_SIZE"],
        may_be_slurm: false,
    },
    Unread { name: "Horovod", rank: "HOROVOD_RANK", world_size: &["HOROVOD_SIZE"], may_be_slurm: false },
    Unread { name: "Cray's PALS", rank: "PALS_RANKID", world_size: &[], may_be_slurm: true },
    Unread { name: "Cray's aprun", rank: "ALPS_APP_PE", world_size: &[], may_be_slurm: true },
    Unread { name: "a PMIx launcher", rank: "PMIX_RANK", world_size: &[], may_be_slurm: true },
];

struct Vars<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Vars<'_> {
    fn text(&self, name: &str) -> Option<String> {
        (self.0)(name).filter(|value| !value.trim().is_empty())
    }

    fn first_set(&self, names: &[&'static str]) -> Option<&'static str> {
        names.iter().copied().find(|name| self.text(name).is_some())
    }

    fn number<T: std::str::FromStr>(&self, names: &[&'static str]) -> Result<Option<T>, String> {
        let Some(name) = self.first_set(names) else {
            return Ok(None);
        };
        let value = self.text(name).unwrap_or_default();
        let parsed = value.trim().parse().map(Some);
        parsed.map_err(|_| format!("{name} is `{value}`, which is not a whole number in range"))
    }

    fn in_slurm_step(&self) -> Result<bool, String> {
        Ok(match self.number::<i64>(&["SLURM_STEP_ID", "SLURM_STEPID"])? {
            Some(step) => (0..FIRST_PSEUDO_STEP).contains(&step),
            None => (self.first_set(&["SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"])).is_some(),
        })
    }

    /// The innermost launcher wins: torchrun and mpirun are often started by srun.
    fn dialect(&self) -> Result<Option<(&'static Dialect, &'static str)>, String> {
        let step = self.in_slurm_step()?;
        let hydra = !step || self.text("MPI_LOCALRANKID").is_some();
        let torchrun = self.first_set(&["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]);
        let open_mpi = self.first_set(&["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"]);
        let mpich = if hydra { self.first_set(&["PMI_RANK", "PMI_SIZE"]) } else { None };
        let found = [
            (&TORCHRUN, torchrun.filter(|name| *name == "RANK")),
            (&OPEN_MPI, open_mpi),
            (&MPICH, mpich),
            (&SLURM, step.then_some("SLURM_STEP_ID")),
            // Batch scripts often export WORLD_SIZE alone, which must not hide srun's variables.
            (&TORCHRUN, torchrun),
        ];
        Ok(found.into_iter().find_map(|(dialect, sign)| Some((dialect, sign?))))
    }
}

impl Job {
    /// The job that a launcher put this process in, or `None` if there is no launcher.
    ///
    /// `ranks` is the world size that the program asked for, if it did.
    pub fn from_env(ranks: Option<usize>) -> Result<Option<Self>, LaunchError> {
        let vars = Vars(&|name| std::env::var(name).ok());
        let Some(mut job) = Self::detect(&vars, ranks).map_err(LaunchError::Environment)? else {
            return Ok(None);
        };
        job.meeting.secret = match secret::given() {
            None if job.world_size == 1 => secret::fresh()?,
            _ => secret::shared()?,
        };
        Ok(Some(job))
    }

    /// A job of one rank that still runs its control plane.
    pub fn alone() -> Result<Self, LaunchError> {
        let meeting = Meeting { host: LOOPBACK.into(), port: 0, secret: secret::fresh()? };
        Ok(Self {
            rank: 0,
            world_size: 1,
            id: String::new(),
            one_machine: true,
            meeting,
            store: StoreHost::RankZero,
            variables: [""; 2],
        })
    }

    /// The name or address of rank 0's machine.
    pub fn first_host(&self) -> &str {
        &self.meeting.host
    }

    /// `None` if the launcher that numbered the ranks does not start MPI.
    pub fn launchers_mpi(&self) -> Option<LaunchersMpi> {
        let vars = Vars(&|name| std::env::var(name).ok());
        match self.variables[0] {
            rank if rank == OPEN_MPI.rank => Some(LaunchersMpi::Pmix),
            rank if rank == MPICH.rank => Some(LaunchersMpi::Pmi),
            rank if rank != SLURM.rank => None,
            _ if vars.text("PMIX_RANK").is_some() => Some(LaunchersMpi::Pmix),
            _ => vars.text("PMI_FD").map(|_| LaunchersMpi::Pmi),
        }
    }

    /// A line on a wait for `whom`. Variables left over from another job are a common cause.
    pub(crate) fn waiting_for(&self, whom: &str) -> String {
        let Self { rank, world_size, variables: [rank_name, size_name], .. } = self;
        let line = format!("rank {rank} of {world_size} is waiting for {whom} at {}", self.meeting.address());
        match self.store {
            StoreHost::OurLauncher { .. } => line,
            _ => format!(
                "{line}, because {rank_name} is {rank} and {size_name} is {world_size}: \
                 if they are left over from another job, unset them"
            ),
        }
    }

    /// The port that the user chose for a job that starts its own ranks.
    pub fn chosen_port() -> Result<Option<u16>, LaunchError> {
        let vars = Vars(&|name| std::env::var(name).ok());
        vars.number(&["MASTER_PORT"]).map_err(LaunchError::Environment)
    }

    /// Reads the job from the launcher's variables. The meeting has no secret yet.
    fn detect(vars: &Vars, ranks: Option<usize>) -> Result<Option<Self>, String> {
        let dialect = vars.dialect()?;
        check_no_unread_launcher(vars, dialect.map(|(dialect, _)| dialect), ranks)?;
        let Some((dialect, sign)) = dialect else {
            return Self::check_no_leftovers(vars, ranks).map(|()| None);
        };
        let missing = |name: &str| format!("{sign} is set but {name} is not");
        let rank: usize = vars.number(&[dialect.rank])?.ok_or_else(|| missing(dialect.rank))?;
        let world_size: usize =
            (vars.number(dialect.world_size)?).ok_or_else(|| missing(dialect.world_size[0]))?;
        if rank >= world_size {
            let name = dialect.rank;
            let size = dialect.world_size[0];
            return Err(format!("{name} is {rank} but {size} is {world_size}"));
        }
        let store = match vars.number(&[LAUNCHER_PID])? {
            Some(pid) if sign == "RANK" => {
                let attempt = vars.number(&[ATTEMPT])?.unwrap_or(0);
                StoreHost::OurLauncher { pid, attempt, port: vars.number(&[LAUNCHER_PORT])? }
            }
            _ if vars.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True") => StoreHost::Torchrun,
            _ => StoreHost::RankZero,
        };
        // A scheduler's single task may start ranks of its own.
        if world_size == 1 && store == StoreHost::RankZero && ranks.is_some_and(|asked| asked > 1) {
            return Ok(None);
        }
        if let Some(asked) = ranks.filter(|asked| *asked != world_size) {
            return Err(format!(
                "the program asks for {asked} ranks but its launcher started {world_size}: leave the number to the launcher"
            ));
        }

        let slurm = dialect.rank == SLURM.rank;
        // In a batch job, mpirun starts its helpers in a step that may leave out the first node.
        let lists = ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"];
        let nodes = vars.first_set(&lists[usize::from(!slurm)..]);
        let nodes = nodes.and_then(|name| vars.text(name));
        let first_node = (nodes.as_deref())
            .map(|list| hostlist::first_host(list).ok_or(format!("`{list}` is not a Slurm node list")))
            .transpose()?;
        let one_machine = if slurm {
            let count = ["SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"];
            let count = vars.number::<usize>(&count)?;
            count.map(|count| count == 1).or(nodes.map(|list| Some(list) == first_node))
        } else {
            (vars.number::<usize>(dialect.local_world_size)?).map(|local| local == world_size)
        };

        let id = job_id(vars, dialect);
        let host = vars.text("MASTER_ADDR").map(|host| bare(&host).to_owned());
        let port = vars.number::<u16>(&["MASTER_PORT"])?;
        let (host, port) = if sign == "RANK" {
            let host = host.ok_or_else(|| missing("MASTER_ADDR"))?;
            (host, port.ok_or_else(|| missing("MASTER_PORT"))?)
        } else {
            let host = match (host, one_machine) {
                (_, Some(true)) | (None, None) => LOOPBACK.to_owned(),
                (Some(host), _) => host,
                (None, Some(false)) => first_node.ok_or(
                    "this job spans machines, so set MASTER_ADDR to rank 0's (mpirun -x MASTER_ADDR=...)",
                )?,
            };
            (host, port.unwrap_or_else(|| derived_port(id.clone(), one_machine != Some(false))))
        };
        if port == 0 {
            return Err("MASTER_PORT is 0, which the other ranks cannot find".into());
        }
        // Kubeflow tells rank 0 to meet at `localhost`, and the other pods at its name.
        let is_in_a_pod = vars.text("KUBERNETES_SERVICE_HOST").is_some();
        let one_machine = one_machine.unwrap_or(is_loopback(&host) && !is_in_a_pod);
        let local_store = (one_machine || is_loopback(&host)) && store == StoreHost::RankZero;
        let host = if local_store { LOOPBACK.to_owned() } else { host };
        let meeting = Meeting { host, port, secret: String::new() };
        let variables = [dialect.rank, vars.first_set(dialect.world_size).unwrap_or_default()];
        Ok(Some(Self {
            rank,
            world_size,
            id: id.unwrap_or_default(),
            one_machine,
            meeting,
            store,
            variables,
        }))
    }

    /// A process that meant to be one rank of many must not quietly train alone.
    fn check_no_leftovers(vars: &Vars, ranks: Option<usize>) -> Result<(), String> {
        if vars.number::<usize>(&["SLURM_PROCID"])?.is_some_and(|rank| rank > 0) {
            return Err("SLURM_PROCID is set but SLURM_STEP_ID is not".into());
        }
        if ranks.is_some() {
            return Ok(());
        }
        if let Some(name) = vars.first_set(&["MASTER_ADDR", "MASTER_PORT"]) {
            return Err(format!("{name} is set but RANK and WORLD_SIZE are not"));
        }
        match vars.number::<usize>(&["SLURM_NTASKS"])? {
            Some(tasks) if tasks > 1 => Err(format!(
                "SLURM_NTASKS is {tasks} but SLURM_STEP_ID is not set: start the program with srun, or give it a number of ranks"
            )),
            _ => Ok(()),
        }
    }
}

/// Each process of such a launcher would train alone, or with the rank of the `srun` task that started it.
fn check_no_unread_launcher(
    vars: &Vars,
    dialect: Option<&Dialect>,
    ranks: Option<usize>,
) -> Result<(), String> {
    let is_innermost = |launcher: &&Unread| {
        dialect.is_none_or(|dialect| dialect.rank == SLURM.rank && !launcher.may_be_slurm)
    };
    for Unread { name, rank: variable, world_size, .. } in UNREAD.iter().filter(is_innermost) {
        let Some(rank) = vars.number::<usize>(&[variable])? else { continue };
        // Where the launcher gives no count, a first process that was told its number of ranks may be the only one.
        if vars.number::<usize>(world_size)?.map_or(rank == 0 && ranks.is_some(), |size| size == 1) {
            return Ok(());
        }
        return Err(format!(
            "{variable} is {rank}, so {name} has started this process, and its variables are not enough to find the \
             other ranks: use burn-ddp-run, srun, mpirun or plain mpiexec, or set RANK, WORLD_SIZE, MASTER_ADDR and \
             MASTER_PORT. To train alone, unset {variable}"
        ));
    }
    Ok(())
}

/// Without the brackets that an IPv6 address is often written in.
pub(crate) fn bare(host: &str) -> &str {
    host.trim().trim_start_matches('[').trim_end_matches(']')
}

pub(crate) fn is_loopback(host: &str) -> bool {
    let host = bare(host);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
}

fn job_id(vars: &Vars, dialect: &Dialect) -> Option<String> {
    let parts: Vec<_> = dialect.job_id.iter().filter_map(|name| vars.text(name)).collect();
    (!parts.is_empty()).then(|| parts.join("/"))
}

/// The nearest ancestor that is not itself part of this rank, as a wrapper script is.
fn starter() -> u32 {
    let mut pid = std::os::unix::process::parent_id();
    while burn_ddp_common::process::has_variable(pid, "PMI_RANK")
        && let Some(parent) = burn_ddp_common::process::parent(pid)
    {
        pid = parent;
    }
    pid
}

/// A port below Linux's ephemeral range, so that no outgoing connection holds it.
fn derived_port(id: Option<String>, one_machine: bool) -> u16 {
    // MPICH passes no job id, but one proxy process starts all the ranks of a machine.
    let parent = || one_machine.then(|| starter().to_string());
    let digest = Sha256::digest(id.or_else(parent).unwrap_or_default());
    20_000 + u16::from_le_bytes([digest[0], digest[1]]) % 12_000
}

#[cfg(test)]
mod tests;
