//! An open GPU: its limits, its memory, and which of its faster paths may be used.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use burn::backend::DispatchDevice;
use cubecl::MemoryScope;
use cubecl::client::Client;
use cubecl::features::{Plane, TypeUsage};
use cubecl::future::block_on;
use cubecl::server::{Handle, ServerError};
use cubecl_environment::stream::StreamId;

use super::cuda::Cuda;
use super::pace::{Pace, Speeds};
use super::paths::{FastPath, Switches};
use super::replay::Recorder;
use super::tile::{Tile, Units};
use super::transfer::{Stream, part};
use crate::arena::ALIGNMENT;
use crate::{DType, DeviceError};

/// The first failure of work that nobody was waiting for. The next read or wait reports it.
pub(super) type Failure = Arc<Mutex<Option<DeviceError>>>;

/// An open GPU.
pub struct Card {
    pub(crate) client: Client,
    /// The same as Burn knows it. A card that only translates kernels has none.
    cube: Option<cubecl::Device>,
    pub(crate) is_on_burn: bool,
    pub(super) cuda: Option<Cuda>,
    pub(super) recorder: Mutex<Recorder>,
    pub(super) failure: Failure,
    /// Bytes that have been queued for upload since the last wait.
    pub(super) backlog: AtomicUsize,
    dtypes: Vec<DType>,
    largest_buffer: u64,
    switches: Switches,
    pace: Mutex<Pace>,
    launches: AtomicU64,
    /// The fragments of each of [`DType::ALL`].
    shapes: OnceLock<[Option<[u32; 3]>; 3]>,
    injected_fault: Option<InjectedFault>,
    is_emulated: bool,
    is_compile_only: bool,
}

/// Where a kernel is made wrong on purpose, to show that the self-check notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedFault {
    /// Attention on matrix units.
    OnUnits,
    /// Attention in the tuned kernels.
    Tuned,
    /// Attention in one type.
    In(DType),
    /// Attention in every kernel.
    Always,
    /// Every matmul of this crate's.
    Matmul,
}

impl Card {
    /// The GPU behind a Burn device, or `None` for Burn's CPU.
    pub fn new(device: &burn::tensor::Device) -> Option<Self> {
        let DispatchDevice::Cube(cube) = device.as_dispatch() else { return None };
        let client = cube.client();
        // All arithmetic is in f32, so it is enough that a type can be stored and converted.
        let supported = |dtype: &DType| {
            let usage = client.properties().type_usage(dtype.elem());
            usage.is_superset(TypeUsage::Buffer | TypeUsage::Conversion)
        };
        let dtypes = DType::ALL.into_iter().filter(supported).collect();
        let index = if let cubecl::Device::Cuda(card) = cube { Some(card.index) } else { None };
        Some(Self { cube: Some(cube.clone()), ..Self::around(client, dtypes, index) })
    }

    pub(crate) fn around(
        mut client: Client,
        dtypes: Vec<DType>,
        cuda_index: Option<usize>,
    ) -> Self {
        let stream = StreamId::current();
        let failure = Failure::default();
        // SAFETY: this only stops the stream from following the calling thread. Memory is reused
        // as soon as a tensor is dropped, which is sound as all kernels share a stream.
        unsafe { client.set_stream(stream) };
        Self {
            cuda: cuda_index.map(|index| Cuda::new(&client, stream, index, failure.clone())),
            // Kernels address bytes with 32 bits.
            largest_buffer: client.properties().memory.max_page_size.min(1 << 31),
            client,
            cube: None,
            is_on_burn: false,
            recorder: Mutex::default(),
            failure,
            backlog: AtomicUsize::new(0),
            dtypes,
            switches: Switches::default(),
            pace: Mutex::default(),
            launches: AtomicU64::new(0),
            shapes: OnceLock::new(),
            injected_fault: None,
            is_emulated: false,
            is_compile_only: false,
        }
    }

    /// Says whether the CPU does this card's work.
    pub fn emulated(self, is_emulated: bool) -> Self {
        Self { is_emulated, ..self }
    }

    /// Says that the card computes nothing, so that the self-check launches every kernel and
    /// compares no result. This is for tools that collect the kernels.
    pub fn compile_only(self) -> Self {
        Self { is_compile_only: true, ..self }
    }

    /// Makes it act as a card whose buffers hold no more than `bytes`.
    pub fn with_largest_buffer(self, bytes: u64) -> Self {
        Self { largest_buffer: self.largest_buffer.min(bytes), ..self }
    }

    pub fn with_injected_fault(self, injected_fault: Option<InjectedFault>) -> Self {
        Self { injected_fault, ..self }
    }

    pub(crate) fn is_emulated(&self) -> bool {
        self.is_emulated
    }

    pub(crate) fn is_compile_only(&self) -> bool {
        self.is_compile_only
    }

    pub(crate) fn is_attention_wrong(&self, dtype: DType, path: Option<FastPath>) -> bool {
        self.injected_fault.is_some_and(|injected_fault| match injected_fault {
            InjectedFault::OnUnits => path.is_some(),
            InjectedFault::Tuned => path == Some(FastPath::TunedAttention),
            InjectedFault::In(faulty) => faulty == dtype,
            InjectedFault::Always => true,
            InjectedFault::Matmul => false,
        })
    }

