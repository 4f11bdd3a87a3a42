//! Matmul (GEMM), and convolution and its input gradient as implicit GEMM over a moving window.
//!
//! A factor's depth is the axis that is summed over, which is K in BLAS.

mod batch;
mod cpu;
mod few_rows;
mod form;
mod gpu;
mod kernel_gradient;
mod plain;
pub(crate) mod reference;
mod strassen;
mod strategy;
mod unfold;
mod winograd;

pub use self::batch::{add_each, compute_each, compute_sum};
pub use self::form::Form;
pub(crate) use self::form::Sample;
pub(crate) use self::kernel_gradient::kernel_gradient;
use self::strassen::Strassen;
use self::strategy::Kernel;
pub use self::unfold::{unfold, unfold_tap};
use self::winograd::Winograd;
use crate::device::Runner;
use crate::{DType, Device, Tensor};

/// A matrix that lies in a tensor.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    tensor: &'a Tensor,
    offset: usize,
    rows: usize,
    columns: usize,
    /// Whether it is stored column by column.
    transposed: bool,
}

impl<'a> Matrix<'a> {
    /// The tensor's last axis gives the columns, and all the others the rows.
    pub fn of(tensor: &'a Tensor) -> Self {
        Self::within(tensor, 0, tensor.rows(), tensor.width())
    }

    pub fn within(tensor: &'a Tensor, offset: usize, rows: usize, columns: usize) -> Self {
        assert!(offset + rows * columns <= tensor.count());
        Self { tensor, offset, rows, columns, transposed: false }
    }

    pub fn t(self) -> Self {
        Self { rows: self.columns, columns: self.rows, transposed: !self.transposed, ..self }
    }

    /// The length of a stored row.
    fn pitch(&self) -> usize {
        if self.transposed { self.rows } else { self.columns }
    }
}

/// How a square kernel moves over a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Convolution {
    pub size: usize,
    /// 1 or 2.
    pub stride: usize,
    /// Rows of zeros above the picture, and columns to its left. The output's size sets the rest.
    pub padding: [usize; 2],
    /// Height and width.
    pub input: [usize; 2],
    pub output: [usize; 2],
}

impl Convolution {
    /// That of a 3 × 3 kernel without padding, whose result has the sides of `output`.
    pub(crate) fn unpadded(output: [usize; 2]) -> Self {
        Self { size: 3, stride: 1, padding: [0; 2], input: output.map(|side| side + 2), output }
    }
}

/// Which pixel of the source each tap reads, for each pixel of the result. Along each axis it is
/// `(position * stride + tap * direction + start) >> shift`, where that is whole and inside.
#[derive(Clone, Copy)]
struct Window {
    size: usize,
    source: [usize; 2],
    result: [usize; 2],
    stride: i32,
    direction: i32,
    start: [i32; 2],
    shift: i32,
}

impl Window {
    /// From the pixels of a convolution's input to those of its output.
    fn backward(shape: Convolution) -> Self {
        Self {
            size: shape.size,
            source: shape.output,
            result: shape.input,
            stride: 1,
            direction: -1,
            start: shape.padding.map(|padding| padding as i32),
            shift: shape.stride as i32 - 1,
        }
    }
}

/// `scale * a * b + lora + bias + addend`, not yet computed.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    a: Matrix<'a>,
    /// Transposed, so that both factors' columns are summed over. With a window, its first tap.
    b: Matrix<'a>,
    window: Option<Window>,
    scale: f32,
    /// The factors of a second, narrow matmul, as `a` and `b` are.
    lora: Option<[Matrix<'a>; 2]>,
    bias: Option<&'a Tensor>,
    addend: Option<&'a Tensor>,
    /// A GPU's kernel and its number of splits, where the self-check stands in for a larger matmul.
    forced: Option<(Kernel, usize)>,
}

impl<'a> Matmul<'a> {
    pub fn new(a: Matrix<'a>, b: Matrix<'a>) -> Self {
        assert_eq!(a.columns, b.rows, "the factors do not meet");
        let (window, lora, bias, addend, forced) = Default::default();
        Self { a, b: b.t(), window, scale: 1.0, lora, bias, addend, forced }
    }

    /// `x` is [B, H, W, I] and `weight` [size², O, I]. The result has a row for each output pixel.
    pub fn convolution(x: &'a Tensor, weight: &'a Tensor, shape: Convolution) -> Self {
        let window = Window {
            size: shape.size,
            source: shape.input,
            result: shape.output,
            stride: shape.stride as i32,
            direction: 1,
            start: shape.padding.map(|padding| -(padding as i32)),
            shift: 0,
        };
        Self::windowed(x, first_tap(weight, shape).t(), window)
    }

    /// The gradient of a convolution's input, from `grad`, [B, H, W, O], that of its output.
    pub fn input_gradient(grad: &'a Tensor, weight: &'a Tensor, shape: Convolution) -> Self {
        Self::windowed(grad, first_tap(weight, shape), Window::backward(shape))
    }

