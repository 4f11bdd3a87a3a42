//! Writes a caption beside each picture that has none.

mod files;
mod wording;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use image::RgbImage;
use serde::Serialize;

use self::files::{Captions, OLD, Wanted};
use super::data::relative_name;
use crate::cancel;
use crate::checkpoint::hub::Hub;
use crate::config::check_range;
use crate::data::{Tally, caption, picture};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::event::Event;
use crate::hardware::{Hardware, Precision};
use crate::planner::{Task, VisionWorkload, Writing};
use crate::session::{Placement, Request, Session};
use crate::vision::{Kind, SmolVlm, Source, Tagger, Thresholds, Tiling};

/// The most pictures whose sentences are written together.
const BATCH: usize = 8;
const GO_ON: &str = "run the same command again to go on";
const MAX_TEXT_BYTES: usize = 4096;
const DEFAULT_TILES: usize = 1;
const DEFAULT_MAX_TOKENS: usize = 100;
const DEFAULT_THRESHOLDS: Thresholds = Thresholds { general: 0.35, character: 0.75 };

/// A setting that is `None` takes its default. Each is for one kind of model.
#[derive(Clone, Debug)]
pub struct Captioning {
    pub folder: PathBuf,
    pub model: Option<PathBuf>,
    pub wants_tags: bool,
    pub trigger: Option<String>,
    pub overwrites: bool,
    pub prompt: Option<String>,
    /// Along a picture's longer side.
    pub tiles: Option<usize>,
    pub max_tokens: Option<usize>,
    pub threshold: Option<f32>,
    pub character_threshold: Option<f32>,
    pub hardware: Hardware,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Row {
    Caption {
        /// The picture, within the folder.
        file: String,
        caption: String,
        #[serde(flatten)]
        answer: Answer,
    },
    Done {
        /// The pictures that were given a caption, and those that had one.
        written: usize,
        kept: usize,
    },
}

/// What the model gave.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Tokens(Vec<u32>),
    Tags(Vec<(String, f32)>),
}

pub fn run(config: &Captioning, show: &dyn Fn(Row), report: &dyn Fn(Event)) -> Result {
    config.check(report)?;
    let hardware = Hardware { precision: Precision::F32, ..config.hardware.clone() };
    let config = &Captioning { hardware, ..config.clone() };
    let recipe = format!(
        "{:?}",
        Captioning { folder: PathBuf::new(), hardware: Hardware::default(), ..config.clone() }
    );
    let (captions, wanted) =
        Captions::find(&config.folder, config.overwrites.then_some(&*recipe), report)?;
    let mut work =
        Work { config, captions, total: wanted.len(), done: 0, written: 0, show, report };
    if !wanted.is_empty() {
        work.caption(&wanted).map_err(|error| match cancel::check() {
            Ok(()) => error,
            Err(_) => Error::new(
                ErrorKind::Interrupted,
                format!("interrupted after {} of {} pictures", work.done, work.total),
                match config.overwrites {
                    true => format!("{GO_ON}; the replaced captions are under `{OLD}`"),
                    false => GO_ON.into(),
                },
            ),
        })?;
    }
    let kept = work.captions.finish(report)?;
    show(Row::Done { written: work.written, kept });
    Ok(())
}

impl Captioning {
    fn check(&self, report: &dyn Fn(Event)) -> Result {
        check_range("--tiles", self.tiles.unwrap_or(1), 1..=4)?;
        check_range("--max-tokens", self.max_tokens.unwrap_or(1), 1..=1024)?;
        check_range("--threshold", self.threshold.unwrap_or(0.0), 0.0..=1.0)?;
        check_range("--character-threshold", self.character_threshold.unwrap_or(0.0), 0.0..=1.0)?;
        for (flag, text) in [("--prompt", &self.prompt), ("--trigger", &self.trigger)] {
            let bytes = text.as_ref().map_or(1, |text| text.trim().len());
            check_range(&format!("the length of {flag}"), bytes, 1..=MAX_TEXT_BYTES)?;
        }
        if !matches!(self.hardware.precision, Precision::Auto | Precision::F32) {
            report(Event::notice("--precision has no effect, as captions are computed in f32"));
        }
        self.kinds().map(drop)
    }

