//! The CPU twin. A task takes some queries of one head, and walks over the keys in tiles.

use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

use super::{Attention, AttentionOutput, MASKED, Sizes};
use crate::Tensor;
use crate::cpu::gemm::{Panels, gemm};
use crate::cpu::math::{exp, fold};
use crate::cpu::{spans, vectorized};

/// Two tiles of scores of this size fit in any recent core's second-level cache. With a power of
/// two for a row, a column's elements would fall into the same few lines of the first.
const QUERIES: usize = 96;
const KEYS: usize = 288;

struct Inputs<'a> {
    sizes: Sizes,
    qkv: [Cow<'a, [f32]>; 3],
    bias: Option<(Cow<'a, [f32]>, [usize; 4])>,
    causal: bool,
}

/// Some of one head's queries. Heads are numbered through the whole batch.
struct Task {
    head: usize,
    queries: Range<usize>,
}

pub fn forward(attention: &Attention, out: &mut Tensor, logsumexp: &mut Tensor) {
    let inputs = Inputs::new(attention);
    let tasks = inputs.tasks();
    let results: Vec<_> = tasks.par_iter().map(|task| inputs.forward(task)).collect();
    out.sum_into(|out| {
        for (task, (rows, _)) in tasks.iter().zip(&results) {
            inputs.merge(out, rows, task.head, task.queries.start);
        }
    });
    let sums: Vec<f32> = results.into_iter().flat_map(|(_, sums)| sums).collect();
    logsumexp.update(|logsumexp| logsumexp.copy_from_slice(&sums));
}

pub fn backward(
    attention: &Attention,
    output: &AttentionOutput,
    grad: &Tensor,
    gradients: &mut [Tensor; 3],
) {
    let inputs = Inputs::new(attention);
    let [out, logsumexp, grad] = [&output.out, &output.logsumexp, grad].map(Tensor::values);
    let tasks = inputs.tasks();
    let results: Vec<_> =
        tasks.par_iter().map(|task| inputs.backward(task, &out, &logsumexp, &grad)).collect();
    for (which, gradient) in gradients.iter_mut().enumerate() {
        gradient.sum_into(|gradient| {
            for (task, result) in tasks.iter().zip(&results) {
                let first = if which == 0 { task.queries.start } else { 0 };
                inputs.merge(gradient, &result[which], task.head, first);
            }
        });
    }
}

impl<'a> Inputs<'a> {
    fn new(attention: &'a Attention) -> Self {
        Self {
            sizes: attention.sizes(),
            qkv: [&attention.q, &attention.k, &attention.v].map(Tensor::values),
            bias: attention.bias.as_ref().map(|bias| (bias.values(), attention.bias_strides())),
            causal: attention.causal,
        }
    }

    /// One task for each head, or several where there are more threads than heads.
    fn tasks(&self) -> Vec<Task> {
        let heads = self.sizes.batch * self.sizes.heads;
        let share = self.sizes.queries.div_ceil(rayon::current_num_threads().div_ceil(heads));
        let parts =
            |head| spans(0..self.sizes.queries, share).map(move |queries| Task { head, queries });
        (0..heads).flat_map(parts).collect()
    }

    /// The task's rows of the result, and their logsumexps.
    fn forward(&self, task: &Task) -> (Vec<f32>, Vec<f32>) {
        let size = self.sizes.head_size;
        let [q, k, v] = self.qkv.each_ref().map(|all| self.split(all, task.head));
        let mut out = vec![0.0; task.queries.len() * size];
        let mut logsumexp = Vec::with_capacity(task.queries.len());
        let mut scores = Vec::new();
        let k = self.packed(&k, true);
        let v = self.packed(&v, false);
        for (queries, out) in
            spans(task.queries.clone(), QUERIES).zip(out.chunks_mut(QUERIES * size))
        {
            let mut running = vec![(MASKED, 0.0f32); queries.len()];
            for ((keys, k), v) in spans(0..self.sizes.keys, KEYS).zip(&k).zip(&v) {
                self.score(&mut scores, task.head, (&q, k), [&queries, &keys]);
                let rows = scores.chunks_mut(keys.len()).zip(out.chunks_mut(size));
                vectorized(
                    #[inline(always)]
                    || {
                        for ((scores, out), (row_max, sum)) in rows.zip(&mut running) {
                            let new_max = fold(scores, *row_max, |a, b| if b > a { b } else { a });
                            let correction = exp(*row_max - new_max);
                            scores.iter_mut().for_each(|score| *score = weight(*score, new_max));
                            out.iter_mut().for_each(|value| *value *= correction);
                            *row_max = new_max;
                            *sum = *sum * correction + fold(scores, 0.0, |a, b| a + b);
                        }
                    },
                );
                gemm(out, true, 1.0, (&scores, false), v);
            }
            for (out, (row_max, sum)) in out.chunks_mut(size).zip(running) {
                let sum = if sum == 0.0 { 1.0 } else { sum };
                out.iter_mut().for_each(|value| *value /= sum);
                logsumexp.push(row_max + sum.ln());
            }
        }
        (out, logsumexp)
    }

    /// The gradient of the task's queries, and their share of those of all keys and values.
    fn backward(&self, task: &Task, out: &[f32], logsumexp: &[f32], grad: &[f32]) -> [Vec<f32>; 3] {
        let size = self.sizes.head_size;
        let scale = self.sizes.scale();
        let [q, k, v] = self.qkv.each_ref().map(|all| self.split(all, task.head));
        let [out, grad] = [out, grad].map(|all| self.split(all, task.head));
        let dot = |(a, b): (&[f32], &[f32])| a.iter().zip(b).map(|(a, b)| a * b).sum();
        let deltas: Vec<f32> = out.chunks(size).zip(grad.chunks(size)).map(dot).collect();
        let logsumexp = &logsumexp[task.head * self.sizes.queries..];

        let [mut dq, mut dk, mut dv] =
            [task.queries.len() * size, k.len(), v.len()].map(|len| vec![0.0; len]);
        let mut weights = Vec::new();
        let mut score_grads = Vec::new();
        let k_across = self.packed(&k, true);
        let v_across = self.packed(&v, true);
        let k = self.packed(&k, false);
        for (queries, dq) in spans(task.queries.clone(), QUERIES).zip(dq.chunks_mut(QUERIES * size))
        {
            let key_gradients = dk.chunks_mut(KEYS * size).zip(dv.chunks_mut(KEYS * size));
            let [q_panels, grad_panels] =
                [&q, &grad].map(|all| Panels::of(self.rows(all, &queries), size, false));
            for (tile, (keys, (dk, dv))) in
                spans(0..self.sizes.keys, KEYS).zip(key_gradients).enumerate()
            {
                self.score(&mut weights, task.head, (&q, &k_across[tile]), [&queries, &keys]);
                score_grads.resize(weights.len(), 0.0);
                gemm(
                    &mut score_grads,
                    false,
                    1.0,
                    (self.rows(&grad, &queries), false),
                    &v_across[tile],
                );
                let rows = weights.chunks_mut(keys.len()).zip(score_grads.chunks_mut(keys.len()));
                vectorized(
                    #[inline(always)]
                    || {
                        for ((weights, score_grads), query) in rows.zip(queries.clone()) {
                            let lse = logsumexp[query];
                            let delta = deltas[query];
                            for (score, score_grad) in weights.iter_mut().zip(score_grads) {
                                *score = weight(*score, lse);
                                *score_grad = *score * (*score_grad - delta);
                            }
                        }
                    },
                );
                gemm(dv, true, 1.0, (&weights, true), &grad_panels);
                gemm(dk, true, scale, (&score_grads, true), &q_panels);
                gemm(dq, true, scale, (&score_grads, false), &k[tile]);
            }
        }
        [dq, dk, dv]
    }

    /// Fills `scores` with one tile, scaled, biased and masked.
    fn score(
        &self,
        scores: &mut Vec<f32>,
        head: usize,
        (q, k): (&[f32], &Panels),
        [queries, keys]: [&Range<usize>; 2],
    ) {
        scores.resize(queries.len() * keys.len(), 0.0);
        gemm(scores, false, self.sizes.scale(), (self.rows(q, queries), false), k);
        for (row, query) in scores.chunks_mut(keys.len()).zip(queries.clone()) {
            if let Some((bias, strides)) = &self.bias {
                let start = head / self.sizes.heads * strides[0]
                    + head % self.sizes.heads * strides[1]
                    + query * strides[2];
                for (score, key) in row.iter_mut().zip(keys.clone()) {
                    *score += bias[start + key * strides[3]];
                }
            }
            if self.causal {
                row[(query + 1).saturating_sub(keys.start).min(keys.len())..].fill(MASKED);
            }
        }
    }

    /// One head of a tensor, as a dense matrix.
    fn split(&self, all: &[f32], head: usize) -> Vec<f32> {
        let Sizes { batch, heads, head_size, .. } = self.sizes;
        let picture = &all[head / heads * (all.len() / batch)..][..all.len() / batch];
        let rows: Vec<_> = picture.chunks(head_size).skip(head % heads).step_by(heads).collect();
        rows.concat()
    }

    /// Adds one head's `rows` into a tensor, from token `first` on.
    fn merge(&self, all: &mut [f32], rows: &[f32], head: usize, first: usize) {
        let Sizes { batch, heads, head_size, .. } = self.sizes;
        let start = head / heads * (all.len() / batch) + (first * heads + head % heads) * head_size;
        for (target, row) in all[start..].chunks_mut(heads * head_size).zip(rows.chunks(head_size))
        {
            target.iter_mut().zip(row).for_each(|(target, value)| *target += value);
        }
    }

    fn rows<'b>(&self, head: &'b [f32], tokens: &Range<usize>) -> &'b [f32] {
        let size = self.sizes.head_size;
        &head[tokens.start * size..tokens.end * size]
    }

    /// Each tile of a head's keys or values, as a right factor.
    fn packed(&self, head: &[f32], transposed: bool) -> Vec<Panels> {
        let size = self.sizes.head_size;
        head.chunks(KEYS * size).map(|tile| Panels::of(tile, size, transposed)).collect()
    }
}

#[inline(always)]
fn weight(score: f32, row_max: f32) -> f32 {
    if score <= MASKED { 0.0 } else { exp(score - row_max) }
}
