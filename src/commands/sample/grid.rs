//! One sheet of pictures that differ in their saves, runs, strengths, prompts or seeds.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use super::parameters::{self, Parameters};
use super::runs::Run;
use super::sheet::{self, Sheet};
use crate::config::{BaseLora, SampleConfig};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;

const MAX_CELLS: usize = 1000;

/// What is compared. An empty list leaves each picture as the run, or else `sample`, would draw it.
pub struct Grid<'a> {
    /// Each run's result.
    pub runs: Vec<PathBuf>,
    /// These take the place of a run's saves.
    pub loras: Vec<BaseLora>,
    pub strengths: Vec<f32>,
    pub prompts: Vec<String>,
    pub seeds: Vec<u64>,
    pub out: PathBuf,
    /// Gives a picture the command's other settings.
    pub given: &'a dyn Fn(&mut SampleConfig),
}

/// One of the things that may vary. The first that does runs across the sheet, and the last down it.
struct Axis {
    name: &'static str,
    /// For each value, its label and its part of a file's name.
    values: Vec<(String, String)>,
}

/// A cell's place along each axis.
type Place = [usize; 5];
type Cell = (Place, SampleConfig);

pub fn run(grid: &Grid, report: &dyn Fn(Event)) -> Result {
    let (axes, cells) = lay_out(grid, report)?;
    let varying = Vec::from_iter((0..axes.len()).filter(|axis| axes[*axis].values.len() > 1));
    let folder = files::beside(&grid.out, "-cells");
    let (places, mut configs): (Vec<Place>, Vec<_>) = cells.into_iter().unzip();
    for (place, config) in places.iter().zip(&mut configs) {
        let parts =
            Vec::from_iter(varying.iter().map(|axis| axes[*axis].values[place[*axis]].1.as_str()));
        config.out = folder.join(format!(
            "{}.png",
            if parts.is_empty() { "cell".into() } else { parts.join("_") }
        ));
        super::check_out(&grid.out, config)?;
    }
    let existed = folder.is_dir();
    fs::create_dir_all(&folder).map_err(|error| Error::writing(&folder, error))?;
    let drawn = draw_cells(&configs, report);
    if !existed {
        // It goes only if nothing was drawn.
        fs::remove_dir(&folder).ok();
    }
    let parameters = drawn?;

    let labels = |axis: Option<usize>| {
        axis.map_or(vec![String::new()], |axis| {
            axes[axis].values.iter().map(|(label, _)| label.clone()).collect()
        })
    };
    let order = match varying[..] {
        [columns, blocks, rows] => [Some(blocks), Some(rows), Some(columns)],
        _ => [None, varying.get(1).copied(), varying.first().copied()],
    };
    let fixed =
        axes.iter().filter(|axis| axis.values.len() == 1).map(|axis| axis.values[0].0.as_str());
    let cell = |(place, config): (&Place, &SampleConfig)| {
        (order.map(|axis| axis.map_or(0, |axis| place[axis])), config.out.clone())
    };
    let sheet = Sheet {
        title: Vec::from_iter(fixed).join(", "),
        labels: order.map(labels),
        cells: places.iter().zip(&configs).map(cell).collect(),
    };
    super::write(
        &grid.out,
        &sheet::compose(&sheet, report)?,
        &format!("{parameters}, Script: X/Y/Z plot"),
        report,
    )
}

/// Writes each, and returns the parameters of the first.
fn draw_cells(configs: &[SampleConfig], report: &dyn Fn(Event)) -> Result<String> {
    configs.iter().try_for_each(|config| super::check_out(&config.out, config))?;
    let replaced = configs.iter().filter(|config| config.out.exists()).count();
    if replaced > 0 {
        let folder = files::folder(&configs[0].out).display();
        report(Event::notice(format!("{replaced} earlier cells in `{folder}` will be replaced")));
    }
    let mut parameters = Parameters::new(report);
    let mut first = String::new();
    super::draw(configs, report, &mut |drawn| {
        let text = parameters.of(&drawn)?;
        parameters::write_png(&drawn.config.out, &drawn.picture, &text)?;
        report(Event::Saved { path: drawn.config.out.clone() });
        if drawn.index == 0 {
            first = text;
        }
        Ok(())
    })?;
    Ok(first)
}

