//! Input that could take all the memory or time there is gets a refusal or a bound.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use std::{fs, thread};

use image::{Rgb, RgbImage};
use serde_json::{Value, json};

use crate::families::with_families;
use crate::support::{BINARY, Place, Ran, TRAIN, watch};

const PLAN: &str = "plan --model model --data subject --resolution 32";

/// lorakiln with 1 GiB of data, a minute of the processor, and five minutes in all. `script` runs
/// first in its shell, and `shell_words` are added to its arguments there.
fn capped_with(place: &Place, script: &str, words: &str, shell_words: &str) -> Command {
    let inner = place.lorakiln(words);
    let script = format!(
        "{script}\nulimit -d 1048576 -t 60 && exec timeout -s KILL 300 \"$@\" {shell_words}"
    );
    let mut command = Command::new("bash");
    command.args(["-c", &script, "bash", BINARY]).args(inner.get_args());
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    // Each thread's stack counts as data.
    command.env("RAYON_NUM_THREADS", "2").current_dir(place.at(""));
    command
}

fn capped(place: &Place, words: &str) -> Ran {
    watch(capped_with(place, "", words, ""), |_, _| ())
}

#[track_caller]
fn refuses(place: &Place, words: &str, file: &str, cause: &str) {
    let ran = capped(place, words);
    assert_eq!(ran.status, Some(2), "{words}: {}", ran.stderr);
    for text in [file, cause, "help: "] {
        ran.said(text);
    }
}

fn pipe_at(place: &Place, path: &str) {
    fs::remove_file(place.at(path)).ok();
    assert!(Command::new("mkfifo").arg(place.at(path)).status().unwrap().success());
}

fn joined(count: usize, part: impl Fn(usize) -> String) -> String {
    Vec::from_iter((0..count).map(part)).join(",")
}

