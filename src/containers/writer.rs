//! Writes safetensors: LoRAs, run states and checkpoints. It goes a tensor at a time, so that a
//! file need not fit in memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use lorakiln_shaders::DType;
use serde_json::json;

type Writer<'a> = dyn Fn(&mut dyn Write) -> io::Result<()> + 'a;

/// A tensor whose bytes are made when its turn comes.
pub struct LazyTensor<'a> {
    pub key: String,
    /// As safetensors spells it.
    pub dtype: String,
    pub shape: Vec<usize>,
    /// In bytes.
    pub len: usize,
    pub write: Box<Writer<'a>>,
}

impl<'a> LazyTensor<'a> {
    pub fn floats(
        key: &str,
        dtype: DType,
        shape: &[usize],
        values: impl Fn() -> Vec<f32> + 'a,
    ) -> Self {
        let write = move |to: &mut dyn Write| {
            let mut words = Vec::<u32>::new();
            values().chunks(1 << 20).try_for_each(|piece| {
                words.resize(piece.len(), 0);
                let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..piece.len() * dtype.size()];
                dtype.encode(piece, bytes);
                to.write_all(bytes)
            })
        };
        let len = shape.iter().product::<usize>() * dtype.size();
        Self {
            key: key.into(),
            dtype: name(dtype).into(),
            shape: shape.into(),
            len,
            write: Box::new(write),
        }
    }
}

/// A file that is ready to be written.
pub struct Safetensors<'a> {
    /// With its length before it.
    header: Vec<u8>,
    tensors: Vec<LazyTensor<'a>>,
}

impl<'a> Safetensors<'a> {
    /// Tensors of one width keep their order.
    pub fn new(mut tensors: Vec<LazyTensor<'a>>, metadata: &BTreeMap<String, String>) -> Self {
        // With the widest types first, each tensor is aligned, as PyTorch needs.
        tensors
            .sort_by_key(|tensor| Reverse(tensor.len.checked_div(tensor.shape.iter().product())));
        Self::in_order(tensors, metadata)
    }

    /// The same with every tensor where it stands.
    pub fn in_order(tensors: Vec<LazyTensor<'a>>, metadata: &BTreeMap<String, String>) -> Self {
        let mut header = json!({ "__metadata__": metadata });
        let mut end = 0;
        for LazyTensor { key, dtype, shape, len, .. } in &tensors {
            header[key] =
                json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + len] });
            end += len;
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        Self { header: [&(header.len() as u64).to_le_bytes(), &header[..]].concat(), tensors }
    }

    /// The same tensors with other metadata.
    pub fn with_metadata(self, metadata: &BTreeMap<String, String>) -> Self {
        Self::in_order(self.tensors, metadata)
    }

    /// Where the first tensor's bytes start.
    pub fn header_len(&self) -> usize {
        self.header.len()
    }

    pub fn len(&self) -> usize {
        self.header.len() + self.tensors.iter().map(|tensor| tensor.len).sum::<usize>()
    }

    pub fn write(&self, to: &mut dyn Write) -> io::Result<()> {
        let mut to = BufWriter::new(to);
        to.write_all(&self.header)?;
        self.tensors.iter().try_for_each(|tensor| (tensor.write)(&mut to))?;
        to.flush()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len());
        self.write(&mut bytes).expect("memory takes any bytes");
        bytes
    }
}

pub fn name(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "F32",
        DType::F16 => "F16",
        DType::BF16 => "BF16",
    }
}
