//! Moves long lists between ranks, a few pieces at a time, so that no rank holds a second copy.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crate::error::Result;
use crate::host_buffer::release;
use crate::mpi::{Backoff, Message, Tag, World};

const PIECE_BYTES: usize = 1 << 20;
/// The messages that may be on their way to one rank.
pub const WINDOW: usize = 2;

/// Sends each of `outgoing` to its rank and fills each of `incoming` from its rank, all at once.
/// Two ranks must list what passes between them in the same order.
pub fn transfer<'a>(
    world: &World,
    outgoing: impl IntoIterator<Item = (usize, &'a [u8])>,
    incoming: impl IntoIterator<Item = (usize, &'a mut [u8])>,
) -> Result {
    let mut sending = BTreeMap::<_, VecDeque<_>>::new();
    let mut receiving = BTreeMap::<_, VecDeque<_>>::new();
    for (to, bytes) in outgoing {
        sending.entry(to).or_default().extend(bytes.chunks(PIECE_BYTES));
    }
    for (from, bytes) in incoming {
        receiving.entry(from).or_default().extend(bytes.chunks_mut(PIECE_BYTES));
    }

    let mut backoff = Backoff::new();
    loop {
        let mut has_progressed = false;
        for (&to, pieces) in &mut sending {
            if world.backlog(to, Tag::Data)? < WINDOW
                && let Some(piece) = pieces.pop_front()
            {
                world.send(to, Tag::Data, Message::of(piece))?;
                release(piece);
                has_progressed = true;
            }
        }
        for (&from, pieces) in receiving.iter_mut().filter(|(_, pieces)| !pieces.is_empty()) {
            if let Some(message) = world.receive(from, Tag::Data)?
                && let Some(piece) = pieces.pop_front()
            {
                piece.copy_from_slice(message.values());
                release(piece);
                has_progressed = true;
            }
        }
        let is_through =
            sending.values().all(VecDeque::is_empty) && receiving.values().all(VecDeque::is_empty);
        if is_through && world.is_delivered()? {
            return Ok(());
        }
        backoff.rest(has_progressed);
    }
}

/// Gives every rank each rank's part of a list. The `parts` are bytes, and follow each other.
pub fn all_gather(world: &World, list: &mut [f32], parts: &[Range<usize>]) -> Result {
    let mut rest: &mut [u8] = bytemuck::cast_slice_mut(list);
    let cut =
        |part: &Range<usize>| rest.split_off_mut(..part.len()).expect("the parts are the list's");
    let mut parts = Vec::from_iter(parts.iter().map(cut).enumerate());
    let own: &[u8] = parts.remove(world.rank).1;
    transfer(world, world.others().map(|to| (to, own)), parts)
}
