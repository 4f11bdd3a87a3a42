//! An optimizer's arguments, under the names that its Python library has.

use crate::config::foreign::settings::Settings;
use crate::config::{OptimizerKind, OptimizerOptions};

/// How a library computes or stores the same step. Prodigy's slices only save memory, by estimating
/// its step from a part of the weights.
const NEEDLESS: &str = "fused foreach use_triton is_paged slice_p log_every fsdp_in_use
    factored_fp32 fused_back_pass stochastic_rounding stochastic_accumulation";
const REFUSED: &str = "amsgrad maximize decoupled_weight_decay percentile_clipping=100";

/// Changes `options`, whose kind is set, by the arguments under `list`.
pub fn read(settings: &mut Settings, list: &str, options: &mut OptimizerOptions) {
    let mut arguments = Arguments { settings, list };
    options.weight_decay = arguments.number("weight_decay");
    match options.kind {
        OptimizerKind::AdamW | OptimizerKind::AdamW8bit => arguments.adam(options),
        OptimizerKind::Lion => arguments.betas(options),
        OptimizerKind::Adafactor => arguments.adafactor(options),
        OptimizerKind::Prodigy => arguments.prodigy(options),
        OptimizerKind::AdamWScheduleFree => arguments.schedule_free(options),
        OptimizerKind::ProdigyScheduleFree => arguments.prodigy_plus(options),
        OptimizerKind::Came => arguments.came(options),
        OptimizerKind::DAdaptAdam => arguments.dadapt(options),
    }
    arguments.settings.skip(&arguments.keys(NEEDLESS));
    arguments.refuse(REFUSED);
}

struct Arguments<'a> {
    settings: &'a mut Settings,
    list: &'a str,
}

