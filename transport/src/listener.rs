//! A listening socket. On a non-loopback address it serves only TLS.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::Path,
    sync::Arc,
    time::Duration,
};

use axum::Router;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustix::io::Errno;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket},
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Peer, ProtocolExtension,
    connections::{ConnectionSlot, evict_any_connection},
    extension::ConnectionHandler,
    files,
    server::{ErrorPageRenderer, with_problem_documents},
    tls::ServerIdentity,
};

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// The timeout for a handshake, for a request's headers, and for an idle connection.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("port {0} is in use; stop the process that uses it, or choose another with --port (0 picks a free one)")]
    PortInUse(u16),
    #[error("cannot listen on {0}: {1}; check --listen and --port")]
    BindFailed(SocketAddr, io::Error),
    #[error(transparent)]
    File(#[from] files::FileError),
}

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    extension_handler: Option<ConnectionHandler>,
    extension_routes: Router,
    render_error_page: Option<ErrorPageRenderer>,
}

/// Whether a URL's host can only be this machine.
pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Returns this machine's addresses, except loopback and IPv6 link-local ones. IPv4 addresses come first.
pub fn list_local_addresses() -> Vec<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    let mut addresses: Vec<IpAddr> = interfaces
        .filter_map(|address| {
            address.as_sockaddr_in().map(|v4| v4.ip().into()).or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
        })
        .collect();
    addresses
        .retain(|address| !address.is_loopback() && !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()));
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

impl Listener {
    /// Port 0 selects a free port.
    ///
    /// # Panics
    /// If `address` is not a loopback address and `identity` is None.
    pub fn bind(address: SocketAddr, identity: Option<Arc<ServerIdentity>>) -> Result<Self, ListenError> {
        assert!(address.ip().is_loopback() || identity.is_some(), "plain HTTP stays on loopback");
        let bind_socket = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(4096)?;
            Ok(Self {
                address: socket.local_addr()?,
                socket,
                extension_handler: None,
                extension_routes: Router::new(),
                render_error_page: None,
                tls: identity.map(|identity| Arc::new(identity.build_server_config()).into()),
            })
        };
        bind_socket().map_err(|error: io::Error| match error.kind() {
            io::ErrorKind::AddrInUse => ListenError::PortInUse(address.port()),
            _ => ListenError::BindFailed(address, error),
        })
    }

    /// Like [`Self::bind`], but port 0 reuses the port stored in `port_file`, because clients hold URLs that contain
    /// it.
    pub fn bind_persisted_port(
        address: SocketAddr,
        identity: Option<Arc<ServerIdentity>>,
        port_file: &Path,
    ) -> Result<Self, ListenError> {
        let persisted_port =
            files::read_text(port_file).ok().and_then(|text| text.trim().parse().ok()).filter(|_| address.port() == 0);
        let reused_listener =
            persisted_port.and_then(|port| Self::bind(SocketAddr::new(address.ip(), port), identity.clone()).ok());
        let listener = reused_listener.map_or_else(|| Self::bind(address, identity), Ok)?;
        files::write_private_file(port_file, listener.address.port().to_string())?;
        Ok(listener)
    }

    /// Returns the listener's URL for clients that reach this machine as `host`.
    pub fn build_url(&self, host: &str) -> String {
        let (scheme, port) = (if self.tls.is_some() { "https" } else { "http" }, self.address.port());
        if host.contains(':') { format!("{scheme}://[{host}]:{port}") } else { format!("{scheme}://{host}:{port}") }
    }

    #[must_use]
    pub fn with_extension<S: Send + Sync + 'static>(self, extension: ProtocolExtension<S>, service: Arc<S>) -> Self {
        let extension_routes = (extension.build_routes)(service.clone());
        Self { extension_handler: Some(extension.into_handler(service)), extension_routes, ..self }
    }

    /// For a browser that requests an unknown path.
    #[must_use]
    pub fn with_error_page(self, render_page: ErrorPageRenderer) -> Self {
        Self { render_error_page: Some(render_page), ..self }
    }

    /// Serves until dropped.
    pub async fn serve(self, routes: Router) {
        let routes = with_problem_documents(routes.merge(self.extension_routes), self.render_error_page);
        let mut connections = JoinSet::new();
        loop {
            let (stream, remote) = match self.socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) {
                        evict_any_connection();
                    }
                    tokio::time::sleep(Duration::from_millis(5)).await;
                    continue;
                }
            };
            _ = stream.set_nodelay(true);
            let (slot, has_evicted) = ConnectionSlot::register(remote.ip().to_canonical());
            let slot = Arc::new(slot);
            let mut peer = Peer::new(remote, stream.local_addr().unwrap_or(self.address));
            peer.slot = Some(slot.clone());
            let (routes, tls, extension) = (routes.clone(), self.tls.clone(), self.extension_handler.clone());
            let connection_task = async move {
                if let Some(extension) = extension {
                    match timeout(CONNECTION_TIMEOUT, extension.matches_connection(&stream)).await {
                        Ok(true) => return extension.serve_connection(stream, peer).await,
                        Ok(false) => {}
                        Err(_) => return,
                    }
                }
                let Some(tls) = tls else { return serve_http_connection(stream, peer, routes).await };
                if let Ok(Ok(stream)) = timeout(CONNECTION_TIMEOUT, tls.accept(stream)).await {
                    serve_http_connection(stream, peer, routes).await;
                }
            };
            connections.spawn(async move {
                tokio::select! {
                    () = connection_task => {}
                    () = slot.wait_for_eviction() => {}
                }
            });
            while connections.try_join_next().is_some() {}
            if has_evicted {
                // The evicted connection closes, and earlier ones authenticate, before the next is accepted.
                tokio::task::yield_now().await;
            }
        }
    }
}

async fn serve_http_connection(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    peer: Peer,
    routes: Router,
) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|mut request| {
        request.extensions_mut().insert(peer.clone());
        routes.call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(CONNECTION_TIMEOUT);
    _ = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}
