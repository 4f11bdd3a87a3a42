//! The work of each command but `train`. These report events and print nothing.

pub mod bench;
pub mod data;
pub mod demo;
pub mod depth;
pub mod devices;
pub mod doctor;
pub mod kernels;
pub mod plan;
pub mod replay;
pub mod sample;
