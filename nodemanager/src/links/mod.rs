//! The connections to the resource manager and to the supervisors. Nothing slow runs in them.

mod account_resolver;
pub mod join;
pub mod resource_manager;
pub mod supervisor;
