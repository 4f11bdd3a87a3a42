//! A job's ranks, the messages between them, and the pulse that tells when one is lost.
//!
//! No call blocks within MPI. Its own waits spin, which would take a core from the work, and would
//! never end if a rank hung.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::launch::{LIBRARY, Launch, TIMEOUT};
use super::library::{self, Mpi};
use super::mailbox::{self, Mailbox, Message};
use crate::error::{Error, ErrorKind, Result};

/// Silence is counted in these, so that a job that is suspended loses no rank.
const POLL: Duration = Duration::from_millis(100);
const POLLS_PER_BEAT: u32 = 5;
/// If the tasks take longer to meet, the user is told what is being waited for.
const USUAL_START: Duration = Duration::from_secs(10);

/// Over TCP, MPICH 4.0 hangs in `MPI_Finalize` if one rank enters it while another still polls: the
/// first stops answering before the second has asked it to close. So all are still for a moment,
/// and one that hangs all the same is not waited for, as the work is done.
const BEFORE_FINALIZING: Duration = Duration::from_millis(250);
const MAX_FINALIZING: Duration = Duration::from_secs(20);

/// What a beat says.
const ALIVE: u8 = 0;
const WANTS_STOP: u8 = 1;
const IS_OVER: u8 = 2;

/// Between two ranks, the messages of one tag keep their order.
#[derive(Clone, Copy)]
pub enum Tag {
    Pulse,
    /// Orders from rank 0, and news for it.
    Control,
    /// Numbers, in an exchange that every rank takes part in.
    Data,
}

pub struct World {
    pub rank: usize,
    pub size: usize,
    hosts: OnceLock<Vec<String>>,
    /// There is none for a rank that is alone, and once MPI has been left.
    mailbox: Mutex<Option<Mailbox>>,
    /// Once a rank is lost, every call fails with this.
    fault: OnceLock<Error>,
    is_stop_asked: AtomicBool,
    is_over: AtomicBool,
    is_closing: AtomicBool,
    pulse: Mutex<Option<JoinHandle<()>>>,
}

/// Sleeps between polls, for a sixteenth of the time since something last happened.
pub struct Backoff(Instant);

impl Backoff {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    pub fn rest(&mut self, has_progressed: bool) {
        match has_progressed {
            true => self.0 = Instant::now(),
            false => thread::sleep((self.0.elapsed() / 16).min(Duration::from_millis(5))),
        }
    }
}

impl World {
    pub fn alone() -> Self {
        Self::new(0, 1, None)
    }

    fn new(rank: usize, size: usize, mailbox: Option<Mailbox>) -> Self {
        Self {
            rank,
            size,
            hosts: OnceLock::new(),
            mailbox: Mutex::new(mailbox),
            fault: OnceLock::new(),
            is_stop_asked: AtomicBool::new(false),
            is_over: AtomicBool::new(false),
            is_closing: AtomicBool::new(false),
            pulse: Mutex::new(None),
        }
    }

    /// Meets the other tasks, or says why that cannot be done. Rank 0 is told when `wants_stop`
    /// holds on any other.
    pub fn join(
        launch: &Launch,
        wants_stop: fn() -> bool,
        remark: &dyn Fn(String),
    ) -> Result<Arc<Self>, String> {
        let mpi = load(launch)?;
        if !launch.take_turn() {
            return Err("a task can use MPI only once, and this one has".into());
        }
        let (sender, joined) = mpsc::channel();
        let own = launch.clone();
        // The thread that enters MPI has to be the one that leaves it.
        let pulse = thread::spawn(move || Self::live(mpi, &own, wants_stop, &sender));
        let patience = launch.timeout.min(USUAL_START);
        let outcome = joined.recv_timeout(patience).or_else(|_| {
            remark(format!(
                "waiting for the other tasks; if each is to train alone, set {LIBRARY}=off"
            ));
            joined.recv_timeout(launch.timeout - patience)
        });
        let seconds = launch.timeout.as_secs();
        let world = outcome.map_err(|_| {
            format!("the other tasks did not come within the {seconds} s of {TIMEOUT}")
        })??;
        *locked(&world.pulse) = Some(pulse);
        Ok(world)
    }

