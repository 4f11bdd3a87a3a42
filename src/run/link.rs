//! How a supervisor starts a worker and hears from it, whether that is a process or a thread.
//!
//! Between processes a message is a marked line of JSON with a length, then that many bytes.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::panic::{self, AssertUnwindSafe};
use std::process::{self, Child};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::attempt;
use super::messages::{Assignment, Brief, Ending, Order, Report};
use super::snapshot::Snapshot;
use super::team::Task;
use crate::containers::Safetensors;
use crate::error::{Error, ErrorKind, Result, from_panic};
use crate::files::run::RunFiles;
use crate::job::state::State;
use crate::subprocess::{self, Helper};
use crate::{device, system};

/// Tells a message from whatever a driver prints.
const MARK: u8 = 0x1E;
/// How long a process may take to end, once its output has.
const DYING_MILLISECONDS: u32 = 5000;

/// Whether each order has been given.
pub type Orders = Arc<[AtomicBool; 3]>;

pub type Message = (Report, Option<Box<Snapshot>>);
type Deliver = dyn Fn(Report, Option<&State>);

/// The worker's end.
pub struct Uplink {
    deliver: Box<Deliver>,
    orders: Orders,
    /// What a replica is to do.
    pub tasks: Receiver<Task>,
    last_beat: Cell<Instant>,
}

impl Uplink {
    pub fn new(
        orders: Orders,
        tasks: Receiver<Task>,
        deliver: impl Fn(Report, Option<&State>) + 'static,
    ) -> Self {
        Self { deliver: Box::new(deliver), orders, tasks, last_beat: Cell::new(Instant::now()) }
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
    tasks: Sender<Task>,
    thread: Option<JoinHandle<()>>,
    /// Whether dropping this waits for the thread.
    awaits_thread: bool,
}

impl Downlink {
    fn new() -> (Self, mpsc::SyncSender<Message>, Receiver<Task>) {
        // A worker waits for a slow supervisor, so that states cannot pile up in memory.
        let (sender, messages) = mpsc::sync_channel(0);
        let (tasks, given) = mpsc::channel();
        (
            Self {
                messages,
                process: None,
                orders: Arc::default(),
                tasks,
                thread: None,
                awaits_thread: true,
            },
            sender,
            given,
        )
    }

    /// Does `work` for the run of these `files` on a thread.
    pub fn on_thread(
        files: RunFiles,
        work: impl FnOnce(&Uplink) -> Ending + Send + 'static,
    ) -> Self {
        let (mut link, sender, tasks) = Self::new();
        let orders = link.orders.clone();
        link.thread = Some(thread::spawn(move || {
            let link = Uplink::new(orders, tasks, move |report, state| {
                let snapshot = state.map(|state| Snapshot::of(state, &files));
                sender.send(message(report, snapshot)).ok();
            });
            let ending = panic::catch_unwind(AssertUnwindSafe(|| work(&link)));
            let ending = ending.unwrap_or_else(|panic| Ending::Failed(from_panic(&*panic)));
            link.send(Report::End(ending));
        }));
        link
    }

    pub fn start(brief: &Brief, assignment: &Assignment, snapshot: &mut Snapshot) -> Result<Self> {
        let files = assignment.files.clone();
        if !subprocess::is_enabled() {
            let (brief, assignment) = (brief.clone(), assignment.clone());
            let state = snapshot.state(true)?;
            let mut link =
                Self::on_thread(files, |link| attempt::work(brief, assignment, state, link));
            // It may be waiting for a lost device.
            link.awaits_thread = false;
            return Ok(link);
        }

        let (mut link, sender, _) = Self::new();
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

    /// Gives a replica its next task. One that has died is noticed by its silence.
    pub fn assign(&mut self, task: Task) {
        match self.process.as_mut().and_then(|child| child.stdin.as_mut()) {
            Some(input) => _ = write_message(input, &task, 0, |_| Ok(())),
            None => _ = self.tasks.send(task),
        }
    }

    /// Ends the worker without waiting, as one that is stuck in a driver may be slow to die. The
    /// thread that is returned ends once it has.
    pub fn abandon(mut self) -> JoinHandle<()> {
        self.orders[Order::Dismiss as usize].store(true, Ordering::Relaxed);
        self.process.iter_mut().for_each(|child| _ = child.kill());
        self.tasks = mpsc::channel().0;
        self.awaits_thread = true;
        thread::spawn(move || drop(self))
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
        let await_status = |child: &mut Child| {
            let polls = (0..DYING_MILLISECONDS).map(|_| thread::sleep(Duration::from_millis(1)));
            polls.map_while(|()| child.try_wait().ok()).flatten().next()
        };
        let Some(status) = self.process.as_mut().and_then(await_status) else {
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
        if let Some(thread) = self.thread.take().filter(|_| self.awaits_thread) {
            self.messages.iter().for_each(drop);
            thread.join().ok();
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
    let (assigned, tasks) = mpsc::channel();
    thread::spawn(move || {
        while let Ok(&[byte, ..]) = input.fill_buf() {
            match given.get(usize::from(byte)) {
                Some(flag) => {
                    flag.store(true, Ordering::Release);
                    input.consume(1);
                }
                None => {
                    read_head(&mut input).into_iter().for_each(|(task, _)| _ = assigned.send(task))
                }
            }
        }
        process::exit(1)
    });

    let link = Uplink::new(orders, tasks, |report, state| {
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
