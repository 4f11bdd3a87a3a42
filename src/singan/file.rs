//! A trained SinGAN's file, which `docs/formats.md` describes.

use std::collections::BTreeMap;
use std::path::Path;

use lorakiln_shaders::DType;

use super::NAME;
use super::passes::Scale;
use super::pyramid::{MAX_SIDE, Picture};
use crate::containers::{LazyTensor, Safetensors, TensorFile};
use crate::error::{Error, Result};
use crate::models::Size;

const VERSION: u32 = 1;
const VERSION_KEY: &str = "lorakiln_singan_version";
const SIZES_KEY: &str = "lorakiln_singan_sizes";
const PICTURE: &str = "picture";
const NOISE_LEVELS: &str = "noise_levels";
/// More than the largest picture has.
const MAX_SCALES: usize = 32;

/// The generators of the scales that have been trained, which are all of them once a run is over.
#[derive(Debug, PartialEq)]
pub struct Trained {
    /// At the finest scale.
    pub picture: Picture,
    /// Of every scale, trained or not.
    pub sizes: Vec<Size>,
    pub values: Vec<f32>,
    pub noise_levels: Vec<f32>,
}

pub fn is_singan(file: &TensorFile) -> bool {
    file.metadata(VERSION_KEY).is_some()
}

impl Trained {
    pub fn scales(&self) -> usize {
        self.noise_levels.len()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let [height, width] = self.picture.size;
        let mut tensors = vec![
            LazyTensor::floats(PICTURE, DType::F32, &[height, width, 3], || {
                self.picture.values.clone()
            }),
            LazyTensor::floats(NOISE_LEVELS, DType::F32, &[self.scales()], || {
                self.noise_levels.clone()
            }),
        ];
        let mut rest = &self.values[..];
        for (key, shape) in parameters(&self.sizes[..self.scales()]) {
            let values =
                rest.split_off(..shape.iter().product()).expect("each parameter has values");
            tensors.push(LazyTensor::floats(&key, DType::F32, &shape, || values.into()));
        }
        let sizes = serde_json::to_string(&self.sizes).expect("sizes are plain data");
        let metadata = [(VERSION_KEY, VERSION.to_string()), (SIZES_KEY, sizes)];
        Safetensors::new(tensors, &BTreeMap::from(metadata.map(|(key, text)| (key.into(), text))))
            .to_bytes()
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::of(&TensorFile::open(path)?)
    }

    pub fn of(file: &TensorFile) -> Result<Self> {
        let path = &file.path;
        let damaged = |what: &str| {
            Error::file(
                path,
                format!("is damaged: {what}"),
                "run its `lorakiln singan train` command again, without this file",
            )
        };
        match file.metadata(VERSION_KEY).map(str::parse::<u32>) {
            Some(Ok(VERSION)) => {}
            Some(Ok(1..)) => {
                return Err(Error::file(
                    path,
                    "was written by a newer lorakiln",
                    "use that version",
                ));
            }
            Some(_) => return Err(damaged("it has no version")),
            None => {
                let remedy = "give the --out of `lorakiln singan train`";
                return Err(Error::file(path, format!("is not a {NAME}"), remedy));
            }
        }
        let sizes: Option<Vec<Size>> =
            file.metadata(SIZES_KEY).and_then(|text| serde_json::from_str(text).ok());
        let is_sound = |sizes: &Vec<Size>| {
            (1..=MAX_SCALES).contains(&sizes.len())
                && sizes.as_flattened().iter().all(|side| (1..=MAX_SIDE).contains(side))
        };
        let sizes = sizes
            .filter(is_sound)
            .ok_or_else(|| damaged("the sizes of its scales cannot be read"))?;
        let values = |key: &str, shape: &[usize]| {
            let tensor = file.get(key)?;
            let values = (tensor.shape == shape).then(|| tensor.values());
            let values = values.filter(|values| values.iter().all(|value| value.is_finite()));
            values.ok_or_else(|| {
                damaged(&format!("`{key}` has the wrong shape, or numbers that are not finite"))
            })
        };

        let size @ [height, width] = sizes[sizes.len() - 1];
        let picture = Picture { size, values: values(PICTURE, &[height, width, 3])? };
        let scales = file.get(NOISE_LEVELS)?.count().clamp(1, sizes.len());
        let noise_levels = values(NOISE_LEVELS, &[scales])?;
        let each =
            parameters(&sizes[..scales]).into_iter().map(|(key, shape)| values(&key, &shape));
        Ok(Self {
            picture,
            values: each.collect::<Result<Vec<_>>>()?.concat(),
            noise_levels,
            sizes,
        })
    }
}

/// The key and the shape of each of the generators' parameters, in the order of their values.
fn parameters(sizes: &[Size]) -> Vec<(String, Vec<usize>)> {
    let of_scales = Scale::all(sizes).into_iter().enumerate().flat_map(|(number, scale)| {
        let weights = scale.generator.full.weights.clone().into_iter();
        weights.map(move |(weight, _)| {
            (format!("scales.{number}.{}", weight.name), weight.form.device_shape())
        })
    });
    of_scales.collect()
}
