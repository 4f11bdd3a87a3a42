//! Sorts the keys of an adapter's file into modules.

use std::collections::BTreeMap;

use super::parameter::{Parameter, Side};
use super::{Adapter, KINDS, UNSUPPORTED, Unsupported};

pub const ALPHA: &str = ".alpha";

/// One module's keys in a file.
#[derive(Default)]
pub struct ModuleKeys<'a> {
    /// By the name of each parameter.
    parameters: BTreeMap<&'static str, &'a str>,
    pub alpha: Option<&'a str>,
}

/// A file's keys. A module's name has underscores for dots, as kohya's names cannot be parsed.
#[derive(Default)]
pub struct Index<'a> {
    pub modules: BTreeMap<String, ModuleKeys<'a>>,
    /// The first key that is no part of any kind of adapter.
    pub unknown: Option<&'a str>,
    /// The first two keys that name one tensor.
    pub twins: Option<[&'a str; 2]>,
}

impl<'a> Index<'a> {
    pub fn of(keys: impl Iterator<Item = &'a str>) -> Self {
        let mut index = Self::default();
        for key in keys {
            let Some((name, parameter)) = parse(key) else {
                index.unknown.get_or_insert(key);
                continue;
            };
            let module = index.modules.entry(name).or_default();
            let earlier = match parameter {
                Some(parameter) => module.parameters.insert(parameter.name, key),
                None => module.alpha.replace(key),
            };
            index.twins = index.twins.or(earlier.map(|earlier| [earlier, key]));
        }
        index
    }
}

impl<'a> ModuleKeys<'a> {
    /// The first kind that has a place for the most of its tensors.
    pub fn kind(&self) -> &'static dyn Adapter {
        let placed = |kind: &&&dyn Adapter| {
            kind.parameters().iter().filter_map(|parameter| self.get(parameter)).count()
        };
        *KINDS.iter().rev().max_by_key(placed).expect("there are kinds")
    }

    pub fn get(&self, parameter: &Parameter) -> Option<&'a str> {
        self.parameters.get(parameter.name).copied()
    }

    /// The key of its first parameter on that side.
    pub fn on(&self, side: Side) -> Option<&'a str> {
        self.get(self.kind().parameters().iter().find(|parameter| parameter.side == side)?)
    }

    /// A key by which a message can point to the module.
    pub fn any(&self) -> Option<&'a str> {
        self.kind().parameters().iter().find_map(|parameter| self.get(parameter)).or(self.alpha)
    }
}

/// Whether a key is one of an adapter, supported or not.
pub fn is_of_an_adapter(key: &str) -> bool {
    let marks = UNSUPPORTED.iter().map(|kind| kind.mark).chain(["lora_", "lora."]);
    marks.into_iter().any(|mark| key.contains(mark))
        || parse(key).is_some_and(|(_, parameter)| parameter.is_some())
}

/// The kind of adapter that these keys are of, if it is one that is not supported.
pub fn unsupported<'a>(
    keys: impl Iterator<Item = &'a str> + Clone,
) -> Option<&'static Unsupported> {
    UNSUPPORTED.iter().find(|kind| keys.clone().any(|key| key.contains(kind.mark)))
}

/// A key's module, and its parameter or else `None` for its alpha.
fn parse(key: &str) -> Option<(String, Option<&'static Parameter>)> {
    let parameters = KINDS.iter().flat_map(|kind| kind.parameters());
    let endings = parameters.flat_map(|parameter| {
        parameter.endings.iter().map(move |ending| (*ending, Some(*parameter)))
    });
    let (module, parameter) = endings
        .chain([(ALPHA, None)])
        .find_map(|(ending, parameter)| Some((key.strip_suffix(ending)?, parameter)))?;
    // The oldest diffusers kept LoRAs in attention processors.
    let module = module.replace(".processor.to_out", ".to_out.0").replace(".processor.", ".");
    Some((module.replace('.', "_"), parameter))
}