impl Arguments<'_> {
    fn adam(&mut self, options: &mut OptimizerOptions) {
        self.betas(options);
        options.epsilon = self.number("eps").or(options.epsilon);
    }

    fn betas(&mut self, options: &mut OptimizerOptions) {
        (options.beta1, options.beta2) = self.numbers::<2>("betas").map(Into::into).unzip();
    }

    fn adafactor(&mut self, options: &mut OptimizerOptions) {
        let adafactor = &mut options.adafactor;
        if let Some([epsilon, min_parameter_scale]) = self.numbers("eps") {
            options.epsilon = Some(epsilon);
            adafactor.min_parameter_scale = min_parameter_scale;
        }
        options.beta1 = self.number("beta1");
        self.switch("warmup_init", &mut adafactor.warmup_init);
        self.switch("relative_step", &mut adafactor.relative_step);
        adafactor.relative_step |= adafactor.warmup_init;
        self.switch("scale_parameter", &mut adafactor.scale_parameter);
        self.set("clip_threshold", &mut adafactor.clip_threshold);
        self.set("decay_rate", &mut adafactor.decay_rate);
    }

    fn prodigy(&mut self, options: &mut OptimizerOptions) {
        self.adam(options);
        let prodigy = &mut options.prodigy;
        prodigy.beta3 = self.number("beta3");
        self.switch("decouple", &mut prodigy.decouple);
        self.switch("use_bias_correction", &mut prodigy.use_bias_correction);
        self.switch("safeguard_warmup", &mut prodigy.safeguard_warmup);
        self.set("d0", &mut prodigy.d0);
        self.set("d_coef", &mut prodigy.d_coef);
        prodigy.growth_rate = self.number("growth_rate").filter(|rate| rate.is_finite());
    }

    /// Its `warmup_steps` is read with the schedule.
    fn schedule_free(&mut self, options: &mut OptimizerOptions) {
        self.adam(options);
        self.set("r", &mut options.schedule_free.r);
        self.set("weight_lr_power", &mut options.schedule_free.weight_lr_power);
    }

    fn prodigy_plus(&mut self, options: &mut OptimizerOptions) {
        options.prodigy_plus.use_atan2 = self.settings.peek(&self.keys("eps")) == "None";
        self.adam(options);
        let plus = &mut options.prodigy_plus;
        plus.beta3 = self.number("beta3");
        self.set("d0", &mut plus.d0);
        self.set("d_coef", &mut plus.d_coef);
        self.set("schedulefree_c", &mut plus.schedulefree_c);
        plus.prodigy_steps = self.settings.count(&self.keys("prodigy_steps")).unwrap_or(0);
        let switches = [
            ("weight_decay_by_lr", &mut plus.weight_decay_by_lr),
            ("d_limiter", &mut plus.d_limiter),
            ("split_groups", &mut plus.split_groups),
            ("split_groups_mean", &mut plus.split_groups_mean),
            ("factored", &mut plus.factored),
            ("use_bias_correction", &mut plus.use_bias_correction),
            ("use_stableadamw", &mut plus.use_stableadamw),
            ("use_speed", &mut plus.use_speed),
            ("use_cautious", &mut plus.use_cautious),
            ("use_grams", &mut plus.use_grams),
            ("use_adopt", &mut plus.use_adopt),
            ("use_orthograd", &mut plus.use_orthograd),
        ];
        for (name, switch) in switches {
            self.switch(name, switch);
        }
        // The library's first version had `use_muon_pp`.
        self.refuse("use_schedulefree=true use_focus use_muon_pp");
    }

    /// came-pytorch has a pair of epsilons, and pytorch_optimizer one argument for each.
    fn came(&mut self, options: &mut OptimizerOptions) {
        let came = &mut options.came;
        if let Some([beta1, beta2, beta3]) = self.numbers("betas") {
            (options.beta1, options.beta2, came.beta3) = (Some(beta1), Some(beta2), beta3);
        }
        if let Some([epsilon, instability_epsilon]) = self.numbers("eps") {
            (options.epsilon, came.instability_epsilon) = (Some(epsilon), instability_epsilon);
        }
        options.epsilon = self.number("eps1").or(options.epsilon);
        self.set("eps2", &mut came.instability_epsilon);
        self.set("clip_threshold", &mut came.clip_threshold);
        self.refuse("weight_decouple=true fixed_decay ams_bound");
    }

    fn dadapt(&mut self, options: &mut OptimizerOptions) {
        self.adam(options);
        let dadapt = &mut options.dadapt;
        self.switch("decouple", &mut dadapt.decouple);
        self.switch("use_bias_correction", &mut dadapt.use_bias_correction);
        self.set("d0", &mut dadapt.d0);
        dadapt.growth_rate = self.number("growth_rate").filter(|rate| rate.is_finite());
    }

    /// The whole key of each word of `names`.
    fn keys(&self, names: &str) -> String {
        let keys = names.split_whitespace().map(|name| format!("{}.{name}", self.list));
        Vec::from_iter(keys).join(" ")
    }

    fn number(&mut self, name: &str) -> Option<f32> {
        self.settings.number(&self.keys(name))
    }

    fn numbers<const N: usize>(&mut self, name: &str) -> Option<[f32; N]> {
        let key = self.keys(name);
        let text = self.settings.peek(&key);
        let numbers = Some(self.settings.numbers(&key)).filter(|numbers| !numbers.is_empty())?;
        if numbers.len() != N {
            self.settings.invalid(
                &key,
                &text,
                if N == 2 { "two numbers" } else { "three numbers" },
            );
        }
        numbers.try_into().ok()
    }

    fn set(&mut self, name: &str, number: &mut f32) {
        *number = self.number(name).unwrap_or(*number);
    }

    fn switch(&mut self, name: &str, switch: &mut bool) {
        *switch = self.settings.boolean(&self.keys(name)).unwrap_or(*switch);
    }

    /// Python spells a switch that is off `False`, which a refusal would take for unset.
    fn refuse(&mut self, patterns: &str) {
        for name in patterns.split_whitespace().filter_map(|word| word.strip_suffix("=true")) {
            let key = self.keys(name);
            if let Some(is_on) = self.settings.boolean(&key) {
                self.settings.insert(&key, is_on.into());
            }
        }
        self.settings.refuse(&self.keys(patterns));
    }
}
