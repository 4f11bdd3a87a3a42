//! The training loop. It may die at any moment: the supervisor has the last sound state.

use std::cell::Cell;
use std::fs;
use std::time::{Duration, Instant};

use super::Job;
use super::encodings::Encodings;
use super::learner::Learner;
use super::link::{Ending, Orders, Report, Uplink};
use super::optimizer::learning_rate;
use super::order::Order;
use super::outputs::samples_folder;
use super::snapshot::Snapshot;
use super::state::State;
use crate::data::picture;
use crate::error::{Error, ErrorKind, Result};
use crate::event::{Event, Outcome};
use crate::memory::Lora;
use crate::pipeline::{Request, Session, Task};
use crate::sample::{self, Drawing};
use crate::weights::Checkpoint;

/// The most work that the supervisor may be behind, apart from the step under way.
const MOST_UNSENT: Duration = Duration::from_secs(15);
/// The same, where each state is gigabytes that go to the disk.
const MOST_UNWRITTEN: Duration = Duration::from_secs(600);
/// How often to look whether memory has come back.
const LOOK_EVERY: Duration = Duration::from_secs(10);

pub fn work(orders: Orders, state: State, link: &Uplink) -> Ending {
    let placed = Cell::new(false);
    attempt(orders, state, link, &placed).unwrap_or_else(|error| match error.kind() {
        ErrorKind::OutOfMemory if !placed.get() => Ending::NoRoom(error),
        _ => Ending::Failed(error),
    })
}

fn attempt(orders: Orders, state: State, link: &Uplink, placed: &Cell<bool>) -> Result<Ending> {
    let report = |event| link.send(Report::Event(event));
    let checkpoint = Checkpoint::open(&orders.model, &orders.config.model_options, &report)?;
    let job = Job::new(orders.config, checkpoint, orders.dataset)?;
    if job.adapters.len() != state.optimizer.values.len() {
        return Err(Error::input(
            "the model or --from-lora changed while the run was going",
            "run the command again",
        ));
    }
    // A GPU that failed its self-check may have been placed before this one.
    let opening = |name| {
        placed.set(false);
        link.send(Report::Opening(name));
    };
    let request = Request {
        caps: orders.caps,
        avoid: orders.avoid,
        had_gpu: orders.had_gpu,
        plain: orders.plain,
        supervised: true,
        opening: &opening,
        ..job.request(&report)
    };
    let session = Session::open(request, |request, placement| {
        placed.set(true);
        link.send(Report::Placed {
            device: placement.target.name,
            precision: placement.target.precision(),
            usage: placement.usage,
            slow: placement.is_slow(),
        });
        report(Event::Plan(job.forecast(request, placement)));
    })?;
    link.send(Report::Trusted);
    if let Some(number) = orders.refuse_allocation {
        session.placement.device.refuse_allocation(session.placement.device.allocations() + number);
    }
    let encodings = Encodings::open(&job, &report)?;
    encodings.complete(&session, &|| link.beat())?;
    let now = Instant::now();
    Worker {
        job: &job,
        session,
        encodings,
        link,
        state,
        next_send: now,
        next_look: now + LOOK_EVERY,
        uncap_at: now + orders.caps_last,
    }
    .run(orders.sampled)
}

struct Worker<'a> {
    job: &'a Job,
    session: Session<'a>,
    encodings: Encodings<'a>,
    link: &'a Uplink,
    state: State,
    next_send: Instant,
    next_look: Instant,
    /// When what earlier failures taught about memory no longer counts.
    uncap_at: Instant,
}

