//! Long work that only some ranks do, such as a download.

use std::fmt::Display;
use std::time::Duration;

use burn_ddp::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::LlmError;
use crate::error::printable;

/// The ranks that wait still notice at once if the working one dies.
const LONGEST_WAIT: Duration = Duration::from_secs(12 * 3600);

/// Rank 0 does `work`, however long that takes, and all ranks get its outcome. Collective.
pub fn on_rank_0<T: Serialize + DeserializeOwned, E: Display>(
    group: &Group,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, LlmError> {
    let outcome = (group.rank() == 0).then(|| work().map_err(text));
    group.barrier_within(LONGEST_WAIT)?;
    group.exchange(&outcome)?.swap_remove(0).expect("rank 0 has one").map_err(LlmError::Rank0)
}

/// Waits for every rank's `outcome`, however long that takes, and gives the first failure with its rank. Collective.
pub(crate) fn first_failure(
    group: &Group,
    outcome: anyhow::Result<()>,
) -> Result<Option<(usize, String)>, LlmError> {
    group.barrier_within(LONGEST_WAIT)?;
    let failures = group.exchange(&outcome.err().map(text))?;
    Ok((0..).zip(failures).find_map(|(rank, failure)| Some((rank, failure?))))
}

fn text(error: impl Display) -> String {
    printable(&format!("{error:#}"))
}
