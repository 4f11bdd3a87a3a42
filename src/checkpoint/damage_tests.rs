//! Damaged checkpoints and LoRAs, through all that opening them does.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::{Checkpoint, lora};
use crate::containers::TensorFile;
use crate::error::Result;
use crate::testing::{damaged, largest_allocation, seeded, write_tiny};

/// Damage to a comment or to a tensor's values cannot be known. A file that has lost bytes must be.
fn survives(file: &Path, within: usize, must_be_whole: bool, open: impl Fn() -> Result) {
    let whole = fs::read(file).unwrap();
    open().unwrap();
    let result = TestRunner::new(seeded(150)).run(&damaged(whole.clone(), within), |bytes| {
        fs::write(file, &bytes).unwrap();
        let (result, largest) = largest_allocation(&open);
        prop_assert!(largest < 16 << 20, "{largest} bytes at once");
        prop_assert!(result.is_err() || !must_be_whole || bytes.len() + 8 > whole.len());
        Ok(())
    });
    fs::write(file, whole).unwrap();
    // The failing input would be megabytes of numbers.
    result.unwrap_or_else(|error| panic!("{}: {:.300}", file.display(), error.to_string()));
}

fn header(file: &Path) -> usize {
    8 + u64::from_le_bytes(*fs::read(file).unwrap().first_chunk().unwrap()) as usize
}

#[test]
fn no_damage_causes_a_panic_or_a_huge_allocation() {
    let folder = tempfile::tempdir().unwrap();
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let copy = |from: &str, to: &str| {
        for entry in walkdir::WalkDir::new(project.join(from))
            .into_iter()
            .map(Result::unwrap)
            .filter(|entry| entry.file_type().is_file())
        {
            let target =
                folder.path().join(to).join(entry.path().strip_prefix(project.join(from)).unwrap());
            fs::create_dir_all(target.parent().unwrap())
                .and_then(|()| fs::copy(entry.path(), target))
                .unwrap();
        }
    };
    for (from, to) in [
        ("tests/fixtures/families", ""),
        ("tests/fixtures/containers", ""),
        ("examples/doodle/model/vae", "sdxl/vae"),
        ("examples/doodle/model/vae", "flux/vae"),
    ] {
        copy(from, to);
    }
    let at = |name: &str| folder.path().join(name);
    let open = |path: &Path| Checkpoint::open(path, &Default::default(), &|_| ());
    write_tiny(&at("tiny.safetensors"), |_| ());
    survives(&at("tiny.safetensors"), header(&at("tiny.safetensors")), true, || {
        open(&at("tiny.safetensors")).map(drop)
    });
    for config in [
        "sdxl/unet/config.json",
        "sdxl/vae/config.json",
        "sdxl/text_encoder_2/config.json",
        "sdxl/scheduler/scheduler_config.json",
        "flux/transformer/config.json",
        "flux/text_encoder_2/config.json",
    ] {
        survives(&at(config), usize::MAX, false, || open(&at(&config[..4])).map(drop));
    }

    let sdxl = open(&at("sdxl")).unwrap();
    let file = at("sdxl/lora.safetensors");
    survives(&file, header(&file), true, || lora::read(&file, &sdxl).map(drop));
    for file in ["packed.gguf", "lightning.ckpt", "fp8.safetensors"].map(at) {
        let read_all = |tensors: TensorFile| {
            tensors
                .keys()
                .filter_map(|key| tensors.get(key).ok())
                .for_each(|tensor| drop(tensor.values()))
        };
        survives(&file, 2000, false, || TensorFile::open(&file).map(read_all));
    }
}
