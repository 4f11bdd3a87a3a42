//! Records the launches of work that repeats, and then issues them all at once.
//!
//! The arena places tensors by rule, so work that starts from the same memory makes the same
//! launches at the same addresses. Its code still runs each time, muted, to give the results their
//! tensors.

use std::cell::RefCell;
use std::collections::HashMap;

use cubecl::client::Graph;

use super::Path;
use super::card::driver_error;
use crate::{Device, Tensor};

/// Each recording takes memory from the driver. Work beyond these is launched as usual.
const MOST: usize = 32;

enum Known {
    /// It has run once, which compiled its kernels.
    Seen,
    /// It copies, waits or calls a library, none of which can be recorded.
    Unfit,
    Recorded(Graph),
}

/// The recordings of one piece of code, which must compute nothing that depends on the host.
#[derive(Default)]
pub struct Replays(RefCell<HashMap<u64, Known>>);

impl Replays {
    /// Does `work` once. `uses` are those of its tensors that may differ from call to call.
    pub fn run<R>(&self, device: &Device, uses: &[Tensor], mut work: impl FnMut() -> R) -> R {
        let usable = |card: &&super::Card| card.uses(Path::Replay) && !device.is_profiled();
        let Some(card) = device.card().filter(usable).filter(|_| device.status().is_ok()) else {
            return work();
        };
        let (key, known) = (device.fingerprint(uses), &mut *self.0.borrow_mut());
        let is_full =
            known.values().filter(|own| matches!(own, Known::Recorded(_))).count() >= MOST;
        match known.get(&key) {
            None => {
                let (before, result) = (card.detours(), work());
                known
                    .insert(key, if card.detours() == before { Known::Seen } else { Known::Unfit });
                result
            }
            Some(Known::Seen) if !is_full && card.client.graph_prepare().is_ok() => {
                // CubeCL wants a run just before the recording, which itself computes nothing.
                drop(work());
                known.insert(key, Known::Unfit);
                if card.client.start_capture().is_err() {
                    return device.muted(work);
                }
                let result = work();
                match card.client.stop_capture() {
                    Ok(graph) => _ = known.insert(key, Known::Recorded(graph)),
                    Err(error) => device.fail(driver_error(error)),
                }
                result
            }
            Some(Known::Seen | Known::Unfit) => work(),
            Some(Known::Recorded(graph)) => {
                let result = device.muted(work);
                card.launch();
                // SAFETY: the graph touches only the arena, which lives as long as the device, at
                // the addresses that the muted run has just been given, and on the same stream.
                if let Err(error) = unsafe { graph.replay() } {
                    device.fail(driver_error(error));
                }
                result
            }
        }
    }
}
