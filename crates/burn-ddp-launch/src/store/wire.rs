//! The c10d requests as bytes: native-endian integers, and strings as a u64 length and bytes.

use std::io::{self, ErrorKind, Read};

const MAGIC: u32 = 0x3C85_F7CE;
pub(super) const MAX_KEY: usize = 1 << 10;
pub(super) const MAX_VALUE: usize = 64 << 10;
/// The reply to a `Check` whose key exists.
pub(super) const READY: u8 = 0;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Request {
    Validate,
    Set(Vec<u8>, Vec<u8>),
    Get(Vec<u8>),
    Check(Vec<u8>),
    /// Not one of c10d's.
    Report(Vec<u8>),
}

impl Request {
    pub(super) fn encode(&self) -> Vec<u8> {
        match self {
            Self::Validate => [&[0][..], &MAGIC.to_ne_bytes()].concat(),
            Self::Set(key, value) => [vec![1], string(key), string(value)].concat(),
            Self::Get(key) => [vec![3], string(key)].concat(),
            Self::Check(key) => [vec![5], 1u64.to_ne_bytes().to_vec(), string(key)].concat(),
            Self::Report(report) => [vec![128], string(report)].concat(),
        }
    }

    pub(super) fn decode(input: &mut impl Read) -> io::Result<Self> {
        match array(input)? {
            [0] if u32::from_ne_bytes(array(input)?) == MAGIC => Ok(Self::Validate),
            [1] => Ok(Self::Set(read_string(input, MAX_KEY)?, read_string(input, MAX_VALUE)?)),
            [3] => Ok(Self::Get(read_string(input, MAX_KEY)?)),
            [5] if u64::from_ne_bytes(array(input)?) == 1 => Ok(Self::Check(read_string(input, MAX_KEY)?)),
            [128] => Ok(Self::Report(read_string(input, MAX_VALUE)?)),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }
}

pub(super) fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

pub(super) fn read_string(input: &mut impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let length = u64::from_ne_bytes(array(input)?);
    if length > limit as u64 {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; length as usize];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

pub(super) fn array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}
