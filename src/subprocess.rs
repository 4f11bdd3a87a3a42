//! The other processes of this program. They do what a driver could crash or hang.

use crate::error::Result;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::from_panic;
use crate::system;

/// Tells an answer from whatever a driver prints.
const MARK: u8 = 0x1E;

static ENABLED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub enum Helper {
    Worker,
    /// Loads one backend's drivers.
    Probe,
    /// Checks one device for `doctor`.
    Examiner,
}

impl Helper {
    pub const ALL: [Self; 3] = [Self::Worker, Self::Probe, Self::Examiner];

    pub fn argument(self) -> &'static str {
        ["--lorakiln-worker", "--lorakiln-probe", "--lorakiln-examiner"][self as usize]
    }

    /// With its input and output piped. It ends when its input does.
    pub fn command(self) -> io::Result<Command> {
        let mut command = system::own_program()?;
        command.arg(self.argument()).stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(command)
    }

    /// Starts a helper for `subject`, and hands each of its answers to `hear`. An error says how
    /// it failed. One that is silent for longer than `patience` has.
    pub fn ask<T: DeserializeOwned + Send + 'static>(
        self,
        subject: &str,
        patience: Duration,
        mut hear: impl FnMut(T),
    ) -> Result<(), String> {
        let start = || self.command()?.arg(subject).stderr(Stdio::null()).spawn();
        let mut child = start().map_err(|error| format!("could not be started: {error}"))?;
        let output = child.stdout.take().expect("its output is piped");
        let (sender, answers) = mpsc::channel();
        thread::spawn(move || {
            let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            let marked = |line: Vec<u8>| {
                let answer = &line[line.iter().position(|byte| *byte == MARK)? + 1..];
                serde_json::from_slice::<Result<Option<T>, String>>(answer).ok()
            };
            lines.filter_map(marked).try_for_each(|answer| sender.send(answer))
        });
        let result = loop {
            match answers.recv_timeout(patience) {
                Ok(Ok(Some(answer))) => hear(answer),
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

pub fn enable() {
    ENABLED.store(true, Ordering::Relaxed);
}

/// Whether this program can be started as a helper.
pub fn is_enabled() -> bool {
    ENABLED.load(Ordering::Relaxed)
}

/// The other end of [`Helper::ask`].
pub fn serve<T: Serialize>(
    mut input: impl Read + Send + 'static,
    work: impl FnOnce(&dyn Fn(T)),
) -> ! {
    fn say(answer: Result<Option<impl Serialize>, String>) {
        let json = serde_json::to_string(&answer).expect("answers are plain data");
        writeln!(io::stdout(), "{}{json}", char::from(MARK)).ok();
    }
    // A helper's own crash is what its parent wants to know of, so it starts no other.
    ENABLED.store(false, Ordering::Relaxed);
    std::panic::set_hook(Box::new(|panic| {
        say(Err::<Option<()>, _>(from_panic(panic.payload()).to_string()));
        process::exit(1)
    }));
    thread::spawn(move || {
        io::copy(&mut input, &mut io::sink()).ok();
        process::exit(1)
    });
    work(&|answer| say(Ok(Some(answer))));
    say(Ok(None::<()>));
    process::exit(0)
}
