//! Turns each Rust block of the README and the docs into a function, named after its page and line.

use std::error::Error;
use std::fmt::Write;
use std::fs;
use std::path::Path;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../README.md");
    println!("cargo::rerun-if-changed=../../docs");
    let docs = fs::read_dir("../../docs")?.flatten().map(|entry| entry.path());
    let pages = docs.filter(|page| page.extension() == Some("md".as_ref())).chain(["../../README.md".into()]);
    let mut functions = String::new();
    for page in pages {
        let name =
            page.file_stem().ok_or("a page has no name")?.to_string_lossy().to_lowercase().replace('-', "_");
        let error = if name == "llm" { "anyhow::Error" } else { "DdpError" };
        let text = fs::read_to_string(&page)?;
        let mut lines = text.lines().zip(1..);
        while let Some((_, number)) = lines.find(|(line, _)| *line == "```rust") {
            let block: Vec<_> =
                lines.by_ref().map(|(line, _)| line).take_while(|line| *line != "```").collect();
            writeln!(functions, "fn {name}_line_{number}(scope: Scope) -> Result<(), {error}> {{")?;
            writeln!(functions, "{}", include_str!("src/scope.txt"))?;
            writeln!(functions, "{}\nOk(())\n}}", block.join("\n"))?;
        }
    }
    Ok(fs::write(Path::new(&std::env::var("OUT_DIR")?).join("blocks.rs"), functions)?)
}