    fn windowed(source: &'a Tensor, tap: Matrix<'a>, window: Window) -> Self {
        assert_eq!(source.shape()[1..3], window.source);
        let mut matmul = Self::new(Matrix::of(source), tap);
        matmul.a.rows = source.shape()[0] * window.result[0] * window.result[1];
        Self { window: Some(window), ..matmul }
    }

    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// `bias` is f32, with one element for each column.
    pub fn with_bias(self, bias: Option<&'a Tensor>) -> Self {
        assert!(bias.is_none_or(|bias| bias.dtype() == DType::F32 && bias.count() == self.b.rows));
        Self { bias, ..self }
    }

    /// Adds the product of two f32 factors in the same pass, as a LoRA's is.
    pub fn with_lora(self, factors: Option<(&'a Tensor, Matrix<'a>)>) -> Self {
        let lora = factors.map(|(a, b)| {
            let Self { a, b, .. } = Self::new(Matrix::of(a), b);
            assert!(a.tensor.dtype() == DType::F32 && b.tensor.dtype() == DType::F32);
            assert!((a.rows, b.rows, self.scale) == (self.a.rows, self.b.rows, 1.0));
            [a, b]
        });
        Self { lora, ..self }
    }

    /// Adds a tensor of the result's size and type in the same pass.
    pub fn with_addend(self, addend: Option<&'a Tensor>) -> Self {
        Self { addend, ..self }
    }

    pub fn compute(self, shape: &[usize], dtype: DType) -> Tensor {
        compute_sum(&[self], shape, dtype)
    }

    /// Adds the result to the elements of `out` from `offset` on.
    pub fn add_to(self, out: &mut Tensor, offset: usize) {
        add_each(&[(self, offset)], out);
    }

    /// Whether it runs by itself, as only this crate's GPU kernels take several at once.
    fn runs_alone(&self) -> bool {
        self.device().is_cpu() || self.device().is_on_burn()
    }

    fn run_alone(self, out: &mut Tensor, offset: usize, add: bool) {
        if !self.device().is_on_burn() {
            return self.run_on_cpu(out, offset, add);
        }
        let (flops, bytes_accessed) = self.cost(out.dtype(), add);
        let _running = self.device().run(self.name(), flops, bytes_accessed);
        plain::multiply(&self, out, offset, add);
    }

    fn run_on_cpu(self, out: &mut Tensor, offset: usize, add: bool) {
        let device = self.device();
        let winograd = Winograd::of(&self).filter(|_| !add);
        let strassen = Strassen::of(&self);
        let scratch_len =
            winograd.map(Winograd::scratch_len).or(strassen.map(Strassen::scratch_len));
        let mut scratch = scratch_len.map(|len| Tensor::empty(device, &[len], DType::F32));
        let (flops, bytes_accessed) = self.cost(out.dtype(), add);
        if let Runner::Cpu = device.run(self.name(), flops, bytes_accessed).runner {
            out.update(|out| {
                let out = &mut out[offset..][..self.cells()];
                if let (Some(winograd), Some(scratch)) = (winograd, &mut scratch) {
                    scratch.update(|scratch| winograd.multiply(out, scratch));
                }
                if let (Some(strassen), Some(scratch)) = (strassen, &mut scratch) {
                    scratch.update(|scratch| strassen.multiply(out, add, scratch));
                }
                cpu::multiply(&self, out, add, scratch.is_some())
            })
        }
    }

    /// The arithmetic, and the bytes that are read and written.
    fn cost(&self, dtype: DType, add: bool) -> (usize, usize) {
        let weights = self.taps() * self.b.rows * self.b.columns * self.b.tensor.dtype().size();
        let result = self.cells() * dtype.size() * (1 + usize::from(add || self.addend.is_some()));
        let flops = self.flops() + self.lora().map_or(0, |lora| lora.flops());
        (flops, self.a.tensor.byte_size() + weights + result)
    }

    fn device(&self) -> &'a Device {
        self.a.tensor.device()
    }

    fn name(&self) -> &'static str {
        match self.window {
            _ if strategy::is_narrow([self.a.rows, self.b.rows]) => "narrow products",
            Some(_) => "convolution",
            None => "matmul",
        }
    }

    fn lora(&self) -> Option<Self> {
        self.lora.map(|[a, b]| Self::new(a, b.t()))
    }

    fn flops(&self) -> usize {
        2 * self.cells() * self.depth()
    }

    fn taps(&self) -> usize {
        self.window.map_or(1, |window| window.size * window.size)
    }

    fn cells(&self) -> usize {
        self.a.rows * self.b.rows
    }

    fn depth(&self) -> usize {
        self.taps() * self.a.columns
    }
}

fn first_tap(weight: &Tensor, shape: Convolution) -> Matrix<'_> {
    let [taps, outputs, inputs] = weight.dims();
    assert!(taps == shape.size * shape.size && (1..=2).contains(&shape.stride));
    Matrix::within(weight, 0, outputs, inputs)
}