    /// The kinds of model that its settings allow. The first is the default.
    fn kinds(&self) -> Result<&'static [Kind]> {
        let for_sentences = self.prompt.is_some() || self.tiles.or(self.max_tokens).is_some();
        let for_tags = self.wants_tags || self.threshold.or(self.character_threshold).is_some();
        match (for_sentences, for_tags) {
            (true, true) => Err(Error::input(
                "--prompt, --tiles and --max-tokens are for sentences, and --tags and the thresholds for tags",
                "give only the flags of one kind",
            )),
            (true, false) => Ok(&[Kind::SmolVlm]),
            (false, true) => Ok(&[Kind::Tagger]),
            (false, false) => Ok(&[Kind::SmolVlm, Kind::Tagger]),
        }
    }
}

struct Work<'a> {
    config: &'a Captioning,
    captions: Captions,
    /// The pictures to do, those that are over, and those of them that got a caption.
    total: usize,
    done: usize,
    written: usize,
    show: &'a dyn Fn(Row),
    report: &'a dyn Fn(Event),
}

impl<'a> Work<'a> {
    fn caption(&mut self, wanted: &[Wanted]) -> Result {
        let kinds = self.config.kinds()?;
        let name = self.config.model.as_deref().unwrap_or(kinds[0].default_id().as_ref());
        let source = Source::open(name, kinds, &Hub::from_environment(), self.report)?;
        let largest = wanted.iter().map(|wanted| wanted.item.loading_bytes()).max().unwrap_or(0);
        match source.kind {
            Kind::SmolVlm => self.write_sentences(name, &SmolVlm::open(&source)?, wanted, largest),
            _ => self.write_tags(name, &Tagger::open(&source)?, wanted, largest),
        }
    }

    fn write_sentences(
        &mut self,
        name: &Path,
        model: &SmolVlm,
        wanted: &[Wanted],
        largest: u64,
    ) -> Result {
        let question = wording::question(self.config.prompt.as_deref());
        model.check_question(question)?;
        let along = self.config.tiles.unwrap_or(DEFAULT_TILES);
        let max_tokens = self.config.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        // Pictures of one tiling have one prompt, so a batch of them needs no padding.
        let mut alike = BTreeMap::<Tiling, Vec<&Wanted>>::new();
        for wanted in wanted {
            alike.entry(model.tiling(wanted.item.size, along)).or_default().push(wanted);
        }
        let prompts = Vec::from_iter(alike.keys().map(|tiling| model.prompt(*tiling, question)));
        let batch = alike.values().map(Vec::len).max().unwrap_or(1).next_power_of_two().min(BATCH);
        let lengths = Vec::from_iter(BTreeSet::from_iter(prompts.iter().map(Vec::len)));
        let [pixels, tokens] = model.picture_bytes(along);
        let session = self.open(
            name,
            VisionWorkload {
                encoder: &model.encoder,
                writing: Some(Writing {
                    decoder: &model.decoder,
                    prompts: lengths,
                    max_tokens,
                    batch,
                }),
                held: largest + pixels + batch as u64 * tokens,
            },
        )?;
        let placement = &session.placement;
        let tick = || placement.heed_cancel();
        let together = placement.phase(Task::Write).plan.micro_batch;

        let mut cut = Tally::default();
        for (pictures, prompt) in alike.values().zip(&prompts) {
            for group in pictures.chunks(batch) {
                let executor = placement.load(Task::See, &model.encoder.network, &tick);
                let (mut seen, mut owners) = (Vec::new(), Vec::new());
                for wanted in group {
                    let Some(picture) = self.read(wanted) else { continue };
                    seen.push(model.see(&executor, picture, along).map_err(from_device)?);
                    owners.push(*wanted);
                    (self.report)(Event::progress(
                        "looking at pictures",
                        self.done + seen.len(),
                        self.total,
                    ));
                }
                drop(executor);

                let executor = placement.load(Task::Write, &model.decoder.network, &tick);
                for (seen, owners) in seen.chunks(together).zip(owners.chunks(together)) {
                    let answers =
                        model.answer(&executor, prompt, seen, max_tokens).map_err(from_device)?;
                    for (wanted, answer) in owners.iter().zip(answers) {
                        cut.count_if(!answer.is_finished, &wanted.item.path);
                        let text =
                            wording::sentences(&model.text(&answer.tokens), answer.is_finished);
                        self.write(wanted, &text, Answer::Tokens(answer.tokens))?;
                    }
                }
            }
        }
        let what = format!("captions were cut to their whole sentences within {max_tokens} tokens");
        cut.report(&what, "; --max-tokens allows more", self.report);
        Ok(())
    }

