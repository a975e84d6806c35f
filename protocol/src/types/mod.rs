//! The value types that every message is built from. They import nothing else of this crate.

pub mod account;
pub mod capabilities;
pub mod environment;
pub mod ids;
pub mod placement;
pub mod problem;
pub mod resources;
pub mod slot;
pub mod time;
pub mod timers;