    fn live(
        mpi: Box<dyn Mpi>,
        launch: &Launch,
        wants_stop: fn() -> bool,
        joined: &Sender<Result<Arc<Self>, String>>,
    ) {
        let world = match mpi.init() {
            Ok((rank, size)) if size == launch.size => {
                Arc::new(Self::new(rank, size, Some(Mailbox::new(mpi))))
            }
            Ok(_) => {
                mpi.finalize();
                return drop(joined.send(Err("the MPI library is not the launcher's own".into())));
            }
            Err(why) => return drop(joined.send(Err(format!("MPI cannot be started: {why}")))),
        };
        let is_awaited = joined.send(Ok(world.clone())).is_ok();
        let ended = match is_awaited {
            true => world.beat(launch.timeout, wants_stop),
            // This task has gone on alone, and the others are waiting for its first word.
            false => world.all_gather(&()).map(|_: Vec<serde_json::Value>| ()),
        };
        ended.and_then(|()| world.leave(launch.timeout)).ok();
    }

    /// Gives each rank's machine its name in messages.
    pub fn name_hosts(&self, hosts: Vec<String>) {
        self.hosts.get_or_init(|| hosts);
    }

    pub fn host(&self, rank: usize) -> Option<&String> {
        self.hosts.get()?.get(rank)
    }

