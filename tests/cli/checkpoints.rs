//! A model with leftovers and rare types, through `inspect` and a full fine-tune.

use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::support::*;

#[test]
fn a_variant_with_doubles_and_a_leftover_lora_is_inspected_and_tuned_as_a_model() {
    let place = Place::new();
    let plain = "unet/diffusion_pytorch_model.safetensors";
    let clean = read(&place.at("model").join(plain));
    let mut tensors = Vec::new();
    for (key, (shape, values)) in &clean {
        let bytes = Vec::from_iter(values.iter().flat_map(|value| f64::from(*value).to_le_bytes()));
        tensors.push((key.as_str(), shape.clone(), bytes));
    }
    tensors.push(("conv_in.lora_A.weight", vec![1, 1], vec![0; 8]));
    let views = tensors.iter().map(|(key, shape, bytes)| {
        (key, TensorView::new(Dtype::F64, shape.clone(), bytes).unwrap())
    });
    copy(&place.at("model"), &place.at("odd"));
    fs::remove_file(place.at("odd").join(plain)).unwrap();
    let variant = place.at("odd/unet/diffusion_pytorch_model.fp64.safetensors");
    fs::write(variant, safetensors::serialize(views, None).unwrap()).unwrap();

    let inspected = place.run("inspect odd").succeeded();
    inspected.said("of a LoRA, such as `conv_in.lora_A.weight`, which are not used");
    let found = inspected.events.iter().find(|event| event["kind"] == "checkpoint").unwrap();
    assert!(found["objection"].is_null() && found["precision"]["f64"].is_u64(), "{found}");

    let tune = |model: &str, flags: &str| {
        let data = "--data subject --resolution 32 --lr 1e-3 --steps 1";
        place
            .run(&format!("train --full --model {model} --out {model}-tuned {data} {flags}"))
            .succeeded()
    };
    tune("odd", "").said("the result will leave out 1 tensors");
    tune("model", "--set saving.precision=f32");
    let [odd, model] = ["odd-tuned", "model-tuned"].map(|name| place.at(name).join(plain));
    assert!(read(&odd) == read(&model) && read(&odd) != clean);
    let bytes = fs::read(odd).unwrap();
    assert!(
        SafeTensors::deserialize(&bytes)
            .unwrap()
            .iter()
            .all(|(_, view)| view.dtype() == Dtype::F32)
    );
}
