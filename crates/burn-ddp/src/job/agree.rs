//! Makes all ranks reach one outcome, so that none goes on alone.

use burn_ddp_allreduce::internal::{Alike, First, Merge};
use burn_ddp_allreduce::{Group, GroupError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Job;
use crate::DdpError;
use crate::error::Result;

/// Fails on every rank unless all have the same `settings`, a struct, and names the first difference.
pub(crate) fn on_settings(group: &Group, name: &str, settings: &impl Serialize) -> Result<()> {
    let own = serde_json::to_value(settings).and_then(serde_json::from_value::<Map<String, Value>>);
    let own = Alike::new(group.rank(), own.expect("settings are a struct"));
    let Alike { first: (_, first), other } = Job::of(group).merge(&format!("{name}::init"), &own)?;
    let Some((rank, theirs)) = other else { return Ok(()) };
    let mut keys = theirs.keys().chain(first.keys());
    let key = keys.find(|key| theirs.get(*key) != first.get(*key)).expect("they differ");
    let [value, first] = [&theirs, &first].map(|settings| settings.get(key).unwrap_or(&Value::Null));
    Err(DdpError::Config(format!("{name}: `{key}` is {value} on rank {rank}, but {first} on rank 0")))
}

/// Rank 0's value.
pub(crate) fn on_first<T: Serialize + DeserializeOwned>(
    group: &Group,
    name: &str,
    own: T,
) -> Result<T, GroupError> {
    Ok(Job::of(group).merge(name, &First(own))?.0)
}

#[derive(Serialize, Deserialize)]
enum Outcome<T> {
    Succeeded(T),
    /// The lowest rank that did.
    Failed {
        rank: usize,
        reason: String,
        did_all_alike: bool,
    },
}

impl<T: Merge> Merge for Outcome<T> {
    fn merge(self, later: Self) -> Self {
        match (self, later) {
            (Self::Succeeded(earlier), Self::Succeeded(later)) => Self::Succeeded(earlier.merge(later)),
            (Self::Succeeded(_), Self::Failed { rank, reason, .. }) => {
                Self::Failed { rank, reason, did_all_alike: false }
            }
            (Self::Failed { rank, reason, did_all_alike }, later) => {
                let did_they = matches!(later, Self::Failed { reason: theirs, did_all_alike: true, .. } if theirs == reason);
                Self::Failed { rank, reason, did_all_alike: did_all_alike && did_they }
            }
        }
    }
}

/// The ranks' values merged, or on every rank the first failure as `error` wraps it.
pub(crate) fn on_outcome<T: Merge>(
    group: &Group,
    name: &str,
    outcome: Result<T, String>,
    error: impl FnOnce(String) -> DdpError,
) -> Result<T> {
    let failed = |reason| Outcome::Failed { rank: group.rank(), reason, did_all_alike: true };
    match Job::of(group).merge(name, &outcome.map_or_else(failed, Outcome::Succeeded))? {
        Outcome::Succeeded(value) => Ok(value),
        Outcome::Failed { reason, did_all_alike: true, .. } => Err(error(reason)),
        Outcome::Failed { rank, reason, .. } => {
            group.suspect(rank, &reason);
            Err(error(format!("on rank {rank}, {reason}")))
        }
    }
}

/// This rank's value if every rank has one, or else on every rank the first failure as `error` wraps it.
pub(crate) fn on_success<T>(
    group: &Group,
    name: &str,
    outcome: Result<T, String>,
    error: impl Fn(String) -> DdpError,
) -> Result<T> {
    on_outcome(group, name, outcome.as_ref().map(drop).map_err(String::clone), &error)?;
    outcome.map_err(error)
}
