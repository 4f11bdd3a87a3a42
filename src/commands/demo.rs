//! Teaches the embedded Doodle model a face that it cannot draw.

use std::fs;
use std::path::Path;

use image::{RgbImage, imageops};
use include_dir::{Dir, DirEntry, include_dir};

use crate::config::{SampleConfig, TrainConfig};
use crate::data::picture;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;
use crate::hardware::{DeviceName, Hardware};

static MODEL: Dir = include_dir!("$CARGO_MANIFEST_DIR/examples/doodle/model");
static SUBJECT: Dir = include_dir!("$CARGO_MANIFEST_DIR/examples/doodle/subject");

/// The subject's pictures have neither of the last two backgrounds.
pub const PROMPTS: [&str; 4] = [
    "a sks on a green background",
    "a sks on a pink background",
    "a sks on a gray background",
    "a sks on a purple background",
];

/// Unpacks the model and the pictures into `folder`, and returns the run to train there.
pub fn prepare(folder: &Path, hardware: &Hardware) -> Result<TrainConfig> {
    let mut config = TrainConfig::new(
        folder.join("doodle-model"),
        folder.join("doodle-subject"),
        folder.join("sks.safetensors"),
    );
    unpack(&MODEL, &config.model, &|_| false)?;
    // A caption may have been edited.
    unpack(&SUBJECT, &config.data, &|path| files::extension(path) == "txt" && path.exists())?;
    config.steps = Some(300);
    config.batch = 4;
    config.rank = 8;
    config.learning_rate = 2e-3;
    Ok(TrainConfig { hardware: hardware.clone(), ..config })
}

/// Writes one picture: the base model's drawings above, and below them those with the LoRA.
pub fn compare(run: &TrainConfig, device: DeviceName, report: &dyn Fn(Event)) -> Result {
    let out = run.out.with_file_name("before-after.png");
    let hardware = Hardware { device: Some(device), ..run.hardware.clone() };
    let mut configs = Vec::new();
    for lora in [None, Some(&run.out)] {
        for (seed, prompt) in (0..).zip(PROMPTS) {
            let plain = SampleConfig::new(&run.model, prompt, &out);
            configs.push(SampleConfig {
                lora: lora.cloned(),
                seed,
                hardware: hardware.clone(),
                ..plain
            });
        }
    }
    let mut sheet = RgbImage::default();
    super::sample::draw(&configs, report, &mut |drawn| {
        let side = drawn.picture.width();
        if sheet.is_empty() {
            sheet = RgbImage::new(PROMPTS.len() as u32 * side, 2 * side);
        }
        let [x, y] = [drawn.index % PROMPTS.len(), drawn.index / PROMPTS.len()]
            .map(|place| place as i64 * i64::from(side));
        imageops::replace(&mut sheet, &drawn.picture, x, y);
        Ok(())
    })?;
    picture::write_png(&out, &sheet)?;
    report(Event::Saved { path: out });
    Ok(())
}

fn unpack(embedded: &Dir, root: &Path, is_kept: &dyn Fn(&Path) -> bool) -> Result {
    let folder = root.join(embedded.path());
    fs::create_dir_all(&folder).map_err(|error| Error::writing(&folder, error))?;
    embedded.entries().iter().try_for_each(|entry| match entry {
        DirEntry::Dir(inner) => unpack(inner, root, is_kept),
        DirEntry::File(file) if is_kept(&root.join(file.path())) => Ok(()),
        DirEntry::File(file) => files::write(&root.join(file.path()), file.contents()),
    })
}
