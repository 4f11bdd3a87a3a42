//! Sorts the keys of an adapter's file into modules.

use std::collections::BTreeMap;

use super::parameter::{LayerSize, Parameter, Side, Start, Taps};
use super::{Adapter, KINDS, NORMS, UNSUPPORTED, Unsupported, dora};
use crate::autograd::Structure;
use crate::config::DoraAxis;

pub const ALPHA: &str = ".alpha";
/// What the keys of textual inversions start with, where a file has them beside its adapter.
const EMBEDDINGS: [&str; 2] = ["bundle_emb.", "emb_params"];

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
    /// The keys of textual inversions.
    pub embeddings: Vec<&'a str>,
    /// The first key that is no part of any kind of adapter.
    pub unknown: Option<&'a str>,
    /// The first two keys that name one tensor.
    pub twins: Option<[&'a str; 2]>,
}

impl<'a> Index<'a> {
    pub fn of(keys: impl Iterator<Item = &'a str>) -> Self {
        let mut index = Self::default();
        for key in keys {
            if EMBEDDINGS.iter().any(|start| key.starts_with(start)) {
                index.embeddings.push(key);
                continue;
            }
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
    /// The kind that has a place for the most of its tensors. A change to a layer's bias, which
    /// some files have beside its factors, does not make it a norm's.
    pub fn kind(&self) -> &'static dyn Adapter {
        let fit = |kind: &&&dyn Adapter| {
            let parameters = kind.all_parameters();
            let placed = parameters.iter().filter_map(|parameter| self.get(parameter)).count();
            (placed > 0, kind.update().is_some(), placed)
        };
        *KINDS.iter().rev().max_by_key(fit).expect("there are kinds")
    }

    /// Its rank and its structure, if the `shape` of each key tells them.
    pub fn recognize<'s>(
        &self,
        shape: impl Fn(&str) -> Option<&'s [usize]>,
    ) -> Option<(usize, Structure)> {
        let (rank, structure) = self.kind().recognize(&|parameter| shape(self.get(parameter)?))?;
        let magnitudes = self.get(dora::magnitudes(DoraAxis::Input));
        let dora = magnitudes.and_then(|key| Some(dora::axis_in_file(key, shape(key)?)));
        (rank > 0).then_some((rank, Structure { dora, ..structure }))
    }

