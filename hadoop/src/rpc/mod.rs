//! One Hadoop RPC connection: its header, its authentication, and then its calls, one at a time.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, future::BoxFuture};
use heddle_protocol::tokens::{Key, Secret};
use heddle_transport::{Peer, buffering::read_frame, files::generate_random_hex};
use prost::Message;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::{
    exception::RemoteException,
    protocols::call::{Call, Reply, RpcService, RpcSession},
    wire::sasl,
    wire::{MethodHeader, ReplyHeader, RequestHeader, Sasl, SaslOffer},
};

const RPC_VERSION: u8 = 9;
pub const SASL_CALL_ID: i32 = -33;
const CONTEXT_CALL_ID: i32 = -3;
const MAX_UNAUTHENTICATED_FRAME_BYTES: usize = 16 << 10;
/// A decoded message can use far more memory than its wire size.
const MAX_CALL_BYTES: usize = 1 << 20;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const REMOTE_PEER_REJECTED_MESSAGE: &str =
    "this daemon takes Hadoop's calls from other machines only with --hadoop-off-loopback";
const MISSING_TOKEN_MESSAGE: &str =
    "Heddle needs a token for this address; run `eval \"$(heddle hadoop-env DIR)\"` first";

#[derive(Clone, Copy)]
enum RpcStatus {
    Success = 0,
    Error = 1,
    Fatal = 2,
}

enum SaslState {
    Success = 0,
    Negotiate = 1,
    Initiate = 2,
}

pub struct RpcConnection<S>(Framed<S, LengthDelimitedCodec>);

pub fn serve_rpc_connection<S: RpcService>(
    stream: TcpStream,
    service: Arc<S>,
    peer: Peer,
    is_peer_allowed: bool,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        if let Err(error) = RpcConnection::new(stream).authenticate_and_serve(&service, peer, is_peer_allowed).await {
            tracing::debug!(%error, "a Hadoop client's connection ended");
        }
    })
}

impl<S: AsyncRead + AsyncWrite + Unpin> RpcConnection<S> {
    pub fn new(stream: S) -> Self {
        Self(Framed::new(
            stream,
            LengthDelimitedCodec::builder().max_frame_length(MAX_UNAUTHENTICATED_FRAME_BYTES).new_codec(),
        ))
    }

    pub async fn authenticate_and_serve(
        mut self,
        service: &Arc<impl RpcService>,
        peer: Peer,
        is_peer_allowed: bool,
    ) -> io::Result<()> {
        let mut connection_header = [0; 7];
        timeout(HANDSHAKE_TIMEOUT, self.0.get_mut().read_exact(&mut connection_header)).await??;
        if connection_header[4] != RPC_VERSION {
            return Err(io::Error::other(format!(
                "unsupported Hadoop RPC version {}; expected {RPC_VERSION}",
                connection_header[4]
            )));
        }
        match timeout(HANDSHAKE_TIMEOUT, self.authenticate_client(service.get_sasl_key(), is_peer_allowed)).await?? {
            Some(token) => self.serve_calls(RpcSession::new(token, peer), service).await,
            None => Ok(()),
        }
    }

    pub async fn serve_calls(mut self, mut session: RpcSession, service: &Arc<impl RpcService>) -> io::Result<()> {
        loop {
            self.0.codec_mut().set_max_frame_length(MAX_CALL_BYTES);
            let mut body = timeout(IDLE_TIMEOUT, read_frame(&mut self.0, &session.peer)).await??;
            let header = RequestHeader::decode_length_delimited(&mut body)?;
            // The connection context and pings get no response.
            if header.call_id() < 0 {
                continue;
            }
            let method_header = MethodHeader::decode_length_delimited(&mut body)?;
            let protocol = method_header.protocol().rsplit('.').next().unwrap_or_default().into();
            let result = service
                .dispatch_call(&mut session, Call { protocol, method: method_header.method().into(), body })
                .await;
            self.0.codec_mut().set_max_frame_length(u32::MAX as usize);
            timeout(
                IDLE_TIMEOUT,
                self.send_response(&header, result.map_err(|exception| (RpcStatus::Error, exception))),
            )
            .await??;
        }
    }

