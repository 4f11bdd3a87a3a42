//! A state's file, which `docs/formats.md` describes.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek};

use lorakiln_shaders::DType;
use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};

use super::{Record, State};
use crate::containers::{LazyTensor, Safetensors, TensorFile, writer};
use crate::host_buffer::{HostBuffer, PIECE, each_piece, release};
use crate::train::LossScale;
use crate::train::optimizer::Optimizer;

const VERSION: u32 = 3;
const VERSION_KEY: &str = "lorakiln_state_version";
/// The optimizer's lists.
const TENSORS: [&str; 5] = ["values", "first_moment", "second_moment", "extra", "average"];
/// The index of the EMA among [`TENSORS`].
const EMA: usize = 4;
/// The last tensor, which is bytes.
const PICTURES: &str = "pictures";
/// Far more than any settings take.
const MAX_HEADER_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    settings: BTreeMap<String, String>,
    started: u64,
    step: usize,
    loss_scale: LossScale,
    /// BLAKE3 of the lists, since version 2 of their lengths and the fields above, and since
    /// version 3 of the record and the pictures.
    checksum: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Damaged,
    Newer,
}

/// A state without its lists, and their lengths.
pub struct Outline {
    pub state: State,
    pub lengths: [usize; 5],
}

pub fn is_state(file: &TensorFile) -> bool {
    file.metadata(VERSION_KEY).is_some()
}

impl State {
    /// The state as a file. It borrows the lists, as a copy may be gigabytes.
    pub fn file(&self) -> Safetensors<'_> {
        let mut head = Head {
            version: VERSION,
            header: Header {
                settings: self.settings.clone(),
                started: self.started,
                step: self.optimizer.step,
                loss_scale: self.scale,
                checksum: String::new(),
            },
            record: serde_json::to_string(&self.record).expect("a record is plain data"),
        };
        head.header.checksum = head.checksum_of(self);
        let run = serde_json::to_string(&head.header).expect("a header is plain data");
        let metadata = [(VERSION_KEY, VERSION.to_string()), ("run", run), ("record", head.record)];

        let lists = TENSORS.into_iter().zip(self.optimizer.lists());
        let lists = lists.map(|(key, list)| LazyTensor {
            key: key.into(),
            dtype: writer::name(DType::F32).into(),
            shape: vec![list.len()],
            len: size_of_val(list),
            write: Box::new(move |to| {
                each_piece(list, |piece| to.write_all(bytemuck::cast_slice(piece)))
            }),
        });
        let pictures = LazyTensor {
            key: PICTURES.into(),
            dtype: "U8".into(),
            shape: vec![self.pictures.len()],
            len: self.pictures.len(),
            write: Box::new(|to| to.write_all(&self.pictures)),
        };
        let tensors = lists.chain([pictures]).filter(|tensor| tensor.len > 0).collect();
        Safetensors::new(tensors, &metadata.map(|(key, text)| (key.into(), text)).into())
    }

    /// Reads a file of `len` bytes. Unless it is read `whole`, a state is not checked, and has only
    /// the [`Optimizer::result`], for saving the LoRA.
    pub fn read(mut from: impl Read, len: u64, whole: bool) -> Result<Self, Unreadable> {
        let opened = Opened::read(&mut from, len)?;
        if whole {
            let lists = opened.lengths().map(|len| vec![0.0; len].into());
            return opened.fill(from, lists);
        }
        let result_index = if opened.lengths()[EMA] > 0 { EMA } else { 0 };
        let mut lists = <[HostBuffer; 5]>::default();
        for (index, len) in &opened.lists {
            if *index == result_index {
                lists[0] = vec![0.0; *len].into();
                read_list(&mut from, &mut lists[0])?;
                break;
            }
            io::copy(&mut from.by_ref().take(4 * *len as u64), &mut io::sink())
                .map_err(|_| Unreadable::Damaged)?;
        }
        opened.head.state(lists, Vec::new())
    }

    /// Reads and checks it into `lists`, which must have its lengths.
    pub fn read_into(
        mut from: impl Read,
        len: u64,
        lists: [HostBuffer; 5],
    ) -> Result<Self, Unreadable> {
        Opened::read(&mut from, len)?.fill(from, lists)
    }

    /// Reads only what its header says, unchecked.
    pub fn read_header(mut from: impl Read, len: u64) -> Result<Self, Unreadable> {
        Opened::read(&mut from, len)?.head.state(Default::default(), Vec::new())
    }

    /// Reads all but its lists, unchecked.
    pub fn read_outline(mut from: impl Read + Seek, len: u64) -> Result<Outline, Unreadable> {
        let opened = Opened::read(&mut from, len)?;
        let lengths = opened.lengths();
        let list_bytes = 4 * lengths.iter().sum::<usize>() as i64;
        from.seek_relative(list_bytes).map_err(|_| Unreadable::Damaged)?;
        let pictures = opened.read_pictures(from)?;
        Ok(Outline { state: opened.head.state(Default::default(), pictures)?, lengths })
    }

    /// Checks a mapped state, which may be larger than memory, and gives its outline and the key of
    /// the values that are saved and drawn with.
    pub fn check(file: &TensorFile) -> Result<(Self, &'static str), Unreadable> {
        let head = Head::parse(|key| file.metadata(key))?;
        let mut hasher = blake3::Hasher::new();
        let mut pictures = Vec::new();
        let copy = |key: &str, to: &mut dyn io::Write| {
            let tensor = file.copy(key)?;
            (tensor.write)(to).ok().map(|()| tensor.len)
        };
        let lengths = TENSORS.map(|key| copy(key, &mut hasher).unwrap_or(0) / 4);
        copy(PICTURES, &mut pictures);
        if head.checksum(hasher, lengths, &pictures) != head.header.checksum {
            return Err(Unreadable::Damaged);
        }
        let result = TENSORS[if lengths[EMA] > 0 { EMA } else { 0 }];
        Ok((head.state(Default::default(), pictures)?, result))
    }
}

