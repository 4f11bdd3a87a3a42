//! ai-toolkit's `model`: its `arch`, its files, and the parts that ai-toolkit would fetch for it.

use std::path::{Path, PathBuf};

use crate::config::foreign::family::Family;
use crate::config::foreign::settings::Settings;
use crate::config::parts::remote_depth;
use crate::config::{BaseLora, Prediction, Quantize, TrainConfig, word};

const ARCHS: [(&str, Family); 7] = [
    ("flux_kontext", Family::Kontext),
    ("chroma", Family::Chroma),
    ("zimage", Family::ZImage),
    ("flux2_klein_4b", Family::Klein4b),
    ("flux2_klein_9b", Family::Klein9b),
    ("krea2", Family::Krea2),
    ("anima", Family::Anima),
];
/// The others that lorakiln has. A job for one of these may also name none.
const EARLY_ARCHS: [&str; 9] = ["", "sd1", "sd15", "sd2", "sdxl", "ssd", "vega", "flux", "flex1"];
/// What only changes samples or editing, or what the model's own files tell.
const NEEDLESS_KWARGS: &str = "model_kwargs.schedule_* model_kwargs.mmdit_config.* kv_cache
    control_image_max_pixels vlm_max_pixels";
const MAX_TOKENS: usize = 512;

pub fn family(settings: &mut Settings) -> Family {
    let tagged = settings.peek("model.arch");
    let arch = tagged.split(':').next().unwrap_or_default();
    if let Some((_, family)) = ARCHS.iter().find(|(name, _)| *name == arch) {
        settings.take("model.arch");
        return *family;
    }
    if !EARLY_ARCHS.contains(&arch) {
        settings.remark(format!("`arch` is `{arch}`, a model that lorakiln cannot train"));
    }
    let is_flux = settings.is_set("model.is_flux")
        || arch.starts_with("flux")
        || settings.peek("train.noise_scheduler") == "flowmatch";
    if is_flux { Family::Flux } else { Family::StableDiffusion }
}

pub fn read(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    config.model = settings.path("model.name_or_path").unwrap_or_default();
    let options = &mut config.model_options;
    options.vae = settings.path("model.vae_path");
    let unflagged = settings.is_set("model.is_v2").then_some(Prediction::Epsilon);
    options.prediction = settings.is_on("model.is_v_pred").then_some(Prediction::V).or(unflagged);
    if settings.is_on("model.quantize") {
        if settings.peek("model.qtype").contains('|') {
            settings.refuse_as("model.qtype", "the accuracy recovery adapter of `model.qtype`");
        }
        let has_over_4_bits =
            settings.text("model.qtype").is_none_or(|kind| kind.contains(['8', '7', '6', '5']));
        options.quantize = Some(if has_over_4_bits { Quantize::Int8 } else { Quantize::Nf4 });
        settings.remark(format!("`quantize` becomes --quantize {}", word(options.quantize)));
    }
    if settings.peek("model.arch") == "sd2" {
        config.correct(|config| {
            config.model_options.prediction.get_or_insert(Prediction::Epsilon);
        });
    }

    if family.is_flow() {
        training_adapter(settings, config);
    }
    if !matches!(family, Family::StableDiffusion | Family::Flux) {
        config.correct(|config| {
            parts(settings, config, family);
            denoiser_file(settings, config, family);
            arguments(settings, config, family);
        });
    }
}

fn training_adapter(settings: &mut Settings, config: &mut TrainConfig) {
    let Some(mut file) = settings.path("model.assistant_lora_path") else { return };
    if file.is_dir() || is_repository(&file) {
        file = within(&file, "pytorch_lora_weights.safetensors");
    }
    config.base_loras.push(BaseLora::new(file, 1.0));
}

