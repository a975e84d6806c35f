//! Heddle's resource manager.
//!
//! Each layer imports only those to its right:
//! `daemon` → `rest`, `web` → [`service`] → `leader` → [`state`], [`store`], `blob_store` → [`records`].

mod blob_store;
mod daemon;
mod leader;
pub mod records;
mod rest;
pub mod service;
pub mod state;
mod state_directory;
pub mod store;
mod web;

pub use blob_store::quota::{SizeOption, SizeOptions};
pub use daemon::{Error, ListenConfig, Options, ResourceManager, backup};
pub use state_directory::StateDirectory;
