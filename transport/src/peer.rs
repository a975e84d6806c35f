//! The other end of a connection.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
};

use axum::http::request::Parts;

use crate::{ConnectionOwner, connections::ConnectionSlot};

/// The two endpoints of a request's connection.
#[derive(Debug, Clone)]
pub struct Peer {
    pub remote: IpAddr,
    pub local: IpAddr,
    /// The remote port and the local port.
    ports: (u16, u16),
    uid: Arc<OnceLock<Option<u32>>>,
    /// None unless a listener accepted the connection.
    pub(crate) slot: Option<Arc<ConnectionSlot>>,
}

impl Peer {
    pub fn new(remote: SocketAddr, local: SocketAddr) -> Self {
        let ports = (remote.port(), local.port());
        Self {
            remote: remote.ip().to_canonical(),
            local: local.ip().to_canonical(),
            ports,
            uid: Arc::default(),
            slot: None,
        }
    }

    /// # Panics
    /// If no listener accepted the request.
    pub fn from_parts(parts: &Parts) -> Self {
        parts.extensions.get::<Self>().expect("the listener adds the peer to each request").clone()
    }

    /// Counts the connection against a caller whose token was verified.
    pub fn set_owner(&self, owner: ConnectionOwner) {
        if let Some(slot) = &self.slot {
            slot.set_owner(owner);
        }
    }

    pub(crate) fn get_owner(&self) -> Option<ConnectionOwner> {
        self.slot.as_ref()?.get_owner()
    }

    pub fn is_local(&self) -> bool {
        self.remote == self.local || self.remote.is_loopback()
    }

    /// Returns the uid that owns the remote socket, if the peer is on this machine.
    pub fn get_uid(&self) -> Option<u32> {
        let is_endpoint =
            |endpoint: SocketAddr, address, port| (endpoint.ip().to_canonical(), endpoint.port()) == (address, port);
        *self.uid.get_or_init(|| {
            let tables = [procfs::net::tcp, procfs::net::tcp6].into_iter().filter(|_| self.is_local());
            // A socket that was closed has no inode, and is listed as root's.
            let mut open_sockets =
                tables.flat_map(|read_table| read_table().unwrap_or_default()).filter(|socket| socket.inode != 0);
            open_sockets
                .find(|socket| {
                    is_endpoint(socket.local_address, self.remote, self.ports.0)
                        && is_endpoint(socket.remote_address, self.local, self.ports.1)
                })
                .map(|socket| socket.uid)
        })
    }
}
