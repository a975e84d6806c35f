//! Write a framework that runs on Heddle.
//!
//! A [`Driver`] keeps groups of executors running and reports their events:
//!
//! ```no_run
//! use heddle_am_client::{AppSpec, Driver, Event, ExecutorGroup};
//!
//! # async fn example() -> heddle_am_client::Result<()> {
//! let workers = ExecutorGroup::new(4, ["sh", "-c", "echo hello from $HEDDLE_INDEX"]);
//! let driver = Driver::start(AppSpec::new([workers])).await?;
//! while let Some(event) = driver.next_event().await? {
//!     if let Event::Ended(executor, reason) = event {
//!         println!("{}: {reason}", executor.slot);
//!     }
//! }
//! driver.stop().await
//! # }
//! ```
//!
//! At a lower level, an [`ApplicationMaster`] requests containers and launches them individually, and a
//! [`Client`] calls the REST API as a user. Both retry, follow the leader and renew tokens automatically.

mod allocate_session;
mod artifacts;
mod built_in;
mod client;
mod connection;
mod driver;
mod error;
mod logs;
mod master;
mod node_launcher;
mod pool;
mod settings;
mod upload;

pub use artifacts::DownloadedOutputs;
pub use built_in::run_built_in_am;
pub use client::{AppQuery, Client};
pub use driver::{Driver, Event, Executor};
pub use error::{Error, Result};
/// All wire types.
pub use heddle_protocol as protocol;
pub use heddle_protocol::{
    AppId, AppSpec, Bytes, ContainerId, Cpus, ExecutorGroup, FileSpec, GangSpec, GangStyle, Launch, LossKind,
    LossReason, Outcome, Placement, Resources, Restart, Signal, StdinMode, Warning,
    am::{AllocateResponse, Ask, Grant},
};
pub use heddle_transport::{ConnectionConfig, Urls, tls::CaBundle};
pub use logs::{LogChunk, LogReader};
pub use master::ApplicationMaster;
pub use settings::{Overrides, Settings, get_default_directory};
pub use upload::Progress;

/// An AM's decisions, free of I/O, so that a simulator can drive them.
#[doc(hidden)]
pub mod logic {
    pub use crate::{
        allocate_session::AllocateSession,
        pool::{Action, ExecutorChange, Pool},
    };
}
