//! How a supervisor starts a worker and hears from it, whether that is a process or a thread.
//!
//! Between processes a message is a marked line of JSON with a length, then that many bytes.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::panic::{self, AssertUnwindSafe};
use std::process::{self, Child};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::attempt;
use super::diffusion::JobBrief;
use super::pace::Pause;
use super::recovery::FIRST_CAPS_DURATION;
use super::singan::SinGanBrief;
use super::snapshot::Snapshot;
use crate::config::Fallback;
use crate::containers::Safetensors;
use crate::error::{Error, ErrorKind, Result, from_panic};
use crate::event::{Event, Outcome};
use crate::files::run::RunFiles;
use crate::hardware::{DeviceName, Hardware, Precision};
use crate::job::state::State;
use crate::planner::MemorySize;
use crate::session::Caps;
use crate::subprocess::{self, Helper};
use crate::{device, system};

/// Tells a message from whatever a driver prints.
const MARK: u8 = 0x1E;

/// One attempt at the rest of a run, on the terms that earlier ones have left.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub files: RunFiles,
    /// The user's, with any precision that a failure has forced.
    pub hardware: Hardware,
    pub fallback: Fallback,
    pub caps: Caps,
    /// How long the caps hold.
    pub caps_last: Duration,
    pub avoid: Vec<DeviceName>,
    /// GPUs on which the native engine has failed.
    pub on_burn: Vec<DeviceName>,
    pub had_gpu: bool,
    /// Whether any worker has failed, after which the riskier fast paths are left out.
    pub plain: bool,
    /// The latest step at which sampling has been tried.
    pub sampled: Option<usize>,
    /// Whether the samples are scored, if the run asks for that.
    pub may_score: bool,
    /// Whether someone is there to make room, if a run that is stopped has no place for its state.
    pub is_attended: bool,
    /// Which allocation is to fail, in tests of recovery.
    pub refuse_allocation: Option<u64>,
}

/// What is trained.
#[derive(Clone, Serialize, Deserialize)]
pub enum Brief {
    Job(Box<JobBrief>),
    SinGan(SinGanBrief),
}

