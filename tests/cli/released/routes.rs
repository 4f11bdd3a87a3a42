//! The release's routes. Each line of `routes.txt` is a route and a status, and then either the
//! content type or one field and its type.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::fixture;
use crate::support::{Place, project};

/// A server, and what its answers have held so far.
struct Visit {
    server: Child,
    root: String,
    /// What `ID` and `NUMBER` stand for in a route.
    run: String,
    trial: u64,
    seen: BTreeSet<String>,
}

impl Visit {
    fn start(place: &Place) -> Self {
        let mut command = place.lorakiln("serve --port 0");
        command.env_remove("LORAKILN_TOKEN").stdout(Stdio::piped()).stderr(Stdio::null());
        let mut server = command.spawn().unwrap();
        let line = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let serving: Value = serde_json::from_str(&line).unwrap();
        let root = serving["url"].as_str().unwrap().trim_end_matches('/').into();
        Self { server, root, run: String::new(), trial: 0, seen: BTreeSet::new() }
    }

    /// `request` is a method and a route. An answer that is not JSON is given as null.
    fn ask(&mut self, request: &str, body: &Value) -> Value {
        let (method, route) = request.split_once(' ').unwrap();
        let route = route.replace("NUMBER", &self.trial.to_string()).replace("ID", &self.run);
        let address = format!("{}{route}", self.root);
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = ureq::Agent::from(config.build());
        let head = ureq::http::Request::builder().method(method).uri(address);
        let response = match method {
            "GET" => agent.run(head.body(()).unwrap()),
            _ => agent.run(
                head.header("Content-Type", "application/json").body(body.to_string()).unwrap(),
            ),
        };
        let (head, mut body) = response.unwrap().into_parts();
        let name = format!("{} {}", request.split('?').next().unwrap(), head.status.as_u16());
        let kind = head.headers["content-type"].to_str().unwrap().split(';').next().unwrap();
        self.seen.insert(format!("{name} {kind}"));
        if kind != "application/json" {
            return Value::Null;
        }
        let answer = serde_json::from_slice(&body.read_to_vec().unwrap()).unwrap();
        self.note(&format!("{name} $"), &answer);
        answer
    }

    fn get(&mut self, route: &str) -> Value {
        self.ask(&format!("GET {route}"), &Value::Null)
    }

    /// A field that is there is noted as `any` too, which is all that is pinned of one that was null.
    fn note(&mut self, field: &str, value: &Value) {
        let kind = match value {
            Value::Null => "any",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(list) => {
                list.iter().for_each(|item| self.note(&format!("{field}[]"), item));
                "list"
            }
            Value::Object(table) => {
                table.iter().for_each(|(key, item)| self.note(&format!("{field}.{key}"), item));
                "object"
            }
        };
        self.seen.extend([format!("{field} {kind}"), format!("{field} any")]);
    }

    fn wait_for_run(&mut self, holds: impl Fn(&Value) -> bool) -> Value {
        self.wait("/api/runs/ID", holds)
    }

    fn wait(&mut self, route: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let start = Instant::now();
        loop {
            let answer = self.get(route);
            if holds(&answer) {
                return answer;
            }
            assert!(start.elapsed() < Duration::from_secs(300), "still {answer}");
            thread::sleep(Duration::from_millis(50));
        }
    }

    fn queue(&mut self, form: &Value) {
        let answer = self.ask("POST /api/runs", form);
        self.run = answer["id"].as_str().unwrap_or_else(|| panic!("{answer}")).into();
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.server.kill().and_then(|()| self.server.wait()).ok();
    }
}

/// Every flag that the form had. A blank one is known and not set.
fn form(changes: Value) -> Value {
    let mut form = json!({
        "model": "model", "vae": "model/vae", "clip-l": "", "t5": "", "t5-tokenizer": "",
        "data": "subject", "out": "lora.safetensors", "trigger": "zwx", "caption": "a sks",
        "resolution": 32, "steps": 2, "batch": 1, "rank": 1, "alpha": 1, "lr": "1e-3",
        "optimizer": "adamw", "text-lora": false, "flip": true, "shuffle-tags": true,
        "caption-dropout": 0.1, "held-out": 0.1, "seed": 1, "save-every": 1, "sample-every": 2,
        "sample-prompt": ["a sks"], "quantize": "", "device": "cpu", "precision": "f32",
        "vram": "", "ram": "2GiB", "fallback": "stop",
    });
    form.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    form
}

