//! One picture from a trained SinGAN, and the benchmark of its training step.

use std::path::{Path, PathBuf};

use super::bench::{Timing, time};
use crate::config::check_range;
use crate::data::picture;
use crate::error::{Error, Result, from_device};
use crate::event::Event;
use crate::hardware::Hardware;
use crate::host_buffer::HostBuffer;
use crate::models::Size;
use crate::session::{Placement, Request, Session};
use crate::singan::{
    self, Generators, MAX_SIDE, MIN_SIDE, Picture, Recipe, Scale, Trained, Trainer, Use, Workload,
};
use crate::train::optimizer::Optimizer;
use crate::{files, random};

pub struct Sample {
    pub file: PathBuf,
    pub out: PathBuf,
    pub size: Option<Size>,
    pub seed: u64,
    /// The first scale that draws. The coarser ones are the input's, or the trained picture's.
    pub from_scale: Option<usize>,
    pub input: Option<PathBuf>,
    pub hardware: Hardware,
}

pub fn sample(config: &Sample, report: &dyn Fn(Event)) -> Result {
    let Sample { file, out, input, hardware, .. } = config;
    Workload::check(hardware)?;
    files::check_writable(out, &Vec::from_iter(input.iter().chain([file]).map(PathBuf::as_path)))?;
    if files::extension(out) != "png" {
        return Err(Error::file(out, "is not the name of a PNG file", "end it in .png"));
    }
    for side in config.size.iter().flatten() {
        check_range("a side of --size", *side, MIN_SIDE..=MAX_SIDE)?;
    }
    let trained = Trained::read(file)?;
    let count = trained.scales();
    if count < trained.sizes.len() {
        report(Event::notice(format!(
            "only {count} of its {} scales are trained, so the picture lacks the finest detail; run its `singan train` command again to finish it",
            trained.sizes.len()
        )));
    }
    let own = trained.picture.size;
    let input = input.as_deref().map(|path| read_input(path, own, config.size)).transpose()?;
    let size = config.size.or(input.as_ref().map(|input| input.size)).unwrap_or(own);
    let first = first_scale(config, count, report)?;

    // Each scale keeps its share of the finest, so that textures keep their size.
    let stretched = |scale: &Size| {
        [0, 1]
            .map(|axis| (scale[axis] * size[axis] + own[axis] / 2) / own[axis])
            .map(|side| side.max(1))
    };
    let scales = Scale::all(&Vec::from_iter(trained.sizes[..count].iter().map(stretched)));
    let start = match first.checked_sub(1) {
        Some(coarser) => input.as_ref().unwrap_or(&trained.picture).resized(scales[coarser].size),
        None => Picture::grey([1; 2]),
    };
    let workload = Workload { scales: &scales, uses: &[Use::Draw] };
    let session = Session::open(workload.request(hardware, report), |_, _| ())?;
    let generators = Generators {
        session: &session,
        values: &trained.values,
        noise_levels: &trained.noise_levels,
        tick: &|| (),
    };
    let noise = |scale: usize| {
        report(Event::progress("drawing", scale - first, count - first));
        Some(Picture::noise(
            &mut random::generator(config.seed, "singan sample", &[scale]),
            scale,
            scales[scale].size,
        ))
    };
    let drawn = generators.draw(start, first..count, &noise).map_err(from_device)?;
    picture::write_png(out, &drawn.resized(size).to_image())?;
    report(Event::Saved { path: out.clone() });
    Ok(())
}

/// At `size`, or else shrunk as the trained picture was, to the longer of its `own` sides.
fn read_input(path: &Path, own: Size, size: Option<Size>) -> Result<Picture> {
    let unusable = |flaw| Error::file(path, flaw, "name one picture, such as a JPEG or a PNG");
    let image = picture::open(path).map_err(unusable)?;
    let whole = picture::size(&image);
    let size = size.unwrap_or(singan::fitted(whole, own[0].max(own[1])));
    Ok(Picture::of(&picture::fit(&image, size, size, [0; 2])))
}

/// Of `count` scales.
fn first_scale(config: &Sample, count: usize, report: &dyn Fn(Event)) -> Result<usize> {
    let Some(scale) = config.from_scale.or(config.input.is_none().then_some(0)) else {
        let middle = (count / 2).max(1);
        report(Event::notice(format!(
            "the input enters at scale {middle}; a coarser --from-scale changes it more, and a finer one less"
        )));
        return first_scale_of_input(config, middle, count);
    };
    check_range("--from-scale", scale, 0..=count - 1)?;
    if config.input.is_none() || scale > 0 {
        return Ok(scale);
    }
    report(Event::notice(
        "the coarsest scale draws from noise alone, so the input takes the place of its picture",
    ));
    first_scale_of_input(config, 1, count)
}

fn first_scale_of_input(config: &Sample, scale: usize, count: usize) -> Result<usize> {
    let cause = "has only its coarsest scale, which cannot take an input";
    (scale < count).then_some(scale).ok_or_else(|| {
        Error::file(&config.file, cause, "leave --input out, or train on a larger picture")
    })
}

/// Times a step at the finest scale of a square picture, whose coarser generators are untrained.
pub fn bench(pixels: usize, hardware: &Hardware, report: &dyn Fn(Event)) -> Result<Timing> {
    check_range("the size", pixels, MIN_SIDE..=MAX_SIDE)?;
    Workload::check(hardware)?;
    let scales = Scale::all(&singan::sizes([pixels; 2]));
    let workload = Workload { scales: &scales, uses: &Use::ALL };
    let recipe = Recipe { steps: 2000, seed: 0 };
    let announce = |_: &Request<_>, placement: &Placement| {
        let forecast = workload.forecast(placement, hardware, recipe.steps);
        forecast.description.into_iter().for_each(|line| report(Event::notice(line)));
    };
    let session = Session::open(workload.request(hardware, report), announce)?;

    let picture = Picture::noise(&mut random::generator(0, "bench", &[]), 1, [pixels; 2]);
    let mut optimizer =
        Optimizer::of(0, Recipe::lengths(&scales).map(|len| HostBuffer::from(vec![0.0; len])));
    let mut trainer = Trainer::new(&session, recipe, &picture, &mut optimizer, &|| ())?;
    for scale in 1..scales.len() {
        optimizer.step = scale * recipe.steps;
        trainer = Trainer::new(&session, recipe, &picture, &mut optimizer, &|| ())?;
    }
    time(&session, || trainer.step(&mut optimizer).map(drop))
}
