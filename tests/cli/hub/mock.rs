//! A hub on this machine. It serves a folder as `owner/doodle`, to the token `secret`.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use sha2::{Digest, Sha256};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const UNET: &str = "unet/diffusion_pytorch_model.safetensors";

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// By their names in lower case.
    headers: HashMap<String, String>,
}

pub struct Answer {
    status: u16,
    headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    pub fault: Option<Fault>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The connection is closed after so many bytes of the body.
    Cut(usize),
    /// It stays open after so many, and silent.
    Stall(usize),
    /// Not even a status is sent.
    Mute,
}

pub struct Server {
    pub address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Request {
    pub fn token(&self) -> Option<&str> {
        self.headers.get("authorization")?.strip_prefix("Bearer ")
    }

    pub fn host(&self) -> &str {
        &self.headers["host"]
    }

    /// The first byte that it asks for.
    pub fn start(&self) -> usize {
        let range = self.headers.get("range").and_then(|range| range.strip_prefix("bytes="));
        range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap())
    }

    pub fn without_range(&self) -> Self {
        let mut request = self.clone();
        request.headers.remove("range");
        request
    }

    pub fn gets_unet(&self) -> bool {
        self.method == "GET" && self.path.ends_with(UNET)
    }

    /// The revision and the file that it asks for.
    pub fn file(&self) -> Option<(&str, &str)> {
        self.path.split_once("/owner/doodle/resolve/")?.1.split_once('/')
    }
}

impl Answer {
    pub fn status(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: Vec::new(), fault: None }
    }

    pub fn redirect(location: impl ToString) -> Self {
        Self::status(302).with("Location", location)
    }

    /// What a hub answers that has `folder`.
    pub fn of_hub(folder: &Path, request: &Request) -> Self {
        if request.token() != Some("secret") {
            return Self::status(401);
        } else if [COMMIT, "main"]
            .iter()
            .any(|at| request.path == format!("/api/models/owner/doodle/revision/{at}"))
        {
            return Self::listing(folder);
        }
        Self::of_store(folder, request)
    }

    /// The same from a host that asks for no token.
    pub fn of_store(folder: &Path, request: &Request) -> Self {
        let Some(file) = request.file().and_then(|(_, name)| fs::read(folder.join(name)).ok())
        else {
            return Self::status(404);
        };
        let start = request.start();
        let mut answer = Self::status(if start > 0 { 206 } else { 200 });
        answer.body = file[start..].into();
        answer
            .with("X-Repo-Commit", COMMIT)
            .with("ETag", format!("\"{:x}\"", Sha256::digest(&file)))
    }

    fn listing(folder: &Path) -> Self {
        let entries = walkdir::WalkDir::new(folder).into_iter().map(Result::unwrap);
        let names = entries.map(|entry| PathBuf::from(entry.path().strip_prefix(folder).unwrap()));
        let names = names.map(|name| name.to_str().unwrap().replace('\\', "/"));
        let siblings = Vec::from_iter(names.map(|name| serde_json::json!({ "rfilename": name })));
        let body = serde_json::json!({ "siblings": siblings }).to_string().into();
        Self { body, ..Self::status(200) }
    }

    pub fn header(&self, name: &str) -> &str {
        &self.headers.iter().find(|(known, _)| *known == name).unwrap().1
    }

    pub fn with(mut self, header: &'static str, value: impl ToString) -> Self {
        self.headers.push((header, value.to_string()));
        self
    }

    pub fn failing(self, fault: Fault) -> Self {
        Self { fault: Some(fault), ..self }
    }

    fn send(self, request: &Request, mut stream: &TcpStream) -> std::io::Result<()> {
        if self.fault != Some(Fault::Mute) {
            let headers = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n"));
            let head = format!(
                "HTTP/1.1 {} -\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n",
                self.status,
                self.body.len(),
                String::from_iter(headers)
            );
            let len = match self.fault {
                _ if request.method == "HEAD" => 0,
                Some(Fault::Cut(len) | Fault::Stall(len)) => len,
                _ => self.body.len(),
            };
            stream.write_all(&[head.as_bytes(), &self.body[..len]].concat())?;
        }
        if matches!(self.fault, Some(Fault::Stall(_) | Fault::Mute)) {
            stream.read_to_end(&mut Vec::new())?;
        }
        Ok(())
    }
}

impl Server {
    /// `answer` is also told how many requests with that method and path came before.
    pub fn new(answer: impl Fn(&Request, usize) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::<Request>::new()));
        let log = Arc::clone(&requests);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(request) = read_request(&stream) else { continue };
                let mut log = log.lock().unwrap();
                let is_same =
                    |old: &&Request| old.method == request.method && old.path == request.path;
                let answer = answer(&request, log.iter().filter(is_same).count());
                log.push(request.clone());
                thread::spawn(move || answer.send(&request, &stream).ok());
            }
        });
        Self { address, requests }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// The byte at which each download of the UNet began.
    pub fn unet_starts(&self) -> Vec<usize> {
        self.requests().iter().filter(|request| request.gets_unet()).map(Request::start).collect()
    }

    /// `command` with this as its hub, and the token that it asks for.
    pub fn serve(&self, mut command: Command) -> Command {
        command.env_remove("HF_HUB_OFFLINE").env_remove("TRANSFORMERS_OFFLINE");
        command.env_remove("HF_TOKEN_PATH").env_remove("HUGGING_FACE_HUB_TOKEN");
        command.env("HF_ENDPOINT", &self.address).env("NO_PROXY", "127.0.0.1");
        command.env("HF_TOKEN", "secret");
        command
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    let first = lines.next()?;
    let mut words = first.split(' ').map(String::from);
    let header = |line: String| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    };
    let headers = lines.map_while(header).collect();
    Some(Request { method: words.next()?, path: words.next()?, headers })
}
