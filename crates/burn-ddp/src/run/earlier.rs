//! Keeps a run from replacing the model that an earlier one has trained in its folder.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::say;
use serde::Deserialize;

use super::RunConfig;
use super::models::read;
use super::output::{AUTOMATIC, RECORDS, SUMMARY};
use crate::DdpError;
use crate::checkpoint::Folder;
use crate::data::KEEP_BATCH;
use crate::error::Result;
use crate::job::agree;

pub(super) const CHECKPOINTS: &str = "checkpoints";

/// What a run that starts in a folder is going to do.
pub(super) struct Start {
    pub(super) is_resumed: bool,
    pub(super) sets_checkpoints_aside: bool,
    /// The step that it will end at.
    pub(super) last_step: u64,
}

impl RunConfig {
    /// Refuses the run, or moves what it would replace into a folder of its own. Collective.
    pub(super) fn protect_earlier_run(&self, group: &Group, folder: &Path, start: Start) -> Result<()> {
        let outcome = if group.rank() == 0 { self.make_way(folder, start) } else { Ok(()) };
        agree::on_outcome(group, "earlier run", outcome, DdpError::Config)
    }

    fn make_way(&self, folder: &Path, start: Start) -> Result<(), String> {
        let in_folder = |error: io::Error| format!("{}: {error}", folder.display());
        let models = models_in(folder).map_err(in_folder)?;
        if !self.would_replace(folder, &models, &start)? && !start.sets_checkpoints_aside {
            return Ok(());
        }
        // The folder of checkpoints stays, because its lock is this run's.
        let mut names = if start.sets_checkpoints_aside {
            checkpoints_in(folder).map_err(in_folder)?
        } else {
            Vec::new()
        };
        names.extend(models.iter().map(String::as_str).chain(RECORDS).map(PathBuf::from));
        let aside = move_aside(folder, &names).map_err(in_folder)?;
        say::info(format!("the earlier run's files are now in {}", aside.display()));
        Ok(())
    }

    /// Whether a new run would replace a trained model. It is an error if that looks like a slip.
    fn would_replace(&self, folder: &Path, models: &[String], start: &Start) -> Result<bool, String> {
        let Start { is_resumed, last_step, .. } = *start;
        let is_replaced =
            |name: &&String| if name.starts_with("model") { self.export } else { self.best.is_some() };
        let Some(model) = models.iter().rfind(is_replaced) else { return Ok(false) };
        let trained = trained_steps(folder, model);
        let is_a_slip = last_step < trained && (self.resume || last_step == 0);
        let is_finished = model.starts_with("model");
        if is_a_slip || (!is_resumed && is_finished && trained > 0 && !self.reuse_folder) {
            return Err(format!(
                "{} is a trained model, and this run would replace it: move it, or choose another folder",
                folder.join(model).display()
            ));
        }
        Ok(!is_resumed && trained > 0)
    }
}

/// Whether `folder` has a finished run whose checkpoints nobody asked for.
pub(super) fn has_finished_unasked(folder: &Path) -> bool {
    let Some(summary) = read::<serde_json::Value>(&folder.join(SUMMARY)) else { return false };
    // A later checkpoint is from a resume that has not finished.
    summary[AUTOMATIC] == true
        && Folder::new(folder.join(CHECKPOINTS), 1).newest_step() <= summary["steps"].as_u64()
}

/// Relative to `folder`.
fn checkpoints_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let names = Folder::new(folder.join(CHECKPOINTS), 1).list().map_err(io::Error::other)?;
    Ok(names.iter().map(|name| Path::new(CHECKPOINTS).join(name)).collect())
}

/// `best.bpk`, `model.bpk` and those of further replicas, in that order.
fn models_in(folder: &Path) -> io::Result<Vec<String>> {
    let is_ours = |name: &String| {
        let stem = name.strip_suffix(".bpk").unwrap_or_default();
        let (stem, number) = stem.split_once('-').unwrap_or((stem, "1"));
        ["best", "model"].contains(&stem) && number.parse::<usize>().is_ok() && folder.join(name).is_file()
    };
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(is_ours);
    names.sort();
    Ok(names)
}

/// A model of which nothing is known counts as trained.
fn trained_steps(folder: &Path, model: &str) -> u64 {
    #[derive(Deserialize)]
    struct Summary {
        steps: u64,
    }
    let summary = read::<Summary>(&folder.join(SUMMARY)).filter(|_| model.starts_with("model"));
    summary.map_or(1, |summary| summary.steps)
}

fn move_aside(folder: &Path, names: &[PathBuf]) -> io::Result<PathBuf> {
    let mut places = (1..).map(|number| folder.join(format!("earlier-{number}")));
    let aside = places.find(|place| !place.exists()).expect("numbers do not end");
    for name in names.iter().filter(|name| folder.join(name).exists()) {
        fs::create_dir_all(aside.join(name).parent().expect("it was joined to a folder"))?;
        fs::rename(folder.join(name), aside.join(name))?;
    }
    Ok(aside)
}

/// Earlier releases changed an elastic run's accumulation to keep its global batch, and noted its first world size.
pub(super) fn warn_if_batch_was_kept(group: &Group, folder: &Path) {
    #[derive(Deserialize)]
    struct Elastic {
        first_world_size: usize,
    }
    let now = group.world_size();
    let first = read::<Elastic>(&folder.join("elastic.json")).map_or(now, |elastic| elastic.first_world_size);
    if first != now {
        say::warn_for_job(format!(
            "the run began on {first} ranks and now has {now}, which changes its global batch: {KEEP_BATCH}"
        ));
    }
}
