//! Downloading, from a stand-in for the Hub on this machine.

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
}

/// Serves the folder `tiny` as the model `owner/tiny`.
#[derive(Clone)]
struct Hub {
    address: String,
    folder: PathBuf,
    /// The files that have been asked for.
    downloads: Arc<Mutex<Vec<String>>>,
    /// The faults to inject, last first.
    troubles: Arc<Mutex<Vec<Trouble>>>,
}

impl Hub {
    fn start(troubles: &[Trouble]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            folder: scratch().join("tiny"),
            downloads: Arc::default(),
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

    fn files(&self) -> Vec<String> {
        let names = |folder: &str| {
            self.folder.join(folder).read_dir().into_iter().flatten().flatten().map(|file| file.file_name())
        };
        let templates = names("additional_chat_templates")
            .map(|name| format!("additional_chat_templates/{}", name.display()));
        names("").map(|name| name.display().to_string()).chain(templates).collect()
    }

    fn answer(&self, mut client: TcpStream) {
        let lines = BufReader::new(&client).lines().map_while(Result::ok);
        let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let path = request[0].split(' ').nth(1).unwrap();
        let is_download = request[0].starts_with("GET");
        let mut trouble = None;
        let (mut status, mut body) = if path.starts_with("/api/models/owner/tiny") {
            let files = self.files().into_iter().map(|name| json!({"rfilename": name}));
            ("200 OK", json!({"id": "owner/tiny", "siblings": Vec::from_iter(files)}).to_string().into())
        } else if let Some(name) = path.strip_prefix("/owner/tiny/resolve/main/") {
            self.downloads.lock().unwrap().extend(is_download.then(|| name.into()));
            trouble = self.troubles.lock().unwrap().pop_if(|_| is_download && name.ends_with("safetensors"));
            ("200 OK", fs::read(self.folder.join(name)).unwrap())
        } else if path.starts_with("/silent") {
            return std::thread::sleep(Duration::from_secs(600));
        } else {
            ("401 Unauthorized", Vec::new())
        };
        let mut len = body.len();
        let tag = Sha256::digest(&body);
        let commit = Sha256::digest(fs::read(self.folder.join("config.json")).unwrap());
        match trouble {
            Some(Trouble::Status(error)) => (status, body, len) = (error, b"<html>".into(), 6),
            Some(Trouble::Cut) => body.truncate(len * 9 / 10),
            Some(Trouble::Garbled) => body[len - 1] ^= 1,
            // Longer than the client waits for the lock of its cache.
            Some(Trouble::Slow) => std::thread::sleep(Duration::from_secs(12)),
            None => {}
        }
        let head = format!(
            "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len}\r\n\
             ETag: {tag:x}\r\nX-Repo-Commit: {commit:.40x}\r\n\r\n"
        );
        // A client that wanted only the headers may have left.
        let _ = client.write_all(&[head.as_bytes(), &body].concat());
    }
}

fn command_against(address: &str, flags: &str) -> Command {
    let mut command = command(&format!("--max-steps 2 --ranks 2 {flags}"));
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
