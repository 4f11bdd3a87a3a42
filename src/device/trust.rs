//! Runs the self-check once for each program, device, driver and precision.

use std::cell::Cell;
use std::fs;

use lorakiln_shaders::Device;
use lorakiln_shaders::check::{self, Fault, Needs, Rejected};

use super::adapter::wrong_kernels;
use super::{Adapter, program};
use crate::event::Event;
use crate::files;

/// A whole training step to check as well, by a name for its model.
pub type Step<'a> = (&'a str, &'a dyn Fn() -> Result<(), Fault>);

/// Checks the kernels that `needs` describe and then `step`, and turns on the paths that pass.
///
/// Only a clean pass is remembered, so a user whose card fails is told on every run.
pub fn check(
    adapter: Option<&Adapter>,
    device: &Device,
    needs: &[Needs],
    step: Option<Step>,
    report: &dyn Fn(Event),
) -> Result<(), Fault> {
    let program = program::identity();
    let card = adapter.map(|adapter| (adapter.name, &adapter.model, &adapter.driver));
    let (count, switch) = (Cell::new(0), wrong_kernels());
    let tick =
        || report(Event::progress("checking kernels", count.replace(count.get() + 1) + 1, 0));
    // Returns whether the record stood in for the check.
    let once = |what: String, verify: &dyn Fn() -> Result<Vec<Rejected>, Fault>| {
        let folder = files::cache_folder().join("checked");
        let name = blake3::hash(format!("{program:?} {card:?} {switch:?} {what}").as_bytes());
        let record = folder.join(name.to_hex());
        if program.is_some() && record.exists() {
            return Ok(true);
        }
        let rejected = verify()?;
        if rejected.is_empty() {
            // Without the record the check simply runs again.
            fs::create_dir_all(folder).and_then(|()| fs::write(record, "")).ok();
        }
        rejected.into_iter().for_each(|path| report(Event::notice(path)));
        Ok(false)
    };
    for needs in needs {
        let offered = needs.offered(device);
        if once(format!("{needs:?} {offered:?}"), &|| check::verify(device, needs, &tick))? {
            let card = device.card();
            card.iter().for_each(|card| offered.iter().for_each(|path| card.turn_on(*path)));
        }
    }
    if let Some((name, step)) = step {
        let on = device.card().map(lorakiln_shaders::Card::paths_in_use);
        once(format!("{name} {on:?}"), &|| check::verify_whole(device, step))?;
    }
    Ok(())
}
