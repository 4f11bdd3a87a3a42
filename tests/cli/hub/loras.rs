//! Base LoRAs that are on the hub.

use std::fs;

use super::mock::{Answer, Server};
use super::{refused, run};
use crate::support::*;

#[test]
fn a_base_lora_is_a_repositorys_only_file_or_one_that_is_named() {
    let place = Place::new();
    let folder = place.at("published");
    let lora = project("tests/fixtures/replay/lora.safetensors");
    fs::create_dir(&folder).unwrap();
    copy(&lora, &folder.join("v1.safetensors"));
    let hub = Server::new(move |request, _| Answer::of_hub(&folder, request));
    let plan = |name: &str| {
        place.lorakiln(&format!("plan --model model --data subject --out x --base-lora {name}"))
    };
    let online = |name: &str| {
        let mut command = hub.serve(plan(name));
        command.env("HF_TOKEN", "secret");
        command
    };
    run(online("owner/doodle:0.5")).succeeded().said("fetching v1.safetensors");
    run(plan("owner/doodle")).succeeded();

    copy(&lora.with_file_name("lycoris.safetensors"), &place.at("published/v2.safetensors"));
    run(online("owner/doodle/v2.safetensors")).succeeded().said("fetching v2.safetensors");
    run(plan("owner/doodle/v2.safetensors:-1")).succeeded();
    refused(online("owner/doodle"), "holds 2 files of weights");
    refused(online("owner/doodle/v3.safetensors"), "nor a repository with `v3.safetensors`");
}
