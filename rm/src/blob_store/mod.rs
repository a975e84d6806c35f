//! The cluster's store for uploads and ended containers' logs and outputs: a private directory, or an object store.

pub mod disk;
pub mod quota;

use std::{
    os::unix::fs::DirBuilderExt,
    path::{Path as FilePath, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use heddle_protocol::{Code, ContainerId, Problem};
use object_store::{
    ClientOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig, aws::AmazonS3Builder, buffered::BufWriter,
    local::LocalFileSystem, path::Path, prefix::PrefixStore,
};
use tokio::io::AsyncWriteExt;

/// S3's minimum part size is 5 MiB. With two parts in flight, a writer buffers three parts.
const S3_PART_BYTES: usize = 8 << 20;
const LOCAL_PART_BYTES: usize = 1 << 20;
/// The limit on one read from S3. A whole transfer has no timeout, since an object can have any size.
const S3_READ_TIMEOUT: Duration = Duration::from_secs(60);
/// `object_store` resumes an interrupted download, up to ten times, only within this time of its start.
const S3_RESUMPTION_PERIOD: Duration = Duration::from_secs(86_400);
pub const UPLOADS_PREFIX: &str = "uploads";
/// Below it, each app's logs and outputs are under the app's number.
pub const APPS_PREFIX: &str = "logs";
pub const PREFIXES: [&str; 2] = [UPLOADS_PREFIX, APPS_PREFIX];

#[derive(Clone)]
pub struct BlobStore {
    pub objects: Arc<dyn ObjectStore>,
    /// `Some` if the store is a local directory.
    pub directory: Option<PathBuf>,
}

pub fn build_file_store_error(error: impl std::fmt::Display) -> Problem {
    Problem::new(Code::Unavailable, format!("the cluster's file store failed: {error}"))
}

pub fn get_upload_path(blob: &str) -> Path {
    Path::from_iter([UPLOADS_PREFIX, blob])
}

pub fn get_log_path(id: ContainerId) -> Path {
    Path::from_iter(["logs", &id.get_app_id().number.to_string(), &id.to_string()])
}

pub fn get_app_prefix(app_number: u32) -> Path {
    Path::from_iter([APPS_PREFIX, &app_number.to_string()])
}

/// As `AmazonS3Builder::from_env`, which cannot be combined with other defaults for the client.
fn configure_s3(variables: impl Iterator<Item = (String, String)>) -> AmazonS3Builder {
    let builder = AmazonS3Builder::new()
        .with_client_options(ClientOptions::new().with_timeout_disabled().with_read_timeout(S3_READ_TIMEOUT))
        .with_retry(RetryConfig { retry_timeout: S3_RESUMPTION_PERIOD, ..RetryConfig::default() });
    let settings = variables.filter(|(name, _)| name.starts_with("AWS_"));
    settings.fold(builder, |builder, (name, value)| match name.to_ascii_lowercase().parse() {
        Ok(key) => builder.with_config(key, value),
        Err(_) => builder,
    })
}

impl BlobStore {
    /// `location` is `s3://BUCKET/PREFIX`, with its settings in `AWS_*` variables, or a directory.
    pub fn open(location: &str) -> Result<Self, String> {
        if let Some(bucket_and_prefix) = location.strip_prefix("s3://") {
            let (bucket, prefix) = bucket_and_prefix.split_once('/').unwrap_or((bucket_and_prefix, ""));
            let variables =
                std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
            let store = configure_s3(variables).with_bucket_name(bucket).build().map_err(|error| error.to_string())?;
            return Ok(Self { objects: Arc::new(PrefixStore::new(store, prefix)), directory: None });
        }
        let directory = FilePath::new(location.strip_prefix("file://").unwrap_or(location));
        if directory.to_string_lossy().contains("://") {
            return Err("it must be a directory or s3://BUCKET/PREFIX".into());
        }
        // The directory may be readable by other users.
        for prefix in PREFIXES {
            std::fs::DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(directory.join(prefix))
                .map_err(|error| error.to_string())?;
        }
        let objects = LocalFileSystem::new_with_prefix(directory).map_err(|error| error.to_string())?.with_fsync(true);
        Ok(Self { objects: Arc::new(objects), directory: Some(directory.into()) })
    }

    /// Stores all of `body` if `validate` then succeeds, and otherwise nothing. Users' files go through
    /// `store_app_file` instead, which applies the size limits.
    pub async fn write_object(
        &self,
        path: Path,
        body: impl Stream<Item = Result<Bytes, Problem>>,
        validate: impl FnOnce() -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let part_size = if self.directory.is_some() { LOCAL_PART_BYTES } else { S3_PART_BYTES };
        let mut writer = BufWriter::with_capacity(self.objects.clone(), path, part_size).with_max_concurrency(2);
        let copy = async {
            tokio::pin!(body);
            while let Some(bytes) = body.try_next().await? {
                writer.put(bytes).await.map_err(build_file_store_error)?;
            }
            validate()
        };
        match copy.await {
            Ok(()) => writer.shutdown().await.map_err(build_file_store_error),
            Err(problem) => {
                _ = writer.abort().await;
                Err(problem)
            }
        }
    }

    pub async fn list_app_files(&self, app_number: u32) -> object_store::Result<Vec<ObjectMeta>> {
        self.objects.list(Some(&get_app_prefix(app_number))).try_collect().await
    }

    pub async fn delete_objects(&self, paths: Vec<Path>) -> object_store::Result<()> {
        let deletions = self.objects.delete_stream(futures_util::stream::iter(paths).map(Ok).boxed());
        let ignore_missing = |result| match result {
            Ok(_) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(error),
        };
        deletions.map(ignore_missing).try_collect().await
    }

    pub async fn delete_app_files(&self, app_number: u32) -> object_store::Result<()> {
        let Some(root) = &self.directory else {
            let paths = self.list_app_files(app_number).await?.into_iter().map(|object| object.location).collect();
            return self.delete_objects(paths).await;
        };
        match tokio::fs::remove_dir_all(root.join(get_app_prefix(app_number).as_ref())).await {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                Err(object_store::Error::Generic { store: "directory", source: error.into() })
            }
            _ => Ok(()),
        }
    }

    pub async fn delete_upload(&self, blob: &str) {
        if let Err(error) = self.objects.delete(&get_upload_path(blob)).await {
            tracing::warn!(%error, "cannot delete an upload");
        }
    }
}

/// Streams an object. A local file is read in larger chunks than `object_store` uses, since each read wakes a thread.
pub fn read_object(
    object: object_store::GetResult,
) -> futures_util::stream::BoxStream<'static, std::io::Result<Bytes>> {
    let object_store::GetResultPayload::File(mut file, _) = object.payload else {
        return object.into_stream().map_err(std::io::Error::other).boxed();
    };
    let seek_result = std::io::Seek::seek(&mut file, std::io::SeekFrom::Start(object.range.start));
    let content = tokio::io::AsyncReadExt::take(tokio::fs::File::from_std(file), object.range.end - object.range.start);
    futures_util::stream::iter(seek_result.err().map(Err))
        .chain(tokio_util::io::ReaderStream::with_capacity(content, 1 << 20))
        .boxed()
}

