//! Our declarations against NVIDIA's headers, whose folders `BURN_DDP_TEST_HEADERS` lists, and the search for the libraries.

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use burn_ddp_layers::nvidia::{cublas_lt, cudnn, installed_cublas_lt, installed_cudnn};
use burn_ddp_testkit::{ranks_with, scratch};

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
        "i64" => 8,
        _ if pointee == "usize" || pointee.starts_with('*') => 8,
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

/// `BURN_DDP_TEST_WHEELS` is a folder that `pip install --target` has filled.
#[test]
#[ignore = "needs NVIDIA's wheels and a Python"]
fn the_libraries_are_found_in_the_wheels_of_the_python_on_the_path() {
    let environment = scratch().join("environment");
    if !environment.exists() {
        let wheels = std::env::var("BURN_DDP_TEST_WHEELS").expect("BURN_DDP_TEST_WHEELS is set");
        assert!(
            Command::new("python3")
                .args(["-m", "venv", "--without-pip"])
                .arg(&environment)
                .status()
                .unwrap()
                .success()
        );
        let python = environment.join("lib").read_dir().unwrap().next().unwrap().unwrap().path();
        std::os::unix::fs::symlink(format!("{wheels}/nvidia"), python.join("site-packages/nvidia")).unwrap();
    }
    let path = environment.join("bin");
    ranks_with(
        1,
        &[("PATH", path.to_str().unwrap()), ("LD_LIBRARY_PATH", ""), ("CUDA_PATH", "/absent")],
        || {
            assert!(installed_cublas_lt().unwrap().version().starts_with("13."));
            assert!(installed_cudnn().unwrap().version().starts_with("9."));
            assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains("libnvrtc-builtins.so"));
        },
    );
}
