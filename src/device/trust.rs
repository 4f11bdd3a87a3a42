//! Runs the self-check once for each program, device, driver and precision.

use std::cell::Cell;
use std::{env, fs};

use lorakiln_shaders::check::{self, Fault, Needs};
use lorakiln_shaders::{Device, Family};

use super::Adapter;
use crate::event::Event;
use crate::files;

/// Checks the kernels that `needs` describe, and turns on the paths that pass.
///
/// Only a clean pass is remembered, so a user whose card fails is told on every run.
pub fn check(
    adapter: Option<&Adapter>,
    device: &Device,
    needs: &[Needs],
    report: &dyn Fn(Event),
) -> Result<(), Fault> {
    let program = env::current_exe()
        .and_then(fs::metadata)
        .ok()
        .map(|file| (file.len(), file.modified().ok()));
    let card = adapter.map(|adapter| (adapter.name, &adapter.model, &adapter.driver));
    let count = Cell::new(0);
    let tick =
        || report(Event::progress("checking kernels", count.replace(count.get() + 1) + 1, 0));
    for needs in needs {
        let folder = files::cache_folder().join("checked");
        let record = folder
            .join(blake3::hash(format!("{program:?} {card:?} {needs:?}").as_bytes()).to_hex());
        if program.is_some() && record.exists() {
            if let Some(card) =
                device.card().filter(|card| needs.units && card.has_units(needs.dtype))
            {
                Family::ALL.into_iter().for_each(|family| card.use_units(family, true));
            }
            continue;
        }
        let rejected = check::verify(device, needs, &tick)?;
        if rejected.is_empty() {
            // Without the record the check simply runs again.
            fs::create_dir_all(folder).and_then(|()| fs::write(record, "")).ok();
        }
        rejected.into_iter().for_each(|path| report(Event::notice(path)));
    }
    Ok(())
}
