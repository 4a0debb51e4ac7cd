//! Finds and starts us and our peers. The peers' sources are built in, so the bundle needs no checkout.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use burn_ddp::Hardware;
use burn_ddp_testkit::Network;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::job::{self, Job};

const SOURCES: [(&str, &str); 8] = [
    ("torch_rank.py", include_str!("../peers/torch_rank.py")),
    ("torch_models.py", include_str!("../peers/torch_models.py")),
    ("torch_llama.py", include_str!("../peers/torch_llama.py")),
    ("torch_ordinary.py", include_str!("../peers/torch_ordinary.py")),
    ("torch_recipe.py", include_str!("../peers/torch_recipe.py")),
    ("torch_layers.py", include_str!("../peers/torch_layers.py")),
    ("torch_chats.py", include_str!("../peers/torch_chats.py")),
    ("all_reduce.c", include_str!("../peers/all_reduce.c")),
];
pub const NO_TORCH: &str = "PyTorch was not found: pass --python";
pub const NO_PEFT: &str = "PyTorch with transformers and PEFT was not found: pass --python";
pub const NO_MPI: &str = "mpicc and mpirun were not found";

pub type Variable = (&'static str, &'static str);
pub const ONE_THREAD: [Variable; 2] = [("OMP_NUM_THREADS", "1"), ("RAYON_NUM_THREADS", "1")];
/// What our layers ask of glibc's allocator. PyTorch gains from it too, so it gets the same.
pub const KEEP_FREED_MEMORY: [Variable; 2] =
    [("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "2147483647")];

pub struct Contenders {
    hardware: Hardware,
    /// Whether all contenders are on CUDA.
    pub on_gpus: bool,
    pub gpus: Vec<String>,
    folder: TempDir,
    /// The interpreter, and its PyTorch's version.
    torch: Option<(PathBuf, String)>,
    mpi: Option<String>,
}

fn first_lines(command: &mut Command) -> Option<Vec<String>> {
    let output = command.stderr(Stdio::null()).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned).collect())
}

pub fn gpus() -> Vec<String> {
    let mut gpus = first_lines(
        Command::new("nvidia-smi").args(["--query-gpu=name,driver_version", "--format=csv,noheader"]),
    )
    .unwrap_or_default();
    if let Ok(visible) = std::env::var("CUDA_VISIBLE_DEVICES") {
        gpus.truncate(visible.split(',').filter(|gpu| !gpu.is_empty()).count());
    }
    gpus
}

impl Contenders {
    pub fn find(hardware: Hardware, python: Option<PathBuf>) -> Result<Self> {
        let on_gpus = hardware == Hardware::Cuda;
        let folder = tempfile::tempdir()?;
        SOURCES.iter().try_for_each(|(name, text)| std::fs::write(folder.path().join(name), text))?;
        let probe = format!(
            "import torch; assert {} or torch.cuda.is_available(); print(torch.__version__)",
            u8::from(!on_gpus)
        );
        let version = |python: PathBuf| {
            Some((first_lines(Command::new(&python).args(["-c", &probe]))?.pop()?, python))
                .map(|(version, python)| (python, version))
        };
        // The last is where `.ci/run` installs it.
        let usual = [
            "python3".into(),
            "python".into(),
            std::env::home_dir().unwrap_or_default().join(".cache/burn-ddp/transformers/bin/python"),
        ];
        let torch = match python {
            Some(python) => Some(
                version(python.clone())
                    .with_context(|| format!("{} has no PyTorch for this device", python.display()))?,
            ),
            None => usual.into_iter().find_map(version),
        };
        let built = first_lines(
            Command::new("mpicc").args(["-O2", "all_reduce.c", "-o", "all_reduce"]).current_dir(&folder),
        );
        let mpi = built
            .and(first_lines(Command::new("mpirun").arg("--version")))
            .and_then(|lines| lines.into_iter().next());
        Ok(Self { hardware, on_gpus, gpus: gpus(), folder, torch, mpi })
    }

