//! An open GPU: its limits, its memory, and which of its faster paths may be used.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use burn::backend::DispatchDevice;
use cubecl::bytes::Bytes;
use cubecl::client::Client;
use cubecl::future::block_on;
use cubecl::server::{Handle, ServerError};
use cubecl_environment::stream::StreamId;

use super::cublas::Cublas;
use super::paths::{Path, Switches};
use super::tile::{Tile, Units};
use crate::arena::ALIGNMENT;
use crate::{DType, DeviceError};

/// Copies are cut into pieces of this size, which bounds the driver's staging memory.
const PIECE: usize = 16 << 20;
/// After queueing this much, uploads wait for the device, so that staging memory cannot pile up.
const BACKLOG: usize = 128 << 20;

/// Which of a card's two streams a copy goes on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// In order with the kernels.
    Main,
    /// Beside them. On CUDA, CubeCL stages each piece in pinned memory, which the card reaches alone.
    Aside,
}

/// Lets the self-check reach, with small products, the ways that large ones go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Forced {
    Tile(usize, usize),
    Cublas,
}

/// An open GPU.
pub struct Card {
    pub(crate) client: Client,
    /// The same card on a second stream, for copies that overlap with kernels.
    aside: Client,
    copying_aside: AtomicBool,
    dtypes: Vec<DType>,
    switches: Switches,
    cuda_index: Option<usize>,
    cublas: OnceLock<Option<Cublas>>,
    forced: Mutex<Option<Forced>>,
    launches: AtomicU64,
    detours: AtomicU64,
    backlog: AtomicUsize,
    wrong: Option<Wrong>,
    /// It computes nothing, so its results are not to be compared.
    #[cfg(test)]
    pub(crate) is_hollow: bool,
}

/// Where attention is made wrong on purpose, to show that the self-check notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wrong {
    OnUnits,
    In(DType),
    Always,
}

impl Card {
    /// The GPU behind a Burn device, or `None` for Burn's CPU.
    pub fn new(device: &burn::tensor::Device) -> Option<Self> {
        let DispatchDevice::Cube(cube) = device.as_dispatch() else { return None };
        let supported = |dtype: &DType| {
            device.supports_dtype(match dtype {
                DType::F32 => burn::tensor::DType::F32,
                DType::F16 => burn::tensor::DType::F16,
                DType::BF16 => burn::tensor::DType::BF16,
            })
        };
        let dtypes = DType::ALL.into_iter().filter(supported).collect();
        let index = if let cubecl::Device::Cuda(card) = cube { Some(card.index) } else { None };
        Some(Self::around(cube.client(), dtypes, index))
    }

    pub(crate) fn around(client: Client, dtypes: Vec<DType>, cuda_index: Option<usize>) -> Self {
        let [client, aside] = [StreamId::current(), StreamId::allocate()].map(|stream| {
            let mut client = client.clone();
            // SAFETY: this only stops the stream from following the calling thread. Memory is
            // reused as soon as a tensor is dropped, which is sound as all kernels share a stream.
            unsafe { client.set_stream(stream) };
            client
        });
        Self {
            client,
            aside,
            copying_aside: AtomicBool::new(false),
            dtypes,
            switches: Switches::default(),
            cuda_index,
            cublas: OnceLock::new(),
            forced: Mutex::new(None),
            launches: AtomicU64::new(0),
            detours: AtomicU64::new(0),
            backlog: AtomicUsize::new(0),
            wrong: None,
            #[cfg(test)]
            is_hollow: false,
        }
    }

    pub fn with_wrong_attention(self, wrong: Option<Wrong>) -> Self {
        Self { wrong, ..self }
    }

    pub(crate) fn is_attention_wrong(&self, dtype: DType, on_units: bool) -> bool {
        self.wrong.is_some_and(|wrong| match wrong {
            Wrong::OnUnits => on_units,
            Wrong::In(own) => own == dtype,
            Wrong::Always => true,
        })
    }

