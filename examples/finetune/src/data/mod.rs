//! Reads and tokenises all data before the first step, and packs it.

mod chat;
mod encoder;
mod example;
mod files;
mod json;
mod parquet;
mod store;
mod template;
mod text;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use burn::data::dataset::{Dataset, InMemDataset};
use burn_ddp::{Group, PackedDataset, Source, TokenDataset};

pub use self::encoder::Encoder;
pub use self::files::Format;
use self::store::Store;
use crate::args::Args;
use crate::judge::HeldOut;
use crate::pretrained::{LONGEST_WAIT, Pretrained, on_rank_0};

pub const DEFAULT_CONTEXT: usize = 256;
/// The default context grows up to this many tokens, if chats need it.
const LONGEST_DEFAULT_CONTEXT: usize = 2048;
/// The tokens of this many packs are held out, or of a tenth of the data if that is less.
const HELD_OUT_PACKS: usize = 32;
/// The folder for the tokenised data, inside the run's folder.
const FOLDER: &str = "tokens";
const NEW_RUN: &str = "`--weights RUN_FOLDER/checkpoints` does that";

pub struct Data {
    pub packs: PackedDataset,
    pub held_out: HeldOut,
    pub context: usize,
    /// A resume is refused if one of these has changed.
    pub sources: Vec<Source>,
    /// What to tell the user.
    pub description: Vec<String>,
}

impl Data {
    /// Rank 0 writes the tokens into the run's folder, unless they are there already. A machine that does not see them
    /// then makes its own. Collective.
    pub fn prepare(group: &Group, args: &Args, base: &Pretrained, encoder: &Encoder) -> Result<Self> {
        let folder = args.out.join(FOLDER);
        let tokenise = || {
            leaving_nothing_on_failure(&folder, || {
                let validation = files::list(&args.validation, args, &[])?;
                let training = files::list(&args.text, args, &validation)?;
                let training = Store::write(&training, encoder, &folder)?;
                let validation = (!validation.is_empty())
                    .then(|| Store::write(&validation, encoder, &folder))
                    .transpose()?;
                Self::open(args, base, &training, validation.as_ref())?;
                Ok((training, validation))
            })
        };
        let (training, validation) = on_rank_0(group, tokenise)?;
        let stores = || [&training].into_iter().chain(&validation);
        let catch_up = || {
            if stores().all(|store| store.is_in(&folder)) {
                return Ok(());
            }
            let (training, validation) = tokenise()?;
            [training]
                .into_iter()
                .chain(validation)
                .zip(stores())
                .try_for_each(|(own, first)| own.check_against(first))
        };
        // Ranks of one machine may have folders of their own too, as in containers.
        for has_turn in [group.local_rank() == 0, group.local_rank() > 0] {
            all_succeed(group, if has_turn { catch_up() } else { Ok(()) })?;
        }
        Self::open(args, base, &training, validation.as_ref())
    }

    fn open(args: &Args, base: &Pretrained, training: &Store, validation: Option<&Store>) -> Result<Self> {
        let open = |store: &Store| TokenDataset::open(args.out.join(FOLDER).join(&store.name));
        let records = open(training)?;
        let longest_chat = records.longest_chat();
        let needed = longest_chat.unwrap_or(0).next_multiple_of(DEFAULT_CONTEXT);
        let default =
            needed.clamp(DEFAULT_CONTEXT, LONGEST_DEFAULT_CONTEXT).min(base.config.longest_context());
        let context = args.context.unwrap_or(default);
        let all = records.packed(context)?;
        let mut description = describe_cuts("", &records, &all, context);
        ensure!(!all.is_empty(), "--text is too short to train on{}", remarks(&description));

        let (packs, held_out): (_, Box<dyn Dataset<_>>) = match validation {
            Some(validation) => {
                let records = open(validation)?;
                let packs = records.packed(context)?;
                let cuts = describe_cuts("validation ", &records, &packs, context);
                ensure!(!packs.is_empty(), "--validation is too short to score{}", remarks(&cuts));
                description.extend(cuts);
                (all, Box::new(packs))
            }
            None => {
                let (packs, held_out) = all.try_hold_out(HELD_OUT_PACKS * context)?;
                ensure!(
                    all.len() > 1 || longest_chat.is_some() || !held_out.is_empty(),
                    "the text is too short: it needs more than {context} tokens, so add text or lower --context"
                );
                (packs, Box::new(InMemDataset::new(held_out)))
            }
        };
        let [records, tokens, count] =
            [(records.len(), "record"), (records.tokens(), "token"), (packs.len(), "pack")].map(counted);
        description
            .insert(0, format!("{records} of {tokens}: {count} of up to {context} tokens to train on"));
        if held_out.is_empty() {
            description
                .push("there is too little data to hold any out: give --validation for a score".into());
        }

        // Two lists of sources are compared as far as both go. With this one last, a list that has grown differs.
        let digests = [("--validation", validation.map_or("none", |store| &store.name))].into_iter();
        let digests =
            training.digests.iter().map(|(name, digest)| (name.as_str(), digest.as_str())).chain(digests);
        let sources = digests.map(|(name, digest)| Source::new(name, digest).with_advice(NEW_RUN)).collect();
        let held_out = HeldOut { packs: held_out, batch_size: args.batch_size.get() };
        Ok(Self { packs, held_out, context, sources, description })
    }
}

/// Waits for every rank's `outcome`, however long that takes, and gives every rank the first failure. Collective.
fn all_succeed(group: &Group, outcome: Result<()>) -> Result<()> {
    group.barrier_within(LONGEST_WAIT)?;
    let failures = group.exchange(&outcome.err().map(|error| format!("{error:#}")))?;
    if let Some((rank, failure)) = (0..).zip(failures).find_map(|(rank, failure)| Some((rank, failure?))) {
        bail!("rank {rank} does not see rank 0's tokens, and needs the same data to make its own: {failure}");
    }
    Ok(())
}

/// Removes what jobs that were killed while they tokenised have left. The run must hold its folder.
pub fn remove_drafts(out: &Path) {
    let files = out.join(FOLDER).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    files
        .filter(|file| file.extension() == Some("draft".as_ref()))
        .for_each(|file| _ = fs::remove_file(file));
}

/// `kind` goes before the word "chat" or "text".
fn describe_cuts(kind: &str, records: &TokenDataset, packs: &PackedDataset, context: usize) -> Vec<String> {
    let cuts = packs.cuts();
    let mut lines = Vec::new();
    if let Some(longest) = records.longest_chat()
        && cuts.chats > 0
    {
        let chats = counted((cuts.chats, &format!("{kind}chat")));
        let unanswered = cuts.chats_left_out;
        lines.push(format!(
            "--context {context} has cut {chats}, {unanswered} before any answer; the longest has {longest} tokens"
        ));
    }
    if cuts.texts > 0 {
        let texts = counted((cuts.texts, &format!("{kind}text")));
        lines.push(format!("--context {context} has cut {texts} into pieces, which loses no token"));
    }
    lines
}

fn counted((count, noun): (usize, &str)) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn remarks(lines: &[String]) -> String {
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
