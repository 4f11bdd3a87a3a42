//! `bench --kernels`: each heavy kernel at the models' shapes, and the link to the card.

use std::time::Instant;

use lorakiln_shaders::attention::Attention;
use lorakiln_shaders::matmul::{Convolution, Matmul, Matrix};
use lorakiln_shaders::norm::token::TokenNorm;
use lorakiln_shaders::norm::{GroupNorm, Moments};
use lorakiln_shaders::{DType, Device, FastPath, Stream, Tensor, check, pointwise};
use serde::Serialize;

use super::bench::{StandIn, within};
use crate::error::{Result, from_device};
use crate::event::Event;
use crate::hardware::{DeviceName, Hardware, Precision};
use crate::planner::{Footprint, Target};
use crate::random;

/// The shapes are those of the published models at their own resolutions.
const CASES: &[(Kernel, &[usize])] = {
    use Kernel::*;
    &[
        (Matmul, &[4096, 320, 2560]),
        (Matmul, &[1024, 1280, 1280]),
        (Matmul, &[1024, 1280, 10240]),
        (Matmul, &[4608, 3072, 3072]),
        (Matmul, &[4608, 15360, 3072]),
        (MatmulInputGradient, &[1024, 10240, 1280]),
        (MatmulInputGradient, &[4608, 3072, 3072]),
        (Convolution, &[1, 128, 128, 320, 320]),
        (Convolution, &[1, 64, 64, 640, 640]),
        (Convolution, &[1, 32, 32, 1280, 1280]),
        (ConvolutionInputGradient, &[1, 64, 64, 640, 640]),
        (Attention, &[1, 8, 4096, 40]),
        (Attention, &[1, 10, 4096, 64]),
        (Attention, &[1, 20, 1024, 64]),
        (Attention, &[1, 24, 4608, 128]),
        (AttentionGradient, &[1, 8, 4096, 40]),
        (AttentionGradient, &[1, 10, 4096, 64]),
        (AttentionGradient, &[1, 20, 1024, 64]),
        (AttentionGradient, &[1, 24, 4608, 128]),
        (Adapter, &[4608, 3072, 16]),
        (GroupNorm, &[1, 128, 128, 320]),
        (LayerNorm, &[4608, 3072]),
        (Geglu, &[4096, 5120]),
        (Upload, &[64 << 20]),
        (Download, &[64 << 20]),
        (Streaming, &[256 << 20]),
    ]
};
/// Streaming is timed over this many stages.
const STAGES: usize = 4;

/// Each with the meaning of its shape.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kernel {
    /// Rows, depth and columns.
    Matmul,
    MatmulInputGradient,
    Adapter,
    /// Batch, height, width, inputs and outputs, for a 3 × 3 kernel.
    Convolution,
    ConvolutionInputGradient,
    /// Batch, heads, tokens and the head's size.
    Attention,
    AttentionGradient,
    /// That of the input.
    GroupNorm,
    LayerNorm,
    Geglu,
    /// Bytes. Streaming copies them as it would a model's weights, while stages compute.
    Upload,
    Download,
    Streaming,
}

/// What one call of a kernel takes.
#[derive(Debug, Serialize)]
pub struct Rate {
    pub kernel: Kernel,
    pub shape: Vec<usize>,
    pub device: DeviceName,
    pub precision: Precision,
    pub path: String,
    /// The median.
    pub seconds: f64,
    pub flops: f64,
    pub bytes: f64,
}

