//! The messages that are on their way. It owns their memory, so that a caller may give up at any time.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::mem::ManuallyDrop;

use super::library::{ANY_TAG, Mpi, Request};

/// The rank that a failed call was to or from, and what it says.
pub type Result<T = ()> = std::result::Result<T, (usize, String)>;

/// A rank, and a tag.
type Lane = (usize, c_int);

/// Bytes that are aligned for any number.
pub struct Message {
    words: Vec<u64>,
    len: usize,
}

impl Message {
    pub fn zeros(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(8)], len }
    }

    pub fn of<T: bytemuck::Pod>(values: &[T]) -> Self {
        let mut message = Self::zeros(size_of_val(values));
        message.values_mut().copy_from_slice(values);
        message
    }

    pub fn values<T: bytemuck::Pod>(&self) -> &[T] {
        &bytemuck::cast_slice(&self.words)[..self.len / size_of::<T>()]
    }

    pub fn values_mut<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len / size_of::<T>()]
    }
}

/// The library may use its memory until it is complete, so one that is not is never freed.
struct Transfer(Request, ManuallyDrop<Message>);

pub struct Mailbox {
    pub mpi: Box<dyn Mpi>,
    outgoing: BTreeMap<Lane, VecDeque<Transfer>>,
    incoming: BTreeMap<Lane, Transfer>,
    pub sent_bytes: u64,
}

impl Mailbox {
    pub fn new(mpi: Box<dyn Mpi>) -> Self {
        Self { mpi, outgoing: BTreeMap::new(), incoming: BTreeMap::new(), sent_bytes: 0 }
    }

    pub fn send(&mut self, to: usize, tag: c_int, message: Message) -> Result {
        self.backlog(to, tag)?;
        let message = ManuallyDrop::new(message);
        // SAFETY: the transfer keeps the message.
        let request =
            unsafe { self.mpi.send(message.values(), to, tag) }.map_err(|why| (to, why))?;
        self.sent_bytes += message.len as u64;
        self.outgoing.entry((to, tag)).or_default().push_back(Transfer(request, message));
        Ok(())
    }

    /// How many messages their receiver has not yet taken.
    pub fn backlog(&mut self, to: usize, tag: c_int) -> Result<usize> {
        let Some(queue) = self.outgoing.get_mut(&(to, tag)) else { return Ok(0) };
        while let Some(Transfer(request, _)) = queue.front_mut()
            && self.mpi.is_complete(request).map_err(|why| (to, why))?
        {
            drop(queue.pop_front().map(|sent| ManuallyDrop::into_inner(sent.1)));
        }
        Ok(queue.len())
    }

    /// The same for all ranks and tags.
    pub fn whole_backlog(&mut self) -> Result<usize> {
        let lanes = Vec::from_iter(self.outgoing.keys().copied());
        lanes.into_iter().map(|(to, tag)| self.backlog(to, tag)).sum()
    }

    /// The next message, if all of it has come.
    pub fn receive(&mut self, from: usize, tag: c_int) -> Result<Option<Message>> {
        let failed = |why| (from, why);
        let mut transfer = match self.incoming.remove(&(from, tag)) {
            Some(begun) => begun,
            None => {
                let Some(len) = self.mpi.probe(from, tag).map_err(failed)? else { return Ok(None) };
                let mut message = ManuallyDrop::new(Message::zeros(len));
                // SAFETY: the transfer keeps the message, and gives it up only once it is complete.
                let request = unsafe { self.mpi.receive(message.values_mut(), from, tag) };
                Transfer(request.map_err(failed)?, message)
            }
        };
        if self.mpi.is_complete(&mut transfer.0).map_err(failed)? {
            return Ok(Some(ManuallyDrop::into_inner(transfer.1)));
        }
        self.incoming.insert((from, tag), transfer);
        Ok(None)
    }

    /// Takes and drops whatever these many ranks have sent. Returns whether nothing is under way.
    pub fn drain(&mut self, ranks: usize) -> Result<bool> {
        let begun = Vec::from_iter(self.incoming.keys().copied());
        for (from, tag) in begun.into_iter().chain((0..ranks).map(|from| (from, ANY_TAG))) {
            self.receive(from, tag)?;
        }
        Ok(self.whole_backlog()? == 0 && self.incoming.is_empty())
    }
}
