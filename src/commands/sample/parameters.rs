//! The `parameters` text of a PNG, as A1111 writes it and Civitai reads it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use image::RgbImage;
use serde_json::json;

use super::batch::Drawn;
use super::settings;
use crate::checkpoint::lora::{self, hashes};
use crate::config::Sampler;
use crate::containers::TensorFile;
use crate::error::Result;
use crate::event::{Event, Unit};
use crate::families::Guidance;
use crate::files;

const KEYWORD: &str = "parameters";

/// Describes pictures, and remembers the hashes of their files.
pub struct Parameters<'a> {
    hashes: HashMap<PathBuf, String>,
    report: &'a dyn Fn(Event),
}

impl<'a> Parameters<'a> {
    pub fn new(report: &'a dyn Fn(Event)) -> Self {
        Self { hashes: HashMap::new(), report }
    }

    pub fn of(&mut self, Drawn { config, drawing, checkpoint, .. }: &Drawn) -> Result<String> {
        let architecture = &checkpoint.architecture;
        let mut text = drawing.prompt.clone();
        let mut lora_hashes = Vec::new();
        let paths = checkpoint.base.files().chain(config.lora.clone());
        for (lora, path) in settings::loras(config).zip(paths) {
            // Readers split these lists at colons and at commas.
            let name = name(&lora.file).replace([':', ',', '<', '>'], "");
            text += &format!(" <lora:{name}:{}>", lora.strength);
            if !self.hashes.contains_key(&path) {
                self.hashes.insert(path.clone(), hashes::tensor_hash(&lora::open(&path)?));
            }
            lora_hashes.push(format!("{name}: {}", &self.hashes[&path][..12]));
        }
        if let Some(negative) = drawing.negative.as_ref().filter(|negative| !negative.is_empty()) {
            text += &format!("\nNegative prompt: {negative}");
        }

        let sampler = drawing.sampler(architecture);
        let schedule = match sampler.is_karras() {
            true => "Karras",
            false if architecture.family().is_flow => "Simple",
            false => "Uniform",
        };
        let is_embedded = architecture.networks.guidance() == Guidance::Embedded;
        let has_brackets = settings::texts(config).any(|text| text.contains(['(', '[']));
        let [height, width] = drawing.size;
        let entries = [
            ("Steps", Some(drawing.steps.to_string())),
            ("Sampler", Some(sampler_name(sampler).into())),
            ("Schedule type", Some(schedule.into())),
            ("CFG scale", Some(drawing.cfg_scale(architecture).unwrap_or(1.0).to_string())),
            (
                "Distilled CFG Scale",
                is_embedded
                    .then(|| drawing.guidance.unwrap_or(architecture.guidance()).to_string()),
            ),
            ("Seed", Some(drawing.seed.to_string())),
            ("Size", Some(format!("{width}x{height}"))),
            ("Model hash", self.model_hash(&checkpoint.path).map(|hash| hash[..10].into())),
            ("Model", Some(name(&config.model))),
            ("Clip skip", config.model_options.clip_skip.map(|skip| skip.to_string())),
            ("Lora hashes", (!lora_hashes.is_empty()).then(|| lora_hashes.join(", "))),
            (
                "Emphasis",
                has_brackets.then(|| if drawing.has_weights { "No norm" } else { "None" }.into()),
            ),
            ("Version", Some(format!("lorakiln {}", env!("CARGO_PKG_VERSION")))),
        ];
        let entry = |(key, value): (&str, Option<String>)| {
            let value = value?;
            Some(format!(
                "{key}: {}",
                if value.contains([',', ':', '\n']) { json!(value).to_string() } else { value }
            ))
        };
        Ok(format!("{text}\n{}", Vec::from_iter(entries.into_iter().filter_map(entry)).join(", ")))
    }

    /// A single file's SHA-256. That takes long, so the cache keeps it while the file is unchanged.
    fn model_hash(&mut self, path: &Path) -> Option<&str> {
        if !self.hashes.contains_key(path) {
            let file = TensorFile::open(path).ok()?;
            let identity = format!(
                "{:?}",
                (path.canonicalize().ok()?, file.len(), path.metadata().ok()?.modified().ok()?)
            );
            let folder = files::cache_folder().join("hashes");
            let entry = folder.join(blake3::hash(identity.as_bytes()).to_hex());
            let is_hash = |text: &String| {
                text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
            };
            let hash = fs::read_to_string(&entry).ok().filter(is_hash).unwrap_or_else(|| {
                let hash = self.compute_hash(&file);
                // Without a cache it is only computed again.
                _ = fs::create_dir_all(&folder).map(|()| files::write(&entry, hash.as_bytes()));
                hash
            });
            self.hashes.insert(path.into(), hash);
        }
        self.hashes.get(path).map(String::as_str)
    }

    fn compute_hash(&self, file: &TensorFile) -> String {
        let mut done = 0;
        hashes::file_hash(file, |bytes| {
            done += bytes as u64;
            let task = "hashing the model".into();
            (self.report)(Event::Progress {
                task,
                done,
                total: file.len() as u64,
                unit: Unit::Bytes,
            });
        })
    }
}

/// What other tools list a file or a folder as.
pub fn name(path: &Path) -> String {
    let has_extension = ["safetensors", "sft", "ckpt", "pt", "bin", "gguf"]
        .contains(&files::extension(path).as_str());
    let name = if has_extension { path.file_stem() } else { path.file_name() };
    name.unwrap_or_default().to_string_lossy().into()
}

fn sampler_name(sampler: Sampler) -> &'static str {
    match sampler.method() {
        Sampler::Ddim => "DDIM",
        Sampler::EulerAncestral => "Euler a",
        Sampler::DpmPp2M => "DPM++ 2M",
        _ => "Euler",
    }
}

pub fn write_png(path: &Path, picture: &RgbImage, parameters: &str) -> Result {
    files::write_with(path, |file| {
        let mut encoder = png::Encoder::new(file, picture.width(), picture.height());
        encoder.set_color(png::ColorType::Rgb);
        // A `tEXt` chunk, which every reader knows, cannot hold UTF-8.
        match parameters.is_ascii() {
            true => encoder.add_text_chunk(KEYWORD.into(), parameters.into())?,
            false => encoder.add_itxt_chunk(KEYWORD.into(), parameters.into())?,
        }
        let mut writer = encoder.write_header()?;
        writer.write_image_data(picture)?;
        Ok(writer.finish()?)
    })
}