    fn write_tags(
        &mut self,
        name: &Path,
        model: &Tagger,
        wanted: &[Wanted],
        largest: u64,
    ) -> Result {
        let thresholds = Thresholds {
            general: self.config.threshold.unwrap_or(DEFAULT_THRESHOLDS.general),
            character: self.config.character_threshold.unwrap_or(DEFAULT_THRESHOLDS.character),
        };
        let held = largest + Tagger::PICTURE_BYTES;
        let session =
            self.open(name, VisionWorkload { encoder: &model.encoder, writing: None, held })?;
        let tick = || session.placement.heed_cancel();
        let executor = session.placement.load(Task::See, &model.encoder.network, &tick);
        for wanted in wanted {
            let Some(picture) = self.read(wanted) else { continue };
            let probabilities = model.probabilities(&executor, picture).map_err(from_device)?;
            let tags = model.tags(&probabilities, thresholds);
            let text = Vec::from_iter(tags.iter().map(|(tag, _)| &**tag)).join(", ");
            self.write(wanted, &text, Answer::Tags(tags))?;
        }
        Ok(())
    }

    fn open<'w>(
        &self,
        name: &Path,
        workload: VisionWorkload<'w>,
    ) -> Result<Session<'w, VisionWorkload<'w>>>
    where
        'a: 'w,
    {
        let Self { config, total, report, .. } = *self;
        let announce = |_: &Request<_>, placement: &Placement| {
            let about = vec![
                format!("Model: {}.", name.display()),
                format!("Pictures to caption: {total}."),
            ];
            report(Event::Plan(placement.vision_forecast(&config.hardware, total, about)));
        };
        let session = Session::open(Request::new(workload, &config.hardware, report), announce)?;
        self.captions.begin(report)?;
        report(Event::progress("captioning", 0, total));
        Ok(session)
    }

    fn read(&mut self, wanted: &Wanted) -> Option<RgbImage> {
        let path = &wanted.item.path;
        let picture = picture::open(path).and_then(|picture| match picture::size(&picture) {
            size if size == wanted.item.size => Ok(picture),
            _ => Err("has changed since the command started".into()),
        });
        picture.inspect_err(|flaw| self.pass_over(path, flaw)).ok()
    }

    fn write(&mut self, wanted: &Wanted, text: &str, answer: Answer) -> Result {
        let path = &wanted.item.path;
        let trigger = wording::one_line(self.config.trigger.as_deref().unwrap_or_default());
        let caption = caption::with_trigger(&wording::one_line(text), &trigger);
        if caption.is_empty() {
            self.pass_over(path, "gets no words from the model");
        } else if self.captions.write(wanted, &caption)? {
            self.written += 1;
            (self.show)(Row::Caption {
                file: relative_name(path, &self.config.folder),
                caption,
                answer,
            });
            self.advance();
        } else {
            self.pass_over(path, "has a caption file that only --overwrite replaces");
        }
        Ok(())
    }

    fn pass_over(&mut self, picture: &Path, flaw: &str) {
        (self.report)(Event::notice(format!(
            "`{}` is left as it is, as it {flaw}",
            picture.display()
        )));
        self.advance();
    }

    fn advance(&mut self) {
        self.done += 1;
        (self.report)(Event::progress("captioning", self.done, self.total));
    }
}
