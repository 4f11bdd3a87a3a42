//! Long lists of numbers, in memory or in a mapped file, which processes may share.

use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock, Weak};
use std::{fmt, io, slice};

use memmap2::MmapRaw;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::system;

/// The numbers that are worked on at a time, where a list is gone through from end to end.
pub const PIECE: usize = 1 << 22;

/// The maps of all lists on the disk, so that code which is lent only a slice can [`release`] it.
static MAPS: RwLock<Vec<Weak<MmapRaw>>> = RwLock::new(Vec::new());

pub enum HostBuffer {
    Memory(Vec<f32>),
    /// Nothing else writes a part of its file while this list reads or writes that part.
    Mapped(Arc<MmapRaw>),
}

impl HostBuffer {
    /// Zeros, in a nameless file in `folder` if there is one.
    pub fn zeros(len: usize, folder: Option<&Path>) -> io::Result<Self> {
        let Some(folder) = folder.filter(|_| len > 0) else { return Ok(vec![0.0; len].into()) };
        Ok(Self::on_disk(MmapRaw::map_raw(&zeros_on_disk(len, folder)?)?))
    }

    fn on_disk(map: MmapRaw) -> Self {
        let map = Arc::new(map);
        let mut maps = MAPS.write().unwrap_or_else(PoisonError::into_inner);
        maps.retain(|map| map.strong_count() > 0);
        maps.push(Arc::downgrade(&map));
        Self::Mapped(map)
    }
}

fn zeros_on_disk(len: usize, folder: &Path) -> io::Result<File> {
    let file = tempfile::tempfile_in(folder)?;
    let bytes = 4 * len as u64;
    // Writing to a map on a full disk would kill the process, so the room is taken now.
    match fs4::FileExt::allocate(&file, bytes) {
        Err(error) if error.kind() != io::ErrorKind::Unsupported => Err(error),
        _ => file.set_len(bytes).map(|()| file),
    }
}

/// A list that this process and those that it starts can all map. It has no name, so it outlives none.
#[derive(Clone, Serialize, Deserialize)]
pub struct SharedBuffer {
    number: usize,
    is_on_disk: bool,
    /// In the process that made it, this keeps the number good.
    #[serde(skip)]
    _file: Option<Arc<File>>,
}

impl SharedBuffer {
    /// As [`HostBuffer::zeros`].
    pub fn zeros(len: usize, folder: Option<&Path>) -> io::Result<Self> {
        let file = match folder {
            Some(folder) => zeros_on_disk(len, folder)?,
            None => system::memory_file()?,
        };
        file.set_len(4 * len as u64)?;
        let number = system::bequeath(&file)?;
        Ok(Self { number, is_on_disk: folder.is_some(), _file: Some(Arc::new(file)) })
    }

    /// Those who map it must agree on whose turn it is to write.
    pub fn map(&self) -> io::Result<HostBuffer> {
        let map = system::map_inherited(self.number)?;
        Ok(if self.is_on_disk {
            HostBuffer::on_disk(map)
        } else {
            HostBuffer::Mapped(Arc::new(map))
        })
    }
}

/// Stops part of a list on the disk from counting as this process's memory. It keeps its numbers,
/// and any other slice is left alone.
pub fn release<T>(part: &[T]) {
    /// The most that one page fault maps.
    const AROUND: usize = 2 << 20;
    let maps = MAPS.read().unwrap_or_else(PoisonError::into_inner);
    for map in maps.iter().filter_map(Weak::upgrade) {
        let start = part.as_ptr().addr().wrapping_sub(map.as_ptr().addr());
        if start < map.len() {
            let end = map.len().min(start + size_of_val(part) + AROUND);
            system::release_shared_pages(&map, start.saturating_sub(AROUND)..end);
        }
    }
}

/// Sets a list to zeros, a piece at a time.
pub fn clear(list: &mut [f32]) {
    for piece in list.chunks_mut(PIECE) {
        piece.par_chunks_mut(1 << 16).for_each(|part| part.fill(0.0));
        release(piece);
    }
}

/// Copies as much as `to` has room for, a piece at a time.
pub fn copy(to: &mut [f32], from: &[f32]) {
    for (to, from) in to.chunks_mut(PIECE).zip(from.chunks(PIECE)) {
        to.copy_from_slice(from);
        [&*to, from].into_iter().for_each(release);
    }
}

/// Calls `work` on each piece of a list in turn, and releases it.
pub fn each_piece<E>(list: &[f32], mut work: impl FnMut(&[f32]) -> Result<(), E>) -> Result<(), E> {
    list.chunks(PIECE).try_for_each(|piece| work(piece).map(|()| release(piece)))
}

impl Deref for HostBuffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match self {
            Self::Memory(values) => values,
            // SAFETY: the map starts on a page, its file has no name, and any bits are an f32.
            Self::Mapped(map) => unsafe {
                slice::from_raw_parts(map.as_ptr().cast(), map.len() / 4)
            },
        }
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        match self {
            Self::Memory(values) => values,
            // SAFETY: as above, and nothing else in this process has this map.
            Self::Mapped(map) => unsafe {
                slice::from_raw_parts_mut(map.as_mut_ptr().cast(), map.len() / 4)
            },
        }
    }
}

impl From<Vec<f32>> for HostBuffer {
    fn from(values: Vec<f32>) -> Self {
        Self::Memory(values)
    }
}

impl From<HostBuffer> for Vec<f32> {
    fn from(list: HostBuffer) -> Self {
        match list {
            HostBuffer::Memory(values) => values,
            HostBuffer::Mapped(_) => list.to_vec(),
        }
    }
}

impl Default for HostBuffer {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl PartialEq for HostBuffer {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl fmt::Debug for HostBuffer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} numbers from {:?}", self.len(), &self[..self.len().min(8)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_keeps_its_numbers_when_released_and_leaves_no_file() {
        let folder = tempfile::tempdir().unwrap();
        let counted = Vec::from_iter((0..1 << 21).map(|i| i as f32));
        for place in [None, Some(folder.path())] {
            let mut list = HostBuffer::zeros(counted.len(), place).unwrap();
            assert!(list.iter().all(|value| *value == 0.0));
            list.copy_from_slice(&counted);
            [&list[..], &list[1001..5003]].into_iter().for_each(release);
            assert!(*list == *counted && matches!(list, HostBuffer::Mapped(_)) == place.is_some());
        }
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
