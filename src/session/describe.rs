//! A placement in plain words.

use super::placement::{Placement, Request};
use crate::autograd::{Limit, Weight, WeightSource};
use crate::config::{Quantize, word};
use crate::event::{Forecast, PlacedStage, Replica};
use crate::executor::{Activations, Home};
use crate::hardware::{Engine, Hardware};
use crate::planner::{MemorySize, Phase, Plannable, Spill, Task, Workload};
use crate::size::{MIB, describe};

impl Placement {
    /// The forecast of a run of `steps` steps, with `about` in its description.
    pub fn forecast(&self, request: &Request, steps: usize, about: Vec<String>) -> Forecast {
        let architecture = &request.workload.checkpoint.architecture;
        let packed = request
            .workload
            .quantize
            .map(|quantize| format!(", with its transformers quantized to {}", word(quantize)));
        let mut description = vec![format!(
            "Model: {}{}. Objective: {}.",
            architecture.name(),
            packed.unwrap_or_default(),
            architecture.schedule.describe()
        )];
        description.extend(about);
        description.extend(self.device_lines(request.hardware));
        description.extend(self.phases.iter().map(|phase| {
            format!("{}: {}.", title(phase.task), self.techniques(phase, &request.workload))
        }));
        description.extend(self.memory_lines());
        let read = self.phase(Task::Train).footprint.read;
        description.extend((read > 0).then(|| {
            format!(
                "Each step reads {} of weights from the disk, unless the system has them cached.",
                describe(read)
            )
        }));
        let written = request.workload.lists.on_disk(self.spill());
        description.extend(self.spill().describe(written));
        description.push(self.gain_line(request));
        description.extend(self.quantizing_line(request));

        let bare = self.bare_forecast(steps, description);
        let training = self.phase(Task::Train);
        let replica = Replica {
            name: self.name(),
            engine: bare.engine,
            precision: bare.precision,
            share: request.workload.batch,
            micro_batch: training.plan.micro_batch,
            vram_bytes: bare.vram_bytes,
            vram_budget_bytes: bare.vram_budget_bytes,
            ram_bytes: bare.ram_bytes,
            techniques: self.techniques(training, &request.workload),
            ..Replica::without_plan(bare.device)
        };
        Forecast {
            replicas: vec![replica],
            disk_bytes_per_step: read,
            disk_bytes_written_per_step: written,
            batch: request.workload.batch,
            micro_batch: training.plan.micro_batch,
            stages: self.stages(&request.workload),
            ..bare
        }
    }

    /// The forecast of `steps` steps of one picture each, which leave the disk alone.
    pub fn bare_forecast(&self, steps: usize, description: Vec<String>) -> Forecast {
        Forecast {
            device: self.target.name,
            engine: self.target.engine,
            precision: self.target.precision(),
            vram_bytes: self.usage.vram + self.driver_bytes,
            ram_bytes: self.usage.ram,
            vram_budget_bytes: known(self.budget.vram).map(|bytes| bytes + self.driver_bytes),
            ram_budget_bytes: known(self.budget.ram),
            disk_bytes_per_step: 0,
            disk_bytes_written_per_step: 0,
            steps,
            batch: 1,
            micro_batch: 1,
            seconds: None,
            description,
            replicas: Vec::new(),
            stages: Vec::new(),
        }
    }

    fn stages(&self, workload: &Workload) -> Vec<PlacedStage> {
        let Phase { plan, types, .. } = self.phase(Task::Train);
        let bytes = |weight: &Weight| {
            workload.weights(&[]).storage(weight, *types).bytes(weight.form) as u64
        };
        let of_base = |weights: &[Weight]| {
            workload.weights(&[]).base(weights).map_or(0, |base| base.bytes() as u64)
        };
        let stages = workload.model(Task::Train).stages.iter().zip(&plan.stages);
        stages
            .filter(|(stage, _)| !stage.weights.is_empty())
            .map(|(stage, plan)| PlacedStage {
                name: if stage.path.is_empty() { &stage.weights[0].name } else { &stage.path }
                    .into(),
                weight_bytes: stage.weights.iter().map(bytes).sum::<u64>()
                    + of_base(&stage.weights),
                weights: word(plan.weights),
                activations: word(plan.activations),
            })
            .collect()
    }

