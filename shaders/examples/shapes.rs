//! Launches kernels without checking them, so that the laboratory's stand-in drivers can keep what
//! they compile to.
//!
//!     shapes cuda|vulkan f32|f16|bf16 matmul|convolution|narrow|attention-N|vae|all
//!
//! A group runs on the paths that a card like this one would use. `all` is the whole self-check, on
//! every path and for every width of plane.

use std::collections::BTreeSet;
use std::error::Error;

use burn::tensor::DeviceKind;
use burn::tensor::wgpu::WgpuBackend;
use lorakiln_shaders::check::heavy::{self, Group};
use lorakiln_shaders::check::{self, Needs};
use lorakiln_shaders::quant::Format;
use lorakiln_shaders::{Card, DType, Device, FastPath, Variant};

const USAGE: &str =
    "usage: shapes cuda|vulkan f32|f16|bf16 matmul|convolution|narrow|attention-N|vae|all";

fn main() -> Result<(), Box<dyn Error>> {
    let [backend, dtype, group] =
        <[String; 3]>::try_from(Vec::from_iter(std::env::args().skip(1))).or(Err(USAGE))?;
    let opened = match &*backend {
        "cuda" => burn::tensor::Device::cuda(0),
        "vulkan" => {
            let options =
                burn::tensor::Device::wgpu_options().device_kind(DeviceKind::DefaultDevice);
            options.graphics_api(WgpuBackend::Vulkan).init()?
        }
        _ => return Err(USAGE.into()),
    };
    let device = Device::gpu(Card::new(&opened).ok_or(USAGE)?.compile_only());
    let card = device.card().ok_or(USAGE)?;
    let dtype = *card
        .dtypes()
        .iter()
        .find(|stored| stored.to_string() == dtype)
        .ok_or("the card has no such type")?;
    device.reserve(heavy::MEMORY)?;
    let paths = [&[FastPath::Narrow], &FastPath::UNITS[..]].concat();
    let group = match (&*group, group.strip_prefix("attention-")) {
        ("all", _) => return launch_all(&device, dtype, paths),
        ("matmul", _) => Group::Matmul,
        ("convolution", _) => Group::Convolution,
        ("narrow", _) => Group::Narrow,
        ("vae", _) => Group::Vae,
        (_, Some(size)) => Group::Attention(size.parse()?),
        _ => return Err(USAGE.into()),
    };
    paths.into_iter().filter(|path| card.offers(*path, dtype)).for_each(|path| card.turn_on(path));
    heavy::launch(group, &device, dtype);
    Ok(device.sync()?)
}

fn launch_all(device: &Device, dtype: DType, paths: Vec<FastPath>) -> Result<(), Box<dyn Error>> {
    let mut variants = heavy::variants(&heavy::GROUPS, dtype);
    variants.insert(Variant::Attention {
        dtype,
        head_size: 64,
        causal: true,
        biased: true,
        backward: true,
    });
    let needs = Needs { dtype, weights: dtype, formats: Format::ALL.into(), paths };
    let mut rejected = check::verify(device, &needs, &|| ())?;
    rejected.extend(check::verify_variants(device, &variants, &mut BTreeSet::new(), &|| ())?);
    match rejected.first() {
        Some(path) => Err(path.to_string().into()),
        None => Ok(device.sync()?),
    }
}
