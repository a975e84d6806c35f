//! Downloads a source as a stream of bytes. A second thread fetches and hashes while the first unpacks.

use std::{
    error::Error,
    io::{self, BufRead, Read},
    path::PathBuf,
    sync::mpsc,
};

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, TryStreamExt};
use heddle_protocol::{FileSpec, Source, tokens::Hasher};
use heddle_transport::{HttpClient, Request, RequestError};
use object_store::{
    ClientOptions, GetOptions, GetRange, ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    client::{self, HttpConnector},
};
use reqwest::{StatusCode, Url, header};

use super::{
    address_filter,
    chunks::ChunkStream,
    hdfs::HdfsSource,
    messages::{FetchError, FetchRequest},
};

/// Each chunk is at most a megabyte.
const READ_AHEAD_CHUNK_COUNT: usize = 16;
const MAX_RETRY_AFTER_SECONDS: u64 = 60;

/// The position from which an interrupted download resumes.
#[derive(Default)]
struct ResumePosition {
    offset: u64,
    /// The source's ETag or modification time. Without one, a download cannot resume and must restart.
    version: Option<String>,
}

pub struct Download {
    chunks: mpsc::Receiver<Result<Bytes, FetchError>>,
    current_chunk: Bytes,
    error: Option<FetchError>,
}

pub fn get_local_path(file: &FileSpec) -> Option<PathBuf> {
    Url::parse(&file.source).ok().filter(|url| url.scheme() == "file")?.to_file_path().ok()
}

/// Returns only the innermost cause, because the outer ones quote the URL, which may contain a secret.
fn describe_root_cause(error: &dyn Error) -> String {
    std::iter::successors(Some(error), |error| (*error).source()).last().map(ToString::to_string).unwrap_or_default()
}

fn convert_transfer_error(error: reqwest::Error) -> FetchError {
    FetchError::Transient(describe_root_cause(&error.without_url()))
}

async fn open_source(fetch_request: &FetchRequest, position: &mut ResumePosition) -> Result<ChunkStream, FetchError> {
    if let Some(path) = get_local_path(&fetch_request.file) {
        let file = tokio::fs::File::open(path).await.map_err(FetchError::from_source_error)?;
        return Ok(tokio_util::io::ReaderStream::with_capacity(file, 1 << 20)
            .map_err(FetchError::from_source_error)
            .boxed());
    }
    if let Source::Upload(hash) = fetch_request.file.parse_source() {
        return open_upload(fetch_request, hash).await;
    }
    let url = Url::parse(&fetch_request.file.source)
        .map_err(|error| FetchError::App(format!("its URL is not valid: {error}")))?;
    if url.scheme() == "hdfs" {
        return HdfsSource::connect(fetch_request, url).await?.open_stream().await;
    }
    let client = address_filter::build_client().map_err(|error| FetchError::Node(describe_root_cause(&error)))?;
    if url.scheme() == "s3" {
        return open_s3(&url, client, position).await;
    }
    address_filter::check_url(&url).map_err(FetchError::App)?;
    let mut request = client.get(url);
    if let Some(version) = &position.version {
        request =
            request.header(header::RANGE, format!("bytes={}-", position.offset)).header(header::IF_RANGE, version);
    }
    let response = request.send().await.map_err(convert_transfer_error)?;
    let get_header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
    let is_resumed = get_header(header::CONTENT_RANGE)
        .is_some_and(|range| range.starts_with(&format!("bytes {}-", position.offset)));
    match response.status() {
        status if status.is_success() && position.offset > 0 && !is_resumed => {
            Err(FetchError::Transient("the download was interrupted, and the server cannot resume it".into()))
        }
        status if status.is_success() => {
            let etag = get_header(header::ETAG).filter(|etag| !etag.starts_with("W/"));
            position.version = position.version.take().or(etag.or(get_header(header::LAST_MODIFIED)).map(String::from));
            Ok(response.bytes_stream().map_err(convert_transfer_error).boxed())
        }
        status
            if status.is_server_error()
                || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status) =>
        {
            let delay = get_header(header::RETRY_AFTER).and_then(|seconds| seconds.parse().ok()).unwrap_or(0);
            tokio::time::sleep(std::time::Duration::from_secs(MAX_RETRY_AFTER_SECONDS.min(delay))).await;
            Err(FetchError::Transient(format!("the server returned {status}")))
        }
        status => Err(FetchError::App(format!("the server returned {status}"))),
    }
}

async fn open_upload(fetch_request: &FetchRequest, hash: &str) -> Result<ChunkStream, FetchError> {
    let connection_config = fetch_request
        .connection_config
        .as_ref()
        .ok_or_else(|| FetchError::Node("the node has no connection config for its resource manager".into()))?;
    let (url, request) = (
        connection_config.url.get_current_url(),
        Request::get(format!("/api/v1/containers/{}/uploads/{hash}", fetch_request.container)),
    );
    match HttpClient::new(connection_config.ca.as_ref())
        .open_response(url, Some(connection_config.token.expose()), &request)
        .await
    {
        Ok(response) => Ok(response.bytes_stream().map_err(convert_transfer_error).boxed()),
        Err(RequestError::Rejected(problem)) if !problem.is_transient() => Err(FetchError::App(problem.detail)),
        Err(error) => {
            connection_config.url.advance_to_next_url(url);
            Err(FetchError::Transient(error.to_string()))
        }
    }
}

#[derive(Debug)]
struct FilteredConnector(reqwest::Client);

impl HttpConnector for FilteredConnector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<client::HttpClient> {
        Ok(client::HttpClient::new(self.0.clone()))
    }
}

