//! The stream of bytes that every kind of source yields.

use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::messages::FetchError;

pub type ChunkStream = BoxStream<'static, Result<Bytes, FetchError>>;
