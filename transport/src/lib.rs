//! The transport code that Heddle's daemons and clients share: HTTP requests and errors, bidirectional message streams,
//! private files and the clock.

pub mod buffering;
mod clock;
mod connections;
mod extension;
pub mod files;
mod http_client;
mod listener;
mod message_stream;
pub mod metrics;
mod peer;
mod process;
pub mod server;

mod concurrency_limiter;
pub mod tls;
mod urls;

pub use clock::{Clock, read_wall_time};
pub use concurrency_limiter::{KeyedConcurrencyLimiter, Permit};
pub use connections::{ConnectionOwner, get_connection_limit};
pub use extension::ProtocolExtension;
pub use http_client::{Backoff, HttpClient, Request, RequestError};
pub use listener::{LOOPBACK, ListenError, Listener, is_loopback, list_local_addresses};
pub use message_stream::{MessageReceiver, MessageSender, open_message_stream};
pub use peer::Peer;
pub use process::{get_process_account, raise_file_limit};
pub use reqwest::{Method, Response};
pub use urls::{ConnectionConfig, Urls, parse_host};
