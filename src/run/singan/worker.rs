//! A SinGAN's training loop. It may die at any moment: the supervisor has the last good state.

use std::fs;
use std::time::Instant;

use super::SinGanBrief;
use crate::data::picture;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files::run::SAMPLES;
use crate::job::state::State;
use crate::run::attempt::{Attempt, MAX_UNSENT, finished};
use crate::run::messages::{Ending, Report};
use crate::singan::{Picture, Trainer, Use, Workload};

/// The weight of the newest step in the speed.
const SMOOTHING: f64 = 0.05;

pub fn work(attempt: &Attempt, brief: &SinGanBrief, mut state: State) -> Result<Ending> {
    let Attempt { assignment, link, report, .. } = *attempt;
    let recipe = brief.recipe;
    let picture = brief.picture();
    let scales = brief.scales();
    let workload = Workload { scales: &scales, uses: &Use::ALL };
    let session = attempt
        .open(workload.request(&assignment.hardware, report), |request, placement| {
            Some(workload.forecast(placement, request.hardware, recipe.steps))
        })?;
    if !link.may_proceed() {
        return Ok(Ending::Dismissed);
    }

    let beat = || link.beat();
    let cost = |scale: usize| workload.cost(&session.placement, scale);
    let mut lookout = attempt.lookout();
    let mut next_send = Instant::now();
    loop {
        let [scale, first] = recipe.place(state.optimizer.step);
        if scale == scales.len() {
            return Ok(finished(&session, state.optimizer.step));
        }
        let trainer = Trainer::new(&session, recipe, &picture, &mut state.optimizer, &beat)?;
        let finer: f64 = (scale + 1..scales.len()).map(|finer| cost(finer) / cost(scale)).sum();
        let mut usual = 0.0;
        for within in first..recipe.steps {
            let start = Instant::now();
            let loss = trainer.step(&mut state.optimizer)?;
            let seconds = start.elapsed().as_secs_f64();
            // The first step also compiles kernels, so the second replaces it.
            usual += (seconds - usual) * SMOOTHING.max(1.0 / (within - first).max(1) as f64);
            let left = recipe.steps - within - 1;
            report(Event::Step {
                step: state.optimizer.step,
                loss,
                learning_rate: recipe.learning_rate(within),
                seconds,
                epoch: within + 1,
                scale: Some(scale),
                seconds_left: Some(usual * (left as f64 + finer * recipe.steps as f64)),
                waiting_seconds: None,
                sent_bytes: None,
            });

            let is_asked = link.is_asked_to_save();
            if left == 0 || is_asked {
                let pictures = trainer.pictures(&state.optimizer)?;
                write_pictures(attempt, scale, &pictures).unwrap_or_else(|error| {
                    report(Event::notice(format!("no pictures of scale {scale}: {error}")))
                });
            }
            let is_last = left == 0 && scale + 1 == scales.len();
            let ending = link
                .is_dismissed()
                .then_some(Ending::Dismissed)
                .or_else(|| lookout.ending(&session));
            let ending = ending.filter(|_| !is_last);
            if left == 0 || is_asked || ending.is_some() || Instant::now() >= next_send {
                let start = Instant::now();
                link.send_state(&state);
                // Sending takes about a fiftieth of the run's time, unless the interval would be too long.
                next_send = Instant::now() + (50 * start.elapsed()).min(MAX_UNSENT);
            }
            if is_asked {
                link.send(Report::Answered);
            }
            if let Some(ending) = ending {
                return Ok(ending);
            }
        }
    }
}

fn write_pictures(attempt: &Attempt, scale: usize, pictures: &[Picture; 2]) -> Result {
    let folder = attempt.assignment.files.with(SAMPLES);
    fs::create_dir_all(&folder).map_err(|error| Error::writing(&folder, error))?;
    for (name, drawn) in ["sample", "reconstruction"].into_iter().zip(pictures) {
        let path = folder.join(format!("scale-{scale:02}-{name}.png"));
        picture::write_png(&path, &drawn.to_image())?;
        (attempt.report)(Event::Saved { path });
    }
    Ok(())
}
