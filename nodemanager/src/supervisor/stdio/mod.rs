//! A container's standard streams.

pub mod input;
pub mod output;
