//! Each of the library's modules uses only those that `lib.rs` declares in a later paragraph.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

fn files_of(module: &Path) -> Vec<PathBuf> {
    match module.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files_of(&entry.unwrap().path())).collect(),
        Err(_) => vec![module.with_extension("rs")].into_iter().filter(|file| file.exists()).collect(),
    }
}

/// The first name of each path that starts at `crate::`, outside comments and tests.
fn names_used_in(file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let code = text.split("#[cfg(test)]").next().unwrap();
    let code = Regex::new("//.*").unwrap().replace_all(code, "");
    let paths = Regex::new(r"\bcrate::(?:(\w+)|\{([^}]*)\})").unwrap();
    let lists = paths.captures_iter(&code).map(|found| found.get(1).or(found.get(2)).unwrap().as_str());
    let first_name = |path: &str| path.trim().split([':', ' ']).next().unwrap().to_owned();
    lists.flat_map(|list| list.split(',')).map(first_name).collect()
}

/// `job/` serves pending gathers before each exchange, which a call from anywhere else could forget.
#[test]
fn only_the_job_exchanges_values() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut files = files_of(&source);
    let import = Regex::new(r"use [^;]*\bExchange\b").unwrap();
    files.retain(|file| import.is_match(&fs::read_to_string(file).unwrap()));
    assert!(!files.is_empty() && files.iter().all(|file| file.starts_with(source.join("job"))), "{files:?}");
}

#[test]
fn modules_depend_one_way() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let declaration = Regex::new(r"(?m)^(?:pub )?mod (\w+);").unwrap();
    let mut levels = BTreeMap::new();
    for (level, paragraph) in root.split("\n\n").enumerate() {
        levels.extend(declaration.captures_iter(paragraph).map(|found| (found[1].to_owned(), level)));
    }
    let mut homes: BTreeMap<_, _> = levels.keys().map(|module| (module.clone(), module.clone())).collect();
    for found in Regex::new(r"pub use (\w+)::(?:\w+::)*\{?([^;}]*)").unwrap().captures_iter(&root) {
        homes.extend(found[2].split(',').map(|name| (name.trim().to_owned(), found[1].to_owned())));
    }

    let mut uses = 0;
    let mut faults = Vec::new();
    for (module, level) in &levels {
        for file in files_of(&source.join(module)) {
            for name in names_used_in(&file) {
                let Some(home) = homes.get(&name).filter(|home| *home != module) else { continue };
                uses += 1;
                if levels.get(home).is_some_and(|theirs| theirs <= level) {
                    faults.push(format!("{} uses `{name}` of `{home}`", file.display()));
                }
            }
        }
    }
    assert!(uses > 100, "only {uses} uses were found");
    assert!(faults.is_empty(), "{faults:#?}");
}