    pub(crate) fn is_matmul_wrong(&self) -> bool {
        self.injected_fault == Some(InjectedFault::Matmul)
    }

    pub(crate) fn cube_device(&self) -> cubecl::Device {
        self.cube.clone().expect("a card that computes is one of Burn's")
    }

    /// CubeCL's name for the runtime and its kernel language, such as `wgpu<spirv>`.
    pub fn runtime(&self) -> &'static str {
        self.client.name()
    }

    /// The types that the card can store.
    pub fn dtypes(&self) -> &[DType] {
        &self.dtypes
    }

    /// The largest tensor, in bytes.
    pub fn largest_buffer(&self) -> u64 {
        self.largest_buffer / ALIGNMENT * ALIGNMENT
    }

    /// Whether the card has `path` for tensors of `dtype`, and it has not failed.
    pub fn offers(&self, path: FastPath, dtype: DType) -> bool {
        let cuda = self.cuda.as_ref();
        let has = match path {
            FastPath::TiledAttention => self.is_on_burn,
            FastPath::Narrow | FastPath::TunedMatmul | FastPath::Cublas | FastPath::Replay
                if self.is_on_burn =>
            {
                false
            }
            FastPath::Narrow => true,
            FastPath::MatmulUnits
            | FastPath::AttentionUnits
            | FastPath::TunedMatmul
            | FastPath::TunedAttention => self.fragment(dtype).is_some(),
            // The library takes bf16 only on the cards whose matrix units do.
            FastPath::Cublas => {
                (dtype == DType::F16 || self.fragment(dtype).is_some())
                    && cuda.and_then(Cuda::cublas).is_some()
            }
            FastPath::Overlap => cuda.and_then(Cuda::copy_stream).is_some(),
            // Before Volta, CubeCL allocates for each launch, which a recording must not.
            FastPath::Replay => {
                cuda.is_none() || self.client.features().plane.contains(Plane::Sync)
            }
        };
        has && !self.switches.is_barred(path)
    }

    pub fn uses(&self, path: FastPath) -> bool {
        self.width_of(path).is_some()
    }

    pub fn paths_in_use(&self) -> Vec<FastPath> {
        FastPath::ALL.into_iter().filter(|path| self.uses(*path)).collect()
    }

    /// The widths that the driver may give a plane, narrowest first.
    pub fn plane_widths(&self) -> Vec<usize> {
        let hardware = &self.client.properties().hardware;
        let least = hardware.plane_size_min.max(1);
        let most = hardware.plane_size_max.max(1);
        (least.ilog2()..=most.ilog2()).map(|power| 1 << power).collect()
    }

    /// The width of plane that a path's kernels are laid out for, if the path is on.
    pub fn width_of(&self, path: FastPath) -> Option<usize> {
        self.switches.width(path)
    }

    /// Turns a path on for planes of a width, or off.
    pub fn set(&self, path: FastPath, width: Option<usize>) {
        self.switches.set(path, width);
    }

    /// Turns a path on for the widest planes.
    pub fn turn_on(&self, path: FastPath) {
        self.set(path, self.plane_widths().pop());
    }

    pub(crate) fn bar(&self, path: FastPath) {
        self.switches.bar(path);
        if path == FastPath::TiledAttention {
            self.switches.bar(FastPath::AttentionUnits);
            self.switches.bar(FastPath::TunedAttention);
        }
    }

    /// The matrix units that `path` may use for `dtype`.
    pub(crate) fn units_for(&self, path: FastPath, dtype: DType) -> Option<Units> {
        let hardware = &self.client.properties().hardware;
        let varies = hardware.plane_size_min != hardware.plane_size_max;
        Units::new(self.fragment(dtype)?, self.width_of(path)?, varies)
    }

    /// Whether it has `mma.sync`, `ldmatrix` and `cp.async`, as NVIDIA's cards do from Ampere on.
    pub(crate) fn has_mma(&self) -> bool {
        self.cuda.is_some() && self.client.features().copy_async
    }

    pub(crate) fn cuda(&self) -> Option<&Cuda> {
        self.cuda.as_ref()
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.client.properties().hardware.max_shared_memory_size
    }

    /// How many SMs or compute units it has. Where the driver does not tell, those of a large card.
    pub(crate) fn multiprocessors(&self) -> usize {
        self.client.properties().hardware.num_streaming_multiprocessors.unwrap_or(64) as usize
    }

    pub fn speeds(&self) -> Speeds {
        locked(&self.pace).speeds
    }

    pub fn set_speeds(&self, speeds: Speeds) {
        locked(&self.pace).speeds = speeds;
    }

    /// Does `work` with its heavy kernels cut into launches of at most `cubes` cubes.
    pub(crate) fn with_max_cubes<R>(&self, cubes: usize, work: impl FnOnce() -> R) -> R {
        let usual = std::mem::replace(&mut locked(&self.pace).max_cubes, cubes);
        let result = work();
        locked(&self.pace).max_cubes = usual;
        result
    }

    /// Counts a short launch, and gives the client for it.
    pub(crate) fn launch(&self) -> &Client {
        self.launch_lasting(0.0)
    }

    /// Cuts `cubes` cubes of `flops` each into launches, for a kernel that runs at `speed`.
    pub(crate) fn launches(
        &self,
        cubes: usize,
        flops: usize,
        speed: f64,
    ) -> impl Iterator<Item = (&Client, Range<usize>)> {
        let cut = locked(&self.pace).cut(cubes, flops, speed);
        cut.map(|(cubes, seconds)| (self.launch_lasting(seconds), cubes))
    }

    /// Counts a launch that takes about so many `seconds`.
    pub(crate) fn launch_lasting(&self, seconds: f64) -> &Client {
        // CUDA's driver makes its own submissions, and interrupts them when it has to.
        if self.cuda.is_none() && locked(&self.pace).admit(seconds) {
            self.submit();
        }
        self.count_launch();
        self.before_launch();
        &self.client
    }

    pub(super) fn count_launch(&self) {
        self.launches.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn take_launches(&self) -> u64 {
        self.launches.swap(0, Ordering::Relaxed)
    }

    /// The largest usable shape that sums in f32. f32 itself has none, as TF32 would round it.
    fn fragment(&self, dtype: DType) -> Option<[u32; 3]> {
        let best = |dtype: DType| {
            let width = self.plane_widths().pop()?;
            let shapes = self.client.features().matmul.cmma.iter().filter(|shape| {
                let types = [shape.a_type, shape.b_type, shape.cd_type];
                dtype != DType::F32 && types == [dtype.elem(), dtype.elem(), DType::F32.elem()]
            });
            let fits = |shape: &[u32; 3]| {
                let units = Units::new(*shape, width, true);
                units.is_some() && Tile::new([64, 64, 32], units).is_some()
            };
            let usable = shapes.map(|shape| [shape.m, shape.n, shape.k]).filter(fits);
            usable.max_by_key(|[m, n, k]| (m * n, *k == 16, *m))
        };
        self.shapes.get_or_init(|| DType::ALL.map(best))[dtype as usize]
    }

    /// A buffer of its own, outside CubeCL's pools, whose pages would round it up.
    pub(crate) fn allocate(&self, bytes: u64) -> Result<Handle, DeviceError> {
        let client = &self.client;
        let handle = client.memory_dedicated_allocation((), |()| client.empty(bytes as usize));
        self.confirmed(handle, bytes)
    }

    /// A buffer in those pools.
    pub(crate) fn allocate_pooled(&self, bytes: u64) -> Result<Handle, DeviceError> {
        self.confirmed(self.client.empty(bytes as usize), bytes)
    }

    /// A refusal shows only once the buffer is used.
    fn confirmed(&self, handle: Handle, bytes: u64) -> Result<Handle, DeviceError> {
        let first_word = part(&handle, 0, 4);
        self.write(Stream::Main, &first_word, &[0; 4]);
        self.read(Stream::Main, &first_word, &mut [0; 4])
            .map_err(|_| DeviceError::Refused { bytes })?;
        Ok(handle)
    }

    /// All that CubeCL holds for this card's stream.
    pub(crate) fn bytes_reserved(&self) -> u64 {
        self.client.memory_report(MemoryScope::CurrentStream).usage().bytes_reserved
    }

    /// Keeps a failure for the next read or wait.
    pub(crate) fn fail(&self, error: DeviceError) {
        keep_failure(&self.failure, Err(error));
    }

    /// Returns dropped buffers to the driver. A card that has failed may be unable to.
    pub(crate) fn release(&self) {
        self.client.memory_cleanup().ok();
        self.sync().ok();
    }

    /// Waits until both streams have done all their work.
    pub(crate) fn sync(&self) -> Result<(), DeviceError> {
        self.pause();
        self.wait()
    }

    pub(super) fn wait(&self) -> Result<(), DeviceError> {
        self.backlog.store(0, Ordering::Relaxed);
        self.cuda.as_ref().map_or(Ok(()), Cuda::wait_for_copy_stream)?;
        block_on(self.client.sync()).map_err(driver_error)?;
        self.take_failure()
    }

    pub(super) fn take_failure(&self) -> Result<(), DeviceError> {
        locked(&self.failure).take().map_or(Ok(()), Err)
    }
}

/// Keeps the first failure for the next read or wait.
pub(super) fn keep_failure(failure: &Failure, result: Result<(), DeviceError>) {
    if let Err(error) = result {
        locked(failure).get_or_insert(error);
    }
}

pub(super) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// CubeCL's errors run to many lines and end in a backtrace.
pub(super) fn driver_error(error: ServerError) -> DeviceError {
    let text = error.to_string();
    let lines = text.lines().map(str::trim).take_while(|line| !line.starts_with("Backtrace"));
    let words: Vec<_> = lines.filter(|line| !line.is_empty()).take(8).collect();
    DeviceError::Driver(words.join(" "))
}
