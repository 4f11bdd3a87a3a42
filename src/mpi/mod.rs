//! MPI, through which the ranks of a job on several machines reach each other.

mod launch;
mod library;
mod mailbox;
mod world;

pub use self::launch::{LIBRARY, Launch, TIMEOUT};
pub use self::mailbox::Message;
pub use self::world::{Backoff, Tag, World};
