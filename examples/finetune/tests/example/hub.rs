//! Downloading, from a stand-in for the Hub on this machine.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use burn_ddp_testkit::{Ended, Running, assert_mentions, scratch};
use serde_json::json;

use crate::{command, losses, losses_in, set_up};

/// The files that have been asked for.
type Downloads = Arc<Mutex<Vec<String>>>;

/// Serves `folder` as the model `owner/tiny`.
fn serve(folder: PathBuf) -> (String, Downloads) {
    let (listener, downloads) = (TcpListener::bind("127.0.0.1:0").unwrap(), Downloads::default());
    let (address, log) = (format!("http://{}", listener.local_addr().unwrap()), downloads.clone());
    std::thread::spawn(move || listener.incoming().for_each(|client| answer(client.unwrap(), &folder, &log)));
    (address, downloads)
}

fn answer(mut client: TcpStream, folder: &Path, downloads: &Downloads) {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let path = request[0].split(' ').nth(1).unwrap();
    let (status, body) = if path.starts_with("/api/models/owner/tiny") {
        let files =
            folder.read_dir().unwrap().map(|file| json!({"rfilename": file.unwrap().file_name().to_str()}));
        ("200 OK", json!({"id": "owner/tiny", "siblings": Vec::from_iter(files)}).to_string().into())
    } else if let Some(name) = path.strip_prefix("/owner/tiny/resolve/main/") {
        if request[0].starts_with("GET") {
            downloads.lock().unwrap().push(name.into());
        }
        ("200 OK", fs::read(folder.join(name)).unwrap())
    } else {
        ("401 Unauthorized", Vec::new())
    };
    let (len, tag) = (body.len(), path.replace(['/', '.'], "-"));
    let head = format!(
        "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len}\r\n\
         ETag: {tag}\r\nX-Repo-Commit: c0ffee\r\n\r\n"
    );
    // A client that wanted only the headers may have left.
    let _ = client.write_all(&[head.as_bytes(), &body].concat());
}

fn run_against(address: &str, flags: &str) -> Ended {
    let mut command = command(&format!("--max-steps 2 --ranks 2 {flags}"));
    command.env("HF_ENDPOINT", address).env("HF_HOME", scratch().join("cache")).env_remove("HF_TOKEN");
    for proxy in ["all_proxy", "http_proxy", "https_proxy"] {
        command.env_remove(proxy).env_remove(proxy.to_uppercase());
    }
    Running::start(&mut command).finish()
}

#[test]
fn one_rank_downloads_what_is_needed_and_the_cache_then_serves_alone() {
    set_up();
    let (expected, tiny) = (losses("local", "--max-steps 2 --ranks 2"), scratch().join("tiny"));
    fs::rename(tiny.join("model.safetensors"), tiny.join("model-1.safetensors")).unwrap();
    fs::write(tiny.join("model.safetensors.index.json"), r#"{"weight_map": {"a": "model-1.safetensors"}}"#)
        .unwrap();
    fs::write(tiny.join("consolidated.safetensors"), "another copy").unwrap();
    let (address, downloads) = serve(tiny);

    run_against(&address, "--model owner/tiny --out first").succeeded();
    let needed =
        "config.json model.safetensors.index.json tokenizer.json tokenizer_config.json model-1.safetensors";
    assert_eq!(downloads.lock().unwrap().join(" "), needed);
    let offline = run_against(&format!("{address}/down"), "--model owner/tiny --out second").succeeded();
    assert_mentions(offline, &["cached copy"]);
    assert_eq!([losses_in("first"), losses_in("second")], [expected; 2]);
    assert_mentions(run_against(&address, "--model owner/typo").failed(), &["owner/typo", "HF_TOKEN"]);
}
