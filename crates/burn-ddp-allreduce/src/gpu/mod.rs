//! Readies a rank's GPU before its first use: the kernel cache, what is missing, and which fused kernels it gets.

mod kernel_cache;
mod toolkit;

use std::time::Duration;

use burn_ddp_launch::internal::{Cores, say};
use burn_ddp_layers::Kernels;
use burn_ddp_layers::trial::{self, Libraries, Method, Reports, Trial};
use serde::{Deserialize, Serialize};

use self::toolkit::Toolkit;
use crate::context::Setup;
use crate::posted::Audience;
use crate::transport::nccl::platform::{Model, Platform};
use crate::transport::{Gpus, Readiness};
use crate::{GroupConfig, GroupError};

/// How long one process of a trial may take to compile and check, and again to be timed.
const TRIAL_LIMIT: Duration = Duration::from_secs(300);
/// How many cores one process of a trial needs.
const TRIAL_CORES: usize = 2;
const TRIAL_BYTES: usize = 4 << 30;

/// What a rank tells the others of itself.
#[derive(Clone, Serialize, Deserialize)]
struct Survey {
    model: Model,
    toolkit: Option<Toolkit>,
    /// `BURN_DDP_LAYERS`.
    setting: String,
    shortage_of_cores: Option<String>,
    lack_of_libdevice: Option<String>,
}

impl Survey {
    /// Ranks with equal setups need only one trial.
    fn setup(&self, libraries: Libraries) -> String {
        let toolkit = self.toolkit.as_ref().map(|toolkit| toolkit.describe(libraries)).unwrap_or_default();
        format!("{}, driver {}, {toolkit}", self.model.name, self.model.driver)
    }
}

/// In a process that was started for a trial, it runs that trial and exits.
pub(crate) fn serve_trial_if_asked(gpus: &Result<Gpus, GroupError>) {
    let (true, Ok(Gpus(platform))) = (trial::is_asked(), gpus) else { return };
    let device = |index| {
        // Several processes tune at once here, so their timings are unreliable and are not cached.
        kernel_cache::set(false, &platform.model(index).unwrap_or_else(|error| panic!("{error}")));
        platform.device(index)
    };
    trial::serve_if_asked(device, Method::default());
}

/// Collective. No rank has opened its GPU yet, so a trial has that GPU to itself.
pub(crate) fn prepare(
    setup: &Setup,
    config: &GroupConfig,
    platform: &dyn Platform,
    index: usize,
    cores: Cores,
) -> Result<Readiness, GroupError> {
    let context = setup.context;
    let rank = setup.context.rank;
    let model = platform.model(index).map_err(|error| context.abort(error))?;
    let folder = kernel_cache::set(config.kernel_cache, &model);
    if !platform.is_real() {
        return Ok(Readiness::default());
    }
    let kernels = Kernels::from_environment().map_err(|error| context.abort(error))?;
    let own = Survey {
        model,
        toolkit: (!matches!(kernels, Kernels::Burn | Kernels::CubeCl)).then(Toolkit::here),
        setting: format!("{kernels:?}").to_lowercase(),
        shortage_of_cores: cores.shortage(rank),
        lack_of_libdevice: toolkit::lack_of_libdevice(rank),
    };
    let all = context.post_list("the GPUs' survey".into(), &own, Audience::All, setup.limit)?.wait()?;
    if let Some(other) = all.iter().position(|theirs| theirs.setting != all[0].setting) {
        return Err(GroupError::Config(format!(
            "BURN_DDP_LAYERS is `{}` on rank 0 but `{}` on rank {other}: give all ranks the same",
            all[0].setting, all[other].setting
        )));
    }
    let problems = problems(&all);
    problems.iter().for_each(say::warn_for_job);

    let libraries = Toolkit::common(&Vec::from_iter(all.iter().filter_map(|theirs| theirs.toolkit.as_ref())));
    let mut layers = vec![own.setup(libraries).trim_end_matches(", ").to_owned()];
    if !matches!(kernels, Kernels::Auto | Kernels::Avx2) {
        layers.push(format!("all layers: as BURN_DDP_LAYERS={} says, with no trial", own.setting));
        return Ok(Readiness { layers, problems });
    }
    // Without libdevice most kernels cannot be compiled. A trial would cache that, and still say so after libdevice
    // was installed.
    if all.iter().any(|theirs| theirs.lack_of_libdevice.is_some()) {
        layers.push("all layers: Burn's operations, as there is no trial without libdevice".into());
        return Ok(Readiness { layers, problems });
    }

    let families = libraries.families();
    let is_first_of_its_kind =
        all[..rank].iter().all(|theirs| theirs.setup(libraries) != own.setup(libraries));
    let trial = Trial {
        program: &crate::startup::this_program,
        gpu: index,
        libraries,
        setup: own.setup(libraries),
        folder,
        at_once: (cores.count / TRIAL_CORES).min(own.model.memory / TRIAL_BYTES),
        limit: TRIAL_LIMIT,
        say: &say::info,
    };
    let reports = is_first_of_its_kind.then(|| trial.run(&families));
    // The trial holds each of its processes to a deadline, so this one is only for a rank that is stuck elsewhere.
    let limit = setup.limit + 2 * TRIAL_LIMIT * families.len() as u32;
    let all: Vec<Option<Reports>> =
        context.post_list("the kernels' trial".into(), &reports, Audience::All, limit)?.wait()?;
    let reports = trial::worst(all.into_iter().flatten());
    layers.extend(reports.iter().map(|(family, report)| format!("{family}: {report}")));
    layers.extend((!libraries.cudnn).then(|| "convolution: Burn's operations, without cuDNN".into()));
    trial::adopt(libraries, reports);
    Ok(Readiness { layers, problems })
}

/// Each kind of problem, on the first rank that has it.
fn problems(all: &[Survey]) -> Vec<String> {
    let kinds = [
        all.iter().find_map(|own| own.shortage_of_cores.clone()),
        all.iter().find_map(|own| own.lack_of_libdevice.clone()),
        all.iter().enumerate().find_map(|(rank, own)| own.toolkit.as_ref()?.lack(rank)),
    ];
    kinds.into_iter().flatten().collect()
}
