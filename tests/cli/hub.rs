//! Hugging Face ids, against a hub on this machine that serves Doodle.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use sha2::{Digest, Sha256};

use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves `owner/doodle` to the token `secret`, and breaks off the first download of the UNet.
/// Returns its address, and the byte at which each download of the UNet began.
fn serve() -> (String, Arc<Mutex<Vec<usize>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, starts) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::new(Vec::new())));
    let log = Arc::clone(&starts);
    thread::spawn(move || {
        listener.incoming().for_each(|stream| answer(stream.unwrap(), &mut log.lock().unwrap()))
    });
    (address, starts)
}

fn answer(mut stream: TcpStream, starts: &mut Vec<usize>) {
    let head: Vec<_> = BufReader::new(&stream)
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect();
    let header = |name: &str| {
        head.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()))
    };
    let name = head[0]
        .split(' ')
        .nth(1)
        .unwrap()
        .strip_prefix("/owner/doodle/resolve/")
        .and_then(|rest| Some(rest.split_once('/')?.1));
    let file = name.and_then(|name| fs::read(project("examples/doodle/model").join(name)).ok());
    let Some(file) = file.filter(|_| header("authorization: ").as_deref() == Some("bearer secret"))
    else {
        let status = if header("authorization: ").is_some() { 404 } else { 401 };
        return write!(
            stream,
            "HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
        )
        .unwrap();
    };
    let start =
        header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let (status, etag, len) =
        (if start > 0 { 206 } else { 200 }, Sha256::digest(&file), file.len() - start);
    write!(stream, "HTTP/1.1 {status} OK\r\nConnection: close\r\nX-Repo-Commit: {COMMIT}\r\nETag: \"{etag:x}\"\r\nContent-Length: {len}\r\n\r\n").unwrap();
    if head[0].starts_with("GET") {
        let is_unet = name.unwrap().starts_with("unet/diffusion");
        starts.extend(is_unet.then_some(start));
        stream
            .write_all(&file[start..if is_unet && starts.len() == 1 { 1000 } else { file.len() }])
            .unwrap();
    }
}

#[test]
fn a_model_is_fetched_once_into_the_standard_cache_and_a_broken_download_goes_on() {
    let (place, (address, starts)) = (Place::new(), serve());
    let draw = |model: &str| {
        format!("sample --model {model} --prompt a+star --size 32x32 --steps 2 --out x.png")
    };
    let online = |model: &str, token: &str| {
        let mut command = place.lorakiln(&draw(model));
        command
            .env_remove("HF_HUB_OFFLINE")
            .env("HF_ENDPOINT", &address)
            .env("HF_TOKEN", token)
            .env("NO_PROXY", "127.0.0.1");
        watch(command, |_, _| ())
    };
    for (ran, text) in [
        (place.run(&draw("owner/doodle")), "neither a path nor in the Hugging Face cache"),
        (online("owner/doodle", ""), "accept its terms and set HF_TOKEN"),
        (online("owner/none", "secret"), "neither a path nor a diffusers model on Hugging Face"),
        (online("owner/doodle", "secret"), "a download goes on where it stopped"),
    ] {
        assert_eq!(ran.status, Some(2));
        ran.said(text);
    }
    online("owner/doodle", "secret")
        .succeeded()
        .said("fetching unet/diffusion_pytorch_model.safetensors");
    assert_eq!(*starts.lock().unwrap(), [0, 1000]);

    let repository = place.at("hf/hub/models--owner--doodle");
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), COMMIT);
    assert!(repository.join("snapshots").join(COMMIT).join("vae/config.json").is_file());
    let pictures = ["owner/doodle", "model"]
        .map(|model| (place.run(&draw(model)).succeeded(), fs::read(place.at("x.png")).unwrap()).1);
    assert_eq!(pictures[0], pictures[1]);
}
