//! The server, through its routes. `tests/web` has the page.

mod editing;
mod forms;
mod uploads;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::support::{Place, TRAIN, copy, project, read, watch};

/// A `lorakiln serve`, which is killed when this is dropped.
struct Server {
    child: Child,
    /// As it was printed, and without any token.
    link: String,
    root: String,
}

#[derive(Debug)]
struct Reply {
    status: u16,
    headers: ureq::http::HeaderMap,
    body: Vec<u8>,
}

impl Server {
    fn start(place: &Place, words: &str) -> Self {
        let mut command = place.lorakiln(&format!("serve --port 0 {words}"));
        let mut child = command
            .env_remove("LORAKILN_TOKEN")
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let link =
            serde_json::from_str::<Value>(&line).unwrap()["url"].as_str().unwrap().to_owned();
        Self { child, root: link.split('?').next().unwrap().into(), link }
    }

    fn ask(&self, method: &str, route: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        let config =
            ureq::Agent::config_builder().http_status_as_error(false).max_redirects(0).proxy(None);
        let request =
            ureq::http::Request::builder().method(method).uri(format!("{}{route}", self.root));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let agent = ureq::Agent::from(config.build());
        let response = match method {
            "GET" => agent.run(request.body(()).unwrap()),
            _ => agent.run(request.body(body).unwrap()),
        };
        let (head, mut body) = response.unwrap().into_parts();
        Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.read_to_vec().unwrap(),
        }
    }

    fn get(&self, route: &str) -> Reply {
        self.ask("GET", route, &[], "")
    }

    fn send(&self, method: &str, route: &str, body: &Value) -> Reply {
        self.ask(method, route, &[("Content-Type", "application/json")], &body.to_string())
    }

    /// Queues a run, and gives its route.
    fn queue(&self, form: &Value) -> String {
        format!("api/runs/{}", self.send("POST", "api/runs", form).json()["id"].as_str().unwrap())
    }

    fn wait(&self, route: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let start = Instant::now();
        loop {
            let reply = self.get(route);
            let now = serde_json::from_slice(&reply.body).unwrap();
            if reply.status == 200 && holds(&now) {
                return now;
            }
            assert!(start.elapsed() < Duration::from_secs(300), "still {now}");
            thread::sleep(Duration::from_millis(50));
        }
    }

    /// The route of the run called `name`, once it is listed.
    fn find(&self, name: &str) -> String {
        let id = |runs: &Value| {
            Some(
                runs.as_array()?.iter().find(|run| run["name"] == name)?["id"].as_str()?.to_owned(),
            )
        };
        format!("api/runs/{}", id(&self.wait("api/runs", |runs| id(runs).is_some())).unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

impl Reply {
    #[track_caller]
    fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", String::from_utf8_lossy(&self.body));
        serde_json::from_slice(&self.body).unwrap()
    }

    #[track_caller]
    fn refused(&self, status: u16, words: &str) {
        let text = String::from_utf8_lossy(&self.body);
        assert!(self.status == status && text.contains(words), "{} {text}", self.status);
    }
}

/// A short run of Doodle, with `changes`.
fn form(changes: Value) -> Value {
    let mut form = json!({
        "model": "model", "data": "subject", "out": "out/lora.safetensors",
        "resolution": 32, "rank": 2, "lr": "1e-3", "batch": 2, "steps": 4,
    });
    form.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    form
}

fn is(state: &str) -> impl Fn(&Value) -> bool {
    move |run| run["state"] == state
}

fn has_stepped(run: &Value) -> bool {
    run["step"].as_u64() > Some(0)
}

fn each(list: &Value, field: impl serde_json::value::Index + Copy) -> Value {
    list.as_array().unwrap().iter().map(|own| own[field].clone()).collect()
}

#[test]
fn a_foreign_host_or_origin_is_refused() {
    let place = Place::new();
    let server = Server::start(&place, "");
    assert!(server.root.starts_with("http://127.0.0.1:") && server.link == server.root);
    for host in ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example:80", "192.0.2.1"]
    {
        for route in ["", "api/runs"] {
            server.ask("GET", route, &[("Host", host)], "").refused(403, "Host");
        }
    }
    // Through a tunnel.
    server
        .ask("GET", "api/runs", &[("Host", "localhost:9"), ("Origin", "http://localhost:9")], "")
        .json();

    let edit = json!({"picture": "subject/00.png", "caption": "changed"}).to_string();
    let put = |kind, origin| {
        server.ask("PUT", "api/caption", &[("Content-Type", kind), ("Origin", origin)], &edit)
    };
    let own = server.root.trim_end_matches('/');
    for origin in ["http://evil.example", "null", "http://127.0.0.1:9", "http://127.0.0.1"] {
        put("application/json", origin).refused(403, "Origin");
    }
    put("text/plain", own).refused(415, "not JSON");
    server.ask("GET", "api/runs", &[("Sec-Fetch-Site", "cross-site")], "").refused(403, "Origin");
    assert!(!fs::read_to_string(place.at("subject/00.txt")).unwrap().contains("changed"));
    put("application/json", own).json();
}

#[test]
fn any_address_but_loopback_asks_for_a_token() {
    let place = Place::new();
    let server = Server::start(&place, "--host 0.0.0.0");
    let token = server.link.split_once("?token=").unwrap().1;
    for route in ["", "main.js", "api/runs", "?token=wrong", &format!("api/runs?token={token}")] {
        server.get(route).refused(401, "token");
    }
    server.ask("GET", "api/runs", &[("Authorization", "Bearer wrong")], "").refused(401, "token");
    let bearer = format!("Bearer {token}");
    let through = |server: &Server, host| {
        server.ask("GET", "api/runs", &[("Authorization", &bearer), ("Host", host)], "")
    };
    through(&server, "192.0.2.1:7862").json();
    through(&server, "gpu.example").refused(403, "--allow-host");

    let entered = server.get(&format!("?token={token}"));
    let cookie = entered.headers["set-cookie"].to_str().unwrap();
    assert!(entered.status == 303 && cookie.contains("HttpOnly"), "{entered:?}");
    server.ask("GET", "api/runs", &[("Cookie", cookie.split(';').next().unwrap())], "").json();

    through(
        &Server::start(&place, &format!("--allow-host gpu.example --token {token}")),
        "gpu.example",
    )
    .json();
    let proxied = Server::start(&place, "--allow-host gpu.example");
    proxied.get("api/runs").refused(401, "token");
    assert!(!proxied.link.contains(token));
}

#[test]
fn bad_flags_are_named() {
    let place = Place::new();
    let server = Server::start(&place, "");
    let port = server.root.trim_end_matches('/').rsplit(':').next().unwrap();
    for (words, said) in [
        ("absent", "`absent` does not exist"),
        ("subject/00.png", "is a file"),
        ("--port 0 --token short", "the token is too short"),
        ("--port 0 --allow-host http://a", "is not a host name"),
        (&format!("--port {port}"), "choose another --port"),
    ] {
        let ran = place.run(&format!("serve {words}"));
        assert_eq!(ran.status, Some(2), "{words}");
        ran.said(said);
    }
}

#[test]
fn nothing_outside_the_named_folders_is_read_or_written() {
    let place = Place::new();
    for folder in ["model", "subject"] {
        copy(&place.at(folder), &place.at("served").join(folder));
    }
    copy(&place.at("subject"), &place.at("served-too"));
    let server = Server::start(&place, "served");
    let outside = |reply: Reply| reply.refused(403, "leads outside");
    let whole = place.at("subject").display().to_string();
    server.send("POST", "api/plan", &form(json!({}))).json();
    for folder in ["../subject", "subject/../../subject", "../served-too", &whole] {
        let picture = format!("{folder}/00.png");
        let encoded =
            |path: &str| String::from_iter(form_urlencoded::byte_serialize(path.as_bytes()));
        outside(server.get(&format!("api/folder?path={}", encoded(folder))));
        outside(
            server.get(&format!("api/thumbnail?path={}&scaled=8x8&bucket=8x8", encoded(&picture))),
        );
        outside(server.send(
            "PUT",
            "api/caption",
            &json!({"picture": picture, "caption": "changed"}),
        ));
        for route in ["api/plan", "api/pictures", "api/runs"] {
            for flag in ["model", "vae", "data"] {
                outside(server.send("POST", route, &form(json!({flag: folder}))));
            }
            outside(server.send(
                "POST",
                route,
                &form(json!({"out": format!("{folder}/x.safetensors")})),
            ));
        }
    }
    outside(server.send("POST", "api/runs", &form(json!({"out": "new/../../x.safetensors"}))));
    outside(server.send("POST", "api/runs", &form(json!({"log": ".."}))));
    outside(server.send("POST", "api/runs", &form(json!({"set": "saving.log=.."}))));
    outside(server.send("POST", "api/runs", &form(json!({"folders": "folder = '../subject'"}))));
    server.send("POST", "api/runs", &form(json!({"trigger": "--log=.."}))).json();
    let run = server.find("lora");
    assert!(
        server.wait(&run, is("finished"))["config"]
            .as_str()
            .unwrap()
            .contains(r#"trigger = "--log=..""#)
    );
    server.get(&format!("{run}/save?name=../../subject/00.txt")).refused(404, "no such save");
    server
        .get(&format!("{run}/sample?name=../../../subject/00.png"))
        .refused(404, "no such picture");
    server.get("..%2FCargo.toml").refused(404, "no such file");

    // A run that is elsewhere is not listed, and one that reads from elsewhere is not acted on.
    place.run(&format!("{TRAIN} --steps 1")).succeeded();
    place
        .run(&format!(
            "{} --steps 1",
            TRAIN.replace("lora.safetensors", "served/guest.safetensors")
        ))
        .succeeded();
    outside(server.send(
        "POST",
        &format!("{}/trials", server.find("guest")),
        &json!({"prompt": "a"}),
    ));
    assert_eq!(each(&server.get("api/runs").json(), "name"), json!(["guest", "lora"]));

    #[cfg(unix)]
    {
        let link = |to: &str, name: &str| {
            std::os::unix::fs::symlink(place.at(to), place.at(name)).unwrap()
        };
        link("subject", "served/door");
        outside(server.get("api/folder?path=door"));
        server.send("POST", "api/pictures", &form(json!({"model": ""}))).json();
        fs::remove_file(place.at("served/subject/00.txt")).unwrap();
        link("subject/00.txt", "served/subject/00.txt");
        outside(server.send("POST", "api/pictures", &form(json!({}))));
        outside(server.send(
            "PUT",
            "api/caption",
            &json!({"picture": "subject/00.png", "caption": "changed"}),
        ));
        fs::remove_file(place.at("served/out/lora.safetensors")).unwrap();
        link("subject/00.txt", "served/out/lora.safetensors");
        outside(server.get(&format!("{run}/save?name=lora.safetensors")));
    }
    assert!(!fs::read_to_string(place.at("subject/00.txt")).unwrap().contains("changed"));
    assert_eq!(fs::read_dir(place.at("subject")).unwrap().count(), 24);
}

#[test]
fn large_and_malformed_requests_are_refused_and_survived() {
    let place = Place::new();
    let server = Server::start(&place, "");
    let edit = json!({"picture": "subject/00.png", "caption": "a".repeat(300_000)});
    server.send("PUT", "api/caption", &edit).refused(413, "256 KiB");
    let chunked = [("Content-Type", "application/json"), ("Transfer-Encoding", "chunked")];
    server.ask("PUT", "api/caption", &chunked, &edit.to_string()).refused(413, "256 KiB");
    server.ask("POST", "api/plan", &chunked[..1], "{").refused(400, "cannot be read");
    for (changes, words) in [
        (json!({"stesp": 3}), "did you mean `steps`?"),
        (json!({"steps": "many"}), "'many' for '--steps <N>'"),
        (json!({"rank": 0}), "--rank cannot be 0"),
        (json!({"optimizer": "sgd"}), "give one of adamw"),
        (json!({"data": "absent"}), "does not exist"),
        (json!({"out": "lora.state"}), ".safetensors"),
    ] {
        server.send("POST", "api/runs", &form(changes)).refused(400, words);
    }
    for nonsense in ["CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n", "\0\r\n\r\n"] {
        let mut stream =
            TcpStream::connect(server.root.trim_start_matches("http://").trim_end_matches('/'))
                .unwrap();
        stream.write_all(nonsense.as_bytes()).unwrap();
        stream.read_to_end(&mut Vec::new()).ok();
    }
    assert_eq!(server.get("api/runs").json(), json!([]));
}

#[test]
fn pictures_come_with_their_crops_and_warnings() {
    let place = Place::new();
    let striped = image::RgbImage::from_fn(1200, 50, |x, _| {
        image::Rgb([if (400..800).contains(&x) { 255 } else { 0 }; 3])
    });
    striped.save(place.at("subject/wide.png")).unwrap();
    copy(&place.at("subject/00.png"), &place.at("subject/again.png"));
    fs::write(place.at("subject/empty.jpg"), "").unwrap();
    let server = Server::start(&place, "");
    let survey = server
        .send("POST", "api/pictures", &form(json!({"resolution": 256, "trigger": "zwx"})))
        .json();
    let of = |file: &str| {
        survey["pictures"].as_array().unwrap().iter().find(|own| own["file"] == file).unwrap()
    };
    assert_eq!(survey["skipped"], json!([{"file": "empty.jpg", "cause": "is empty"}]));
    assert_eq!(
        of("again.png")["warnings"],
        json!(["No caption of its own", "Upscaled 2.0 times", "Duplicate of 00.png"])
    );
    assert_eq!(of("01.png")["trained_caption"], "zwx, a sks on a blue background");
    assert!(of("wide.png")["warnings"].to_string().contains("% is cropped away"));
    for row in place
        .run("data subject --resolution 256")
        .succeeded()
        .events
        .iter()
        .filter(|row| row["bucket"].is_array())
    {
        assert_eq!(of(row["file"].as_str().unwrap())["bucket"], row["bucket"]);
    }

    let [scaled, bucket] = ["scaled", "bucket"]
        .map(|own| format!("{}x{}", of("wide.png")[own][0], of("wide.png")[own][1]));
    let jpeg =
        server.get(&format!("api/thumbnail?path=subject/wide.png&scaled={scaled}&bucket={bucket}"));
    let seen = image::load_from_memory(&jpeg.body).unwrap().into_rgb8();
    assert_eq!((&*bucket, seen.dimensions()), ("512x128", (320, 80)));
    assert!(seen.iter().all(|value| *value > 250), "only the middle is kept");

    let remote = server.send("POST", "api/plan", &form(json!({"model": "some/model"}))).json();
    assert_eq!([&remote["forecast"], &remote["error"]], [&Value::Null; 2]);
}

#[test]
fn a_caption_is_replaced_whole_and_its_other_lines_stay() {
    let place = Place::new();
    let server = Server::start(&place, "");
    let put = |picture: &str, caption: &str| {
        server.send(
            "PUT",
            "api/caption",
            &json!({"picture": format!("subject/{picture}"), "caption": caption}),
        )
    };
    let text = |name: &str| fs::read_to_string(place.at("subject").join(name)).unwrap();
    fs::write(place.at("subject/00.txt"), b"\r\ncaf\xe9\r\nZo\xeb\r\n").unwrap();
    put("00.png", "<b>新</b>").json();
    assert_eq!(text("00.txt"), "<b>新</b>\r\nZoë\r\n");
    put("00.png", "").refused(400, "the next would become the caption");
    put("00.png", "two\nlines").refused(400, "one line");
    let whole = json!({"picture": "subject/00.png", "caption": "two\nlines", "is_whole": true});
    server.send("PUT", "api/caption", &whole).json();
    assert_eq!(text("00.txt"), "two\nlines\n");
    put("00.txt", "a").refused(400, "is not a JPEG");
    fs::rename(place.at("subject/01.txt"), place.at("subject/01.CAPTION")).unwrap();
    put("01.png", "kept in its file").json();
    assert_eq!(text("01.CAPTION").trim(), "kept in its file");

    fs::rename(place.at("subject/03.png"), place.at("subject/03")).unwrap();
    put("03", "of a picture with no extension").json();
    assert_eq!(text("03.txt").trim(), "of a picture with no extension");

    let captions = ["a", "b"].map(|letter| letter.repeat(100_000));
    put("02.png", &captions[0]).json();
    thread::scope(|scope| {
        let writer = scope
            .spawn(|| (0..30).for_each(|turn| drop(put("02.png", &captions[turn % 2]).json())));
        while !writer.is_finished() {
            let seen = text("02.txt");
            assert!(captions.iter().any(|whole| whole == seen.trim()), "half a caption was seen");
        }
    });
    assert_eq!(fs::read_dir(place.at("subject")).unwrap().count(), 24);
}

#[test]
fn the_command_and_the_config_that_are_shown_give_the_same_lora() {
    let place = Place::new();
    let server = Server::start(&place, "");
    let form = form(json!({"trigger": "it's me", "flip": true, "out": "my loras/a.safetensors"}));
    let preview = server.send("POST", "api/plan", &form).json();
    assert_eq!(preview["forecast"]["steps"], 4);
    server.wait(&server.queue(&form), is("finished"));
    server.send("POST", "api/runs", &form).refused(409, "belongs to an earlier run");
    let (out, again) =
        (place.at("my loras/a.safetensors"), || fs::remove_dir_all(place.at("my loras")).unwrap());
    let served = read(&out);

    again();
    fs::write(place.at("shown.toml"), preview["config"].as_str().unwrap()).unwrap();
    place.run("train shown.toml").succeeded();
    assert!(read(&out) == served);
    #[cfg(unix)]
    {
        again();
        let words = shlex::split(preview["command"].as_str().unwrap()).unwrap();
        let mut command = place.command(crate::support::BINARY, "");
        command.args(&words[1..]);
        watch(command, |_, _| ()).succeeded();
        assert!(read(&out) == served);
    }
}

#[test]
fn runs_queue_and_outlive_the_server() {
    let place = Place::new();
    let server = Server::start(&place, "");
    let long = server.queue(&form(json!({"out": "long.safetensors", "steps": 5000})));
    let [doomed, short] =
        [json!({"out": "doomed.safetensors", "data": "gone"}), json!({})].map(|changes| {
            copy(&place.at("subject"), &place.at("gone"));
            server.queue(&form(changes))
        });
    fs::remove_dir_all(place.at("gone")).unwrap();
    server.wait(&long, has_stepped);
    drop(server);

    let server = Server::start(&place, "");
    assert_eq!(
        each(&server.get("api/runs").json(), "state"),
        json!(["queued", "queued", "running"])
    );
    server
        .send("POST", &format!("{long}/resume"), &json!({}))
        .refused(409, "neither stopped nor failed");
    server.send("POST", &format!("{long}/stop"), &json!({})).json();
    assert!(
        server.wait(&long, is("stopped"))["error"].is_null() && place.at("long.state").exists()
    );
    let error = &server.wait(&doomed, is("failed"))["error"];
    assert!(error["message"].as_str().unwrap().ends_with("gone` does not exist"), "{error}");
    assert_eq!(error["remedy"], "check the path");
    assert_eq!(server.wait(&short, is("finished"))["has_report"], true);
}

#[cfg(target_os = "linux")]
#[test]
fn ending_the_server_saves_its_run_and_a_recovery_is_told_in_words() {
    use crate::supervision::{children, signal};
    let place = Place::new();
    let mut server = Server::start(&place, "");
    let run = server.queue(&form(json!({"steps": 5000})));
    server.wait(&run, has_stepped);
    signal("KILL", children(children(server.child.id())[0])[0]);
    let notes = server.wait(&run, |run| run["notes"].to_string().contains("a new plan"))["notes"]
        .to_string();
    assert!(notes.contains("trying again, from step"), "{notes}");
    signal("TERM", server.child.id());
    assert_eq!(server.child.wait().unwrap().code(), Some(130));
    assert!(place.at("out/lora.state").exists() && !place.at("out/lora.lock").exists());
    assert_eq!(Server::start(&place, "").get(&run).json()["state"], "stopped");
}

#[test]
fn a_run_from_the_command_line_is_shown_and_resumed_after_a_kill() {
    let place = Place::new();
    let server = Server::start(&place, "subject/.. model");
    let words = format!(
        "{TRAIN} --steps 60 --save-every 10 --keep-saves 2 --sample-prompt a+sks --clip-skip 1"
    );
    watch(place.lorakiln(&words), |event, child| {
        if event["event"] == "step" && event["step"] == 15 {
            child.kill().unwrap();
        }
    });
    let run = server.find("lora");
    let error = server.wait(&run, is("stopped"))["error"].to_string();
    assert!(error.contains("cut off"), "{error}");
    server.send("POST", &format!("{run}/resume"), &json!({})).json();
    let finished = server.wait(&run, is("finished"));
    assert_eq!(each(&finished["curve"], "step"), json!(Vec::from_iter(1..=60)));
    assert_eq!(each(&finished["columns"], "step"), json!([0, 40, 50, 60]));
    assert_eq!(
        server.get(&format!("{run}/save?name=lora.safetensors")).body,
        fs::read(place.at("lora.safetensors")).unwrap()
    );

    let wish = json!({"prompt": "a sks", "save": "lora.safetensors"});
    let number = &server.send("POST", &format!("{run}/trials"), &wish).json()["number"];
    assert!(
        server.wait(&run, |run| run["trials"][0]["drawing"] == false)["trials"][0]["error"]
            .is_null()
    );
    let drawn = server.get(&format!("{run}/trials/{number}")).body;
    place
        .run("sample --model model --lora lora.safetensors --prompt a+sks --size 32 --out own.png")
        .succeeded();
    assert!(image::load_from_memory(&drawn).unwrap().into_bytes() == place.pixels("own.png"));

    // Running it again changes nothing. Starting afresh replaces the history, and keeps the report.
    place.run(&words).succeeded();
    assert!(!place.at("lora.old-1.report.html").exists());
    assert_eq!(server.get(&run).json()["columns"], finished["columns"]);
    place
        .run(&format!("{TRAIN} --steps 7 --seed 1 --set saving.every_epochs=1"))
        .succeeded()
        .said("lora.report.html");
    let afresh = server.get(&run).json();
    assert_eq!(
        [each(&afresh["curve"], "step"), each(&afresh["columns"], "step")],
        [json!([1, 2, 3, 4, 5, 6, 7]), json!([6, 7])]
    );
    assert!(
        fs::read_to_string(place.at("lora.old-1.report.html")).unwrap().contains("60 steps in")
    );
    let aside = server.find("lora.old-1");
    assert_eq!(each(&server.get(&aside).json()["columns"], "step"), json!([0, 40, 50, 60]));
    assert!(
        server.get(&format!("{aside}/save?name=lora.old-1.safetensors")).body
            == fs::read(place.at("lora.old-1.safetensors")).unwrap()
    );
    server.get(&format!("{aside}/save?name=lora.safetensors")).refused(404, "no such save");
}

#[test]
fn the_page_saves_a_run_continues_it_after_an_edit_and_starts_it_afresh() {
    let place = Place::new();
    let server = Server::start(&place, "");
    let run = server.queue(&form(json!({"steps": 100000})));
    let act = |action: &str| server.send("POST", &format!("{run}/{action}"), &json!({}));
    let has_save = |run: &Value| {
        run["columns"].as_array().unwrap().iter().any(|column| column["save"].is_string())
    };
    let has_said = |text: &'static str| move |run: &Value| run["notes"].to_string().contains(text);
    assert!(server.wait(&run, has_stepped)["seconds_left"].as_f64().unwrap() > 0.0);
    act("save").json();
    assert_eq!(server.wait(&run, has_save)["state"], "running");
    act("stop").json();
    let stopped_at = server.wait(&run, is("stopped"))["step"].clone();
    act("save").refused(409, "not under way");

    fs::write(place.at("subject/03.txt"), "a sks, mended").unwrap();
    act("continue").json();
    server.wait(&run, has_said("continuing after step"));
    server.wait(&run, |run| run["step"].as_u64() > stopped_at.as_u64());
    act("stop").json();
    let continued = server.wait(&run, is("stopped"));

    act("restart").json();
    server.wait(&run, has_said("lora.old-1"));
    act("stop").json();
    server.wait(&run, is("stopped"));
    let aside = server.get(&server.find("lora.old-1")).json();
    assert_eq!([&aside["state"], &aside["step"]], [&continued["state"], &continued["step"]]);
    assert!(has_save(&aside));
}

#[cfg(target_os = "linux")]
#[test]
fn a_run_whose_folder_is_gone_is_still_stopped_and_saved() {
    let place = Place::new();
    let server = Server::start(&place, "");
    let run = server.queue(&form(json!({"steps": 100000})));
    server.wait(&run, has_stepped);
    fs::rename(place.at("out"), place.at("moved")).unwrap();
    server.send("POST", &format!("{run}/stop"), &json!({})).json();
    let step = server.wait(&run, is("stopped"))["step"].as_u64().unwrap();
    assert!(place.at(&format!("out/lora-step{step:08}.safetensors")).exists());
}

#[test]
fn a_picture_stays_with_its_prompt_when_the_prompts_change() {
    let place = Place::new();
    for (steps, prompts) in [(1, "cat --sample-prompt owl"), (2, "dog --sample-prompt cat")] {
        place.run(&format!("{TRAIN} --steps {steps} --sample-prompt {prompts}")).succeeded();
    }
    let server = Server::start(&place, "");
    let run = server.get(&server.find("lora")).json();
    assert_eq!(run["prompts"], json!(["dog", "cat", "owl"]));
    let names = |column: usize| each(&run["columns"][column]["samples"], 0);
    assert_eq!(names(1), json!([null, "step00000001-1.png", "step00000001-2.png"]));
    assert_eq!(names(2), json!(["step00000002-1.png", "step00000002-2.png", null]));
}

#[test]
fn a_journal_of_version_1_is_read_and_damaged_or_newer_ones_say_so() {
    let place = Place::new();
    let text = fs::read_to_string(project("tests/fixtures/version-1/sks.journal")).unwrap();
    let torn = text.replacen(
        r#"{"event":"step","step":2,"#,
        "{\"event\":\"unheard_of\"}\n{\"event\":\"st\u{0}",
        1,
    );
    let newer = text.replace(r#"version":1"#, r#"version":2"#);
    for (name, text) in
        [("sks", &*text), ("torn", &torn), ("newer", &newer), ("ledger", "2024-01-01 rent")]
    {
        fs::write(place.at(&format!("{name}.journal")), text).unwrap();
    }
    // A whole model is saved as a folder.
    fs::create_dir(place.at("sks-step00000002.safetensors")).unwrap();
    let server = Server::start(&place, "");
    let [old, torn, newer] =
        ["sks", "torn", "newer"].map(|name| server.get(&server.find(name)).json());
    assert_eq!(
        [&old["state"], &old["step"], &old["prompts"]],
        [&json!("finished"), &json!(4), &json!(["a sks"])]
    );
    assert_eq!(each(&old["columns"], "step"), json!([0, 2, 4]));
    assert_eq!(each(&old["columns"], "is_folder"), json!([false, true, false]));
    assert_eq!(each(&old["held_out"], "step"), json!([0, 1, 2, 3, 4]));
    assert_eq!(each(&torn["curve"], "step"), json!([1, 3, 4]));
    assert!(torn["notes"].to_string().contains("is damaged"));
    assert!(newer["state"] == "failed" && newer["error"].to_string().contains("a newer lorakiln"));
    assert_eq!(server.get("api/runs").json().as_array().unwrap().len(), 3);
}

#[test]
fn a_form_takes_repeats_saves_by_epochs_and_several_folders_that_are_each_confined() {
    let place = Place::new();
    let outside = Place::new();
    copy(&place.at("subject"), &place.at("more"));
    let server = Server::start(&place, "");
    let changes = json!({"data": ["subject", "more"], "repeats": 3, "save-every-epochs": 2});
    let preview = server.send("POST", "api/plan", &form(changes)).json();
    assert!(preview["forecast"]["description"].to_string().contains("72 pictures, counting"));
    assert!(preview["config"].as_str().unwrap().contains("every_epochs = 2"));

    let changes = json!({"data": ["subject", outside.at("subject")]});
    assert_eq!(server.send("POST", "api/plan", &form(changes)).status, 403);
}
