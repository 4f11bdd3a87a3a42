//! Draws many pictures, each as it would be drawn alone, with as few loads of a model as that allows.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;

use image::RgbImage;

use super::settings;
use crate::adapters::Adapters;
use crate::cancel;
use crate::checkpoint::lora::{self, Loaded};
use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::config::SampleConfig;
use crate::error::Result;
use crate::event::Event;
use crate::job::state::{self, trained};
use crate::planner::{Shape, Task, Workload};
use crate::sample::{self, Drawing, Series, references, syntax};
use crate::session::{Request, Session};

/// A finished picture, and what it was made from.
pub struct Drawn<'a> {
    /// The place of its config among those that were given.
    pub index: usize,
    pub picture: RgbImage,
    /// With the LoRAs of its prompt among its base LoRAs.
    pub config: &'a SampleConfig,
    pub drawing: &'a Drawing,
    pub checkpoint: &'a Checkpoint,
}

type Take<'a> = &'a mut dyn FnMut(Drawn) -> Result;
/// A config, after its index.
type Cell = (usize, SampleConfig);

/// Gives `take` the picture of each config, in any order. The first's hardware holds for all.
pub fn draw(configs: &[SampleConfig], report: &dyn Fn(Event), take: Take) -> Result {
    let said = RefCell::new(HashSet::new());
    let report = &|event| match &event {
        Event::Notice { message } if !said.borrow_mut().insert(message.clone()) => {}
        _ => report(event),
    };
    let checked = configs.iter().map(|config| settings::checked(config, report));
    let cells = Vec::from_iter(checked.collect::<Result<Vec<_>>>()?.into_iter().enumerate());
    let frozen = |(_, config): &Cell| {
        // A run's state may hold the model's own weights.
        let state = config
            .lora
            .clone()
            .filter(|path| lora::open(path).is_ok_and(|file| state::is_state(&file)));
        (config.model.clone(), config.model_options.clone(), config.base_loras.clone(), state)
    };
    groups(cells, frozen).into_iter().try_for_each(|cells| with_model(cells, report, take))
}

/// Those with equal keys together, in the order of their first.
fn groups<T, K: PartialEq>(items: Vec<T>, mut key_of: impl FnMut(&T) -> K) -> Vec<Vec<T>> {
    let mut groups = Vec::<(K, Vec<T>)>::new();
    for item in items {
        let key = key_of(&item);
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, group)) => group.push(item),
            None => groups.push((key, vec![item])),
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

/// Draws cells that share their frozen weights. A longer prompt may need longer inputs, which
/// would change the pictures of the shorter ones, so each length is drawn by itself.
fn with_model(cells: Vec<Cell>, report: &dyn Fn(Event), take: Take) -> Result {
    let first = cells[0].1.clone();
    let mut checkpoint = Checkpoint::open(&first.model, &first.model_options, report)?;
    checkpoint.refuse_depth()?;
    checkpoint.add_base_loras(&first.base_loras, false, report)?;
    checkpoint.base.are_drawn = true;
    let tokenizer = Tokenizer::of(&checkpoint, report)?;
    let fit = |checkpoint: &mut Checkpoint, config: &SampleConfig| {
        let count = |text: &String| tokenizer.count(&checkpoint.architecture, text);
        let longest = words(config).iter().map(count).max().unwrap_or(0);
        if config.model_options.max_tokens.is_none() {
            checkpoint.fit_prompt(longest);
        }
        checkpoint.architecture.networks.context_encoder().capacity()
    };
    for cells in groups(cells, |(_, config)| fit(&mut checkpoint, config)) {
        fit(&mut checkpoint, &cells[0].1);
        let texts = BTreeSet::from_iter(cells.iter().flat_map(|(_, config)| words(config)));
        tokenizer.report_cuts(&checkpoint.architecture, texts.iter().map(String::as_str), report);
        in_one_session(&checkpoint, &tokenizer, cells, report, take)?;
    }
    Ok(())
}

/// A config's texts, without the brackets of any weights.
fn words(config: &SampleConfig) -> Vec<String> {
    let bare = |text: &str| match config.prompt_syntax {
        true => syntax::weighted(text).into_iter().map(|(words, _)| words).collect(),
        false => text.into(),
    };
    settings::texts(config).map(bare).collect()
}

/// The cells of one LoRA at one strength.
struct Turn {
    adapters: Adapters,
    cells: Vec<Cell>,
    drawings: Vec<Drawing>,
}