    fn device(&self) -> &'static str {
        match self.hardware {
            Hardware::Cuda => "cuda",
            Hardware::Wgpu => "wgpu",
            _ => "cpu",
        }
    }

    pub fn ours(&self, world_size: usize, trace: Option<&Path>) -> Result<Job> {
        let mut command = self.worker()?;
        command.envs(trace.map(|folder| ("BURN_DDP_TRACE", folder)));
        Job::start(command, world_size)
    }

    pub fn ours_with(&self, world_size: usize, variables: &[Variable]) -> Result<Job> {
        let mut command = self.worker()?;
        command.envs(variables.iter().copied());
        Job::start(command, world_size)
    }

    /// With each rank on the node of the `network` that `nodes` gives.
    pub fn ours_on(&self, network: &Network, nodes: &[usize]) -> Result<Job> {
        Job::start_on(&self.worker()?, network, nodes)
    }

    fn worker(&self) -> Result<Command> {
        self.worker_under(None, self.device())
    }

    /// One of our ranks, as the last arguments of `wrapper` if there is one.
    pub fn worker_under(&self, wrapper: Option<Command>, device: &str) -> Result<Command> {
        let program = std::env::current_exe()?;
        let mut command = match wrapper {
            Some(mut wrapper) => {
                wrapper.arg(program);
                wrapper
            }
            None => Command::new(program),
        };
        command.args(["--device", device, "--worker"]).arg(self.folder.path()).envs(ONE_THREAD);
        Ok(command)
    }

    /// PyTorch, set up for speed.
    pub fn torch(&self, world_size: usize) -> Result<Option<Job>> {
        self.torch_with(world_size, &KEEP_FREED_MEMORY)
    }

    /// The same, if it has `transformers` and PEFT.
    pub fn peft(&self, world_size: usize) -> Result<Option<Job>> {
        let imports =
            |python: &Path| first_lines(Command::new(python).args(["-c", "import peft, transformers"]));
        match self.torch.as_ref().and_then(|(python, _)| imports(python)) {
            Some(_) => self.torch(world_size),
            None => Ok(None),
        }
    }

    pub fn torch_with(&self, world_size: usize, variables: &[Variable]) -> Result<Option<Job>> {
        self.torch_rank(variables).map(|command| Job::start(command, world_size)).transpose()
    }

    pub fn torch_on(&self, network: &Network, nodes: &[usize]) -> Result<Option<Job>> {
        self.torch_rank(&KEEP_FREED_MEMORY).map(|command| Job::start_on(&command, network, nodes)).transpose()
    }

    fn torch_rank(&self, variables: &[Variable]) -> Option<Command> {
        let (python, _) = self.torch.as_ref()?;
        let mut command = Command::new(python);
        command.args(["-W", "ignore"]).arg(self.folder.path().join("torch_rank.py")).arg(self.device());
        command.envs(ONE_THREAD).envs(variables.iter().copied());
        Some(command)
    }

    /// Idle MPI ranks spin, so this starts them anew each time.
    pub fn mpi_all_reduce(&self, world_size: usize, bytes: usize, count: usize) -> Result<Option<f64>> {
        if self.mpi.is_none() {
            return Ok(None);
        }
        let mut mpirun = Command::new("mpirun");
        let allowed =
            ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"];
        mpirun.envs(allowed.map(|name| (name, "1"))).args(["-n", &world_size.to_string()]);
        let output = mpirun
            .arg(self.folder.path().join("all_reduce"))
            .args([bytes.to_string(), count.to_string()])
            .output()?;
        let answers: Vec<_> =
            String::from_utf8_lossy(&output.stdout).lines().filter_map(job::parse).collect();
        ensure!(answers.len() == world_size, "mpirun failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(Some(answers.iter().sum::<f64>() / world_size as f64))
    }

    /// A label for rows whose ranks outnumber the GPUs or cores.
    pub fn sharing(&self, world_size: usize) -> Option<&'static str> {
        if self.on_gpus {
            (world_size > self.gpus.len()).then_some("ranks share a GPU: this is not scaling")
        } else {
            (world_size > cores()).then_some("ranks share cores: this is not scaling")
        }
    }

    pub fn describe(&self) -> Value {
        let cpu = burn_ddp_common::proc::field("/proc/cpuinfo", "model name");
        json!({
            "device": self.device(),
            "cpu": cpu,
            "cores": cores(),
            "gpus": self.gpus,
            "burn-ddp": env!("CARGO_PKG_VERSION"),
            "burn": env!("BURN_VERSION"),
            "optimised": !cfg!(debug_assertions),
            "pytorch": self.torch.as_ref().map(|torch| &torch.1),
            "mpi": self.mpi,
        })
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
