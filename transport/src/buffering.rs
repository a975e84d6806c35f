//! Bounds the time and the memory used by partially received requests.
//!
//! At the memory limit, the oldest request of the owner with the most buffered bytes is evicted, so stalled requests
//! never block a new one.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    sync::Arc,
    time::Duration,
};

use axum::body::{Body, Bytes, HttpBody};
use futures_util::{StreamExt, TryStreamExt};
use heddle_protocol::{Code, Problem};
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::Notify,
    time::timeout,
};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::{ConnectionOwner, Peer};

const MAX_BUFFERED_BYTES: usize = 64 << 20;
/// Requests up to this size are not tracked, because the connection limit bounds their total.
pub(crate) const MAX_UNTRACKED_REQUEST_BYTES: usize = 16 << 10;
/// The timeout for a whole request body or RPC frame, measured from its start.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const BODY_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

struct BufferEntry {
    owner: Option<ConnectionOwner>,
    size: usize,
    eviction: Arc<Notify>,
}

struct BufferTable {
    last_id: u64,
    total_size: usize,
    entries: BTreeMap<u64, BufferEntry>,
}

fn lock_table() -> MutexGuard<'static, BufferTable> {
    static TABLE: Mutex<BufferTable> = Mutex::new(BufferTable { last_id: 0, total_size: 0, entries: BTreeMap::new() });
    TABLE.lock()
}

impl BufferTable {
    fn remove_entry(&mut self, id: u64) -> Option<BufferEntry> {
        self.entries.remove(&id).inspect(|entry| self.total_size -= entry.size)
    }

    fn evict_request(&mut self) -> Option<()> {
        let mut sizes = HashMap::<_, usize>::new();
        self.entries.values().for_each(|entry| *sizes.entry(&entry.owner).or_default() += entry.size);
        let (largest_owner, _) = sizes.into_iter().max_by_key(|(_, size)| *size)?;
        let id = *self.entries.iter().find(|(_, entry)| entry.owner == *largest_owner)?.0;
        self.remove_entry(id).map(|entry| entry.eviction.notify_one())
    }
}

/// Accounts for the memory of one partially received request. Dropping it releases the reservation.
struct BufferReservation {
    id: u64,
    eviction: Arc<Notify>,
}

impl BufferReservation {
    fn new(peer: Option<&Peer>, size: usize) -> Self {
        let (owner, eviction) = (peer.and_then(Peer::get_owner), Arc::new(Notify::new()));
        let mut table = lock_table();
        table.last_id += 1;
        let id = table.last_id;
        table.entries.insert(id, BufferEntry { owner, size: 0, eviction: eviction.clone() });
        drop(table);
        let reservation = Self { id, eviction };
        reservation.set_size(size);
        reservation
    }

    fn set_size(&self, size: usize) {
        let mut table = lock_table();
        let Some(entry) = table.entries.get_mut(&self.id) else { return };
        let previous_size = std::mem::replace(&mut entry.size, size);
        table.total_size = table.total_size - previous_size + size;
        while table.total_size > MAX_BUFFERED_BYTES && table.evict_request().is_some() {}
    }

    /// Runs `receive`, unless this request is evicted first.
    async fn run_unless_evicted<T>(&self, receive: impl Future<Output = T>) -> Result<T, Problem> {
        tokio::select! {
            biased;
            () = self.eviction.notified() => Err(Problem::new(
                Code::TooManyCalls,
                format!("unfinished request bodies take more than {} MiB; send fewer at once", MAX_BUFFERED_BYTES >> 20),
            )),
            received = receive => Ok(received),
        }
    }
}

impl Drop for BufferReservation {
    fn drop(&mut self) {
        lock_table().remove_entry(self.id);
    }
}

/// Reads a whole body of at most `max_size` bytes, within the limits on time and memory.
pub async fn read_body(peer: Option<&Peer>, body: Body, max_size: usize) -> Result<Bytes, Problem> {
    let build_invalid_error = |detail: String| Problem::new(Code::InvalidRequest, detail);
    let build_timeout_error =
        |_| build_invalid_error("timed out reading the request's body; send it without pausing".into());
    let mut content = Vec::with_capacity((body.size_hint().lower() as usize).min(max_size));
    let (mut chunks, mut reservation) = (body.into_data_stream(), None::<BufferReservation>);
    let read_chunks = async {
        loop {
            let next_chunk = timeout(BODY_IDLE_TIMEOUT, chunks.try_next());
            let next_chunk = match &reservation {
                Some(reservation) => reservation.run_unless_evicted(next_chunk).await?,
                None => next_chunk.await,
            };
            let chunk = next_chunk
                .map_err(build_timeout_error)?
                .map_err(|error| build_invalid_error(format!("the request body was interrupted: {error}")))?;
            let Some(chunk) = chunk else { return Ok(Bytes::from(content)) };
            if content.len() + chunk.len() > max_size {
                let limit = heddle_protocol::Bytes(max_size as u64);
                return Err(Problem::new(Code::BodyTooLarge, format!("a request's body can be at most {limit}")));
            }
            content.extend_from_slice(&chunk);
            if content.len() > MAX_UNTRACKED_REQUEST_BYTES {
                reservation.get_or_insert_with(|| BufferReservation::new(peer, 0)).set_size(content.len());
            }
        }
    };
    timeout(BODY_TIMEOUT, read_chunks).await.map_err(build_timeout_error)?
}

/// Reads a length-prefixed frame within the limits of [`read_body`]. The wait for the prefix has no timeout.
pub async fn read_frame<S: AsyncRead + Unpin>(
    frames: &mut Framed<S, LengthDelimitedCodec>,
    peer: &Peer,
) -> io::Result<Bytes> {
    let length = loop {
        if let Some(prefix) = frames.read_buffer().first_chunk() {
            break (u32::from_be_bytes(*prefix) as usize).min(frames.codec().max_frame_length());
        }
        let mut chunk = [0; 1024];
        match frames.get_mut().read(&mut chunk).await? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            byte_count => frames.read_buffer_mut().extend_from_slice(&chunk[..byte_count]),
        }
    };
    let frame = if length > MAX_UNTRACKED_REQUEST_BYTES {
        let reservation = BufferReservation::new(Some(peer), length);
        let frame = reservation.run_unless_evicted(timeout(BODY_TIMEOUT, frames.next())).await;
        // An idle connection must not keep the large allocation.
        *frames.read_buffer_mut() = frames.read_buffer()[..].into();
        frame.map_err(io::Error::other)?
    } else {
        timeout(BODY_TIMEOUT, frames.next()).await
    };
    Ok(frame?.ok_or(io::ErrorKind::UnexpectedEof)??.freeze())
}
