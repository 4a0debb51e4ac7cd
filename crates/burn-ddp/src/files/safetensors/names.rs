//! Which of a model's tensors a file has, under what names, and which way round.

use std::collections::HashMap;

use regex::Regex;

use super::{Contents, SafetensorsConfig};
use crate::params::Catalog;

/// A position in the catalog.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Place {
    Float(usize),
    Discrete(usize),
}

/// One of the model's tensors, as the file has it.
#[derive(Debug)]
pub(super) struct Item {
    pub(super) place: Place,
    pub(super) key: String,
    pub(super) shape: Vec<usize>,
    pub(super) is_transposed: bool,
}

pub(super) struct Naming<'a> {
    config: &'a SafetensorsConfig,
    renames: Vec<(Regex, &'a str)>,
    ignored: Vec<Regex>,
}

impl<'a> Naming<'a> {
    pub(super) fn new(config: &'a SafetensorsConfig) -> Result<Self, String> {
        let compile = |pattern: &String| {
            Regex::new(pattern).map_err(|error| format!("`{pattern}` is not a regular expression: {error}"))
        };
        let rule =
            |(pattern, replacement): &'a (String, String)| Ok((compile(pattern)?, replacement.as_str()));
        let renames = config.renames.iter().map(rule).collect::<Result<_, String>>()?;
        Ok(Self { config, renames, ignored: config.ignored.iter().map(compile).collect::<Result<_, _>>()? })
    }

    pub(super) fn is_ignored(&self, key: &str) -> bool {
        self.ignored.iter().any(|pattern| pattern.is_match(key))
    }

    /// In the model's order, floats first.
    pub(super) fn items(&self, catalog: &Catalog) -> Result<Vec<Item>, String> {
        let contents = self.config.contents;
        let is_wanted = |is_factor: bool| match contents {
            Contents::Merged => !is_factor,
            Contents::Adapters => is_factor,
            Contents::Separate => true,
        };
        let mut items = Vec::new();
        for (index, entry) in catalog.entries.iter().enumerate() {
            if is_wanted(catalog.adapted_by(index).is_some()) {
                let (name, is_transposed) = self.convention(catalog, index);
                items.push((&entry.path, self.item(Place::Float(index), name, &entry.shape, is_transposed)));
            }
        }
        for (index, (path, shape)) in catalog.discrete.iter().enumerate().filter(|_| is_wanted(false)) {
            items.push((path, self.item(Place::Discrete(index), path.clone(), shape, false)));
        }
        if items.is_empty() {
            return Err("`contents` is Adapters, but the model has no LoRA adapter".into());
        }
        items.retain(|(_, item)| !self.is_ignored(&item.key));
        let mut paths = HashMap::new();
        for (path, Item { key, .. }) in &items {
            if let Some(other) = paths.insert(key, path) {
                return Err(format!("`{other}` and `{path}` would both be `{key}` in the file"));
            }
        }
        Ok(items.into_iter().map(|(_, item)| item).collect())
    }

    fn item(&self, place: Place, name: String, shape: &[usize], is_transposed: bool) -> Item {
        let key = self.renames.iter().fold(name, |name, (pattern, new)| pattern.replace(&name, *new).into());
        let mut shape = shape.to_vec();
        if is_transposed {
            shape.reverse();
        }
        Item { place, key, shape, is_transposed }
    }

    /// A float's name before the rules, and whether it is transposed.
    fn convention(&self, catalog: &Catalog, index: usize) -> (String, bool) {
        let entry = &catalog[index];
        let is_transposed = self.config.transposed_linear && entry.is_in("Linear") && entry.shape.len() == 2;
        let field_as = |path: &str, old: &str, new: &str| Some(format!("{}{new}", path.strip_suffix(old)?));
        let renamed = match catalog.adapted_by(index) {
            _ if !self.config.pytorch_names => None,
            Some(base) => {
                let letter = if index == base + 1 { 'A' } else { 'B' };
                let field = match catalog[base].is_in("Embedding") {
                    true => format!("lora_embedding_{letter}"),
                    false => format!("lora_{letter}.weight"),
                };
                field_as(&catalog[base].path, "weight", &field).map(|name| (name, true))
            }
            None if entry.container.ends_with("Norm") => {
                let name = field_as(&entry.path, "gamma", "weight").or(field_as(&entry.path, "beta", "bias"));
                name.map(|name| (name, false))
            }
            None => None,
        };
        renamed.unwrap_or_else(|| (entry.path.clone(), is_transposed))
    }
}
