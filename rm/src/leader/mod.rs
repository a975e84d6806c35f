//! What runs around the state machine: election, the event loop, commits, retention, subscriptions and metrics.

pub mod commands;
mod committer;
pub mod context;
pub mod election;
mod event_loop;
pub mod file_store;
pub mod history;
pub mod metrics;
pub mod queue_file;
mod retention;
mod unchecked_history;
mod watchers;
