//! Readies a rank's GPU before its first use: the kernel cache, what is missing, and which fused kernels it gets.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use burn_ddp_launch::internal::{Cores, say};
use burn_ddp_layers::Kernels;
use burn_ddp_layers::trial::{self, Libraries, Method, Reports, Trial};
use serde::{Deserialize, Serialize};

use super::toolkit::{self, Toolkit};
use super::{Gpus, Model, Round, TRIAL_LIMIT, kernel_cache};
use crate::context::Setup;
use crate::transport::Readiness;
use crate::{GroupConfig, GroupError, Hardware};

/// How many cores one process of a trial needs.
const TRIAL_CORES: usize = 2;
const TRIAL_BYTES: usize = 4 << 30;
/// How long the program may take to reach `init` again.
const TRIAL_START_LIMIT: Duration = Duration::from_secs(60);
/// The variable that tells a trial's process its [`Hardware`].
const TRIAL_HARDWARE: &str = "BURN_DDP_TRIAL_HARDWARE";

/// What a rank tells the others of itself.
#[derive(Clone, Serialize, Deserialize)]
struct Survey {
    rank: usize,
    hardware: Hardware,
    model: Model,
    is_software: bool,
    toolkit: Option<Toolkit>,
    /// `BURN_DDP_LAYERS`.
    setting: String,
    shortage_of_cores: Option<String>,
    lack_of_libdevice: Option<String>,
}

impl Survey {
    /// Ranks with equal setups need only one trial.
    fn setup(&self, libraries: Libraries) -> String {
        let toolkit = self.toolkit.as_ref().map(|toolkit| format!(", {}", toolkit.describe(libraries)));
        format!("{}{}", self.model.describe(), toolkit.unwrap_or_default())
    }
}

impl Model {
    fn describe(&self) -> String {
        format!("{}, driver {}", self.name, self.driver)
    }
}

impl Gpus {
    /// False for a test double, which has no toolkit and no trial.
    fn is_real(self) -> bool {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(platform) => platform.is_real(),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => true,
        }
    }

    #[cfg_attr(not(feature = "wgpu"), expect(unused_variables))]
    fn is_software(self, index: usize) -> bool {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => false,
            #[cfg(feature = "wgpu")]
            Self::Wgpu => super::adapters::all()[index].is_software(),
        }
    }
}

/// In a process that was started for a trial, it runs that trial and exits.
pub(crate) fn serve_trial_if_asked() {
    trial::serve_if_asked(|index| {
        let hardware = std::env::var(TRIAL_HARDWARE).ok().and_then(|name| name.parse().ok());
        let gpus = hardware.and_then(|hardware| Gpus::of(hardware).ok()?).expect("a trial is of a GPU");
        // Several processes tune at once here, so their timings are unreliable and are not cached.
        kernel_cache::set(false, gpus, &gpus.model(index).unwrap_or_else(|error| panic!("{error}")));
        // In software, typical shapes would take longer than the trial's deadline.
        let device = gpus.device(index);
        let method = Method::new(&device, !gpus.is_software(index));
        (device, method)
    });
}