fn set_up(visit: &mut Visit) {
    for route in ["/", "/main.js", "/api/setup", "/api/devices", "/api/folder", "/api/absent"] {
        visit.get(route);
    }
    visit.get("/api/folder?path=model");
    visit.get("/api/thumbnail?path=subject/00.png&scaled=32x32&bucket=32x32");
    visit.ask("POST /api/demo", &json!({}));
    visit.ask("POST /api/plan", &form(json!({})));
    visit.ask("POST /api/plan", &form(json!({"rank": 0})));
    visit.ask("POST /api/pictures", &form(json!({"resolution": 256})));
    visit.ask("PUT /api/caption", &json!({"picture": "subject/00.png", "caption": "a sks"}));
}

fn finish_a_run(visit: &mut Visit) {
    visit.queue(&form(json!({})));
    let run = visit.wait_for_run(|run| run["state"] == "finished" && run["has_report"] == true);
    visit.get("/api/runs");
    visit.ask("POST /api/runs", &form(json!({})));
    let sample = run["columns"][0]["samples"][0][0].as_str().unwrap();
    visit.get(&format!("/api/runs/ID/sample?name={sample}"));
    visit.get("/api/runs/ID/save?name=lora.safetensors");
    visit.get("/api/runs/ID/report");
    let wish = json!({"prompt": "a sks", "save": "lora.safetensors", "strength": 0.5, "seed": 1});
    visit.trial = visit.ask("POST /api/runs/ID/trials", &wish)["number"].as_u64().unwrap();
    visit.wait_for_run(|run| run["trials"][0]["drawing"] == false);
    visit.get("/api/runs/ID/trials/NUMBER");
}

fn stop_and_resume_a_run(visit: &mut Visit) {
    let long =
        json!({"out": "long.safetensors", "steps": 5000, "save-every": "", "sample-every": ""});
    visit.queue(&form(long));
    visit.wait_for_run(|run| run["step"].as_u64() > Some(0));
    for (action, state) in [("stop", "stopped"), ("resume", "running"), ("stop", "stopped")] {
        visit.ask(&format!("POST /api/runs/ID/{action}"), &json!({}));
        visit.wait_for_run(|run| run["state"] == state);
    }
}

/// A real run is seen at a task only by luck. This one is at it for as long as its lock is held.
fn leave_a_run_at_a_task(place: &Place) -> File {
    let journal = fs::read_to_string(project("tests/fixtures/version-1/sks.journal")).unwrap();
    let began = journal.lines().next().unwrap();
    let notice = json!({"event": "notice", "message": "a"});
    let task = json!({"event": "progress", "task": "a", "done": 1, "total": 2, "unit": "items"});
    fs::write(place.at("sks.journal"), format!("{began}\n{notice}\n{task}\n")).unwrap();
    let lock = File::create(place.at("sks.lock")).unwrap();
    lock.lock().unwrap();
    lock
}

fn cut_that_run_off(visit: &mut Visit, lock: File) {
    // The server searches its folders while it already answers.
    let runs = visit.wait("/api/runs", |runs| runs[0].is_object());
    visit.run = runs[0]["id"].as_str().unwrap().into();
    visit.wait_for_run(|run| run["state"] == "running");
    drop(lock);
    visit.wait_for_run(|run| run["state"] == "stopped");
}

#[test]
fn every_route_still_answers_with_its_fields() {
    let place = Place::new();
    fs::write(place.at("subject/empty.jpg"), "").unwrap();
    let lock = leave_a_run_at_a_task(&place);
    let mut visit = Visit::start(&place);
    cut_that_run_off(&mut visit, lock);
    set_up(&mut visit);
    finish_a_run(&mut visit);
    stop_and_resume_a_run(&mut visit);

    let pinned = fixture("routes.txt");
    let gone: Vec<_> = pinned.lines().filter(|line| !visit.seen.contains(*line)).collect();
    assert!(!pinned.is_empty() && gone.is_empty(), "{gone:#?}");
}