    async fn receive_frame(&mut self) -> io::Result<(RequestHeader, Bytes)> {
        let mut frame = self.0.next().await.ok_or(io::ErrorKind::UnexpectedEof)??.freeze();
        Ok((RequestHeader::decode_length_delimited(&mut frame)?, frame))
    }

    async fn send_response(
        &mut self,
        request: &RequestHeader,
        result: std::result::Result<Reply, (RpcStatus, RemoteException)>,
    ) -> io::Result<()> {
        let mut header = ReplyHeader {
            call_id: Some(request.call_id() as u32),
            status: Some(RpcStatus::Success as i32),
            client_id: request.client_id.clone(),
            ..ReplyHeader::default()
        };
        let body = result.map(|reply| reply.0).unwrap_or_else(|(status, exception)| {
            const ERROR_APPLICATION: i32 = 1;
            const FATAL_UNAUTHORIZED: i32 = 15;
            header.detail =
                Some(if matches!(status, RpcStatus::Fatal) { FATAL_UNAUTHORIZED } else { ERROR_APPLICATION });
            (header.status, header.class, header.message) =
                (Some(status as i32), Some(exception.get_qualified_class_name()), Some(exception.message));
            Vec::new()
        });
        self.0.send(Bytes::from([header.encode_length_delimited_to_vec(), body].concat())).await
    }

    /// Returns the client's token, or None if the client was rejected.
    async fn authenticate_client(&mut self, key: &Key, is_peer_allowed: bool) -> io::Result<Option<Secret>> {
        let nonce = generate_random_hex(16);
        loop {
            let (header, body) = self.receive_frame().await?;
            let exception = match header.call_id() {
                id if !is_peer_allowed && id != CONTEXT_CALL_ID => {
                    RemoteException::from_access_denied(REMOTE_PEER_REJECTED_MESSAGE)
                }
                SASL_CALL_ID => match Sasl::decode_length_delimited(body)? {
                    sasl_message if sasl_message.state() == SaslState::Negotiate as i32 => {
                        self.send_response(&header, Ok(build_sasl_offers(&nonce).into())).await?;
                        continue;
                    }
                    sasl_message
                        if sasl_message.state() == SaslState::Initiate as i32
                            && sasl_message.offers.iter().any(|offer| offer.method() == "SIMPLE") =>
                    {
                        continue;
                    }
                    sasl_message => match sasl::verify_response(sasl_message.token(), &nonce, key) {
                        Some((token, proof)) => {
                            let success_message = Sasl {
                                state: Some(SaslState::Success as i32),
                                token: Some(proof.into()),
                                offers: Vec::new(),
                            };
                            return self.send_response(&header, Ok(success_message.into())).await.map(|()| Some(token));
                        }
                        None => RemoteException::with_class(
                            "security.token.SecretManager$InvalidToken",
                            "this token was not issued by this cluster; run `heddle hadoop-env` again",
                        ),
                    },
                },
                // Closing with the client's first call unread would reset the connection, and lose the error message.
                CONTEXT_CALL_ID => continue,
                _ => RemoteException::from_access_denied(MISSING_TOKEN_MESSAGE),
            };
            self.send_response(&header, Err((RpcStatus::Fatal, exception))).await?;
            return Ok(None);
        }
    }
}

/// SIMPLE is offered only to be rejected: a client that finds no usable mechanism retries for minutes.
fn build_sasl_offers(nonce: &str) -> Sasl {
    let token_offer = SaslOffer {
        method: Some("TOKEN".into()),
        mechanism: Some("DIGEST-MD5".into()),
        protocol: Some(String::new()),
        server: Some("default".into()),
        challenge: Some(sasl::build_challenge(nonce).into()),
    };
    let simple_offer =
        SaslOffer { method: Some("SIMPLE".into()), mechanism: Some(String::new()), ..SaslOffer::default() };
    Sasl { state: Some(SaslState::Negotiate as i32), token: None, offers: vec![token_offer, simple_offer] }
}
