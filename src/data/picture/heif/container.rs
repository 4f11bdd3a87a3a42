//! The items of a HEIF file: its pictures and their tiles, with their properties and their data.

use std::collections::HashMap;
use std::ops::Range;

use super::boxes::{Fields, Name};
use crate::data::picture::{Flaw, cut_short, damaged};

const ALPHA_KINDS: [&[u8]; 2] =
    [b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha\0", b"urn:mpeg:hevc:2015:auxid:1\0"];

#[derive(Default)]
pub struct Item<'a> {
    pub id: u64,
    pub kind: Name,
    /// In the order in which they apply.
    pub properties: Vec<(Name, Fields<'a>)>,
    /// Where its data is in the file.
    extents: Vec<Range<u64>>,
}

impl<'a> Item<'a> {
    pub fn properties(&self, name: &'a Name) -> impl Iterator<Item = Fields<'a>> {
        self.properties.iter().filter(move |property| property.0 == *name).map(|found| found.1)
    }

    /// Its width and height as it is stored.
    pub fn size(&self) -> Result<(u32, u32), Flaw> {
        let mut fields =
            self.properties(b"ispe").next().ok_or_else(|| damaged("it has no size"))?;
        fields.version()?;
        Ok((fields.number(4)? as u32, fields.number(4)? as u32))
    }

    pub fn data(&self, file: &[u8]) -> Result<Vec<u8>, Flaw> {
        let mut data = Vec::new();
        for extent in &self.extents {
            let part = file.get(extent.start as usize..extent.end as usize);
            data.extend(part.filter(|_| data.len() < file.len()).ok_or_else(cut_short)?);
        }
        Ok(data)
    }

    pub fn is_within(&self, file_bytes: u64) -> bool {
        self.extents.iter().all(|extent| extent.end <= file_bytes)
    }

    fn is_alpha(&self) -> bool {
        let mut kinds = self.properties(b"auxC").filter_map(|fields| fields.rest.get(4..));
        kinds.any(|kind| ALPHA_KINDS.iter().any(|alpha| kind.starts_with(alpha)))
    }
}

struct Reference {
    kind: Name,
    from: u64,
    to: Vec<u64>,
    /// Where its kind is written in the file.
    position: u64,
}

#[derive(Default)]
pub struct Container<'a> {
    primary: u64,
    items: HashMap<u64, Item<'a>>,
    references: Vec<Reference>,
    /// Where the file gives an item a crop, a turn or a mirror.
    transform_indices: Vec<Range<usize>>,
}

impl<'a> Container<'a> {
    pub fn parse(mut meta: Fields<'a>, file_bytes: u64) -> Result<Self, Flaw> {
        meta.version()?;
        let boxes = meta.boxes()?;
        let find = |name: &Name| boxes.iter().find(|found| found.0 == *name).map(|found| found.1);
        let require = |name| find(name).ok_or_else(|| damaged("it does not list its pictures"));

        let mut pitm = require(b"pitm")?;
        let (version, _) = pitm.version()?;
        let primary = pitm.number(if version == 0 { 2 } else { 4 })?;
        let mut container = Self { primary, ..Self::default() };
        container.read_kinds(require(b"iinf")?)?;
        container.read_extents(require(b"iloc")?, find(b"idat").unwrap_or_default(), file_bytes)?;
        container.read_properties(require(b"iprp")?)?;
        find(b"iref").map(|iref| container.read_references(iref)).transpose()?;
        Ok(container)
    }

    pub fn primary(&self) -> Result<&Item<'a>, Flaw> {
        self.item(self.primary)
    }

    /// The items that a derived picture is made of, or else the picture itself.
    pub fn tiles(&self, item: &Item) -> Result<Vec<&Item<'a>>, Flaw> {
        let ids = Vec::from_iter(self.targets(b"dimg", item.id));
        let ids = if ids.is_empty() { vec![item.id] } else { ids };
        ids.into_iter().map(|id| self.item(id)).collect()
    }

    /// The primary picture's.
    pub fn alpha(&self) -> Option<&Item<'a>> {
        let attached = self.references.iter().filter(|found| found.to.contains(&self.primary));
        attached
            .filter(|found| self.gives_alpha(found))
            .find_map(|found| self.items.get(&found.from))
    }

    pub fn is_premultiplied(&self) -> bool {
        self.targets(b"prem", self.primary).next().is_some()
    }

    /// A copy of the `file` that says only how to decode its pixels. Old versions of libheif refuse
    /// the references to newer iPhones' gain maps, and cannot be told to leave an alpha unturned.
    pub fn stripped(&self, file: &[u8]) -> Vec<u8> {
        let mut copy = file.to_vec();
        for reference in &self.references {
            if &reference.kind != b"dimg" && !self.gives_alpha(reference) {
                copy[reference.position as usize..][..4].copy_from_slice(b"free");
            }
        }
        self.transform_indices.iter().for_each(|index| copy[index.clone()].fill(0));
        copy
    }

    fn gives_alpha(&self, reference: &Reference) -> bool {
        &reference.kind == b"auxl" && self.items.get(&reference.from).is_some_and(Item::is_alpha)
    }

    fn item(&self, id: u64) -> Result<&Item<'a>, Flaw> {
        self.items.get(&id).ok_or_else(|| damaged("a part of it is missing"))
    }

    fn targets(&self, kind: &Name, from: u64) -> impl Iterator<Item = u64> {
        let matching = self.references.iter().filter(move |it| it.kind == *kind && it.from == from);
        matching.flat_map(|found| found.to.iter().copied())
    }

    fn read_kinds(&mut self, mut iinf: Fields) -> Result<(), Flaw> {
        let (version, _) = iinf.version()?;
        let _count = iinf.number(if version == 0 { 2 } else { 4 })?;
        for (_, mut infe) in iinf.boxes()? {
            let (version @ 2.., _) = infe.version()? else { continue };
            let id = infe.number(if version == 2 { 2 } else { 4 })?;
            let _protection = infe.number(2)?;
            self.items.insert(id, Item { id, kind: infe.name()?, ..Item::default() });
        }
        Ok(())
    }

    fn read_extents(
        &mut self,
        mut iloc: Fields,
        idat: Fields,
        file_bytes: u64,
    ) -> Result<(), Flaw> {
        let (version, _) = iloc.version()?;
        let sizes = iloc.number(2)? as usize;
        let [offset_size, length_size, base_size, index_size] =
            [12, 8, 4, 0].map(|at| sizes >> at & 15);
        let index_size = if version == 0 { 0 } else { index_size };
        let id_size = if version < 2 { 2 } else { 4 };
        for _ in 0..iloc.number(id_size)? {
            let id = iloc.number(id_size)?;
            let is_in_idat = version > 0 && iloc.number(2)? & 15 == 1;
            let (origin, end) = match is_in_idat {
                true => (idat.position, idat.position + idat.rest.len() as u64),
                false => (0, file_bytes),
            };
            let _source = iloc.number(2)?;
            let base = origin.saturating_add(iloc.number(base_size)?);
            // Extents that have no length reach to the end, so only one makes sense.
            let count = iloc.number(2)?;
            if count > 1 && length_size == 0 {
                return Err(damaged("its parts have no lengths"));
            }
            for _ in 0..count {
                iloc.bytes(index_size)?;
                let start = base.saturating_add(iloc.number(offset_size)?);
                let extent = match iloc.number(length_size)? {
                    0 => start..end,
                    len => start..start.saturating_add(len),
                };
                self.items.entry(id).and_modify(|item| item.extents.push(extent));
            }
        }
        Ok(())
    }

    fn read_properties(&mut self, iprp: Fields<'a>) -> Result<(), Flaw> {
        let boxes = iprp.boxes()?;
        let ipco = boxes.iter().find(|found| &found.0 == b"ipco").map(|found| found.1);
        let properties = ipco.unwrap_or_default().boxes()?;
        for (_, mut ipma) in boxes.into_iter().filter(|found| &found.0 == b"ipma") {
            let (version, flags) = ipma.version()?;
            // An index starts at 1, and its highest bit says whether the property is essential.
            let (index_size, mask) = if flags & 1 == 1 { (2, 0x7FFF) } else { (1, 0x7F) };
            for _ in 0..ipma.number(4)? {
                let id = ipma.number(if version == 0 { 2 } else { 4 })?;
                for _ in 0..ipma.number(1)? {
                    let start = ipma.position as usize;
                    let index = (ipma.number(index_size)? as usize & mask).checked_sub(1);
                    let property = index.and_then(|index| properties.get(index));
                    if property.is_some_and(|(name, _)| matches!(name, b"clap" | b"irot" | b"imir"))
                    {
                        self.transform_indices.push(start..start + index_size);
                    }
                    self.items.entry(id).and_modify(|item| item.properties.extend(property));
                }
            }
        }
        Ok(())
    }

    fn read_references(&mut self, mut iref: Fields) -> Result<(), Flaw> {
        let id_size = if iref.version()?.0 == 0 { 2 } else { 4 };
        for (kind, mut fields) in iref.boxes()? {
            let position = fields.position - 4;
            let from = fields.number(id_size)?;
            let to = (0..fields.number(2)?).map(|_| fields.number(id_size));
            self.references.push(Reference {
                kind,
                from,
                to: to.collect::<Result<_, _>>()?,
                position,
            });
        }
        Ok(())
    }
}