/// Shows each rate as it is measured. With `small`, sizes are shrunk for a slow device.
pub fn run(
    small: bool,
    hardware: &Hardware,
    show: &dyn Fn(Rate),
    report: &dyn Fn(Event),
) -> Result {
    let mut cases = Vec::new();
    let choose = |target: &Target, budget: u64| {
        let mut peak = Footprint::default();
        let is_cpu = target.is_cpu();
        let dtype = target.dtype;
        for &(kernel, shape) in CASES.iter().filter(|(kernel, _)| !(is_cpu && kernel.is_copy())) {
            let shape = if small { kernel.shrink(shape) } else { shape.into() };
            let device = target.dry();
            kernel.prepare(&device, &shape, dtype)();
            if let Some(taken) = within(target, &device, budget) {
                peak = peak.max(taken);
                cases.push((kernel, shape));
            } else {
                let name = crate::config::word(kernel);
                report(Event::notice(format!(
                    "{name} at {shape:?} is left out, as it does not fit"
                )));
            }
        }
        Ok(peak)
    };
    let stand_in = StandIn::new()?;
    let session = stand_in.open(hardware, report, choose)?;
    let device = &session.placement.device;
    let target = &session.placement.target;
    for (index, (kernel, shape)) in cases.iter().enumerate() {
        report(Event::progress("timing", index, cases.len()));
        let call = kernel.prepare(device, shape, target.dtype);
        device.take_work();
        let variants = device.variants(&call);
        let work = device.take_work();
        let mut paths =
            variants.into_iter().filter_map(|variant| check::path_of(variant, device.card()?));
        let path = match (paths.next_back(), device.card()) {
            (_, Some(card)) if *kernel == Kernel::Streaming && card.uses(FastPath::Overlap) => {
                FastPath::Overlap.to_string()
            }
            _ if device.is_on_burn() && !kernel.is_copy() && !kernel.is_attention() => {
                "Burn".into()
            }
            (path, _) => path
                .filter(|_| !kernel.is_copy())
                .map_or("portable".into(), |path| path.to_string()),
        };

        let (flops, bytes) = if kernel.is_copy() {
            (0.0, shape[0] as f64)
        } else {
            (work.flops, work.bytes_accessed)
        };
        let seconds = median(device, &call)?;
        let precision = target.precision();
        show(Rate {
            kernel: *kernel,
            shape: shape.clone(),
            device: target.name,
            precision,
            path,
            seconds,
            flops,
            bytes,
        });
    }
    Ok(())
}

/// The seconds of one call. Quick ones are timed many at a time, and slow ones only once.
fn median(device: &Device, call: &dyn Fn()) -> Result<f64> {
    let timed = |calls: usize| {
        device.sync().map_err(from_device)?;
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        device.sync().map_err(from_device).map(|()| start.elapsed().as_secs_f64() / calls as f64)
    };
    let once = timed(1)?;
    if once > 0.25 {
        return Ok(once);
    }
    let calls = ((0.03 / once) as usize).clamp(1, 200);
    let mut times = (0..5).map(|_| timed(calls)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[2])
}

impl Kernel {
    fn is_attention(self) -> bool {
        matches!(self, Self::Attention | Self::AttentionGradient)
    }

    fn is_copy(self) -> bool {
        matches!(self, Self::Upload | Self::Download | Self::Streaming)
    }

    /// A small shape that the same kernels take.
    fn shrink(self, shape: &[usize]) -> Vec<usize> {
        let limits: &[usize] = match self {
            Self::Convolution | Self::ConvolutionInputGradient => &[1, 8, 8, 64, 64],
            Self::Attention | Self::AttentionGradient => &[1, 1, 128, 128],
            Self::GroupNorm => &[1, 8, 8, 320],
            Self::Upload | Self::Download | Self::Streaming => &[1 << 20],
            _ => &[128; 3],
        };
        shape.iter().zip(limits).map(|(side, limit)| *side.min(limit)).collect()
    }

