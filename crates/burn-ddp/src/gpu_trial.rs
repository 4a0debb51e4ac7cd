//! Runs the layers' trial while a group starts, and gives all ranks on one kind of GPU the same kernels.

use std::time::Duration;

use burn_ddp_allreduce::GroupError;
use burn_ddp_allreduce::internal::{Equipment, OwnGpu, Setup, StartHook};
use burn_ddp_layers::internal::{Libraries, Subject};
use serde::de::IgnoredAny;

/// The names of the two exchanges.
const SURVEY: &str = "the GPUs' survey";
const TRIAL: &str = "the kernels' trial";
/// How long one process of a trial may take to open its GPU, and again for each dtype.
const PROCESS_LIMIT: Duration = Duration::from_secs(300);

inventory::submit!(StartHook { on_entry, before_gpus_open });

fn on_entry() {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    on_gpu::serve_if_asked();
}

#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(unused_variables))]
fn before_gpus_open(
    setup: &Setup,
    gpu: Option<&OwnGpu>,
    equipment: &mut Equipment,
) -> Result<(), GroupError> {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    if let Some(gpu) = gpu {
        return on_gpu::choose_kernels(setup, gpu, equipment);
    }
    // A rank on the CPU only waits for the others.
    setup.exchange::<IgnoredAny>(SURVEY, &None::<()>, Duration::ZERO)?;
    setup.exchange::<IgnoredAny>(TRIAL, &None::<()>, longest_trial()).map(drop)
}

