//! The types that a file's tensors may have.

use std::fmt;

use lorakiln_shaders::DType;
use lorakiln_shaders::quant::Format;

/// How a tensor's values are written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Float(DType),
    Packed(Format),
    Converted(Converted),
    /// A type, by its name, that no weight may have.
    Other(String),
}

/// A float that no kernel takes, and that is converted as it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Converted {
    F64,
    /// AMD's two kinds of fp8, which have no infinity and no negative zero.
    E4M3Fnuz,
    E5M2Fnuz,
}

/// The types that weights may have in safetensors, by its names.
const FLOATS: [(&str, Kind); 8] = [
    ("F32", Kind::Float(DType::F32)),
    ("F16", Kind::Float(DType::F16)),
    ("BF16", Kind::Float(DType::BF16)),
    ("F8_E4M3", Kind::Packed(Format::E4M3)),
    ("F8_E5M2", Kind::Packed(Format::E5M2)),
    ("F64", Kind::Converted(Converted::F64)),
    ("F8_E4M3FNUZ", Kind::Converted(Converted::E4M3Fnuz)),
    ("F8_E5M2FNUZ", Kind::Converted(Converted::E5M2Fnuz)),
];

impl Kind {
    /// The type that safetensors calls `name`.
    pub fn named(name: &str) -> Self {
        let known = FLOATS.into_iter().find(|(known, _)| *known == name);
        known.map_or_else(|| Self::Other(name.into()), |(_, kind)| kind)
    }

    /// Its name in safetensors, if it has one and is a float or a whole number.
    pub fn safetensors_name(&self) -> Option<&str> {
        match self {
            Self::Other(name) => integer_size(name).map(|_| name.as_str()),
            _ => FLOATS.into_iter().find(|(_, kind)| kind == self).map(|(name, _)| name),
        }
    }

    /// The type in which a tensor of this one is saved once trained, unless it is quantized.
    pub fn trained(&self) -> Option<DType> {
        match self {
            Self::Float(dtype) => Some(*dtype),
            Self::Converted(Converted::F64) => Some(DType::F32),
            _ => None,
        }
    }

    /// The values in a block, and its bytes.
    pub fn block(&self) -> (usize, usize) {
        match self {
            Self::Float(dtype) => (1, dtype.size()),
            Self::Packed(format) => format.block(),
            Self::Converted(Converted::F64) => (1, 8),
            Self::Converted(_) => (1, 1),
            Self::Other(name) => (1, integer_size(name).unwrap_or(1)),
        }
    }

    /// The bytes of `count` values, if they fill whole blocks.
    pub fn bytes(&self, count: usize) -> Option<usize> {
        let (values, bytes) = self.block();
        (count / values).checked_mul(bytes).filter(|_| count.is_multiple_of(values))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Float(dtype) => dtype.fmt(f),
            Self::Packed(format) => format.fmt(f),
            Self::Converted(Converted::F64) => f.write_str("f64"),
            Self::Converted(Converted::E4M3Fnuz) => f.write_str("fp8 e4m3fnuz"),
            Self::Converted(Converted::E5M2Fnuz) => f.write_str("fp8 e5m2fnuz"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

impl Converted {
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let fp8 = |fraction_bits| {
            let table: [f32; 256] = std::array::from_fn(|byte| fnuz(byte as i32, fraction_bits));
            bytes.iter().map(|byte| table[usize::from(*byte)]).collect()
        };
        match self {
            Self::F64 => {
                bytes.as_chunks().0.iter().map(|value| f64::from_le_bytes(*value) as f32).collect()
            }
            Self::E4M3Fnuz => fp8(3),
            Self::E5M2Fnuz => fp8(2),
        }
    }
}

fn fnuz(byte: i32, fraction_bits: i32) -> f32 {
    let bias = 1 << (6 - fraction_bits);
    let exponent = (byte & 0x7F) >> fraction_bits;
    let leading_one = i32::from(exponent > 0) << fraction_bits;
    let significand = leading_one | byte & ((1 << fraction_bits) - 1);
    let size = significand as f32 * 2f32.powi(exponent.max(1) - bias - fraction_bits);
    match byte {
        ..0x80 => size,
        0x80 => f32::NAN,
        _ => -size,
    }
}

fn integer_size(name: &str) -> Option<usize> {
    match name {
        "I64" | "U64" => Some(8),
        "I32" | "U32" => Some(4),
        "I16" | "U16" => Some(2),
        "I8" | "U8" | "BOOL" => Some(1),
        _ => None,
    }
}
