//! The contents of the ranks' files: pieces of tensors, in Burn's burnpack format.
//!
//! A piece is named `<kind>:<start>:<path>`. It holds the tensor's elements from `start` in
//! row-major order, or with `*` for a start, a tensor in a shape of its own. So a reader can put
//! together any range, however the writers had divided it. The names of the second replica's pieces start
//! with `2/`, and so on.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use burn::tensor::{Bytes, Device, TensorData};
use burn_ddp_kernels::AnyTensor;
use burn_pack::Scalar;

use super::access::Open;
use super::manifest::Manifest;
use super::pack::Pack;

pub(super) const VALUES: &str = "values";
/// The moving average of a weight.
pub(super) const AVERAGE: &str = "average";
/// A buffer that layers have moved to f32.
pub(super) const WIDE: &str = "wide";
pub(super) const NOTES: &str = "notes";
/// The start of the kinds that hold PowerSGD's state.
pub(super) const POWER_SGD: &str = "power_sgd.";
pub(super) const EXTRA: &str = "extra";
/// Followed by the optimizer's own name for a tensor or scalar.
pub(super) const STATE: &str = "state.";

#[derive(Default)]
pub(crate) struct Pieces {
    tensors: Vec<(String, TensorData)>,
    scalars: Vec<(String, Scalar)>,
    /// For a file of their own.
    frozen: Vec<burn_pack::Tensor>,
}

impl Pieces {
    pub(super) fn add(&mut self, kind: &str, start: Option<usize>, path: &str, data: TensorData) {
        let start = start.map_or("*".into(), |start| start.to_string());
        self.tensors.push((format!("{kind}:{start}:{path}"), data));
    }

    /// On the CPU it is not copied until it is written, since nothing changes it in place.
    pub(super) fn add_frozen(&mut self, start: usize, path: &str, part: AnyTensor) -> Result<(), String> {
        let name = format!("{VALUES}:{start}:{path}");
        let dtype = part.dtype();
        let shape = part.shape();
        let len = part.elements() * dtype.size();
        let is_on_host = part.device() == Device::flex();
        let read = move || {
            part.clone().into_data().map(|data| data.into_parts().0).map_err(burn_pack::Error::IoError)
        };
        self.frozen.push(if is_on_host {
            burn_pack::Tensor::deferred(name, dtype, shape, None, len, read)
        } else {
            burn_pack::Tensor::new(name, dtype, shape, None, read().map_err(|error| error.to_string())?)
        });
        Ok(())
    }

    pub(super) fn add_scalar(&mut self, kind: &str, path: &str, value: Scalar) {
        self.scalars.push((format!("{kind}:*:{path}"), value));
    }

    /// Takes on the pieces of the replica at `position`, which is not the first.
    pub(super) fn append(&mut self, position: usize, other: Self) {
        let rename = |name| format!("{}/{name}", position + 1);
        self.tensors.extend(other.tensors.into_iter().map(|(name, data)| (rename(name), data)));
        self.scalars.extend(other.scalars.into_iter().map(|(name, value)| (rename(name), value)));
        for mut piece in other.frozen {
            piece.name = rename(piece.name);
            self.frozen.push(piece);
        }
    }

    /// The rank's own file, and that of its frozen weights.
    pub(super) fn into_packs(self) -> [Pack; 2] {
        let tensor = |(name, data): (String, TensorData)| {
            let (bytes, shape, dtype) = data.into_parts();
            burn_pack::Tensor::new(name, dtype, shape, None, bytes)
        };
        [
            Pack { tensors: self.tensors.into_iter().map(tensor).collect(), scalars: self.scalars },
            Pack { tensors: self.frozen, scalars: Vec::new() },
        ]
    }
}

pub(super) enum Stored {
    /// By their start. Their bytes are read on demand.
    Ranges(BTreeMap<usize, burn_pack::Tensor>),
    Whole(burn_pack::Tensor),
    Scalar(Scalar),
}

/// A piece's name, taken apart.
pub(super) struct Name<'a> {
    /// From 0.
    pub(super) replica: usize,
    pub(super) kind: &'a str,
    start: Option<usize>,
    pub(super) path: &'a str,
}

