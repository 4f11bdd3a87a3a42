//! PyTorch's `.ckpt`, `.pt` and `.bin` files: a zip with a pickle, and a plain file for each storage.

use crate::error::Result;
use std::collections::HashMap;
use std::io;
use std::ops::Range;

use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Object, Pickle};
use super::{Contents, FETCH_AGAIN, Flaw, Kind, Place};

pub fn read(bytes: &[u8]) -> Result<Contents, Flaw> {
    let members = members(bytes)?;
    let pickle = members
        .get("data.pkl")
        .ok_or(("is a zip archive, and not a checkpoint".into(), "unpack it"))?;
    let damaged = |what: &str| (format!("is damaged: {what}"), "fetch this file again");
    if members.get("byteorder").is_some_and(|order| &bytes[order.clone()] != b"little") {
        return Err((
            "is big-endian, which is not supported".into(),
            "use its .safetensors version",
        ));
    }
    let (pickle, root) = Pickle::read(&bytes[pickle.clone()])
        .ok_or_else(|| damaged("its list of tensors cannot be read"))?;

    let reader = Reader { pickle, members };
    let mut tensors = Vec::new();
    for (key, value) in reader.entries(reader.state_dict(root)) {
        if let Some(arguments) = reader.rebuilding(value) {
            let place = reader
                .place(arguments)
                .ok_or_else(|| damaged(&format!("the tensor `{key}` is not within it")))?;
            tensors.push((key.to_owned(), place));
        }
    }
    Ok(Contents { container: "PyTorch pickle", tensors, metadata: HashMap::new() })
}

/// Where each of the archive's files lies, by its name below the one top folder.
fn members(bytes: &[u8]) -> Result<HashMap<String, Range<usize>>, Flaw> {
    let cut =
        || ("is truncated or damaged: its zip directory cannot be read".to_owned(), FETCH_AGAIN);
    // Left to look for the archive's start, the crate overlooks the 76 bytes of zip64 records that
    // PyTorch always writes, and goes astray if the directory's first entry is as long as those.
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let mut archive = ZipArchive::with_config(config, io::Cursor::new(bytes)).map_err(|_| cut())?;
    let count = archive.len();
    let member = |index| {
        let file = archive.by_index_raw(index).map_err(|_| cut())?;
        if file.compression() != CompressionMethod::Stored {
            return Err(("is a compressed zip archive, and not a checkpoint".into(), "unpack it"));
        }
        let start = file.data_start().ok_or_else(cut)? as usize;
        let end = start
            .checked_add(file.size() as usize)
            .filter(|end| *end <= bytes.len())
            .ok_or_else(cut)?;
        let name = String::from_utf8_lossy(file.name_raw());
        Ok((name.split_once('/').map_or(&*name, |(_, rest)| rest).to_owned(), start..end))
    };
    (0..count).map(member).collect()
}

struct Reader {
    pickle: Pickle,
    members: HashMap<String, Range<usize>>,
}

impl Reader {
    /// The dict with the tensors. Lightning wraps it in `state_dict`, DeepSpeed in `module`, and
    /// scripts in `model` or under a name of their own.
    fn state_dict(&self, root: Id) -> Id {
        let under = |name| self.entries(root).find(|(key, _)| *key == name).map(|(_, dict)| dict);
        let only = match self.entries(root).take(2).collect::<Vec<_>>()[..] {
            [(_, dict)] => Some(dict),
            _ => None,
        };
        let has_tensors =
            |dict: &Id| self.entries(*dict).any(|(_, value)| self.rebuilding(value).is_some());
        let places = [under("state_dict"), under("model"), under("module"), only];
        places.into_iter().flatten().find(has_tensors).unwrap_or(root)
    }

    /// The arguments that would rebuild a tensor, if `value` is one.
    fn rebuilding(&self, value: Id) -> Option<&[Id]> {
        let call = |value: Id| match *self.pickle.get(value) {
            Object::Call { callee, arguments } => Some((self.text(callee)?, self.list(arguments)?)),
            _ => None,
        };
        let (name, arguments) = match call(value)? {
            (name, [tensor, ..]) if name.starts_with("_rebuild_parameter") => call(*tensor)?,
            other => other,
        };
        let rebuilders = ["_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"];
        rebuilders.contains(&name).then_some(arguments)
    }

    fn place(&self, arguments: &[Id]) -> Option<Place> {
        let &[storage, offset, shape, strides, ..] = arguments else { return None };
        let Object::Persistent(storage) = *self.pickle.get(storage) else { return None };
        let &[_, class, member, ..] = self.list(storage)? else { return None };
        // The newer types have no class of storage, and are named by the seventh argument.
        let dtype = arguments.get(6).and_then(|dtype| self.text(*dtype));
        let kind = kind(dtype.or(self.text(class))?);
        let size = kind.block().1;
        let member = self.members.get(&format!("data/{}", self.text(member)?))?;
        let shape = self.numbers(shape)?;
        let strides = self.numbers(strides)?;
        let offset = self.number(offset)?;
        // With a stride of 0, a small file could claim any size.
        let count = super::count(&shape)
            .filter(|count| strides.len() == shape.len() && *count <= member.len().max(1 << 16))?;
        let mut span = 1usize;
        let mut dense = true;
        for (side, stride) in shape.iter().zip(&strides).rev().filter(|(side, _)| **side > 1) {
            dense &= *stride == span;
            span = span.checked_add((side - 1).checked_mul(*stride)?)?;
        }
        let start = member.start.checked_add(offset.checked_mul(size)?)?;
        let end = start
            .checked_add(if count == 0 { 0 } else { span.checked_mul(size)? })
            .filter(|end| *end <= member.end)?;
        Some(Place { kind, shape, range: start..end, strides: (!dense).then_some(strides) })
    }

    /// A dict's values whose keys are text.
    fn entries(&self, dict: Id) -> impl Iterator<Item = (&str, Id)> {
        let pairs =
            if let Object::Dict(items) = self.pickle.get(dict) { items.as_chunks().0 } else { &[] };
        pairs.iter().filter_map(|[key, value]| Some((self.text(*key)?, *value)))
    }

    fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) | Object::Name(text) = self.pickle.get(id) {
            Some(text)
        } else {
            None
        }
    }

    fn list(&self, id: Id) -> Option<&[Id]> {
        if let Object::List(items) = self.pickle.get(id) { Some(items) } else { None }
    }

    fn number(&self, id: Id) -> Option<usize> {
        if let Object::Whole(number) = self.pickle.get(id) { Some(*number) } else { None }
    }

    fn numbers(&self, id: Id) -> Option<Vec<usize>> {
        self.list(id)?.iter().map(|item| self.number(*item)).collect()
    }
}

/// The type of a class of storage, or of one of PyTorch's dtypes.
fn kind(name: &str) -> Kind {
    Kind::named(match name {
        "FloatStorage" => "F32",
        "HalfStorage" => "F16",
        "BFloat16Storage" => "BF16",
        "DoubleStorage" => "F64",
        "LongStorage" => "I64",
        "IntStorage" => "I32",
        "ShortStorage" => "I16",
        "CharStorage" => "I8",
        "ByteStorage" => "U8",
        "BoolStorage" => "BOOL",
        "uint16" => "U16",
        "uint32" => "U32",
        "uint64" => "U64",
        "float8_e4m3fn" => "F8_E4M3",
        "float8_e5m2" => "F8_E5M2",
        "float8_e4m3fnuz" => "F8_E4M3FNUZ",
        "float8_e5m2fnuz" => "F8_E5M2FNUZ",
        other => other,
    })
}