#[test]
fn configs_that_unfold_or_nest_without_end_are_refused() {
    let place = Place::new();
    let long = "x".repeat(100_000);
    let many = |part: &str| joined(20_000, |_| part.into());
    let keys = |prefix: &str, value: &str| joined(20_000, |n| format!("\"{prefix}{n}\": {value}"));
    let native = r#""lorakiln_config_version": 1"#;
    let (too_many, too_long) = ("more than 500000 values", "more than 64 MiB of text");
    let cases = [
        ("deep.yaml", "[".repeat(1_000_000), "nested more than 128 deep"),
        ("deep.json", "[".repeat(1_000_000), "recursion limit"),
        ("deep.toml", format!("a = {}", "[".repeat(100_000)), "is not valid TOML"),
        ("dotted.toml", format!("{}a = 1", "a.".repeat(100_000)), "is not valid TOML"),
        ("lists.yaml", format!("a: &a [{}]\nb: [{}]", many("1"), many("*a")), too_many),
        ("texts.yaml", format!("a: &a {long}\nb: {{{}}}", keys("", "*a ")), too_long),
        ("number.yaml", format!("a: &a 0.{}\nb: [{}]", "1".repeat(100_000), many("*a")), "digits"),
        ("tags.yaml", format!("%TAG !a! {long}\n---\n[{}]", many("!a!b c")), "%TAG"),
        ("key.json", format!("{{\"{long}\": {{{}}}}}", keys("", "1")), too_long),
        (
            "inherited.json",
            format!(r#"{{"pictures": {{"caption": "{long}"}}, "folders": [{}]}}"#, many("{}")),
            too_long,
        ),
        (
            "dotted.json",
            format!(
                r#"{{{native}, "saving.metadata": {{{}}}, {}}}"#,
                joined(2000, |n| format!("\"{n}\": \"a\"")),
                joined(2000, |n| format!("\"saving.metadata.{n}\": \"b\"")),
            ),
            "more than 500 dotted keys",
        ),
        ("unknown.json", format!("{{{}}}", keys("key_", "false")), "more than 2000 settings"),
        (
            "name.yaml",
            format!("job: a\nconfig: {{name: {long}, process: [a: '{}']}}", many("[name]")),
            too_long,
        ),
    ];
    for (name, text, cause) in cases {
        fs::write(place.at(name), text).unwrap();
        refuses(&place, &format!("plan {name}"), name, cause);
    }
    refuses(&place, &format!("{PLAN} --set steps={}", "[".repeat(100_000)), "steps", "cannot be");

    fs::write(place.at("model/unet/config.json"), "[".repeat(1_000_000)).unwrap();
    refuses(&place, PLAN, "unet/config.json", "recursion limit");
    fs::File::create(place.at("model/unet/config.json")).unwrap().set_len(2 << 30).unwrap();
    refuses(&place, PLAN, "unet/config.json", "is larger than");
}

#[test]
fn aliases_and_long_lists_are_read() {
    let place = Place::new();
    let config = format!(
        "job: extension\nconfig:\n  name: me\n  process:\n  - type: sd_trainer\n    \
         trigger_word: &word '[name] {}'\n    model: {{name_or_path: model}}\n    \
         network: {{type: lora}}\n    \
         datasets: [&set {{folder_path: subject, default_caption: *word}}, {}]",
        "[".repeat(200),
        joined(5000, |_| "*set".into())
    );
    fs::write(place.at("run.yaml"), config).unwrap();
    let config = lorakiln::TrainConfig::open(place.at("run.yaml"), |_| ()).unwrap();
    assert_eq!(config.trigger, Some(format!("me {}", "[".repeat(200))));
    assert_eq!((config.folders.len(), &config.folders[5000].caption), (5001, &config.trigger));

    // Every subset has keys of its own, among which a typo of an unknown one is looked for.
    let subset = "[[datasets.subsets]]\nimage_dir = 'missing'\nunheard_of = false\n";
    let dataset = format!("[[datasets]]\nresolution = 32\n{}", subset.repeat(5000));
    fs::write(place.at("dataset.toml"), dataset).unwrap();
    let words = "plan --pretrained_model_name_or_path model --dataset_config dataset.toml";
    refuses(&place, words, "`missing`", "does not exist");
}

#[test]
fn a_caption_or_a_prompt_of_one_vast_word_is_cut() {
    let place = with_families();
    let letters = (0..1_000_000_u64).map(|n| char::from(b'a' + (n * n % 1_000_003 % 26) as u8));
    let word = String::from_iter(letters);
    fs::write(place.at("subject/00.txt"), &word).unwrap();
    capped(&place, &format!("{TRAIN} --steps 1")).succeeded().said("only the first 75 tokens");

    let train =
        "train --model flux --data subject --out flux.safetensors --resolution 32 --steps 1";
    capped(&place, train).succeeded();
    let sample = format!(
        "sample --model model --out a.png --steps 1 --size 32x32 --prompt {}",
        &word[..99_999]
    );
    capped(&place, &sample).succeeded().said("only the first 225 tokens");
}

#[test]
fn folders_that_link_twice_to_the_next_are_refused_but_a_few_links_are_followed() {
    let place = Place::new();
    for level in 0..30 {
        fs::create_dir_all(place.at(&format!("chain/{level}"))).unwrap();
        for name in ["a", "b"] {
            let next = if level < 29 { format!("chain/{}", level + 1) } else { "subject".into() };
            symlink(place.at(&next), place.at(&format!("chain/{level}/{name}"))).unwrap();
        }
    }
    let cause = "in more than 1000 ways";
    refuses(&place, "data chain/0", "`chain/0`", cause);
    refuses(&place, &format!("{PLAN} --masks chain/0"), "`chain/0`", cause);

    let pictures = |folder| capped(&place, &format!("data {folder}")).succeeded().events.len();
    assert_eq!(pictures("chain/28"), 4 * pictures("subject"));

    serving(&place, |root, _| {
        let form = json!({"model": "model", "data": "chain/0"}).to_string();
        let request = agent().post(format!("{root}api/pictures"));
        let mut reply = request.content_type("application/json").send(form).unwrap();
        assert!(reply.body_mut().read_to_string().unwrap().contains(cause));
    });

    symlink(place.at("chain/0"), place.at("model/tokenizer/more")).unwrap();
    let full = "train --model model --data subject --out tuned --full --resolution 32 --steps 1";
    refuses(&place, full, "`model`", cause);
}

#[test]
fn pipes_and_devices_are_not_taken_for_files() {
    let place = Place::new();
    pipe_at(&place, "pipe");
    symlink("/dev/zero", place.at("zero")).unwrap();
    let sample = "sample --model model --steps 1 --prompt cat";
    for (file, cause) in [("pipe", "is a pipe"), ("zero", "is a device")] {
        for words in [
            "plan --data subject --model",
            "inspect",
            "train --model model --data subject --out",
            "train --model model --data subject --full --out",
            &format!("{TRAIN} --vae"),
            "train --model model --data subject --out a.safetensors --from-lora",
            &format!("{sample} --out"),
            &format!("{sample} --out a.png --lora"),
        ] {
            refuses(&place, &format!("{words} {file}"), &format!("`{file}`"), cause);
        }
    }
    for name in
        ["lora.state", "lora.journal", "lora.lock", "lora.lorakiln.toml", "lora.report.html"]
    {
        pipe_at(&place, name);
        refuses(&place, &format!("{TRAIN} --steps 1"), name, "is a pipe");
        fs::remove_file(place.at(name)).unwrap();
    }
    refuses(&place, "plan zero", "`zero`", "is a device");
    refuses(&place, &format!("{PLAN} --set pictures.metadata=zero"), "`zero`", "is a device");
    refuses(&place, "plan pipe", "`pipe`", "is a pipe that nothing writes to");

    for file in ["subject/00.txt", "model/unet/config.json", "model/tokenizer/merges.txt"] {
        let place = Place::new();
        pipe_at(&place, file);
        refuses(&place, &format!("{TRAIN} --steps 1"), file, "is a pipe");
    }
    fs::create_dir(place.at("masks")).unwrap();
    pipe_at(&place, "masks/00.png");
    let ran = capped(&place, &format!("{TRAIN} --steps 1 --masks masks"));
    ran.succeeded().said("`masks/00.png`, that is not a plain file");
}

#[test]
fn configs_prompts_and_metadata_may_be_piped() {
    let place = Place::new();
    let config = "lorakiln_config_version = 1\nmodel = 'model'\ndata = 'subject'\nresolution = 32";
    fs::write(place.at("run.toml"), config).unwrap();
    let dataset = "[[datasets]]\nresolution = 32\n[[datasets.subsets]]\nimage_dir = 'subject'";
    fs::write(place.at("dataset.toml"), dataset).unwrap();
    pipe_at(&place, "pipe");
    for (script, words, shell_words) in [
        ("", "plan", "<(cat run.toml)"),
        ("", "plan", "/dev/stdin < <(cat run.toml)"),
        ("timeout 300 cp run.toml pipe >/dev/null &", "plan pipe", ""),
        ("", "plan --pretrained_model_name_or_path model", "--dataset_config <(cat dataset.toml)"),
        ("", "plan run.toml", "--sample-prompts <(echo a cat)"),
        ("", "plan run.toml", r#"--set pictures.metadata=<(echo '{"00.png": {"text": "a"}}')"#),
    ] {
        watch(capped_with(&place, script, words, shell_words), |_, _| ()).succeeded();
    }
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into()
}

/// Gives `visit` the address of a capped server, and a way to ask for its peak of memory in MiB.
fn serving(place: &Place, visit: impl FnOnce(&str, &dyn Fn() -> u64)) {
    let mut command = capped_with(place, "", "serve --port 0", "");
    command.env_remove("LORAKILN_TOKEN").stdout(Stdio::piped()).stderr(Stdio::null());
    let mut watchdog = command.spawn().unwrap();
    let line = BufReader::new(watchdog.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let id = watchdog.id();
    let server = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
    let peak = || {
        let status = fs::read_to_string(format!("/proc/{}/status", server.trim())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
    };
    visit(serde_json::from_str::<Value>(&line).unwrap()["url"].as_str().unwrap(), &peak);
    Command::new("bash").args(["-c", &format!("kill {id}")]).status().unwrap();
    watchdog.wait().unwrap();
}

/// A JPEG of 24 megapixels, which take 69 MiB.
fn add_photograph(place: &Place) {
    fs::create_dir(place.at("photos")).unwrap();
    RgbImage::from_pixel(6000, 4000, Rgb([200, 90, 30])).save(place.at("photos/a.jpg")).unwrap();
}

#[test]
fn large_photographs_take_a_bounded_share_of_memory() {
    let place = Place::new();
    add_photograph(&place);
    serving(&place, |root, peak| {
        let route = format!("{root}api/thumbnail?path=photos/a.jpg&scaled=48x32&bucket=32x32");
        thread::scope(|scope| {
            for _ in 0..12 {
                scope.spawn(|| assert_eq!(agent().get(&route).call().unwrap().status(), 200));
            }
        });
        assert!(peak() < 400, "{} MiB", peak());
    });

    let train = "train --model model --data photos --out a.safetensors --resolution 32 --steps 1";
    capped(&place, &format!("{train} --ram 400MiB")).succeeded();
    refuses(&place, &format!("{train} --ram 100MiB --seed 1"), "host memory", "needs at least");
}

#[test]
fn listing_gpus_without_a_desktop_prints_no_errors() {
    let place = Place::new();
    let mut command = place.command(BINARY, "devices");
    // Wayland is asked only if a driver can show pictures through it, as the system's own can.
    for name in ["XDG_RUNTIME_DIR", "WAYLAND_DISPLAY", "VK_DRIVER_FILES", "NODEVICE_SELECT"] {
        command.env_remove(name);
    }
    let ran = watch(command, |_, _| ()).succeeded();
    assert!(!ran.stderr.contains("XDG_RUNTIME_DIR"), "{}", ran.stderr);
}
