//! A LoRA's file that is made a module at a time. Its header must come first and is known last, so
//! the tensors wait in a nameless file beside it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use lorakiln_shaders::DType;

use super::hashes::with_hashes;
use super::read::LoraFile;
use super::write::{sorted, under_keys};
use crate::adapters::{LORA, Module, Parameter, keys};
use crate::containers::{LazyTensor, Safetensors, decode_unaligned};
use crate::error::{Error, Result};
use crate::files;

pub struct Draft {
    out: PathBuf,
    waiting: Rc<File>,
    tensors: Vec<LazyTensor<'static>>,
}

impl Draft {
    pub fn new(out: &Path) -> Result<Self> {
        let waiting = tempfile::tempfile_in(files::folder(out));
        let waiting = waiting.map_err(|error| Error::writing(out, error))?.into();
        Ok(Self { out: out.into(), waiting, tensors: Vec::new() })
    }

    pub fn add(&mut self, tensor: LazyTensor) -> Result {
        let LazyTensor { key, dtype, shape, len, write } = tensor;
        let mut bytes = Vec::with_capacity(len);
        write(&mut bytes).expect("memory takes any bytes");
        let is_finite = |piece| decode_unaligned(DType::F16, piece).iter().all(|x| x.is_finite());
        if dtype == "F16" && !bytes.chunks(1 << 20).all(is_finite) {
            let cause = format!("would hold numbers in `{key}` that are beyond f16");
            return Err(Error::file(&self.out, cause, "add --save-precision f32"));
        }

        let mut waiting = &*self.waiting;
        let start = waiting.stream_position().and_then(|at| waiting.write_all(&bytes).map(|()| at));
        let start = start.map_err(|error| Error::writing(&self.out, error))?;
        let waiting = self.waiting.clone();
        let write = move |to: &mut dyn Write| {
            let mut waiting = &*waiting;
            waiting.seek(SeekFrom::Start(start))?;
            io::copy(&mut waiting.take(len as u64), to).map(drop)
        };
        self.tensors.push(LazyTensor { key, dtype, shape, len, write: Box::new(write) });
        Ok(())
    }

    /// The file, with its hashes added to `metadata`.
    pub fn finish(self, metadata: BTreeMap<String, String>) -> Result<Safetensors<'static>> {
        let finished = with_hashes(sorted(self.tensors), metadata);
        Ok(finished.map_err(|error| Error::writing(&self.out, error))?.0)
    }
}

impl LoraFile {
    /// The tensors of its module `number` as they are, but in `dtype`. Its alpha and any
    /// magnitudes keep their types.
    pub fn as_stored(&self, number: usize, dtype: DType) -> Vec<LazyTensor<'static>> {
        let in_file = &self.keys[number];
        let parameters = self.adapters.modules[number].parameters().zip(&in_file.keys);
        let tensors = parameters.filter_map(|((parameter, _), key)| {
            let Some(stored) = self.file.get(key).ok().filter(|_| !parameter.is_magnitudes())
            else {
                return self.file.copy(key);
            };
            let shape = stored.shape.clone();
            Some(LazyTensor::floats(key, dtype, &shape, move || {
                let values = stored.values();
                stored.release();
                values
            }))
        });
        tensors.chain(in_file.alpha.as_ref().and_then(|key| self.file.copy(key))).collect()
    }

    /// The tensors of a module that takes the place of this file's module `number`, under its keys.
    pub fn in_place_of<'a>(
        &self,
        number: usize,
        module: &Module,
        values: &'a [f32],
        dtype: DType,
    ) -> Vec<LazyTensor<'a>> {
        let (own, in_file) = (&self.adapters.modules[number], &self.keys[number]);
        let name = self.name(number);
        let key = |parameter: &Parameter| {
            let found = own.parameters().zip(&in_file.keys).find(|((own, _), _)| *own == parameter);
            found.map_or_else(|| format!("{name}{}", parameter.endings[0]), |(_, key)| key.clone())
        };
        let was_lora = own.spec.kind.name() == LORA.name();
        let alpha = in_file.alpha.clone().or((!was_lora).then(|| format!("{name}{}", keys::ALPHA)));
        let mut tensors = under_keys(module, values, &key, alpha.as_deref(), in_file.view, dtype);
        // Tools differ in the axes of length 1 that they give a tensor.
        for tensor in &mut tensors {
            let count = |shape: &[usize]| shape.iter().product::<usize>();
            let earlier = self.file.shape(&tensor.key);
            if let Some(shape) = earlier.filter(|shape| count(shape) == count(&tensor.shape)) {
                tensor.shape = shape.into();
            }
        }
        tensors
    }
}
