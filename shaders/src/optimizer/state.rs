//! An optimizer's whole state on a device, and its way there and back.

use std::ops::Range;

use super::buffer::{BufferState, ParamBuffer};
use super::prodigy::Estimate;
use super::table::Slot;
use super::{Algorithm, Prodigy, Shape, Step, ema};
use crate::{DType, Device, DeviceError, Tensor};

/// For each of a buffer's lists, the stored list that it is part of.
const STORED_IN: [usize; 5] = [0, 1, EXTRA, EXTRA, 3];
const EXTRA: usize = 2;

/// All that decides what an optimizer keeps and does.
#[derive(Clone, Debug)]
pub struct OptimizerSpec {
    pub algorithm: Algorithm,
    /// The decay of the values' moving average, if one is kept.
    pub ema_decay: Option<f32>,
    /// The trained tensors, in the order of the flat list.
    pub shapes: Vec<Shape>,
}

/// On the host the state is stored as four lists: the first moments, the second, Prodigy's extra
/// list, and the moving average. Here each buffer of values has its part of them.
pub struct State {
    device: Device,
    algorithm: Algorithm,
    ema_decay: Option<f32>,
    buffers: Vec<BufferState>,
    /// For each buffer, where its lists lie in the stored ones.
    places: Vec<[Range<usize>; 5]>,
    /// Prodigy's, which stays on the host.
    estimate: Option<Estimate>,
}

impl State {
    /// Sends the `stored` lists, or for a rehearsal zeros. `buffers` are the parts of the flat list
    /// that the buffers have.
    ///
    /// # Panics
    /// If the buffers do not divide the flat list, in order, into runs of whole tensors.
    pub fn upload(
        device: &Device,
        spec: &OptimizerSpec,
        buffers: &[Range<usize>],
        stored: Option<[&[f32]; 4]>,
    ) -> Self {
        let OptimizerSpec { algorithm, ema_decay, ref shapes } = *spec;
        let count = shapes.iter().map(|shape| shape.count()).sum();
        let estimate = match (algorithm, stored) {
            (Algorithm::Prodigy(_), Some(stored)) => Some(Estimate::read(stored[EXTRA])),
            (Algorithm::Prodigy(prodigy), None) => Some(prodigy.first_estimate()),
            _ => None,
        };
        let mut state = Self {
            device: device.clone(),
            algorithm,
            ema_decay,
            buffers: vec![],
            places: vec![],
            estimate,
        };

        let mut shapes = shapes.iter().copied();
        let mut start = 0;
        let mut moments = [0; 2];
        for range in buffers {
            assert_eq!(range.start, start, "each bank follows the one before");
            let (slots, lens) = lay_out(algorithm, &mut shapes, range.len());
            let [first, second] = [0, 1].map(|which| moments[which]..moments[which] + lens[which]);
            start = range.end;
            moments = [first.end, second.end];
            let [sums, origins] = match algorithm {
                Algorithm::Prodigy(_) => Prodigy::extra_ranges(range.clone(), count),
                _ => [0..0, 0..0],
            };
            let places = [first, second, sums, origins, ema_decay.map_or(0..0, |_| range.clone())];
            let lists = std::array::from_fn(|list| {
                send(device, stored.map(|stored| stored[STORED_IN[list]]), places[list].clone())
            });
            state.buffers.push(BufferState::new(device, algorithm, range.start, slots, lists));
            state.places.push(places);
        }
        assert_eq!(start, count, "the banks hold every tensor");
        state
    }

    /// Takes the step with this `number` down `grad_scale` times the gradient. `rates` has the rate
    /// of each part of the flat list in turn, and Prodigy takes the first for all. Only Prodigy waits
    /// for the device, and so can fail.
    pub fn step(
        &mut self,
        weights: &mut [ParamBuffer],
        number: usize,
        grad_scale: f32,
        rates: &[(Range<usize>, f32)],
    ) -> Result<(), DeviceError> {
        assert_eq!(weights.len(), self.buffers.len());
        let step = Step { number, learning_rate: rates[0].1, grad_scale };
        if let (Algorithm::Prodigy(prodigy), Some(estimate)) = (self.algorithm, &mut self.estimate)
        {
            prodigy.apply(&self.device, step, estimate, &mut self.buffers, weights)?;
        } else {
            for (buffer, weights) in self.buffers.iter_mut().zip(&mut *weights) {
                buffer.apply(self.algorithm, step, rates, weights);
            }
        }
        if let Some(decay) = self.ema_decay {
            for (buffer, weights) in self.buffers.iter_mut().zip(weights) {
                let [.., shadow] = &mut buffer.lists;
                ema::update(shadow, weights.values, decay);
            }
        }
        Ok(())
    }

    /// Brings the `stored` lists up to date. It takes no more memory than placing did.
    pub fn read_into(&self, stored: [&mut [f32]; 4]) -> Result<(), DeviceError> {
        for (buffer, places) in self.buffers.iter().zip(&self.places) {
            let lists = buffer.lists.iter().zip(places).zip(STORED_IN);
            for ((list, place), which) in lists.filter(|((_, place), _)| !place.is_empty()) {
                let copy = list.to(self.device.host());
                self.device.status()?;
                stored[which][place.clone()].copy_from_slice(&copy.values());
            }
        }
        if let Some(estimate) = self.estimate {
            estimate.write(stored[EXTRA]);
        }
        Ok(())
    }
}

/// Takes the tensors of a buffer of `count` values. Returns their slots, and the lengths of the
/// buffer's two lists of moments.
fn lay_out(
    algorithm: Algorithm,
    shapes: &mut impl Iterator<Item = Shape>,
    count: usize,
) -> (Vec<Slot>, [usize; 2]) {
    let mut slots = Vec::new();
    let mut start = 0;
    let mut moments = [0; 2];
    while start < count
        && let Some(shape) = shapes.next()
    {
        slots.push(Slot { shape, start, moments });
        let [first, second] = algorithm.moments(shape);
        start += shape.count();
        moments = [moments[0] + first, moments[1] + second];
    }
    assert_eq!(start, count, "a bank holds whole tensors");
    (slots, moments)
}

/// The words are copied as they are, as some are bytes and not numbers.
fn send(device: &Device, list: Option<&[f32]>, range: Range<usize>) -> Tensor {
    Tensor::from_bytes(device, &[range.len()], DType::F32, |bytes| match list {
        Some(list) => bytes.copy_from_slice(bytemuck::cast_slice(&list[range])),
        None => bytes.fill(0),
    })
}