/// A file's metadata.
struct Head {
    version: u32,
    header: Header,
    /// It is hashed as it is written, so that later releases can add to it.
    record: String,
}

impl Head {
    fn parse<'a>(text: impl Fn(&str) -> Option<&'a str>) -> Result<Self, Unreadable> {
        let version = match text(VERSION_KEY).and_then(|version| version.parse().ok()) {
            Some(version @ 1..=VERSION) => version,
            Some(0) | None => return Err(Unreadable::Damaged),
            Some(_) => return Err(Unreadable::Newer),
        };
        let header = text("run").and_then(|run| serde_json::from_str(run).ok());
        let record = text("record").unwrap_or("{}").into();
        Ok(Self { version, header: header.ok_or(Unreadable::Damaged)?, record })
    }

    fn state(&self, lists: [HostBuffer; 5], pictures: Vec<u8>) -> Result<State, Unreadable> {
        let Header { settings, started, step, loss_scale, .. } = &self.header;
        let record: Record = serde_json::from_str(&self.record).map_err(|_| Unreadable::Damaged)?;
        Ok(State {
            settings: settings.clone(),
            started: *started,
            scale: *loss_scale,
            optimizer: Optimizer::of(*step, lists),
            record,
            pictures: pictures.into(),
        })
    }

    fn checksum_of(&self, state: &State) -> String {
        let mut hasher = blake3::Hasher::new();
        let lists = state.optimizer.lists();
        for piece in lists.iter().flat_map(|list| list.chunks(PIECE)) {
            hasher.update(bytemuck::cast_slice(piece));
            release(piece);
        }
        self.checksum(hasher, lists.map(<[f32]>::len), &state.pictures)
    }

    /// `hasher` has had the lists.
    fn checksum(&self, mut hasher: blake3::Hasher, lengths: [usize; 5], pictures: &[u8]) -> String {
        let Header { settings, started, step, loss_scale, .. } = &self.header;
        if self.version >= 2 {
            let rest = (lengths, settings, started, step, loss_scale);
            serde_json::to_writer(&mut hasher, &rest).expect("a hasher takes any plain data");
        }
        if self.version >= 3 {
            hasher.update(self.record.as_bytes()).update(pictures);
        }
        hasher.finalize().to_string()
    }
}

/// A file that has been read up to its first tensor.
struct Opened {
    head: Head,
    /// In the file's order, each list's index among [`TENSORS`] and its length.
    lists: Vec<(usize, usize)>,
    picture_bytes: usize,
}

impl Opened {
    fn read(from: &mut impl Read, len: u64) -> Result<Self, Unreadable> {
        let tensors = read_header(from, len).ok_or(Unreadable::Damaged)?;
        let head = Head::parse(|key| Some(tensors.metadata().as_ref()?.get(key)?.as_str()))?;
        let bytes =
            |key: &str| tensors.info(key).map(|info| info.data_offsets.1 - info.data_offsets.0);
        let list =
            |key: &String| Some((TENSORS.iter().position(|known| known == key)?, bytes(key)? / 4));
        let mut keys = tensors.offset_keys();
        keys.pop_if(|last| last == PICTURES);
        let lists = keys.iter().map(list).collect::<Option<_>>().ok_or(Unreadable::Damaged)?;
        Ok(Self { head, lists, picture_bytes: bytes(PICTURES).unwrap_or(0) })
    }

    fn lengths(&self) -> [usize; 5] {
        let mut lengths = [0; 5];
        self.lists.iter().for_each(|(index, len)| lengths[*index] = *len);
        lengths
    }

    fn read_pictures(&self, mut from: impl Read) -> Result<Vec<u8>, Unreadable> {
        let mut pictures = vec![0; self.picture_bytes];
        from.read_exact(&mut pictures).map(|()| pictures).map_err(|_| Unreadable::Damaged)
    }

    fn fill(self, mut from: impl Read, mut lists: [HostBuffer; 5]) -> Result<State, Unreadable> {
        for (index, _) in &self.lists {
            read_list(&mut from, &mut lists[*index])?;
        }
        let state = self.head.state(lists, self.read_pictures(from)?)?;
        if self.head.checksum_of(&state) != self.head.header.checksum {
            return Err(Unreadable::Damaged);
        }
        Ok(state)
    }
}

fn read_list(from: &mut impl Read, list: &mut [f32]) -> Result<(), Unreadable> {
    let read = |piece: &mut [f32]| {
        from.read_exact(bytemuck::cast_slice_mut(piece)).map(|()| release(piece))
    };
    list.chunks_mut(PIECE).try_for_each(read).map_err(|_| Unreadable::Damaged)
}

/// The list of tensors, if it accounts for all `len` bytes of the file.
fn read_header(from: &mut impl Read, len: u64) -> Option<Metadata> {
    let mut length = [0; 8];
    from.read_exact(&mut length).ok()?;
    let header_len = u64::from_le_bytes(length);
    let data_len = len.checked_sub(8)?.checked_sub(header_len)?;
    if header_len > MAX_HEADER_BYTES {
        return None;
    }
    let tensors: Metadata =
        serde_json::from_reader(io::BufReader::new(from.take(header_len))).ok()?;
    (tensors.data_len() as u64 == data_len).then_some(tensors)
}