    /// Makes the inputs, and returns one call.
    fn prepare(self, device: &Device, shape: &[usize], dtype: DType) -> Box<dyn Fn()> {
        let new = |shape: &[usize]| made_up(device, shape, dtype);
        match (self, shape) {
            (Self::Matmul | Self::MatmulInputGradient | Self::Adapter, &[rows, depth, columns]) => {
                let matmul_dtype = if self == Self::Adapter { DType::F32 } else { dtype };
                let x = new(&[rows, depth]);
                let weight = made_up(device, &[depth * columns], matmul_dtype);
                Box::new(move || {
                    let weight = match self {
                        Self::MatmulInputGradient => Matrix::within(&weight, 0, depth, columns),
                        _ => Matrix::within(&weight, 0, columns, depth).t(),
                    };
                    Matmul::new(Matrix::of(&x), weight).compute(&[rows, columns], matmul_dtype);
                })
            }
            (
                Self::Convolution | Self::ConvolutionInputGradient,
                &[batch, height, width, inputs, outputs],
            ) => {
                let sides = [height, width];
                let weight = new(&[9, outputs, inputs]);
                let window = Convolution {
                    size: 3,
                    stride: 1,
                    padding: [1; 2],
                    input: sides,
                    output: sides,
                };
                let (from, to) =
                    if self == Self::Convolution { (inputs, outputs) } else { (outputs, inputs) };
                let x = new(&[batch, height, width, from]);
                Box::new(move || {
                    let matmul = match self {
                        Self::Convolution => Matmul::convolution(&x, &weight, window),
                        _ => Matmul::input_gradient(&x, &weight, window),
                    };
                    matmul.compute(&x.shape_with_width(to), dtype);
                })
            }
            (Self::Attention | Self::AttentionGradient, &[batch, heads, tokens, head_size]) => {
                let [q, k, v, grad] = [(); 4].map(|()| new(&[batch, tokens, heads * head_size]));
                let attention = Attention { q, k, v, heads, causal: false, bias: None };
                match (self == Self::AttentionGradient).then(|| attention.forward()) {
                    Some(attended) => Box::new(move || drop(attention.backward(&attended, &grad))),
                    None => Box::new(move || drop(attention.forward())),
                }
            }
            (Self::GroupNorm, _) => {
                let x = new(shape);
                let weight = made_up(device, &shape[3..], DType::F32);
                let bias = made_up(device, &shape[3..], DType::F32);
                let norm = GroupNorm { groups: 32, epsilon: 1e-5, weight, bias, silu: true };
                Box::new(move || drop(norm.apply(&x, &Moments::of(&x, 32))))
            }
            (Self::LayerNorm, _) => {
                let x = new(shape);
                let weight = Some(made_up(device, &shape[1..], DType::F32));
                let bias = Some(made_up(device, &shape[1..], DType::F32));
                let norm = TokenNorm { epsilon: 1e-5, centred: true, weight, bias, offset: 0.0 };
                Box::new(move || drop(norm.apply(&x, dtype)))
            }
            (Self::Geglu, _) => {
                let x = new(shape);
                Box::new(move || drop(pointwise::geglu(&x, None)))
            }
            _ => self.prepare_copy(device.clone(), shape[0] / dtype.size(), dtype),
        }
    }

    fn prepare_copy(self, device: Device, count: usize, dtype: DType) -> Box<dyn Fn()> {
        let count = if self == Self::Streaming { count / STAGES } else { count };
        let on_host = made_up(device.host(), &[1, count], dtype);
        let on_device = on_host.to(&device);
        match self {
            Self::Upload => Box::new(move || drop(on_host.to(&device))),
            Self::Download => Box::new(move || drop(on_device.to(device.host()))),
            _ => Box::new(move || {
                let mut slot = on_device.clone();
                for _ in 0..STAGES {
                    device.join_streams();
                    let mut ahead = Tensor::empty(&device, &[1, count], dtype);
                    pointwise::add(&slot, &slot);
                    ahead.fill_from(&on_host, Stream::Async);
                    slot = ahead;
                }
                device.join_streams();
            }),
        }
    }
}

/// A short random pattern over and over. A card draws more power over such values than over zeros.
fn made_up(device: &Device, shape: &[usize], dtype: DType) -> Tensor {
    Tensor::from_bytes(device, shape, dtype, |bytes| {
        let pattern = random::uniform(&mut random::generator(0, "kernels", shape), 10_007, 0.1);
        for piece in bytes.chunks_mut(pattern.len() * dtype.size()) {
            dtype.encode(&pattern[..piece.len() / dtype.size()], piece);
        }
    })
}
