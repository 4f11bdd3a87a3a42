//! The names that a network's weights may have in a diffusers folder. A variant is a word in them,
//! as `fp16` is in `model.fp16.safetensors`.

use std::collections::BTreeSet;

/// Whose network it is, which decides the names of its files.
#[derive(Clone, Copy)]
pub enum Library {
    Diffusers,
    Transformers,
}

/// The variants that are chosen without asking, the first before the others. The empty one is the
/// plain name.
pub const USUAL: [&str; 4] = ["", "fp16", "bf16", "fp32"];

/// The name under which diffusers saves a network.
pub fn plain_name(library: Library) -> String {
    format!("{}.safetensors", stems(library)[0].0)
}

/// The names of these variants' weights, or of the index of their shards. Pickles come last.
pub fn names(library: Library, variants: &[&str]) -> Vec<String> {
    let mut names = Vec::new();
    for (stem, extension) in stems(library) {
        for variant in variants {
            if variant.is_empty() {
                names.push(format!("{stem}.{extension}"));
                names.push(format!("{stem}.{extension}.index.json"));
            } else {
                // The first is how diffusers once named the index.
                names.push(format!("{stem}.{variant}.{extension}.index.json"));
                names.push(format!("{stem}.{extension}.index.{variant}.json"));
                names.push(format!("{stem}.{variant}.{extension}"));
            }
        }
    }
    names
}

/// The variants that these files are of, but for the usual ones.
pub fn unusual(library: Library, files: &[String]) -> Vec<&str> {
    let mut found = BTreeSet::new();
    for file in files {
        let is_shard = file.contains("-of-");
        let is_its_variant = |word: &&str| names(library, &[word]).contains(file);
        found.extend(file.split('.').filter(|_| !is_shard).find(is_its_variant));
    }
    found.into_iter().filter(|variant| !USUAL.contains(variant)).collect()
}

pub fn is_index(name: &str) -> bool {
    name.ends_with(".json")
}

/// The stem and the extension of a network's safetensors, and of its pickle.
fn stems(library: Library) -> [(&'static str, &'static str); 2] {
    let [safe, pickle] = match library {
        Library::Transformers => ["model", "pytorch_model"],
        Library::Diffusers => ["diffusion_pytorch_model"; 2],
    };
    [(safe, "safetensors"), (pickle, "bin")]
}