/// A run that lacks a step of another has no cells there.
fn lay_out(grid: &Grid, report: &dyn Fn(Event)) -> Result<([Axis; 5], Vec<Cell>)> {
    let runs = grid.runs.iter().map(|out| Run::open(out)).collect::<Result<Vec<_>>>()?;
    if runs.len() > 1 && !grid.loras.is_empty() {
        return Err(Error::input(
            "--lora takes the place of one run's saves, and several runs are named",
            "name one run, or leave --lora out",
        ));
    }
    let saves = runs
        .iter()
        .filter(|_| grid.loras.is_empty())
        .map(Run::saves)
        .collect::<Result<Vec<_>>>()?;
    let steps =
        Vec::from_iter(BTreeSet::from_iter(saves.iter().flat_map(|saves| saves.keys().copied())));
    let pictures = match runs.first() {
        Some(run) => run.pictures(&grid.prompts, grid.given, report)?,
        None => grid.prompts.iter().map(|prompt| plain(prompt)).collect(),
    };

    let lora_label = |(name, lora): (String, &BaseLora)| match lora.strength {
        1.0 => name,
        strength => format!("{name}:{strength}"),
    };
    let lora_names = names(grid.loras.iter().map(|lora| &lora.file));
    let axes = [
        match grid.loras.is_empty() {
            true => Axis::of_numbers("step", &steps),
            false => Axis::of_texts("LoRA", lora_names.zip(&grid.loras).map(lora_label)),
        },
        Axis::of_numbers("strength", &grid.strengths),
        Axis::of_texts("run", names(grid.runs.iter())),
        Axis::of_numbers("seed", &grid.seeds),
        Axis::of_texts("prompt", pictures.iter().map(|picture| picture.prompt.clone())),
    ];
    let cell = |place @ [save, strength, run, seed, prompt]: Place| {
        let mut config = pictures[prompt].clone();
        match runs.get(run) {
            Some(run) => run.lend_model(&mut config, grid.given),
            None => (grid.given)(&mut config),
        }
        config.seed = grid.seeds.get(seed).copied().unwrap_or(config.seed);
        config.strength = grid.strengths.get(strength).copied().unwrap_or(config.strength);
        if let Some(lora) = grid.loras.get(save) {
            config.lora = Some(lora.file.clone());
            config.strength *= lora.strength;
        } else if let Some(saves) = saves.get(run) {
            let path = saves.get(&steps[save])?.clone();
            match runs[run].is_full() {
                true => config.model = path,
                false => config.lora = Some(path),
            }
        }
        Some((place, config))
    };
    let cells = places(&axes)?.filter_map(cell).collect();
    Ok((axes, cells))
}

/// Files' names, or their paths if names would not tell them apart.
fn names<'a>(paths: impl Iterator<Item = &'a PathBuf> + Clone) -> impl Iterator<Item = String> {
    let distinct = BTreeSet::from_iter(paths.clone().map(|path| parameters::name(path))).len();
    let are_told_apart = distinct == BTreeSet::from_iter(paths.clone()).len();
    paths.map(
        move |path| {
            if are_told_apart { parameters::name(path) } else { path.display().to_string() }
        },
    )
}

/// A picture as `sample` draws it.
pub fn plain(prompt: &str) -> SampleConfig {
    SampleConfig { prefers_model_steps: true, ..SampleConfig::new("", prompt, "") }
}

/// Every place, unless there are too many for a sheet.
fn places(axes: &[Axis; 5]) -> Result<impl Iterator<Item = Place> + use<>> {
    let varying = Vec::from_iter(
        axes.iter()
            .filter(|axis| axis.values.len() > 1)
            .map(|axis| format!("{} {}s", axis.values.len(), axis.name)),
    );
    let lens = axes.each_ref().map(|axis| axis.values.len().max(1));
    let count = lens.iter().fold(1usize, |count, len| count.saturating_mul(*len));
    let limit = match () {
        () if varying.len() > 3 => "three things that vary".into(),
        () if count > MAX_CELLS => format!("{MAX_CELLS} cells"),
        () => String::new(),
    };
    if !limit.is_empty() {
        return Err(Error::input(
            format!("a grid has at most {limit}, and this one has {}", varying.join(" by ")),
            "give fewer; --lora takes the place of a run's saves, and --prompt of its prompts",
        ));
    }
    for axis in axes {
        if BTreeSet::from_iter(axis.values.iter().map(|(_, name)| name)).len() < axis.values.len() {
            return Err(Error::input(format!("a {} is given twice", axis.name), "give each once"));
        }
    }
    Ok((0..count).map(move |mut number| {
        lens.map(|len| {
            let place = number % len;
            number /= len;
            place
        })
    }))
}

impl Axis {
    fn of_numbers(name: &'static str, numbers: &[impl ToString]) -> Self {
        let value = |number: String| (format!("{name} {number}"), format!("{name}{number}"));
        Self { name, values: numbers.iter().map(ToString::to_string).map(value).collect() }
    }

    /// A text may be no file's name, so there it goes by its number.
    fn of_texts(name: &'static str, texts: impl Iterator<Item = String>) -> Self {
        let value =
            |(text, number): (String, usize)| (text, format!("{}{number}", name.to_lowercase()));
        Self { name, values: texts.zip(1..).map(value).collect() }
    }
}
