//! Picks the fastest plan that fits. It is a pure function of costs and budgets.
//!
//! Each technique for saving memory, applied to one stage, is a rung of a ladder, ordered by the
//! time that it costs for each byte that it frees. The planner finds the lowest rung that fits, for
//! each micro-batch size and chunk size worth trying, and takes the fastest of those. It trusts
//! stage costs only for that order: whether a plan fits is always asked of [`Problem::measure`].

use super::cost::{CostRates, Footprint, StageCost};
use crate::autograd::Limit;
use crate::executor::{Activations, Home, Plan};

/// The bytes that tensors may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// For the arena and Burn's pools together.
    pub device: u64,
    pub host: u64,
    /// The most for both together, where the device's memory is the host's.
    pub shared: Option<u64>,
    /// The share of Burn's pools, once that has been set aside.
    pub pools: Option<u64>,
}

impl Budget {
    pub fn holds(&self, Footprint { device, pools, host, .. }: Footprint) -> bool {
        let for_pools = self.pools.unwrap_or(pools);
        pools <= for_pools
            && device + for_pools <= self.device
            && host <= self.host
            && self.shared.is_none_or(|all| device + for_pools + host <= all)
    }

    fn shared(&self) -> bool {
        self.shared.is_some()
    }
}

/// One model's work, as numbers.
pub struct Problem<'a> {
    /// Pictures in a step, if it has a backward pass.
    pub batch: Option<usize>,
    /// The limits to try, loosest first.
    pub limits: Vec<Limit>,
    pub piece_bytes: usize,
    pub rates: CostRates,
    /// Whether the device can copy while it computes.
    pub overlaps: bool,
    /// Whether the optimizer can run on the device.
    pub device_optimizer: bool,
    pub streams_gradient: bool,
    /// Whether weights that are streamed may wait on the host, outside their file.
    pub may_copy_weights: bool,
    /// The stages' costs for a micro-batch size and a limit.
    pub costs: &'a dyn Fn(usize, Limit) -> Vec<StageCost>,
    pub measure: &'a dyn Fn(&Plan) -> Footprint,
}

#[derive(Clone, Copy)]
enum Technique {
    HostOptimizer,
    Recompute(usize),
    StreamWeights(usize),
    StreamAdapters(usize),
    Offload(usize),
    /// Gives up the second slot for streamed weights.
    NoOverlap,
}

/// The plans for one micro-batch size and one limit.
struct Ladder {
    base: Plan,
    costs: Vec<StageCost>,
    rungs: Vec<Technique>,
}

/// The fastest plan within `budget`, if there is one.
pub fn fastest(problem: &Problem, budget: Budget) -> Option<(Plan, Footprint)> {
    let batch = problem.batch.unwrap_or(1);
    let sizes = (1..=batch).filter(|size| batch.is_multiple_of(*size));
    // Once a micro-batch is too large for any plan, so is every larger one.
    let plans = sizes.map_while(|micro_batch| fastest_for(micro_batch, problem, budget));
    plans.min_by(|(_, a), (_, b)| a.seconds.total_cmp(&b.seconds))
}

/// Tightens the limit for as long as that helps.
fn fastest_for(micro_batch: usize, problem: &Problem, budget: Budget) -> Option<(Plan, Footprint)> {
    let mut best: Option<(Plan, Footprint)> = None;
    for &limit in &problem.limits {
        let ladder = Ladder::new(problem, micro_batch, limit, budget.shared());
        let Some((height, footprint)) = ladder.lowest_fit(problem, budget) else { continue };
        let (plan, footprint) = ladder.with_host_copies(height, footprint, problem, budget);
        match &best {
            Some((_, earlier)) if footprint.seconds > earlier.seconds => break,
            // A limit that nothing reaches changes nothing.
            Some((_, earlier)) if footprint.seconds == earlier.seconds => {}
            _ => best = Some((plan, footprint)),
        }
        if height == 0 {
            break;
        }
    }
    best
}

/// The plan that takes the least memory.
pub fn leanest(problem: &Problem, shared: bool) -> (Plan, Footprint) {
    let tops = problem.limits.iter().map(|&limit| {
        let ladder = Ladder::new(problem, 1, limit, shared);
        let plan = ladder.plan(ladder.rungs.len());
        let footprint = (problem.measure)(&plan);
        (plan, footprint)
    });
    let size = |(_, footprint): &(Plan, Footprint)| {
        (
            (footprint.device + footprint.pools).saturating_add(if shared {
                footprint.host
            } else {
                0
            }),
            footprint.host,
        )
    };
    tops.min_by_key(size).expect("a problem has a limit to try")
}

