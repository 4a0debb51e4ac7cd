//! A descriptor of cuDNN's graph API, as its caller has made it. Numbers are those of `cudnn_graph.h`.

use std::collections::BTreeMap;
use std::ffi::c_int;

use serde::{Deserialize, Serialize};

use crate::cuda::values::Type;

/// The type of an attribute that is other descriptors.
pub const DESCRIPTORS: c_int = 15;
/// The type of an attribute that is a handle.
pub const HANDLE: c_int = 0;
pub(super) const ADDRESSES: c_int = 6;
pub(super) const INTEGERS: c_int = 3;

/// A kind of descriptor, and its attributes.
#[derive(Debug, Clone, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Descriptor {
    pub kind: c_int,
    pub attributes: BTreeMap<c_int, Attribute>,
    pub is_final: bool,
}

/// The value of an attribute.
#[derive(Debug, Clone, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Attribute {
    /// Each value's bits, with the type that the caller has named.
    Plain {
        of: c_int,
        values: Vec<u64>,
    },
    Parts(Vec<Descriptor>),
}

/// In bytes, of one value of this type of attribute.
pub fn size_of_type(of: c_int) -> usize {
    match of {
        2 | 24 => 1,
        HANDLE | INTEGERS | 5 | ADDRESSES | DESCRIPTORS => 8,
        _ => 4,
    }
}

impl Descriptor {
    pub(super) fn new(kind: c_int, attributes: impl IntoIterator<Item = (c_int, Attribute)>) -> Self {
        Self { kind, attributes: attributes.into_iter().collect(), is_final: true }
    }

    pub(super) fn bits(&self, name: c_int) -> &[u64] {
        match self.attributes.get(&name) {
            Some(Attribute::Plain { values, .. }) => values,
            _ => panic!("a descriptor of kind {} lacks the attribute {name}", self.kind),
        }
    }

    pub(super) fn number(&self, name: c_int) -> usize {
        self.sizes::<1>(name)[0]
    }

    pub(super) fn sizes<const N: usize>(&self, name: c_int) -> [usize; N] {
        <[u64; N]>::try_from(self.bits(name))
            .expect("the attribute has its usual length")
            .map(|size| size as usize)
    }

    pub(super) fn parts(&self, name: c_int) -> &[Self] {
        match self.attributes.get(&name) {
            Some(Attribute::Parts(parts)) => parts,
            _ => &[],
        }
    }

    pub(super) fn part(&self, name: c_int) -> &Self {
        self.parts(name)
            .first()
            .unwrap_or_else(|| panic!("a descriptor of kind {} lacks the part {name}", self.kind))
    }

    pub(super) fn tensor(&self, name: c_int) -> Tensor {
        let tensor = self.part(name);
        let of = match tensor.number(901) {
            0 => Type::F32,
            2 => Type::F16,
            4 => Type::I32,
            9 => Type::Bf16,
            10 => Type::I64,
            11 => Type::Bool,
            other => panic!("the double has no type {other}"),
        };
        Tensor {
            id: tensor.number(906),
            of,
            shape: tensor.sizes(902),
            strides: tensor.sizes(903),
            alignment: tensor.number(900),
            is_virtual: tensor.number(907) == 1,
            is_on_the_host: tensor.number(908) == 1,
        }
    }

    /// An operation's.
    pub(super) fn tensors(&self) -> impl Iterator<Item = Tensor> {
        const TENSOR: c_int = 17;
        let is_tensor = |name: &&c_int| self.parts(**name).first().is_some_and(|part| part.kind == TENSOR);
        self.attributes.keys().filter(is_tensor).map(|name| self.tensor(*name))
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Tensor {
    pub(super) id: usize,
    pub(super) of: Type,
    pub(super) shape: [usize; 4],
    pub(super) strides: [usize; 4],
    pub(super) alignment: usize,
    pub(super) is_virtual: bool,
    pub(super) is_on_the_host: bool,
}

impl Tensor {
    /// Each element's indices, in row-major order.
    pub(super) fn indices(self) -> impl Iterator<Item = [usize; 4]> {
        let [outer, second, third, inner] = self.shape;
        let rows = (0..outer * second * third)
            .map(move |row| [row / third / second, row / third % second, row % third]);
        rows.flat_map(move |[outer, second, third]| {
            (0..inner).map(move |inner| [outer, second, third, inner])
        })
    }

    /// Where an element is in memory.
    pub(super) fn place(self, indices: [usize; 4]) -> usize {
        indices.iter().zip(self.strides).map(|(index, stride)| index * stride).sum()
    }

    /// Where it is in row-major order.
    pub(super) fn position(self, indices: [usize; 4]) -> usize {
        indices.iter().zip(self.shape).fold(0, |position, (index, len)| position * len + index)
    }

    pub(super) fn len(self) -> usize {
        self.shape.iter().product()
    }
}
