//! A minimal RPC client, so that tests can reach a daemon's Hadoop protocols without Java.

use bytes::Bytes;
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::rpc::SASL_CALL_ID;
pub use crate::wire::*;

/// The Java class of an error, without its package, and its message.
pub type RemoteError = (String, String);

fn encode_frame(call_id: i32, messages: &[Vec<u8>]) -> Vec<u8> {
    let header = RequestHeader { call_id: Some(call_id), client_id: None }.encode_length_delimited_to_vec();
    let body = [header, messages.concat()].concat();
    [&(body.len() as u32).to_be_bytes()[..], &body].concat()
}

pub(crate) fn encode_call(method: &str, request: &impl Message) -> Vec<u8> {
    let protocol = match method {
        "registerApplicationMaster" | "allocate" | "finishApplicationMaster" => "ApplicationMasterProtocolPB",
        "startContainers" | "stopContainers" | "getContainerStatuses" => "ContainerManagementProtocolPB",
        _ => "ApplicationClientProtocolPB",
    };
    let header = MethodHeader { method: Some(method.into()), protocol: Some(protocol.into()) };
    encode_frame(0, &[header.encode_length_delimited_to_vec(), request.encode_length_delimited_to_vec()])
}

pub struct RpcClient(TcpStream);

impl RpcClient {
    /// Panics unless the daemon at `url` accepts `token`.
    pub async fn connect(url: &str, token: &str) -> Self {
        let mut client =
            Self(TcpStream::connect(NodeId::from_url(url).format_address()).await.expect("the daemon listens"));
        let encode_sasl_message = |state, token| {
            encode_frame(
                SASL_CALL_ID,
                &[Sasl { state: Some(state), token, offers: Vec::new() }.encode_length_delimited_to_vec()],
            )
        };
        let negotiation = [b"hrpc\x09\0\xdf".to_vec(), encode_sasl_message(1, None)].concat();
        let negotiate_response: Sasl = client.send_frame(&negotiation).await.expect("the daemon offers a mechanism");
        let response =
            sasl::build_response(negotiate_response.offers[0].challenge(), &Token::from_heddle_token(token, "", ""));
        client.send_frame::<Sasl>(&encode_sasl_message(2, Some(response.into()))).await.expect("the token is valid");
        client
    }

    pub async fn call_method<R: Message + Default>(
        &mut self,
        method: &str,
        request: impl Message,
    ) -> Result<R, RemoteError> {
        self.send_frame(&encode_call(method, &request)).await
    }

    async fn send_frame<R: Message + Default>(&mut self, frame: &[u8]) -> Result<R, RemoteError> {
        let round_trip = async {
            self.0.write_all(frame).await?;
            let mut reply = vec![0; self.0.read_u32().await? as usize];
            self.0.read_exact(&mut reply).await.map(|_| Bytes::from(reply))
        };
        let mut reply = round_trip.await.map_err(|error| ("IOException".into(), error.to_string()))?;
        let header = ReplyHeader::decode_length_delimited(&mut reply).expect("the header is valid");
        match header.status() {
            0 => Ok(R::decode_length_delimited(reply).expect("the reply is valid")),
            _ => Err((header.class().rsplit('.').next().unwrap_or_default().into(), header.message().into())),
        }
    }
}
