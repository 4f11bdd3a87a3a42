//! Hugging Face ids, against a hub on this machine that serves Doodle.

mod faults;
mod loras;
pub mod mock;
mod parts;

use std::fs;
use std::process::Command;

use self::mock::{Answer, COMMIT, Request, Server, UNET};
use crate::support::*;

const REPOSITORY: &str = "hf/hub/models--owner--doodle";

/// A hub with the place's model. `change` gets each request, the count of those like it before it,
/// and the usual answer.
fn hub(
    place: &Place,
    change: impl Fn(&Request, usize, Answer) -> Answer + Send + 'static,
) -> Server {
    let model = place.at("model");
    Server::new(move |request, earlier| change(request, earlier, Answer::of_hub(&model, request)))
}

fn draw(place: &Place, model: &str) -> Command {
    place.lorakiln(&format!(
        "sample --model {model} --prompt a+star --size 32x32 --steps 1 --out x.png"
    ))
}

fn run(command: Command) -> Ran {
    watch(command, |_, _| ())
}

#[track_caller]
fn refused(command: Command, text: &str) {
    let ran = run(command);
    assert_eq!(ran.status, Some(2), "{}", ran.stderr);
    ran.said(text);
}

#[track_caller]
fn assert_has_unet(place: &Place, repository: &str) {
    let cached = place.at(repository).join("snapshots").join(COMMIT).join(UNET);
    assert!(fs::read(cached).unwrap() == fs::read(place.at("model").join(UNET)).unwrap());
}

#[test]
fn download_fetches_a_model_so_that_it_opens_without_the_hub() {
    let place = Place::new();
    let hub = hub(&place, |_, _, answer| answer);
    let mut command = hub.serve(place.lorakiln("download --model owner/doodle"));
    command.env("HF_TOKEN", "secret");
    let ran = run(command).succeeded();
    assert!(ran.of("downloaded")[0]["path"].as_str().unwrap().ends_with(COMMIT));
    assert_has_unet(&place, REPOSITORY);
    place.run("plan --model owner/doodle --data subject").succeeded();
    refused(place.lorakiln("download --model model --base-lora absent"), "is neither a file nor");
}

#[test]
fn a_model_is_fetched_once_into_the_standard_cache() {
    let place = Place::new();
    let hub = hub(&place, |_, _, answer| answer);
    let online = |model: &str, token: &str| {
        let mut command = hub.serve(draw(&place, model));
        command.env("HF_TOKEN", token);
        command
    };
    refused(draw(&place, "owner/doodle"), "neither a path nor in the Hugging Face cache");
    refused(online("owner/doodle", ""), "accept its terms and set HF_TOKEN");
    refused(online("owner/doodle", "other"), "the token in HF_TOKEN gives no access");
    refused(online("owner/none", "secret"), "neither a path nor a diffusers model on Hugging Face");
    run(online("owner/doodle", "secret")).succeeded().said(&format!("fetching {UNET}"));
    assert_eq!(fs::read_to_string(place.at(REPOSITORY).join("refs/main")).unwrap(), COMMIT);
    assert_has_unet(&place, REPOSITORY);

    let asked = hub.requests().len();
    let pictures = ["owner/doodle", "model"].map(|model| {
        run(online(model, "secret")).succeeded();
        place.pixels("x.png")
    });
    assert_eq!(pictures[0], pictures[1]);
    assert_eq!(hub.requests().len(), asked);
}

#[test]
fn a_newer_family_draws_the_same_from_the_hub_as_from_its_folder() {
    for family in ["z-image", "klein", "krea2", "anima", "chroma"] {
        let place = Place::new();
        let folder = project("tests/fixtures/families").join(family);
        copy(&folder, &place.at(family));
        let hub = Server::new(move |request, _| Answer::of_hub(&folder, request));
        let pictures = ["owner/doodle", family].map(|model| {
            run(hub.serve(draw(&place, &format!("{model} --max-tokens 64")))).succeeded();
            place.pixels("x.png")
        });
        assert_eq!(pictures[0], pictures[1], "{family}");
    }
}

#[test]
fn the_token_follows_every_form_of_redirect_within_the_hub_and_none_out_of_it() {
    let place = Place::new();
    let model = place.at("model");
    let store = Server::new(move |request, _| Answer::of_store(&model, request));
    let elsewhere = store.address.clone();
    let hub = hub(&place, move |request, _, answer| {
        let (stage, rest) = request.path[1..].split_once('/').unwrap();
        let up = "../".repeat(rest.matches('/').count() + 1);
        match stage {
            "mirror" => Answer::redirect(format!("/rooted/{rest}")),
            "rooted" => Answer::redirect(format!("http://{}/absolute/{rest}", request.host())),
            "absolute" => Answer::redirect(format!("{up}relative/{rest}")),
            _ if rest.ends_with(UNET) => Answer::redirect(format!("{elsewhere}/{rest}"))
                .with("X-Repo-Commit", COMMIT)
                .with("X-Linked-Etag", answer.header("ETag"))
                .with("X-Linked-Size", answer.body.len()),
            _ => answer,
        }
    });
    let mut command = hub.serve(draw(&place, "owner/doodle"));
    command.env("HF_ENDPOINT", format!("{}/mirror/", hub.address));
    run(command).succeeded();
    assert_has_unet(&place, REPOSITORY);

    assert!(hub.requests().iter().all(|request| request.token() == Some("secret")));
    let last = format!("/relative/owner/doodle/resolve/{COMMIT}/{UNET}");
    assert!(hub.requests().iter().any(|request| request.path == last));
    let [only] = &store.requests()[..] else { panic!("the store is asked once") };
    assert!(only.gets_unet() && only.token().is_none());
}

