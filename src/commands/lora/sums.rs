//! Which modules of some LoRAs add up to each module of a new one.

use std::collections::HashMap;
use std::ops::Range;

use super::{Made, factors};
use crate::adapters::{Change, Module, Product, Truncation};
use crate::autograd::Weight;
use crate::checkpoint::lora::{self, LoraFile, Namer, Published};
use crate::config::Naming;
use crate::error::{Error, Result};
use crate::families::{Architecture, Models};

pub struct Source {
    pub lora: LoraFile,
    pub published: Published,
    pub strength: f32,
}

/// A module of the result.
#[derive(Clone)]
pub struct Sum {
    pub layers: Vec<Weight>,
    terms: Vec<Term>,
}

/// Some rows of one source's module, and the row of the sum at which they start.
#[derive(Clone)]
pub struct Term {
    pub source: usize,
    pub module: usize,
    rows: Range<usize>,
    start: usize,
}

/// A sum for each layer, or for fused layers where all the sources fuse them alike.
pub fn as_given(sources: &[Source]) -> Result<Vec<Sum>> {
    let modules = sources.iter().flat_map(|source| &source.lora.adapters.modules);
    let groups = modules.map(|module| module.layers.clone());
    let agrees = |sum: &Sum| sum.whole_terms(sources).count() == sum.terms.len();
    Ok(joined(by_layer(sources)?, groups, agrees))
}

/// The same with every layer fused as in the original files, if the family's LoRAs have those
/// names and the sources leave no part of such a layer out. That adds up the ranks of its parts.
pub fn as_original(sources: &[Source], architecture: &Architecture) -> Result<Option<Vec<Sum>>> {
    let mut groups = HashMap::<String, Vec<Weight>>::new();
    for layer in Models::new(architecture).denoiser.weights().filter(|weight| weight.is_adaptable())
    {
        let [_, (original, _)] = lora::paths(architecture, layer);
        groups.entry(original).or_default().push(layer.clone());
    }
    let sums = joined(by_layer(sources)?, groups.into_values(), |_| true);
    Ok(namer(architecture, Naming::Auto, &sums).has_original_paths().then_some(sums))
}

pub fn namer<'a>(architecture: &'a Architecture, naming: Naming, sums: &[Sum]) -> Namer<'a> {
    Namer::new(architecture, naming, sums.iter().map(|sum| &sum.layers[..]))
}

/// Makes one sum of those of each group's layers, if they all have one and the result `is_wanted`.
fn joined(
    sums: Vec<Sum>,
    groups: impl Iterator<Item = Vec<Weight>>,
    is_wanted: impl Fn(&Sum) -> bool,
) -> Vec<Sum> {
    let key = |layer: &Weight| (layer.part, layer.name.clone());
    let places = HashMap::<_, _>::from_iter(sums.iter().map(|sum| key(&sum.layers[0])).zip(0..));
    let mut sums = Vec::from_iter(sums.into_iter().map(Some));
    for group in groups.filter(|group| group.len() > 1) {
        let place = |layer: &Weight| {
            places.get(&key(layer)).copied().filter(|place: &usize| sums[*place].is_some())
        };
        let Some(places) = group.iter().map(place).collect::<Option<Vec<_>>>() else { continue };
        let mut parts = places.iter().filter_map(|place| sums[*place].clone());
        let mut whole = parts.next().expect("each has its sum");
        parts.for_each(|part| whole.append(part));
        let inputs = whole.layers[0].form.inputs();
        if whole.layers.iter().all(|layer| layer.form.inputs() == inputs) && is_wanted(&whole) {
            places.iter().for_each(|place| sums[*place] = None);
            sums[places[0]] = Some(whole);
        }
    }
    sums.into_iter().flatten().collect()
}