fn parts(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let extras = settings.path("model.extras_name_or_path").filter(|path| *path != config.model);
    config.parts = extras.as_ref().map_or(family.usual_parts(), |whole| family.parts_of(whole));
    let parts = &mut config.parts;
    parts.are_for_repositories =
        extras.is_some() && matches!(family, Family::ZImage | Family::Kontext);

    if let Some(encoder) = settings.path("model.te_name_or_path") {
        settings.remark(
            "`te_name_or_path` counts only if the model has no text encoder; ai-toolkit ignores it",
        );
        let has_t5 = matches!(family, Family::Chroma | Family::Kontext);
        *(if has_t5 { &mut parts.t5 } else { &mut parts.text_encoder }) = Some(encoder);
    }
    if family == Family::Krea2 {
        let named = ["text_encoder_path", "vae_path"].map(|name| settings.path(&kwarg(name)));
        let [text_encoder, vae] = named;
        config.model_options.text_encoder = text_encoder;
        config.model_options.vae = vae.or(config.model_options.vae.take());
    }
    if family.is_klein() {
        const VAE: &str = "ae.safetensors";
        let vae = &mut config.model_options.vae;
        let own = Some(config.model.join(VAE)).filter(|file| file.is_file());
        *vae =
            own.or(vae.take().map(|vae| if is_repository(&vae) { within(&vae, VAE) } else { vae }));
    }
}

/// A repository or a folder may stand for one file in it.
fn denoiser_file(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let model = &config.model;
    let id = model.to_string_lossy().replace('\\', "/");
    let name = match family {
        Family::Klein4b => Some("flux-2-klein-base-4b.safetensors".into()),
        Family::Klein9b => Some("flux-2-klein-base-9b.safetensors".into()),
        Family::Krea2 => settings.text(&kwarg("checkpoint_filename")).or_else(|| {
            let last_word = id.rsplit(['/', '-']).next().unwrap_or_default().to_lowercase();
            if model.is_dir() { only_file(model) } else { Some(last_word + ".safetensors") }
        }),
        Family::Chroma => {
            if let Some(version) = id.strip_prefix("lodestones/Chroma/v") {
                config.model =
                    format!("lodestones/Chroma/chroma-unlocked-v{version}.safetensors").into();
                return;
            }
            match id.strip_prefix("lodestones/") {
                // ai-toolkit takes the latest, and this was the last.
                Some("Chroma") => Some("chroma-unlocked-v50.safetensors".into()),
                name => name.map(|name| format!("{name}.safetensors")),
            }
        }
        _ => None,
    };
    let file = name.map(|name| within(model, &name));
    if let Some(file) = file.filter(|file| file.is_file() || is_repository(model)) {
        config.model = file;
    }
}

/// The name of the one safetensors file in a folder.
fn only_file(folder: &Path) -> Option<String> {
    let names =
        folder.read_dir().ok()?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut files = names.filter(|name| name.ends_with(".safetensors"));
    files.next().filter(|_| files.next().is_none())
}

fn arguments(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let length = match family {
        Family::Krea2 => settings.count(&kwarg("max_text_length")),
        Family::Anima => settings.count(&kwarg("max_sequence_length")),
        _ => None,
    };
    config.model_options.max_tokens = length.filter(|tokens| *tokens != MAX_TOKENS);

    if settings.is_on(&kwarg("edit")) {
        settings.refuse_as("model_kwargs.edit", "Krea 2's edit training (`model_kwargs.edit`)");
    }
    settings.refuse(&kwarg("train_text_conditioner"));
    settings.skip(NEEDLESS_KWARGS);
}

/// The whole key of one of `model_kwargs`.
pub fn kwarg(name: &str) -> String {
    format!("model.model_kwargs.{name}")
}

fn is_repository(name: &Path) -> bool {
    remote_depth(name) == Some(2) && crate::files::extension(name) != "safetensors"
}

/// A repository's file is named with slashes on every system.
fn within(place: &Path, name: &str) -> PathBuf {
    match is_repository(place) {
        true => format!("{}/{name}", place.display()).into(),
        false => place.join(name),
    }
}
