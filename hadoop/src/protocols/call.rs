//! One RPC call, its reply, and the state of the connection that it arrived on.

use std::sync::Arc;

use bytes::Bytes;
use heddle_protocol::tokens::{Key, Secret};
use heddle_transport::Peer;
use prost::Message;

use crate::{exception::Result, wire::Empty};

/// A daemon's side of Hadoop RPC.
pub trait RpcService: Send + Sync + 'static {
    /// Verifies the token that a client proves in its SASL handshake.
    fn get_sasl_key(&self) -> &Key;

    fn dispatch_call(
        self: &Arc<Self>,
        session: &mut RpcSession,
        call: Call,
    ) -> impl Future<Output = Result<Reply>> + Send;
}

pub struct RpcSession {
    /// The service authenticates it again for each call, so that a revocation affects open connections.
    pub token: Secret,
    pub peer: Peer,
    /// The last change of a node's service state that this connection has been sent.
    pub node_cursor: u64,
}

impl RpcSession {
    pub fn new(token: Secret, peer: Peer) -> Self {
        Self { token, peer, node_cursor: 0 }
    }
}

pub struct Call {
    /// Without its package.
    pub protocol: String,
    pub method: String,
    pub body: Bytes,
}

impl Call {
    pub fn decode_request<M: Message + Default>(&self) -> Result<M> {
        Ok(M::decode_length_delimited(self.body.clone())?)
    }
}

/// An encoded message.
pub struct Reply(pub Vec<u8>);

impl<M: Message> From<M> for Reply {
    fn from(message: M) -> Self {
        Self(message.encode_length_delimited_to_vec())
    }
}

pub fn encode_empty_reply() -> Reply {
    Empty {}.into()
}
