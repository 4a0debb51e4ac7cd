//! Downloading, from a stand-in for the Hub on this machine.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn_ddp_testkit::{Ended, Running, assert_mentions, scratch};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{command, losses, losses_in, make_model, set_up};

/// A fault to inject into one download of the weights.
#[derive(Clone, Copy)]
enum Trouble {
    Status(&'static str),
    Cut,
    Garbled,
    Slow,
    /// The repository gets a new commit.
    Commit,
}

/// Serves the folder `tiny` as the model `owner/tiny`.
///
/// As the real Hub does, it answers a small file with a 307, weights with a 302 to a server that names no commit, and a
/// tag that the client has with a 304.
#[derive(Clone)]
struct Hub {
    address: String,
    folder: PathBuf,
    /// The files that have been asked for.
    downloads: Arc<Mutex<Vec<String>>>,
    /// The faults to inject, last first.
    troubles: Arc<Mutex<Vec<Trouble>>>,
    /// The files of each commit that `main` has been at.
    commits: Arc<Mutex<BTreeMap<String, Files>>>,
}

type Files = BTreeMap<String, Vec<u8>>;

fn is_large(name: &str) -> bool {
    name.ends_with("safetensors")
}

fn tag(name: &str, contents: &[u8]) -> String {
    format!("{:.*x}", if is_large(name) { 64 } else { 40 }, Sha256::digest(contents))
}

impl Hub {
    fn start(troubles: &[Trouble]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            folder: scratch().join("tiny"),
            downloads: Arc::default(),
            commits: Arc::default(),
            troubles: Arc::new(Mutex::new(troubles.into())),
        };
        let server = hub.clone();
        std::thread::spawn(move || {
            for (client, server) in listener.incoming().zip(std::iter::repeat(server)) {
                std::thread::spawn(move || server.answer(client.unwrap()));
            }
        });
        hub
    }

    /// The commit of `revision`, and its files.
    fn at(&self, revision: &str) -> (String, Files) {
        let names = ["", "additional_chat_templates/"].into_iter().flat_map(|folder| {
            let entries = self.folder.join(folder).read_dir().into_iter().flatten().flatten();
            entries.map(move |file| format!("{folder}{}", file.file_name().display()))
        });
        let files = Files::from_iter(
            names.filter_map(|name| Some((name.clone(), fs::read(self.folder.join(name)).ok()?))),
        );
        let newest = tag("", &files["config.json"]);
        let mut commits = self.commits.lock().unwrap();
        commits.entry(newest.clone()).or_insert(files);
        let commit = if revision == "main" { newest } else { revision.into() };
        (commit.clone(), commits[&commit].clone())
    }

