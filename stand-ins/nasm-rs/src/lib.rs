//! Empty, as only rav1d's `asm` feature calls this crate. The real one brings three more.