/// Reads only the container's variables listed here, so the library never looks for the machine's credentials.
async fn open_s3(url: &Url, client: reqwest::Client, position: &mut ResumePosition) -> Result<ChunkStream, FetchError> {
    let read_variable =
        |names: &[&str]| names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()));
    let endpoint = read_variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]);
    endpoint
        .iter()
        .try_for_each(|endpoint| {
            Url::parse(endpoint)
                .map_err(|error| format!("its endpoint is not a URL: {error}"))
                .and_then(|url| address_filter::check_url(&url))
        })
        .map_err(FetchError::App)?;
    let region = read_variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]);
    if region.as_ref().is_some_and(|region| !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')) {
        return Err(FetchError::App("AWS_REGION is not the name of a region".into()));
    }
    let access_key_id = read_variable(&["AWS_ACCESS_KEY_ID"]);
    let settings = [
        (AmazonS3ConfigKey::SkipSignature, access_key_id.is_none().then(|| "true".into())),
        (AmazonS3ConfigKey::AccessKeyId, access_key_id),
        (AmazonS3ConfigKey::SecretAccessKey, read_variable(&["AWS_SECRET_ACCESS_KEY"])),
        (AmazonS3ConfigKey::Token, read_variable(&["AWS_SESSION_TOKEN"])),
        (AmazonS3ConfigKey::Region, region),
        (AmazonS3ConfigKey::Endpoint, endpoint),
    ];
    let builder = AmazonS3Builder::new()
        .with_bucket_name(url.host_str().unwrap_or_default())
        .with_http_connector(FilteredConnector(client));
    let builder = settings
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)))
        .fold(builder, |builder, (key, value)| builder.with_config(key, value));
    let convert_s3_error = |error: object_store::Error| match error {
        object_store::Error::NotFound { .. } => FetchError::App("there is no such object".into()),
        object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. } => FetchError::App(
            "access was denied; put AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the container's env".into(),
        ),
        other => FetchError::Transient(describe_root_cause(&other)),
    };
    let store = builder
        .with_allow_http(true)
        .with_retry(RetryConfig { max_retries: 1, ..RetryConfig::default() })
        .build()
        .map_err(convert_s3_error)?;
    let path =
        object_store::path::Path::from_url_path(url.path()).map_err(|error| FetchError::App(error.to_string()))?;
    let range = (position.offset > 0).then_some(GetRange::Offset(position.offset));
    let options = GetOptions { range, if_match: position.version.clone(), ..GetOptions::default() };
    let object = store.get_opts(&path, options).await.map_err(convert_s3_error)?;
    position.version = object.meta.e_tag.clone();
    Ok(object.into_stream().map_err(convert_s3_error).boxed())
}

async fn download_chunks(
    fetch_request: &FetchRequest,
    sender: &mpsc::SyncSender<Result<Bytes, FetchError>>,
) -> Result<(), FetchError> {
    let (mut position, mut hasher) =
        (ResumePosition::default(), fetch_request.file.get_expected_hash().map(|_| Hasher::default()));
    let (mut chunks, mut resume_offset) = (open_source(fetch_request, &mut position).await?, 0);
    while let Some(chunk) = chunks.next().await {
        let bytes = match chunk {
            // Resume for as long as each connection makes progress.
            Err(FetchError::Transient(_)) if position.version.is_some() && position.offset > resume_offset => {
                resume_offset = position.offset;
                chunks = open_source(fetch_request, &mut position).await?;
                continue;
            }
            other => other?,
        };
        position.offset += bytes.len() as u64;
        hasher.iter_mut().for_each(|hasher| hasher.update(&bytes));
        if !bytes.is_empty() && sender.send(Ok(bytes)).is_err() {
            break;
        }
    }
    match hasher.map(Hasher::into_hex).zip(fetch_request.file.get_expected_hash()) {
        Some((actual, expected)) if actual != expected => {
            Err(FetchError::App(format!("its hash is {actual}, not {expected}")))
        }
        _ => Ok(()),
    }
}

pub fn block_on<T>(future: impl Future<Output = Result<T, FetchError>>) -> Result<T, FetchError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(|error| FetchError::Node(error.to_string()))?.block_on(future)
}

impl Download {
    pub fn start(fetch_request: FetchRequest) -> Self {
        let (sender, chunks) = mpsc::sync_channel(READ_AHEAD_CHUNK_COUNT);
        std::thread::spawn(move || {
            if let Err(error) = block_on(download_chunks(&fetch_request, &sender)) {
                _ = sender.send(Err(error));
            }
        });
        Self { chunks, current_chunk: Bytes::new(), error: None }
    }

    /// Reads the bytes that the archive reader left unread, so that the hash is verified.
    pub fn finish(mut self, store_result: Result<(), FetchError>) -> Result<(), FetchError> {
        // An interrupted download looks like a corrupt archive, so the download's error takes precedence.
        self.error.take().map_or(store_result, Err)?;
        _ = io::copy(&mut self, &mut io::sink());
        self.error.map_or(Ok(()), Err)
    }
}

impl BufRead for Download {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.current_chunk.is_empty() {
            match self.chunks.recv() {
                Ok(Ok(bytes)) => self.current_chunk = bytes,
                Ok(Err(error)) => self.error = Some(error),
                Err(mpsc::RecvError) => {}
            }
        }
        if self.error.is_some() { Err(io::Error::other("the source failed")) } else { Ok(&self.current_chunk) }
    }

    fn consume(&mut self, amount: usize) {
        self.current_chunk.advance(amount);
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|count| self.consume(*count))
    }
}