    fn answer(&self, mut client: TcpStream) {
        let lines = BufReader::new(&client).lines().map_while(Result::ok);
        let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let path = request[0].split([' ', '?']).nth(1).unwrap();
        let is_download = request[0].starts_with("GET");
        let (status, headers, mut body) = match Vec::from_iter(path.splitn(6, '/').skip(1))[..] {
            ["api", "models", "owner", "tiny", ref rest @ ..] => {
                ("200 OK", String::new(), self.describe(rest))
            }
            ["owner", "tiny", "resolve", revision, name] => {
                let (commit, files) = self.at(revision);
                let tag = tag(name, &files[name]);
                let known = format!("X-Repo-Commit: {commit}\r\nX-Linked-ETag: \"{tag}\"\r\n");
                if request.iter().any(|line| line.to_lowercase() == format!("if-none-match: \"{tag}\"")) {
                    ("304 Not Modified", known, Vec::new())
                } else if is_large(name) {
                    let cdn = self.address.replace("127.0.0.1", "localhost");
                    let size = files[name].len();
                    let headers = format!(
                        "{known}X-Linked-Size: {size}\r\nLocation: {cdn}/cdn/a/b/{commit}/{name}\r\n"
                    );
                    ("302 Found", headers, Vec::new())
                } else {
                    (
                        "307 Temporary Redirect",
                        format!("{known}Location: /cache/a/b/{commit}/{name}\r\n"),
                        Vec::new(),
                    )
                }
            }
            [server @ ("cdn" | "cache"), _, _, commit, name] => {
                self.downloads.lock().unwrap().extend(is_download.then(|| name.into()));
                let contents = self.at(commit).1.remove(name).unwrap();
                let own = format!("X-Repo-Commit: {commit}\r\nETag: \"{}\"\r\n", tag(name, &contents));
                ("200 OK", if server == "cdn" { "ETag: \"other\"\r\n".into() } else { own }, contents)
            }
            ["silent", ..] => return std::thread::sleep(Duration::from_secs(600)),
            _ => ("401 Unauthorized", String::new(), Vec::new()),
        };
        let (mut status, mut len) = (status, body.len());
        let is_troubled = |trouble: &mut Trouble| {
            is_download
                && path.starts_with(if matches!(trouble, Trouble::Commit) { "/cache" } else { "/cdn" })
        };
        let trouble = self.troubles.lock().unwrap().pop_if(is_troubled);
        match trouble {
            Some(Trouble::Status(error)) => (status, body, len) = (error, b"<html>".into(), 6),
            Some(Trouble::Cut) => body.truncate(len * 9 / 10),
            Some(Trouble::Garbled) => body[len - 1] ^= 1,
            // Longer than the client waits for the lock of its cache.
            Some(Trouble::Slow) => std::thread::sleep(Duration::from_secs(12)),
            Some(Trouble::Commit) => {
                ["config.json", "model.safetensors"]
                    .iter()
                    .for_each(|name| fs::write(self.folder.join(name), "{}").unwrap());
            }
            None => {}
        }
        let head =
            format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len}\r\n{headers}\r\n");
        // A client may have left.
        let _ = client.write_all(&[head.as_bytes(), if is_download { &body } else { &[] }].concat());
    }

    /// The model's description, or with `tree/` its files.
    fn describe(&self, rest: &[&str]) -> Vec<u8> {
        let (kind, revision) =
            rest.first().and_then(|rest| rest.split_once('/')).unwrap_or(("revision", "main"));
        let (commit, files) = self.at(revision);
        let entry = |(name, contents): (&String, &Vec<u8>)| {
            let size = contents.len();
            let lfs =
                is_large(name).then(|| json!({"oid": tag(name, contents), "size": size, "pointerSize": 134}));
            json!({"type": "file", "path": name, "size": size, "oid": tag("", contents), "lfs": lfs})
        };
        let siblings = Vec::from_iter(files.keys().map(|name| json!({"rfilename": name})));
        let json = match kind {
            "tree" => files.iter().map(entry).collect(),
            _ => json!({"id": "owner/tiny", "sha": commit, "siblings": siblings}),
        };
        json.to_string().into()
    }
}

fn command_against(address: &str, flags: &str) -> Command {
    pointed_at(address, command(&format!("--max-steps 2 --ranks 2 {flags}")))
}

