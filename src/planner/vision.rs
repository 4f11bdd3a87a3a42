//! The passes of the networks that look at pictures, as tasks.

use image::RgbImage;
use lorakiln_shaders::{DType, Device, DeviceError};

use super::cost::{Footprint, StageCost};
use super::phases::Plannable;
use super::rehearsal::{Meter, Rehearsal};
use super::shape::Shape;
use super::spill::Spill;
use super::target::Target;
use super::workload::Task;
use crate::autograd::{Limit, Types};
use crate::executor::{Executor, Plan};
use crate::vision::{Decoder, Encoder, Network};

/// A vision transformer, and any language model that writes of what it has seen.
#[derive(Clone)]
pub struct VisionWorkload<'a> {
    pub encoder: &'a Encoder,
    pub writing: Option<Writing<'a>>,
    /// Host memory that the command holds for itself.
    pub held: u64,
}

#[derive(Clone)]
pub struct Writing<'a> {
    pub decoder: &'a Decoder,
    /// The length of each prompt, in tokens.
    pub prompts: Vec<usize>,
    pub max_tokens: usize,
    /// The most texts that are written together.
    pub batch: usize,
}

/// One of those tasks. A prompt's length is its shape's width.
pub struct VisionRun<'a> {
    work: Work<'a>,
    shapes: Vec<Shape>,
}

enum Work<'a> {
    See(&'a Encoder),
    Write(&'a Writing<'a>),
}

impl VisionWorkload<'_> {
    pub fn runs(&self) -> Vec<VisionRun<'_>> {
        let writing = self.writing.iter().map(|writing| VisionRun {
            work: Work::Write(writing),
            shapes: writing.prompts.iter().map(|tokens| [1, *tokens].into()).collect(),
        });
        [VisionRun::seeing(self.encoder)].into_iter().chain(writing).collect()
    }
}

impl Plannable for VisionWorkload<'_> {
    fn rehearsals(&self) -> Vec<Box<dyn Rehearsal + '_>> {
        self.runs().into_iter().map(|run| Box::new(run) as _).collect()
    }

    fn fixed_bytes(&self, _: Spill) -> u64 {
        let of_writing =
            self.writing.as_ref().map_or(0, |Writing { decoder, prompts, batch, .. }| {
                let embeddings = prompts.iter().max().unwrap_or(&0) * decoder.config.width;
                let values = (batch + 1) * embeddings + batch * decoder.config.vocabulary;
                decoder.network.largest_read() + (size_of::<f32>() * values) as u64
            });
        self.held + self.encoder.held_bytes() + of_writing
    }
}

impl<'a> VisionRun<'a> {
    pub fn seeing(encoder: &'a Encoder) -> Self {
        Self { work: Work::See(encoder), shapes: vec![[encoder.config.side; 2].into()] }
    }

    pub fn network(&self) -> &'a Network {
        match self.work {
            Work::See(encoder) => &encoder.network,
            Work::Write(writing) => &writing.decoder.network,
        }
    }

    /// The passes of `count` pictures. `after_pass` is told how often a real run takes each.
    fn run_dry(
        &self,
        executor: &Executor,
        shape: &Shape,
        count: usize,
        after_pass: &mut dyn FnMut(usize),
    ) -> Result<(), DeviceError> {
        match self.work {
            Work::See(encoder) => {
                encoder.encode(executor, &RgbImage::default()).map(|_| after_pass(1))
            }
            Work::Write(Writing { decoder, max_tokens, .. }) => {
                let prompt = shape.size[1];
                let mut generation = decoder.begin(executor, count, prompt + max_tokens);
                generation.feed(prompt, &[]).map(|_| after_pass(1))?;
                generation.feed(1, &[]).map(|_| after_pass(*max_tokens))
            }
        }
    }
}

impl Rehearsal for VisionRun<'_> {
    fn task(&self) -> Task {
        match self.work {
            Work::See(_) => Task::See,
            Work::Write(_) => Task::Write,
        }
    }

    fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    /// In f32, every device writes the same captions, and cached features serve them all.
    fn types(&self, target: &Target) -> Types {
        let native = DType::ALL.map(|dtype| target.dtypes.contains(&dtype));
        Types { activations: DType::F32, native, quantize: None }
    }

    fn batch(&self) -> Option<usize> {
        match self.work {
            Work::See(_) => None,
            Work::Write(writing) => Some(writing.batch),
        }
    }

    fn limits(&self, _: &Shape, _: &Target) -> Vec<Limit> {
        match self.work {
            Work::See(_) => vec![Limit::None],
            Work::Write(_) => vec![Limit::None, Limit::Chunks(8 << 20), Limit::Chunks(1 << 20)],
        }
    }

    fn stage_costs(
        &self,
        shape: &Shape,
        target: &Target,
        count: usize,
        limit: Limit,
    ) -> Vec<StageCost> {
        let network = self.network();
        let stages = network.model.stages.len();
        let meter = Meter::new(target);
        let tick = || meter.tick();
        let plan = Plan { limit, ..Plan::all_on_device(stages, count) };
        let executor = Executor::load(
            &network.model,
            network,
            &meter.device,
            self.types(target),
            &plan,
            &tick,
        );
        let costs = meter.costs(|| self.run_dry(&executor, shape, count, &mut |_| ()));
        let cost = |(stage, cost)| StageCost { weight_bytes: executor.weight_bytes(stage), ..cost };
        (0..stages).zip(costs).map(cost).collect()
    }

    fn measure(
        &self,
        shape: &Shape,
        target: &Target,
        plan: &Plan,
        device: &Device,
    ) -> Result<Footprint, DeviceError> {
        let network = self.network();
        let executor =
            Executor::load(&network.model, network, device, self.types(target), plan, &|| ());
        device.take_work();
        let mut seconds = 0.0;
        let mut add =
            |times: usize| seconds += target.rates.seconds(device.take_work()) * times as f64;
        self.run_dry(&executor, shape, plan.micro_batch, &mut add)?;
        // The last batch may be smaller, and leave other gaps in memory.
        for count in 1..plan.micro_batch {
            self.run_dry(&executor, shape, count, &mut |_| ())?;
        }
        let batches = self.batch().map_or(1, |batch| batch / plan.micro_batch);
        Ok(Footprint { seconds: seconds * batches as f64, ..target.footprint(device) })
    }
}
