//! A place where tensors live and kernels run, and the account of its memory and work.

mod allocation;

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use cubecl::server::Handle;

pub(crate) use self::allocation::Allocation;
use crate::arena::{ALIGNMENT, Arena};
use crate::cpu::pool::BufferPool;
use crate::gpu::{Card, Stream};
use crate::plain::Pools;
use crate::profile::{Profile, Timer, Totals};
use crate::{Tensor, Variant};

/// Why a device stopped computing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    #[error("the device refused {bytes} bytes of memory")]
    Refused { bytes: u64 },
    #[error("a tensor of {bytes} bytes is larger than the device's largest buffer, {limit} bytes")]
    Oversized { bytes: u64, limit: u64 },
    #[error("{0}")]
    Driver(String),
}

/// What a device has been asked to do. The planner turns this into time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub flops: f64,
    /// Attention's share of them.
    pub attention_flops: f64,
    /// Bytes that kernels read and wrote.
    pub bytes_accessed: f64,
    pub kernels: u64,
    /// What the host sent to a real GPU for them. A recording counts as one.
    pub launches: u64,
    /// Bytes copied between the host and the device.
    pub bytes_copied: f64,
    /// Bytes copied while the device computed.
    pub bytes_copied_async: f64,
    /// Bytes that the host wrote into new tensors, such as weights from a file.
    pub bytes_loaded: f64,
    /// Times that the host had to wait for the device.
    pub syncs: u64,
}

/// The CPU or a GPU, real or dry. A dry device keeps the same accounts and computes nothing.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    kind: Kind,
    /// Whether Burn's operations take the place of this crate's kernels.
    is_on_burn: bool,
    /// Whether its tensors come from Burn's pools, as those of a Burn program's kernels do.
    is_pooled: bool,
    pooled: OnceLock<Device>,
    ledger: Mutex<Ledger>,
}

#[derive(Clone)]
enum Kind {
    Cpu { dry: bool },
    Gpu { card: Option<Arc<Card>>, slab: u64, host: Device },
}

#[derive(Default)]
struct Ledger {
    arena: Option<Arena>,
    slabs: Vec<Handle>,
    reserved: u64,
    in_use: u64,
    peak: u64,
    work: Work,
    allocations: u64,
    refuse_at: Option<u64>,
    failure: Option<DeviceError>,
    /// Whether kernels are counted and not run, as a recording will run them.
    muted: bool,
    pool: BufferPool,
    pools: Pools,
    profile: Option<Profile>,
    variants: Option<BTreeSet<Variant>>,
}

/// A kernel under way. In a profile it is timed until this is dropped.
pub(crate) struct Running<'a> {
    pub runner: Runner<'a>,
    _timer: Option<Timer>,
}

/// What runs the next kernel.
#[derive(Clone, Copy)]
pub(crate) enum Runner<'a> {
    Cpu,
    Gpu(&'a Card),
    /// Plain Burn operations. They count their allowance on a dry device too.
    Burn,
    /// The device is dry or muted, or has failed.
    Idle,
}

impl Device {
    pub fn cpu() -> Self {
        Self::new(Kind::Cpu { dry: false })
    }

    /// A GPU with no memory yet: see [`Self::reserve`].
    pub fn gpu(card: Card) -> Self {
        Self::new(Kind::Gpu {
            slab: card.largest_buffer(),
            card: Some(card.into()),
            host: Self::cpu(),
        })
    }

    pub fn dry_cpu() -> Self {
        Self::new(Kind::Cpu { dry: true })
    }

    pub fn dry_gpu(largest_buffer: u64) -> Self {
        Self::new(Kind::Gpu { card: None, slab: largest_buffer, host: Self::dry_cpu() })
    }

    fn new(kind: Kind) -> Self {
        let arena = match kind {
            Kind::Cpu { .. } => None,
            Kind::Gpu { slab, .. } => Some(Arena::new(slab)),
        };
        let ledger = Mutex::new(Ledger { arena, ..Ledger::default() });
        let pooled = OnceLock::new();
        Self(Arc::new(Inner { kind, is_on_burn: false, is_pooled: false, pooled, ledger }))
    }

    /// The same device on the Burn engine, or not.
    ///
    /// # Panics
    /// If it has been used.
    pub fn on_burn(mut self, is_on_burn: bool) -> Self {
        let unused = "the engine is chosen before a device is used";
        let inner = Arc::get_mut(&mut self.0).expect(unused);
        inner.is_on_burn = is_on_burn;
        if let Kind::Gpu { card: Some(card), .. } = &mut inner.kind {
            Arc::get_mut(card).expect(unused).is_on_burn = is_on_burn;
        }
        self
    }

    pub fn is_on_burn(&self) -> bool {
        self.0.is_on_burn
    }