    /// Such as "rank 3 on node7".
    pub fn describe(&self, rank: usize) -> String {
        self.host(rank).map_or(format!("rank {rank}"), |host| format!("rank {rank} on {host}"))
    }

    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank;
        (0..self.size).filter(move |rank| *rank != own)
    }

    /// Whether another rank has been asked to stop, as by a scheduler.
    pub fn is_stop_asked(&self) -> bool {
        self.is_stop_asked.load(Ordering::Relaxed)
    }

    /// Whether rank 0 has ended the job.
    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    /// Fails once a rank is lost.
    pub fn check(&self) -> Result {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    pub fn sent_bytes(&self) -> u64 {
        locked(&self.mailbox).as_ref().map_or(0, |mailbox| mailbox.sent_bytes)
    }

    pub fn send(&self, to: usize, tag: Tag, message: Message) -> Result {
        self.with(|mailbox| mailbox.send(to, tag as c_int, message))
    }

    /// How many messages `to` has not yet taken.
    pub fn backlog(&self, to: usize, tag: Tag) -> Result<usize> {
        self.with(|mailbox| mailbox.backlog(to, tag as c_int))
    }

    /// The next message, if it has come.
    pub fn receive(&self, from: usize, tag: Tag) -> Result<Option<Message>> {
        self.with(|mailbox| mailbox.receive(from, tag as c_int))
    }

    /// Sends an order, or news.
    pub fn tell(&self, to: usize, words: &impl Serialize) -> Result {
        self.send(to, Tag::Control, as_json(words))
    }

    pub fn hear<T: DeserializeOwned>(&self, from: usize) -> Result<Option<T>> {
        // A long message of our own moves only while it is looked after.
        self.backlog(from, Tag::Control)?;
        self.receive(from, Tag::Control)?.map(|message| self.parse(from, &message)).transpose()
    }

    /// Polls until there is something.
    pub fn wait<T>(&self, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut backoff = Backoff::new();
        loop {
            match poll()? {
                Some(found) => return Ok(found),
                None => backoff.rest(false),
            }
            self.check()?;
        }
    }

    /// Each rank's `own` numbers, in their order.
    pub fn all_gather_numbers(&self, own: &[f64]) -> Result<Vec<f64>> {
        let all = self.exchange(bytemuck::cast_slice(own))?;
        Ok(all.iter().flat_map(Message::values::<f64>).copied().collect())
    }

    /// The same for anything else.
    pub fn all_gather<T: DeserializeOwned>(&self, own: &impl Serialize) -> Result<Vec<T>> {
        let all = self.exchange(as_json(own).values())?;
        all.iter().enumerate().map(|(from, message)| self.parse(from, message)).collect()
    }

    fn exchange(&self, own: &[u8]) -> Result<Vec<Message>> {
        self.others().try_for_each(|to| self.send(to, Tag::Data, Message::of(own)))?;
        let take = |from| match from == self.rank {
            true => Ok(Message::of(own)),
            false => self.wait(|| self.receive(from, Tag::Data)),
        };
        let all = (0..self.size).map(take).collect::<Result<_>>()?;
        self.wait(|| Ok(self.is_delivered()?.then_some(())))?;
        Ok(all)
    }

    /// Whether all numbers that were sent have been taken.
    pub fn is_delivered(&self) -> Result<bool> {
        Ok(self.others().map(|to| self.backlog(to, Tag::Data)).sum::<Result<usize>>()? == 0)
    }

    /// Leaves MPI together with the others. If one is lost, it ends the job with `status` instead.
    pub fn close(&self, status: u8) {
        self.is_closing.store(true, Ordering::Relaxed);
        let Some(pulse) = locked(&self.pulse).take() else { return };
        let mut finalizing = Duration::ZERO;
        while !pulse.is_finished() && finalizing < MAX_FINALIZING {
            thread::sleep(POLL / 10);
            if locked(&self.mailbox).is_none() {
                finalizing += POLL / 10;
            }
        }
        if let Some(mailbox) = locked(&self.mailbox).take() {
            mailbox.mpi.abort(status.max(1));
        }
    }

    fn parse<T: DeserializeOwned>(&self, from: usize, message: &Message) -> Result<T> {
        serde_json::from_slice(message.values())
            .map_err(|error| self.lose(from, &format!("cannot be understood: {error}")))
    }

    fn with<T>(&self, call: impl FnOnce(&mut Mailbox) -> mailbox::Result<T>) -> Result<T> {
        self.check()?;
        let mut mailbox = locked(&self.mailbox);
        let mailbox = mailbox.as_mut().ok_or_else(|| self.lose(self.rank, "has left the job"))?;
        call(mailbox).map_err(|(rank, why)| self.lose(rank, &format!("cannot be reached: {why}")))
    }

    fn lose(&self, rank: usize, how: &str) -> Error {
        let remedy =
            "see to that machine; the same command resumes the run, on any number of ranks";
        let message = format!("{} {how}", self.describe(rank));
        self.fault.get_or_init(|| Error::new(ErrorKind::Device, message, remedy)).clone()
    }

    /// Rank 0 watches all the others, and they watch it.
    fn beat(&self, timeout: Duration, wants_stop: fn() -> bool) -> Result {
        let watched = Vec::from_iter(self.others().filter(|other| *other == 0 || self.rank == 0));
        let mut silences = vec![0; watched.len()];
        let say = |to, word: u8| self.send(to, Tag::Pulse, Message::of(&[word]));
        for poll in 0u32.. {
            for (&rank, silence) in watched.iter().zip(&mut silences) {
                *silence += 1;
                while let Some(beat) = self.receive(rank, Tag::Pulse)? {
                    *silence = 0;
                    self.is_stop_asked
                        .fetch_or(beat.values::<u8>() == [WANTS_STOP], Ordering::Relaxed);
                    self.is_over.fetch_or(beat.values::<u8>() == [IS_OVER], Ordering::Relaxed);
                }
                if POLL * *silence > timeout && !self.is_over() {
                    let seconds = timeout.as_secs();
                    let how =
                        format!("has been silent for {seconds} s, so it has died or is cut off");
                    return Err(self.lose(rank, &how));
                }
                let is_due = poll.is_multiple_of(POLLS_PER_BEAT) || wants_stop();
                if is_due && self.backlog(rank, Tag::Pulse)? == 0 {
                    say(rank, if wants_stop() { WANTS_STOP } else { ALIVE })?;
                }
            }
            if self.is_closing.load(Ordering::Relaxed) {
                break;
            }
            self.with(Mailbox::whole_backlog)?;
            thread::sleep(POLL);
        }
        watched.into_iter().filter(|_| self.rank == 0).try_for_each(|rank| say(rank, IS_OVER))
    }

    /// MPI may be left only with no message under way. A rank enters the barrier once its own have
    /// been taken, and takes the others' until all have entered.
    fn leave(&self, timeout: Duration) -> Result {
        let deadline = Instant::now() + timeout;
        let mut barrier = None;
        let own = |why| (self.rank, why);
        let mut is_done = |mailbox: &mut Mailbox| {
            let is_idle = mailbox.drain(self.size)?;
            match &mut barrier {
                None if is_idle => barrier = Some((mailbox.mpi.barrier().map_err(own)?, false)),
                Some((request, passed @ false)) => {
                    *passed = mailbox.mpi.is_complete(request).map_err(own)?
                }
                _ => {}
            }
            match Instant::now() < deadline {
                true => Ok((is_idle && matches!(barrier, Some((_, true)))).then_some(())),
                false => Err(own("the others have not ended".into())),
            }
        };
        self.wait(|| self.with(&mut is_done))?;
        let mailbox = locked(&self.mailbox).take();
        thread::sleep(BEFORE_FINALIZING);
        mailbox.into_iter().for_each(|mailbox| mailbox.mpi.finalize());
        Ok(())
    }
}

fn load(launch: &Launch) -> Result<Box<dyn Mpi>, String> {
    let mut first_failure = None;
    for file in &launch.libraries {
        match library::load(file) {
            Ok(mpi) => return Ok(mpi),
            Err(why) => first_failure = first_failure.or(Some(why)),
        }
    }
    Err(first_failure.map_or("the launcher has not set up MPI".into(), |why| {
        format!("no MPI library can be loaded ({why})")
    }))
}

fn as_json(value: &impl Serialize) -> Message {
    Message::of(&serde_json::to_vec(value).expect("messages are plain data"))
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
