//! One file or one network of a repository.

use super::*;

#[test]
fn a_part_may_be_a_whole_models_or_one_file_and_nothing_else_is_fetched() {
    let place = Place::new();
    let hub = hub(&place, |_, _, answer| answer);
    run(draw(&place, "model")).succeeded();
    let expected = place.pixels("x.png");

    for vae in ["owner/doodle", "owner/doodle/vae/diffusion_pytorch_model.safetensors"] {
        let flags = format!("model --vae {vae}");
        refused(draw(&place, &flags), "neither a path nor in the Hugging Face cache");
        run(hub.serve(draw(&place, &flags))).succeeded();
        // From now on the cache has it.
        run(draw(&place, &flags)).succeeded();
        assert_eq!(place.pixels("x.png"), expected);
        fs::remove_dir_all(place.at("hf")).unwrap();
    }
    assert!(hub.unet_starts().is_empty());
    refused(
        hub.serve(draw(&place, "owner/doodle/none.safetensors")),
        "nor a repository with `none.safetensors`",
    );
}
