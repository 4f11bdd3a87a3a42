//! The sum of several LoRAs, as one LoRA.

use std::collections::HashMap;
use std::ops::Range;

use super::output::{NewLora, inherited};
use super::{Listener, Made, Output, check_limits};
use crate::adapters::{Change, LORA, Module, Product, Truncation};
use crate::autograd::Weight;
use crate::checkpoint::lora::private::{self, Metadata, TRIGGER};
use crate::checkpoint::lora::{self, LoraFile, Namer, Published, alphas};
use crate::config::{BaseLora, Naming};
use crate::error::{Error, Result};

const MERGED_FROM: &str = "modelspec.merged_from";
const ADD_MODEL: &str = "add --model, to merge into a checkpoint";

struct Source {
    lora: LoraFile,
    published: Published,
    strength: f32,
}

/// A module of the result.
struct Sum {
    layers: Vec<Weight>,
    terms: Vec<Term>,
}

/// Some rows of one source's module.
struct Term {
    source: usize,
    module: usize,
    rows: Range<usize>,
}

/// Sets each layer's factors side by side, so its rank is the sum of theirs, unless a `rank` is given.
pub fn merge(
    loras: &[BaseLora],
    rank: Option<usize>,
    output: &Output,
    listener: Listener,
) -> Result {
    let limits = Truncation { rank, keep: None };
    check_limits(limits)?;
    let loras = located(loras, listener)?;
    output.check(&Vec::from_iter(loras.iter().map(|lora| lora.file.as_path())))?;
    let sources =
        loras.iter().map(|lora| Source::open(lora, rank, listener)).collect::<Result<Vec<_>>>()?;
    let main = sources.iter().find(|source| source.published.is_certain).unwrap_or(&sources[0]);
    sources.iter().try_for_each(|source| source.check_beside(main))?;
    let sums = sums(&sources)?;

    let architecture = &main.published.architecture;
    let namer = Namer::new(architecture, Naming::Auto, sums.iter().map(|sum| &sum.layers[..]));
    // The layers of a model that is not as published have only the names that the files give them.
    let keeps_keys = sources.iter().any(|source| source.published.unknown.is_some());
    let dtype = output.dtype(lora::common_dtype(sources.iter().map(|source| source.lora.dtype())));
    let mut result = NewLora::new(output, listener)?;
    listener.in_batches(
        "merging",
        &sums,
        |sum| sum.terms.iter().map(|term| term.module(&sources).work_bytes()).sum(),
        |sum| sum.make(&sources, limits),
        |sum, made| {
            let first = &sum.terms[0];
            let lora = &sources[first.source].lora;
            let tensors = match keeps_keys && first.module(&sources).layers == sum.layers {
                true => lora.in_place_of(first.module, &made.module, &made.values, dtype),
                false => namer.tensors(&made.module, &made.values, dtype),
            };
            result.add(lora.name(first.module), &made, tensors)
        },
    )?;

    let mut metadata = inherited(&main.lora.file)?;
    metadata.retain(|key, _| private::is_technical(key));
    metadata.extend(output.fresh_metadata());
    metadata.extend(origin(&loras));
    let mut triggers =
        Vec::from_iter(sources.iter().filter_map(|source| source.lora.file.metadata(TRIGGER)));
    triggers.dedup();
    metadata.extend((!triggers.is_empty()).then(|| (TRIGGER.into(), triggers.join(", "))));
    result.write_described(metadata, architecture)
}

pub(super) fn located(loras: &[BaseLora], listener: Listener) -> Result<Vec<BaseLora>> {
    BaseLora::check_all(loras)?;
    let locate = |lora: &BaseLora| {
        Ok(BaseLora::new(lora::locate(&lora.file, listener.report)?, lora.strength))
    };
    loras.iter().map(locate).collect()
}

/// The entry that names each file and its strength.
pub(super) fn origin(loras: &[BaseLora]) -> Metadata {
    let describe = |BaseLora { file, strength }: &BaseLora| {
        format!("{}:{strength}", file.file_stem().unwrap_or_default().to_string_lossy())
    };
    [(MERGED_FROM.into(), Vec::from_iter(loras.iter().map(describe)).join(", "))].into()
}

