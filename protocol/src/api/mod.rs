//! The bodies and query strings of the REST APIs.

pub mod app;
pub mod artifacts;
pub mod caller;
pub mod container;
pub mod event;
pub mod file;
pub mod launch;
pub mod log;
pub mod loss;
pub mod node;
pub mod page;
pub mod queue;
pub mod redaction;
pub mod secrets;
pub mod spec;
mod spec_ranges;
pub mod summary;
pub mod user;
pub mod waiting;
