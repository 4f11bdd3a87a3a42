//! The optimizers that step on the host, and the limits and rates of a run's parts.

use crate::support::*;

const LORA: &str = "train --model model --data subject --resolution 32 --rank 2 --schedule constant \
    --set saving.precision=f32";
const FULL: &str = "train --full --train-text --model model --data subject --resolution 32 \
    --schedule constant --set saving.precision=f32";

#[test]
fn each_host_optimizer_goes_on_from_its_state_as_if_it_had_never_stopped() {
    let place = Place::new();
    for kind in ["adamw-schedule-free", "prodigy-schedule-free", "came", "dadapt-adam"] {
        let train = |name: &str, steps: usize| {
            let flags = format!("--optimizer {kind} --lr 0.01 --steps {steps}");
            place.run(&format!("{LORA} {flags} --out {name}-{kind}.safetensors")).succeeded()
        };
        train("whole", 3);
        train("halves", 2);
        assert_eq!(train("halves", 3).steps(), [3], "{kind}");
        let [whole, halves] =
            ["whole", "halves"].map(|name| place.changes(&format!("{name}-{kind}.safetensors")));
        assert!(norm(&whole) > 0.0 && whole == halves, "{kind}");
    }
}

/// With a `beta1` near 0, the gradient is taken at the latest weights, which are far from the mean.
#[test]
fn a_schedule_free_run_saves_its_average_and_so_does_its_state() {
    let place = Place::new();
    let flags = "--optimizer adamw-schedule-free --set optimizer.beta1=0.1 --lr 0.01";
    place.run(&format!("{LORA} {flags} --steps 2 --out free.safetensors")).succeeded();
    let saved = read(&place.at("free.safetensors"));
    let matrices = saved.iter().filter(|(key, _)| key.contains("lora_up"));
    let ups = Vec::from_iter(matrices.flat_map(|(_, (_, values))| values.clone()));
    // The longest steps are 1 and √2 times the rate. They end at 0.01 and at 0.0241.
    let furthest = ups.iter().fold(0.0, |most, value| value.abs().max(most));
    assert!((0.0168..0.0171).contains(&furthest), "{furthest}");

    let still = LORA.replace("--rank 2", "--from-lora free.state --lr 1e-30 --steps 1");
    place.run(&format!("{still} --out again.safetensors")).succeeded();
    let [free, again] = ["free", "again"].map(|name| place.changes(&format!("{name}.safetensors")));
    assert!(distance(&again, &free) < 1e-6);
}

#[test]
fn a_run_whose_first_steps_are_damped_is_not_taken_for_one_that_cannot_move() {
    let flags =
        "--optimizer prodigy-schedule-free --set optimizer.prodigy_plus.use_bias_correction=true";
    let place = Place::new();
    let ran = place.run(&format!("{LORA} {flags} --steps 8 --out lora.safetensors")).succeeded();
    assert_eq!(ran.steps().len(), 8);
}

#[test]
fn no_module_outgrows_the_limit_on_its_norm() {
    let place = Place::new();
    let norms = |name: &str, flags: &str| {
        let out = format!("{name}.safetensors");
        place.run(&format!("{LORA} --lr 0.01 --steps 2 --out {out} {flags}")).succeeded();
        let (lora, changes) = (read(&place.at(&out)), place.changes(&out));
        let mut rest = &changes[..];
        let downs = lora.iter().filter(|(key, _)| key.contains("lora_down"));
        let own_norm = |(key, (shape, _)): (&String, &(Vec<usize>, _))| {
            let outputs = lora[&key.replace("lora_down", "lora_up")].0[0];
            norm(rest.split_off(..outputs * shape[1]).unwrap())
        };
        let mut norms = Vec::from_iter(downs.map(own_norm));
        norms.sort_by(f32::total_cmp);
        norms
    };
    let free = norms("free", "");
    let limit = free[free.len() / 2];
    let held = norms("held", &format!("--set optimizer.max_weight_norm={limit}"));
    assert!(free[free.len() - 1] > 1.2 * limit && held[0] < 0.95 * limit, "{free:?}");
    assert!((held[held.len() - 1] / limit - 1.0).abs() < 1e-4, "{held:?}");
}

/// The down matrices have no gradient in the first step.
#[test]
fn lora_plus_multiplies_the_first_steps_change() {
    let place = Place::new();
    let train = |name: &str, flags: &str| {
        let ran = place.run(&format!("{LORA} --steps 1 --out {name} {flags}")).succeeded();
        (norm(&place.changes(name)), ran.of("step")[0]["learning_rate"].clone())
    };
    let plain = train("plain.safetensors", "");
    let plus = train("plus.safetensors", "--set optimizer.lora_plus=16");
    assert!((plus.0 / plain.0 - 16.0).abs() < 1e-3 && plus.1 == plain.1);
}

#[test]
fn a_full_fine_tunes_text_encoder_stays_as_it_was_at_its_last_step() {
    let place = Place::new();
    let flags = "--optimizer came --set schedule.stop_text=1 --steps 2 --save-every 1";
    place.run(&format!("{FULL} {flags} --out tuned")).succeeded();
    let weights = |part: &str| {
        ["model", "tuned-step00000001", "tuned"].map(|model| read(&place.at(model).join(part)))
    };
    let [base, stopped, last] = weights("text_encoder/model.safetensors");
    assert!(base != stopped && stopped == last);
    let [_, stopped, last] = weights("unet/diffusion_pytorch_model.safetensors");
    assert!(stopped != last);
}
