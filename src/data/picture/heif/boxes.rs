//! The boxes of ISO's base media file format, and the fields in them.

use std::io::{Read, Seek, SeekFrom};

use crate::data::picture::{Flaw, cut_short, damaged, unreadable};

pub type Name = [u8; 4];

/// What is left of a box's contents.
#[derive(Clone, Copy, Default)]
pub struct Fields<'a> {
    pub rest: &'a [u8],
    /// Where that starts in the file.
    pub position: u64,
}

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], Flaw> {
        let bytes = self.rest.split_off(..len).ok_or_else(|| damaged("a box is too short"))?;
        self.position += len as u64;
        Ok(bytes)
    }

    /// A big-endian number of `len` bytes.
    pub fn number(&mut self, len: usize) -> Result<u64, Flaw> {
        Ok(self.bytes(len)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn name(&mut self) -> Result<Name, Flaw> {
        Ok((self.number(4)? as u32).to_be_bytes())
    }

    /// The version and the flags that some boxes start with.
    pub fn version(&mut self) -> Result<(u64, u64), Flaw> {
        Ok((self.number(1)?, self.number(3)?))
    }

    /// The boxes that the rest consists of.
    pub fn boxes(mut self) -> Result<Vec<(Name, Self)>, Flaw> {
        let mut boxes = Vec::new();
        while self.rest.len() >= 8 {
            let (name, len) = self.head(self.rest.len() as u64)?;
            let position = self.position;
            boxes.push((name, Self { rest: self.bytes(len as usize)?, position }));
        }
        Ok(boxes)
    }

    /// A box's name and the length of its contents. It starts `room` bytes before its parent's end.
    fn head(&mut self, room: u64) -> Result<(Name, u64), Flaw> {
        let (len, name) = (self.number(4)?, self.name()?);
        let contents = match len {
            0 => room.checked_sub(8),
            1 => self.number(8)?.checked_sub(16),
            _ => len.checked_sub(8),
        };
        contents.map(|len| (name, len)).ok_or_else(|| damaged("a box is too short"))
    }
}

/// The contents of the `meta` box, which describes the file's pictures, and where they start.
pub fn read_meta(mut file: impl Read + Seek, file_bytes: u64) -> Result<(Vec<u8>, u64), Flaw> {
    const MAX_BYTES: u64 = 64 << 20;
    const MAX_BOXES: usize = 1000;
    let mut position = 0;
    for _ in 0..MAX_BOXES {
        if position + 16 > file_bytes {
            return Err(cut_short());
        }
        let mut head = [0; 16];
        file.seek(SeekFrom::Start(position)).map_err(unreadable)?;
        file.read_exact(&mut head).map_err(unreadable)?;
        let mut fields = Fields { rest: &head, position };
        let (name, len) = fields.head(file_bytes - position)?;
        if len > file_bytes - fields.position {
            return Err(cut_short());
        }
        position = fields.position + len;
        if &name == b"meta" && len <= MAX_BYTES {
            let mut contents = vec![0; len as usize];
            file.seek(SeekFrom::Start(fields.position)).map_err(unreadable)?;
            file.read_exact(&mut contents).map_err(unreadable)?;
            return Ok((contents, fields.position));
        }
        if &name == b"moov" && position == file_bytes {
            break;
        }
    }
    Err("has no still picture; save one of its frames as PNG".into())
}