impl Ladder {
    fn new(problem: &Problem, micro_batch: usize, limit: Limit, shared: bool) -> Self {
        let costs = (problem.costs)(micro_batch, limit);
        let rates = problem.rates;
        let trains = problem.batch.is_some();
        let uses = if trains { 2.0 } else { 1.0 };
        // Streaming is not free even when it overlaps: each stage waits, and bandwidth is limited.
        let stream = uses
            / if shared { CostRates::FILE } else { rates.link }
            / if problem.overlaps { 4.0 } else { 1.0 };

        let mut priced = Vec::new();
        // The LoRA then goes both ways at each step. It must come before any adapter streams.
        if problem.device_optimizer {
            priced.push((1.5 / rates.link, Technique::HostOptimizer));
        }
        for (stage, cost) in costs.iter().enumerate() {
            let per_byte = |seconds: f64, bytes: u64| seconds / bytes.max(1) as f64;
            let price = stream + per_byte(rates.wait_seconds, cost.weight_bytes);
            priced.push((price, Technique::StreamWeights(stage)));
            if cost.adapter_bytes > 0 {
                let price =
                    2.0 / rates.link + per_byte(2.0 * rates.wait_seconds, cost.adapter_bytes);
                priced.push((price, Technique::StreamAdapters(stage)));
            }
            if trains {
                let price = per_byte(cost.forward_seconds, cost.kept_bytes);
                priced.push((price, Technique::Recompute(stage)));
            }
        }

        priced.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut rungs: Vec<_> = priced.into_iter().map(|(_, technique)| technique).collect();
        // Offloading needs recomputing, and alone takes host memory, so it comes last.
        // The first stages' inputs wait the longest.
        if trains && !shared {
            rungs.extend((0..costs.len()).map(Technique::Offload));
        }
        rungs.extend(problem.overlaps.then_some(Technique::NoOverlap));
        Self {
            base: Plan {
                limit,
                piece_bytes: problem.piece_bytes,
                overlap: problem.overlaps,
                device_optimizer: problem.device_optimizer,
                streams_gradient: problem.streams_gradient,
                ..Plan::all_on_device(costs.len(), micro_batch)
            },
            costs,
            rungs,
        }
    }

    /// The plan that uses the first `height` techniques.
    fn plan(&self, height: usize) -> Plan {
        let mut plan = self.base.clone();
        for technique in &self.rungs[..height] {
            match *technique {
                Technique::HostOptimizer => plan.device_optimizer = false,
                Technique::Recompute(stage) => {
                    plan.stages[stage].activations = Activations::Recompute
                }
                Technique::StreamWeights(stage) => plan.stages[stage].weights = Home::File,
                Technique::StreamAdapters(stage) => plan.stages[stage].stream_adapters = true,
                Technique::Offload(stage) => plan.stages[stage].activations = Activations::Offload,
                Technique::NoOverlap => plan.overlap = false,
            }
        }
        plan
    }

    fn lowest_fit(&self, problem: &Problem, budget: Budget) -> Option<(usize, Footprint)> {
        // Higher rungs free no memory on a separate host, so its budget is checked only at the end.
        let climbing =
            Budget { host: if budget.shared() { budget.host } else { u64::MAX }, ..budget };
        let fit = |height| {
            Some((height, (problem.measure)(&self.plan(height))))
                .filter(|(_, footprint)| climbing.holds(*footprint))
        };

        let mut found = fit(0).or_else(|| fit(self.rungs.len()))?;
        let mut too_low = 0;
        while too_low + 1 < found.0 {
            let middle = too_low.midpoint(found.0);
            match fit(middle) {
                Some(lower) => found = lower,
                None => too_low = middle,
            }
        }
        budget.holds(found.1).then_some(found)
    }

    /// Gives streamed stages a copy on the host, ready to send, for as long as it has room.
    fn with_host_copies(
        &self,
        height: usize,
        footprint: Footprint,
        problem: &Problem,
        budget: Budget,
    ) -> (Plan, Footprint) {
        let from_file = self.plan(height);
        let mut plan = from_file.clone();
        let mut spare = budget.host - footprint.host;
        let may_copy = problem.may_copy_weights && !budget.shared();
        for (stage, cost) in plan.stages.iter_mut().zip(&self.costs) {
            if stage.weights == Home::File && may_copy && cost.weight_bytes <= spare {
                stage.weights = Home::Host;
                spare -= cost.weight_bytes;
            }
        }

        let with_copies = (plan != from_file)
            .then(|| (problem.measure)(&plan))
            .filter(|footprint| budget.holds(*footprint));
        with_copies.map_or((from_file, footprint), |footprint| (plan, footprint))
    }
}
