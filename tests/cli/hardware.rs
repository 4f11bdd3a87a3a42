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
        &format!("{TRAIN} --steps 2 --device webgpu --precision f32 --engine native"),
    );
    ran.said("error: webgpu failed its self-check");
    assert_eq!((ran.status, ran.steps()), (Some(1), vec![]));
    assert!(!place.at("lora.safetensors").exists());

    let ran = with_wrong_attention(
        &place,
        "always",
        "doctor --device webgpu --precision f32 --engine native",
    );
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
fn plan_tells_the_time_once_the_device_has_been_measured() {
    let place = Place::new();
    let run = |words: &str| {
        let mut command = place.lorakiln(words);
        command.env("LORAKILN_CACHE", place.at("cache"));
        watch(command, |_, _| ()).succeeded()
    };
    let plan = |steps: u32| {
        run(&format!("{TRAIN} --steps {steps}").replacen("train", "plan", 1)).of("plan")[0].clone()
    };
    assert!(plan(100)["seconds"].is_null());
    run("doctor --precision f32");
    let plans = [100, 200, 300].map(plan);
    assert!(plans[0]["description"].to_string().contains(" in all, at "));
    let [short, middle, long] = plans.map(|plan| plan["seconds"].as_f64().unwrap());
    assert!(short < middle && ((long - middle) / (middle - short) - 1.0).abs() < 1e-6);
}

#[test]
fn bench_gives_each_kernels_arithmetic_and_time() {
    let rates = Place::new().run("bench --kernels --small").succeeded().events;
    let of = |kernel: &str| rates.iter().find(|rate| rate["kernel"] == kernel).unwrap();
    assert_eq!(of("matmul")["shape"], serde_json::json!([128, 128, 128]));
    assert_eq!(of("matmul")["flops"], 2.0 * 128f64.powi(3));
    assert_eq!(of("attention")["flops"], 4.0 * 128.0 * 128.0 * 40.0);
    assert!(of("attention_gradient")["seconds"].is_f64());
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
