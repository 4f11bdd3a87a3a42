//! Several matmuls at once, as those of queries, keys and values are. A GPU takes those that are
//! alike in one launch.

use super::form::Form;
use super::gpu::{self, Job, Launch};
use super::{Matmul, strategy};
use crate::device::Runner;
use crate::{DType, Tensor, Variant};

/// The result of each matmul.
pub fn compute_each(matmuls: &[Matmul], shape: &[usize], dtype: DType) -> Vec<Tensor> {
    if matmuls[0].runs_alone() {
        return matmuls.iter().map(|matmul| matmul.compute(shape, dtype)).collect();
    }
    let outs: Vec<_> = matmuls.iter().map(|matmul| room_for(matmul, shape, dtype)).collect();
    let job = |(&matmul, out)| Job { matmul, out, offset: 0, adds: false };
    run_each(matmuls.iter().zip(&outs).map(job));
    outs
}

/// The sum of the matmuls. Only the first may have a bias or an addend.
pub fn compute_sum(matmuls: &[Matmul], shape: &[usize], dtype: DType) -> Tensor {
    let (first, rest) = matmuls.split_first().expect("a sum has a term");
    assert!(rest.iter().all(|term| term.bias.is_none() && term.addend.is_none()));
    assert!(rest.iter().all(|term| term.cells() == first.cells()));
    let mut out = room_for(first, shape, dtype);
    if first.runs_alone() {
        for (index, matmul) in matmuls.iter().enumerate() {
            matmul.run_alone(&mut out, 0, index > 0);
        }
        return out;
    }
    let job = |(index, &matmul)| Job { matmul, out: &out, offset: 0, adds: index > 0 };
    let jobs: Vec<_> = matmuls.iter().enumerate().map(job).collect();
    if jobs.len() <= gpu::MAX_PARTS && rest.iter().all(|term| term.is_like(first)) {
        run(&jobs, true);
    } else {
        jobs.chunks(1).for_each(|job| run(job, false));
    }
    out
}

/// Adds each matmul to the elements of `out` from its offset on.
pub fn add_each(matmuls: &[(Matmul, usize)], out: &mut Tensor) {
    for (matmul, offset) in matmuls {
        assert!(offset + matmul.cells() <= out.count() && matmul.addend.is_none());
    }
    if matmuls.iter().all(|(matmul, _)| matmul.runs_alone()) {
        return matmuls.iter().for_each(|(matmul, offset)| matmul.run_alone(out, *offset, true));
    }
    run_each(matmuls.iter().map(|&(matmul, offset)| Job { matmul, out, offset, adds: true }));
}

fn room_for(matmul: &Matmul, shape: &[usize], dtype: DType) -> Tensor {
    let out = Tensor::empty(matmul.device(), shape, dtype);
    assert_eq!(out.count(), matmul.cells());
    assert!(
        matmul.addend.is_none_or(|addend| (addend.count(), addend.dtype()) == (out.count(), dtype))
    );
    out
}

/// Each job joins the first group that can take it.
fn run_each<'a>(jobs: impl Iterator<Item = Job<'a>>) {
    let mut groups: Vec<Vec<Job>> = Vec::new();
    for job in jobs {
        match groups.iter_mut().find(|group| may_join(&job, group)) {
            Some(group) => group.push(job),
            None => groups.push(vec![job]),
        }
    }
    groups.iter().for_each(|group| run(group, false));
}

fn may_join(job: &Job, group: &[Job]) -> bool {
    // Layers that share an adapter's down matrix add to one gradient, and so must take turns.
    let is_apart = |other: &Job| {
        other.out.address() != job.out.address()
            || other.offset + other.matmul.cells() <= job.offset
            || job.offset + job.matmul.cells() <= other.offset
    };
    let matmul = &job.matmul;
    let first = &group[0].matmul;
    let fits = match [job, &group[0]].map(|job| Form::of(job).narrow()) {
        [None, None] => {
            group.len() < gpu::MAX_PARTS
                && matmul.is_like(first)
                && matmul.bias.is_some() == first.bias.is_some()
                && matmul.addend.or(first.addend).is_none()
                && Form::of(job) == Form::of(&group[0])
        }
        [narrow, first] => group.len() < gpu::MAX_NARROW_PARTS && narrow == first,
    };
    fits && group.iter().all(is_apart)
}

/// One kernel's worth of work on a GPU, real or dry.
fn run<'a>(jobs: &[Job<'a>], summed: bool) {
    let first = jobs[0].matmul;
    let device = jobs[0].out.device();
    let forms: Vec<_> = jobs.iter().map(Form::of).collect();
    let splits =
        first.forced.map_or_else(|| strategy::splits(&forms, summed), |(_, splits)| splits);
    let parts = if summed { 1 } else { jobs.len() };
    let as_launched = |form: &Form| Form { splits, parts, ..*form };
    forms.iter().for_each(|form| device.note(Variant::Matmul(as_launched(form))));
    let cells = jobs.iter().map(|job| job.matmul.cells()).max().unwrap_or(0);
    let partial =
        (splits > 1).then(|| Tensor::empty(device, &[jobs.len(), splits, cells], DType::F32));
    let costs = jobs.iter().map(|job| job.matmul.cost(job.out.dtype(), job.adds));
    let (flops, bytes_accessed) = costs.fold((0, 0), |sum, cost| (sum.0 + cost.0, sum.1 + cost.1));
    if let Runner::Gpu(card) = device.run(first.name(), flops, bytes_accessed).runner {
        let kernels = forms.iter().map(|form| match first.forced {
            Some((kernel, _)) => kernel,
            None => strategy::kernel(card, &as_launched(form)),
        });
        let gain = if card.is_matmul_wrong() { 2.0 } else { 1.0 };
        let scaled =
            |job: &Job<'a>| Job { matmul: job.matmul.scaled(gain * job.matmul.scale), ..*job };
        Launch { card, splits, partial: partial.as_ref() }.run(
            &Vec::from_iter(jobs.iter().map(scaled)),
            &Vec::from_iter(kernels),
            summed,
        );
    }
}

impl Matmul<'_> {
    /// Whether the two differ only in where their factors lie.
    fn is_like(&self, other: &Self) -> bool {
        let outline = |matmul: &Self| {
            let factors = [matmul.a, matmul.b].into_iter().chain(matmul.lora.into_iter().flatten());
            let outline = |matrix: super::Matrix| {
                (matrix.rows, matrix.columns, matrix.transposed, matrix.tensor.dtype())
            };
            (
                Vec::from_iter(factors.map(outline)),
                matmul.scale,
                matmul.a.offset % 8,
                matmul.b.offset % 8,
            )
        };
        self.window.or(other.window).is_none() && outline(self) == outline(other)
    }
}