impl<'a> Name<'a> {
    pub(super) fn parse(piece: &'a str, file: &str) -> Result<Self, String> {
        let numbered = piece.split_once('/').and_then(|(number, rest)| Some((number.parse().ok()?, rest)));
        let (number, rest) = numbered.unwrap_or((1, piece));
        match rest.splitn(3, ':').collect::<Vec<_>>()[..] {
            [kind, start, path] if number > 0 => {
                Ok(Self { replica: number - 1, kind, start: start.parse().ok(), path })
            }
            _ => Err(format!("{file} has a piece named `{piece}`")),
        }
    }
}

/// The pieces that some of a checkpoint's files have of one replica, by path and kind.
pub(super) struct Index(HashMap<String, BTreeMap<String, Stored>>);

impl Index {
    /// It reads the files whose numbers are `wanted`.
    pub(super) fn open(
        open: Open,
        manifest: &Manifest,
        position: usize,
        wanted: impl Fn(usize) -> bool,
    ) -> Result<Self, String> {
        let mut index = HashMap::<String, BTreeMap<String, Stored>>::new();
        for (_, (file, _)) in manifest.all_files().enumerate().filter(|(number, _)| wanted(*number)) {
            let Pack { tensors, scalars } = open(&file)?;
            for (piece, value) in &scalars {
                let Name { replica, kind, path, .. } = Name::parse(piece, &file)?;
                if replica == position {
                    index.entry(path.into()).or_default().insert(kind.into(), Stored::Scalar(*value));
                }
            }
            for tensor in tensors {
                let Name { replica, kind, start, path } = Name::parse(&tensor.name, &file)?;
                if replica != position {
                    continue;
                }
                let kinds = index.entry(path.into()).or_default();
                match (kinds.entry(kind.into()).or_insert(Stored::Ranges(BTreeMap::new())), start) {
                    (Stored::Ranges(ranges), Some(start)) => drop(ranges.insert(start, tensor)),
                    (stored, _) => *stored = Stored::Whole(tensor),
                }
            }
        }
        Ok(Self(index))
    }

    pub(super) fn has(&self, kind: &str, path: &str) -> bool {
        self.0.get(path).is_some_and(|kinds| kinds.contains_key(kind))
    }

    /// The optimizer's state for a parameter, by the optimizer's names.
    pub(super) fn state(&self, path: &str) -> impl Iterator<Item = (&str, &Stored)> {
        self.0
            .get(path)
            .into_iter()
            .flatten()
            .filter_map(|(kind, stored)| Some((kind.strip_prefix(STATE)?, stored)))
    }

    pub(super) fn read(
        &self,
        kind: &str,
        path: &str,
        range: Range<usize>,
        shape: &[usize],
    ) -> Result<TensorData, String> {
        let stored = self.0.get(path).and_then(|kinds| kinds.get(kind));
        stored
            .ok_or(format!("it has no {kind} for `{path}`"))?
            .read(range, shape)
            .map_err(|error| format!("`{path}`: {error}"))
    }
}

impl Stored {
    /// The elements in `range` as `shape`, or a whole tensor as it was saved.
    pub(super) fn read(&self, range: Range<usize>, shape: &[usize]) -> Result<TensorData, String> {
        let bytes = |tensor: &burn_pack::Tensor| tensor.to_bytes().map_err(|error| error.to_string());
        let ranges = match self {
            Self::Ranges(ranges) => ranges,
            Self::Whole(tensor) => {
                return Ok(TensorData::from_bytes(
                    Bytes::from_bytes_vec(bytes(tensor)?.to_vec()),
                    tensor.shape.clone(),
                    tensor.dtype,
                ));
            }
            Self::Scalar(_) => return Err("it is a scalar".into()),
        };
        let dtype = ranges.values().next().expect("an entry comes from a piece").dtype;
        let mut joined = Vec::with_capacity(range.len() * dtype.size());
        let mut at = range.start;
        for (start, piece) in ranges {
            let end = (start + piece.shape.num_elements()).min(range.end);
            if (*start..end).contains(&at) {
                joined.extend_from_slice(
                    &bytes(piece)?[(at - start) * dtype.size()..(end - start) * dtype.size()],
                );
                at = end;
            }
        }
        if at < range.end {
            return Err(format!("element {at} is in no rank's file"));
        }
        Ok(TensorData::from_bytes(Bytes::from_bytes_vec(joined), shape.to_vec(), dtype))
    }
}