fn by_layer(sources: &[Source]) -> Result<Vec<Sum>> {
    let mut sums = Vec::<Sum>::new();
    let mut places = HashMap::new();
    for (source, Source { lora, published, .. }) in sources.iter().enumerate() {
        for (module, Module { layers, .. }) in lora.adapters.modules.iter().enumerate() {
            let mut start = 0;
            for layer in layers {
                let place = *places.entry((layer.part, &layer.name)).or_insert(sums.len());
                if place == sums.len() {
                    sums.push(Sum { layers: vec![layer.clone()], terms: Vec::new() });
                }
                let Sum { layers: known, terms } = &mut sums[place];
                let sides =
                    |layer: &Weight| [layer.form.outputs(), layer.form.inputs(), layer.form.taps()];
                if sides(&known[0]) != sides(layer) {
                    return Err(Error::input(
                        format!(
                            "`{}` and `{}` are for {} models of different sizes",
                            sources[terms[0].source].lora.path().display(),
                            lora.path().display(),
                            published.architecture.preset.name
                        ),
                        "merge only LoRAs for one model",
                    ));
                }
                terms.push(Term {
                    source,
                    module,
                    rows: start..start + layer.form.outputs(),
                    start: 0,
                });
                start += layer.form.outputs();
            }
        }
    }
    Ok(sums)
}

impl Term {
    pub fn module<'a>(&self, sources: &'a [Source]) -> &'a Module {
        &sources[self.source].lora.adapters.modules[self.module]
    }
}

impl Sum {
    /// Those whose modules have just its layers.
    pub fn whole_terms<'a>(&'a self, sources: &'a [Source]) -> impl Iterator<Item = &'a Term> {
        self.terms.iter().filter(|term| term.module(sources).layers == self.layers)
    }

    pub fn work_bytes(&self, sources: &[Source]) -> usize {
        self.layers.len()
            * self.terms.iter().map(|term| term.module(sources).work_bytes()).sum::<usize>()
    }

    /// The name that a source has for it, or for its first layer.
    pub fn name<'a>(&self, sources: &'a [Source]) -> &'a str {
        sources[self.terms[0].source].lora.name(self.terms[0].module)
    }

    /// Adds the rows of a layer that is fused with its own.
    fn append(&mut self, other: Self) {
        let start: usize = self.layers.iter().map(|layer| layer.form.outputs()).sum();
        self.layers.extend(other.layers);
        for term in other.terms {
            let leads_to_it = |own: &&mut Term| {
                (own.source, own.module, own.rows.end, own.start + own.rows.len())
                    == (term.source, term.module, term.rows.start, start)
            };
            match self.terms.iter_mut().find(leads_to_it) {
                Some(own) => own.rows.end = term.rows.end,
                None => self.terms.push(Term { start, ..term }),
            }
        }
    }

    pub fn make(&self, sources: &[Source], limits: Truncation, alpha: f32) -> Result<Made> {
        if self.layers[0].is_norm() {
            return self.of_norms(sources);
        }
        let product = |term: &Term| {
            let Source { lora, strength, .. } = &sources[term.source];
            let change = term.module(sources).change(&factors(lora, term.module)?);
            let rows = change
                .expect("only norms have none")
                .exact()
                .scaled_rows(term.rows.clone(), *strength);
            Ok(rows.within(term.start, self.layers.iter().map(|layer| layer.form.outputs()).sum()))
        };
        let products = self.terms.iter().map(product).collect::<Result<Vec<_>>>()?;
        let change = Change::Product(Product::sum(&products));
        let (product, kept) = match limits.rank.map(|_| change.truncated(limits)) {
            Some((product, kept)) => (product, Some(kept)),
            None => (change.exact(), None),
        };
        let (module, values) = Module::of_product(self.layers.clone(), product, alpha, None);
        Ok(Made { module, values, kept })
    }

    /// A module that changes the bias too is the longer.
    fn of_norms(&self, sources: &[Source]) -> Result<Made> {
        let modules = self.terms.iter().map(|term| term.module(sources));
        let module =
            modules.max_by_key(|module| module.range().len()).expect("it has a term").alone();
        let mut values = vec![0.0; module.range().len()];
        for term in &self.terms {
            let Source { lora, strength, .. } = &sources[term.source];
            values
                .iter_mut()
                .zip(factors(lora, term.module)?)
                .for_each(|(sum, value)| *sum += strength * value);
        }
        Ok(Made { module, values, kept: None })
    }
}
