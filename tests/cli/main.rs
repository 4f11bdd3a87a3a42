//! The binary and the library, from outside.

mod adapters;
#[cfg(target_os = "linux")]
mod card;
mod data;
mod depth;
mod errors;
mod explaining;
mod families;
mod flags;
mod full;
mod hardware;
mod hub;
mod library;
mod recipes;
mod released;
mod replay;
mod serve;
#[cfg(target_os = "linux")]
mod supervision;
mod support;
mod training;
