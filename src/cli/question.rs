//! Asks what to do with a stored run that differs, where someone may be there to answer.

use std::io::{self, IsTerminal};
use std::time::Duration;

use super::terminal::Terminal;
use crate::config::Start;
use crate::error::{Error, ErrorKind, Result};
use crate::run::Question;

const PATIENCE: Duration = Duration::from_secs(30);

pub fn is_possible() -> bool {
    // A job in the background that read from its terminal would be suspended.
    #[cfg(unix)]
    // SAFETY: these only look up two numbers.
    if unsafe {
        libc::tcgetpgrp(libc::STDIN_FILENO) > 0
            && libc::tcgetpgrp(libc::STDIN_FILENO) != libc::getpgrp()
    } {
        return false;
    }
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

pub fn ask(
    Question { difference, step, obstacle }: &Question,
    terminal: &Terminal,
) -> Result<Start> {
    if !is_possible() {
        return Ok(Start::Auto);
    }
    let mut lines = vec![format!("After {step} steps, {difference}.")];
    lines.push(match obstacle {
        Some(cause) => format!("It cannot be continued, as {cause}."),
        None => format!("  c  Continue from step {step} with these changes (--continue)"),
    });
    lines.push("  r  Restart, and set that run aside with all its files (--restart)".into());
    lines.push("  q  Quit, and change nothing".into());
    terminal.clear_progress();
    lines.iter().for_each(|line| terminal.remark(line));
    loop {
        terminal.remark(&format!(
            "Type a letter and press Enter. With no answer in {} seconds, it restarts.",
            PATIENCE.as_secs()
        ));
        let Some(answer) = read_line(PATIENCE) else { return Ok(Start::Auto) };
        match answer.trim().trim_start_matches('-').to_lowercase().as_str() {
            "c" | "continue" if obstacle.is_none() => return Ok(Start::Continue),
            "r" | "restart" => return Ok(Start::Restart),
            "q" | "quit" => {
                let remedy = "undo the change to resume, or add --continue or --restart";
                return Err(Error::new(ErrorKind::Interrupted, "nothing was changed", remedy));
            }
            _ => {}
        }
    }
}

/// `None` if no line comes in time, or the input has ended.
#[cfg(unix)]
fn read_line(patience: Duration) -> Option<String> {
    let mut input = libc::pollfd { fd: libc::STDIN_FILENO, events: libc::POLLIN, revents: 0 };
    // SAFETY: it is given one valid entry.
    let ready = unsafe { libc::poll(&mut input, 1, patience.as_millis() as i32) };
    // Ctrl-C also ends the wait, and is not to be taken for silence.
    if ready < 0 && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted {
        return read_line(patience);
    }
    (ready > 0).then(|| io::stdin().lines().next()?.ok())?
}

/// A console signals for every key and click, so a thread waits for the whole line.
#[cfg(not(unix))]
fn read_line(patience: Duration) -> Option<String> {
    let (sender, lines) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(io::stdin().lines().next()));
    lines.recv_timeout(patience).ok()??.ok()
}
