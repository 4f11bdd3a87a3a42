//! Runs the self-check once for each program, device, driver, engine and precision.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use lorakiln_shaders::check::{self, Fault, Needs, Rejected, Tuning};
use lorakiln_shaders::{Card, DType, Device, FastPath, Variant};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::gpu::{Gpu, wrong_kernels};
use super::{program, speeds};
use crate::files;

/// A whole training step to check, by a name for its model.
type Step<'a> = (String, Box<dyn Fn() -> Result<(), Fault> + 'a>);

/// All that some work asks of a device.
pub struct Demands<'a> {
    /// The type that most of it is done in.
    pub dtype: DType,
    pub needs: Vec<Needs>,
    pub steps: Vec<Step<'a>>,
    pub variants: BTreeSet<Variant>,
}

/// What becomes of the cache's records of earlier passes.
#[derive(Clone, Copy, PartialEq)]
pub enum Records {
    Used,
    /// They stand in for checks, and none is added.
    Read,
    /// Every check is made afresh. Only the speeds are kept.
    Ignored,
}

pub struct Checker<'a> {
    gpu: Option<&'a Gpu>,
    device: &'a Device,
    records: Records,
    /// Called after each kernel.
    tick: &'a dyn Fn(),
}

impl<'a> Checker<'a> {
    pub fn new(
        gpu: Option<&'a Gpu>,
        device: &'a Device,
        records: Records,
        tick: &'a dyn Fn(),
    ) -> Self {
        Self { gpu, device, records, tick }
    }

    /// Turns on the paths that pass and are faster, and tells `reject` of those that are wrong. An
    /// error means that the device is not to be trusted.
    ///
    /// Only a clean pass is remembered, so a user whose card fails is told on every run.
    pub fn check(&self, demands: Demands, reject: &dyn Fn(Rejected)) -> Result<(), Fault> {
        let device = self.device;
        device.excluding_from_peak(|| {
            check::verify_arena(device)?;
            for needs in &demands.needs {
                self.check_kernels(needs, reject)?;
            }
            self.tune(demands.dtype, reject)?;

            for (name, step) in &demands.steps {
                let what = format!("{name} {:?}", self.paths());
                self.once(&what, reject, || Ok(((), check::verify_whole(device, step)?)))?;
            }

            let known: BTreeSet<String> = self.recall("variants").unwrap_or_default();
            let mut passed = known.clone();
            check::verify_variants(device, &demands.variants, &mut passed, self.tick)?
                .into_iter()
                .for_each(reject);
            if passed != known {
                self.remember("variants", &passed);
            }
            Ok(())
        })
    }

    /// Turns on `paths` as [`Self::check`] would, with the least that finds their planes' width and
    /// the card's speed. A card that is only pretending to compute gets them all.
    pub fn rehearse(&self, dtype: DType, paths: &[FastPath]) {
        let Some(card) = self.device.card() else { return };
        let choose = || {
            let is_live = check::computes(self.device);
            for path in paths.iter().copied().filter(|path| card.offers(*path, dtype)) {
                card.turn_on(path);
                if is_live && FastPath::UNITS.contains(&path) {
                    check::verify_path(self.device, path, dtype, dtype, self.tick);
                }
            }
            // A fault is for the run itself to find and tell.
            if is_live {
                self.tune(dtype, &drop).ok();
            }
        };
        self.device.excluding_from_peak(choose);
    }

    fn check_kernels(&self, needs: &Needs, reject: &dyn Fn(Rejected)) -> Result<(), Fault> {
        let offered = needs.offered(self.device);
        let card = self.device.card();
        let widths: Vec<Option<usize>> =
            self.once(&format!("{needs:?} {offered:?}"), reject, || {
                let rejected = check::verify(self.device, needs, self.tick)?;
                Ok((offered.iter().map(|path| card?.width_of(*path)).collect(), rejected))
            })?;
        if let Some(card) = card {
            for (path, width) in offered.into_iter().zip(widths) {
                card.set(path, width);
            }
        }
        Ok(())
    }

    fn tune(&self, dtype: DType, reject: &dyn Fn(Rejected)) -> Result<(), Fault> {
        let paths = self.paths();
        let side = Tuning::largest_side(self.device, dtype);
        let insists = |path: &FastPath| self.gpu.is_some_and(|gpu| gpu.insists_on(*path));
        let kept: Vec<_> = paths.iter().copied().filter(insists).collect();
        let measure = || {
            let (tuning, rejected) = check::tune(self.device, dtype, &kept, self.tick)?;
            if self.records != Records::Read {
                speeds::keep(self.gpu, self.device.is_on_burn(), dtype, side, tuning.speeds);
            }
            Ok((tuning, rejected))
        };
        let what = format!("{dtype} at {side} {paths:?} {kept:?}");
        self.once(&what, reject, measure).map(|tuning| tuning.apply(self.device))
    }

    fn paths(&self) -> Vec<FastPath> {
        self.device.card().map(Card::paths_in_use).unwrap_or_default()
    }

    /// What `verify` finds, unless a record stands in for it.
    fn once<T: Serialize + DeserializeOwned>(
        &self,
        what: &str,
        reject: &dyn Fn(Rejected),
        verify: impl FnOnce() -> Result<(T, Vec<Rejected>), Fault>,
    ) -> Result<T, Fault> {
        if let Some(found) = self.recall(what) {
            return Ok(found);
        }
        let (found, rejected) = verify()?;
        if rejected.is_empty() {
            self.remember(what, &found);
        }
        rejected.into_iter().for_each(reject);
        Ok(found)
    }

    fn recall<T: DeserializeOwned>(&self, what: &str) -> Option<T> {
        let record = self.record(what).filter(|_| self.records != Records::Ignored)?;
        serde_json::from_slice(&fs::read(record).ok()?).ok()
    }

    /// Without its record, a check simply runs again.
    fn remember(&self, what: &str, found: &impl Serialize) {
        if let Some(record) = self.record(what).filter(|_| self.records == Records::Used) {
            speeds::write_record(&record, found);
        }
    }

    fn record(&self, what: &str) -> Option<PathBuf> {
        let program = program::identity()?;
        let switch = wrong_kernels();
        let card = self.gpu.map(|gpu| (gpu.name, &gpu.model, &gpu.driver));
        let is_on_burn = self.device.is_on_burn();
        let name =
            blake3::hash(format!("{program} {card:?} {is_on_burn} {switch:?} {what}").as_bytes());
        Some(files::cache_folder().join("checked").join(name.to_hex()))
    }
}