impl Worker<'_> {
    /// `sampled` is the latest step at which sampling has been tried.
    fn run(mut self, sampled: Option<usize>) -> Result<Ending> {
        loop {
            let step = self.state.optimizer.step;
            if self.job.samples_at(step) && sampled.is_none_or(|sampled| sampled < step) {
                self.link.send(Report::Sampling(Some(step)));
                self.sample(step)?;
                self.link.send(Report::Sampling(None));
            }
            if step == self.job.steps() {
                let (device, peak_vram_bytes) =
                    (self.session.placement.target.name, self.session.vram_held());
                return Ok(Ending::Finished(Outcome { steps: step, device, peak_vram_bytes }));
            }
            if let Some(ending) = self.train()? {
                return Ok(ending);
            }
        }
    }

    /// Takes steps until the next sample is due or the run is over, or ends the attempt early.
    fn train(&mut self) -> Result<Option<Ending>> {
        let (job, link) = (self.job, self.link);
        let beat = || link.beat();
        let passes = self.session.load(Task::Train, &beat);
        let mut learner = Learner::new(&passes, &job.adapters, &self.state.optimizer);
        if !self.session.placement.target.is_cpu() {
            link.send(Report::Event(Event::progress("compiling kernels", 0, 0)));
        }
        let mut order = Order::new(&job.dataset, job.config.batch, job.config.seed);
        loop {
            link.check_wanted()?;
            let (start, step) = (Instant::now(), self.state.optimizer.step + 1);
            let example = |(place, index): (usize, &usize)| {
                self.encodings.example(&job.dataset.items[*index], step, place)
            };
            let examples =
                order.batch(step).iter().enumerate().map(example).collect::<Result<Vec<_>>>()?;
            let rate = |peak| learning_rate(peak, step, job.steps());
            let (learning_rate, text_rate) =
                (rate(job.config.learning_rate), job.text_learning_rate().map_or(0.0, rate));
            let (len, State { optimizer, scale, .. }) = (job.adapters.len(), &mut self.state);
            let text_start = job.adapters.text_start().unwrap_or(len);
            let rates = [(0..text_start, learning_rate), (text_start..len, text_rate)];
            let loss = learner.step(optimizer, scale, &examples, &rates)?;
            let event =
                Event::Step { step, loss, learning_rate, seconds: start.elapsed().as_secs_f64() };

            let pauses = step == job.steps() || job.samples_at(step);
            let mut faster = false;
            if !pauses && Instant::now() >= self.next_look {
                self.next_look = Instant::now() + LOOK_EVERY;
                faster = self.session.could_be_faster(Instant::now() >= self.uncap_at);
            }
            if pauses || faster || job.saves_at(step) || Instant::now() >= self.next_send {
                let start = Instant::now();
                learner.settle(&mut self.state.optimizer)?;
                link.send_state(&self.state);
                // Sending takes about a fiftieth of the time, unless that would risk too much.
                let most = if Snapshot::is_on_disk(job.adapters.len()) {
                    MOST_UNWRITTEN
                } else {
                    MOST_UNSENT
                };
                self.next_send = Instant::now() + (50 * start.elapsed()).min(most);
            }
            link.send(Report::Event(event));
            if pauses || faster {
                return Ok(faster.then_some(Ending::MemoryReturned));
            }
        }
    }

    /// Only a failure that has spoiled the device ends the attempt.
    fn sample(&self, step: usize) -> Result {
        let (config, report) = (&self.job.config, self.session.request.report);
        let draw = || -> Result {
            let (architecture, size) =
                (&self.job.checkpoint.architecture, [self.job.resolution(); 2]);
            let drawing = |(index, prompt): (u64, &String)| {
                Drawing::new(architecture, prompt, size, config.seed.wrapping_add(index))
            };
            let drawings: Vec<_> = (0..).zip(&config.sample_prompts).map(drawing).collect();
            let folder = samples_folder(&config.out);
            fs::create_dir_all(&folder).map_err(|error| Error::writing(&folder, error))?;
            let lora = Lora { adapters: &self.job.adapters, values: &self.state.optimizer.values };
            for (index, drawn) in
                sample::draw(&self.session, &self.encodings.tokenizer, lora, &drawings, &|| {
                    self.link.beat()
                })?
                .iter()
                .enumerate()
            {
                let path = folder.join(format!("step{step:08}-{}.png", index + 1));
                picture::write_png(&path, drawn)?;
                report(Event::Saved { path });
            }
            Ok(())
        };
        match draw() {
            Err(error) if self.session.placement.device.status().is_ok() => {
                report(Event::notice(format!("no sample pictures for step {step}: {error}")));
                Ok(())
            }
            result => result,
        }
    }
}
