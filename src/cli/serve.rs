//! The `serve` command: its flags, and what it prints while the server runs.

use std::io::{self, IsTerminal};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::{env, thread};

use clap::error::{ContextKind, ErrorKind};
use clap::{Args, CommandFactory, Parser};
use serde_json::json;

use super::args;
use super::args::Arguments;
use super::terminal::Terminal;
use super::training::{INTERRUPTED, defer_stop};
use crate::config::TrainConfig;
use crate::config::foreign::Flags;
use crate::error::{Error, Result};
use crate::hardware::Hardware;
use crate::serve;
use crate::serve::Options;

#[derive(Args)]
pub struct Serve {
    /// The folders that the page may read and write: those of your models, pictures and LoRAs
    #[arg(value_name = "DIR", default_value = ".")]
    folders: Vec<PathBuf>,
    /// 0 takes any that is free
    #[arg(long, value_name = "N", default_value_t = 7862)]
    port: u16,
    /// The address to listen on; any but loopback makes the page ask for a token
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: IpAddr,
    /// A name by which the page is reached, as through a proxy; implies a token; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// The token to ask for [default: LORAKILN_TOKEN, or where one is needed a random one]
    #[arg(long, value_name = "TEXT")]
    token: Option<String>,
    /// Do not open a browser
    #[arg(long)]
    no_open: bool,
}

impl Serve {
    pub fn run(self, hardware: Hardware, terminal: &Terminal) -> Result {
        let token =
            self.token.or(env::var("LORAKILN_TOKEN").ok().filter(|token| !token.is_empty()));
        let server = serve::start(Options {
            folders: self.folders,
            address: SocketAddr::new(self.host, self.port),
            names: self.allow_host,
            token,
            hardware,
            train: train_command(),
            parse,
        })?;
        let wants_stop = defer_stop();

        let url = server.url();
        let folders = server.folders();
        let named: Vec<_> =
            folders.iter().map(|folder| format!("`{}`", folder.display())).collect();
        terminal.result(&json!({"event": "serving", "url": url}), &format!("The page is at {url}"));
        terminal.remark(&format!(
            "It reads and writes under {}. Ctrl-C saves the run under way, and ends the server.",
            named.join(" and ")
        ));
        if !self.host.is_loopback() {
            terminal.remark(
                "note: from another computer, put this one's address in that link. The connection \
                 is not encrypted; over the internet, prefer an SSH tunnel",
            );
        } else if !self.no_open && io::stdout().is_terminal() {
            open_browser(url);
        }

        server.work(&wants_stop, &|remark| terminal.remark(remark));
        process::exit(INTERRUPTED.into())
    }
}

/// The definition of `train`, with the flags that all commands take.
fn train_command() -> clap::Command {
    let mut program = Arguments::command();
    program.build();
    program.find_subcommand("train").expect("there is such a command").clone()
}

/// The run that `lorakiln` would start with these words, which begin with `train`.
fn parse(words: &[String]) -> Result<TrainConfig> {
    let words = ["lorakiln"].into_iter().chain(words.iter().map(String::as_str));
    let arguments = Arguments::try_parse_from(words).map_err(|error| {
        let message = error.to_string();
        let cause = message.lines().next().unwrap_or_default().trim_start_matches("error: ");
        let remedy = match (error.kind(), error.get(ContextKind::ValidValue)) {
            (ErrorKind::InvalidValue, Some(known)) => format!("give one of {known}"),
            _ => "correct it, or leave it empty".into(),
        };
        Error::input(cause, remedy)
    })?;
    let args::Command::Train(run) = arguments.command else {
        return Err(Error::input("these words start no run", "begin them with `train`"));
    };
    let config = run.config(Flags::default(), &|_| ())?;
    Ok(arguments.hardware.apply(config))
}

/// The link is in the terminal too, so a failure is not reported.
fn open_browser(url: &str) {
    let has_screen = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| env::var_os(name).is_some());
    let words: &[&str] = match env::consts::OS {
        "windows" => &["rundll32", "url.dll,FileProtocolHandler"],
        "macos" => &["open"],
        _ if has_screen => &["xdg-open"],
        _ => return,
    };
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).arg(url);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    thread::spawn(move || command.status());
}
