//! Adapts a blocking writer to an asynchronous stream of chunks.

use std::io::{self, BufWriter, Write};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::mpsc;

const CHUNK_BYTES: usize = 256 * 1024;

struct ChannelWriter(mpsc::Sender<io::Result<Bytes>>);

impl Write for ChannelWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes))).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `write` on another thread, and returns its output as a stream that ends with its error, if any.
pub fn stream_from_writer<F>(write: F) -> impl Stream<Item = io::Result<Bytes>> + use<F>
where
    F: FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
{
    let (sender, mut chunks) = mpsc::channel(2);
    // A slow reader blocks this thread, so it must not come from the blocking pool, which the disk probe needs.
    let spawn_result = std::thread::Builder::new().name("archive".into()).spawn(move || {
        let mut output = BufWriter::with_capacity(CHUNK_BYTES, ChannelWriter(sender.clone()));
        write(&mut output).and_then(|()| output.flush()).or_else(|error| sender.blocking_send(Err(error)))
    });
    stream::iter(spawn_result.err().map(Err)).chain(stream::poll_fn(move |context| chunks.poll_recv(context)))
}