    pub fn device_lines(&self, hardware: &Hardware) -> Vec<String> {
        let on_burn = (self.target.engine == Engine::Burn)
            .then(|| "Engine: Burn, which is slower than lorakiln's own.".into());
        [self.device_line(hardware)].into_iter().chain(on_burn).collect()
    }

    fn name(&self) -> String {
        match (&self.gpu, rayon::current_num_threads()) {
            (Some(gpu), _) => gpu.model.clone(),
            (None, _) if !self.target.is_cpu() => "an imagined GPU".into(),
            (None, 1) => "1 thread".into(),
            (None, threads) => format!("{threads} threads"),
        }
    }

    fn device_line(&self, hardware: &Hardware) -> String {
        let name = self.target.name;
        let precision = self.target.dtype;
        match &self.gpu {
            Some(gpu) => format!("Device: {} ({name}), computing in {precision}.", gpu.model),
            None if self.target.is_cpu() => {
                format!("Device: the CPU, with {}, computing in {precision}.", self.name())
            }
            None => format!(
                "Device: a GPU with {}, as --vram says, computing in {precision}. This computer has no usable GPU, so the plan is for one that has.",
                describe(hardware.vram.unwrap_or(self.budget.vram))
            ),
        }
    }

    fn techniques(&self, Phase { plan, task, .. }: &Phase, workload: &Workload) -> String {
        let all = plan.stages.len();
        let batch = workload.batch;
        let trains_weights = workload
            .model(*task)
            .weights()
            .any(|weight| workload.adapters.full.range(weight).is_some());
        let from_source = if trains_weights {
            "stream their weights from the copy that is being trained (block swap)"
        } else {
            "stream their weights from the file (block swap)"
        };
        let counts = [
            (
                plan.count(|stage| stage.activations != Activations::Keep),
                "are recomputed (gradient checkpointing)",
            ),
            (
                plan.count(|stage| stage.activations == Activations::Offload),
                "keep their inputs in RAM (activation offload)",
            ),
            (
                plan.count(|stage| stage.weights == Home::Host),
                "stream their weights from RAM (block swap)",
            ),
            (plan.count(|stage| stage.weights == Home::File), from_source),
            (plan.count(|stage| stage.stream_adapters), "stream their adapters"),
        ];

        let mut techniques: Vec<_> = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} of {all} stages {what}"))
            .collect();
        if *task == Task::Train && plan.micro_batch < batch && workload.is_replica {
            techniques
                .insert(0, format!("its share goes in micro-batches of {}", plan.micro_batch));
        } else if *task == Task::Train && plan.micro_batch < batch {
            techniques.insert(
                0,
                format!(
                    "each batch of {batch} is split into micro-batches of {} (gradient accumulation)",
                    plan.micro_batch
                ),
            );
        }
        techniques.extend(match plan.limit {
            Limit::None => None,
            Limit::Chunks(bytes) => {
                Some(format!("feed-forward layers run in chunks of {}", describe(bytes as u64)))
            }
            Limit::Bands(bytes) => Some(format!(
                "pictures pass through in bands of {} (VAE tiling)",
                describe(bytes as u64)
            )),
        });
        if *task == Task::Train
            && !self.target.shared
            && !plan.device_optimizer
            && !workload.is_replica
        {
            techniques.push("the optimizer runs on the CPU".into());
        }
        if techniques.is_empty() {
            techniques.push(format!(
                "everything stays {}",
                if self.target.is_cpu() { "in memory" } else { "on the GPU" }
            ));
        }
        techniques.join("; ")
    }

    pub fn memory_lines(&self) -> Vec<String> {
        let pools = self.pools();
        let bound = (pools >= MIB || self.target.engine == Engine::Burn).then(|| {
            format!("That is an upper bound, which allows {} for Burn's pools.", describe(pools))
        });
        [self.memory_line()].into_iter().chain(bound).collect()
    }

    fn memory_line(&self) -> String {
        let share = |used: u64, memory: &str, allowed: u64| match known(allowed) {
            Some(allowed) => {
                format!("{} of {memory} ({} available)", describe(used), describe(allowed))
            }
            None => format!("{} of {memory}", describe(used)),
        };
        let ram = share(self.usage.ram, "RAM", self.budget.ram);
        if self.target.is_cpu() {
            return format!("Peak memory: {ram}.");
        }
        let shared = if self.target.shared {
            " This GPU uses the RAM, so the second amount includes the first."
        } else {
            ""
        };
        let driver = (self.driver_bytes > 0)
            .then(|| format!(" The GPU's driver takes {} more.", describe(self.driver_bytes)));
        format!(
            "Peak memory: {}, and {ram}.{shared}{}",
            share(self.usage.vram, "GPU memory", self.budget.vram),
            driver.unwrap_or_default()
        )
    }

    /// Quantizing changes the result, so it is only ever suggested.
    fn quantizing_line(&self, request: &Request) -> Option<String> {
        let now = self.phase(Task::Train);
        let streams = now.plan.stages.iter().any(|stage| stage.weights != Home::Device);
        if !streams || !request.workload.adapters.full.is_empty() {
            return None;
        }

        let smaller = [Quantize::Int8, Quantize::Nf4]
            .into_iter()
            .skip(request.workload.quantize.map_or(0, |quantize| quantize as usize + 1));
        let offer = |quantize: Quantize| {
            let workload = Workload {
                quantize: Some(quantize),
                ..request.workload.only(Task::Train, &now.largest)
            };
            let then = workload.plan(&self.target, self.budget)?[0].footprint;
            let gain = now.footprint.seconds / then.seconds;
            let ends_reading = now.footprint.read > 0 && then.read == 0;
            let gains = [
                ends_reading.then(|| "end the reading from the disk".into()),
                (gain >= 1.5).then(|| format!("make steps about {gain:.1} times as fast")),
            ];
            let gains: Vec<String> = gains.into_iter().flatten().collect();
            (!gains.is_empty()).then(|| {
                (
                    ends_reading,
                    format!(
                        "--quantize {} would {}, but it changes the result a little.",
                        word(quantize),
                        gains.join(" and ")
                    ),
                )
            })
        };
        // The mildest that ends the reading, or else the mildest that helps.
        smaller
            .filter_map(offer)
            .min_by_key(|(ends_reading, _)| !ends_reading)
            .map(|(_, line)| line)
    }

    fn gain_line(&self, request: &Request) -> String {
        let workload = request.workload.only(Task::Train, &self.phase(Task::Train).largest);
        let gain = workload.plan(&self.target, MemorySize::ENDLESS).map(|best| {
            let gain = self.phase(Task::Train).footprint.seconds / best[0].footprint.seconds;
            (gain, workload.memory_for(&self.target, &best))
        });
        match gain.filter(|(gain, _)| *gain >= 1.05) {
            Some((gain, needed)) if self.spill() > Spill::Nothing && !self.target.is_cpu() => {
                format!(
                    "With {} of GPU memory and {} of RAM, steps would be about {gain:.1} times as fast.",
                    describe(needed.vram),
                    describe(needed.ram)
                )
            }
            Some((gain, needed)) if self.target.is_cpu() => format!(
                "With {} of RAM, steps would be about {gain:.1} times as fast.",
                describe(needed.ram)
            ),
            Some((gain, needed)) => format!(
                "With {} of GPU memory, steps would be about {gain:.1} times as fast.",
                describe(needed.vram)
            ),
            None => "More memory would not make steps faster.".into(),
        }
    }
}

/// A budget, unless it stands for no limit.
fn known(bytes: u64) -> Option<u64> {
    (bytes < MemorySize::ENDLESS.vram / 2).then_some(bytes)
}

fn title(task: Task) -> &'static str {
    match task {
        Task::EncodeText => "Encoding captions",
        Task::EncodeImage => "Encoding pictures",
        Task::Train => "Training",
        Task::Denoise => "Sampling",
        Task::Decode => "Decoding samples",
        Task::See => "Scoring samples",
        Task::Write => "Writing captions",
    }
}
