//! DreamBooth's class pictures (Ruiz et al., 2023). The base model draws them, and they are kept
//! as files and trained on as regularization pictures.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use super::Job;
use super::link::{Report, Uplink};
use crate::data::{Item, picture};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::layers::Adapters;
use crate::memory::Lora;
use crate::pipeline::Session;
use crate::sample::{self, Drawing};
use crate::weights::Tokenizer;

/// Pictures drawn for each loading of the models, and so the most that a failure loses.
const GROUP: usize = 8;

impl Job {
    /// Adds the class pictures, drawn or not, and repeats the others often enough to match them.
    pub(super) fn add_class_pictures(&self, items: &mut Vec<Item>) {
        let (Some(options), prior) = (self.config.class_folder(), &self.config.prior) else {
            return;
        };
        let seen: usize = items.iter().map(|item| item.repeats).sum();
        // Those that are held out later must not leave class pictures without a turn.
        let kept = (seen as f32 * (1.0 - self.config.held_out.share)) as usize;
        items.iter_mut().for_each(|item| item.repeats *= prior.pictures.div_ceil(kept.max(1)));
        let (size, models) = ([self.resolution(); 2], &self.checkpoint.models);
        let model = self.checkpoint.digest(models.weights(), |_| 4096);
        for number in 0..prior.pictures {
            let (count, prompts) = (number / prior.class_prompts.len(), &prior.class_prompts);
            let caption = prompts[number % prompts.len()].clone();
            let recipe = blake3::hash(format!("{model} {size:?} {caption}").as_bytes()).to_hex();
            items.push(Item {
                path: options.folder.join(format!("{}-{:04}.png", &recipe[..8], count + 1)),
                caption,
                folder: self.folders.len() - 1,
                repeats: 1,
                size,
                scaled: size,
                bucket: size,
                ..Item::default()
            });
        }
    }

    /// Each file that is still to be drawn. Its name decides its noise.
    pub fn missing_class_pictures(&self) -> Vec<(PathBuf, Drawing)> {
        let unread =
            self.dataset.items.iter().filter(|item| self.is_class(item) && item.digest == [0; 32]);
        let drawing = |item: &Item| {
            let name = blake3::hash(item.path.file_name().unwrap_or_default().as_encoded_bytes());
            let seed = u64::from_le_bytes(std::array::from_fn(|place| name.as_bytes()[place]));
            let usual =
                Drawing::new(&self.checkpoint.architecture, &item.caption, item.bucket, seed);
            (item.path.clone(), usual)
        };
        unread.filter(|item| !item.path.exists()).map(drawing).collect()
    }

    /// Returns whether all were drawn before the worker was dismissed.
    pub(super) fn draw_class_pictures(
        &self,
        session: &Session,
        tokenizer: &Tokenizer,
        link: &Uplink,
    ) -> Result<bool> {
        let (missing, base) = (self.missing_class_pictures(), Adapters::default());
        let folder = &self.folders[self.folders.len() - 1].folder;
        fs::create_dir_all(folder).map_err(|error| Error::writing(folder, error))?;
        let (count, place) = (missing.len(), folder.display());
        link.send(Report::Event(Event::notice(format!(
            "drawing {count} class pictures into `{place}`"
        ))));
        for (done, group) in (0..).step_by(GROUP).zip(missing.chunks(GROUP)) {
            if link.is_dismissed() {
                return Ok(false);
            }
            let drawings: Vec<_> = group.iter().map(|(_, drawing)| drawing.clone()).collect();
            let progress = |step, steps| {
                link.send(Report::Event(Event::progress(
                    "drawing class pictures",
                    done + group.len() * step / steps,
                    count,
                )))
            };
            let lora = Lora { adapters: &base, values: &[] };
            let drawn =
                sample::draw_with(session, tokenizer, lora, &drawings, &|| link.beat(), &progress)?;
            group
                .iter()
                .zip(drawn)
                .try_for_each(|((path, _), drawn)| picture::write_png(path, &drawn))?;
        }
        Ok(true)
    }

    /// Hashes the class pictures, which the user may have replaced with better ones.
    pub(super) fn read_class_pictures(&mut self, report: &dyn Fn(Event)) -> Result {
        let Some(options) = self.config.class_folder() else { return Ok(()) };
        let (last, mut used) = (self.folders.len() - 1, HashSet::new());
        for item in
            Arc::make_mut(&mut self.dataset.items).iter_mut().filter(|item| item.folder == last)
        {
            let read = picture::read(&item.path)
                .and_then(|bytes| Ok((picture::decode(&bytes)?.0, blake3::hash(&bytes))));
            let (colours, digest) = read.map_err(|flaw| {
                Error::file(&item.path, flaw, "delete it, and it will be drawn again")
            })?;
            (item.size, item.digest) =
                ([colours.height(), colours.width()].map(|side| side as usize), digest.into());
            item.scaled =
                item.size.map(|side| side * item.bucket[0] / item.size[0].min(item.size[1]));
            used.insert(item.path.clone());
        }
        let files = fs::read_dir(&options.folder).into_iter().flatten().flatten();
        let others = files
            .filter(|file| !used.contains(&file.path()) && picture::measure(&file.path()).is_ok())
            .count();
        if others > 0 {
            report(Event::notice(format!(
                "{others} pictures in `{}` are not this run's class pictures, and are not used; --reg-data takes your own",
                options.folder.display()
            )));
        }
        Ok(())
    }

    /// What the missing class pictures will take on the disk.
    pub(super) fn class_bytes(&self) -> usize {
        2 * self.resolution().pow(2) * self.missing_class_pictures().len()
    }

    /// What a group of them takes in memory, with its prompts.
    pub(super) fn class_memory(&self) -> usize {
        let text: usize = self.checkpoint.architecture.text.context().iter().product();
        (4 * self.resolution().pow(2) + 8 * text) * self.missing_class_pictures().len().min(GROUP)
    }

    fn is_class(&self, item: &Item) -> bool {
        !self.config.prior.class_prompts.is_empty() && item.folder == self.folders.len() - 1
    }
}