    /// The same card or CPU with its tensors in Burn's pools, where Burn can own them.
    pub(crate) fn pooled(&self) -> &Self {
        let Inner { kind, is_on_burn, is_pooled, pooled, .. } = &*self.0;
        let new = || {
            let (pooled, ledger) = Default::default();
            let is_on_burn = *is_on_burn;
            Self(Arc::new(Inner {
                kind: kind.clone(),
                is_on_burn,
                is_pooled: true,
                pooled,
                ledger,
            }))
        };
        if *is_pooled { self } else { pooled.get_or_init(new) }
    }

    /// On the CPU, the most bytes that the kernels of Burn programs have held at once.
    pub fn pooled_peak(&self) -> u64 {
        self.pooled().peak()
    }

    pub(crate) fn take_on_pooled_failure(&self) {
        let failure = self.pooled().ledger().failure.take();
        if let Some(error) = failure {
            self.fail(error);
        }
    }

    pub(crate) fn pools<R>(&self, change: impl FnOnce(&mut Pools) -> R) -> R {
        change(&mut self.ledger().pools)
    }

    /// Where this device's offloaded tensors go. The CPU is its own host.
    pub fn host(&self) -> &Self {
        match &self.0.kind {
            Kind::Cpu { .. } => self,
            Kind::Gpu { host, .. } => host,
        }
    }

    pub fn is_cpu(&self) -> bool {
        matches!(self.0.kind, Kind::Cpu { .. })
    }

    pub fn is_dry(&self) -> bool {
        matches!(self.0.kind, Kind::Cpu { dry: true } | Kind::Gpu { card: None, .. })
    }

    /// The largest tensor, in bytes.
    pub fn largest_buffer(&self) -> u64 {
        match self.0.kind {
            Kind::Cpu { .. } => u64::MAX,
            Kind::Gpu { slab, .. } => slab,
        }
    }

    pub fn card(&self) -> Option<&Card> {
        match &self.0.kind {
            Kind::Cpu { .. } => None,
            Kind::Gpu { card, .. } => card.as_deref(),
        }
    }

    /// Takes all the GPU memory that this device will ever use. The CPU needs none.
    ///
    /// # Panics
    /// If memory was reserved before.
    pub fn reserve(&self, bytes: u64) -> Result<(), DeviceError> {
        let Some(card) = self.card() else { return Ok(()) };
        let mut ledger = self.ledger();
        assert_eq!(ledger.reserved, 0, "a device reserves its memory once");
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let slab = card.largest_buffer();
        let sizes = (0..bytes).step_by(slab as usize).map(|start| slab.min(bytes - start));
        ledger.slabs = sizes.map(|size| card.allocate(size)).collect::<Result<_, _>>()?;
        ledger.reserved = bytes;
        Ok(())
    }

    /// The most memory needed so far: on a GPU the highest address, on the CPU the most bytes.
    pub fn peak(&self) -> u64 {
        self.ledger().peak
    }

    /// The GPU memory that was reserved, or on the CPU 0.
    pub fn reserved(&self) -> u64 {
        self.ledger().reserved
    }

    /// Does `work`, which frees all that it takes, and leaves it out of the peak.
    pub fn excluding_from_peak<R>(&self, work: impl FnOnce() -> R) -> R {
        let peaks = [self, self.host(), self.pooled()].map(|device| (device, device.peak()));
        let allowed = self.allowance_peak();
        let result = work();
        self.ledger().pools.peak = allowed;
        for (device, peak) in peaks {
            let ledger = &mut *device.ledger();
            ledger.peak = peak;
            ledger.pool = BufferPool::default();
        }
        result
    }

    /// The variants of kernels that `work` asks for. A dry device gives the same as a real one.
    pub fn variants(&self, work: impl FnOnce()) -> BTreeSet<Variant> {
        self.ledger().variants = Some(BTreeSet::new());
        work();
        self.ledger().variants.take().unwrap_or_default()
    }

    pub(crate) fn note(&self, variant: Variant) {
        if let Some(variants) = &mut self.ledger().variants {
            variants.insert(variant);
        }
    }

    /// The bytes that living tensors hold.
    pub fn in_use(&self) -> u64 {
        self.ledger().in_use
    }

    /// The work since the last call, with what the host prepared for it.
    pub fn take_work(&self) -> Work {
        let mut work = std::mem::take(&mut self.ledger().work);
        work.launches = self.card().map_or(0, Card::take_launches);
        if !self.is_cpu() {
            work.bytes_loaded += self.host().take_work().bytes_loaded;
        }
        work
    }

    /// Times each kernel and copy in `work`. The host waits for each, so the whole takes longer.
    pub fn profile<R>(&self, work: impl FnOnce() -> R) -> (R, Profile) {
        self.sync().ok();
        self.ledger().profile = Some(Profile::new());
        let result = work();
        (result, self.ledger().profile.take().unwrap_or_default())
    }

