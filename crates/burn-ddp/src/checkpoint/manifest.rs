//! `manifest.json`: what a checkpoint holds, and the checksums that show it is whole.

use std::fs::File;
use std::io;
use std::path::Path;

use burn::tensor::DType;
use burn_ddp_optim::NoiseMeter;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::params::{Catalog, Role, difference};

pub(super) const NAME: &str = "manifest.json";
/// The one that is written. All earlier ones are read.
const FORMAT_VERSION: u64 = 6;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Manifest {
    format_version: u64,
    pub(super) run: Run,
    /// Each writing rank's, in rank order.
    pub(super) files: Vec<Checksum>,
    /// Of the two fields above, as a compact JSON array.
    pub(super) sha256: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Run {
    pub(super) step: u64,
    pub(super) seed: u64,
    pub(super) noise: NoiseMeter,
    pub(super) tensors: Vec<Described>,
    /// The paths and shapes of the integer and boolean tensors.
    pub(super) discrete: Vec<(String, Vec<usize>)>,
    /// Paths, in the order their gradients arrive.
    pub(super) arrival_order: Option<Vec<String>>,
    pub(super) extras: usize,
    /// From version 5. Earlier checkpoints know their extras only by position.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) extra_names: Vec<String>,
    /// Older checkpoints may have it. It is read only because their checksum covers it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) extended: bool,
    /// The replicas after the first, from version 3.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) others: Vec<Run>,
    /// Whether there is an average of the weights. This and the rest are from version 4.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) averaged: bool,
    /// Checkpoints with equal stamps have equal frozen weights.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) frozen_stamp: Option<u64>,
    /// The first replica lists them for all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) frozen_files: Vec<Checksum>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Described {
    pub(super) path: String,
    pub(super) shape: Vec<usize>,
    pub(super) dtype: String,
    pub(super) updates: u64,
    pub(super) uses: u32,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) frozen: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Checksum {
    pub(super) bytes: u64,
    sha256: String,
}

/// Why a checkpoint cannot be used.
#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
pub(super) enum Flaw {
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("it has format version {0}, and this release reads up to {FORMAT_VERSION}: upgrade burn-ddp")]
    Newer(u64),
    /// It may well be whole, so it must not be passed over.
    #[error("{0}")]
    Unreadable(String),
}

impl Flaw {
    fn reading(name: &str, error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Damaged(format!("{name} is missing")),
            _ => Self::Unreadable(format!("could not read {name}: {error}")),
        }
    }
}

pub(super) fn file_name(rank: usize) -> String {
    format!("rank-{rank}.bpk")
}

pub(super) fn frozen_name(number: usize) -> String {
    format!("frozen-{number}.bpk")
}

impl Checksum {
    pub(super) fn of(file: &Path) -> io::Result<Self> {
        let mut hasher = Sha256::new();
        let bytes = io::copy(&mut io::BufReader::with_capacity(1 << 20, File::open(file)?), &mut hasher)?;
        Ok(Self { bytes, sha256: format!("{:x}", hasher.finalize()) })
    }
}

impl Manifest {
    pub(super) fn new(run: Run, files: Vec<Checksum>) -> Self {
        let sha256 =
            format!("{:x}", Sha256::digest(serde_json::to_vec(&(&run, &files)).expect("plain data")));
        Self { format_version: FORMAT_VERSION, run, files, sha256 }
    }

    /// What it says of each replica.
    pub(super) fn replicas(&self) -> Vec<&Run> {
        [&self.run].into_iter().chain(&self.run.others).collect()
    }

    /// The names and checksums of the files beside it.
    pub(super) fn all_files(&self) -> impl Iterator<Item = (String, &Checksum)> {
        let frozen = (0..).map(frozen_name).zip(&self.run.frozen_files);
        (0..).map(file_name).zip(&self.files).chain(frozen)
    }

    /// Refuses a program that saves other things.
    pub(crate) fn check_contents(&self, replicas: usize, extra_names: &[String]) -> Result<(), String> {
        let saved = self.replicas().len();
        if saved != replicas {
            return Err(format!("it holds {saved} replicas, but {replicas} were given"));
        }
        self.positions_of_extras(extra_names).map(drop)
    }

