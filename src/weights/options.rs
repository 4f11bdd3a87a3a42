//! Applies what the user says of a model to what its files say.

use crate::config::{ModelOptions, Prediction, check_range};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::models::{Architecture, Family, Objective};

pub fn apply(
    options: &ModelOptions,
    architecture: &mut Architecture,
    report: &dyn Fn(Event),
) -> Result {
    let Architecture { family, text, schedule, resolution, .. } = architecture;
    let is_flux = *family == Family::Flux;
    let misplaced = [
        ("--prediction", options.prediction.is_some() && is_flux),
        ("--zero-snr", options.zero_snr == Some(true) && is_flux),
        ("--t5-mask", options.t5_mask && !is_flux),
        ("--t5-tokenizer", options.t5_tokenizer.is_some() && !is_flux),
    ];
    if let Some((flag, _)) = misplaced.into_iter().find(|(_, misplaced)| *misplaced) {
        return Err(Error::input(format!("{flag} is not for {}", family.name()), "leave it out"));
    }

    if let Some(prediction) = options.prediction {
        let is_velocity = prediction == Prediction::V;
        schedule.objective = if is_velocity { Objective::Velocity } else { Objective::Noise };
        // SD2's resolution was guessed with its objective.
        if std::mem::take(&mut schedule.guessed) {
            *resolution = if is_velocity { 768 } else { 512 };
        }
    }
    schedule.zero_snr = options.zero_snr.unwrap_or(schedule.zero_snr);
    if schedule.zero_snr && schedule.objective == Objective::Noise {
        return Err(Error::input(
            "zero terminal SNR needs v-prediction: pure noise leaves no picture to take the noise from",
            "add --prediction v, or --zero-snr=false",
        ));
    }

    match options.clip_skip {
        Some(skip) if matches!(family, Family::Sd1 | Family::Sd2) => {
            check_range("--clip-skip", skip, 1..=text.clips[0].layers)?;
            text.skip = skip;
        }
        Some(_) => report(Event::notice(format!(
            "--clip-skip has no effect on {}, whose layers are fixed",
            family.name()
        ))),
        None => {}
    }

    match (&mut text.t5, options.max_tokens) {
        (Some(t5), tokens) => {
            (t5.tokens, t5.masked) = (tokens.unwrap_or(t5.tokens), options.t5_mask);
            check_range("--max-tokens", t5.tokens, 2..=512)?;
        }
        (None, Some(_)) if text.is_bare => {
            return Err(Error::input("--max-tokens is not for a depth model", "leave it out"));
        }
        (None, Some(tokens @ (75 | 150 | 225))) => text.runs = tokens / 75,
        (None, Some(tokens)) => {
            return Err(Error::input(
                format!("--max-tokens cannot be {tokens}"),
                "give 75, 150 or 225",
            ));
        }
        (None, None) => {}
    }
    Ok(())
}