/// The trial holds each of its processes to a deadline, so this one is only for a rank that is stuck elsewhere.
fn longest_trial() -> Duration {
    2 * PROCESS_LIMIT * Libraries::BOTH.families().into_iter().flat_map(Subject::all_of).count() as u32
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod on_gpu {
    use std::process::Command;

    use burn_ddp_allreduce::Hardware;
    use burn_ddp_allreduce::internal::uncached_device;
    use burn_ddp_launch::internal::say;
    use burn_ddp_layers::Kernels;
    use burn_ddp_layers::nvidia::Toolkit;
    use burn_ddp_layers::trial::{self, Method, Reports, Trial};
    use serde::{Deserialize, Serialize};

    use super::*;

    /// What one process of a trial needs.
    const PROCESS_CORES: usize = 2;
    const PROCESS_BYTES: usize = 4 << 30;
    /// How long the program may take to reach `init` again.
    const START_LIMIT: Duration = Duration::from_secs(60);
    /// The variable that tells a trial's process its [`Hardware`].
    const HARDWARE: &str = "BURN_DDP_TRIAL_HARDWARE";

    /// What a rank tells the others of itself.
    #[derive(Serialize, Deserialize)]
    struct Survey {
        rank: usize,
        hardware: Hardware,
        model: String,
        is_software: bool,
        lacks_libdevice: bool,
        toolkit: Option<Toolkit>,
        /// `BURN_DDP_LAYERS`.
        setting: String,
    }

    impl Survey {
        /// Ranks with equal setups need only one trial.
        fn setup(&self, libraries: Libraries) -> String {
            let toolkit = self.toolkit.as_ref().map(|toolkit| format!(", {}", toolkit.describe(libraries)));
            format!("{}{}", self.model, toolkit.unwrap_or_default())
        }
    }

    /// In a process that was started for a trial, it runs that trial and exits.
    pub(super) fn serve_if_asked() {
        trial::serve_if_asked(|index| {
            let hardware = std::env::var(HARDWARE).ok().and_then(|name| name.parse().ok());
            // Several processes tune at once here, so their timings are unreliable and are not cached.
            let opened = uncached_device(hardware.expect("a trial is of a GPU"), index);
            let (device, model) = opened.unwrap_or_else(|error| panic!("{error}"));
            // In software, typical shapes would take longer than the trial's deadline.
            let method = Method::new(&device, !model.is_software);
            (device, method)
        });
    }

    /// Collective. No rank has opened its GPU yet, so a trial has that GPU to itself.
    pub(super) fn choose_kernels(
        setup: &Setup,
        gpu: &OwnGpu,
        equipment: &mut Equipment,
    ) -> Result<(), GroupError> {
        let OwnGpu { hardware, lacks_libdevice, .. } = *gpu;
        let rank = setup.rank();
        let kernels = Kernels::from_environment().map_err(|error| setup.abort(error))?;
        let is_cuda = hardware == Hardware::Cuda;
        let toolkit = (is_cuda && !matches!(kernels, Kernels::Burn | Kernels::CubeCl)).then(Toolkit::here);
        let setting = format!("{kernels:?}").to_lowercase();
        let model = gpu.model.to_string();
        let is_software = gpu.model.is_software;
        let own = Survey { rank, hardware, model, is_software, lacks_libdevice, toolkit, setting };
        let all = setup.exchange::<Option<Survey>>(SURVEY, &Some(&own), Duration::ZERO)?;
        let all = Vec::from_iter(all.into_iter().flatten());
        if let Some(other) = all.iter().find(|theirs| theirs.setting != all[0].setting) {
            return Err(GroupError::Config(format!(
                "BURN_DDP_LAYERS is `{}` on rank {} but `{}` on rank {}: give all ranks the same",
                all[0].setting, all[0].rank, other.setting, other.rank
            )));
        }

        let alike: Vec<_> = all.iter().filter(|theirs| theirs.hardware == hardware).collect();
        let mut report = |problem: String| {
            if rank == alike[0].rank {
                say::warn(&problem);
            }
            equipment.problems.push(problem);
        };
        let missing =
            alike.iter().find_map(|theirs| Some((theirs.rank, theirs.toolkit.as_ref()?.missing()?)));
        if let Some((rank, libraries)) = missing {
            report(format!("rank {rank} lacks {libraries}"));
        }
        let toolkits = Vec::from_iter(alike.iter().filter_map(|theirs| theirs.toolkit.as_ref()));
        let libraries = if is_cuda { Toolkit::common(&toolkits) } else { Libraries::NONE };
        let without_trial = if !matches!(kernels, Kernels::Auto | Kernels::Avx2) {
            Some(format!("all layers: as BURN_DDP_LAYERS={} says, with no trial", own.setting))
        } else if alike.iter().any(|theirs| theirs.lacks_libdevice) {
            // Without libdevice most kernels cannot be compiled. A trial would cache that, and still say so after
            // libdevice was installed.
            Some("all layers: Burn's operations, as there is no trial without libdevice".into())
        } else {
            None
        };
        let own_setup = own.setup(libraries);
        let first_of_its_setup = alike.iter().find(|theirs| theirs.setup(libraries) == own_setup);
        let tries = without_trial.is_none() && first_of_its_setup.is_some_and(|first| first.rank == rank);
        let reports = tries.then(|| run_trial(gpu, libraries, own_setup.clone()));
        let reports: Vec<Option<Reports>> = setup.exchange(TRIAL, &reports, longest_trial())?;

        let notes = &mut equipment.notes;
        notes.push(own_setup.clone());
        if let Some(reason) = without_trial {
            notes.push(reason);
            return Ok(());
        }
        let reports = trial::worst(alike.iter().filter_map(|theirs| reports[theirs.rank].clone()));
        let (passed, failed): (Vec<_>, Vec<_>) =
            trial::summarize(&reports).into_iter().partition(|(finding, _)| finding.has_passed());
        let failed = Vec::from_iter(failed.into_iter().map(|(_, line)| line));
        notes.extend(passed.into_iter().map(|(_, line)| line).chain(failed.clone()));
        if !failed.is_empty() {
            report(format!(
                "on {own_setup}, these did not pass their trial:\n  {}\nA layer gets slower kernels instead. \
                 Packing and updates have no others, so a wrong result there is an error when a replica starts",
                failed.join("\n  ")
            ));
        }
        if alike.iter().any(|theirs| theirs.is_software) {
            notes.push("layers with matrix products: Burn's operations, with no trial in software".into());
        }
        notes.extend((!libraries.cudnn).then(|| "convolution: Burn's operations, without cuDNN".into()));
        trial::adopt(libraries, reports);
        Ok(())
    }

    fn run_trial(gpu: &OwnGpu, libraries: Libraries, setup: String) -> Reports {
        // This program with its arguments. It runs until it calls `GroupConfig::init`.
        let program = || {
            let mut command = Command::new(std::env::current_exe()?);
            command.args(std::env::args_os().skip(1));
            command.env(HARDWARE, format!("{:?}", gpu.hardware).to_lowercase());
            Ok(command)
        };
        let trial = Trial {
            program: &program,
            gpu: gpu.index,
            libraries,
            setup,
            folder: gpu.cache_folder.clone(),
            at_once: (gpu.cores.count / PROCESS_CORES).min(gpu.model.memory / PROCESS_BYTES),
            start_limit: START_LIMIT,
            limit: PROCESS_LIMIT,
            say: &say::info,
        };
        // A software adapter takes Burn minutes to tune each shape of a matrix product.
        let mut families = libraries.families();
        families.retain(|family| !(gpu.model.is_software && family.multiplies()));
        trial.run(&families)
    }
}
