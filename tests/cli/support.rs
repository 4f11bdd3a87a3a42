//! Running lorakiln in a folder of its own, and reading what it writes.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_lorakiln");

/// A short run of Doodle on small pictures. Add `--steps`.
pub const TRAIN: &str = "train --model model --data subject --out lora.safetensors --resolution 32 --rank 2 --lr 1e-3 --batch 2";

pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A working folder with copies of Doodle and its subject in `model` and `subject`.
pub struct Place(TempDir);

pub struct Ran {
    /// `None` if it was killed.
    pub status: Option<i32>,
    pub events: Vec<Value>,
    pub stderr: String,
}

impl Place {
    pub fn new() -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        for folder in ["model", "subject"] {
            copy(&project("examples/doodle").join(folder), &place.at(folder));
        }
        place
    }

    pub fn at(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// The names in a folder, in order.
    pub fn names(&self, folder: &str) -> Vec<String> {
        let files = fs::read_dir(self.at(folder)).unwrap();
        let mut names =
            Vec::from_iter(files.map(|file| file.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }

    /// Each file under a folder, by its path there.
    pub fn contents(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let root = self.at(folder);
        let files = walkdir::WalkDir::new(&root).into_iter().map(Result::unwrap);
        let read = |file: walkdir::DirEntry| {
            let name =
                file.path().strip_prefix(&root).unwrap().to_str().unwrap().replace('\\', "/");
            (name, fs::read(file.path()).unwrap())
        };
        files.filter(|file| file.file_type().is_file()).map(read).collect()
    }

    /// `program` with `words`, split at spaces, in which `+` stands for a space.
    pub fn command(&self, program: impl AsRef<Path>, words: &str) -> Command {
        let mut command = self.program(program);
        command.args(words.split_whitespace().map(|word| word.replace('+', " "))).arg("--json");
        command
    }

    /// `program` in this folder. The cache is shared between tests, and the hub is out of reach.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.0.path());
        command.env("LORAKILN_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
        command
            .env("HF_HOME", self.at("hf"))
            .env("HF_HUB_OFFLINE", "1")
            .env_remove("HF_HUB_CACHE")
            .env_remove("HF_TOKEN");
        command.env("RUST_BACKTRACE", "0");
        command
    }

    /// Runs lorakiln on the CPU, unless `words` name a device.
    pub fn lorakiln(&self, words: &str) -> Command {
        self.command(
            BINARY,
            &format!("{words} {}", if words.contains("--device") { "" } else { "--device cpu" }),
        )
    }

    pub fn run(&self, words: &str) -> Ran {
        watch(self.lorakiln(words), |_, _| ())
    }

    /// A picture without its text, which names the files that it was drawn with.
    pub fn pixels(&self, name: &str) -> Vec<u8> {
        image::open(self.at(name)).unwrap().into_bytes()
    }

    /// What the LoRA `name` adds to each weight.
    pub fn changes(&self, name: &str) -> Vec<f32> {
        let lora = read(&self.at(name));
        let product = |(key, (shape, down)): (&String, &(Vec<usize>, Vec<f32>))| -> Vec<f32> {
            let (rank, inputs) = (shape[0], shape[1]);
            let row = |up: &[f32]| {
                (0..inputs)
                    .map(|i| (0..rank).map(|r| up[r] * down[r * inputs + i]).sum())
                    .collect::<Vec<f32>>()
            };
            lora[&key.replace("lora_down", "lora_up")].1.chunks(rank).flat_map(row).collect()
        };
        lora.iter().filter(|(key, _)| key.contains("lora_down")).flat_map(product).collect()
    }
}

/// How far the LoRA or the fine-tuned Doodle `name` is from `expected`, as a share of what that learned.
#[cfg(target_os = "linux")]
pub fn gap(place: &Place, name: &str, expected: &str) -> f32 {
    let weights = |model: &str| {
        let tensors = read(&place.at(model).join("unet/diffusion_pytorch_model.safetensors"));
        Vec::from_iter(tensors.into_values().flat_map(|(_, values)| values))
    };
    let learned = |name: &str| match place.at(name).is_dir() {
        true => {
            weights(name).iter().zip(weights("model")).map(|(now, first)| now - first).collect()
        }
        false => place.changes(name),
    };
    distance(&learned(name), &learned(expected))
}

/// Runs a command to its end, and shows each event to `react` as it comes.
pub fn watch(mut command: Command, mut react: impl FnMut(&Value, &mut Child)) -> Ran {
    let is_launched = command.get_program() == "mpirun.mpich";
    let errors = tempfile::NamedTempFile::new().unwrap();
    let mut child =
        command.stdout(Stdio::piped()).stderr(errors.reopen().unwrap()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    // MPICH's launcher reports a rank's death on stdout.
    let mut of_launcher = String::new();
    let is_event = |line: &String| {
        let is_event = !is_launched || line.starts_with('{');
        of_launcher += if is_event { "" } else { line };
        is_event
    };
    let events = lines
        .map(Result::unwrap)
        .filter(is_event)
        .map(|line| serde_json::from_str(&line).unwrap())
        .inspect(|event| react(event, &mut child))
        .collect();
    Ran {
        status: child.wait().unwrap().code(),
        events,
        stderr: fs::read_to_string(errors.path()).unwrap().replace(std::path::MAIN_SEPARATOR, "/")
            + &of_launcher,
    }
}

impl Ran {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    pub fn of(&self, kind: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["event"] == kind).collect()
    }

    pub fn steps(&self) -> Vec<u64> {
        self.of("step").iter().map(|event| event["step"].as_u64().unwrap()).collect()
    }

    #[track_caller]
    pub fn said(&self, text: &str) {
        assert!(self.stderr.contains(text), "no `{text}` in:\n{}", self.stderr);
    }
}

/// Each device's pictures in a plan.
#[cfg(target_os = "linux")]
pub fn shares(plan: &Value) -> Vec<u64> {
    plan["replicas"]
        .as_array()
        .unwrap()
        .iter()
        .map(|replica| replica["share"].as_u64().unwrap())
        .collect()
}

#[cfg(target_os = "linux")]
pub fn is_step(event: &Value, step: u64) -> bool {
    event["event"] == "step" && event["step"] == step
}

/// Whether lorakiln sees `device`. Its absence is announced, or fails the test.
pub fn has(device: &str) -> bool {
    static LISTED: LazyLock<Vec<Value>> =
        LazyLock::new(|| Place::new().run("devices").succeeded().events);
    let found = LISTED.iter().any(|listing| listing["device"] == device);
    if !found {
        not_tested(&format!("no {device} adapter"));
    }
    found
}

pub fn not_tested(why: &str) {
    assert!(
        std::env::var_os("LORAKILN_REQUIRE_GPU").is_none(),
        "{why}, and LORAKILN_REQUIRE_GPU is set"
    );
    // Written past the test harness, which would swallow it.
    let warning = format!("\n*** NOT TESTED ON A GPU: {why}. Run scripts/test. ***\n");
    std::io::stderr().write_all(warning.as_bytes()).unwrap();
}

pub fn read(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let values = |view: &safetensors::tensor::TensorView| match view.dtype() {
        Dtype::F16 => view
            .data()
            .as_chunks()
            .0
            .iter()
            .map(|bytes| half::f16::from_le_bytes(*bytes).to_f32())
            .collect(),
        _ => view.data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(),
    };
    SafeTensors::deserialize(&bytes)
        .unwrap()
        .iter()
        .map(|(key, view)| (key.into(), (view.shape().into(), values(&view))))
        .collect()
}

/// Writes tensors in f32.
pub fn write(path: &Path, tensors: &Tensors) {
    let views = tensors.iter().map(|(key, (shape, values))| {
        (
            key,
            safetensors::tensor::TensorView::new(
                Dtype::F32,
                shape.clone(),
                bytemuck::cast_slice(values),
            )
            .unwrap(),
        )
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

pub fn metadata(path: &Path) -> HashMap<String, String> {
    SafeTensors::read_metadata(&fs::read(path).unwrap()).unwrap().1.metadata().clone().unwrap()
}

pub fn edit(path: &Path, from: &str, to: &str) {
    let text = fs::read_to_string(path).unwrap();
    assert!(text.contains(from));
    fs::write(path, text.replace(from, to)).unwrap();
}

pub fn norm(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum::<f32>().sqrt()
}

/// |a − b| ÷ |b|
pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    norm(&a.iter().zip(b).map(|(a, b)| a - b).collect::<Vec<_>>()) / norm(b)
}

pub fn copy(from: &Path, to: &Path) {
    if from.is_file() {
        return fs::write(to, fs::read(from).unwrap()).unwrap();
    }
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        copy(&entry.path(), &to.join(entry.file_name()));
    }
}
