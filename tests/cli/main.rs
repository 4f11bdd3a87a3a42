//! The binary and the library, from outside.

#[cfg(target_os = "linux")]
mod card;
mod errors;
mod hub;
mod library;
mod replay;
#[cfg(target_os = "linux")]
mod supervision;
mod support;
mod training;
