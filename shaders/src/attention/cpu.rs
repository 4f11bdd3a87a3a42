//! The CPU twin. A task takes one key head and some queries of its group of heads, and walks over
//! the keys in tiles.

use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

use super::{Attention, AttentionOutput, MASKED, Sizes};
use crate::Tensor;
use crate::cpu::gemm::{Panels, gemm};
use crate::cpu::math::{dot, exp, fold};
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

/// Some queries of the heads that share a key head. Heads are numbered through the whole batch.
struct Task {
    key_head: usize,
    heads: Range<usize>,
    queries: Range<usize>,
}

/// A task's gradient of the queries of each head, and its share of those of the keys and values.
struct Gradients {
    queries: Vec<Vec<f32>>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

pub fn forward(attention: &Attention, out: &mut Tensor, logsumexp: &mut Tensor) {
    let inputs = Inputs::new(attention);
    let tasks = inputs.tasks();
    let results: Vec<_> = tasks.par_iter().map(|task| inputs.forward(task)).collect();
    let each_head = || {
        let firsts = |task: &Task| {
            let first = task.queries.start;
            task.heads.clone().map(move |head| (head, first))
        };
        tasks.iter().flat_map(firsts).zip(results.iter().flatten())
    };
    out.sum_into(|out| {
        for ((head, first), (rows, _)) in each_head() {
            inputs.merge(out, rows, head, inputs.sizes.heads, first);
        }
    });
    logsumexp.update(|logsumexp| {
        for ((head, first), (_, sums)) in each_head() {
            logsumexp[head * inputs.sizes.queries + first..][..sums.len()].copy_from_slice(sums);
        }
    });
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
    let [dq, dk, dv] = gradients;
    dq.sum_into(|dq| {
        for (task, result) in tasks.iter().zip(&results) {
            for (head, rows) in task.heads.clone().zip(&result.queries) {
                inputs.merge(dq, rows, head, inputs.sizes.heads, task.queries.start);
            }
        }
    });
    let merge_keys = |gradient: &mut Tensor, part: fn(&Gradients) -> &[f32]| {
        gradient.sum_into(|gradient| {
            for (task, result) in tasks.iter().zip(&results) {
                inputs.merge(gradient, part(result), task.key_head, inputs.sizes.key_heads(), 0);
            }
        });
    };
    merge_keys(dk, |result| &result.keys);
    merge_keys(dv, |result| &result.values);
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

    /// One task for each key head, or several where there are more threads than those.
    fn tasks(&self) -> Vec<Task> {
        let Sizes { batch, group, queries, .. } = self.sizes;
        let key_heads = batch * self.sizes.key_heads();
        let share = queries.div_ceil(rayon::current_num_threads().div_ceil(key_heads));
        let parts = |key_head| {
            let heads = key_head * group..(key_head + 1) * group;
            spans(0..queries, share).map(move |queries| Task {
                key_head,
                heads: heads.clone(),
                queries,
            })
        };
        (0..key_heads).flat_map(parts).collect()
    }

    /// For each of the task's heads, its rows of the result and their logsumexps.
    fn forward(&self, task: &Task) -> Vec<(Vec<f32>, Vec<f32>)> {
        if self.sizes.queries == 1 {
            return task.heads.clone().map(|head| self.forward_lone(task, head)).collect();
        }
        let [k, v] = self.keys_and_values(task);
        let k = self.packed(&k, true);
        let v = self.packed(&v, false);
        task.heads.clone().map(|head| self.forward_head(task, head, [&k, &v])).collect()
    }

    fn forward_head(
        &self,
        task: &Task,
        head: usize,
        [k, v]: [&[Panels]; 2],
    ) -> (Vec<f32>, Vec<f32>) {
        let size = self.sizes.head_size;
        let q = self.split(&self.qkv[0], head, self.sizes.heads);
        let mut out = vec![0.0; task.queries.len() * size];
        let mut logsumexp = Vec::with_capacity(task.queries.len());
        let mut scores = Vec::new();
        for (queries, out) in
            spans(task.queries.clone(), QUERIES).zip(out.chunks_mut(QUERIES * size))
        {
            let mut running = vec![(MASKED, 0.0f32); queries.len()];
            let tiles = spans(0..self.sizes.keys, KEYS).zip(k).zip(v);
            for ((keys, k), v) in
                tiles.take_while(|((keys, _), _)| !self.causal || keys.start < queries.end)
            {
                self.score(&mut scores, head, (&q, k), [&queries, &keys]);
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

    /// A single query, as when a language model writes, reads the keys and values where they lie.
    /// Packing them would take longer than using them.
    fn forward_lone(&self, task: &Task, head: usize) -> (Vec<f32>, Vec<f32>) {
        let Sizes { keys, head_size, .. } = self.sizes;
        let key_heads = self.sizes.key_heads();
        let first = task.key_head / key_heads * keys * key_heads + task.key_head % key_heads;
        let [k, v] = [1, 2]
            .map(|which| self.qkv[which].chunks_exact(head_size).skip(first).step_by(key_heads));
        let q = &self.qkv[0][head * head_size..][..head_size];
        let mut scores = vec![0.0; keys];
        let mut out = vec![0.0; head_size];
        let logsumexp = vectorized(
            #[inline(always)]
            || {
                for (score, key) in scores.iter_mut().zip(k) {
                    *score = self.sizes.scale() * dot(q, key);
                }
                self.mask(&mut scores, head, 0, &(0..keys));
                let row_max = fold(&scores, MASKED, |a, b| if b > a { b } else { a });
                scores.iter_mut().for_each(|score| *score = weight(*score, row_max));
                let sum = fold(&scores, 0.0, |a, b| a + b);
                let sum = if sum == 0.0 { 1.0 } else { sum };
                for (score, values) in scores.iter().zip(v) {
                    let share = score / sum;
                    out.iter_mut().zip(values).for_each(|(out, value)| *out += share * value);
                }
                row_max + sum.ln()
            },
        );
        (out, vec![logsumexp])
    }

    fn backward(&self, task: &Task, out: &[f32], logsumexp: &[f32], grad: &[f32]) -> Gradients {
        let [k, v] = self.keys_and_values(task);
        let mut sums =
            Gradients { queries: Vec::new(), keys: vec![0.0; k.len()], values: vec![0.0; v.len()] };
        let packed = [self.packed(&k, true), self.packed(&v, true), self.packed(&k, false)];
        for head in task.heads.clone() {
            self.backward_head(task, head, [out, logsumexp, grad], &packed, &mut sums);
        }
        sums
    }

    fn backward_head(
        &self,
        task: &Task,
        head: usize,
        [out, logsumexp, grad]: [&[f32]; 3],
        [k_across, v_across, k]: &[Vec<Panels>; 3],
        sums: &mut Gradients,
    ) {
        let size = self.sizes.head_size;
        let scale = self.sizes.scale();
        let [q, out, grad] =
            [&*self.qkv[0], out, grad].map(|all| self.split(all, head, self.sizes.heads));
        let delta = |(a, b): (&[f32], &[f32])| a.iter().zip(b).map(|(a, b)| a * b).sum();
        let deltas: Vec<f32> = out.chunks(size).zip(grad.chunks(size)).map(delta).collect();
        let logsumexp = &logsumexp[head * self.sizes.queries..];

        let Gradients { keys: dk, values: dv, .. } = sums;
        let mut dq = vec![0.0; task.queries.len() * size];
        let mut weights = Vec::new();
        let mut score_grads = Vec::new();
        for (queries, dq) in spans(task.queries.clone(), QUERIES).zip(dq.chunks_mut(QUERIES * size))
        {
            let key_gradients = dk.chunks_mut(KEYS * size).zip(dv.chunks_mut(KEYS * size));
            let [q_panels, grad_panels] =
                [&q, &grad].map(|all| Panels::of(self.rows(all, &queries), size, false));
            for (tile, (keys, (dk, dv))) in
                spans(0..self.sizes.keys, KEYS).zip(key_gradients).enumerate()
            {
                self.score(&mut weights, head, (&q, &k_across[tile]), [&queries, &keys]);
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
        sums.queries.push(dq);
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
            self.mask(row, head, query, keys);
        }
    }

    /// Biases and masks one query's scores of some `keys`.
    #[inline(always)]
    fn mask(&self, row: &mut [f32], head: usize, query: usize, keys: &Range<usize>) {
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

    fn keys_and_values(&self, task: &Task) -> [Vec<f32>; 2] {
        let [_, k, v] = &self.qkv;
        [k, v].map(|all| self.split(all, task.key_head, self.sizes.key_heads()))
    }

    /// One head of a tensor that has `heads` for each token, as a dense matrix.
    fn split(&self, all: &[f32], head: usize, heads: usize) -> Vec<f32> {
        let Sizes { batch, head_size, .. } = self.sizes;
        let picture = &all[head / heads * (all.len() / batch)..][..all.len() / batch];
        let rows: Vec<_> = picture.chunks(head_size).skip(head % heads).step_by(heads).collect();
        rows.concat()
    }

    /// Adds one head's `rows` into such a tensor, from token `first` on.
    fn merge(&self, all: &mut [f32], rows: &[f32], head: usize, heads: usize, first: usize) {
        let Sizes { batch, head_size, .. } = self.sizes;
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
