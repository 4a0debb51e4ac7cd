//! Downloads a model from the Hugging Face Hub, into the cache that Python's client uses too.
//!
//! The revision is resolved once, and every file is then asked for by that commit.

mod progress;

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn_ddp_launch::internal::say;
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use sha2::{Digest, Sha256};

use self::progress::Bar;
use crate::LlamaConfig;
use crate::files::{CONFIG, INDEX, TOKENIZER, WEIGHTS, is_companion, listed_in, weight_files};

/// How long to wait for the list of a model's files: with a complete cache, and without one.
const LISTING: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(60)];
/// A connection that is silent for so long counts as cut.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);

/// A model on the Hub.
pub struct Remote {
    name: String,
    /// A commit, a branch or a tag.
    revision: String,
    wants_weights: bool,
    repository: HFRepositorySync<RepoTypeModel>,
    /// The model's folder in the cache.
    cache: PathBuf,
}

/// A commit's files, by name.
struct Listing {
    commit: String,
    files: BTreeMap<String, Expected>,
}

struct Expected {
    bytes: u64,
    /// The Hub's tag for such a file is its SHA-256.
    is_in_lfs: bool,
}

/// `name` or `owner/name`.
pub fn is_name(model: &str) -> bool {
    model.split('/').count() <= 2 && model.split('/').all(is_word)
}

fn is_word(word: &str) -> bool {
    word.starts_with(|first: char| first.is_ascii_alphanumeric())
        && word.chars().all(|sign| sign.is_ascii_alphanumeric() || "-_.".contains(sign))
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.chars().all(|sign| sign.is_ascii_hexdigit())
}

fn is_offline() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ["1", "on", "yes", "true"].contains(&value.as_str())
}

impl Remote {
    pub fn new(model: &str, revision: Option<String>, wants_weights: bool) -> Result<Self> {
        let revision = revision.unwrap_or("main".into());
        ensure!(revision.split('/').all(is_word), "{revision:?} is not a commit, a branch or a tag");
        let http = reqwest::Client::builder().user_agent("burn-ddp-llm");
        let http = http.connect_timeout(LONGEST_SILENCE).read_timeout(LONGEST_SILENCE).build()?;
        let client = HFClient::builder().client(http).build()?;
        let cache = client.cache_dir().join(format!("models--{}", model.replace('/', "--")));
        let (owner, name) = hf_hub::split_id(model);
        let repository = hf_hub::HFClientSync::from_inner(client)?.model(owner, name);
        Ok(Self { name: model.into(), revision, wants_weights, repository, cache })
    }

    /// The file in which the cache notes the commit of a branch or a tag.
    fn reference(&self) -> PathBuf {
        self.cache.join("refs").join(&self.revision)
    }

    fn cached_commit(&self) -> Option<String> {
        if is_commit(&self.revision) {
            return Some(self.revision.clone());
        }
        Some(fs::read_to_string(self.reference()).ok()?.trim().into())
    }

    /// The folder of its files, if the cache has all that are needed. It does not use the network.
    pub fn cached(&self) -> Option<PathBuf> {
        let folder = self.cache.join("snapshots").join(self.cached_commit()?);
        let mut files = if self.wants_weights { weight_files(&folder).ok()? } else { Vec::new() };
        files.extend([CONFIG, TOKENIZER].map(|name| folder.join(name)));
        files.iter().all(|file| file.exists()).then_some(folder)
    }

    /// Makes the cache complete. Of the machines that share it, one downloads and the others wait.
    pub fn download(&self) -> Result<()> {
        let is_cached = self.cached().is_some();
        if is_offline() || (is_cached && is_commit(&self.revision)) {
            ensure!(is_cached, "HF_HUB_OFFLINE is set, and the cache lacks some of its files");
            return Ok(());
        }
        match self.list(LISTING[usize::from(!is_cached)]).and_then(|listing| self.fetch_all(&listing)) {
            Err(error) if is_cached => {
                say::warn(format!("using the cached copy of {}: {error:#}", self.name))
            }
            outcome => outcome?,
        }
        Ok(())
    }

    /// The client itself would retry a silent server without end.
    fn list(&self, limit: Duration) -> Result<Listing> {
        let repository = self.repository.clone();
        let revision = self.revision.clone();
        let ask = move || {
            let commit = repository.info().revision(revision).send().map_err(explain)?.sha;
            let commit = commit.filter(|commit| is_commit(commit)).context("the Hub names no commit")?;
            let tree = repository.list_tree().revision(&commit).recursive(true).send().map_err(explain)?;
            let files = tree.into_iter().filter_map(|entry| {
                let RepoTreeEntry::File { path, size, lfs, .. } = entry else { return None };
                Some((path, Expected { bytes: size, is_in_lfs: lfs.is_some() }))
            });
            Ok(Listing { commit, files: files.collect() })
        };
        let (sender, answer) = channel();
        std::thread::spawn(move || sender.send(ask()).is_ok());
        answer.recv_timeout(limit).map_err(|_| anyhow!("the Hub has not answered in {limit:?}"))?
    }

