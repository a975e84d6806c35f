//! Heddle's node manager, and the supervisor that is the parent of its containers.
//!
//! The node manager decides and reports ([`container_table`]); the supervisor runs processes and outlives it.
//!
//! A module imports only from the lines below its own:
//!
//! ```text
//! daemon
//! rest, links, maintenance
//! service
//! logs                  supervisor
//! node_state            localization
//! container_table
//! supervisor_protocol, storage
//! os, error
//! ```

pub mod container_table;
mod daemon;
mod error;
mod links;
pub mod localization;
mod logs;
mod maintenance;
mod node_state;
mod os;
mod rest;
mod service;
mod storage;
pub mod supervisor;
pub mod supervisor_protocol;

pub use daemon::{NodeManager, Options};
pub use error::Error;
pub use links::join::JoinSource;
pub use os::machine::{GpuDevices, detect_resources, get_host_name};
pub use service::{ByteStream, LogContent, NodeService};
pub use storage::retained_files::RetentionConfig;
