//! Typed messages in both directions over one byte stream, as length-prefixed JSON.

use std::{io, marker::PhantomData, pin::Pin, time::Duration};

use futures_util::{FutureExt, StreamExt};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::{mpsc, oneshot},
};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec, length_delimited};

/// The value of the `Upgrade` header that turns an HTTP connection into a message stream.
pub(crate) const UPGRADE_PROTOCOL: &str = "heddle/1";
const MAX_FRAME_BYTES: usize = 256 << 20;
const TYPICAL_FRAME_BYTES: usize = 512;
const FLUSH_THRESHOLD_BYTES: usize = 64 << 10;
const MAX_BATCH_MESSAGE_COUNT: usize = 1024;

/// Sends without blocking, so that two peers that both write cannot deadlock. The queue needs no bound of its own: each
/// message is about a live container.
pub struct MessageSender<T>(mpsc::UnboundedSender<T>);

impl<T> Clone for MessageSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> MessageSender<T> {
    /// Queues `message`. If the stream has failed, the message is dropped and the receiver reports the error.
    pub fn send(&self, message: T) {
        _ = self.0.send(message);
    }
}

/// Dropping the receiver closes the stream.
pub struct MessageReceiver<T> {
    frames: FramedRead<Pin<Box<dyn AsyncRead + Send>>, LengthDelimitedCodec>,
    pending_error: Option<io::Error>,
    _close_guard: oneshot::Sender<()>,
    message_type: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> MessageReceiver<T> {
    /// Returns the next message. Cancel-safe.
    pub async fn recv(&mut self) -> io::Result<T> {
        if let Some(error) = self.pending_error.take() {
            return Err(error);
        }
        let build_closed_error = || io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection");
        Ok(serde_json::from_slice(&self.frames.next().await.ok_or_else(build_closed_error)??)?)
    }

    /// Returns the next message and those that are already buffered. Cancel-safe.
    pub async fn recv_batch(&mut self) -> io::Result<Vec<T>> {
        let mut batch = vec![self.recv().await?];
        while batch.len() < MAX_BATCH_MESSAGE_COUNT
            && !self.frames.read_buffer().is_empty()
            && self.pending_error.is_none()
        {
            match self.recv().now_or_never() {
                Some(Ok(message)) => batch.push(message),
                Some(Err(error)) => self.pending_error = Some(error),
                None => break,
            }
        }
        Ok(batch)
    }
}

fn append_frame(frames: &mut Vec<u8>, message: &impl Serialize) -> io::Result<()> {
    let prefix_range = frames.len()..frames.len() + size_of::<u32>();
    frames.resize(prefix_range.end, 0);
    serde_json::to_writer(&mut *frames, message)?;
    let length = u32::try_from(frames.len() - prefix_range.end).map_err(io::Error::other)?;
    frames[prefix_range].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

pub fn open_message_stream<Out, In>(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
) -> (MessageSender<Out>, MessageReceiver<In>)
where
    Out: Serialize + Send + 'static,
{
    let (reader, mut writer) = tokio::io::split(stream);
    let (sender, mut queue) = mpsc::unbounded_channel();
    let (close_guard, close_signal) = oneshot::channel();
    let write_messages = async move {
        let mut batch = Vec::new();
        while queue.recv_many(&mut batch, MAX_BATCH_MESSAGE_COUNT).await > 0 {
            let mut frames = Vec::with_capacity(FLUSH_THRESHOLD_BYTES.min(batch.len() * TYPICAL_FRAME_BYTES));
            for message in batch.drain(..) {
                append_frame(&mut frames, &message)?;
                if frames.len() >= FLUSH_THRESHOLD_BYTES {
                    writer.write_all(&frames).await?;
                    frames.clear();
                }
            }
            writer.write_all(&frames).await?;
            writer.flush().await?;
        }
        writer.shutdown().await
    };
    // Queued messages get one second to be written after the close, because the peer may have stopped reading.
    let flush_timeout = close_signal.then(|_| tokio::time::sleep(Duration::from_secs(1)));
    tokio::spawn(async move {
        tokio::select! {
            biased;
            _ = write_messages => {}
            () = flush_timeout => {}
        }
    });
    let frames = length_delimited::Builder::new().max_frame_length(MAX_FRAME_BYTES).new_read(Box::pin(reader) as _);
    (
        MessageSender(sender),
        MessageReceiver { frames, pending_error: None, _close_guard: close_guard, message_type: PhantomData },
    )
}
