//! A hub that stalls, breaks off, refuses for a while or sends the wrong bytes.

use std::time::{Duration, Instant};
use std::{env, thread};

use lorakiln::{CancelToken, ErrorKind, SampleConfig};

use super::mock::Fault;
use super::*;

fn busy(status: u16, seconds: u64) -> Answer {
    Answer::status(status).with("Retry-After", seconds)
}

#[test]
fn a_download_goes_on_after_a_stall_a_cut_and_a_refusal() {
    let place = Place::new();
    let hub = hub(&place, |request, earlier, answer| match (request.file(), earlier) {
        (Some(("main", _)), 0) => answer.failing(Fault::Mute),
        (Some(("main", _)), 1) => busy(503, 0),
        _ if !request.gets_unet() => answer,
        (_, 0) => answer.failing(Fault::Stall(1000)),
        // These are more failures than are retried, were it not for the progress between them.
        (_, 1..=4 | 6..=9) => busy([429, 500, 502, 504][earlier % 4], 0),
        (_, 5) => answer.failing(Fault::Cut(500)),
        _ => answer,
    });
    let mut command = hub.serve(draw(&place, "owner/doodle"));
    command.env("HF_HUB_DOWNLOAD_TIMEOUT", "2").env("HF_HUB_ETAG_TIMEOUT", "2");
    run(command).succeeded().said("the connection stalled; trying again in 1 s");
    assert_eq!(hub.unet_starts(), [&[0][..], &[1000; 5], &[1500; 5]].concat());
    assert_has_unet(&place, REPOSITORY);
}

#[test]
fn a_run_gives_up_after_six_attempts_and_the_next_goes_on_from_there() {
    let place = Place::new();
    let hub = hub(&place, |request, earlier, answer| match earlier {
        _ if !request.gets_unet() => answer,
        0 => answer.failing(Fault::Cut(1000)),
        1..=5 => busy(503, 0),
        6 => busy(429, 3600),
        7 => busy(429, 2),
        _ => answer,
    });
    let command = || hub.serve(draw(&place, "owner/doodle"));
    refused(command(), "503 Service Unavailable, in 6 attempts");
    refused(command(), "try again in 60 minutes");
    let start = Instant::now();
    run(command()).succeeded().said("trying again in 2 s");
    assert!(start.elapsed() >= Duration::from_secs(2));
    assert_eq!(hub.unet_starts(), [&[0][..], &[1000; 8]].concat());
    assert_has_unet(&place, REPOSITORY);
}

#[test]
fn wrong_bytes_are_refused_and_a_server_may_ignore_the_range() {
    let place = Place::new();
    let model = place.at("model");
    let hub = hub(&place, move |request, earlier, mut answer| match earlier {
        _ if !request.gets_unet() => answer,
        0 => {
            answer.body[2000] ^= 1;
            answer
        }
        1 => answer.failing(Fault::Cut(1000)),
        _ => Answer::of_hub(&model, &request.without_range()),
    });
    refused(hub.serve(draw(&place, "owner/doodle")), "arrived damaged");
    run(hub.serve(draw(&place, "owner/doodle"))).succeeded();
    assert_eq!(hub.unet_starts(), [0, 0, 1000]);
    assert_has_unet(&place, REPOSITORY);
}

/// Returns once the hub has been asked for the UNet more than `earlier` times.
fn await_unet(hub: &Server, earlier: usize) {
    let start = Instant::now();
    while hub.unet_starts().len() <= earlier {
        assert!(start.elapsed() < Duration::from_secs(60), "the UNet was never asked for");
        thread::sleep(Duration::from_millis(20));
    }
    thread::sleep(Duration::from_millis(200));
}

/// First asks for a long wait, and then stalls.
fn slow_hub(place: &Place) -> Server {
    hub(place, |request, earlier, answer| match earlier {
        _ if !request.gets_unet() => answer,
        0 => busy(429, 120),
        _ => answer.failing(Fault::Stall(1000)),
    })
}

#[cfg(unix)]
#[test]
fn ctrl_c_ends_a_wait_and_a_stall_at_once() {
    let place = Place::new();
    let hub = slow_hub(&place);
    for earlier in 0..2 {
        let words = "train --model owner/doodle --data subject --out lora.safetensors";
        let mut command = hub.serve(place.lorakiln(words));
        command.env("HF_HUB_DOWNLOAD_TIMEOUT", "120");
        command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null());
        let mut child = command.spawn().unwrap();
        await_unet(&hub, earlier);
        let start = Instant::now();
        let id = child.id().to_string();
        assert!(Command::new("kill").args(["-INT", &id]).status().unwrap().success());
        assert_eq!(child.wait().unwrap().code(), Some(130));
        assert!(start.elapsed() < Duration::from_secs(30));
    }
}

/// The library reads the hub's address from the environment, so this test runs itself with one.
#[test]
fn a_token_cancels_a_wait_and_a_stall_at_once() {
    if env::var_os("CANCEL_AT_END_OF_INPUT").is_some() {
        let cancel = CancelToken::new();
        let clone = cancel.clone();
        thread::spawn(move || {
            std::io::stdin().lines().count();
            clone.cancel();
        });
        let config = SampleConfig::new("owner/doodle", "a star", "x.png");
        let error = lorakiln::sample_cancellable(&config, &cancel, |_| ()).unwrap_err();
        return assert_eq!(error.kind(), ErrorKind::Interrupted);
    }
    let place = Place::new();
    let hub = slow_hub(&place);
    for earlier in 0..2 {
        let mut command = hub.serve(place.program(env::current_exe().unwrap()));
        command.arg("a_token_cancels_a_wait_and_a_stall_at_once");
        command.env("CANCEL_AT_END_OF_INPUT", "1").env("HF_HUB_DOWNLOAD_TIMEOUT", "120");
        command.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::null());
        let mut child = command.spawn().unwrap();
        await_unet(&hub, earlier);
        let start = Instant::now();
        // This closes its input.
        assert!(child.wait().unwrap().success());
        assert!(start.elapsed() < Duration::from_secs(30));
    }
}
