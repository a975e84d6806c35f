//! YARN's client, AM and container protocols, as calls on the daemons' services.

mod am;
pub mod apps;
pub mod call;
pub mod caller;
pub mod cluster;
pub mod control;
mod dispatch;
pub mod node;
pub mod submit;
mod tokens;
