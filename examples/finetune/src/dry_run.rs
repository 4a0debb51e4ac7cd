//! `--dry-run`: shows what would be trained on.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use burn::data::dataset::Dataset;
use burn_ddp::GroupConfig;

use crate::args::Args;

const RECORDS: usize = 3;

/// It needs no weights and no GPU, and leaves no file but those of the Hub's cache.
pub fn show(args: &Args) -> Result<ExitCode> {
    let group = GroupConfig::new().init()?;
    let base = args.pretrained().with_tokenizer_only(true).init(&group)?;
    let folder = tempfile::tempdir()?;
    let data = args.data().with_tokens_in(folder.path().to_owned()).init(&group, &base)?;
    if group.rank() > 0 {
        return Ok(ExitCode::SUCCESS);
    }
    let mut out = std::io::stdout().lock();
    let packs = data.packs.get_many((0..data.packs.len().min(RECORDS)).collect())?;
    for (record, number) in packs.iter().flatten().take(RECORDS).zip(1..) {
        let trained = record.is_trained.iter().filter(|is_trained| **is_trained).count();
        writeln!(
            out,
            "--- sample {number}: {} tokens, of which the {trained} in ⟦⟧ are trained on",
            record.tokens.len()
        )?;
        writeln!(out, "{}", base.tokenizer().show(record)?)?;
    }
    writeln!(out, "---\n{}", data.description.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
