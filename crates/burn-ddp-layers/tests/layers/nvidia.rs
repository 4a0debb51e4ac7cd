//! Our declarations against NVIDIA's headers, and our descriptors against the real libraries. Neither needs a GPU.
//!
//! `BURN_DDP_TEST_HEADERS` lists the folders of the headers, and the loader must find the libraries.

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use burn::tensor::DType;
use burn_ddp_layers::nvidia::cublas_lt::{self, Epilogue, Layout};
use burn_ddp_layers::nvidia::cudnn::{self, Pass};
use burn_ddp_layers::nvidia::{installed_cublas_lt, installed_cudnn};
use burn_ddp_testkit::scratch;

/// `is<Ours...>(function)` holds if the result and each argument are passed as ours are, and a pointer to a number
/// or a struct points to as many bytes as ours.
const PRELUDE: &str = r#"
#include <cublasLt.h>
#include <cudnn.h>
#include <cstddef>
#include <type_traits>
template <int Bytes> struct Integer {
    template <class T> static constexpr bool is() { return (std::is_integral_v<T> || std::is_enum_v<T>) && sizeof(T) == Bytes; }
};
struct Pointer { template <class T> static constexpr bool is() { return std::is_pointer_v<T>; } };
template <int Bytes> struct To {
    template <class T> static constexpr bool is() { return std::is_pointer_v<T> && sizeof(std::remove_pointer_t<T>) == Bytes; }
};
template <class Result, class... Ours, class R, class... A> constexpr bool is(R (*)(A...)) {
    return Result::template is<R>() && (Ours::template is<A>() && ...);
}
"#;

fn in_cpp(rust: &str) -> String {
    let pointee = match rust.split_once(' ') {
        None => return format!("Integer<{}>", if rust.ends_with("32") { 4 } else { 8 }),
        Some((_, pointee)) => pointee,
    };
    let bytes = match pointee {
        "i32" => 4,
        "[u64; 8]" => 64,
        _ if pointee == "usize" || pointee.starts_with('*') => 8,
        _ if pointee.contains("cudnn::") => size_of::<cudnn::ffi::Suggestion>(),
        _ if pointee.contains("cublas_lt::") => size_of::<cublas_lt::ffi::Suggestion>(),
        _ => return "Pointer".into(),
    };
    format!("To<{bytes}>")
}

#[test]
#[ignore = "needs NVIDIA's headers and a C++ compiler"]
fn signatures_constants_and_structs_are_those_of_the_headers() {
    let mut source = String::from(PRELUDE);
    let mut require = |fact: String| writeln!(source, "static_assert({fact});").unwrap();
    for (name, types) in
        [cublas_lt::ffi::Functions::signatures(), cudnn::ffi::Functions::signatures()].concat()
    {
        require(format!("is<{}>({name})", Vec::from_iter(types.into_iter().map(in_cpp)).join(", ")));
    }
    for (name, value) in [cublas_lt::ffi::CONSTANTS, cudnn::ffi::CONSTANTS].concat() {
        require(format!("{name} == {value}"));
    }
    use cublas_lt::ffi::Suggestion as Product;
    for (field, offset) in
        [("workspaceSize", offset_of!(Product, workspace)), ("state", offset_of!(Product, status))]
    {
        require(format!("offsetof(cublasLtMatmulHeuristicResult_t, {field}) == {offset}"));
    }
    use cudnn::ffi::Suggestion as Convolution;
    for pass in ["Fwd", "BwdData", "BwdFilter"] {
        for (field, offset) in [
            ("algo", offset_of!(Convolution, algorithm)),
            ("status", offset_of!(Convolution, status)),
            ("determinism", offset_of!(Convolution, determinism)),
            ("mathType", offset_of!(Convolution, math)),
        ] {
            require(format!("offsetof(cudnnConvolution{pass}AlgoPerf_t, {field}) == {offset}"));
        }
    }
    let file = scratch().join("facts.cpp");
    std::fs::write(&file, source).unwrap();
    let headers = std::env::var_os("BURN_DDP_TEST_HEADERS").expect("BURN_DDP_TEST_HEADERS is set");
    let mut compiler = Command::new("c++");
    let output = compiler
        .args(["-std=c++17", "-w", "-fsyntax-only"])
        .arg(file)
        .env("CPATH", headers)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "needs NVIDIA's libraries"]
fn the_real_libraries_take_our_descriptors() {
    let cublas_lt = installed_cublas_lt().unwrap();
    let cudnn = installed_cudnn().unwrap();
    assert!(cublas_lt.version().starts_with("13.") && cudnn.version().starts_with("9."));
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        for (batch, is_by_columns, epilogue) in
            [(1, false, Epilogue::Bias), (1, true, Epilogue::ColumnSums), (6, true, Epilogue::None)]
        {
            let layout = |rows, columns, is_by_columns| Layout {
                dtype,
                rows,
                columns,
                is_by_columns,
                pitch: 40,
                batch_stride: 1600,
                alignment: 16,
            };
            let [a, b, out] = [layout(5, 33, is_by_columns), layout(33, 7, false), layout(5, 7, false)];
            cublas_lt.describe(cublas_lt::Problem { batch, a, b, onto: Some(out), out, epilogue }).unwrap();
        }
        let problem = cudnn::Problem {
            dtype,
            input: [2, 6, 17, 11],
            weight: [4, 3, 3, 2],
            output: [2, 4, 8, 4],
            padding: [1, 0],
            stride: [2, 3],
            dilation: [2, 1],
            groups: 2,
        };
        for pass in [Pass::Output, Pass::InputGradient, Pass::WeightGradient] {
            cudnn.describe(problem, pass).unwrap();
        }
        // The library itself works the output's shape out, so this shows each number to be in its place.
        let error = cudnn.describe(cudnn::Problem { stride: [3, 2], ..problem }, Pass::Output).err().unwrap();
        assert!(error.contains("[2, 4, 5, 5]"), "{error}");
    }
}
