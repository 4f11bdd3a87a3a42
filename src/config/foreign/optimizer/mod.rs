//! An optimizer and its schedule, as kohya and ai-toolkit choose them.

mod arguments;
mod schedule;
#[cfg(test)]
mod tests;

pub use self::arguments::read;
use super::flags;
use super::settings::Settings;
use crate::config::OptimizerKind::{self, *};
use crate::config::TrainConfig;

/// What an optimizer's name stands for.
#[derive(Clone, Copy)]
enum Named {
    Same(OptimizerKind),
    /// Adam with its weight decay in the gradient, which without decay is this kind.
    Coupled(OptimizerKind),
    /// This kind with its state in 8 bits.
    Quantized(OptimizerKind),
}

/// kohya's own names. Paging only moves the same state to the host.
const KOHYA_NAMES: [(&str, Named); 15] = [
    ("AdamW", Named::Same(AdamW)),
    ("AdamW8bit", Named::Same(AdamW8bit)),
    ("PagedAdamW", Named::Same(AdamW)),
    ("PagedAdamW32bit", Named::Same(AdamW)),
    ("PagedAdamW8bit", Named::Same(AdamW8bit)),
    ("Adam", Named::Coupled(AdamW)),
    ("Adafactor", Named::Same(Adafactor)),
    ("Lion", Named::Same(Lion)),
    ("Lion8bit", Named::Quantized(Lion)),
    ("PagedLion8bit", Named::Quantized(Lion)),
    ("Prodigy", Named::Same(Prodigy)),
    ("DAdaptAdam", Named::Same(DAdaptAdam)),
    ("AdamWScheduleFree", Named::Same(AdamWScheduleFree)),
    ("ProdigyPlusScheduleFree", Named::Same(ProdigyScheduleFree)),
    ("CAME", Named::Same(Came)),
];

/// The packages whose classes of those names are the same optimizers. kohya takes any class's path.
const PACKAGES: [(&str, &str); 10] = [
    ("torch.optim", "AdamW Adam"),
    ("bitsandbytes.optim", "AdamW AdamW8bit PagedAdamW PagedAdamW32bit PagedAdamW8bit"),
    ("bitsandbytes.optim", "Lion Lion8bit PagedLion8bit"),
    ("lion_pytorch", "Lion"),
    ("prodigyopt", "Prodigy"),
    ("dadaptation", "DAdaptAdam"),
    ("schedulefree", "AdamWScheduleFree"),
    ("prodigyplus", "ProdigyPlusScheduleFree"),
    ("came_pytorch", "CAME"),
    ("pytorch_optimizer", "CAME"),
];

/// Its `dadaptationadam` is D-Adaptation's Lion, and so is not here.
const TOOLKIT_NAMES: [(&str, Named); 13] = [
    ("adamw", Named::Same(AdamW)),
    ("adamw8bit", Named::Same(AdamW8bit)),
    ("adam", Named::Coupled(AdamW)),
    ("adam8bit", Named::Coupled(AdamW8bit)),
    ("adafactor", Named::Same(Adafactor)),
    ("lion", Named::Same(Lion)),
    ("lion8bit", Named::Quantized(Lion)),
    ("prodigy", Named::Same(Prodigy)),
    ("prodigyopt", Named::Same(Prodigy)),
    ("prodigy8bit", Named::Quantized(Prodigy)),
    ("dadaptation", Named::Same(DAdaptAdam)),
    ("pagedadamw", Named::Same(AdamW)),
    ("pagedadamw8bit", Named::Same(AdamW8bit)),
];

/// Reads kohya's optimizer, its arguments, the gradient's clipping and the schedule.
pub fn kohya(settings: &mut Settings, config: &mut TrainConfig) {
    flags::expand(settings, "optimizer_args");
    flags::expand(settings, "lr_scheduler_args");
    let old_flags = [("use_8bit_adam", AdamW8bit), ("use_lion_optimizer", Lion)];
    let from_old_flags = old_flags.into_iter().filter(|(key, _)| settings.is_on(key)).last();
    let named = by_class(settings)
        .or_else(|| settings.choice("optimizer_type", &KOHYA_NAMES))
        .or(from_old_flags.map(|(_, kind)| Named::Same(kind)));

    let options = &mut config.optimizer;
    options.kind = kind_of(settings, named, "optimizer_args");
    if options.kind == Adafactor {
        options.adafactor.relative_step = true;
        options.adafactor.scale_parameter = true;
    }
    read(settings, "optimizer_args", options);
    if let Some(Named::Coupled(_)) = named {
        options.weight_decay = Some(0.0);
    }
    options.max_grad_norm = settings.number("max_grad_norm").unwrap_or(1.0);
    schedule::kohya(settings, config);
}

/// The same for ai-toolkit.
pub fn toolkit(settings: &mut Settings, config: &mut TrainConfig) {
    const ARGUMENTS: &str = "train.optimizer_params";
    let named = settings.choice("train.optimizer", &TOOLKIT_NAMES);
    let options = &mut config.optimizer;
    options.kind = kind_of(settings, named, ARGUMENTS);
    options.epsilon = (![Adafactor, Lion].contains(&options.kind)).then_some(1e-6);
    read(settings, ARGUMENTS, options);
    if let Some(Named::Coupled(_)) = named {
        options.weight_decay = Some(0.0);
    }
    options.max_grad_norm = settings.number("train.max_grad_norm").unwrap_or(1.0);
    if options.kind == Adafactor {
        // ai-toolkit leaves clipping to Adafactor itself.
        config.correct(|config| config.optimizer.max_grad_norm = 0.0);
    }
    schedule::toolkit(settings, config);
}

/// Takes an `optimizer_type` that is the path of a known class.
fn by_class(settings: &mut Settings) -> Option<Named> {
    let path = settings.peek("optimizer_type");
    let (module, class) = path.trim().rsplit_once('.')?;
    PACKAGES.iter().find(|(package, classes)| {
        format!("{module}.").starts_with(&format!("{package}."))
            && classes.split(' ').any(|known| known == class)
    })?;
    settings.take("optimizer_type");
    KOHYA_NAMES.iter().find(|(name, _)| *name == class).map(|(_, named)| *named)
}

/// Also refuses or remarks on what sets the named optimizer apart from its kind.
fn kind_of(settings: &mut Settings, named: Option<Named>, arguments: &str) -> OptimizerKind {
    match named.unwrap_or(Named::Same(AdamW)) {
        Named::Same(kind) => kind,
        Named::Coupled(kind) => {
            settings.refuse(&format!("{arguments}.weight_decay"));
            kind
        }
        Named::Quantized(kind) => {
            settings.remark("this optimizer keeps its state in 32 bits here, and not in 8");
            kind
        }
    }
}
