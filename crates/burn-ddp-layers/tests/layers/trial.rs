//! Each outcome of a GPU's trial, with real processes, on CubeCL's CPU runtime and the libraries' doubles.

use std::cell::RefCell;
use std::process::Command;
use std::time::Duration;

use burn::nn::LinearConfig;
use burn::nn::conv::Conv2dConfig;
use burn::tensor::{DType, Device, Tensor};
use burn_ddp_layers::trial::{self, Family, Float, Libraries, Method, Report, Reports, Subject, Trial};
use burn_ddp_layers::{self as layers, Finding, Kernels, Path, Reason, paths};
use burn_ddp_testkit::cuda::QUIRK;
use burn_ddp_testkit::{assert_mentions, ranks, scratch, this_test};

/// Makes the trial take real models' shapes too, for which the doubles need many minutes.
const TYPICAL: &str = "BURN_DDP_TEST_TYPICAL";
/// What stops a trial's process short of the kernels: `lock`, `exit` or `exclusive`.
const OBSTACLE: &str = "BURN_DDP_TEST_OBSTACLE";

fn device() -> Device {
    // SAFETY: the doubles have the signatures of NVIDIA's headers, and compute on host memory.
    #[allow(unsafe_code, reason = "the doubles stand in for C libraries")]
    unsafe {
        layers::nvidia::use_doubles(&burn_ddp_testkit::cuda::symbol);
    }
    Device::cpu()
}

/// A trial's process runs the test again, and ends here.
fn serve() {
    let obstacle = std::env::var(OBSTACLE).unwrap_or_default();
    match obstacle.as_str() {
        "lock" => std::thread::sleep(Duration::from_secs(600)),
        "exit" => std::process::exit(3),
        _ => {}
    }
    trial::serve_if_asked(|_| {
        if obstacle == "exclusive" {
            let gpu = Box::leak(Box::new(std::fs::File::create(scratch().join("gpu")).unwrap()));
            gpu.try_lock().expect("all CUDA-capable devices are busy");
        }
        // That runtime converts to bf16 only with a recent libgcc.
        let has_bf16 = std::env::var("LD_PRELOAD").is_ok_and(|files| files.contains("libgcc_s"));
        let dtypes = [DType::F32, DType::F16].into_iter().chain(has_bf16.then_some(DType::BF16)).collect();
        (device(), Method { takes_typical_shapes: std::env::var_os(TYPICAL).is_some(), dtypes })
    });
}

