//! Downloads a model from the Hugging Face Hub, into the cache that Python's client uses too.

use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::Value;

use crate::pretrained::{COMPANIONS, CONFIG, INDEX, TOKENIZER, WEIGHTS, read_config, read_json};

/// The client has no deadline of its own.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);

type Repository = HFRepositorySync<RepoTypeModel>;

/// `name` or `owner/name`.
pub fn is_name(model: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|sign| sign.is_ascii_alphanumeric() || "-_.".contains(sign))
    };
    model.split('/').count() <= 2 && model.split('/').all(is_part)
}

/// The model's folder in the cache. It does not use the network.
pub fn cached(model: &str) -> Option<PathBuf> {
    let config = open(model).ok()?.download_file().filename(CONFIG).local_files_only(true).send().ok()?;
    Some(config.parent()?.into())
}

pub fn download(model: &str) -> Result<()> {
    let (name, (sender, events)) = (model.to_owned(), channel());
    let downloader = std::thread::spawn(move || fetch_all(&name, &sender));
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style);
    loop {
        match events.recv_timeout(LONGEST_SILENCE) {
            Ok(event) => show(&bar, event),
            Err(RecvTimeoutError::Timeout) => bail!("nothing has arrived for {LONGEST_SILENCE:?}"),
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    bar.finish_and_clear();
    downloader.join().map_err(|_| anyhow!("the download panicked"))?
}

/// A file's name, and what became of it.
type Event = (String, DownloadEvent);

fn show(bar: &ProgressBar, (file, event): Event) {
    match event {
        DownloadEvent::Start { total_bytes, .. } => {
            if bar.is_hidden() && total_bytes > 1 << 24 {
                eprintln!("fetching {file}, {}", HumanBytes(total_bytes));
            }
            bar.reset();
            bar.set_length(total_bytes);
            bar.set_message(file);
        }
        DownloadEvent::Progress { files } => {
            files.iter().for_each(|file| bar.set_position(file.bytes_completed))
        }
        DownloadEvent::AggregateProgress { bytes_completed, .. } => bar.set_position(bytes_completed),
        DownloadEvent::Complete => {}
    }
}

struct Forward(String, Sender<Event>);

impl ProgressHandler for Forward {
    fn on_progress(&self, event: &ProgressEvent) {
        if let ProgressEvent::Download(event) = event {
            // No one listens once the download has been given up.
            let _ = self.1.send((self.0.clone(), event.clone()));
        }
    }
}

fn open(model: &str) -> Result<Repository> {
    let (owner, name) = hf_hub::split_id(model);
    Ok(HFClientSync::new()?.model(owner, name))
}

fn fetch_all(model: &str, events: &Sender<Event>) -> Result<()> {
    let repository = open(model)?;
    let listed: Vec<_> = match repository.info().send() {
        Ok(info) => info.siblings.into_iter().flatten().map(|file| file.rfilename).collect(),
        Err(error) if cached(model).is_some() => {
            eprintln!("using the cached copy of {model}, since the Hub did not answer: {error}");
            return Ok(());
        }
        Err(error) => return Err(explain(error)),
    };
    let has = |name: &str| listed.iter().any(|file| file == name);
    let fetch = |name: &str| {
        let request =
            repository.download_file().filename(name).progress(Forward(name.into(), events.clone()));
        request.send().map_err(explain).with_context(|| format!("could not download {name}"))
    };
    // A model that cannot be used is refused before its weights travel.
    read_config(&fetch(CONFIG)?)?;
    ensure!(has(TOKENIZER), "it has no {TOKENIZER}");
    let mut files: Vec<_> = COMPANIONS.into_iter().filter(|name| has(name)).collect();
    if has(WEIGHTS) {
        files.push(WEIGHTS);
    } else if has(INDEX) {
        let index = read_json(&fetch(INDEX)?)?;
        let places =
            index.get("weight_map").and_then(Value::as_object).context("its index has no `weight_map`")?;
        let is_needed = |name: &&str| !name.contains('/') && places.values().any(|place| place == name);
        files.extend(listed.iter().map(String::as_str).filter(is_needed));
    } else {
        bail!("it has neither {WEIGHTS} nor {INDEX}");
    }
    files.into_iter().try_for_each(|name| fetch(name).map(drop))
}

fn explain(error: HFError) -> anyhow::Error {
    match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
            anyhow!("{error}: check the name, and for a gated or private model set HF_TOKEN")
        }
        error => error.into(),
    }
}
