//! Which of a model's tensors a file has, under what names, and which way round.

use std::collections::HashMap;

use regex::Regex;

use super::{Contents, SafetensorsConfig};
use crate::params::{Catalog, note_file_name};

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
    /// Whether it is half of an adapter.
    pub(super) is_factor: bool,
    /// The key under Burn's own name for a PReLU's slope, which earlier releases wrote.
    earlier_key: Option<String>,
}

impl Item {
    pub(super) fn prefer_stored(&mut self, is_stored: impl Fn(&str) -> bool) {
        if let Some(key) = self.earlier_key.take().filter(|key| is_stored(key)) {
            self.key = key;
        }
    }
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

    /// All that the file could have, in the model's order, floats first.
    pub(super) fn items(&self, catalog: &Catalog) -> Result<Vec<Item>, String> {
        let contents = self.config.contents;
        if contents == Contents::Adapters && !catalog.has_adapters() {
            return Err("`contents` is Adapters, but the model has no LoRA adapter".into());
        }
        self.check_rules(catalog)?;
        let mut items = Vec::new();
        for (index, entry) in catalog.entries.iter().enumerate() {
            let (name, is_transposed) = self.convention(catalog, index);
            let mut item = self.item(Place::Float(index), name.clone(), &entry.shape, is_transposed);
            if item.key != name {
                note_file_name(entry.id, &item.key);
            }
            item.is_factor = catalog.adapted_by(index).is_some();
            item.earlier_key = entry.is_in("PRelu").then(|| self.key(entry.path.clone()));
            if !(item.is_factor && contents == Contents::Merged) {
                items.push((&entry.path, item));
            }
        }
        for (index, (path, shape)) in catalog.discrete.iter().enumerate() {
            items.push((path, self.item(Place::Discrete(index), path.clone(), shape, false)));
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

    /// A rule that matches nothing would leave names in the file that its reader does not expect.
    fn check_rules(&self, catalog: &Catalog) -> Result<(), String> {
        let floats = (0..catalog.len())
            .flat_map(|index| [self.convention(catalog, index).0, catalog[index].path.clone()]);
        let mut names: Vec<_> = floats.chain(catalog.discrete.iter().map(|(path, _)| path.clone())).collect();
        for (pattern, new) in &self.renames {
            if !names.iter().any(|name| pattern.is_match(name)) {
                return Err(format!(
                    "the rule `{pattern}` matches no name of the model, whose first is `{}`",
                    names[0]
                ));
            }
            names.iter_mut().for_each(|name| *name = pattern.replace(name, *new).into());
        }
        Ok(())
    }

    fn key(&self, name: String) -> String {
        self.renames.iter().fold(name, |name, (pattern, new)| pattern.replace(&name, *new).into())
    }

    fn item(&self, place: Place, name: String, shape: &[usize], is_transposed: bool) -> Item {
        let mut shape = shape.to_vec();
        if is_transposed {
            shape.reverse();
        }
        Item { place, key: self.key(name), shape, is_transposed, is_factor: false, earlier_key: None }
    }

    /// The name of a float tensor before the rename rules apply, and whether the file has it transposed.
    fn convention(&self, catalog: &Catalog, index: usize) -> (String, bool) {
        let entry = &catalog[index];
        let is_transposed = self.config.transposed_linear && entry.is_in("Linear") && entry.shape.len() == 2;
        match catalog.pytorch_path(index) {
            Some(name) if self.config.pytorch_names => (name, catalog.adapted_by(index).is_some()),
            _ => (entry.path.clone(), is_transposed),
        }
    }
}
