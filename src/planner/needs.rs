//! The kinds of matmul that some models launch, which the self-check must cover.

use lorakiln_shaders::FastPath;
use lorakiln_shaders::check::Needs;

use crate::autograd::{Storage, Types, WeightSource};
use crate::models::Model;

/// For models that run in these types, on the weights of these sources.
pub fn needs<'a>(
    models: impl IntoIterator<Item = (&'a Model, &'a dyn WeightSource, Types)>,
    paths: &[FastPath],
) -> Vec<Needs> {
    let mut all: Vec<Needs> = Vec::new();
    for (model, source, types) in models {
        let dtype = types.activations;
        for weight in model.weights().filter(|weight| !weight.form.is_flat()) {
            let (weights, format) = match source.storage(weight, types) {
                Storage::Plain(weights) => (weights, None),
                Storage::Packed { format, .. } => (dtype, Some(format)),
            };
            let alike =
                all.iter().position(|needs| (needs.dtype, needs.weights) == (dtype, weights));
            let needs = match alike {
                Some(index) => &mut all[index],
                None => all.push_mut(Needs {
                    dtype,
                    weights,
                    formats: Vec::new(),
                    paths: paths.to_vec(),
                }),
            };
            include(&mut needs.formats, format);
        }
    }
    all
}

/// Adds to a sorted list what it lacks.
fn include<T: Ord>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if let Err(place) = list.binary_search(&item) {
            list.insert(place, item);
        }
    }
}