/// Collective. No rank has opened its GPU yet, so a trial has that GPU to itself.
pub(crate) fn prepare(
    setup: &Setup,
    config: &GroupConfig,
    gpus: Gpus,
    index: usize,
    cores: Cores,
) -> Result<Readiness, GroupError> {
    let context = setup.context;
    let rank = setup.context.rank;
    let model = gpus.model(index).map_err(|error| context.abort(error))?;
    let driver = Some(model.describe());
    let folder = kernel_cache::set(config.kernel_cache, gpus, &model);
    if !gpus.is_real() {
        super::wait_for_others(setup)?;
        return Ok(Readiness { driver, ..Readiness::default() });
    }
    let kernels = Kernels::from_environment().map_err(|error| context.abort(error))?;
    let is_cuda = config.hardware == Hardware::Cuda;
    let own = Survey {
        rank,
        hardware: config.hardware,
        model,
        is_software: gpus.is_software(index),
        toolkit: (is_cuda && !matches!(kernels, Kernels::Burn | Kernels::CubeCl)).then(Toolkit::here),
        setting: format!("{kernels:?}").to_lowercase(),
        shortage_of_cores: cores.shortage(rank),
        lack_of_libdevice: is_cuda.then(|| toolkit::lack_of_libdevice(rank)).flatten(),
    };
    let all: Vec<Survey> = Round::Survey.exchange(setup, Some(&own))?.into_iter().flatten().collect();
    if let Some(other) = all.iter().find(|theirs| theirs.setting != all[0].setting) {
        return Err(GroupError::Config(format!(
            "BURN_DDP_LAYERS is `{}` on rank {} but `{}` on rank {}: give all ranks the same",
            all[0].setting, all[0].rank, other.setting, other.rank
        )));
    }
    let mut problems = problems(&all);
    if rank == all[0].rank {
        problems.iter().for_each(say::warn);
    }

    // The ranks on one kind of hardware all get the same kernels.
    let alike: Vec<_> = all.iter().filter(|theirs| theirs.hardware == own.hardware).collect();
    let libraries = match is_cuda {
        true => Toolkit::common(&Vec::from_iter(alike.iter().filter_map(|theirs| theirs.toolkit.as_ref()))),
        false => Libraries::NONE,
    };
    let without_trial = if !matches!(kernels, Kernels::Auto | Kernels::Avx2) {
        Some(format!("all layers: as BURN_DDP_LAYERS={} says, with no trial", own.setting))
    } else if alike.iter().any(|theirs| theirs.lack_of_libdevice.is_some()) {
        // Without libdevice most kernels cannot be compiled. A trial would cache that, and still say so after
        // libdevice was installed.
        Some("all layers: Burn's operations, as there is no trial without libdevice".into())
    } else {
        None
    };
    let first_of_its_setup = alike.iter().find(|theirs| theirs.setup(libraries) == own.setup(libraries));
    let tries = without_trial.is_none() && first_of_its_setup.is_some_and(|first| first.rank == rank);
    let reports = tries.then(|| run_trial(&own, index, libraries, folder, cores));
    let reports: Vec<Option<Reports>> = Round::Trial.exchange(setup, reports.as_ref())?;

    let mut layers = vec![own.setup(libraries)];
    if let Some(reason) = without_trial {
        layers.push(reason);
    } else {
        let reports = trial::worst(alike.iter().filter_map(|theirs| reports[theirs.rank].clone()));
        let (passed, failed): (Vec<_>, Vec<_>) =
            trial::summarize(&reports).into_iter().partition(|(finding, _)| finding.has_passed());
        let failed = Vec::from_iter(failed.into_iter().map(|(_, line)| line));
        layers.extend(passed.into_iter().map(|(_, line)| line).chain(failed.clone()));
        if !failed.is_empty() {
            let problem = failures(&layers[0], &failed);
            if rank == alike[0].rank {
                say::warn(&problem);
            }
            problems.push(problem);
        }
        if alike.iter().any(|theirs| theirs.is_software) {
            layers.push("layers with matrix products: Burn's operations, with no trial in software".into());
        }
        layers.extend((!libraries.cudnn).then(|| "convolution: Burn's operations, without cuDNN".into()));
        trial::adopt(libraries, reports);
    }
    Ok(Readiness { driver, is_software: own.is_software, layers, problems })
}

fn run_trial(own: &Survey, index: usize, libraries: Libraries, folder: PathBuf, cores: Cores) -> Reports {
    // This program with its arguments. It runs until it calls `GroupConfig::init`.
    let program = || {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1));
        command.env(TRIAL_HARDWARE, format!("{:?}", own.hardware).to_lowercase());
        Ok(command)
    };
    let trial = Trial {
        program: &program,
        gpu: index,
        libraries,
        setup: own.setup(libraries),
        folder,
        at_once: (cores.count / TRIAL_CORES).min(own.model.memory / TRIAL_BYTES),
        start_limit: TRIAL_START_LIMIT,
        limit: TRIAL_LIMIT,
        say: &say::info,
    };
    // A software adapter takes Burn minutes to tune each shape of a matrix product.
    let mut families = libraries.families();
    families.retain(|family| !(own.is_software && family.multiplies()));
    trial.run(&families)
}

/// The warning for the families that have `failed` their trial.
fn failures(setup: &str, failed: &[String]) -> String {
    format!(
        "on {setup}, these did not pass their trial:\n  {}\nA layer gets slower kernels instead. Packing and \
         updates have no others, so a wrong result there is an error when a replica starts",
        failed.join("\n  ")
    )
}

/// Each kind of problem, on the first rank that has it.
fn problems(all: &[Survey]) -> Vec<String> {
    let in_software = |own: &Survey| {
        format!(
            "rank {} has no GPU but {}, which computes on the CPU and is far slower than `--device cpu`: install \
             the GPU's Vulkan driver",
            own.rank, own.model.name
        )
    };
    let kinds = [
        all.iter().find(|own| own.is_software).map(in_software),
        all.iter().find_map(|own| own.shortage_of_cores.clone()),
        all.iter().find_map(|own| own.lack_of_libdevice.clone()),
        all.iter().find_map(|own| own.toolkit.as_ref()?.lack(own.rank)),
    ];
    kinds.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_deadline_allows_for_every_subject() {
        let subjects = super::Libraries::BOTH.families().into_iter().flat_map(super::trial::Subject::all_of);
        assert_eq!(subjects.count(), crate::gpu::MOST_SUBJECTS as usize);
    }
}
