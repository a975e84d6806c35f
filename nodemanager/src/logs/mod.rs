//! Reads containers' logs, while they run and afterwards.

pub mod log_files;
pub mod stream_reader;
