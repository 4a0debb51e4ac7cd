//! Values as bytes on the control plane: how they are combined on the way, and read at the end.

use std::sync::Arc;
use std::time::Duration;

use burn_ddp_launch::internal::{Call, Merger};
use serde::{Serialize, de::DeserializeOwned};

use crate::GroupError;
use crate::context::Context;
use crate::merge::Merge;

/// A result must fit in one message of the control plane.
const MAX_TOTAL_BYTES: usize = 255 << 20;

enum Sent {
    Alone(Vec<u8>),
    Call(Arc<Context>, Call),
}

/// A call on small values that has been started.
#[must_use]
pub struct Posted<T> {
    sent: Sent,
    decode: fn(&[u8]) -> Result<T, String>,
}

impl<T> Posted<T> {
    /// Its result.
    pub fn wait(self) -> Result<T, GroupError> {
        let bytes = match self.sent {
            Sent::Call(context, call) => context.collect(&call)?,
            Sent::Alone(bytes) => bytes,
        };
        (self.decode)(&bytes).map_err(GroupError::Argument)
    }
}

/// Who gets the ranks' values.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Audience {
    All,
    /// Only rank 0 gets the values.
    FirstRank,
}

impl Context {
    /// Starts merging the ranks' values.
    pub(crate) fn post_merge<T: Merge>(
        self: &Arc<Self>,
        name: String,
        value: &T,
        limit: Duration,
    ) -> Result<Posted<T>, GroupError> {
        let merger = Merger { merge: merge::<T>, only_for_first: false };
        let bytes = encode(value).map_err(|error| GroupError::Argument(format!("{name} {error}")))?;
        Ok(Posted { sent: self.post(name, bytes, merger, limit)?, decode: decode::<T> })
    }

    /// Starts listing the ranks' values, which this rank reads as `T`.
    pub(crate) fn post_list<T: DeserializeOwned>(
        self: &Arc<Self>,
        name: String,
        value: &impl Serialize,
        audience: Audience,
        limit: Duration,
    ) -> Result<Posted<Vec<T>>, GroupError> {
        let bytes = rmp_serde::to_vec_named(value)
            .map_err(|error| GroupError::Argument(format!("{name} cannot serialise its value: {error}")))?;
        let most = MAX_TOTAL_BYTES / self.world_size;
        if bytes.len() > most {
            return Err(GroupError::Argument(format!(
                "{name} was given {} bytes, and the limit on {} ranks is {most}: use all_gather",
                bytes.len(),
                self.world_size
            )));
        }
        let entry = [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat();
        let merger = Merger { only_for_first: audience == Audience::FirstRank, ..Merger::CONCAT };
        Ok(Posted { sent: self.post(name, entry, merger, limit)?, decode: decode_list::<T> })
    }

    /// Ring shift: sends `bytes` to `rank + distance`, and returns what `rank - distance` sent.
    pub(crate) fn ring_shift(
        &self,
        name: String,
        bytes: Vec<u8>,
        distance: usize,
        limit: Duration,
    ) -> Result<Vec<u8>, GroupError> {
        if distance.is_multiple_of(self.world_size) {
            return Ok(bytes);
        }
        let session = self.transport_session();
        if bytes.len() > MAX_TOTAL_BYTES {
            return Err(
                self.abort(format!("{name} has {} bytes, and the limit is {MAX_TOTAL_BYTES}", bytes.len()))
            );
        }
        session.check()?;
        self.collect(&session.ring_shift(name, &bytes, distance, limit))
    }

    fn post(
        self: &Arc<Self>,
        name: String,
        bytes: Vec<u8>,
        merger: Merger,
        limit: Duration,
    ) -> Result<Sent, GroupError> {
        let Some(session) = &self.session else { return Ok(Sent::Alone(bytes)) };
        session.check()?;
        Ok(Sent::Call(self.clone(), session.post(name, bytes, merger, limit)))
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>, String> {
    let bytes = rmp_serde::to_vec(value).map_err(|error| format!("cannot serialise its value: {error}"))?;
    if bytes.len() > MAX_TOTAL_BYTES {
        return Err(format!("has a value of {} bytes, and the limit is {MAX_TOTAL_BYTES}", bytes.len()));
    }
    Ok(bytes)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    rmp_serde::from_slice(bytes)
        .map_err(|error| format!("a value that is not a {}: {error}", std::any::type_name::<T>()))
}

fn merge<T: Merge>(parts: Vec<Vec<u8>>) -> Result<Vec<u8>, String> {
    let values: Result<Vec<T>, _> = parts.iter().map(|bytes| decode(bytes)).collect();
    let merged = values.map_err(|error| format!("it was sent {error}"))?.into_iter().reduce(T::merge);
    encode(&merged.expect("a rank's own value is among them")).map_err(|error| format!("it {error}"))
}

fn decode_list<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<Vec<T>, String> {
    let mut values = Vec::new();
    while let Some((length, rest)) = bytes.split_first_chunk() {
        let value;
        (value, bytes) = rest.split_at(u32::from_le_bytes(*length) as usize);
        values.push(decode(value).map_err(|error| format!("rank {} sent {error}", values.len()))?);
    }
    Ok(values)
}
