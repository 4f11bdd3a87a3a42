//! Sums the replicas' gradients, bucket by bucket, while their backward passes still go on.
//!
//! A rank adds its replicas' numbers in the order of their seats. It sends each bucket to the rank
//! whose shard has it, and that adds the others' to its own in the order of their ranks. So the sum
//! does not depend on who finishes first.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

use rayon::prelude::*;

use super::transfer::WINDOW;
use crate::error::Result;
use crate::host_buffer::release;
use crate::mpi::{Message, Tag, World};
use crate::train::optimizer::Shard;

/// A shard has about this many buckets, within these bounds on their numbers.
const BUCKETS: usize = 8;
const BUCKET_LEN: [usize; 2] = [1 << 12, 1 << 21];
/// The numbers that one thread adds at a time.
const PART: usize = 1 << 15;

/// For each rank, the buckets of its shard in the order in which a backward pass finishes them: the
/// denoiser's from its end, and then any text encoders'.
pub fn buckets(shards: &[Shard], text_start: Option<usize>) -> Vec<VecDeque<Range<usize>>> {
    let of_shard = |Shard { range, of, .. }: &Shard| {
        let len = (range.len() / BUCKETS).clamp(BUCKET_LEN[0], BUCKET_LEN[1]);
        let text_start = text_start.unwrap_or(*of).clamp(range.start, range.end);
        let cut = |part: Range<usize>| {
            part.clone().step_by(len).map(move |start| start..part.end.min(start + len))
        };
        let mut buckets =
            Vec::from_iter(cut(range.start..text_start).chain(cut(text_start..range.end)));
        buckets.sort_by_key(|bucket| (bucket.start >= text_start, Reverse(bucket.start)));
        buckets.into()
    };
    shards.iter().map(of_shard).collect()
}

/// One replica's gradient.
pub struct Term<'a> {
    gradient: &'a [f32],
    /// What its loss was scaled by.
    pub factor: f32,
    /// Its parts that are final, in order and joined where they touch.
    finals: Vec<Range<usize>>,
    /// Of what has been added so far.
    pub is_finite: bool,
}

impl<'a> Term<'a> {
    pub fn new(gradient: &'a [f32], factor: f32) -> Self {
        Self { gradient, factor, finals: Vec::new(), is_finite: true }
    }

    pub fn finish(&mut self, part: Range<usize>) {
        let first = self.finals.partition_point(|other| other.end < part.start);
        let last = self.finals.partition_point(|other| other.start <= part.end);
        let join = |all: Range<usize>, other: &Range<usize>| {
            all.start.min(other.start)..all.end.max(other.end)
        };
        let joined = self.finals[first..last].iter().fold(part, join);
        self.finals.splice(first..last, [joined]);
    }

    fn has(&self, bucket: &Range<usize>) -> bool {
        self.finals.iter().any(|part| part.start <= bucket.start && bucket.end <= part.end)
    }
}

pub struct Sum<'a> {
    world: &'a World,
    pub terms: Vec<Term<'a>>,
    /// The rank's shard of the sum, and where that starts in the flat list.
    total: &'a mut [f32],
    start: usize,
    /// For each rank, the buckets of its shard that this one has yet to add or to send.
    left: Vec<VecDeque<Range<usize>>>,
    /// The other ranks that have terms, each with its part of the next bucket if that has come.
    senders: Vec<(usize, Option<Message>)>,
    /// Of the buckets of `total` that are done.
    pub squares: f64,
}

