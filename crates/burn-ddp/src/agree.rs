//! Makes all ranks reach one outcome, so that none goes on alone.

use burn_ddp_allreduce::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::DdpError;
use crate::error::Result;

/// Fails on every rank unless all have the same `settings`, a struct, and names the first difference.
pub(crate) fn on_settings(group: &Group, name: &str, settings: &impl Serialize) -> Result<()> {
    let own = serde_json::to_value(settings).and_then(serde_json::from_value::<Map<String, Value>>);
    let all = group.exchange_as(&format!("{name}::init"), &own.expect("settings are a struct"))?;
    for (rank, theirs) in all.iter().enumerate() {
        if let Some((key, value)) = theirs.iter().find(|(key, value)| all[0].get(*key) != Some(value)) {
            let first = all[0].get(key).unwrap_or(&Value::Null);
            return Err(DdpError::Config(format!(
                "{name}: `{key}` is {value} on rank {rank}, but {first} on rank 0"
            )));
        }
    }
    Ok(())
}

/// Every rank's value, or on every rank the first failure as `error` wraps it.
pub(crate) fn on_outcome<T: Serialize + DeserializeOwned>(
    group: &Group,
    name: &str,
    outcome: Result<T, String>,
    error: impl FnOnce(String) -> DdpError,
) -> Result<Vec<T>> {
    let all = group.exchange_as(name, &outcome)?;
    let Some((rank, reason)) =
        all.iter().enumerate().find_map(|(rank, own)| Some((rank, own.as_ref().err()?)))
    else {
        return Ok(all.into_iter().flatten().collect());
    };
    if all.iter().all(|own| own.as_ref().err() == Some(reason)) {
        return Err(error(reason.clone()));
    }
    group.suspect(rank, reason);
    Err(error(format!("on rank {rank}, {reason}")))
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