fn in_one_session(
    checkpoint: &Checkpoint,
    tokenizer: &Tokenizer,
    cells: Vec<Cell>,
    report: &dyn Fn(Event),
    take: Take,
) -> Result {
    let architecture = &checkpoint.architecture;
    let by_lora = groups(cells, |(_, config)| config.lora.clone());
    // One LoRA's numbers stay in memory, and those of several are read when their turns come.
    let mut only = None;
    let is_only = by_lora.len() == 1;
    let mut turns = Vec::new();
    for cells in by_lora {
        let is_whole = cells.iter().all(|(_, config)| config.strength == 1.0);
        let loaded = read(&cells[0].1.lora, checkpoint, is_whole)?;
        loaded.notices.iter().for_each(|notice| report(Event::notice(notice)));
        for cells in groups(cells, |(_, config)| config.strength) {
            let drawings =
                cells.iter().map(|(_, config)| settings::drawing(config, architecture, report));
            let drawings = drawings.collect::<Result<_>>()?;
            turns.push(Turn {
                adapters: loaded.adapters.clone().at_strength(cells[0].1.strength),
                cells,
                drawings,
            });
        }
        only = is_only.then_some(loaded.values);
        cancel::check()?;
    }

    let layouts = groups(Vec::from_iter(&turns), |turn| state::layout(&turn.adapters));
    let layouts = Vec::from_iter(layouts.iter().map(|alike| &alike[0].adapters));
    let workload = workload(checkpoint, &turns, &layouts);
    let session =
        Session::open(Request::new(workload, &turns[0].cells[0].1.hardware, report), |_, _| ())?;

    let readers = Vec::from_iter(turns.iter().map(|turn| {
        || match &only {
            Some(values) => Ok(Cow::from(values)),
            None => Ok(read(&turn.cells[0].1.lora, checkpoint, false)?.values.into()),
        }
    }));
    let series = turns
        .iter()
        .zip(&readers)
        .map(|(Turn { adapters, drawings, .. }, values)| Series { adapters, values, drawings });
    let mut cells = turns.iter().flat_map(|turn| turn.cells.iter().zip(&turn.drawings));
    sample::draw_series(
        &session,
        tokenizer,
        &Vec::from_iter(series),
        &|| session.placement.heed_cancel(),
        &|done, total| report(Event::progress("drawing", done, total)),
        &mut |picture| {
            let ((index, config), drawing) = cells.next().expect("each picture has its cell");
            take(Drawn { index: *index, picture, config, drawing, checkpoint })
        },
    )
}

fn read(path: &Option<PathBuf>, checkpoint: &Checkpoint, may_be_full: bool) -> Result<Loaded> {
    path.as_ref().map_or(Ok(Loaded::default()), |path| trained::read(path, checkpoint, may_be_full))
}

fn workload<'a>(
    checkpoint: &'a Checkpoint,
    turns: &[Turn],
    layouts: &'a [&'a Adapters],
) -> Workload<'a> {
    let architecture = &checkpoint.architecture;
    let drawings = || turns.iter().flat_map(|turn| &turn.drawings);
    let shown = || drawings().flat_map(|drawing| &drawing.references);
    let sizes =
        Vec::from_iter(BTreeSet::from_iter(drawings().map(|drawing| Shape::from(drawing.size))));
    let tasks = [
        (Task::EncodeText, sizes[..1].to_vec()),
        (Task::EncodeImage, Shape::for_encoder(&[], shown().map(references::Fitted::size))),
        (Task::Denoise, Shape::for_denoiser(drawings().map(Drawing::shape))),
        (Task::Decode, sizes),
    ];
    // All the texts and latents wait for the next model. The plan has room for one picture's.
    let texts = turns.iter().enumerate().flat_map(|(number, turn)| {
        let encoder = turn.adapters.text_start().map(|_| number);
        turn.drawings.iter().map(move |drawing| (encoder, &drawing.prompt, &drawing.negative))
    });
    let texts = 2 * (HashSet::<_>::from_iter(texts).len() - 1) * architecture.context_len();
    let latents: usize = drawings().skip(1).map(|drawing| architecture.latents(drawing.size)).sum();
    let largest = layouts.iter().map(|layout| layout.len()).max().unwrap_or(0);
    Workload {
        tasks: tasks.into_iter().filter(|(_, shapes)| !shapes.is_empty()).collect(),
        other_adapters: &layouts[1..],
        held: 4 * (largest + texts + latents) as u64
            + references::memory_bytes(shown(), architecture),
        ..Workload::new(checkpoint, layouts[0], &[], &[])
    }
}
