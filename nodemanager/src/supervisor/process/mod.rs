//! Starts, confines, measures and reaps processes.

pub mod cgroup;
#[allow(unsafe_code)]
pub mod launcher;
pub mod reaper;
pub mod tree;
pub mod usage_sampler;