    pub(crate) fn is_profiled(&self) -> bool {
        self.ledger().profile.is_some()
    }

    pub(crate) fn add_to_profile(&self, name: &'static str, add: impl FnOnce(&mut Totals)) {
        if let Some(profile) = &mut self.ledger().profile {
            add(profile.entry(name).or_default());
        }
    }

    pub(crate) fn muted<R>(&self, work: impl FnOnce() -> R) -> R {
        self.ledger().muted = true;
        let result = work();
        self.ledger().muted = false;
        result
    }

    /// A hash of where `tensors` lie, and of where any new ones would.
    pub(crate) fn fingerprint(&self, tensors: &[Tensor]) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.ledger().arena.hash(&mut hasher);
        tensors.iter().for_each(|tensor| {
            (tensor.address(), tensor.shape(), tensor.dtype()).hash(&mut hasher)
        });
        hasher.finish()
    }

    /// How many tensors have been allocated.
    pub fn allocations(&self) -> u64 {
        self.ledger().allocations
    }

    /// Makes the allocation with this number, counted from 0, fail. For tests of recovery.
    pub fn refuse_allocation(&self, number: u64) {
        self.ledger().refuse_at = Some(number);
    }

    /// The first failure, without waiting for the device.
    pub fn status(&self) -> Result<(), DeviceError> {
        self.ledger().failure.clone().map_or(Ok(()), Err)
    }

    /// Waits until all queued work is done.
    pub fn sync(&self) -> Result<(), DeviceError> {
        self.tally(|work| work.syncs += 1);
        if let Some(Err(error)) = self.card().map(Card::sync) {
            self.fail(error);
        }
        self.status()
    }

    /// Has later kernels wait for the copies so far that went beside them, and later copies for
    /// the kernels so far. The host does not wait.
    pub fn join_streams(&self) {
        if let Runner::Gpu(card) = self.copier() {
            card.join();
        }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn fail(&self, error: DeviceError) {
        self.ledger().failure.get_or_insert(error);
    }

    /// Lets a device that holds no tensors compute again after the driver rejected a kernel.
    pub(crate) fn clear_driver_failure(&self) {
        let mut ledger = self.ledger();
        let rejected = ledger.failure.take_if(|failure| matches!(failure, DeviceError::Driver(_)));
        // CubeCL skips any kernel that touches what a failed one was to write, until it is rewritten.
        if let (Some(_), Some(card), Some(slab)) = (rejected, self.card(), ledger.slabs.first()) {
            card.write(Stream::Main, slab, &vec![0; ledger.peak.min(slab.size_in_used()) as usize]);
            card.sync().ok();
        }
    }

    pub(crate) fn tally(&self, count: impl FnOnce(&mut Work)) {
        count(&mut self.ledger().work);
    }

    /// Counts one kernel, and says what should run it.
    pub(crate) fn run(
        &self,
        name: &'static str,
        flops: usize,
        bytes_accessed: usize,
    ) -> Running<'_> {
        self.tally(|work| {
            work.flops += flops as f64;
            work.bytes_accessed += bytes_accessed as f64;
            work.kernels += 1;
        });
        let timer = self.is_profiled().then(|| Timer::of_kernel(self, name, flops, bytes_accessed));
        Running {
            runner: if self.is_on_burn() { Runner::Burn } else { self.runner() },
            _timer: timer,
        }
    }

    /// The same for a kernel that stays this crate's on the Burn engine.
    pub(crate) fn run_own(&self, name: &'static str, flops: usize, bytes: usize) -> Running<'_> {
        Running { runner: self.runner(), ..self.run(name, flops, bytes) }
    }

    /// Does `work` with Burn, unless the device is dry or has failed. Burn's pools may give it other
    /// addresses each time, so no recording holds it.
    pub(crate) fn run_plainly<R>(&self, work: impl FnOnce() -> R) -> Option<R> {
        match self.copier() {
            Runner::Gpu(card) => Some(card.unrecorded(work)),
            Runner::Idle => None,
            _ => Some(work()),
        }
    }

    fn runner(&self) -> Runner<'_> {
        let is_muted = self.ledger().muted;
        match self.copier() {
            Runner::Gpu(card) if is_muted => {
                card.replay_ahead();
                Runner::Idle
            }
            runner => runner,
        }
    }

    /// What makes the next copy. No recording holds copies, so they are never muted.
    pub(crate) fn copier(&self) -> Runner<'_> {
        if self.is_dry() || self.ledger().failure.is_some() {
            return Runner::Idle;
        }
        self.card().map_or(Runner::Cpu, Runner::Gpu)
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Kind::Gpu { card: Some(card), .. } = &self.kind
            && !self.is_pooled
        {
            self.ledger.get_mut().unwrap_or_else(PoisonError::into_inner).slabs.clear();
            card.release();
        }
    }
}
