//! Drivers that crash, kernels that are wrong, and the reports on both.

use std::process::Command;

use crate::support::*;

fn with_wrong_attention(place: &Place, when: &str, words: &str) -> Ran {
    let mut command = place.lorakiln(words);
    command.env("LORAKILN_WRONG_ATTENTION", when);
    watch(command, |_, _| ())
}

#[test]
fn a_kernel_that_is_wrong_in_f16_is_kept_out_of_training() {
    if !has("webgpu") {
        return;
    }
    let place = Place::new();
    let ran = with_wrong_attention(&place, "f16", &format!("{TRAIN} --steps 2 --device webgpu"))
        .succeeded();
    ran.said("webgpu failed its self-check: attention");
    assert_eq!(ran.of("plan").last().unwrap()["precision"], "f32");
    place.run(&format!("{} --steps 2", TRAIN.replace("lora.", "calm."))).succeeded();
    assert!(
        distance(&place.changes("lora.safetensors"), &place.changes("calm.safetensors")) < 0.02
    );
}

#[test]
fn a_device_whose_kernel_is_always_wrong_takes_no_step_and_fails_the_doctor() {
    if !has("webgpu") {
        return;
    }
    let place = Place::new();
    let ran = with_wrong_attention(
        &place,
        "always",
        &format!("{TRAIN} --steps 2 --device webgpu --precision f32"),
    );
    ran.said("error: webgpu failed its self-check");
    assert_eq!((ran.status, ran.steps()), (Some(1), vec![]));
    assert!(!place.at("lora.safetensors").exists());

    let ran = with_wrong_attention(&place, "always", "doctor --device webgpu --precision f32");
    assert_eq!(ran.status, Some(1));
    assert!(ran.events[0]["checks"][0]["failure"].as_str().unwrap().starts_with("attention"));
}

#[test]
fn the_doctor_checks_each_precision_and_names_no_folder() {
    let place = Place::new();
    let [report] = &place.run("doctor").succeeded().events[..] else { panic!("not one report") };
    let checks = report["checks"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(checks.iter().map(|check| &check["precision"])),
        ["f32", "f16", "bf16"]
    );
    assert!(checks.iter().all(|check| check["failure"].is_null()));
    for folder in [place.at(""), project("")] {
        let name = folder.components().next_back().unwrap().as_os_str().to_str().unwrap();
        assert!(!report.to_string().contains(&format!("{name}/")));
    }
}

#[test]
fn each_shell_gets_its_completions() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        let script = Command::new(BINARY).args(["completions", shell]).output().unwrap().stdout;
        assert!(String::from_utf8(script).unwrap().contains("keep-saves"), "{shell}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn drivers_that_crash_as_they_load_are_passed_over() {
    let place = Place::new();
    let source = "__attribute__((constructor)) void crash(void) { __builtin_trap(); }";
    let manifest = r#"{"file_format_version":"1.0.0","ICD":{"library_path":"./libcuda.so","api_version":"1.3.0"}}"#;
    std::fs::write(place.at("crash.c"), source)
        .and_then(|()| std::fs::write(place.at("icd.json"), manifest))
        .unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-o", "libcuda.so", "crash.c"]).current_dir(place.at(""));
    assert!(compiler.status().unwrap().success());
    let run = |words: &str| {
        let mut command = place.lorakiln(words);
        command.env("LD_LIBRARY_PATH", place.at("")).env("VK_DRIVER_FILES", place.at("icd.json"));
        watch(command, |_, _| ())
    };

    let ran = run(&format!("{TRAIN} --steps 2 --device auto")).succeeded();
    ran.said("a driver for cuda crashed");
    assert_eq!(ran.of("done")[0]["device"], "cpu");
    let listed = run("devices").succeeded();
    assert_eq!(listed.events.len(), 1);
    if has("vulkan") {
        listed.said("a driver for vulkan crashed");
    }
    let ran = run(&format!("{TRAIN} --steps 2 --device cuda"));
    ran.said("error: a driver for cuda crashed");
    assert_eq!(ran.status, Some(1));
}
