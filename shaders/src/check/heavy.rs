//! The heavy kernels at the published models' shapes, for tests and tools that study what they
//! compile to. Nothing here has meaningful values.

use std::collections::BTreeSet;

use crate::attention::Attention;
use crate::matmul::{self, Convolution, Matmul, Matrix};
use crate::{DType, Device, Tensor, Variant};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Group {
    Matmul,
    Convolution,
    /// An adapter's matmuls.
    Narrow,
    /// By the head's size.
    Attention(usize),
    /// The VAE's one head of 512, which is too wide for the tuned kernels and has no gradient.
    Vae,
}

pub const GROUPS: [Group; 9] = [
    Group::Matmul,
    Group::Convolution,
    Group::Narrow,
    Group::Attention(40),
    Group::Attention(64),
    Group::Attention(80),
    Group::Attention(128),
    Group::Attention(160),
    Group::Vae,
];

/// What [`launch`] needs of a device's memory.
pub const MEMORY: u64 = 512 << 20;

/// The variants that the groups launch.
pub fn variants(groups: &[Group], dtype: DType) -> BTreeSet<Variant> {
    let dry = Device::dry_gpu(1 << 31);
    dry.variants(|| groups.iter().for_each(|group| launch(*group, &dry, dtype)))
}

/// Launches a group's kernels forward and backward, at shapes that reach each size of tile.
pub fn launch(group: Group, device: &Device, dtype: DType) {
    let new = |shape: &[usize]| Tensor::empty(device, shape, dtype);
    match group {
        Group::Matmul => {
            for [rows, inputs, outputs] in
                [[4608, 3072, 3072], [16384, 320, 320], [256, 1280, 1280]]
            {
                let x = new(&[rows, inputs]);
                let weight = new(&[outputs, inputs]);
                let grad = new(&[rows, outputs]);
                let bias = Tensor::empty(device, &[outputs], DType::F32);
                Matmul::new(Matrix::of(&x), Matrix::of(&weight).t())
                    .with_bias(Some(&bias))
                    .compute(grad.shape(), dtype);
                Matmul::new(Matrix::of(&grad), Matrix::of(&weight)).compute(x.shape(), dtype);
                Matmul::new(Matrix::of(&grad).t(), Matrix::of(&x))
                    .compute(weight.shape(), DType::F32);
            }
        }
        Group::Convolution => {
            for (side, channels) in [(128, 640), (128, 320), (8, 1280)] {
                let sides = [side; 2];
                let shape = Convolution {
                    size: 3,
                    stride: 1,
                    padding: [1; 2],
                    input: sides,
                    output: sides,
                };
                let x = new(&[1, side, side, channels]);
                let weight = new(&[9, channels, channels]);
                Matmul::convolution(&x, &weight, shape).compute(x.shape(), dtype);
                Matmul::input_gradient(&x, &weight, shape).compute(x.shape(), dtype);
            }
        }
        Group::Narrow => {
            for [rows, width] in [[1024, 1280], [1024, 10240]] {
                let x = new(&[rows, width]);
                let mut flat = Tensor::empty(device, &[32 * width], DType::F32);
                let down = Matrix::within(&flat, 0, 16, width);
                let up = Matrix::within(&flat, 0, width, 16);
                let hidden = Matmul::new(Matrix::of(&x), down.t()).compute(&[rows, 16], DType::F32);
                Matmul::new(Matrix::of(&x), up).compute(&[rows, 16], DType::F32);
                let gradients = [
                    (Matmul::new(Matrix::of(&hidden).t(), Matrix::of(&x)), 0),
                    (Matmul::new(Matrix::of(&x).t(), Matrix::of(&hidden)), 16 * width),
                ];
                matmul::add_each(&gradients, &mut flat);
            }
        }
        Group::Attention(head_size) => {
            // The published models that group their heads all have this size.
            let fewest = if head_size == 128 { 1 } else { 2 };
            for key_heads in fewest..=2 {
                let [q, grad] = [(); 2].map(|()| new(&[1, 4096, 2 * head_size]));
                let [k, v] = [(); 2].map(|()| new(&[1, 4096, key_heads * head_size]));
                let attention = Attention { q, k, v, heads: 2, causal: false, bias: None };
                attention.backward(&attention.forward(), &grad);
            }
        }
        Group::Vae => {
            let [q, k, v] = [(); 3].map(|()| new(&[1, 4096, 512]));
            Attention { q, k, v, heads: 1, causal: false, bias: None }.forward();
        }
    }
}
