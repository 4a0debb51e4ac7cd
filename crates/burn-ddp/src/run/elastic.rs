//! Keeps the global batch of a job that starts again on another number of ranks.

use std::path::Path;

use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::First;
use burn_ddp_launch::internal::{Job, say};
use serde::{Deserialize, Serialize};

use super::RunConfig;
use super::models::read;
use crate::DdpError;
use crate::error::Result;
use crate::job::agree;

const RECORD: &str = "elastic.json";

#[derive(Serialize, Deserialize)]
struct Record {
    first_world_size: usize,
}

impl RunConfig {
    /// The micro-batches for each rank's step, in a job that began with `first` of them. Collective.
    ///
    /// That is `first`, unless an elastic launcher has resumed the run on another number of ranks. Then it is what
    /// keeps the global batch, if a whole number does. Otherwise the batch changes, and an
    /// [`LrScaling`](crate::LrScaling) follows it. A line says which.
    pub fn accumulation(&self, group: &Group, first: usize) -> Result<usize> {
        let Some(folder) = self.folder.as_deref().filter(|_| self.resume && Job::is_elastic()) else {
            return Ok(first);
        };
        let now = group.world_size();
        let then = if group.rank() == 0 { first_world_size(folder, now) } else { Ok(now) };
        let fail = |reason| DdpError::checkpoint(folder.join(RECORD), reason);
        let First(then) = agree::on_outcome(group, "first world size", then.map(First), fail)?;
        if then == now {
            return Ok(first);
        }
        let total = then * first;
        let change = format!("the run began on {then} ranks and now has {now}");
        if total.is_multiple_of(now) {
            say::warn_for_job(format!(
                "{change}: each takes {} micro-batches a step, which keeps the global batch",
                total / now
            ));
            return Ok(total / now);
        }
        say::warn_for_job(format!(
            "{change}, which cannot share its {total} micro-batches a step evenly: a step now has {}, and a scaled \
             learning rate is rescaled to that",
            now * first
        ));
        Ok(first)
    }
}

/// The world size that the run began with. If none is recorded, `now` is recorded and returned.
fn first_world_size(folder: &Path, now: usize) -> Result<usize, String> {
    let file = folder.join(RECORD);
    if file.exists() {
        let size = read::<Record>(&file).map(|record| record.first_world_size).filter(|size| *size > 0);
        return size.ok_or("it has no `first_world_size`: delete it to go on with this job's".into());
    }
    let text = format!("{:#}\n", serde_json::json!(Record { first_world_size: now }));
    std::fs::create_dir_all(folder)
        .and_then(|()| crate::whole_file::write(&file, text))
        .map_err(|error| error.to_string())?;
    Ok(now)
}