    /// `None` for a cache that cannot be locked, such as one that is read-only.
    fn lock(&self) -> Option<File> {
        let folder = self.cache.with_file_name(".locks").join(self.cache.file_name()?);
        fs::create_dir_all(&folder).ok()?;
        let file = File::create(folder.join("burn-ddp.lock")).ok()?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            say::info(format!("waiting for another download of {}", self.name));
            file.lock().ok()?;
        }
        Some(file)
    }

    fn fetch_all(&self, listing: &Listing) -> Result<()> {
        let _lock = self.lock();
        let has = |name: &str| listing.files.contains_key(name);
        let fetch =
            |name: &str| self.fetch(listing, name).with_context(|| format!("could not download {name}"));
        // A model that cannot be used is refused before its weights are downloaded.
        LlamaConfig::read(&fetch(CONFIG)?)?;
        ensure!(has(TOKENIZER), "it has no {TOKENIZER}");
        let mut names = Vec::from_iter(listing.files.keys().filter(|name| is_companion(name)).cloned());
        match (self.wants_weights, has(WEIGHTS), has(INDEX)) {
            (_, false, false) => bail!("it has neither {WEIGHTS} nor {INDEX}"),
            (false, ..) => {}
            (_, true, _) => names.push(WEIGHTS.into()),
            _ => names.extend(listed_in(&fetch(INDEX)?)?),
        }
        names.iter().try_for_each(|name| fetch(name).map(drop))?;

        if self.cached_commit().as_ref() != Some(&listing.commit) {
            // Another job may be reading it.
            let draft = self.cache.join(format!("reference-{}", std::process::id()));
            fs::create_dir_all(self.reference().parent().context("it is in a folder")?)?;
            fs::write(&draft, &listing.commit)?;
            fs::rename(draft, self.reference())?;
        }
        Ok(())
    }

    /// The client keeps whatever a server sends, an error page included, and gives up on a connection that is cut.
    fn fetch(&self, Listing { commit, files }: &Listing, name: &str) -> Result<PathBuf> {
        let expected =
            files.get(name).filter(|_| !name.contains("..")).context("the Hub does not list it")?;
        let link = self.cache.join("snapshots").join(commit).join(name);
        // The client would remove the link for a moment, while another job may read it.
        if link.metadata().is_ok_and(|file| file.len() == expected.bytes) {
            return Ok(link);
        }
        let mut replaces = link.exists();
        let mut failures = 0;
        loop {
            let request = self.repository.download_file().filename(name).revision(commit);
            let error = match request.force_download(replaces).progress(Bar::new(name)?).send() {
                // Another program is downloading it.
                Err(HFError::CacheLockTimeout { .. }) => continue,
                Err(error) => explain(error),
                Ok(_) => {
                    let Err(error) = expected.check(&link) else { return Ok(link) };
                    // Only the link goes, since its bytes may belong to other models too.
                    fs::remove_file(&link)?;
                    replaces = true;
                    error
                }
            };
            failures += 1;
            if failures == TRIES {
                return Err(error);
            }
            say::warn(format!("fetching {name} again: {error:#}"));
            std::thread::sleep(FIRST_PAUSE * 2u32.pow(failures - 1));
        }
    }
}

impl Expected {
    fn check(&self, file: &Path) -> Result<()> {
        let size = file.metadata()?.len();
        ensure!(size == self.bytes, "{size} bytes came, where the file has {}", self.bytes);
        if self.is_in_lfs {
            // The client has just linked the file to a blob that is named after its tag. Python's blob may be a further
            // link, to another name.
            let blob = file.read_link()?;
            let right = blob.file_name().unwrap_or_default().to_string_lossy();
            let mut digest = Sha256::new();
            std::io::copy(&mut File::open(file)?, &mut digest)?;
            ensure!(
                format!("{:x}", digest.finalize()) == right,
                "what came does not have the file's SHA-256"
            );
        }
        Ok(())
    }
}

fn explain(error: HFError) -> anyhow::Error {
    match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
            anyhow!("{error}: check the name, and for a gated or private model set HF_TOKEN")
        }
        error => error.into(),
    }
}
