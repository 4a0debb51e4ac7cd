//! Reads and tokenises all data before the first step, and packs it.

mod description;
mod files;
mod json;
mod pairs;
mod parquet;
mod store;
mod text;
mod writer;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn::data::dataset::{Dataset, InMemDataset};
use burn_ddp::{Group, PackedDataset, Source, TokenDataset};
use serde::{Deserialize, Serialize};

use self::description::{counted, describe_files};
pub(crate) use self::description::{describe_cuts, describe_lost};
pub use self::files::Format;
use self::store::Store;
pub(crate) use self::writer::Writer;
use crate::error::typed;
use crate::ranks::first_failure;
use crate::{HeldOut, LlmError, Pretrained, on_rank_0};

const DEFAULT_CONTEXT: usize = 256;
/// The default context grows up to this many tokens, if chats need it.
const LONGEST_DEFAULT_CONTEXT: usize = 2048;
/// The tokens of this many packs are held out, or of a tenth of the data if that is less.
const HELD_OUT_PACKS: usize = 32;
/// The folder for the tokenised data, inside the run's folder.
const FOLDER: &str = "tokens";

/// Which files to train on.
#[derive(Debug, Clone, Default)]
pub struct DataConfig {
    paths: Vec<PathBuf>,
    run_folder: PathBuf,
    tokens_in: Option<PathBuf>,
    validation: Vec<PathBuf>,
    format: Option<Format>,
    context: Option<usize>,
    earlier_run: bool,
}

/// Tokenised files, in packs.
#[derive(Debug)]
#[non_exhaustive]
pub struct Data {
    /// What to train on.
    pub packs: PackedDataset,
    /// What to evaluate on.
    pub held_out: HeldOut,
    /// The most tokens in a pack.
    pub context: usize,
    /// Give these to the loader, so that a resume is refused if one has changed.
    pub sources: Vec<Source>,
    /// Lines for the user: the files that were read and left, the counts, and all that was dropped or cut.
    pub description: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Stores {
    training: Store,
    validation: Option<Store>,
    files: Vec<String>,
}

impl Stores {
    fn iter(&self) -> impl Iterator<Item = &Store> {
        [&self.training].into_iter().chain(&self.validation)
    }
}

impl DataConfig {
    /// `paths` are files or folders of text, JSON or Parquet. The tokens are kept in `tokens/` under `run_folder`.
    pub fn new(paths: impl IntoIterator<Item = impl Into<PathBuf>>, run_folder: impl Into<PathBuf>) -> Self {
        Self {
            paths: paths.into_iter().map(Into::into).collect(),
            run_folder: run_folder.into(),
            ..Self::default()
        }
    }

    burn_ddp_common::setters! {
        /// Files or folders to evaluate on. Without any, up to 32 packs' worth and at most a tenth is held out.
        with_validation(validation: Vec<PathBuf>);
        /// How to read all files but Parquet. By default their names decide.
        with_format(format: impl Into<Option<Format>>);
        /// The tokens in a pack. The default is 256, or as many up to 2,048 as the longest chat needs.
        with_context(context: impl Into<Option<usize>>);
        /// Another folder to keep the tokens in.
        with_tokens_in(tokens_in: impl Into<Option<PathBuf>>);
        /// For resuming a run that `finetune` began in release 7d4ca63, on that run's own tokens.
        #[doc(hidden)]
        with_earlier_run(earlier_run: bool);
    }

    /// Rank 0 tokenises, unless the run's folder has the tokens already. A machine that does not see them then makes
    /// its own. Collective.
    pub fn init(&self, group: &Group, base: &Pretrained) -> Result<Data, LlmError> {
        typed(LlmError::Data, || {
            if let Some(context) = self.context {
                let most = base.config().longest_context();
                ensure!(
                    (2..=most).contains(&context),
                    "the context is {context}, but must be from 2 to the {most} tokens that the model was made for"
                );
            }
            let stores = on_rank_0(group, || self.tokenise(base, false))?;
            let catch_up = || {
                if group.rank() == 0 || stores.iter().all(|store| store.is_in(&self.folder())) {
                    return Ok(());
                }
                let own = self.tokenise(base, true)?;
                own.iter().zip(stores.iter()).try_for_each(|(own, first)| own.check_against(first))
            };
            // Ranks of one machine may have folders of their own too, as in containers.
            for has_turn in [group.local_rank() == 0, group.local_rank() > 0] {
                if let Some((rank, failure)) =
                    first_failure(group, if has_turn { catch_up() } else { Ok(()) })?
                {
                    bail!(
                        "rank {rank} does not see rank 0's tokens, and needs the same data to make its own: {failure}"
                    );
                }
            }
            self.open(base, &stores)
        })
    }

    fn folder(&self) -> PathBuf {
        self.tokens_in.clone().unwrap_or(self.run_folder.join(FOLDER))
    }

