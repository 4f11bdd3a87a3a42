//! Records the launches of work that repeats, as CUDA graphs do, and then issues them all at once.
//!
//! The arena places tensors by rule, so work that starts from the same memory makes the same
//! launches at the same addresses. Its code still runs each time, muted, to give the results their
//! tensors. Copies and waits cannot be recorded, so they are made each time, and the launches
//! between two of them are a graph of their own. A graph is issued as soon as the code reaches its
//! first launch, so that the card computes while the host runs through the rest.

use std::cell::RefCell;
use std::collections::HashMap;
use std::iter::Peekable;

use cubecl::client::Graph;

use super::card::{driver_error, keep_failure, locked};
use super::{Card, FastPath};
use crate::{Device, Tensor};

/// Each recorded launch takes memory from the driver. Work beyond these is launched as usual.
const MAX_LAUNCHES: usize = 40_000;

#[derive(Clone)]
pub enum Entry {
    Graph(Graph),
    /// The work copies or waits here.
    Pause,
}

#[derive(Default)]
pub enum Recorder {
    #[default]
    Off,
    Recording {
        entries: Vec<Entry>,
        launches: usize,
        /// Whether launches are going into a graph just now.
        is_open: bool,
    },
    Replaying(Peekable<std::vec::IntoIter<Entry>>),
}

enum Known {
    /// It has run once, which compiled its kernels.
    Seen,
    /// The driver would not record it.
    Unfit,
    Recorded(Vec<Entry>),
}

/// The recordings of one piece of code, whose launches must not depend on any values.
#[derive(Default)]
pub struct GraphCache(RefCell<(HashMap<u64, Known>, usize)>);

impl GraphCache {
    /// Does `work` once. `uses` are those of its tensors that may differ from call to call.
    pub fn run<R>(&self, device: &Device, uses: Vec<Tensor>, work: impl FnOnce() -> R) -> R {
        let usable = |card: &&Card| card.uses(FastPath::Replay) && !device.is_profiled();
        let card = device.card().filter(usable).filter(|_| device.status().is_ok());
        let key = card.map(|_| device.fingerprint(&uses));
        drop(uses);
        let Some((card, key)) = card.zip(key) else { return work() };
        let (known, recorded) = &mut *self.0.borrow_mut();
        match known.get(&key) {
            None => {
                known.insert(key, Known::Seen);
                work()
            }
            Some(Known::Seen) if *recorded < MAX_LAUNCHES => {
                let fresh =
                    Recorder::Recording { entries: Vec::new(), launches: 0, is_open: false };
                let (result, recorder) = card.with_recorder(fresh, work);
                let mut outcome = Known::Unfit;
                if let (Recorder::Recording { entries, launches, .. }, Ok(())) =
                    (recorder, device.status())
                {
                    *recorded += launches;
                    outcome = Known::Recorded(entries);
                }
                known.insert(key, outcome);
                result
            }
            Some(Known::Seen | Known::Unfit) => work(),
            Some(Known::Recorded(entries)) => {
                let replaying = Recorder::Replaying(entries.clone().into_iter().peekable());
                card.with_recorder(replaying, || device.muted(work)).0
            }
        }
    }
}

impl Card {
    fn with_recorder<R>(&self, recorder: Recorder, work: impl FnOnce() -> R) -> (R, Recorder) {
        *locked(&self.recorder) = recorder;
        let result = work();
        self.pause();
        (result, std::mem::take(&mut locked(&self.recorder)))
    }

    /// Does `work` for real between two graphs, as a copy is made.
    pub(crate) fn unrecorded<R>(&self, work: impl FnOnce() -> R) -> R {
        self.pause();
        let recorder = std::mem::take(&mut *locked(&self.recorder));
        let result = work();
        *locked(&self.recorder) = recorder;
        result
    }

    /// Opens a graph, if work is being recorded and none is open.
    pub(super) fn before_launch(&self) {
        let recorder = &mut *locked(&self.recorder);
        let Recorder::Recording { launches, is_open, .. } = recorder else { return };
        *launches += 1;
        // CubeCL asks for a run between these two, to fill its pools. The arena needs none.
        *is_open = *is_open
            || self.client.graph_prepare().and_then(|()| self.client.start_capture()).is_ok();
        if !*is_open {
            *recorder = Recorder::Off;
        }
    }

    /// Issues the recorded launches up to the next copy or wait, unless that has been done.
    pub(crate) fn replay_ahead(&self) {
        let Recorder::Replaying(entries) = &mut *locked(&self.recorder) else { return };
        while let Some(Entry::Graph(graph)) =
            entries.next_if(|entry| matches!(entry, Entry::Graph(_)))
        {
            self.issue(&graph);
        }
    }

    /// Issues the launches that come before a copy or a wait.
    pub(super) fn pause(&self) {
        self.replay_ahead();
        let recorder = &mut *locked(&self.recorder);
        self.close(recorder);
        match recorder {
            Recorder::Off => {}
            Recorder::Recording { entries, .. } => entries.push(Entry::Pause),
            Recorder::Replaying(entries) => drop(entries.next()),
        }
    }

    /// Ends a submission. A recording keeps that end, as each graph is submitted by itself.
    pub(super) fn submit(&self) {
        self.close(&mut locked(&self.recorder));
        keep_failure(&self.failure, self.client.flush().map_err(driver_error));
    }

    /// Ends any open graph. Recording computes nothing, so the graph is issued at once.
    fn close(&self, recorder: &mut Recorder) {
        let Recorder::Recording { entries, is_open: is_open @ true, .. } = recorder else { return };
        *is_open = false;
        match self.client.stop_capture() {
            Ok(graph) => {
                self.issue(&graph);
                entries.push(Entry::Graph(graph));
            }
            Err(error) => {
                keep_failure(&self.failure, Err(driver_error(error)));
                *recorder = Recorder::Off;
            }
        }
    }

    fn issue(&self, graph: &Graph) {
        self.count_launch();
        // SAFETY: the graph touches only the arena, which lives as long as the device, at the
        // addresses that the work has just been given, and on the same stream.
        let issued = unsafe { graph.replay() };
        let submit = |()| if self.cuda.is_some() { Ok(()) } else { self.client.flush() };
        keep_failure(&self.failure, issued.and_then(submit).map_err(driver_error));
    }
}
