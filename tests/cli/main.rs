//! The binary and the library, from outside.

mod adapters;
mod base_loras;
#[cfg(target_os = "linux")]
mod card;
#[cfg(target_os = "linux")]
mod cards;
mod changing;
mod checkpoints;
mod comparing;
mod data;
mod depth;
mod editing;
mod engines;
mod errors;
mod explaining;
mod families;
mod flags;
mod formats;
mod full;
mod hardware;
#[cfg(target_os = "linux")]
mod histories;
mod hub;
mod keeping;
mod library;
#[cfg(target_os = "linux")]
mod limits;
mod lora_files;
mod lora_tools;
#[cfg(target_os = "linux")]
mod mpi;
mod optimizers;
mod recipes;
mod released;
mod replay;
mod serve;
mod singan;
#[cfg(target_os = "linux")]
mod supervision;
mod support;
mod toolkit;
mod training;
mod vision;
mod warnings;