    /// Its rank, if it has all the factors of its structure, and each has an axis of that rank.
    pub fn agreed_rank<'s>(&self, shape: impl Fn(&str) -> Option<&'s [usize]>) -> Option<usize> {
        let (rank, structure) = self.recognize(&shape)?;
        let size = |rank| LayerSize { inputs: 1, outputs: 1, rank, structure };
        let agrees = |parameter: &&Parameter| {
            let Some(shape) = self.get(parameter).and_then(&shape) else { return false };
            let [at_rank, at_another] = [rank, rank ^ 1].map(|rank| (parameter.matrix)(size(rank)));
            (0..2).all(|axis| at_rank[axis] == at_another[axis] || shape.get(axis) == Some(&rank))
        };
        self.kind().parameters(structure).iter().all(agrees).then_some(rank)
    }

    /// The inputs of the linear layer that it adapts.
    pub fn inputs<'s>(&self, shape: impl Fn(&str) -> Option<&'s [usize]>) -> Option<usize> {
        self.sides(shape, 1).map(|[_, inputs]| inputs)
    }

    /// The outputs and the inputs of the layer that it adapts, whose kernel has so many `taps`.
    pub fn sides<'s>(
        &self,
        shape: impl Fn(&str) -> Option<&'s [usize]>,
        taps: usize,
    ) -> Option<[usize; 2]> {
        let (rank, structure) = self.recognize(&shape)?;
        let least = structure.kronecker.first.map(|side| side.max(1));
        let size = |[outputs, inputs]: [usize; 2]| LayerSize { inputs, outputs, rank, structure };
        // Some axis of some parameter grows with each side.
        let side = |which: usize| {
            let mut larger = least;
            larger[which] = least[which].checked_mul(2)?;
            self.kind().parameters(structure).into_iter().find_map(|parameter| {
                let [before, after] = [least, larger].map(|sides| (parameter.matrix)(size(sides)));
                let axis = (0..2).find(|axis| before[*axis] != after[*axis])?;
                let len = shape(self.get(parameter)?)?.get(axis)?;
                let is_flattened = parameter.taps == Taps::Flattened && axis == 1;
                (len / if is_flattened { taps } else { 1 }).checked_mul(least[which])
            })
        };
        Some([side(0)?, side(1).unwrap_or(1)]).filter(|sides| !sides.contains(&0))
    }

    /// The keys of the tensors that training starts at zero.
    pub fn zero_at_first(&self) -> impl Iterator<Item = &'a str> {
        let zeros = self.kind().all_parameters().into_iter();
        let zeros = zeros.filter(|parameter| parameter.start == Start::Zero);
        zeros.filter_map(|parameter| self.get(parameter))
    }

    /// The keys of its tensors, without its alpha.
    pub fn tensors(&self) -> impl Iterator<Item = &'a str> {
        self.parameters.values().copied()
    }

    pub fn get(&self, parameter: &Parameter) -> Option<&'a str> {
        self.parameters.get(parameter.name).copied()
    }

    /// The key of its first parameter on that side.
    pub fn on(&self, side: Side) -> Option<&'a str> {
        let parameters = self.kind().all_parameters().into_iter();
        parameters
            .filter(|parameter| parameter.side == side)
            .find_map(|parameter| self.get(parameter))
    }

    /// A key by which a message can point to the module.
    pub fn any(&self) -> Option<&'a str> {
        let first = self.kind().all_parameters().iter().find_map(|parameter| self.get(parameter));
        first.or(self.tensors().next()).or(self.alpha)
    }
}

/// Whether a key is one of an adapter, supported or not.
pub fn is_of_an_adapter(key: &str) -> bool {
    let marks = UNSUPPORTED.iter().map(|kind| kind.mark).chain(["lora_", "lora."]);
    marks.into_iter().any(|mark| key.contains(mark))
        || parse(key).is_some_and(|(_, parameter)| parameter.is_some())
}

/// Whether a key's tensor is simply added to a weight or to a bias.
pub fn is_difference(key: &str) -> bool {
    let parameter = parse(key).and_then(|(_, parameter)| parameter);
    parameter.is_some_and(|parameter| NORMS.all_parameters().contains(&parameter))
}

/// What a tensor's key has before its parameter's ending.
pub fn stem(key: &str) -> &str {
    split(key).map_or(key, |(stem, _)| stem)
}

/// The kind of adapter that these keys are of, if it is one that is not supported.
pub fn unsupported<'a>(
    keys: impl Iterator<Item = &'a str> + Clone,
) -> Option<&'static Unsupported> {
    UNSUPPORTED.iter().find(|kind| keys.clone().any(|key| key.contains(kind.mark)))
}

/// A key's module, and its parameter or else `None` for its alpha.
fn parse(key: &str) -> Option<(String, Option<&'static Parameter>)> {
    let (module, parameter) = split(key)?;
    // The oldest diffusers kept LoRAs in attention processors.
    let module = module.replace(".processor.to_out", ".to_out.0").replace(".processor.", ".");
    Some((module.replace('.', "_"), parameter))
}

fn split(key: &str) -> Option<(&str, Option<&'static Parameter>)> {
    let parameters = KINDS.iter().flat_map(|kind| kind.all_parameters());
    let endings = parameters.chain([dora::magnitudes(DoraAxis::Input)]).flat_map(|parameter| {
        parameter.endings.iter().map(move |ending| (*ending, Some(parameter)))
    });
    endings
        .chain([(ALPHA, None)])
        .find_map(|(ending, parameter)| Some((key.strip_suffix(ending)?, parameter)))
}