    /// CubeCL's name for the runtime and its kernel language, such as `wgpu<spirv>`.
    pub fn runtime(&self) -> &'static str {
        self.client.name()
    }

    /// The types that the card can store.
    pub fn dtypes(&self) -> &[DType] {
        &self.dtypes
    }

    /// The largest tensor, in bytes. Kernels address bytes with 32 bits.
    pub fn largest_buffer(&self) -> u64 {
        self.client.properties().memory.max_page_size.min(1 << 31) / ALIGNMENT * ALIGNMENT
    }

    /// Whether the card has `path` for tensors of `dtype`, and it has not failed.
    pub fn offers(&self, path: Path, dtype: DType) -> bool {
        let has = match path {
            Path::ProductUnits | Path::AttentionUnits => self.units(dtype).is_some(),
            Path::Cublas => dtype != DType::F32 && self.cublas().is_some(),
            Path::Replay => true,
        };
        has && !self.switches.is_barred(path)
    }

    pub fn uses(&self, path: Path) -> bool {
        self.switches.is_on(path)
    }

    pub fn paths_in_use(&self) -> Vec<Path> {
        Path::ALL.into_iter().filter(|path| self.uses(*path)).collect()
    }

    pub fn turn_on(&self, path: Path) {
        self.switches.turn_on(path);
    }

    pub(crate) fn bar(&self, path: Path) {
        self.switches.bar(path);
    }

    /// The matrix units that `path` may use for `dtype`.
    pub(crate) fn units_for(&self, path: Path, dtype: DType) -> Option<Units> {
        self.units(dtype).filter(|_| self.uses(path))
    }

    pub(crate) fn cublas(&self) -> Option<&Cublas> {
        self.cublas.get_or_init(|| Cublas::open(self.cuda_index?)).as_ref()
    }

    pub(crate) fn force(&self, way: Option<Forced>) {
        *self.forced.lock().unwrap_or_else(PoisonError::into_inner) = way;
    }

    pub(crate) fn forced(&self) -> Option<Forced> {
        *self.forced.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a launch, and gives the client for it.
    pub(crate) fn launch(&self) -> &Client {
        self.launches.fetch_add(1, Ordering::Relaxed);
        &self.client
    }

    pub(crate) fn take_launches(&self) -> u64 {
        self.launches.swap(0, Ordering::Relaxed)
    }

    /// Counts something other than a launch: a copy, a wait, or a call to a library.
    pub(crate) fn detour(&self) {
        self.detours.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn detours(&self) -> u64 {
        self.detours.load(Ordering::Relaxed)
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.client.properties().hardware.max_shared_memory_size
    }

    /// The largest usable shape that sums in f32. f32 itself has none, as TF32 would round it.
    fn units(&self, dtype: DType) -> Option<Units> {
        let properties = self.client.properties();
        let widest_plane = properties.hardware.plane_size_max as usize;
        let shapes = properties.features.matmul.cmma.iter().filter(|shape| {
            let types = [shape.a_type, shape.b_type, shape.cd_type];
            dtype != DType::F32 && types == [dtype.elem(), dtype.elem(), DType::F32.elem()]
        });
        shapes
            .filter_map(|shape| Units::new([shape.m, shape.n, shape.k], widest_plane))
            .filter(|units| Tile::new([64, 64, 32], Some(*units)).is_some())
            .max_by_key(|units| (units.m * units.n, units.k == 16, units.m))
    }

    /// A buffer of its own, outside CubeCL's pools, whose pages would round it up.
    pub(crate) fn allocate(&self, bytes: u64) -> Result<Handle, DeviceError> {
        let client = &self.client;
        let handle = client.memory_dedicated_allocation((), |()| client.empty(bytes as usize));
        // A refusal shows only once the buffer is used.
        let first_word = part(&handle, 0, 4);
        self.write(Stream::Main, &first_word, &[0; 4]);
        self.read(Stream::Main, &first_word, &mut [0; 4])
            .map_err(|_| DeviceError::Refused { bytes })?;
        Ok(handle)
    }

    /// Returns dropped buffers to the driver. A card that has failed may be unable to.
    pub(crate) fn release(&self) {
        self.client.memory_cleanup().ok();
        self.sync().ok();
    }

    pub(crate) fn write(&self, stream: Stream, handle: &Handle, bytes: &[u8]) {
        for (index, piece) in bytes.chunks(PIECE).enumerate() {
            if stream == Stream::Main
                && self.backlog.fetch_add(piece.len(), Ordering::Relaxed) > BACKLOG
            {
                // A failure stays with the device, and the next read reports it.
                self.sync().ok();
            }
            let mut words = Vec::with_capacity(piece.len().next_multiple_of(4));
            words.extend_from_slice(piece);
            words.resize(piece.len().next_multiple_of(4), 0);
            self.on(stream)
                .write(&part(handle, index * PIECE, words.len()), Bytes::from_bytes_vec(words));
        }
    }

    pub(crate) fn read(
        &self,
        stream: Stream,
        handle: &Handle,
        bytes: &mut [u8],
    ) -> Result<(), DeviceError> {
        for (index, piece) in bytes.chunks_mut(PIECE).enumerate() {
            let source = part(handle, index * PIECE, piece.len().next_multiple_of(4));
            let words = self.on(stream).read_one(source).map_err(driver_error)?;
            piece.copy_from_slice(&words[..piece.len()]);
        }
        if stream == Stream::Main {
            self.backlog.store(0, Ordering::Relaxed);
        }
        Ok(())
    }

    fn on(&self, stream: Stream) -> &Client {
        self.detour();
        if stream == Stream::Main {
            return &self.client;
        }
        if !self.copying_aside.swap(true, Ordering::Relaxed) {
            // Starts the kernels that the copy is to overlap with.
            self.client.flush().ok();
        }
        &self.aside
    }

    pub(crate) fn sync(&self) -> Result<(), DeviceError> {
        self.detour();
        self.backlog.store(0, Ordering::Relaxed);
        if self.copying_aside.swap(false, Ordering::Relaxed) {
            block_on(self.aside.sync()).map_err(driver_error)?;
        }
        block_on(self.client.sync()).map_err(driver_error)
    }
}

fn part(handle: &Handle, start: usize, bytes: usize) -> Handle {
    let beyond = handle.size_in_used() - (start + bytes) as u64;
    handle.clone().offset_start(start as u64).offset_end(beyond)
}

/// CubeCL's errors run to many lines and end in a backtrace.
pub(super) fn driver_error(error: ServerError) -> DeviceError {
    let text = error.to_string();
    let lines = text.lines().map(str::trim).take_while(|line| !line.starts_with("Backtrace"));
    let words: Vec<_> = lines.filter(|line| !line.is_empty()).take(8).collect();
    DeviceError::Driver(words.join(" "))
}
