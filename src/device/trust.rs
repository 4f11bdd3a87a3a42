//! Runs the self-check once for each program, device, driver and precision.

use std::cell::Cell;
use std::fs;

use lorakiln_shaders::Device;
use lorakiln_shaders::check::{self, Fault, Needs};

use super::{Adapter, program};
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
    let program = program::identity();
    let card = adapter.map(|adapter| (adapter.name, &adapter.model, &adapter.driver));
    let count = Cell::new(0);
    let tick =
        || report(Event::progress("checking kernels", count.replace(count.get() + 1) + 1, 0));
    for needs in needs {
        let offered = needs.offered(device);
        let folder = files::cache_folder().join("checked");
        let record = folder.join(
            blake3::hash(format!("{program:?} {card:?} {needs:?} {offered:?}").as_bytes()).to_hex(),
        );
        if program.is_some() && record.exists() {
            device
                .card()
                .into_iter()
                .for_each(|card| offered.iter().for_each(|path| card.turn_on(*path)));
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