#[cfg(test)]
mod tests {
    use object_store::{ClientConfigKey, aws::AmazonS3ConfigKey};

    use super::*;

    #[test]
    fn s3_has_a_read_timeout_and_no_request_timeout() {
        let builder = configure_s3([("AWS_ALLOW_HTTP".into(), "true".into())].into_iter());
        let get_setting = |key| builder.get_config_value(&AmazonS3ConfigKey::Client(key));
        assert_eq!(get_setting(ClientConfigKey::Timeout), None);
        assert_eq!(get_setting(ClientConfigKey::ReadTimeout).as_deref(), Some("1m"));
        assert_eq!(get_setting(ClientConfigKey::AllowHttp).as_deref(), Some("true"));
    }

    #[tokio::test]
    async fn a_download_from_s3_resumes_after_a_stall() {
        use axum::{body::Body, http::HeaderMap};
        use futures_util::stream;

        let serve_object = async |headers: HeaderMap| {
            let response = axum::response::Response::builder().header("etag", "\"1\"");
            let response = match headers.get("range").is_some_and(|range| range == "bytes=5-10") {
                true => response.status(206).header("content-range", "bytes 5-10/11").body(" world".into()),
                false => {
                    let stalled_stream = stream::iter([Ok::<_, Problem>("hello")]).chain(stream::pending());
                    response.header("content-length", 11).body(Body::from_stream(stalled_stream))
                }
            };
            response.unwrap()
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move { axum::serve(listener, axum::Router::new().fallback(serve_object)).await });
        let variables = [
            ("AWS_ENDPOINT", endpoint.as_str()),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_ACCESS_KEY_ID", "id"),
            ("AWS_SECRET_ACCESS_KEY", "secret"),
            ("AWS_READ_TIMEOUT", "1s"),
        ];
        let builder = configure_s3(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        let object = builder.with_bucket_name("bucket").build().unwrap().get(&"key".into()).await.unwrap();
        assert_eq!(read_object(object).try_collect::<Vec<_>>().await.unwrap().concat(), b"hello world");
    }
}
