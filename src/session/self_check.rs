//! The self-check's last part: one whole training step of a tiny model, against the Burn engine on
//! the CPU.
//!
//! It finds what single kernels cannot show, such as a launch that overtakes the one before it.

use lorakiln_shaders::check::Fault;
use lorakiln_shaders::{DType, Device, DeviceError};

use crate::adapters::{self, AdapterSpec, Trainable};
use crate::autograd::{Part, Structure, Types};
use crate::checkpoint::Checkpoint;
use crate::diffusion::Example;
use crate::executor::{Activations, Plan, StagePlan};
use crate::families::{Architecture, Preset, Scale};
use crate::models::DenoiserInput;
use crate::planner::{Task, Workload};
use crate::random;

const SIZE: [usize; 2] = [24, 16];

/// Takes the step of a LoRA or of a full fine-tune on `device`, within
/// [`lorakiln_shaders::check::MEMORY`].
pub fn whole_step(
    preset: &'static Preset,
    is_full: bool,
    device: &Device,
    types: Types,
) -> Result<(), Fault> {
    compare_with_burn(device, types, |device, types| step(preset, is_full, device, types))
}

/// Demands that each list that `step` gives on `device` be near what it gives on Burn's CPU in f32.
pub fn compare_with_burn<const N: usize>(
    device: &Device,
    types: Types,
    step: impl Fn(&Device, Types) -> Result<[Vec<f32>; N], DeviceError>,
) -> Result<(), Fault> {
    let kernel = "a whole training step";
    let failed = |error| Fault::Failed { kernel, error };
    let types = Types { quantize: None, ..types };
    let ours = step(device, types).map_err(failed)?;
    let in_f32 = Types { activations: DType::F32, native: [true; 3], ..types };
    let plain = step(&Device::cpu().on_burn(true), in_f32).map_err(failed)?;
    let errors = ours.iter().zip(&plain).map(|(ours, plain)| {
        let squares: f32 = ours.iter().zip(plain).map(|(a, b)| (a - b).powi(2)).sum();
        (squares / plain.iter().map(|b| b * b).sum::<f32>()).sqrt().abs()
    });
    let error = errors.max_by(f32::total_cmp).unwrap_or_default();
    // In the half types these are about four times what rounding costs on the CPU.
    let limit = match types.activations {
        DType::F32 => 1e-3,
        DType::F16 => 1e-2,
        DType::BF16 => 8e-2,
    };
    if error <= limit { Ok(()) } else { Err(Fault::Wrong { kernel, error, limit }) }
}

/// The predictions and the gradient.
fn step(
    preset: &'static Preset,
    is_full: bool,
    device: &Device,
    types: Types,
) -> Result<[Vec<f32>; 2], DeviceError> {
    let checkpoint = Checkpoint::made_up(preset.architecture(Scale::SelfCheck));
    let lora = checkpoint.models.adapters(|weight| {
        let is_wanted = weight.part == Part::Denoiser
            && !weight.form.is_flat()
            && checkpoint.architecture.is_in_blocks(weight);
        is_wanted.then(|| AdapterSpec {
            name: weight.name.clone(),
            rank: 4,
            alpha: 4.0,
            kind: adapters::LORA,
            structure: Structure::default(),
        })
    });
    let values = random::uniform(&mut random::generator(0, "proof", &[]), lora.len(), 0.1);
    let adapters =
        if is_full { checkpoint.models.full(|part| part == Part::Denoiser, false) } else { lora };
    let examples = [0, 1].map(|place| example(&checkpoint.architecture, place));
    let workload = Workload::new(&checkpoint, &adapters, &[Task::Train], &[SIZE]);
    let stage = StagePlan { activations: Activations::Recompute, ..StagePlan::default() };
    let stages = workload.model(Task::Train).stages.len();
    let plan = Plan { stages: vec![stage; stages], ..Plan::all_on_device(stages, 2) };

    let pipeline = workload.load(Task::Train, types, &plan, device, &|| ());
    let mut gradient = vec![0.0; adapters.len()];
    let lora = Trainable { adapters: &adapters, values: &values };
    // Unscaled, the gradient would be too small for f16.
    let predictions = pipeline.differentiate(lora, &examples, 256.0, &mut gradient)?;
    Ok([predictions.concat(), gradient])
}

fn example(architecture: &Architecture, place: usize) -> Example {
    let normal =
        |purpose: &str, count| random::normal(&mut random::generator(0, purpose, &[place]), count);
    let latents = architecture.latents(SIZE);
    let text = architecture.made_up_text(&[2], normal);
    let noisy = normal("noisy", latents);
    let timestep = 300.0 + 400.0 * place as f32;
    Example::new(
        DenoiserInput { noisy, timestep, ..DenoiserInput::new(SIZE, text) },
        normal("aim", latents),
    )
}

#[cfg(test)]
mod tests {
    use lorakiln_shaders::check::MEMORY;

    use super::*;
    use crate::families;

    #[test]
    fn the_step_fits_the_self_checks_memory_and_passes_in_every_type() {
        for preset in families::presets() {
            for (activations, is_full) in
                DType::ALL.into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)])
            {
                let types = Types { activations, native: [true; 3], quantize: None };
                let dry = Device::dry_gpu(1 << 27);
                step(preset, is_full, &dry, types).ok();
                assert!((1 << 16..MEMORY).contains(&dry.peak()), "{}: {}", preset.name, dry.peak());
                assert_eq!(whole_step(preset, is_full, &Device::cpu(), types), Ok(()));
            }
        }
    }
}