impl<'a> Sum<'a> {
    pub fn new(
        world: &'a World,
        terms: Vec<Term<'a>>,
        (total, start): (&'a mut [f32], usize),
        mut buckets: Vec<VecDeque<Range<usize>>>,
        senders: impl Iterator<Item = usize>,
    ) -> Self {
        if terms.is_empty() {
            world.others().for_each(|rank| buckets[rank].clear());
        }
        let senders = senders.map(|rank| (rank, None)).collect();
        Self { world, terms, total, start, left: buckets, senders, squares: 0.0 }
    }

    pub fn is_done(&self) -> Result<bool> {
        Ok(self.left.iter().all(VecDeque::is_empty) && self.world.is_delivered()?)
    }

    /// Does what can be done now, and says whether there was anything.
    pub fn advance(&mut self) -> Result<bool> {
        let mut has_progressed = self.add_own()?;
        for to in self.world.others() {
            let has_room = self.world.backlog(to, Tag::Data)? < WINDOW;
            if let Some(bucket) =
                self.left[to].pop_front_if(|bucket| has_room && is_final(&self.terms, bucket))
            {
                let mut message = Message::zeros(4 * bucket.len());
                add_terms(&mut self.terms, bucket, message.values_mut());
                self.world.send(to, Tag::Data, message)?;
                has_progressed = true;
            }
        }
        Ok(has_progressed)
    }

    fn add_own(&mut self) -> Result<bool> {
        let left = &mut self.left[self.world.rank];
        if left.is_empty() {
            return Ok(false);
        }
        for (from, part) in self.senders.iter_mut().filter(|(_, part)| part.is_none()) {
            *part = self.world.receive(*from, Tag::Data)?;
        }
        let have_come = self.senders.iter().all(|(_, part)| part.is_some());
        let Some(bucket) = left.pop_front_if(|bucket| have_come && is_final(&self.terms, bucket))
        else {
            return Ok(false);
        };

        let total = &mut self.total[bucket.start - self.start..bucket.end - self.start];
        total.fill(0.0);
        add_terms(&mut self.terms, bucket, total);
        for part in self.senders.iter_mut().filter_map(|(_, part)| part.take()) {
            add(total, part.values(), 1.0);
        }
        let squares =
            |part: &[f32]| part.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>();
        self.squares += total.par_chunks(PART).map(squares).collect::<Vec<_>>().iter().sum::<f64>();
        release(total);
        Ok(true)
    }
}

fn is_final(terms: &[Term], bucket: &Range<usize>) -> bool {
    terms.iter().all(|term| term.has(bucket))
}

fn add_terms(terms: &mut [Term], bucket: Range<usize>, sums: &mut [f32]) {
    for term in terms {
        let values = &term.gradient[bucket.clone()];
        term.is_finite &= add(sums, values, term.factor.recip());
        release(values);
    }
}

/// Returns whether the `values` are finite.
fn add(sums: &mut [f32], values: &[f32], factor: f32) -> bool {
    let add_part = |(sums, values): (&mut [f32], &[f32])| {
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
        values.iter().fold(true, |all, value| all & value.is_finite())
    };
    sums.par_chunks_mut(PART)
        .zip(values.par_chunks(PART))
        .map(add_part)
        .reduce(|| true, |a, b| a & b)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::random;
    use crate::train::optimizer::TensorShape;

    const LEN: usize = 40_000;
    const PARTS: usize = 10;

    proptest! {
        #![proptest_config(crate::testing::seeded(16))]

        #[test]
        fn the_sum_is_the_same_in_whatever_order_the_parts_become_final(
            order in Just(Vec::from_iter(0..3 * PARTS)).prop_shuffle(),
            text_start in prop::option::of(0..LEN),
        ) {
            let gradients = [0, 1, 2].map(|seat| random::normal(&mut random::generator(0, "", &[seat]), LEN));
            let factors = [1.0, 1024.0, 1.0];
            let world = World::alone();
            let mut total = vec![f32::NAN; LEN];
            let terms = gradients.iter().zip(factors).map(|(all, factor)| Term::new(all, factor)).collect();
            let buckets = buckets(&Shard::all(&[TensorShape::new(&[LEN])], 1), text_start);
            let mut sum = Sum::new(&world, terms, (&mut total, 0), buckets, std::iter::empty());
            for turn in order {
                prop_assert!(!sum.is_done().unwrap());
                let start = turn % PARTS * LEN / PARTS;
                sum.terms[turn / PARTS].finish(start..start + LEN / PARTS);
                while sum.advance().unwrap() {}
            }
            prop_assert!(sum.is_done().unwrap());
            let [a, b, c] = &gradients;
            prop_assert!((0..LEN).all(|place| total[place] == a[place] + b[place] / 1024.0 + c[place]));
        }
    }

    #[test]
    fn the_end_of_the_denoiser_is_summed_before_its_start_is_final() {
        let world = World::alone();
        let (gradient, mut total) = (vec![1.0; LEN], vec![0.0; LEN]);
        let buckets = buckets(&Shard::all(&[TensorShape::new(&[LEN])], 1), Some(30_000));
        let mut sum = Sum::new(
            &world,
            vec![Term::new(&gradient, 1.0)],
            (&mut total, 0),
            buckets,
            std::iter::empty(),
        );
        sum.terms[0].finish(12_000..30_000);
        while sum.advance().unwrap() {}
        assert_eq!(sum.squares, 15_000.0);
    }
}
