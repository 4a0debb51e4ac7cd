//! Records the locked version of Burn, for the benchmark's report.

fn main() {
    println!("cargo::rerun-if-changed=../Cargo.lock");
    let lock = std::fs::read_to_string("../Cargo.lock").unwrap_or_default();
    let version = lock.split_once("name = \"burn\"\nversion = \"").and_then(|(_, rest)| rest.split_once('"'));
    println!("cargo::rustc-env=BURN_VERSION={}", version.map_or("unknown", |(version, _)| version));
}
