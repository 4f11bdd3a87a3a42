//! The worker of one device among several. It keeps nothing from task to task, so it can be
//! replaced at any time.

use std::ops::Range;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use image::RgbImage;
use serde::{Deserialize, Serialize};

use super::forecast::{Offer, Times};
use crate::adapters::Trainable;
use crate::data::Loader;
use crate::diffusion::loss;
use crate::error::{Error, Result, from_device};
use crate::host_buffer::{self, HostBuffer, SharedBuffer};
use crate::job::scoring::Scorer;
use crate::job::{Encodings, Job, examples, preservation, workload};
use crate::pipeline::Pipeline;
use crate::planner;
use crate::run::attempt::{Attempt, Lookout};
use crate::run::diffusion::JobBrief;
use crate::run::link::Uplink;
use crate::run::messages::{Ending, Report};
use crate::run::solo;
use crate::session::Session;
use crate::train::gradient::not_finite;

#[derive(Clone, Serialize, Deserialize)]
pub struct ReplicaBrief {
    pub job: JobBrief,
    /// No other replica of the run has it.
    pub number: usize,
    /// How many the run has.
    pub replicas: usize,
    /// Its rank's, which may have only a share of the machine's cores.
    pub threads: usize,
    /// What it trains with, what it draws and measures with, and where its gradient goes.
    pub values: SharedBuffer,
    pub result: SharedBuffer,
    pub gradient: SharedBuffer,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    Differentiate(Share),
    /// The loss of the held-out pictures at these places.
    Measure(Range<usize>),
    /// A step's sample pictures, of the prompts at these places.
    Draw(usize, Range<usize>),
    Score(usize),
}

/// Some places of a step's batch. Their gradient is their part of the whole batch's, times `factor`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Share {
    pub step: usize,
    pub places: Range<usize>,
    pub factor: f32,
}

#[derive(Serialize, Deserialize)]
pub enum ReplicaReport {
    Planned(Box<Offer>),
    /// It waits for tasks. By now the self-check has measured its device.
    Ready(Option<Times>),
    /// These parts of its gradient will not change again.
    Final(Vec<Range<usize>>),
    /// With the GPU memory that it holds.
    Done(Answer, u64),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// The losses are the share's parts of the batch's.
    Gradient {
        loss: f64,
        loss_of_zeros: f64,
        seconds: f64,
    },
    /// The loss was scaled too much for f16.
    Overflowed,
    Loss(f32),
    Pictures(Vec<Drawn>),
    Scored,
}

/// A sample picture on its way to rank 0.
#[derive(Serialize, Deserialize)]
pub struct Drawn {
    pub place: usize,
    sides: (u32, u32),
    pixels: String,
}

impl Drawn {
    pub fn picture(&self) -> Option<RgbImage> {
        RgbImage::from_raw(self.sides.0, self.sides.1, BASE64_STANDARD.decode(&self.pixels).ok()?)
    }
}

pub fn serve(attempt: &Attempt, brief: ReplicaBrief) -> Result<Ending> {
    let Attempt { assignment, link, report, .. } = *attempt;
    // A replica that is a thread has them already.
    rayon::ThreadPoolBuilder::new().num_threads(brief.threads).build_global().ok();
    let job = &brief.job.open(assignment, report)?;
    let session =
        attempt.open(workload::of_replica(job, brief.replicas, report), |request, placement| {
            let offer = Offer::of(job, request, placement);
            link.send(Report::Replica(ReplicaReport::Planned(Box::new(offer))));
            None
        })?;
    let encodings = Encodings::open(job, report)?;
    encodings.complete(&session, Some(brief.number), &|| link.beat())?;
    let times = Times::estimated(job, &session.request, &session.placement);
    link.send(Report::Replica(ReplicaReport::Ready(times)));

    let mut replica = Replica {
        job,
        link,
        session: &session,
        encodings,
        loader: job.loader(),
        scorer: Scorer::new(job),
        lookout: attempt.lookout(),
        values: &map(&brief.values)?,
        result: map(&brief.result)?,
        gradient: map(&brief.gradient)?,
        held: (0..0, 0),
    };
    let mut next = replica.wait();
    loop {
        next = match next {
            Ok(task) => replica.take(task)?,
            Err(ending) => return Ok(ending),
        };
    }
}

pub fn map(list: &SharedBuffer) -> Result<HostBuffer> {
    list.map().map_err(|error| {
        Error::device(format!("the run's shared memory cannot be mapped: {error}"))
    })
}

/// The next task, or how the attempt ends.
type Next = Result<Task, Ending>;

