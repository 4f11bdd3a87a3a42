//! The header of a GGUF file, versions 2 and 3.

use std::collections::HashMap;

use lorakiln_shaders::DType;
use lorakiln_shaders::quant::Format;

use super::{Contents, Cursor, FETCH_AGAIN, Flaw, Kind, Place};

const STRING: usize = 8;
const ARRAY: usize = 9;

/// The types that a refusal names, by their codes.
const UNREAD_TYPES: [(usize, &str); 13] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
    (40, "NVFP4"),
];

enum Value {
    Text(String),
    /// One whole number, or a list of them. Other values are stepped over, and have none.
    Numbers(Vec<usize>),
}

pub fn read(bytes: &[u8]) -> Result<Contents, Flaw> {
    let mut cursor = Cursor(&bytes[4..]);
    if let Some(version) = cursor.number(4).filter(|version| !(2..=3).contains(version)) {
        return Err((
            format!("is of GGUF version {version}, which is not supported"),
            "use a copy of version 3",
        ));
    }
    let damaged = || ("has a damaged or incomplete GGUF header".into(), FETCH_AGAIN);
    let contents = header(cursor, bytes.len()).ok_or_else(damaged)?;
    super::check_length(
        bytes,
        contents.tensors.iter().map(|(_, place)| place.range.end).max().unwrap_or(0),
    )?;
    Ok(contents)
}

fn header(mut cursor: Cursor, file_len: usize) -> Option<Contents> {
    let tensors = cursor.number(8)?;
    let pairs = cursor.number(8)?;
    let mut values = HashMap::new();
    for _ in 0..pairs {
        let key = text(&mut cursor)?;
        let kind = cursor.number(4)?;
        values.insert(key, value(&mut cursor, kind)?);
    }
    let numbers = |key: &str| match values.get(key)? {
        Value::Numbers(numbers) => Some(numbers.clone()),
        Value::Text(_) => None,
    };

    let mut listed = Vec::new();
    for _ in 0..tensors {
        let key = text(&mut cursor)?;
        let axes = cursor.number(4)?;
        let mut shape = (0..axes).map(|_| cursor.number(8)).collect::<Option<Vec<_>>>()?;
        shape.reverse();
        let kind = kind(cursor.number(4)?);
        let offset = cursor.number(8)?;
        // A convolution is reshaped so that its rows are whole blocks.
        let shape = numbers(&format!("comfy.gguf.orig_shape.{key}")).unwrap_or(shape);
        listed.push((key, kind, shape, offset));
    }
    let alignment =
        numbers("general.alignment").map_or(Some(32), |numbers| numbers.first().copied())?;
    let data = (file_len - cursor.0.len()).checked_next_multiple_of(alignment)?;
    let place = |(key, kind, shape, offset): (String, Kind, Vec<usize>, usize)| {
        let len =
            if matches!(kind, Kind::Other(_)) { 0 } else { kind.bytes(super::count(&shape)?)? };
        let start = data.checked_add(offset)?;
        Some((key, Place { kind, shape, range: start..start.checked_add(len)?, strides: None }))
    };
    let texts = values.into_iter().filter_map(|(key, value)| match value {
        Value::Text(text) => Some((key, text)),
        Value::Numbers(_) => None,
    });
    Some(Contents {
        container: "GGUF",
        tensors: listed.into_iter().map(place).collect::<Option<_>>()?,
        metadata: texts.collect(),
    })
}

fn value(cursor: &mut Cursor, kind: usize) -> Option<Value> {
    if kind == STRING {
        return text(cursor).map(Value::Text);
    }
    let (kind, len) =
        if kind == ARRAY { (cursor.number(4)?, cursor.number(8)?) } else { (kind, 1) };
    let mut numbers = Vec::new();
    for _ in 0..len {
        match kind {
            0 | 1 | 7 => numbers.push(cursor.number(1)?),
            2 | 3 => numbers.push(cursor.number(2)?),
            4 | 5 => numbers.push(cursor.number(4)?),
            10 | 11 => numbers.push(cursor.number(8)?),
            6 => _ = cursor.take(4)?,
            12 => _ = cursor.take(8)?,
            STRING => _ = cursor.counted(8)?,
            _ => return None,
        }
    }
    Some(Value::Numbers(numbers))
}

fn text(cursor: &mut Cursor) -> Option<String> {
    Some(String::from_utf8_lossy(cursor.counted(8)?).into())
}

fn kind(code: usize) -> Kind {
    match code {
        0 => Kind::Float(DType::F32),
        1 => Kind::Float(DType::F16),
        28 => Kind::named("F64"),
        30 => Kind::Float(DType::BF16),
        2 => Kind::Packed(Format::Q4_0),
        3 => Kind::Packed(Format::Q4_1),
        6 => Kind::Packed(Format::Q5_0),
        7 => Kind::Packed(Format::Q5_1),
        8 => Kind::Packed(Format::Q8_0),
        10 => Kind::Packed(Format::Q2K),
        11 => Kind::Packed(Format::Q3K),
        12 => Kind::Packed(Format::Q4K),
        13 => Kind::Packed(Format::Q5K),
        14 => Kind::Packed(Format::Q6K),
        20 => Kind::Packed(Format::Iq4Nl),
        23 => Kind::Packed(Format::Iq4Xs),
        _ => {
            let name = UNREAD_TYPES.iter().find(|(known, _)| *known == code);
            Kind::Other(
                name.map_or_else(|| format!("GGUF's type {code}"), |(_, name)| (*name).into()),
            )
        }
    }
}
