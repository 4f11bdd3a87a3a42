//! The sum of several LoRAs, as one LoRA.

use super::output::{NewLora, inherited};
use super::sums::{self, Source, Sum};
use super::{Listener, Output, check_limits};
use crate::adapters::Truncation;
use crate::checkpoint::lora::private::{self, Metadata, TRIGGER};
use crate::checkpoint::lora::{self, LoraFile, alphas};
use crate::config::{BaseLora, Naming};
use crate::error::{Error, Result};
use crate::families::Architecture;

const MERGED_FROM: &str = "modelspec.merged_from";
const ADD_MODEL: &str = "add --model, to merge into a checkpoint";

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
    let opened = loras.iter().map(|lora| Source::open(lora, rank, listener));
    let mut sources = opened.collect::<Result<Vec<_>>>()?;
    let main = agree_on_model(&mut sources, listener)?;
    let main = &sources[main];

    let architecture = &main.published.architecture;
    let (sums, naming, lenders) = layout(&sources, architecture)?;
    let namer = sums::namer(architecture, naming, &sums);
    let alpha =
        rank.unwrap_or(sources.iter().map(|source| source.lora.adapters.max_rank()).sum()) as f32;
    let dtype = output.dtype(lora::common_dtype(sources.iter().map(|source| source.lora.dtype())));
    let mut result = NewLora::new(output, listener)?;
    listener.in_batches(
        "merging",
        &sums,
        |sum| sum.work_bytes(&sources),
        |sum| sum.make(&sources, limits, alpha),
        |sum, made| {
            let lent = sum.whole_terms(&sources).find(|term| lenders.contains(&term.source));
            let tensors = match lent {
                Some(term) => sources[term.source].lora.in_place_of(
                    term.module,
                    &made.module,
                    &made.values,
                    dtype,
                ),
                None => namer.tensors(&made.module, &made.values, dtype),
            };
            result.add(sum.name(&sources), &made, tensors)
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

/// Refuses LoRAs for different models, and returns the place of the one that says most of theirs.
fn agree_on_model(sources: &mut [Source], listener: Listener) -> Result<usize> {
    let told = || sources.iter().position(|source| source.published.is_certain);
    let main = sources.iter().position(Source::names_its_model).or_else(told).unwrap_or(0);
    let preset = sources[main].published.architecture.preset;
    for place in 0..sources.len() {
        let Err(refusal) = sources[place].check_beside(&sources[main]) else { continue };
        // Some families have the layers of another, and only metadata tells their LoRAs apart.
        let is_in_doubt = sources[main].names_its_model()
            && !sources[place].names_its_model()
            && sources[place].published.architecture.family().name != preset.family.name;
        if !is_in_doubt {
            return Err(refusal);
        }
        let path = sources[place].lora.path().to_owned();
        (sources[place].lora, sources[place].published) = LoraFile::open_as(&path, Some(preset))?;
        if sources[place].published.unknown.is_some() || sums::as_given(sources).is_err() {
            return Err(refusal);
        }
        listener.notice(format!(
            "`{}` does not name its model, and is taken to be for {}",
            path.display(),
            preset.name
        ));
    }
    Ok(main)
}

/// The result's modules, and the naming of those that take no keys from the sources that are listed.
fn layout(
    sources: &[Source],
    architecture: &Architecture,
) -> Result<(Vec<Sum>, Naming, Vec<usize>)> {
    let sums = sums::as_given(sources)?;
    let lenders = key_lenders(sources, &sums);
    if sources.iter().all(Source::has_diffusers_naming) {
        return Ok((sums, Naming::Diffusers, lenders));
    }
    if !lenders.is_empty() || !architecture.preset.kohya_has_original_keys {
        return Ok((sums, Naming::Auto, lenders));
    }
    // diffusers misreads most of the layers that are named apart in kohya's way.
    Ok(match sums::as_original(sources, architecture)? {
        Some(fused) => (fused, Naming::Auto, lenders),
        None => (sums, Naming::Diffusers, lenders),
    })
}

/// The sources whose keys the result takes. One that has every module lends them all, so that its
/// tools load the result too. The layers of a model that is not as published have no other names.
fn key_lenders(sources: &[Source], sums: &[Sum]) -> Vec<usize> {
    if sources.iter().any(|source| source.published.unknown.is_some()) {
        return (0..sources.len()).collect();
    }
    let has_all = |place: &usize| {
        let lora = &sources[*place].lora;
        lora.adapters.is_lora()
            && !alphas::is_of_peft_folder(&lora.file)
            && sums.iter().all(|sum| sum.whole_terms(sources).any(|term| term.source == *place))
    };
    (0..sources.len()).find(has_all).into_iter().collect()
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
        if lora.adapters.has_magnitudes() {
            let cause =
                "is a DoRA, which rescales its model's own weights, so it cannot be summed alone";
            return Err(Error::file(&given.file, cause, ADD_MODEL));
        }
        if rank.is_none() && !lora.adapters.is_lora() {
            listener.notice(format!(
                "`{}` is a {}, which takes a high rank as a LoRA; --rank makes the result smaller",
                given.file.display(),
                lora.adapters.name()
            ));
        }
        lora.notices.iter().for_each(|notice| listener.notice(notice));
        Ok(Self { lora, published, strength: given.strength })
    }

    fn names_its_model(&self) -> bool {
        let keys = ["ss_base_model_version", "modelspec.architecture"];
        self.published.is_certain && keys.iter().any(|key| self.lora.file.metadata(key).is_some())
    }

    fn has_diffusers_naming(&self) -> bool {
        let preset = self.published.architecture.preset;
        let network = preset.component(self.lora.adapters.modules[0].part()).subfolder;
        self.lora.adapters.is_lora() && self.lora.name(0).starts_with(&format!("{network}."))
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
