//! Reads which networks kohya trains, and at what rates.

use super::network::{Module, Run, argument};
use crate::config::foreign::settings::Settings;
use crate::config::{AdapterKind, TrainConfig};

const STOP_TEXT: &str = "stop_text_encoder_training";
/// What the GUI's share of the run is called, where it cannot be turned into steps.
pub const STOP_TEXT_SHARE: &str = "stop_text_encoder_training_pct";

pub fn read(settings: &mut Settings, config: &mut TrainConfig, module: Module, run: Run) {
    let default_rate = of_network(settings, config);
    let adapter = &mut config.adapter;
    // Of the other modules, FLUX's gives its second rate to T5, and the rest take only one.
    let has_two_rates =
        matches!(module, Module::Additional(_) | Module::Unnamed) && !run.family.is_flow();
    if adapter.second_text_learning_rate.take_if(|_| !has_two_rates).is_some()
        && !run.family.is_flow()
    {
        settings.remark("as in kohya, both text encoders have the first of `text_encoder_lr`");
    }

    if run.is_full && module == Module::Unnamed {
        of_fine_tune(settings, config, run, default_rate);
    }
    if !run.family.has_clip() {
        let adapter = &mut config.adapter;
        (adapter.text_learning_rate, adapter.second_text_learning_rate) = (None, None);
        if std::mem::take(&mut adapter.text_only) {
            settings.refuse_as("network_train_text_encoder_only", "a LoRA of this text encoder");
        }
    }
    stop_text(settings, config, run.is_full);
}

/// The rates of `train_network.py`. Returns `learning_rate`.
pub fn of_network(settings: &mut Settings, config: &mut TrainConfig) -> f32 {
    let default_rate = settings.number("learning_rate").unwrap_or(2e-6);
    let text_rates = settings.numbers("text_encoder_lr");
    let denoiser_rate = settings.number("unet_lr").unwrap_or(default_rate);
    let text_rate = text_rates.first().copied().unwrap_or(default_rate);

    let adapter = &mut config.adapter;
    adapter.text_only = settings.is_on("network_train_text_encoder_only") || denoiser_rate == 0.0;
    let trains_text = !settings.is_on("network_train_unet_only") && text_rate != 0.0;
    adapter.text_learning_rate = trains_text.then_some(text_rate);
    adapter.second_text_learning_rate =
        text_rates.get(1).copied().filter(|rate| *rate != text_rate && trains_text);
    config.learning_rate = if adapter.text_only { text_rate } else { denoiser_rate };
    default_rate
}

/// `train_db.py` always trains the text encoder, and the other scripts only if they are told to.
fn of_fine_tune(settings: &mut Settings, config: &mut TrainConfig, run: Run, default_rate: f32) {
    let may_be_dreambooth =
        !run.family.is_flow() && !run.is_sdxl && config.pictures.metadata.is_none();
    let is_wanted = settings.boolean("train_text_encoder");
    let adapter = &mut config.adapter;
    let usual_rate = adapter.text_learning_rate;
    let is_given = usual_rate.is_some_and(|rate| rate != default_rate) || adapter.text_only;
    if !is_wanted.unwrap_or(may_be_dreambooth || is_given) {
        adapter.text_learning_rate = None;
        adapter.second_text_learning_rate = None;
        return;
    }

    let first = settings.number(if run.is_sdxl { "learning_rate_te1" } else { "learning_rate_te" });
    if first.is_none() && is_wanted.is_none() && usual_rate.is_some() && !is_given {
        settings.remark(
            "the text encoder is trained, as in train_db.py; --train_text_encoder false leaves it out",
        );
    }
    adapter.text_learning_rate = first.or(usual_rate).filter(|rate| *rate != 0.0);
    if run.is_sdxl {
        let second = settings.number("learning_rate_te2").or(usual_rate).unwrap_or(0.0);
        match adapter.text_learning_rate {
            Some(first) => adapter.second_text_learning_rate = (second != first).then_some(second),
            None if second == 0.0 => {}
            None => settings.refuse_as("learning_rate_te1", "`learning_rate_te1` = 0 alone"),
        }
    }
}

fn stop_text(settings: &mut Settings, config: &mut TrainConfig, is_full: bool) {
    if !is_full {
        if settings.is_set(STOP_TEXT) || settings.is_set(STOP_TEXT_SHARE) {
            settings.remark(format!("`{STOP_TEXT}` is ignored for a LoRA, as in kohya"));
        }
        settings.take(STOP_TEXT_SHARE);
        settings.take(STOP_TEXT);
        return;
    }

    settings.refuse(STOP_TEXT_SHARE);
    let adapter = &mut config.adapter;
    if adapter.text_learning_rate.is_none() || adapter.text_only {
        return settings.skip(STOP_TEXT);
    }
    config.schedule.stop_text = settings.number(STOP_TEXT).map(|steps| steps as usize);
    // A negative number is how kohya leaves the text encoder out.
    if config.schedule.stop_text.take_if(|steps| *steps == 0).is_some() {
        adapter.text_learning_rate = None;
        adapter.second_text_learning_rate = None;
    }
}

pub fn lora_plus(settings: &mut Settings, config: &mut TrainConfig, module: Module) {
    let names = ["loraplus_lr_ratio", "loraplus_unet_lr_ratio", "loraplus_text_encoder_lr_ratio"];
    let keys = names.map(argument);
    if let Module::Additional(_) = module {
        // They boost other matrices than lorakiln does.
        return settings.refuse(&keys.join(" "));
    }

    let [both, denoiser, text] = keys.map(|key| settings.nonzero_number(&key));
    if config.adapter.kind != AdapterKind::Lora {
        if both.or(denoiser).or(text).is_some() {
            settings.remark("LoRA+ is left out, as LyCORIS has it for neither LoHa nor LoKr");
        }
        return;
    }
    config.optimizer.lora_plus = denoiser.or(both).filter(|_| !config.adapter.text_only);
    config.optimizer.text_lora_plus = text.or(both).filter(|_| config.adapter.trains_text());
}
