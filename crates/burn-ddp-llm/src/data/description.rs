//! The lines that tell the user what is trained on, and what is not.

use burn_ddp::{PackedDataset, TokenDataset};

use super::files::Input;
use super::writer::Counts;
use crate::error::printable;

/// A list of files has at most this many names.
const MOST_NAMES: usize = 8;

/// In all of these, `kind` goes before the word "file", "chat" or "text".
pub fn describe_files(kind: &str, inputs: &[Input]) -> Vec<String> {
    let list = |is_data: bool| {
        let files = inputs.iter().flat_map(|input| &input.files).filter(|file| file.is_data == is_data);
        let mut names = Vec::from_iter(files.map(|file| file.path.display().to_string()));
        let count = counted(names.len(), &format!("{kind}file"));
        if names.len() > MOST_NAMES {
            names.splice(MOST_NAMES.., ["…".into()]);
        }
        (!names.is_empty()).then(|| printable(&format!("{count}: {}", names.join(", "))))
    };
    let read = list(true).map(|list| format!("reading {list}"));
    read.into_iter()
        .chain(list(false).map(|list| format!("beside the records, leaving out {list}")))
        .collect()
}

pub fn describe_lost(kind: &str, Counts { split: [chats, added], lost, unread }: &Counts) -> Vec<String> {
    let of_chats = |count: usize| counted(count, &format!("{kind}chat"));
    let mut lines = Vec::from_iter(lost.iter().map(|(part, count)| part.describe(&of_chats(*count))));
    if !unread.is_empty() {
        lines.push(format!("these fields of the {kind}records are not read: {:?}", Vec::from_iter(unread)));
    }
    if *chats > 0 {
        lines.push(format!(
            "earlier turns have other tokens in later prompts, so {} became {} records",
            of_chats(*chats),
            chats + added
        ));
    }
    lines
}

pub fn describe_cuts(
    kind: &str,
    records: &TokenDataset,
    packs: &PackedDataset,
    context: usize,
) -> Vec<String> {
    let cuts = packs.cuts();
    let mut lines = Vec::new();
    if let Some(longest) = records.longest_chat()
        && cuts.chats > 0
    {
        let chats = counted(cuts.chats, &format!("{kind}chat"));
        let unanswered = cuts.chats_left_out;
        lines.push(format!(
            "the context of {context} has cut {chats}, {unanswered} before any answer; the longest has {longest} tokens"
        ));
    }
    if cuts.texts > 0 {
        let texts = counted(cuts.texts, &format!("{kind}text"));
        lines.push(format!("the context of {context} has cut {texts} into pieces, which loses no token"));
    }
    lines
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