fn pointed_at(address: &str, mut command: Command) -> Command {
    command.env("HF_ENDPOINT", address).env("HF_HOME", scratch().join("cache"));
    for name in ["all_proxy", "http_proxy", "https_proxy", "hf_token", "hf_hub_cache", "hf_hub_offline"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    command
}

fn run_against(address: &str, flags: &str) -> Ended {
    Running::start(&mut command_against(address, flags)).finish()
}

#[test]
fn one_rank_downloads_what_is_needed_and_the_cache_then_serves_alone() {
    set_up();
    let expected = losses("local", "--max-steps 2 --ranks 2");
    let tiny = scratch().join("tiny");
    fs::rename(tiny.join("model.safetensors"), tiny.join("model-1.safetensors")).unwrap();
    fs::write(tiny.join("model.safetensors.index.json"), r#"{"weight_map": {"a": "model-1.safetensors"}}"#)
        .unwrap();
    fs::create_dir(tiny.join("additional_chat_templates")).unwrap();
    let companions = ["additional_chat_templates/tools.jinja", "merges.txt", "vocab.json"];
    companions
        .iter()
        .chain(&["consolidated.safetensors"])
        .for_each(|name| fs::write(tiny.join(name), name).unwrap());
    let Hub { address, downloads, .. } = Hub::start(&[]);

    run_against(&address, "--model owner/tiny --out first").succeeded();
    let needed = "config.json model.safetensors.index.json additional_chat_templates/tools.jinja merges.txt \
                  tokenizer.json tokenizer_config.json vocab.json model-1.safetensors";
    assert_eq!(downloads.lock().unwrap().join(" "), needed);
    assert_eq!(
        companions.map(|name| fs::read_to_string(scratch().join("first/model").join(name)).unwrap()),
        companions
    );

    for (out, is_offline) in [("refused", "0"), ("silent", "0"), ("silent-offline", "1")] {
        let mut command =
            command_against(&format!("{address}/{out}"), &format!("--model owner/tiny --out {out}"));
        let output = Running::start(command.env("HF_HUB_OFFLINE", is_offline)).finish().succeeded();
        assert_eq!((output.contains("cached copy"), losses_in(out)), (is_offline == "0", expected));
    }
    assert_mentions(run_against(&address, "--model owner/typo").failed(), &["owner/typo", "HF_TOKEN"]);
}

#[test]
fn an_error_page_a_cut_connection_and_wrong_bytes_are_fetched_again() {
    set_up();
    let troubles =
        [Trouble::Garbled, Trouble::Cut, Trouble::Status("403 Forbidden"), Trouble::Status("503 Busy")];
    let hub = Hub::start(&troubles);
    run_against(&hub.address, "--model owner/tiny --out out").succeeded();
    assert!(hub.troubles.lock().unwrap().is_empty());
    assert_eq!(losses_in("out"), losses("local", "--max-steps 2 --ranks 2"));
}

#[test]
fn of_two_machines_with_one_home_one_downloads_and_the_other_waits() {
    set_up();
    let hub = Hub::start(&[Trouble::Slow]);
    let jobs = ["a", "b"].map(|out| {
        Running::start(&mut command_against(&hub.address, &format!("--model owner/tiny --out {out}")))
    });
    jobs.into_iter().for_each(|job| drop(job.finish().succeeded()));
    assert_eq!(hub.downloads.lock().unwrap().iter().filter(|name| *name == "model.safetensors").count(), 1);
}

#[test]
fn a_second_job_leaves_alone_the_cached_files_that_the_first_may_be_reading() {
    set_up();
    let hub = Hub::start(&[]);
    let cache = scratch().join("cache/hub/models--owner--tiny");
    let changed_at = |out: &str| {
        run_against(&hub.address, &format!("--model owner/tiny --out {out}")).succeeded();
        let newest = cache.join("refs/main");
        let snapshot = cache.join("snapshots").join(fs::read_to_string(&newest).unwrap());
        [newest, snapshot].map(|path| path.metadata().unwrap().modified().unwrap())
    };
    assert_eq!(changed_at("first"), changed_at("second"));
}

#[test]
fn a_run_resumes_on_its_own_revision_after_the_hubs_has_moved() {
    set_up();
    let hub = Hub::start(&[]);
    let config = |out: &str| {
        run_against(&hub.address, &format!("--model owner/tiny --resume --out {out}")).succeeded();
        fs::read_to_string(scratch().join(out).join("model/config.json")).unwrap()
    };
    let first = config("old");
    make_model("tiny", json!({"rope_theta": 5.0}));
    assert_ne!(config("new"), first);
    assert_eq!(config("old"), first);
}

#[test]
fn every_file_is_of_one_revision_although_the_repository_gets_a_commit_meanwhile() {
    set_up();
    let expected = losses("local", "--max-steps 2 --ranks 2");
    let hub = Hub::start(&[Trouble::Commit]);
    run_against(&hub.address, "--model owner/tiny --out out").succeeded();
    assert_eq!((losses_in("out"), hub.commits.lock().unwrap().len()), (expected, 2));
}

/// Python links a repository's blob to a store that all repositories share, whose names are Xet's hashes.
#[test]
fn weights_in_pythons_shared_store_are_used_and_not_deleted() {
    set_up();
    let hub = Hub::start(&[]);
    let weights = crate::read("tiny/model.safetensors");
    let shared = format!("cache/hub/blobs/ab/{}", "ab".repeat(32));
    crate::write(&shared, &weights);
    let blobs = scratch().join("cache/hub/models--owner--tiny/blobs");
    fs::create_dir_all(&blobs).unwrap();
    std::os::unix::fs::symlink(scratch().join(&shared), blobs.join(tag("safetensors", &weights))).unwrap();
    run_against(&hub.address, "--model owner/tiny --out out").succeeded();
    assert!(crate::read(&shared) == weights);
    assert!(!hub.downloads.lock().unwrap().iter().any(|name| is_large(name)));
}

#[test]
#[ignore = "needs huggingface_hub"]
fn pythons_client_downloads_from_this_hub_too_and_its_cache_is_used() {
    set_up();
    let hub = Hub::start(&[]);
    let mut python = pointed_at(&hub.address, crate::transformers::interpreter());
    python.args(["-c", "import huggingface_hub; huggingface_hub.snapshot_download('owner/tiny')"]);
    Running::start(&mut python).finish().succeeded();
    assert_eq!(std::mem::take(&mut *hub.downloads.lock().unwrap()).len(), 4);
    run_against(&hub.address, "--model owner/tiny --out out").succeeded();
    assert!(hub.downloads.lock().unwrap().is_empty());
}
