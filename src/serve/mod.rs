//! The HTTP side of the web page. `docs/routes.md` lists its routes.
//!
//! The server holds no run of its own. It starts `lorakiln train`, which keeps a journal beside its
//! LoRA like any other run, and all that the page shows is read from journals.

mod access;
mod browse;
mod budget;
mod captions;
mod child;
mod folders;
mod form;
mod http;
mod pictures;
mod preparing;
mod preview;
mod queue;
mod removal;
mod routes;
mod run;
mod runs;
mod saves;
mod tasks;
mod thumbnails;
mod trials;
mod uploads;
mod usage;
mod view;
mod work;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{io, panic, thread};

use self::access::Access;
use self::folders::Folders;
use self::form::Forms;
use self::runs::Runs;
use self::tasks::Tasks;
use self::trials::Trials;
pub use self::work::FOLLOWED;
use crate::config::TrainConfig;
use crate::error::{Error, Result};
use crate::hardware::Hardware;

/// Longer than browsers keep an idle connection, so that it is they who close it.
const IDLE: Duration = Duration::from_secs(330);
const MAX_CONNECTIONS: usize = 256;

pub struct Options {
    /// All that may be read and written. There is at least one.
    pub folders: Vec<PathBuf>,
    pub address: SocketAddr,
    /// Host names that are this server's, beside its addresses.
    pub names: Vec<String>,
    pub token: Option<String>,
    /// For runs that do not say otherwise.
    pub hardware: Hardware,
    /// The definition of `train`, from which the form is made.
    pub train: clap::Command,
    /// Reads the words of a `train` command.
    pub parse: fn(&[String]) -> Result<TrainConfig>,
}

/// What every request may reach.
struct Site {
    access: Access,
    folders: Folders,
    forms: Forms,
    runs: Runs,
    tasks: Tasks,
    trials: Trials,
}

pub struct Server {
    site: Arc<Site>,
    url: String,
}

/// Starts to answer requests. Runs wait until [`Server::work`] is called.
pub fn start(options: Options) -> Result<Server> {
    let folders = Folders::new(&options.folders)?;
    let mut address = options.address;
    let unusable = |error: io::Error| {
        let remedy = match error.kind() {
            io::ErrorKind::AddrNotAvailable => "give --host an address of this computer's",
            _ => "choose another --port",
        };
        Error::input(format!("{} cannot be listened on: {error}", options.address), remedy)
    };
    if address.port() == 0 {
        address =
            TcpListener::bind(address).and_then(|free| free.local_addr()).map_err(unusable)?;
    }

    let site = Arc::new(Site {
        access: Access::new(address, options.names, options.token)?,
        forms: Forms::new(&options.hardware, &options.train, options.parse, folders.clone()),
        runs: Runs::new(folders.clone()),
        tasks: Tasks::default(),
        trials: Trials::default(),
        folders,
    });
    survive_bad_requests();
    let answering = site.clone();
    let searching = site.clone();
    oxhttp::Server::new(move |request| routes::handle(&answering, request))
        .bind(address)
        .with_global_timeout(IDLE)
        .with_max_concurrent_connections(MAX_CONNECTIONS)
        .spawn()
        .map_err(unusable)?;
    thread::spawn(move || searching.runs.keep_searching());

    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    Ok(Server { url: site.access.link(address), site })
}

impl Server {
    /// The page's address, with any token.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn folders(&self) -> Vec<&Path> {
        self.site.folders.all().collect()
    }

    /// Takes the runs of the queue in turn, until `wants_stop` and the run under way is saved.
    pub fn work(&self, wants_stop: &dyn Fn() -> bool, remark: &dyn Fn(&str)) {
        queue::work(&self.site, wants_stop, remark);
        self.site.trials.abandon(None);
        self.site.tasks.abandon(None);
    }
}

/// Elsewhere a panic ends the program. While answering, it ends only that connection.
fn survive_bad_requests() {
    let previous_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        match thread::current().name().is_some_and(|name| name.contains("OxHTTP")) {
            true => eprintln!("note: a request could not be answered: {panic}"),
            false => previous_hook(panic),
        }
    }));
}
