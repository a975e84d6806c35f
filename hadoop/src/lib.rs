//! Hadoop YARN's protocols, on the same ports as Heddle's own.
//!
//! This crate only translates, and keeps no state beyond a connection. Each request becomes calls on the daemon's
//! service, with the caller's own token.

mod config;
mod convert;
mod exception;
#[doc(hidden)]
pub mod fuzzing;
pub mod launch;
mod protocols;
mod rest;
mod rpc;
#[doc(hidden)]
pub mod testing;
mod wire;

use heddle_nodemanager::NodeService;
use heddle_rm::service::ResourceManagerService;
use heddle_transport::ProtocolExtension;

pub use self::config::{queues, site};

/// The client and AM protocols, and YARN's REST API.
pub fn build_manager_extension(allows_remote_peers: bool) -> ProtocolExtension<ResourceManagerService> {
    let (build_routes, serve_connection) = (rest::create_manager_routes, rpc::serve_rpc_connection);
    ProtocolExtension { magic: wire::MAGIC, allows_remote_peers, build_routes, serve_connection }
}

/// The container protocol, and the links to logs.
pub fn build_node_extension(allows_remote_peers: bool) -> ProtocolExtension<NodeService> {
    let (build_routes, serve_connection) = (rest::create_node_routes, rpc::serve_rpc_connection);
    ProtocolExtension { magic: wire::MAGIC, allows_remote_peers, build_routes, serve_connection }
}