struct Replica<'a> {
    job: &'a Job,
    link: &'a Uplink,
    session: &'a Session<'a>,
    encodings: Encodings<'a>,
    loader: Loader<'a>,
    scorer: Option<Scorer<'a>>,
    lookout: Lookout,
    values: &'a [f32],
    result: HostBuffer,
    gradient: HostBuffer,
    /// Its latest places, and the step since which it has had them.
    held: (Range<usize>, usize),
}

impl Replica<'_> {
    fn wait(&self) -> Next {
        self.link.tasks.recv().map_err(|_| Ending::Dismissed)
    }

    fn answer(&self, answer: Answer) {
        self.link.send(Report::Replica(ReplicaReport::Done(answer, self.session.vram_held())));
    }

    fn take(&mut self, task: Task) -> Result<Next> {
        let Self { job, link, session, .. } = *self;
        let beat = &|| link.beat();
        let lora = Trainable { adapters: &job.adapters, values: &self.result };
        let answer = match task {
            Task::Differentiate(share) => return self.train(share),
            Task::Measure(places) => Answer::Loss(examples::held_out_loss(
                job,
                &self.encodings,
                session,
                lora,
                places,
                beat,
            )?),
            Task::Draw(step, places) => {
                let mut all = Vec::new();
                let keep = &mut |place, picture: RgbImage| {
                    let pixels = BASE64_STANDARD.encode(picture.as_raw());
                    all.push(Drawn { place, sides: picture.dimensions(), pixels });
                    Ok(())
                };
                link.send(Report::Sampling(Some(step)));
                let drawn = job.previews().draw(
                    session,
                    &self.encodings.tokenizer,
                    lora,
                    places,
                    beat,
                    keep,
                );
                solo::excuse_drawing(drawn, session, step)?;
                link.send(Report::Sampling(None));
                Answer::Pictures(all)
            }
            Task::Score(step) => {
                solo::score(&mut self.scorer, session, step, link).map(|()| Answer::Scored)?
            }
        };
        self.answer(answer);
        Ok(self.wait())
    }

    /// Takes shares for as long as no other model is needed.
    fn train(&mut self, mut share: Share) -> Result<Next> {
        let Self { job, link, session, values, .. } = *self;
        let beat = || link.beat();
        let needed = |share: &Share| examples::needed_for(job, share.places.clone());
        if needed(&share) != self.held.0 {
            self.held = (needed(&share), share.step);
        }
        // Its places may change, so it encodes further ahead the longer it has had them.
        let ahead = share.step..=share.step + 1 + 8 * (share.step - self.held.1);
        self.encodings.prepare(session, &mut self.loader, ahead, needed(&share), &beat)?;

        let load = || session.load_trained(planner::Task::Train, values, &beat);
        // A full fine-tune's weights change, so each step loads them again.
        let kept = (!job.config.full).then(load);
        loop {
            let start = Instant::now();
            let [loss, loss_of_zeros] = match &kept {
                Some(pipeline) => self.differentiate(pipeline, &share)?,
                None => self.differentiate(&load(), &share)?,
            };
            let seconds = start.elapsed().as_secs_f64();
            let ending = self.lookout.ending(session);
            self.answer(Answer::Gradient { loss, loss_of_zeros, seconds });
            share = match ending.map_or_else(|| self.wait(), Err) {
                Ok(Task::Differentiate(next))
                    if self.encodings.prepared(next.step, &needed(&next)).is_some() =>
                {
                    next
                }
                other => return Ok(other),
            };
        }
    }

    fn differentiate(&mut self, pipeline: &Pipeline, share: &Share) -> Result<[f64; 2]> {
        let Self { job, link, values, ref encodings, .. } = *self;
        let batch = self.loader.batch(share.step);
        let mut examples = examples::of_share(job, encodings, &batch, share.places.clone())?;
        let own = &batch[share.places.clone()];
        preservation::add_examples(&job.config, encodings, pipeline, own, &mut examples)?;

        let part = own.len() as f64 / batch.len() as f64;
        host_buffer::clear(&mut self.gradient);
        let lora = Trainable { adapters: &job.adapters, values };
        let on_final = |parts| link.send(Report::Replica(ReplicaReport::Final(parts)));
        let mut run = pipeline.executor.start_training(lora, &mut self.gradient);
        run.on_final = &on_final;
        let predictions = pipeline.accumulate(&mut run, &examples, share.factor * part as f32);
        let predictions =
            predictions.and_then(|all| run.finish().map(|()| all)).map_err(from_device)?;
        job.model_files.check()?;

        let loss = loss::mean(&examples, &predictions);
        if !(loss as f32).is_finite() {
            return Err(not_finite("loss", share.factor > 1.0));
        }
        Ok([part * loss, part * examples::loss_of_zeros(&examples)])
    }
}
