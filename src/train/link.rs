//! How a supervisor starts a worker and hears from it, whether that is a process or a thread.
//!
//! Between processes a message is a marked line of JSON with the lengths of some lists of
//! f32, and then those lists.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Write};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::process::{self, Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, thread};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::state::State;
use super::worker;
use crate::config::{DeviceName, Precision, TrainConfig, any_path};
use crate::data::Dataset;
use crate::error::{Error, ErrorKind, Result, from_panic};
use crate::event::{Event, Outcome};
use crate::pipeline::{Caps, Room};

const WORKER_ARGUMENT: &str = "--lorakiln-worker";
/// Tells a message from whatever a driver prints.
const MARK: u8 = 0x1E;

static PROCESSES_ENABLED: AtomicBool = AtomicBool::new(false);

/// One attempt at the rest of a run.
#[derive(Clone, Serialize, Deserialize)]
pub struct Orders {
    pub config: TrainConfig,
    /// The model's file or folder.
    #[serde(with = "any_path")]
    pub model: PathBuf,
    pub dataset: Dataset,
    pub caps: Caps,
    pub caps_last: Duration,
    pub avoid: Vec<DeviceName>,
    pub had_gpu: bool,
    /// The latest step at which sampling has been tried.
    pub sampled: Option<usize>,
    /// Which allocation is to fail, in tests of recovery.
    pub refuse_allocation: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// A stage was finished. It is sent by the work itself, so that a hang silences it.
    Beat,
    Event(Event),
    Opening(DeviceName),
    /// `slow` devices may be busy for many minutes between beats.
    Placed {
        device: DeviceName,
        precision: Precision,
        usage: Room,
        slow: bool,
    },
    /// The device has its memory and has passed its self-check.
    Trusted,
    /// Sampling for a step begins, or with `None` is over.
    Sampling(Option<usize>),
    /// A sound state. Its lists come beside it.
    State(Box<State>),
    End(Ending),
}

#[derive(Serialize, Deserialize)]
pub enum Ending {
    Finished(Outcome),
    MemoryReturned,
    /// No plan fits the GPU now, and the CPU is ruled out.
    NoRoom(Error),
    Failed(Error),
}

pub type Message = (Report, Vec<Vec<f32>>);
type Deliver = dyn Fn(Report, &[&[f32]]);

/// The worker's end.
pub struct Uplink {
    deliver: Box<Deliver>,
    dismissed: Arc<AtomicBool>,
    last: Cell<Instant>,
}

impl Uplink {
    fn new(dismissed: Arc<AtomicBool>, deliver: impl Fn(Report, &[&[f32]]) + 'static) -> Self {
        Self { deliver: Box::new(deliver), dismissed, last: Cell::new(Instant::now()) }
    }

    pub fn send(&self, report: Report) {
        (self.deliver)(report, &[]);
    }

    pub fn send_state(&self, state: &State) {
        (self.deliver)(Report::State(state.without_lists().into()), &state.optimizer.lists());
    }

    pub fn beat(&self) {
        if self.last.get().elapsed() >= Duration::from_secs(1) {
            self.last.set(Instant::now());
            self.send(Report::Beat);
        }
    }

    /// A thread cannot be killed, so it asks between steps.
    pub fn check_wanted(&self) -> Result {
        match self.dismissed.load(Ordering::Relaxed) {
            true => Err(Error::new(ErrorKind::Interrupted, "the worker was dismissed", "")),
            false => Ok(()),
        }
    }
}

/// The supervisor's end. Dropping it ends the worker.
pub struct Downlink {
    pub messages: Receiver<Message>,
    process: Option<Child>,
    dismissed: Arc<AtomicBool>,
}

impl Downlink {
    pub fn start(orders: &Orders, state: &State) -> Result<Self> {
        // A worker waits for a slow supervisor, so that states cannot pile up in memory.
        let (sender, messages) = mpsc::sync_channel(0);
        let mut link = Self { messages, process: None, dismissed: Arc::default() };
        if !PROCESSES_ENABLED.load(Ordering::Relaxed) {
            let (orders, state, dismissed) =
                (orders.clone(), state.clone(), link.dismissed.clone());
            thread::spawn(move || {
                let link = Uplink::new(dismissed, move |report, lists| {
                    drop(sender.send((report, lists.iter().map(|list| list.to_vec()).collect())))
                });
                let ending =
                    panic::catch_unwind(AssertUnwindSafe(|| worker::work(orders, state, &link)));
                link.send(Report::End(
                    ending.unwrap_or_else(|panic| Ending::Failed(from_panic(&*panic))),
                ));
            });
            return Ok(link);
        }

        let spawned = own_program().and_then(|program| {
            Command::new(program)
                .arg(WORKER_ARGUMENT)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
        });
        let cannot = |error| {
            Error::new(
                ErrorKind::Device,
                format!("the worker process cannot be started: {error}"),
                "check that the system has memory to spare",
            )
        };
        let child = link.process.insert(spawned.map_err(cannot)?);
        let mut output = BufReader::new(child.stdout.take().expect("the worker's output is piped"));
        thread::spawn(move || {
            std::iter::from_fn(|| read_message(&mut output))
                .try_for_each(|message| sender.send(message))
        });
        // A worker that dies before it has its orders is noticed by its silence.
        write_message(
            child.stdin.as_mut().expect("the worker's input is piped"),
            &(orders, state),
            &state.optimizer.lists(),
        )
        .ok();
        Ok(link)
    }

