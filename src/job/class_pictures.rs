//! DreamBooth's class pictures (Ruiz et al., 2023). The base model draws them, and they are kept
//! as files and trained on as regularization pictures.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::adapters::{Adapters, Trainable};
use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::config::{Pictures, TrainConfig};
use crate::data::{Item, picture};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::sample::{self, Drawing};
use crate::session::Session;

/// Pictures drawn for each loading of the models, and so the most that a failure loses.
const GROUP: usize = 8;

pub struct ClassPictures<'a> {
    pub config: &'a TrainConfig,
    pub checkpoint: &'a Checkpoint,
    pub resolution: usize,
    /// Their folder's place among the run's.
    pub folder: usize,
}

impl ClassPictures<'_> {
    /// Adds the class pictures, drawn or not, and repeats the others often enough to match them.
    pub fn add_to(&self, items: &mut Vec<Item>) {
        let Some(options) = self.config.class_folder() else { return };
        let prior = &self.config.prior;
        let seen: usize = items.iter().map(|item| item.repeats).sum();
        // Those that are held out later must not leave class pictures without a turn.
        let kept = (seen as f32 * (1.0 - self.config.held_out.fraction)) as usize;
        items.iter_mut().for_each(|item| item.repeats *= prior.pictures.div_ceil(kept.max(1)));

        let size = [self.resolution; 2];
        let models = &self.checkpoint.models;
        let model = self.checkpoint.digest(models.weights(), |_| 4096);
        for number in 0..prior.pictures {
            let count = number / prior.class_prompts.len();
            let prompts = &prior.class_prompts;
            let caption = prompts[number % prompts.len()].clone();
            let recipe = blake3::hash(format!("{model} {size:?} {caption}").as_bytes()).to_hex();
            items.push(Item {
                path: options.folder.join(format!("{}-{:04}.png", &recipe[..8], count + 1)),
                caption,
                folder: self.folder,
                repeats: 1,
                size,
                scaled: size,
                bucket: size,
                ..Item::default()
            });
        }
    }

    /// Each file that is still to be drawn. Its name decides its noise.
    pub fn missing(&self, items: &[Item]) -> Vec<(PathBuf, Drawing)> {
        let unread = items.iter().filter(|item| self.is_class(item) && item.digest == [0; 32]);
        let drawing = |item: &Item| {
            let name = blake3::hash(item.path.file_name().unwrap_or_default().as_encoded_bytes());
            let seed = u64::from_le_bytes(std::array::from_fn(|place| name.as_bytes()[place]));
            let drawing =
                Drawing::new(&self.checkpoint.architecture, &item.caption, item.bucket, seed);
            (item.path.clone(), drawing)
        };
        unread.filter(|item| !item.path.exists()).map(drawing).collect()
    }

    /// Draws the `missing` ones. Returns whether all were drawn before `wants_stop` held.
    pub fn draw(
        &self,
        missing: &[(PathBuf, Drawing)],
        session: &Session,
        tokenizer: &Tokenizer,
        tick: &dyn Fn(),
        wants_stop: &dyn Fn() -> bool,
    ) -> Result<bool> {
        let Some(Pictures { folder, .. }) = self.config.class_folder() else { return Ok(true) };
        fs::create_dir_all(&folder).map_err(|error| Error::writing(&folder, error))?;
        let report = session.request.report;
        let count = missing.len();
        report(Event::notice(format!(
            "drawing {count} class pictures into `{}`",
            folder.display()
        )));

        let no_lora = Trainable { adapters: &Adapters::default(), values: &[] };
        for (done, group) in (0..).step_by(GROUP).zip(missing.chunks(GROUP)) {
            if wants_stop() {
                return Ok(false);
            }
            let drawings: Vec<_> = group.iter().map(|(_, drawing)| drawing.clone()).collect();
            let progress = |step, steps| {
                report(Event::progress(
                    "drawing class pictures",
                    done + group.len() * step / steps,
                    count,
                ))
            };
            let drawn = sample::draw_with(session, tokenizer, no_lora, &drawings, tick, &progress)?;
            for ((path, _), drawn) in group.iter().zip(drawn) {
                picture::write_png(path, &drawn)?;
            }
        }
        Ok(true)
    }

    /// What `count` of them take on the disk.
    pub fn disk_bytes(&self, count: usize) -> usize {
        2 * self.resolution.pow(2) * count
    }

    /// What drawing `count` of them takes in memory, with their prompts.
    pub fn memory_bytes(&self, count: usize) -> usize {
        (4 * self.resolution.pow(2) + 8 * self.checkpoint.architecture.context_len())
            * count.min(GROUP)
    }

    pub fn is_class(&self, item: &Item) -> bool {
        !self.config.prior.class_prompts.is_empty() && item.folder == self.folder
    }
}

/// Hashes the class pictures, which the user may have replaced with better ones.
pub fn read<'a>(
    folder: &Path,
    items: impl Iterator<Item = &'a mut Item>,
    report: &dyn Fn(Event),
) -> Result {
    let mut used = HashSet::new();
    for item in items {
        let read = picture::read(&item.path)
            .and_then(|bytes| Ok((picture::decode(&bytes)?.0, blake3::hash(&bytes))));
        let (colours, digest) = read.map_err(|flaw| {
            Error::file(&item.path, flaw, "delete it, and it will be drawn again")
        })?;
        item.size = [colours.height(), colours.width()].map(|side| side as usize);
        item.digest = digest.into();
        item.scaled = item.size.map(|side| side * item.bucket[0] / item.size[0].min(item.size[1]));
        picture::header(&item.path).iter().for_each(|header| item.forecast_decoding(header));
        used.insert(item.path.clone());
    }

    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let others = files
        .filter(|file| !used.contains(&file.path()) && picture::measure(&file.path()).is_ok())
        .count();
    if others > 0 {
        report(Event::notice(format!(
            "{others} pictures in `{}` are not this run's class pictures, and are not used; --reg-data takes your own",
            folder.display()
        )));
    }
    Ok(())
}
