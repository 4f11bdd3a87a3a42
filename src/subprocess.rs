//! Starts this program again as a subprocess, for work in which a driver could crash or hang.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Result, from_panic};
use crate::system;

/// Comes before each reply, to tell it from whatever a driver prints.
const REPLY_MARK: u8 = 0x1E;

static ENABLED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub enum Helper {
    Worker,
    /// Loads one backend's drivers.
    Probe,
    /// Checks one device for `doctor`.
    Doctor,
}

impl Helper {
    pub const ALL: [Self; 3] = [Self::Worker, Self::Probe, Self::Doctor];

    pub fn argument(self) -> &'static str {
        ["--lorakiln-worker", "--lorakiln-probe", "--lorakiln-examiner"][self as usize]
    }

    /// The command that starts it, with stdin and stdout piped. The process ends when stdin closes.
    pub fn command(self) -> io::Result<Command> {
        let mut command = system::current_program_command()?;
        command.arg(self.argument()).stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(command)
    }

    /// Starts a helper for `subject`, and passes each of its replies to `on_reply`. An error says
    /// how it failed. Being silent for longer than `timeout` is a failure.
    pub fn run<T: DeserializeOwned + Send + 'static>(
        self,
        subject: &str,
        timeout: Duration,
        mut on_reply: impl FnMut(T),
    ) -> Result<(), String> {
        let start = || self.command()?.arg(subject).stderr(Stdio::null()).spawn();
        let mut child = start().map_err(|error| format!("could not be started: {error}"))?;

        let output = child.stdout.take().expect("its output is piped");
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || {
            let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            lines.filter_map(|line| parse_reply(&line)).try_for_each(|reply| sender.send(reply))
        });

        let result = loop {
            match replies.recv_timeout(timeout) {
                Ok(Ok(Some(reply))) => on_reply(reply),
                Ok(Ok(None)) => break Ok(()),
                Ok(Err(panic)) => break Err(format!("crashed: {panic}")),
                Err(RecvTimeoutError::Timeout) => break Err("stopped answering".into()),
                Err(RecvTimeoutError::Disconnected) => {
                    let status = child.wait().map(|status| format!(" ({status})"));
                    break Err(format!("crashed{}", status.unwrap_or_default()));
                }
            }
        };

        // One that is stuck in a driver may be slow to die.
        child.kill().ok();
        if result.is_ok() {
            drop(child.wait())
        } else {
            drop(thread::spawn(move || child.wait()))
        }
        result
    }
}

/// A value, `None` at the end, or the message of a panic.
type Reply<T> = Result<Option<T>, String>;

fn parse_reply<T: DeserializeOwned>(line: &[u8]) -> Option<Reply<T>> {
    let mark = line.iter().position(|byte| *byte == REPLY_MARK)?;
    serde_json::from_slice(&line[mark + 1..]).ok()
}

pub fn enable() {
    ENABLED.store(true, Ordering::Relaxed);
}

/// Whether this program can be started as a helper.
pub fn is_enabled() -> bool {
    ENABLED.load(Ordering::Relaxed)
}

/// The other end of [`Helper::run`].
pub fn serve<T: Serialize>(
    mut input: impl Read + Send + 'static,
    work: impl FnOnce(&dyn Fn(T)),
) -> ! {
    fn send(reply: Reply<impl Serialize>) {
        let json = serde_json::to_string(&reply).expect("answers are plain data");
        writeln!(io::stdout(), "{}{json}", char::from(REPLY_MARK)).ok();
    }

    // A helper's own crash is what its parent wants to know of, so it starts no other.
    ENABLED.store(false, Ordering::Relaxed);
    std::panic::set_hook(Box::new(|panic| {
        send(Err::<Option<()>, _>(from_panic(panic.payload()).to_string()));
        process::exit(1)
    }));
    thread::spawn(move || {
        io::copy(&mut input, &mut io::sink()).ok();
        process::exit(1)
    });

    work(&|reply| send(Ok(Some(reply))));
    send(Ok(None::<()>));
    process::exit(0)
}
