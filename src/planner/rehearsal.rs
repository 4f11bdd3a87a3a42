//! What the planner needs to know of some work, whatever that trains or draws.

use std::cell::{Cell, RefCell};

use lorakiln_shaders::{Device, DeviceError};

use super::cost::{Footprint, StageCost};
use super::shape::Shape;
use super::target::Target;
use super::workload::Task;
use crate::autograd::{Limit, Types};
use crate::executor::Plan;

/// One task, which can be run dry.
pub trait Rehearsal: Sync {
    fn task(&self) -> Task;

    /// All that it may meet. Of the largest, the last is planned for first.
    fn shapes(&self) -> &[Shape];

    fn types(&self, target: &Target) -> Types;

    /// The pictures in a step, if several may go through the model together.
    fn batch(&self) -> Option<usize>;

    /// The limits that its layers can keep to at `shape`, loosest first.
    fn limits(&self, _shape: &Shape, _target: &Target) -> Vec<Limit> {
        vec![Limit::None]
    }

    /// Whether it has large layers in plain Burn operations even on the native engine.
    fn has_plain_layers(&self) -> bool {
        false
    }

    /// Whether its optimizer can run on a GPU.
    fn has_device_optimizer(&self) -> bool {
        false
    }

    /// Whether its gradient is summed with those of other devices.
    fn streams_gradient(&self) -> bool {
        false
    }

    /// Whether it may have copies of its own of the weights that it streams.
    fn may_copy_weights(&self) -> bool {
        true
    }

    /// Each stage's costs, from one dry pass that keeps everything: see [`Meter`].
    fn stage_costs(
        &self,
        shape: &Shape,
        target: &Target,
        micro_batch: usize,
        limit: Limit,
    ) -> Vec<StageCost>;

    /// What `plan` takes on `device`, which is dry and unused.
    fn measure(
        &self,
        shape: &Shape,
        target: &Target,
        plan: &Plan,
        device: &Device,
    ) -> Result<Footprint, DeviceError>;
}

/// A dry device that refuses nothing, and what each stage of a pass cost on it.
pub struct Meter<'a> {
    pub device: Device,
    target: &'a Target,
    held: Cell<u64>,
    costs: RefCell<Vec<StageCost>>,
}

impl<'a> Meter<'a> {
    pub fn new(target: &'a Target) -> Self {
        let device = Target { largest_buffer: u64::MAX / 2, ..target.clone() }.dry();
        Self { device, target, held: Cell::new(0), costs: RefCell::default() }
    }

    /// For the executor to call after each stage.
    pub fn tick(&self) {
        let held = self.device.in_use() + self.device.allowed();
        let kept_bytes = held.saturating_sub(self.held.replace(held));
        let forward_seconds = self.target.rates.seconds(self.device.take_work());
        self.costs.borrow_mut().push(StageCost {
            kept_bytes,
            forward_seconds,
            ..StageCost::default()
        });
    }

    /// What `pass` keeps and how long it takes, for each of the executor's ticks. The first are
    /// those of the forward pass.
    pub fn costs(&self, pass: impl FnOnce() -> Result<(), DeviceError>) -> Vec<StageCost> {
        self.costs.take();
        pass().expect("a dry device with no limit refuses nothing");
        self.costs.take()
    }
}
