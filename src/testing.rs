//! What the library's own tests share: a tiny model, and a GPU if there is one.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use lorakiln_shaders::DType;
use proptest::test_runner::{Config, RngSeed};

use crate::device::{self, Adapter};
use crate::layers::Form;
use crate::models::{Architecture, ClipConfig, Models, Part, UnetConfig, VaeConfig};
use crate::weights::{Entry, original_names, serialize};
use crate::{files, random};

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(11),
        max_shrink_iters: 0,
        failure_persistence: None,
        ..Config::default()
    }
}

/// About the least that a single file can describe, as it has 32 groups and 8 heads.
pub fn tiny() -> Architecture {
    let attends = vec![[true; 2], [false; 2]];
    Architecture {
        clip: ClipConfig { width: 8, inner_width: 12, heads: 1, layers: 1, ..ClipConfig::large() },
        vae: VaeConfig { widths: vec![32, 32, 64], resnets: 1, ..VaeConfig::sd1() },
        unet: UnetConfig {
            widths: vec![64, 64],
            heads: vec![8; 2],
            attends,
            resnets: 1,
            context: 8,
            ..UnetConfig::sd1()
        },
        ..Architecture::sd1()
    }
}

/// Writes [`tiny`] with random weights as a single file, after `change` has seen its entries.
pub fn write_tiny(path: &Path, change: impl FnOnce(&mut Vec<(String, Vec<usize>)>)) {
    let (architecture, models) = (tiny(), Models::new(&tiny()));
    let tables = architecture.clip.embeddings();
    let weights = models
        .all()
        .into_iter()
        .flat_map(|model| model.weights().map(|weight| (model.part, weight)));
    let mut listing: Vec<_> = weights
        .chain(tables.iter().map(|table| (Part::Text, table)))
        .map(|(part, weight)| {
            // Published files hold the VAE's attention as convolutions.
            let as_kernel = part == Part::Vae
                && matches!(weight.form, Form::Matrix { as_convolution: false, .. });
            let shape =
                [weight.form.file_shape(), if as_kernel { vec![1, 1] } else { vec![] }].concat();
            (original_names(&architecture, part, &weight.name).remove(0), shape)
        })
        .collect();
    change(&mut listing);
    let entry = |(key, shape): (String, Vec<usize>)| {
        let spread = (3.0 / shape.iter().skip(1).product::<usize>() as f32).sqrt();
        let values =
            random::uniform(&mut random::generator(0, &key, &[]), shape.iter().product(), spread);
        Entry::new(key, DType::F16, &shape, &values)
    };
    files::write(
        path,
        &serialize(&listing.into_iter().map(entry).collect::<Vec<_>>(), HashMap::new()),
    )
    .unwrap();
}

/// The first WGSL adapter, software or not. Its absence is announced, or fails the test.
pub fn gpu() -> Option<Adapter> {
    let found = device::candidates(Some("webgpu".parse().unwrap()))
        .ok()
        .and_then(|(mut gpus, _)| gpus.pop());
    if found.is_none() {
        assert!(
            std::env::var_os("LORAKILN_REQUIRE_GPU").is_none(),
            "no GPU adapter, and LORAKILN_REQUIRE_GPU is set"
        );
        // Written past the test harness, which would swallow it.
        writeln!(
            std::io::stderr(),
            "\n*** NO GPU ADAPTER: PLANS WERE NOT TESTED ON ONE. Run scripts/test. ***\n"
        )
        .unwrap();
    }
    found
}

/// |a − b| ÷ |b|
pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    let squares: f32 = a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / b.iter().map(|b| b * b).sum::<f32>()).sqrt()
}
