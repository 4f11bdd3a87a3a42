//! Times each kernel and each copy by itself, for `lorakiln bench`.

use std::collections::BTreeMap;
use std::time::Instant;

use cubecl::client::ProfileWindow;

use crate::Device;

/// The totals of each kind of kernel or copy, by its name.
pub type Profile = BTreeMap<&'static str, Totals>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub calls: u64,
    pub seconds: f64,
    pub flops: f64,
    pub bytes: f64,
}

/// One call, which joins the device's profile when dropped.
pub(crate) struct Timer {
    device: Device,
    name: &'static str,
    flops: usize,
    bytes: usize,
    start: Instant,
    /// A GPU's own clock leaves out the time that a launch takes to reach it.
    window: Option<ProfileWindow>,
}

impl Timer {
    pub fn of_copy(device: &Device, name: &'static str, bytes: usize) -> Self {
        Self { device: device.clone(), name, flops: 0, bytes, start: Instant::now(), window: None }
    }

    pub fn of_kernel(device: &Device, name: &'static str, flops: usize, bytes: usize) -> Self {
        let mut timer = Self::of_copy(device, name, bytes);
        timer.flops = flops;
        timer.window = device.card().and_then(|card| card.client.profile_start().ok());
        timer
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let on_card = self.device.card().and_then(|card| {
            let ticks = self.window.take().and_then(|window| card.client.profile_end(window).ok());
            // A failure stays with the device, and the next read reports it.
            card.sync().ok();
            cubecl::future::block_on(ticks?.resolve())
        });
        let time = on_card.map_or_else(|| self.start.elapsed(), |ticks| ticks.duration());
        self.device.add_to_profile(self.name, |totals| {
            totals.calls += 1;
            totals.seconds += time.as_secs_f64();
            totals.flops += self.flops as f64;
            totals.bytes += self.bytes as f64;
        });
    }
}