impl Source {
    fn open(given: &BaseLora, rank: Option<usize>, listener: Listener) -> Result<Self> {
        let (lora, published) = LoraFile::open_alone(&given.file)?;
        let mut specs = lora.adapters.modules.iter().map(|module| &module.spec);
        if specs.clone().any(|spec| spec.structure.dora.is_some()) {
            let cause =
                "is a DoRA, which rescales its model's own weights, so it cannot be summed alone";
            return Err(Error::file(&given.file, cause, ADD_MODEL));
        }
        if rank.is_none()
            && specs.any(|spec| spec.kind.update().is_some() && spec.kind.name() != LORA.name())
        {
            listener.notice(format!(
                "`{}` is a {}, which takes a high rank as a LoRA; --rank makes the result smaller",
                given.file.display(),
                lora.adapters.name()
            ));
        }
        lora.notices.iter().for_each(|notice| listener.notice(notice));
        Ok(Self { lora, published, strength: given.strength })
    }

    /// Refuses it if it is for another model than `other`.
    fn check_beside(&self, other: &Self) -> Result {
        let both = [other, self];
        let [first, second] = both.map(|source| source.lora.path().display());
        let [theirs, ours] = both.map(|source| source.published.architecture.preset);
        let are_told = both.iter().all(|source| source.published.is_certain);
        if ours.name != theirs.name && (are_told || ours.family.name != theirs.family.name) {
            return Err(Error::input(
                format!(
                    "`{first}` is a LoRA for {}, and `{second}` is one for {}",
                    theirs.name, ours.name
                ),
                "merge only LoRAs for one model",
            ));
        }
        let spelling = |source: &Self| {
            (source.lora.name(0).contains('.'), alphas::is_of_peft_folder(&source.lora.file))
        };
        if let Some(key) = both.iter().find_map(|source| source.published.unknown.as_ref())
            && spelling(self) != spelling(other)
        {
            return Err(Error::input(
                format!(
                    "`{first}` and `{second}` name their layers differently, and no published model has that of `{key}`"
                ),
                "give both one naming with `lorakiln lora convert --model`, or add --model",
            ));
        }
        Ok(())
    }
}

/// A sum for each layer, or for fused layers if all their sources fuse them alike.
fn sums(sources: &[Source]) -> Result<Vec<Sum>> {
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
                terms.push(Term { source, module, rows: start..start + layer.form.outputs() });
                start += layer.form.outputs();
            }
        }
    }

    let fused_layers = |sum: &Sum| {
        let layers = &sum.terms[0].module(sources).layers;
        let of_layer = |layer: &Weight| &sums[places[&(layer.part, &layer.name)]].terms;
        let agree =
            layers.iter().flat_map(of_layer).all(|term| term.module(sources).layers == *layers);
        agree.then(|| layers.clone())
    };
    let fused = Vec::from_iter(sums.iter().map(fused_layers));
    let join = |(mut sum, fused): (Sum, Option<Vec<Weight>>)| {
        let Some(layers) = fused else { return Some(sum) };
        sum.terms.iter_mut().for_each(|term| term.rows = 0..term.module(sources).outputs());
        (layers[0] == sum.layers[0]).then_some(Sum { layers, ..sum })
    };
    Ok(sums.into_iter().zip(fused).filter_map(join).collect())
}

impl Term {
    fn module<'a>(&self, sources: &'a [Source]) -> &'a Module {
        &sources[self.source].lora.adapters.modules[self.module]
    }
}

impl Sum {
    fn make(&self, sources: &[Source], limits: Truncation) -> Result<Made> {
        if self.layers[0].is_norm() {
            return self.of_norms(sources);
        }
        let product = |term: &Term| {
            let Source { lora, strength, .. } = &sources[term.source];
            let change = term.module(sources).change(&lora.values(term.module)?);
            Ok(change
                .expect("only norms have none")
                .exact()
                .scaled_rows(term.rows.clone(), *strength))
        };
        let products = self.terms.iter().map(product).collect::<Result<Vec<_>>>()?;
        let change = Change::Product(Product::sum(&products));
        let (product, kept) = match limits.rank.map(|_| change.truncated(limits)) {
            Some((product, kept)) => (product, Some(kept)),
            None => (change.exact(), None),
        };
        let (module, values) = Module::of_product(self.layers.clone(), product, None);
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
                .zip(lora.values(term.module)?)
                .for_each(|(sum, value)| *sum += strength * value);
        }
        Ok(Made { module, values, kept: None })
    }
}
