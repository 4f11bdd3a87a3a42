//! Long lists of numbers, in memory or in a mapped file.

use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock, Weak};
use std::{fmt, io, slice};

use memmap2::MmapRaw;

use crate::system;

/// The numbers that are worked on at a time, where a list is gone through from end to end.
pub const PIECE: usize = 1 << 22;

/// The maps of all lists, so that code which is lent only a slice can [`release`] it.
static MAPS: RwLock<Vec<Weak<MmapRaw>>> = RwLock::new(Vec::new());

pub enum HostBuffer {
    Memory(Vec<f32>),
    /// Nothing else reads or writes the map.
    Disk(Arc<MmapRaw>),
}

impl HostBuffer {
    /// Zeros, in a nameless file in `folder` if there is one.
    pub fn zeros(len: usize, folder: Option<&Path>) -> io::Result<Self> {
        let Some(folder) = folder.filter(|_| len > 0) else { return Ok(vec![0.0; len].into()) };
        let file = tempfile::tempfile_in(folder)?;
        let bytes = 4 * len as u64;
        // Writing to a map on a full disk would kill the process, so the room is taken now.
        match fs4::FileExt::allocate(&file, bytes) {
            Err(error) if error.kind() != io::ErrorKind::Unsupported => return Err(error),
            _ => file.set_len(bytes)?,
        }
        let map = Arc::new(MmapRaw::map_raw(&file)?);
        let mut maps = MAPS.write().unwrap_or_else(PoisonError::into_inner);
        maps.retain(|map| map.strong_count() > 0);
        maps.push(Arc::downgrade(&map));
        Ok(Self::Disk(map))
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
            Self::Disk(map) => unsafe { slice::from_raw_parts(map.as_ptr().cast(), map.len() / 4) },
        }
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        match self {
            Self::Memory(values) => values,
            // SAFETY: as above, and this list alone gives access to the map.
            Self::Disk(map) => unsafe {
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
            HostBuffer::Disk(_) => list.to_vec(),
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
            assert!(*list == *counted && matches!(list, HostBuffer::Disk(_)) == place.is_some());
        }
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