    /// Where each of the program's extras is stored.
    pub(super) fn positions_of_extras(&self, names: &[String]) -> Result<Vec<usize>, String> {
        let Run { extras: count, extra_names: saved, .. } = &self.run;
        let list = |names: &[String]| match names {
            [] => "none".into(),
            _ => names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", "),
        };
        let is_by_position = saved.is_empty() && *count > 0;
        let positions = if is_by_position {
            Some((0..names.len()).collect())
        } else {
            names.iter().map(|name| saved.iter().position(|saved| saved == name)).collect()
        };
        positions.filter(|_| names.len() == *count).ok_or_else(|| {
            let saved = if is_by_position { format!("{count} without names") } else { list(saved) };
            format!("it has other extras than this program: {saved} there, and {} here", list(names))
        })
    }

    pub(super) fn read(checkpoint: &Path) -> Result<Self, Flaw> {
        Self::parse(&Self::read_json(checkpoint)?)
    }

    pub(super) fn read_json(checkpoint: &Path) -> Result<Vec<u8>, Flaw> {
        std::fs::read(checkpoint.join(NAME)).map_err(|error| Flaw::reading(NAME, error))
    }

    pub(super) fn parse(json: &[u8]) -> Result<Self, Flaw> {
        #[derive(Deserialize)]
        struct Version {
            format_version: u64,
        }
        let damaged = |error| Flaw::Damaged(format!("{NAME} does not parse: {error}"));
        let Version { format_version } = serde_json::from_slice(json).map_err(damaged)?;
        if format_version > FORMAT_VERSION {
            return Err(Flaw::Newer(format_version));
        }
        let manifest: Self = serde_json::from_slice(json).map_err(damaged)?;
        if manifest.sha256 != Self::new(manifest.run.clone(), manifest.files.clone()).sha256 {
            return Err(Flaw::Damaged(format!("{NAME} does not match its checksum")));
        }
        Ok(manifest)
    }

    /// Checks every `stride`th file from `first`.
    pub(super) fn verify(&self, checkpoint: &Path, first: usize, stride: usize) -> Result<(), Flaw> {
        for (name, expected) in self.all_files().skip(first).step_by(stride) {
            if Checksum::of(&checkpoint.join(&name)).map_err(|error| Flaw::reading(&name, error))?
                != *expected
            {
                return Err(Flaw::Damaged(format!("{name} does not match its checksum")));
            }
        }
        Ok(())
    }
}

impl Run {
    /// Refuses another model. Which parameters are frozen may differ.
    pub(super) fn check_model(&self, catalog: &Catalog) -> Result<(), String> {
        let line = |path: &String, dtype: &str, shape: &[usize]| (path.clone(), format!("{dtype} {shape:?}"));
        let discrete = |list: &[(String, Vec<usize>)]| {
            list.iter().map(|(path, shape)| line(path, DType::I64.name(), shape)).collect::<Vec<_>>()
        };
        let saved = self.tensors.iter().map(|tensor| line(&tensor.path, &tensor.dtype, &tensor.shape));
        let built = catalog.entries.iter().map(|entry| line(&entry.path, entry.dtype.name(), &entry.shape));
        let (saved, built): (Vec<_>, Vec<_>) = (
            saved.chain(discrete(&self.discrete)).collect(),
            built.chain(discrete(&catalog.discrete)).collect(),
        );
        let difference = difference(&saved, &built, "in this model");
        difference.map_or(Ok(()), |difference| Err(format!("it is of another model: {difference}")))
    }

    /// What it says of each of the catalog's tensors, once the model is known to match.
    pub(super) fn in_order_of(&self, catalog: &Catalog) -> Vec<&Described> {
        let by_path: std::collections::HashMap<_, _> =
            self.tensors.iter().map(|tensor| (&tensor.path, tensor)).collect();
        catalog.entries.iter().map(|entry| by_path[&entry.path]).collect()
    }

    pub(super) fn order_in(&self, catalog: &Catalog) -> Option<Vec<usize>> {
        let index = |index: usize| (&catalog[index].path, index);
        let by_path: std::collections::HashMap<_, _> =
            catalog.with_role(Role::Trainable).map(index).collect();
        Some(self.arrival_order.as_ref()?.iter().filter_map(|path| by_path.get(path).copied()).collect())
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    #[test]
    fn a_changed_manifest_is_refused_or_means_the_same() {
        let tensor = Described {
            path: "a.weight".into(),
            shape: vec![2, 3],
            dtype: "f32".into(),
            updates: 7,
            uses: 1,
            frozen: true,
        };
        let run = Run {
            step: 7,
            seed: u64::MAX,
            noise: NoiseMeter::new(0.98),
            arrival_order: Some(vec![tensor.path.clone()]),
            tensors: vec![tensor],
            discrete: Vec::new(),
            extras: 2,
            extra_names: vec!["loader".into(), "schedule".into()],
            extended: false,
            others: Vec::new(),
            averaged: true,
            frozen_stamp: Some(3),
            frozen_files: vec![Checksum { bytes: 20, sha256: "11".into() }],
        };
        let manifest = Manifest::new(run, vec![Checksum { bytes: 10, sha256: "00".into() }]);
        let json = serde_json::to_vec_pretty(&manifest).unwrap();
        assert_eq!(Manifest::parse(&json).unwrap(), manifest);
        let mut rng = ChaCha8Rng::seed_from_u64(4);
        for _ in 0..3000 {
            let mut changed = json.clone();
            let at = rng.random_range(0..json.len());
            match rng.random_range(0..4) {
                0 => changed.truncate(at),
                1 => drop(changed.remove(at)),
                2 => changed.insert(at, rng.random_range(b'0'..=b'9')),
                _ => changed[at] = rng.random(),
            }
            assert!(Manifest::parse(&changed).map_or(true, |parsed| parsed == manifest));
        }
    }
}
