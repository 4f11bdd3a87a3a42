//! Stopping work from another thread.

use crate::error::Result;
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, ErrorKind};

thread_local! {
    /// The token of the call that this thread is in, if that can be cancelled.
    static WATCHED: RefCell<Option<CancelToken>> = const { RefCell::new(None) };
}

/// Asks [`plan_cancellable`](crate::plan_cancellable) or
/// [`sample_cancellable`](crate::sample_cancellable) to stop. Its clones share one state, so give
/// one to the thread or the handler that decides.
#[derive(Clone, Debug, Default)]
pub struct CancelToken(Arc<AtomicBool>);

impl CancelToken {
    /// A token that has not been cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes each call that has this token end soon, with [`ErrorKind::Interrupted`].
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Does `work` so that [`check`] heeds this token. Work that was cut short fails in whichever
    /// way it was stopped, so any error after a cancel is reported as that.
    pub(crate) fn watch<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let _outer = Restore(WATCHED.replace(Some(self.clone())));
        check().and_then(|()| work()).or_else(|error| check().and(Err(error)))
    }
}

/// Puts an outer call's token back, also after a panic.
struct Restore(Option<CancelToken>);

impl Drop for Restore {
    fn drop(&mut self) {
        WATCHED.set(self.0.take());
    }
}

/// The token of the call that this thread is in, for another thread to watch.
pub fn watched() -> Option<CancelToken> {
    WATCHED.with_borrow(Clone::clone)
}

/// Fails if the call that this thread is in has been cancelled.
pub fn check() -> Result {
    match WATCHED.with_borrow(|token| token.as_ref().is_some_and(CancelToken::is_cancelled)) {
        true => {
            Err(Error::new(ErrorKind::Interrupted, "cancelled", "call it again with a new token"))
        }
        false => Ok(()),
    }
}
