//! A second protocol on a daemon's port.

use std::sync::Arc;

use axum::Router;
use futures_util::future::BoxFuture;
use tokio::net::TcpStream;

use crate::Peer;

/// `S` is the daemon's service, which the protocol calls.
pub struct ProtocolExtension<S> {
    /// The first bytes of its connections. Neither HTTP nor TLS may have the same first byte.
    pub magic: &'static [u8],
    /// The protocol is not encrypted, so otherwise only this machine is served.
    pub allows_remote_peers: bool,
    /// The HTTP routes that it adds to the daemon's own.
    pub build_routes: fn(Arc<S>) -> Router,
    /// The last argument is false for a peer that must be rejected, so that the protocol can send the reason.
    pub serve_connection: fn(TcpStream, Arc<S>, Peer, bool) -> BoxFuture<'static, ()>,
}

// Deriving these traits would require them of `S` too.
impl<S> std::fmt::Debug for ProtocolExtension<S> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("ProtocolExtension").field("magic", &self.magic).finish_non_exhaustive()
    }
}

impl<S> Copy for ProtocolExtension<S> {}

impl<S> Clone for ProtocolExtension<S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Send + Sync + 'static> ProtocolExtension<S> {
    pub(crate) fn into_handler(self, service: Arc<S>) -> ConnectionHandler {
        let serve = move |stream, peer: Peer| {
            let is_peer_allowed = self.allows_remote_peers || peer.is_local();
            (self.serve_connection)(stream, service.clone(), peer, is_peer_allowed)
        };
        ConnectionHandler { magic: self.magic, serve: Arc::new(serve) }
    }
}

/// An extension that is bound to its service.
#[derive(Clone)]
pub(crate) struct ConnectionHandler {
    magic: &'static [u8],
    serve: Arc<dyn Fn(TcpStream, Peer) -> BoxFuture<'static, ()> + Send + Sync>,
}

impl ConnectionHandler {
    pub async fn matches_connection(&self, stream: &TcpStream) -> bool {
        let mut first_byte = [0];
        stream.peek(&mut first_byte).await.is_ok() && self.magic.starts_with(&first_byte)
    }

    pub async fn serve_connection(&self, stream: TcpStream, peer: Peer) {
        (self.serve)(stream, peer).await;
    }
}