    /// The processor time that the worker has used, if it is a process.
    pub fn busy_milliseconds(&self) -> Option<u64> {
        let (pid, mut system) = (Pid::from_u32(self.process.as_ref()?.id()), System::new());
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
        #[cfg(unix)]
        let was_killed = std::os::unix::process::ExitStatusExt::signal(&status) == Some(9);
        #[cfg(not(unix))]
        let was_killed = false;
        (format!("the worker ended unexpectedly ({status})"), was_killed)
    }
}

impl Drop for Downlink {
    fn drop(&mut self) {
        self.dismissed.store(true, Ordering::Relaxed);
        if let Some(child) = &mut self.process {
            // It may have ended already. Once it is reaped, its memory is free for the next.
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

/// Lets [`train`](crate::train) do its work in a second process of this program.
///
/// Call it first thing in `main`. In that second process it does the work and never returns.
///
/// A run then survives a lost device, a crashed driver and a hang, as the `lorakiln` command does.
/// Without it the work runs on a thread: a refused allocation is still recovered from, and other
/// failures end in an [`Error`] with the run's state saved.
pub fn enable_worker_process() {
    if env::args_os().nth(1).is_none_or(|argument| argument != WORKER_ARGUMENT) {
        return PROCESSES_ENABLED.store(true, Ordering::Relaxed);
    }
    let end = |ending| -> ! {
        write_message(&mut io::stdout().lock(), &Report::End(ending), &[]).ok();
        process::exit(0)
    };
    // A lost device panics on one of wgpu's threads, and would leave the others waiting for ever.
    panic::set_hook(Box::new(move |panic| end(Ending::Failed(from_panic(panic.payload())))));
    // Ctrl-C reaches both processes, and it is for the supervisor to act on.
    ctrlc::set_handler(|| ()).ok();
    let Some(((orders, state), lists)) = read_message::<(Orders, State)>(&mut io::stdin().lock())
    else {
        process::exit(1)
    };
    // The supervisor keeps our input open for as long as it lives, however it dies.
    thread::spawn(|| {
        io::copy(&mut io::stdin(), &mut io::sink()).ok();
        process::exit(1)
    });
    let link = Uplink::new(Arc::default(), |report, lists| {
        drop(write_message(&mut io::stdout().lock(), &report, lists))
    });
    end(worker::work(orders, state.with_lists(lists), &link))
}

/// On Linux this still names the running program after its file has been replaced.
fn own_program() -> io::Result<PathBuf> {
    env::current_exe().map(|path| {
        if cfg!(target_os = "linux") && !path.exists() { "/proc/self/exe".into() } else { path }
    })
}

fn write_message(to: &mut impl Write, head: &impl Serialize, lists: &[&[f32]]) -> io::Result<()> {
    let lengths: Vec<_> = lists.iter().map(|list| list.len()).collect();
    to.write_all(&[&[MARK], &serde_json::to_vec(&(head, lengths))?[..], b"\n"].concat())?;
    lists.iter().try_for_each(|list| to.write_all(bytemuck::cast_slice(list)))?;
    to.flush()
}

fn read_message<T: DeserializeOwned>(from: &mut impl BufRead) -> Option<(T, Vec<Vec<f32>>)> {
    let (mut stray, mut line) = (Vec::new(), Vec::new());
    from.read_until(MARK, &mut stray).ok()?;
    stray.pop_if(|last| *last == MARK);
    io::stderr().write_all(&stray).ok();
    from.read_until(b'\n', &mut line).ok()?;
    let (head, lengths): (_, Vec<usize>) = serde_json::from_slice(&line).ok()?;
    let list = |len| {
        let mut list = vec![0.0; len];
        from.read_exact(bytemuck::cast_slice_mut(&mut list)).ok().map(|()| list)
    };
    Some((head, lengths.into_iter().map(list).collect::<Option<_>>()?))
}
