//! Downloads a model from the Hugging Face Hub, into the cache that Python's client uses too.

mod file;
mod progress;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use serde_json::Value;

use crate::pretrained::{
    CONFIG, INDEX, TOKENIZER, WEIGHTS, is_companion, read_config, read_json, weight_files,
};

/// How long to wait for the list of a model's files: with a complete cache, and without one.
const LISTING: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(60)];
/// A connection that is silent for so long counts as cut.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// A model on the Hub, at one revision.
pub struct Remote {
    name: String,
    /// A commit of the model. `None` is the newest.
    revision: Option<String>,
    repository: HFRepositorySync<RepoTypeModel>,
    /// The model's folder in the cache.
    cache: PathBuf,
}

/// `name` or `owner/name`.
pub fn is_name(model: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|sign| sign.is_ascii_alphanumeric() || "-_.".contains(sign))
    };
    model.split('/').count() <= 2 && model.split('/').all(is_part)
}

fn is_offline() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ["1", "on", "yes", "true"].contains(&value.as_str())
}

impl Remote {
    pub fn new(model: &str, revision: Option<String>) -> Result<Self> {
        let http = reqwest::Client::builder().user_agent("burn-ddp-finetune");
        let http = http.connect_timeout(LONGEST_SILENCE).read_timeout(LONGEST_SILENCE).build()?;
        let client = HFClient::builder().client(http).build()?;
        let cache = client.cache_dir().join(format!("models--{}", model.replace('/', "--")));
        let (owner, name) = hf_hub::split_id(model);
        let repository = hf_hub::HFClientSync::from_inner(client)?.model(owner, name);
        Ok(Self { name: model.into(), revision, repository, cache })
    }

    /// The commit that was asked for, or else the newest that the cache knows.
    fn commit(&self) -> Option<String> {
        let newest = || Some(fs::read_to_string(self.cache.join("refs/main")).ok()?.trim().into());
        self.revision.clone().or_else(newest)
    }

    /// The folder of its files, if the cache has all that a run needs. It does not use the network.
    pub fn cached(&self) -> Option<PathBuf> {
        let folder = self.cache.join("snapshots").join(self.commit()?);
        let files =
            weight_files(&folder).ok()?.into_iter().chain([CONFIG, TOKENIZER].map(|name| folder.join(name)));
        files.into_iter().all(|file| file.exists()).then_some(folder)
    }

    /// Makes the cache complete. Of the machines that share it, one downloads and the others wait.
    pub fn download(&self) -> Result<()> {
        let is_cached = self.cached().is_some();
        if is_offline() || (is_cached && self.revision.is_some()) {
            ensure!(is_cached, "HF_HUB_OFFLINE is set, and the cache lacks some of its files");
            return Ok(());
        }
        let listed = match self.list(LISTING[usize::from(!is_cached)]) {
            Err(error) if is_cached => {
                eprintln!("using the cached copy of {}, since the Hub did not list it: {error}", self.name);
                return Ok(());
            }
            listed => listed?,
        };
        let _lock = self.lock();
        match self.fetch_all(&listed, is_cached) {
            Err(error) if self.cached().is_some() => {
                eprintln!("using the cached copy of {}: {error:#}", self.name);
                Ok(())
            }
            fetched => fetched,
        }
    }

    fn list(&self, limit: Duration) -> Result<Vec<String>> {
        let repository = self.repository.clone();
        let revision = self.revision.clone();
        let info = within(limit, move || repository.info().maybe_revision(revision).send())?;
        Ok(info.siblings.into_iter().flatten().map(|file| file.rfilename).collect())
    }

    /// `None` for a cache that cannot be locked, such as one that is read-only.
    fn lock(&self) -> Option<File> {
        let folder = self.cache.with_file_name(".locks").join(self.cache.file_name()?);
        fs::create_dir_all(&folder).ok()?;
        let file = File::create(folder.join("burn-ddp.lock")).ok()?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            eprintln!("waiting for another download of {}", self.name);
            file.lock().ok()?;
        }
        Some(file)
    }

    fn fetch_all(&self, listed: &[String], is_cached: bool) -> Result<()> {
        let has = |name: &str| listed.iter().any(|file| file == name);
        let fetch =
            |name: &str| self.fetch(name, is_cached).with_context(|| format!("could not download {name}"));
        // A model that cannot be used is refused before its weights are downloaded.
        let config = fetch(CONFIG)?;
        read_config(&config)?;
        ensure!(has(TOKENIZER), "it has no {TOKENIZER}");
        let mut files: Vec<_> = listed.iter().map(String::as_str).filter(|name| is_companion(name)).collect();
        files.sort();
        if has(WEIGHTS) {
            files.push(WEIGHTS);
        } else if has(INDEX) {
            let index = read_json(&fetch(INDEX)?)?;
            let places = index
                .get("weight_map")
                .and_then(Value::as_object)
                .context("its index has no `weight_map`")?;
            let is_needed = |name: &&str| !name.contains('/') && places.values().any(|place| place == name);
            files.extend(listed.iter().map(String::as_str).filter(is_needed));
        } else {
            bail!("it has neither {WEIGHTS} nor {INDEX}");
        }
        for name in files {
            let is_of_one_revision = fetch(name)?.starts_with(config.parent().unwrap_or(Path::new("")));
            ensure!(is_of_one_revision, "it has changed during the download: start again");
        }
        Ok(())
    }
}

/// Runs a request with a deadline. The client itself would retry a silent server without end.
fn within<T: Send + 'static>(
    limit: Duration,
    request: impl FnOnce() -> Result<T, HFError> + Send + 'static,
) -> Result<T> {
    let (sender, answer) = channel();
    std::thread::spawn(move || sender.send(request()).is_ok());
    answer.recv_timeout(limit).map_err(|_| anyhow!("the Hub has not answered in {limit:?}"))?.map_err(explain)
}

fn explain(error: HFError) -> anyhow::Error {
    match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
            anyhow!("{error}: check the name, and for a gated or private model set HF_TOKEN")
        }
        error => error.into(),
    }
}