#[cfg(unix)]
#[test]
fn the_cache_and_the_token_are_found_as_huggingface_hub_finds_them() {
    let place = Place::new();
    let hub = hub(&place, |_, _, answer| answer);
    let with = |variables: &[(&str, &str)]| {
        let mut command = hub.serve(draw(&place, "owner/doodle"));
        command.env("HOME", place.at("me")).env("DISK", place.at("disk"));
        command.env("HF_HOME", "~/hf").env_remove("HF_TOKEN").envs(variables.iter().copied());
        command
    };
    fs::create_dir_all(place.at("me/hf")).unwrap();
    // With the token, the hub says that it lacks the repository. Without, it says nothing of it.
    let is_sent = |variables: &[(&str, &str)]| {
        let mut command = hub.serve(draw(&place, "owner/none"));
        command.env_remove("HF_TOKEN").env("HOME", place.at("me")).envs(variables.iter().copied());
        run(command).stderr.contains("nor a diffusers model")
    };
    let utf16 = "\u{FEFF}secret\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    fs::write(place.at("me/key"), Vec::from_iter(utf16)).unwrap();
    assert!(is_sent(&[("HF_TOKEN", "secret\r")]));
    assert!(is_sent(&[("HUGGING_FACE_HUB_TOKEN", " secret ")]));
    assert!(is_sent(&[("HF_TOKEN_PATH", "~/key")]));
    assert!(!is_sent(&[("HF_TOKEN_PATH", "~/key"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]));

    for pipe in ["me/pipe", "me/hf/hub/models--owner--doodle/refs/main"].map(|name| place.at(name))
    {
        fs::create_dir_all(pipe.parent().unwrap()).unwrap();
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        refused(with(&[("HF_TOKEN_PATH", "~/pipe")]), &format!("{}` is a pipe", pipe.display()));
    }
    refused(with(&[("HF_HOME", "x"), ("HF_TOKEN", "“secret”")]), "characters that no token has");
    refused(with(&[("HF_HOME", "x"), ("HF_HUB_ETAG_TIMEOUT", "1m")]), "not a number of seconds");

    fs::write(place.at("me/hf/token"), "secret\r\n").unwrap();
    run(with(&[("HF_HUB_CACHE", "${DISK}/cache")])).succeeded();
    assert_has_unet(&place, "disk/cache/models--owner--doodle");
    assert!(!place.at("~").exists());
}

#[test]
fn a_revision_is_a_branch_a_tag_or_a_commit_and_is_then_known_offline() {
    let place = Place::new();
    let hub = hub(&place, |request, _, answer| match request.file() {
        Some(("refs%2Fpr%2F7" | "v1.0" | COMMIT, _)) => answer,
        _ => Answer::status(404).with("X-Error-Code", "RevisionNotFound"),
    });
    refused(hub.serve(draw(&place, "owner/doodle@v2")), "has no branch, tag or commit `v2`");
    run(hub.serve(draw(&place, &format!("owner/doodle@{COMMIT}")))).succeeded();
    assert!(!place.at(REPOSITORY).join("refs").exists());
    for revision in ["refs/pr/7", "v1.0"] {
        run(hub.serve(draw(&place, &format!("owner/doodle@{revision}")))).succeeded();
        let reference = place.at(REPOSITORY).join("refs").join(revision);
        assert_eq!(fs::read_to_string(reference).unwrap(), COMMIT);
    }
    assert_eq!(hub.unet_starts(), [0]);

    for revision in ["refs/pr/7", COMMIT] {
        run(draw(&place, &format!("owner/doodle@{revision}"))).succeeded();
    }
    for id in ["owner/doodle", "owner/doodle@refs"] {
        refused(draw(&place, id), "neither a path nor in the Hugging Face cache");
    }
}

#[test]
fn a_repository_may_have_only_variants_of_its_weights() {
    let place = Place::new();
    let shard = "diffusion_pytorch_model.bf16-00001-of-00001.safetensors";
    let index = |shard: &str| serde_json::json!({ "weight_map": { "any": shard } }).to_string();
    let at = |name: &str| place.at("model").join(name);
    fs::rename(at(UNET), at("unet").join(shard)).unwrap();
    fs::write(at(&format!("{UNET}.index.bf16.json")), index(shard)).unwrap();
    fs::write(at(&format!("{UNET}.index.json")), index("absent.safetensors")).unwrap();
    // What a file is goes by its bytes, and not by its name.
    for (from, to) in [
        ("text_encoder/model.safetensors", "text_encoder/pytorch_model.fp16.bin"),
        ("vae/diffusion_pytorch_model.safetensors", "vae/diffusion_pytorch_model.ema.safetensors"),
    ] {
        fs::rename(at(from), at(to)).unwrap();
    }
    let hub = hub(&place, |_, _, answer| answer);
    run(hub.serve(draw(&place, "owner/doodle"))).succeeded();
    let fetched = place.pixels("x.png");
    copy(&project("examples/doodle/model"), &place.at("plain"));
    run(draw(&place, "plain")).succeeded();
    assert_eq!(fetched, place.pixels("x.png"));
}