    /// Another job in the same folder is an error. Only a rank that `waits` can meet a rank of its own job there.
    fn tokenise(&self, base: &Pretrained, waits: bool) -> Result<Stores> {
        let folder = self.folder();
        let validation = files::list(&self.validation, self.format, &self.run_folder, &[])?;
        let training = files::list(&self.paths, self.format, &self.run_folder, &validation)?;
        leaving_nothing_on_failure(&folder, || {
            let _lock = claim(&folder, waits)?;
            let write = |inputs: &[_]| Store::write(inputs, base.tokenizer(), &folder, self.earlier_run);
            let stores = Stores {
                training: write(&training)?,
                validation: (!validation.is_empty()).then(|| write(&validation)).transpose()?,
                files: [describe_files("", &training), describe_files("validation ", &validation)].concat(),
            };
            self.open(base, &stores)?;
            Ok(stores)
        })
    }

    fn open(&self, base: &Pretrained, Stores { training, validation, files }: &Stores) -> Result<Data> {
        let open = |store: &Store| TokenDataset::open(self.folder().join(&store.name));
        let records = open(training)?;
        let longest_chat = records.longest_chat();
        let of_validation = validation.iter().filter(|_| !self.earlier_run).map(open).next().transpose()?;
        let needed = longest_chat
            .max(of_validation.and_then(|records| records.longest_chat()))
            .unwrap_or(0)
            .next_multiple_of(DEFAULT_CONTEXT);
        let default =
            needed.clamp(DEFAULT_CONTEXT, LONGEST_DEFAULT_CONTEXT).min(base.config().longest_context());
        let context = self.context.unwrap_or(default);
        let remarks_on = |kind: &str, store: &Store, records: &TokenDataset, packs: &PackedDataset| {
            [describe_lost(kind, &store.contents.counts), describe_cuts(kind, records, packs, context)]
                .concat()
        };
        let all = records.packed(context)?;
        let mut remarks = remarks_on("", training, &records, &all);
        ensure!(!all.is_empty(), "the data is too short to train on{}", as_causes(&remarks));

        let (packs, held_out) = match validation {
            Some(validation) => {
                let records = open(validation)?;
                let packs = records.packed(context)?;
                let own = remarks_on("validation ", validation, &records, &packs);
                ensure!(!packs.is_empty(), "the validation data is too short to score{}", as_causes(&own));
                remarks.extend(own);
                (all, HeldOut::new(packs))
            }
            None => {
                let (packs, held_out) = all.try_hold_out(HELD_OUT_PACKS * context)?;
                ensure!(
                    all.len() > 1 || longest_chat.is_some() || !held_out.is_empty(),
                    "the text is too short: it needs more than {context} tokens, so add text or lower the context"
                );
                (packs, HeldOut::new(InMemDataset::new(held_out)))
            }
        };
        if held_out.is_empty() {
            remarks.push("there is too little data to hold any out: give validation data for a score".into());
        }
        if self.earlier_run && training.is_new {
            remarks.push(
                "this run's own tokens are gone, and its release tokenised some records wrongly: it keeps its weights, \
                 optimizer state and step, and continues on the right tokens"
                    .into(),
            );
        }
        let counts = format!(
            "{} of {}: {} of up to {context} tokens to train on",
            counted(records.len(), "record"),
            counted(records.tokens(), "token"),
            counted(packs.len(), "pack")
        );

        // Two lists of sources are compared as far as both go. With this one last, a list that has grown differs.
        let last = ("the validation data", validation.as_ref().map_or("none", |store| &store.name));
        let digests = training.digests.iter().map(|(name, digest)| (name.as_str(), digest.as_str()));
        let sources = digests.chain([last]).map(|(name, digest)| Source::new(name, digest)).collect();
        Ok(Data {
            packs,
            held_out,
            context,
            sources,
            description: [files.clone(), vec![counts], remarks].concat(),
        })
    }
}

/// Locks `folder`, and removes what jobs that were killed while they tokenised have left there.
fn claim(folder: &Path, waits: bool) -> Result<File> {
    let lock = fs::create_dir_all(folder).and_then(|()| File::create(folder.join(".lock")));
    let lock = lock.with_context(|| format!("could not write in {}", folder.display()))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) if waits => lock.lock()?,
        Err(TryLockError::WouldBlock) => {
            bail!("another job is tokenising in {}: wait for it, or choose another folder", folder.display())
        }
        // On a file system without locks, a draft may be another job's.
        Err(TryLockError::Error(_)) => return Ok(lock),
        Ok(()) => {}
    }
    let files = folder.read_dir()?.flatten().map(|entry| entry.path());
    files
        .filter(|file| file.extension() == Some("draft".as_ref()))
        .for_each(|file| _ = fs::remove_file(file));
    Ok(lock)
}

fn as_causes(lines: &[String]) -> String {
    lines.iter().map(|line| format!(": {line}")).collect()
}

/// If `work` fails, `folder` is removed, unless it existed before. So are the empty folders that were made for it.
fn leaving_nothing_on_failure<T>(folder: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let missing: Vec<PathBuf> =
        folder.ancestors().take_while(|folder| !folder.exists()).map(Into::into).collect();
    work().inspect_err(|_| {
        if let Some((own, above)) = missing.split_first() {
            let _ = fs::remove_dir_all(own);
            above.iter().for_each(|folder| _ = fs::remove_dir(folder));
        }
    })
}
