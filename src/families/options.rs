//! Applies what the user says of a model to what its files say.

use super::architecture::Architecture;
use crate::config::{ModelOptions, Prediction};
use crate::diffusion::Objective;
use crate::error::Error;
use crate::error::Result;
use crate::event::Event;

pub fn apply(
    options: &ModelOptions,
    architecture: &mut Architecture,
    report: &dyn Fn(Event),
) -> Result {
    let Architecture { preset, networks, schedule, resolution, .. } = architecture;
    if let Some(flag) =
        options.family_specific_flags().find(|flag| !preset.family.flags.contains(flag))
    {
        return Err(Error::input(format!("{flag} is not for {}", preset.name), "leave it out"));
    }

    if let Some(prediction) = options.prediction {
        schedule.objective =
            if prediction == Prediction::V { Objective::Velocity } else { Objective::Epsilon };
        // The resolution was guessed with the objective.
        if std::mem::take(&mut schedule.guessed) {
            *resolution = (preset.resolution)(schedule.objective);
        }
    }
    schedule.zero_snr = options.zero_snr.unwrap_or(schedule.zero_snr);
    if schedule.zero_snr && schedule.objective == Objective::Epsilon {
        return Err(Error::input(
            "zero terminal SNR needs v-prediction: pure noise leaves no picture to take the noise from",
            "add --prediction v, or --zero-snr=false",
        ));
    }

    let mut options = options.clone();
    if options.clip_skip.take_if(|_| !preset.has_clip_skip).is_some() {
        report(Event::notice(format!(
            "--clip-skip has no effect on {}, whose layers are fixed",
            preset.name
        )));
    }
    networks.apply(&options)?;
    schedule.shift = networks.distilled_shift().unwrap_or(schedule.shift);
    Ok(())
}
