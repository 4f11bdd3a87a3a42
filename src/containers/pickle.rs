//! Python's pickles, read as plain data. A class or a function is only ever a name, and a call is
//! only ever a record of one, so nothing in a file can run.
//!
//! The pickle crates either stop at PyTorch's persistent ids or copy every tensor out of the file.

use std::collections::HashMap;

use super::Cursor;

/// An object's place in its [`Pickle`]. Objects refer to each other by these, so that a cycle or a
/// deep nest costs nothing.
pub type Id = usize;

pub enum Object {
    Whole(usize),
    Text(String),
    /// A tuple, a list or a set.
    List(Vec<Id>),
    /// A dict, with keys and values in turn.
    Dict(Vec<Id>),
    /// The name of a class or a function, without its module.
    Name(String),
    Call {
        callee: Id,
        arguments: Id,
    },
    /// What the pickle leaves to its reader.
    Persistent(Id),
    /// Anything that a list of tensors has no use for.
    Opaque,
}

#[derive(Default)]
pub struct Pickle {
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl Pickle {
    /// The pickle's objects and the outermost one, or `None` if it is damaged.
    pub fn read(bytes: &[u8]) -> Option<(Self, Id)> {
        let mut pickle = Self::default();
        let mut cursor = Cursor(bytes);
        loop {
            match cursor.take(1)?[0] {
                b'.' => return pickle.stack.pop().map(|root| (pickle, root)),
                code => pickle.step(code, &mut cursor)?,
            }
        }
    }

    pub fn get(&self, id: Id) -> &Object {
        &self.objects[id]
    }

    /// Does what one opcode of protocols 1 to 5 says.
    fn step(&mut self, code: u8, cursor: &mut Cursor) -> Option<()> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let object = match code {
            // The protocol, and a frame's length.
            0x80 => return cursor.take(1).map(drop),
            0x95 => return cursor.take(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            // Dropping a value, an object's state, or all since the mark.
            b'0' | b'b' => return self.stack.pop().map(drop),
            b'1' => return self.marked().map(drop),
            b'q' => return self.remember(cursor.number(1)?),
            b'r' => return self.remember(cursor.number(4)?),
            0x94 => return self.remember(self.memo.len()),
            b'h' => return self.recall(cursor.number(1)?),
            b'j' => return self.recall(cursor.number(4)?),
            // Adding to a container.
            b'a' => return self.last(1).and_then(|items| self.extend(items)),
            b's' => return self.last(2).and_then(|items| self.extend(items)),
            b'e' | b'u' | 0x90 => return self.marked().and_then(|items| self.extend(items)),

            b'K' => Object::Whole(cursor.number(1)?),
            b'M' => Object::Whole(cursor.number(2)?),
            b'J' => whole(cursor.take(4)?),
            0x8A => whole(cursor.counted(1)?),
            b'U' | 0x8C => Object::Text(text(cursor.counted(1)?)),
            b'T' | b'X' => Object::Text(text(cursor.counted(4)?)),
            0x8D => Object::Text(text(cursor.counted(8)?)),
            b')' | b']' | 0x8F => Object::List(Vec::new()),
            0x85..=0x87 => Object::List(self.last(usize::from(code - 0x84))?),
            b't' | b'l' | 0x91 => Object::List(self.marked()?),
            b'}' => Object::Dict(Vec::new()),
            b'd' => Object::Dict(self.marked()?),
            b'c' => Object::Name(text(line(cursor).and_then(|_module| line(cursor))?)),
            0x93 => match self.last(2).map(|parts| self.get(parts[1]))? {
                Object::Text(name) => Object::Name(name.clone()),
                _ => return None,
            },
            b'R' | 0x81 | 0x92 => {
                let parts = self.last(if code == 0x92 { 3 } else { 2 })?;
                match self.get(parts[0]) {
                    Object::Name(name) if name == "OrderedDict" => Object::Dict(Vec::new()),
                    _ => Object::Call { callee: parts[0], arguments: parts[1] },
                }
            }
            b'Q' => Object::Persistent(self.stack.pop()?),

            // None, booleans, floats, huge numbers and bytes.
            b'N' | 0x88 | 0x89 => Object::Opaque,
            b'G' => cursor.take(8).map(|_| Object::Opaque)?,
            b'C' => cursor.counted(1).map(|_| Object::Opaque)?,
            b'B' | 0x8B => cursor.counted(4).map(|_| Object::Opaque)?,
            0x8E | 0x96 => cursor.counted(8).map(|_| Object::Opaque)?,
            b'I' | b'L' | b'F' => line(cursor).map(|_| Object::Opaque)?,
            _ => return None,
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Some(())
    }

    fn last(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn marked(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.last(self.stack.len().checked_sub(mark)?)
    }

    /// What is added to an instance of an unknown class is dropped with it.
    fn extend(&mut self, items: Vec<Id>) -> Option<()> {
        if let Object::List(container) | Object::Dict(container) =
            &mut self.objects[*self.stack.last()?]
        {
            container.extend(items);
        }
        Some(())
    }

    fn remember(&mut self, slot: usize) -> Option<()> {
        self.memo.insert(slot, *self.stack.last()?);
        Some(())
    }

    fn recall(&mut self, slot: usize) -> Option<()> {
        self.stack.push(*self.memo.get(&slot)?);
        Some(())
    }
}

/// A signed number. No size or offset is negative or huge.
fn whole(bytes: &[u8]) -> Object {
    let number =
        Cursor(bytes).number(bytes.len()).filter(|_| bytes.last().is_none_or(|last| *last < 0x80));
    number.map_or(Object::Opaque, Object::Whole)
}

fn line<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
    cursor.take(cursor.0.iter().position(|byte| *byte == b'\n')? + 1).map(<[u8]>::trim_ascii_end)
}
