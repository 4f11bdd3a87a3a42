//! The self-check's last part: one whole training step of a tiny model, against the CPU.
//!
//! It finds what single kernels cannot show, such as a launch that overtakes the one before it.

use lorakiln_shaders::check::Fault;
use lorakiln_shaders::{DType, Device, DeviceError};

use super::passes::Example;
use super::{Question, Task, Text, Workload};
use crate::layers::{Choice, Form, Part};
use crate::memory::{Activations, Lora, Plan, StagePlan, Types};
use crate::models::{Architecture, Denoiser, Family};
use crate::random;
use crate::weights::Checkpoint;

const SIZE: [usize; 2] = [24, 16];

/// Takes the step of a LoRA or of a full fine-tune on `device`, within
/// [`lorakiln_shaders::check::MEMORY`].
pub fn whole_step(
    family: Family,
    is_full: bool,
    device: &Device,
    types: Types,
) -> Result<(), Fault> {
    let kernel = "a whole training step";
    let error = distance(family, is_full, device, types)
        .map_err(|error| Fault::Failed { kernel, error })?;
    // In the half types these are about four times what rounding costs on the CPU.
    let limit = match types.activations {
        DType::F32 => 1e-3,
        DType::F16 => 1e-2,
        DType::BF16 => 8e-2,
    };
    if error <= limit { Ok(()) } else { Err(Fault::Wrong { kernel, error, limit }) }
}

/// The larger relative error, of the predictions and of the gradient.
fn distance(
    family: Family,
    is_full: bool,
    device: &Device,
    types: Types,
) -> Result<f32, DeviceError> {
    let checkpoint = Checkpoint::made_up(architecture(family));
    let lora = checkpoint.models.adapters(|weight| {
        let is_wanted = weight.part == Part::Denoiser
            && !matches!(weight.form, Form::Vector(_))
            && checkpoint.architecture.is_in_blocks(weight);
        is_wanted.then(|| Choice { name: weight.name.clone(), rank: 4, alpha: 4.0, dora: false })
    });
    let values = random::uniform(&mut random::generator(0, "proof", &[]), lora.len(), 0.1);
    let adapters =
        if is_full { checkpoint.models.tuned(|part| part == Part::Denoiser, false) } else { lora };
    let examples = [0, 1].map(|place| example(&checkpoint.architecture, place));
    let workload = Workload::new(&checkpoint, &adapters, &[Task::Train], &[SIZE]);
    let stage = StagePlan { activations: Activations::Recompute, ..StagePlan::default() };
    let stages = workload.model(Task::Train).stages.len();
    let plan = Plan { stages: vec![stage; stages], ..Plan::roomy(stages, 2) };

    let step = |device: &Device, types| {
        let (passes, mut gradient) =
            (workload.load(Task::Train, types, &plan, device, &|| ()), vec![0.0; adapters.len()]);
        let lora = Lora { adapters: &adapters, values: &values };
        // Unscaled, the gradient would be too small for f16.
        let answers = passes.differentiate(lora, &examples, 256.0, &mut gradient)?;
        Ok([answers.concat(), gradient])
    };
    let types = Types { quantize: None, ..types };
    let ours = step(device, types)?;
    let plain =
        step(&Device::cpu(), Types { activations: DType::F32, native: [true; 3], ..types })?;
    let errors = ours.iter().zip(&plain).map(|(ours, plain)| {
        let squares: f32 = ours.iter().zip(plain).map(|(a, b)| (a - b).powi(2)).sum();
        (squares / plain.iter().map(|b| b * b).sum::<f32>()).sqrt().abs()
    });
    Ok(errors.max_by(f32::total_cmp).unwrap_or_default())
}

/// Narrower than a file could describe, as it must fit the smallest arena.
fn architecture(family: Family) -> Architecture {
    let mut tiny = Architecture::tiny(family);
    if let Denoiser::Unet(unet) = &mut tiny.denoiser {
        (unet.widths, unet.heads) = (vec![32; 2], vec![1; 2]);
    }
    tiny.text.t5.iter_mut().for_each(|t5| t5.tokens = 12);
    tiny
}

fn example(architecture: &Architecture, place: usize) -> Example {
    let normal =
        |purpose, count| random::normal(&mut random::generator(0, purpose, &[place]), count);
    let (config, latents) = (&architecture.text, architecture.latents(SIZE));
    let text = Text {
        tokens: config.pad([0, 1], &[2], &[2]),
        context: normal("context", config.context().iter().product()),
        pooled: normal("pooled", config.pooled()),
    };
    let (noisy, timestep) = (normal("noisy", latents), 300.0 + 400.0 * place as f32);
    Example::new(Question { noisy, timestep, ..Question::new(SIZE, text) }, normal("aim", latents))
}

#[cfg(test)]
mod tests {
    use lorakiln_shaders::check::MEMORY;

    use super::*;

    #[test]
    fn the_step_fits_the_self_checks_memory_and_passes_in_every_type() {
        for family in [Family::Sd1, Family::Sd2, Family::Sdxl, Family::Flux] {
            for (activations, is_full) in
                DType::ALL.into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)])
            {
                let types = Types { activations, native: [true; 3], quantize: None };
                let dry = Device::dry_gpu(1 << 27);
                distance(family, is_full, &dry, types).ok();
                assert!((1 << 16..MEMORY).contains(&dry.peak()), "{family:?}: {}", dry.peak());
                assert_eq!(whole_step(family, is_full, &Device::cpu(), types), Ok(()));
            }
        }
    }
}