impl Assignment {
    /// A first attempt, with nobody there.
    pub fn new(files: &RunFiles, hardware: &Hardware, fallback: Fallback) -> Self {
        Self {
            files: files.clone(),
            hardware: hardware.clone(),
            fallback,
            caps: Caps::NONE,
            caps_last: FIRST_CAPS_DURATION,
            avoid: Vec::new(),
            on_burn: Vec::new(),
            had_gpu: false,
            plain: false,
            sampled: None,
            may_score: true,
            is_attended: false,
            refuse_allocation: None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// A heartbeat, after a finished stage. The work itself sends it, so that a hang silences it.
    Beat,
    Event(Event),
    Opening(DeviceName),
    /// `slow` devices may be busy for many minutes between beats.
    Placed {
        device: DeviceName,
        precision: Precision,
        usage: MemorySize,
        slow: bool,
    },
    /// The device has its memory and has passed its self-check.
    Trusted,
    /// Sampling for a step begins, or with `None` is over.
    Sampling(Option<usize>),
    /// Scoring begins, or is over.
    Scoring(bool),
    /// Long work begins that waits for no device, or is over.
    OnHost(bool),
    /// It comes with the state after so many steps, or with the outline of one that is on disk.
    State(usize),
    /// The last state is the one that [`Order::Save`] asked for.
    Answered,
    /// A pause is over, and took so many seconds.
    Paused(Pause, f64),
    End(Ending),
}

#[derive(Serialize, Deserialize)]
pub enum Ending {
    Finished(Outcome),
    MemoryReturned,
    /// It was asked to stop, and has sent its state.
    Dismissed,
    /// No plan fits the GPU now, and the CPU is ruled out.
    NoRoom(Error),
    /// The steps are sound, but they change nothing.
    Stalled(Error),
    Failed(Error),
}

/// What a supervisor tells its worker. Between processes each is one byte.
#[derive(Clone, Copy)]
pub enum Order {
    /// The run's files are its own now, so it may read and write them.
    Proceed,
    /// Save and sample after the step under way.
    Save,
    /// Save after the step under way, and end. It also ends a thread, which cannot be killed.
    Dismiss,
}

/// Whether each order has been given.
pub type Orders = Arc<[AtomicBool; 3]>;

pub type Message = (Report, Option<Box<Snapshot>>);
type Deliver = dyn Fn(Report, Option<&State>);

/// The worker's end.
pub struct Uplink {
    deliver: Box<Deliver>,
    orders: Orders,
    last_beat: Cell<Instant>,
}

impl Uplink {
    pub fn new(orders: Orders, deliver: impl Fn(Report, Option<&State>) + 'static) -> Self {
        Self { deliver: Box::new(deliver), orders, last_beat: Cell::new(Instant::now()) }
    }

    pub fn send(&self, report: Report) {
        (self.deliver)(report, None);
    }

    pub fn send_state(&self, state: &State) {
        (self.deliver)(Report::State(state.optimizer.step), Some(state));
    }

    pub fn beat(&self) {
        if self.last_beat.get().elapsed() >= Duration::from_secs(1) {
            self.last_beat.set(Instant::now());
            self.send(Report::Beat);
        }
    }

    /// Does work in which silence is no sign of a hang.
    pub fn on_host<T>(&self, work: impl FnOnce() -> T) -> T {
        self.send(Report::OnHost(true));
        let result = work();
        self.send(Report::OnHost(false));
        result
    }

    pub fn is_dismissed(&self) -> bool {
        self.orders[Order::Dismiss as usize].load(Ordering::Relaxed)
    }

    /// Whether a save has been asked for since this was last called.
    pub fn is_asked_to_save(&self) -> bool {
        self.orders[Order::Save as usize].swap(false, Ordering::Relaxed)
    }

    /// Waits for [`Order::Proceed`]. Returns false if it is dismissed instead.
    pub fn may_proceed(&self) -> bool {
        while !self.orders[Order::Proceed as usize].load(Ordering::Acquire) && !self.is_dismissed()
        {
            thread::sleep(Duration::from_millis(5));
        }
        !self.is_dismissed()
    }
}

/// The supervisor's end. Dropping it ends the worker.
pub struct Downlink {
    pub messages: Receiver<Message>,
    process: Option<Child>,
    orders: Orders,
}

impl Downlink {
    pub fn start(brief: &Brief, assignment: &Assignment, snapshot: &mut Snapshot) -> Result<Self> {
        // A worker waits for a slow supervisor, so that states cannot pile up in memory.
        let (sender, messages) = mpsc::sync_channel(0);
        let files = assignment.files.clone();
        let mut link = Self { messages, process: None, orders: Arc::default() };
        if !subprocess::is_enabled() {
            let (brief, assignment) = (brief.clone(), assignment.clone());
            let state = snapshot.state(true)?;
            let orders = link.orders.clone();
            thread::spawn(move || {
                let link = Uplink::new(orders, move |report, state| {
                    let snapshot = state.map(|state| Snapshot::of(state, &files));
                    sender.send(message(report, snapshot)).ok();
                });
                let ending = panic::catch_unwind(AssertUnwindSafe(|| {
                    attempt::work(brief, assignment, state, &link)
                }));
                let ending = ending.unwrap_or_else(|panic| Ending::Failed(from_panic(&*panic)));
                link.send(Report::End(ending));
            });
            return Ok(link);
        }

        let toolkit = device::toolkit_environment(assignment.hardware.device);
        let spawned =
            Helper::Worker.command().and_then(|mut command| command.envs(toolkit).spawn());
        let cannot = |error| {
            Error::new(
                ErrorKind::Device,
                format!("the worker process cannot be started: {error}"),
                "check that the system has memory to spare",
            )
        };
        let child = link.process.insert(spawned.map_err(cannot)?);
        let mut output = BufReader::with_capacity(
            1 << 16,
            child.stdout.take().expect("the worker's output is piped"),
        );
        thread::spawn(move || {
            while let Some(message) = receive(&mut output, &files) {
                if sender.send(message).is_err() {
                    break;
                }
            }
        });

        // A worker that dies before it has its assignment is noticed by its silence.
        let input = child.stdin.as_mut().expect("the worker's input is piped");
        write_message(input, &(brief, assignment), snapshot.len, |to| snapshot.copy(to)).ok();
        Ok(link)
    }

    pub fn order(&mut self, order: Order) {
        self.orders[order as usize].store(true, Ordering::Release);
        // A worker that has died is noticed by its silence.
        if let Some(input) = self.process.as_mut().and_then(|child| child.stdin.as_mut()) {
            input.write_all(&[order as u8]).ok();
        }
    }

    /// The processor time that the worker has used, if it is a process.
    pub fn busy_milliseconds(&self) -> Option<u64> {
        let pid = Pid::from_u32(self.process.as_ref()?.id());
        let mut system = System::new();
        system.refresh_processes_specifics(
            ProcessesToUpdate::Some(&[pid]),
            false,
            ProcessRefreshKind::nothing().with_cpu(),
        );
        Some(system.process(pid)?.accumulated_cpu_time())
    }

    /// How a worker that fell silent for good came to its end, and whether it was killed outright,
    /// as by a system that is out of memory.
    pub fn cause_of_death(&mut self) -> (String, bool) {
        let Some(Ok(status)) = self.process.as_mut().map(Child::wait) else {
            return ("the worker ended unexpectedly".into(), false);
        };
        (format!("the worker ended unexpectedly ({status})"), system::was_killed(status))
    }
}

impl Drop for Downlink {
    fn drop(&mut self) {
        self.orders[Order::Dismiss as usize].store(true, Ordering::Relaxed);
        if let Some(child) = &mut self.process {
            // It may have ended already. Once it is reaped, its memory is free for the next.
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

/// The worker process's end, with the supervisor's messages in `input`.
pub fn serve(input: impl Read + Send + 'static) -> ! {
    let end = |ending| -> ! {
        write_message(&mut io::stdout().lock(), &Report::End(ending), 0, |_| Ok(())).ok();
        process::exit(0)
    };
    // A lost device panics on one of wgpu's threads, and would leave the others waiting for ever.
    panic::set_hook(Box::new(move |panic| end(Ending::Failed(from_panic(panic.payload())))));
    let mut input = BufReader::new(input);
    let mut start = || {
        let ((brief, assignment), len): ((Brief, Assignment), _) = read_head(&mut input)?;
        Some((brief, assignment, State::read(&mut input, len as u64, true).ok()?))
    };
    let Some((brief, assignment, state)) = start() else { process::exit(1) };

    // The supervisor keeps our input open for as long as it lives, however it dies.
    let orders = Orders::default();
    let given = orders.clone();
    thread::spawn(move || {
        let flags =
            input.bytes().map_while(Result::ok).filter_map(|order| given.get(usize::from(order)));
        flags.for_each(|flag| flag.store(true, Ordering::Release));
        process::exit(1)
    });

    let link = Uplink::new(orders, |report, state| {
        let file = state.map(State::file);
        let write = |to: &mut dyn Write| file.iter().try_for_each(|file| file.write(to));
        let len = file.as_ref().map_or(0, Safetensors::len);
        write_message(&mut io::stdout().lock(), &report, len, write).ok();
    });
    end(attempt::work(brief, assignment, state, &link))
}

/// A state that cannot be kept ends the attempt.
fn message(report: Report, snapshot: Option<Result<Snapshot>>) -> Message {
    match snapshot.transpose() {
        Ok(snapshot) => (report, snapshot.map(Box::new)),
        Err(error) => (Report::End(Ending::Failed(error)), None),
    }
}

/// `None` once the worker is gone, even if that is in the middle of a state.
fn receive(from: &mut impl BufRead, files: &RunFiles) -> Option<Message> {
    let (report, len) = read_head(from)?;
    let Report::State(step) = report else { return Some((report, None)) };
    let mut body = from.take(len as u64);
    let snapshot = Snapshot::new(step, len, files, |to| io::copy(&mut body, to).map(drop));
    (snapshot.is_err() || body.limit() == 0).then(|| message(report, Some(snapshot)))
}

fn write_message(
    to: &mut impl Write,
    head: &impl Serialize,
    len: usize,
    body: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut to = io::BufWriter::new(to);
    to.write_all(&[MARK])?;
    serde_json::to_writer(&mut to, &(head, len))?;
    to.write_all(b"\n")?;
    body(&mut to)?;
    to.flush()
}

/// A message's head, and how many bytes follow it.
fn read_head<T: DeserializeOwned>(from: &mut impl BufRead) -> Option<(T, usize)> {
    let mut stray = Vec::new();
    let mut line = Vec::new();
    from.read_until(MARK, &mut stray).ok()?;
    stray.pop_if(|last| *last == MARK);
    io::stderr().write_all(&stray).ok();
    from.read_until(b'\n', &mut line).ok()?;
    serde_json::from_slice(&line).ok()
}