/// The reports, and the lines of progress. The processes' output is captured, as under a plain `cargo test`.
fn run(setup: &str, families: &[Family], variables: &[(&str, &str)], limit: u64) -> (Reports, String) {
    let lines = RefCell::new(String::new());
    let program = || {
        let test = this_test();
        let mut command = Command::new(test.get_program());
        command.args(test.get_args().filter(|argument| *argument != "--nocapture"));
        command
            .envs(test.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .envs(variables.iter().copied());
        Ok(command)
    };
    let trial = Trial {
        program: &program,
        gpu: 0,
        libraries: Libraries::BOTH,
        setup: setup.into(),
        folder: scratch(),
        at_once: if variables.contains(&(OBSTACLE, "exclusive")) { 2 } else { 1 },
        start_limit: Duration::from_secs(limit),
        limit: Duration::from_secs(limit),
        say: &|line| *lines.borrow_mut() += &format!("{line}\n"),
    };
    (trial.run(families), lines.take())
}

fn finding(reports: &Reports, family: Family, float: Float) -> Finding {
    reports[&Subject { family, float }].finding
}

fn have_all_passed(reports: &Reports) -> bool {
    !reports.is_empty() && reports.values().all(|report| report.finding.has_passed())
}

#[test]
#[ignore = "compiles every family's kernels"]
fn every_family_passes_and_a_setup_is_tried_once() {
    serve();
    let families = Libraries::BOTH.families();
    let (reports, lines) = run("a GPU", &families, &[], 900);
    assert!(have_all_passed(&reports), "{lines}");
    let words = [
        "on a GPU",
        "cuDNN's attention in f16: the fused kernels passed",
        "packing and updates in f32",
        "[26/26]",
    ];
    assert_mentions(lines, &words);
    assert_eq!(run("a GPU", &families, &[(QUIRK, "crash")], 240), (reports, String::new()));
}

#[test]
#[ignore = "compiles kernels"]
fn a_wrong_scale_and_a_zeroed_row_are_caught_in_their_dtype_alone() {
    serve();
    let families = [Family::Convolution, Family::Products, Family::FusedAttention];
    for (quirk, words) in [("scale:f16", "times what it should be"), ("row:f16", "in row 1,")] {
        let (reports, lines) = run(quirk, &families, &[(QUIRK, quirk)], 240);
        assert_eq!(
            families.map(|family| finding(&reports, family, Float::F16)),
            [Finding::Wrong; 3],
            "{lines}"
        );
        assert_eq!(finding(&reports, Family::Products, Float::F32), Finding::Agreed);
        assert_eq!(lines.matches(words).count(), 3, "{lines}");
    }
}

/// The double is made to see what two earlier versions of our calls passed.
#[test]
#[ignore = "compiles kernels"]
fn a_call_that_cublas_lt_refuses_is_caught_and_so_is_a_missing_kernel() {
    serve();
    for (quirk, expected, words) in [
        ("bias", Finding::Crashed, "cuBLASLt error 7"),
        ("workspace", Finding::Crashed, "cuBLASLt error 7"),
        ("no-kernel", Finding::NoKernel, "for an odd linear layer"),
    ] {
        let (reports, lines) = run(quirk, &[Family::Products], &[(QUIRK, quirk)], 240);
        assert_eq!(
            [Float::F32, Float::F16].map(|float| finding(&reports, Family::Products, float)),
            [expected; 2]
        );
        assert_mentions(lines, &[words]);
    }
}

#[test]
#[ignore = "compiles kernels"]
fn a_crash_or_a_hang_harms_no_other_family_or_dtype_and_gets_a_second_try() {
    serve();
    let families = [Family::Convolution, Family::Step];
    let (mut reports, lines) = run("a GPU", &families, &[(QUIRK, "crash:f16")], 240);
    let half = Subject { family: Family::Convolution, float: Float::F16 };
    assert_eq!(reports.remove(&half).unwrap().finding, Finding::Crashed);
    assert!(have_all_passed(&reports), "{lines}");
    assert_mentions(lines, &["crashed in their trial (signal: 6"]);

    let (reports, lines) = run("a GPU", &families, &[(QUIRK, "hang")], 10);
    assert_mentions(lines, &["[1/1] convolution in f16", "did not finish"]);
    assert_eq!(run("a GPU", &families, &[], 240), (reports, String::new()));
}

#[test]
#[ignore = "compiles kernels"]
fn what_is_no_fault_of_the_kernels_is_not_remembered() {
    serve();
    let families = [Family::Convolution, Family::FusedAttention];
    for (variable, limit, words) in [
        ((OBSTACLE, "lock"), 1, "did not reach `init`: no answer within 1 s"),
        ((OBSTACLE, "exit"), 240, "did not reach `init`: exit status: 3"),
        ((OBSTACLE, "exit"), 240, "did not reach `init`: exit status: 3"),
        ((QUIRK, "memory"), 240, "OUT_OF_MEMORY"),
    ] {
        let (reports, _) = run("a GPU", &families, &[variable], limit);
        assert!(reports.values().all(|report| report.finding == Finding::Untried), "{reports:?}");
        assert_mentions(
            &trial::summarize(&reports)[0].1,
            &["convolution in f32", "could not be tried", words],
        );
    }
    // A GPU that takes one process at a time gets one at a time.
    let (reports, lines) = run("a GPU", &families, &[(OBSTACLE, "exclusive")], 240);
    assert!(have_all_passed(&reports), "{lines}");
}

#[test]
fn a_damaged_file_and_a_program_that_does_not_start_stop_nothing() {
    serve();
    run("a GPU", &[Family::Convolution], &[(QUIRK, "no-kernel")], 240);
    let trial = Trial {
        program: &|| Ok(Command::new(scratch().join("absent"))),
        gpu: 0,
        libraries: Libraries::NONE,
        setup: "a GPU".into(),
        folder: scratch(),
        at_once: 4,
        start_limit: Duration::from_secs(1),
        limit: Duration::from_secs(1),
        say: &drop,
    };
    let files = Vec::from_iter(scratch().read_dir().unwrap().map(|file| file.unwrap().path()));
    assert_eq!(files.len(), 1);
    std::fs::write(&files[0], "{").unwrap();
    assert_mentions(
        &trial::summarize(&trial.run(&[Family::Norms]))[0].1,
        &["in f32, bf16, f16", "did not start"],
    );
}

/// What a process has adopted lasts, so this has one of its own.
#[test]
fn layers_follow_the_worst_finding_of_all_gpus_and_say_why() {
    ranks(1, || {
        let device = device();
        let reports = |of_activations: Finding| {
            let findings = [
                (Family::Products, Float::F32, Finding::Agreed),
                (Family::Activations, Float::F32, of_activations),
                (Family::Activations, Float::F16, Finding::Agreed),
                (Family::Step, Float::F32, of_activations),
            ];
            Reports::from(findings.map(|(family, float, finding)| {
                (Subject { family, float }, Report { finding, detail: None })
            }))
        };
        assert_eq!(layers::internal::wrong_step(), None);
        trial::adopt(
            Libraries { cublas_lt: true, cudnn: false },
            trial::worst([Finding::Agreed, Finding::Wrong].map(reports)),
        );
        assert_mentions(
            layers::internal::wrong_step().unwrap(),
            &["packing and updates in f32", "a wrong result"],
        );

        // Only the choices are wanted, and Burn's convolution takes minutes to tune here.
        let linear = LinearConfig::new(2, 2).init(&device);
        let conv = Conv2dConfig::new([1, 1], [1, 1]).init(&device);
        let layers = || {
            layers::linear(&linear, layers::gelu(Tensor::<2>::ones([2, 2], &device)));
            layers::conv2d(&conv, Tensor::ones([0, 1, 1, 1], &device));
            layers::gelu(Tensor::<2>::ones([2, 2], (&device, DType::F16)));
        };
        let ((), calls) = paths(layers);
        let expected = [Path::Burn(Reason::Trial), Path::CublasLt, Path::Burn(Reason::Library), Path::CubeCl];
        assert_eq!(Vec::from_iter(calls.iter().map(|call| call.path)), expected);
        assert_mentions(calls[0], &["gelu: Burn's operations", "a wrong result"]);
        assert_mentions(calls[1], &["linear: fused, cuBLASLt", "passed their trial"]);
        assert_mentions(calls[2], &["without cuDNN"]);

        let ((), calls) = Kernels::Fused.scope(|| paths(layers));
        let expected = [Path::CubeCl, Path::CublasLt, Path::Cudnn, Path::CubeCl].map(|path| (path, None));
        assert_eq!(Vec::from_iter(calls.iter().map(|call| (call.path, call.finding))), expected);
    });
}
