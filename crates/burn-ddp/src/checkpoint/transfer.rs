//! Lets a rank read a checkpoint's file that another rank has, one tensor at a time, over the group's transport.
//!
//! Ranks work in rounds. Each posts at most one request, and all then take part in every answer. A rank with nothing
//! more to ask [serves](serve) until a round is empty. So each tensor has a deadline of its own, a reader may stop at
//! any, and a disk's error is an answer that leaves the group healthy.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use burn::tensor::{Bytes, DType, Device, Tensor, TensorData};
use burn_ddp_allreduce::internal::First;
use burn_ddp_allreduce::{Group, GroupError};
use burn_ddp_kernels::AnyTensor;
use burn_pack::Scalar;
use serde::{Deserialize, Serialize};

use super::pack::Pack;
use crate::DdpError;
use crate::job::Job;

/// The most bytes in one collective, for which every rank needs a buffer.
const CHUNK: usize = 4 << 20;

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Request {
    /// The rank that has the file.
    owner: usize,
    file: String,
    /// A position in the file. `None` asks for its [`Header`].
    tensor: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    tensors: Vec<(String, DType, Vec<usize>)>,
    scalars: Vec<(String, Scalar)>,
}

/// Opens a file of the rank `owner`. Until this rank has read the tensors that it wants and calls [`serve`], it must
/// call no other collective.
pub(super) fn open(group: &Group, owner: usize, file: &str) -> Result<Pack, String> {
    let header = fetch(group, Request { owner, file: file.into(), tensor: None })?;
    let Header { tensors, scalars } = postcard::from_bytes(&header)
        .map_err(|error| format!("rank {owner}'s header of {file} does not parse: {error}"))?;
    let defer = |(position, (name, dtype, shape)): (usize, (String, DType, Vec<usize>))| {
        let (group, file) = (group.clone(), file.to_owned());
        let len = shape.iter().product::<usize>() * dtype.size();
        burn_pack::Tensor::deferred(name, dtype, shape, None, len, move || {
            let bytes = fetch(&group, Request { owner, file: file.clone(), tensor: Some(position) });
            bytes.map(Bytes::from_bytes_vec).map_err(burn_pack::Error::IoError)
        })
    };
    Ok(Pack { tensors: tensors.into_iter().enumerate().map(defer).collect(), scalars })
}

/// Answers requests for the files that `open` gives, until no rank has any more. Collective.
pub(super) fn serve(
    group: &Group,
    mut open: impl FnMut(&str) -> Result<Pack, String>,
) -> Result<(), GroupError> {
    let mut opened = HashMap::new();
    let mut answer = |request: &Request| {
        let pack = match opened.entry(request.file.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(open(&request.file)?),
        };
        match request.tensor {
            Some(position) => pack.tensors[position].to_bytes().map_err(|error| error.to_string()),
            None => Ok(header(pack)),
        }
    };
    while round(group, None, &mut answer)?.is_some() {}
    Ok(())
}

fn header(pack: &Pack) -> Bytes {
    let describe = |tensor: &burn_pack::Tensor| (tensor.name.clone(), tensor.dtype, tensor.shape.to_vec());
    let header =
        Header { tensors: pack.tensors.iter().map(describe).collect(), scalars: pack.scalars.clone() };
    Bytes::from_bytes_vec(postcard::to_stdvec(&header).expect("plain data"))
}

/// A group that has failed stays failed, so the next collective gives its typed error.
fn fetch(group: &Group, request: Request) -> Result<Vec<u8>, String> {
    let answer = round(group, Some(request), |_| unreachable!("an owner makes no requests"));
    answer.map_err(|error| error.to_string())?.expect("this rank has asked")
}

/// Returns the answer to this rank's request, which is empty if it made none. `None` if no rank made any.
fn round(
    group: &Group,
    own: Option<Request>,
    mut answer: impl FnMut(&Request) -> Result<Bytes, String>,
) -> Result<Option<Result<Vec<u8>, String>>, GroupError> {
    let job = Job::of(group);
    let rank = group.rank();
    let own = BTreeSet::from_iter(own.map(|request| (request, rank)));
    let all = Vec::from_iter(job.merge("checkpoint requests", &own)?);
    let mut received = Ok(Vec::new());
    // Copies of a shard ask for the same tensor in the same round, and it is sent once for all of them.
    for alike in all.chunk_by(|(first, _), (second, _)| first == second) {
        let (request, _) = &alike[0];
        let readers = Vec::from_iter(alike.iter().map(|(_, reader)| *reader));
        let answer = (request.owner == rank).then(|| answer(request));
        let len =
            answer.as_ref().map(|answer| First(answer.as_deref().map(<[u8]>::len).map_err(String::clone)));
        let First(len) = job.merge("checkpoint answer", &len)?.expect("the owner has answered");
        let bytes = answer.and_then(Result::ok);
        let result = match len {
            Ok(len) => Ok(send(group, request.owner, &readers, bytes.as_deref(), len)?),
            Err(reason) => Err(reason),
        };
        if readers.contains(&rank) {
            received = result;
        }
    }
    Ok((!all.is_empty()).then_some(received))
}

/// Returns the `len` bytes of `owner` on its `readers`, and none elsewhere.
fn send(
    group: &Group,
    owner: usize,
    readers: &[usize],
    bytes: Option<&[u8]>,
    len: usize,
) -> Result<Vec<u8>, GroupError> {
    let is_reader = readers.contains(&group.rank());
    let mut received = Vec::with_capacity(if is_reader { len } else { 0 });
    for start in (0..len).step_by(CHUNK) {
        let count = CHUNK.min(len - start);
        // The bytes travel as floats, which these collectives only copy.
        let floats = count.div_ceil(size_of::<f32>());
        let mut chunk = Bytes::from_elems(vec![0f32; floats]);
        if let Some(bytes) = bytes {
            chunk[..count].copy_from_slice(&bytes[start..start + count]);
        }
        let chunk = TensorData::from_bytes(chunk, [floats], DType::F32);
        let chunk: Tensor<1> = AnyTensor::from_data(chunk, &Device::flex()).flat();
        let chunk = match readers {
            [reader] => group.send(chunk, owner, *reader).wait()?,
            _ => group.broadcast(chunk, owner).wait()?,
        };
        if is_reader {
            let chunk = chunk.try_into_data().map_err(|error| group.abort(DdpError::device(error)))?;
            received.extend_from_slice(&chunk.as_bytes()[..count]);
        }
    }
    Ok(received)
}
