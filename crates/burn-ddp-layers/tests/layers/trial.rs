//! Each outcome of a GPU's trial, with real processes, on CubeCL's CPU runtime and the libraries' doubles.

use std::cell::RefCell;
use std::time::Duration;

use burn::nn::LinearConfig;
use burn::nn::conv::Conv2dConfig;
use burn::tensor::{Device, Tensor};
use burn_ddp_layers::trial::{self, Family, Libraries, Method, Report, Reports, Trial};
use burn_ddp_layers::{self as layers, Finding, Kernels, Path, Reason, paths};
use burn_ddp_testkit::{assert_mentions, ranks, scratch, this_test};

/// How many seconds the fused kernels are said to take, where Burn's take 1.
const SECONDS: &str = "BURN_DDP_TEST_SECONDS";

fn device() -> Device {
    // SAFETY: the doubles have the signatures of NVIDIA's headers, and compute on host memory.
    #[allow(unsafe_code, reason = "the doubles stand in for C libraries")]
    unsafe {
        layers::nvidia::use_doubles(&burn_ddp_cuda_double::symbol);
    }
    Device::cpu()
}

/// A trial's process runs the test again, and ends here.
fn serve() {
    let seconds = |_: &Device, kernels, _: &dyn Fn()| match kernels {
        Kernels::Burn => 1.0,
        _ => std::env::var(SECONDS).map_or(0.25, |seconds| seconds.parse().unwrap()),
    };
    trial::serve_if_asked(|_| (device(), Method { takes_typical_shapes: false, seconds }));
}

/// The reports, and the lines of progress.
fn run(setup: &str, families: &[Family], variables: &[(&str, &str)], limit: u64) -> (Reports, String) {
    let lines = RefCell::new(String::new());
    let program = || {
        let mut command = this_test();
        command.envs(variables.iter().copied());
        Ok(command)
    };
    let trial = Trial {
        program: &program,
        gpu: 0,
        libraries: Libraries::BOTH,
        setup: setup.into(),
        folder: scratch(),
        at_once: 1,
        limit: Duration::from_secs(limit),
        say: &|line| *lines.borrow_mut() += &format!("{line}\n"),
    };
    (trial.run(families), lines.take())
}

fn quirk(name: &str) -> [(&str, &str); 1] {
    [(burn_ddp_cuda_double::QUIRK, name)]
}

#[test]
#[ignore = "compiles every family's kernels"]
fn every_family_passes_and_a_setup_is_tried_once() {
    serve();
    let families = Libraries::BOTH.families();
    let (reports, lines) = run("a GPU", &families, &[], 240);
    assert!(reports.values().all(|report| report.finding == Finding::Agreed { speed: 400 }), "{lines}");
    assert_mentions(lines, &["on a GPU", "[1/7] convolution: fused", "4.00 times", "[7/7]"]);
    assert_eq!(run("a GPU", &families, &quirk("crash"), 240), (reports, String::new()));
}

#[test]
#[ignore = "compiles kernels"]
fn a_wrong_or_a_slower_family_is_refused() {
    serve();
    let (reports, lines) = run("one driver", &[Family::Convolution, Family::Products], &quirk("wrong"), 240);
    assert_eq!(Vec::from_iter(reports.values().map(|report| report.finding)), [Finding::Wrong; 2]);
    assert_mentions(
        lines,
        &["linear layers: Burn's operations", "a wrong result", "is off by", "in f32 on odd shapes"],
    );
    let (reports, lines) = run("another driver", &[Family::Products], &[(SECONDS, "1.25")], 240);
    assert_eq!(reports[&Family::Products].finding, Finding::Agreed { speed: 80 });
    assert_mentions(
        lines,
        &["Burn's operations: in their trial the fused kernels were right, at 0.80 times"],
    );
}

#[test]
#[ignore = "compiles kernels"]
fn a_crash_or_a_hang_harms_no_other_family_and_gets_a_second_try() {
    serve();
    let families = [Family::Products, Family::Norms];
    let (reports, lines) = run("a GPU", &families, &quirk("crash"), 240);
    assert_eq!(reports[&Family::Products].finding, Finding::Crashed);
    assert!(reports[&Family::Norms].finding.has_passed());
    assert_mentions(lines, &["crashed (signal: 6"]);

    let (reports, lines) = run("a GPU", &families, &quirk("hang"), 10);
    assert_mentions(lines, &["[1/1] linear layers", "did not finish"]);
    assert_eq!(run("a GPU", &families, &[], 240), (reports, String::new()));
}

#[test]
fn a_damaged_file_and_a_program_that_does_not_start_stop_nothing() {
    let trial = Trial {
        program: &|| Ok(std::process::Command::new(scratch().join("absent"))),
        gpu: 0,
        libraries: Libraries::NONE,
        setup: "a GPU".into(),
        folder: scratch(),
        at_once: 4,
        limit: Duration::from_secs(1),
        say: &drop,
    };
    for _ in 0..2 {
        assert_mentions(&trial.run(&[Family::Norms])[&Family::Norms], &["crashed", "did not start"]);
        scratch().read_dir().unwrap().for_each(|file| std::fs::write(file.unwrap().path(), "{").unwrap());
    }
}

/// What a process has adopted lasts, so this has one of its own.
#[test]
fn layers_follow_the_worst_finding_of_all_gpus_and_say_why() {
    ranks(1, || {
        let device = device();
        let fast = Finding::Agreed { speed: 250 };
        let reports = |findings: &[(Family, Finding)]| {
            findings
                .iter()
                .map(|&(family, finding)| (family, Report { finding, detail: None }))
                .collect::<Reports>()
        };
        let first =
            reports(&[(Family::Products, Finding::Agreed { speed: 300 }), (Family::Activations, fast)]);
        let second = reports(&[(Family::Products, fast), (Family::Activations, Finding::Wrong)]);
        trial::adopt(Libraries { cublas_lt: true, cudnn: false }, trial::worst([first, second]));

        // Only the choices are wanted, and Burn's convolution takes minutes to tune here.
        let linear = LinearConfig::new(2, 2).init(&device);
        let conv = Conv2dConfig::new([1, 1], [1, 1]).init(&device);
        let layers = || {
            layers::linear(&linear, layers::gelu(Tensor::<2>::ones([2, 2], &device)));
            layers::conv2d(&conv, Tensor::ones([0, 1, 1, 1], &device));
        };
        let ((), calls) = paths(layers);
        let expected = [Path::Burn(Reason::Trial), Path::CublasLt, Path::Burn(Reason::Library)];
        assert_eq!(Vec::from_iter(calls.iter().map(|call| call.path)), expected);
        assert_mentions(calls[0], &["gelu: Burn's operations", "a wrong result"]);
        assert_mentions(calls[1], &["linear: fused, cuBLASLt", "2.50 times"]);
        assert_mentions(calls[2], &["without cuDNN"]);

        let ((), calls) = Kernels::Fused.scope(|| paths(layers));
        let expected = [(Path::CubeCl, None), (Path::CublasLt, None), (Path::Cudnn, None)];
        assert_eq!(Vec::from_iter(calls.iter().map(|call| (call.path, call.finding))), expected);
    });
}
