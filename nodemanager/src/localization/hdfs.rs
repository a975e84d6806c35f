//! Reads from HDFS as the container's user. Name services come from `HADOOP_CONF_DIR`.

use std::{path::PathBuf, time::Duration};

use futures_util::{StreamExt, TryStreamExt};
use hdfs_native::{Client, ClientBuilder, HdfsError, client::FileStatus};
use heddle_protocol::Timestamp;
use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::{
    address_filter,
    chunks::ChunkStream,
    messages::{FetchError, FetchRequest},
};

const DEFAULT_PORT: u16 = 8020;

/// A file or directory below a directory that is being fetched.
pub struct HdfsEntry {
    pub relative_path: PathBuf,
    /// None for a directory.
    pub source: Option<Url>,
}

pub struct HdfsSource {
    client: Client,
    url: Url,
    path: String,
}

fn convert_hdfs_error(error: HdfsError) -> FetchError {
    let cause = error.to_string();
    match error {
        HdfsError::GSSAPIError(..) | HdfsError::SASLError(_) | HdfsError::NoSASLMechanism => build_kerberos_error(),
        _ if cause.contains("SIMPLE authentication is not enabled") => build_kerberos_error(),
        HdfsError::IOError(_) | HdfsError::LookupError(_) | HdfsError::DataTransferError(_) => {
            FetchError::Transient(cause)
        }
        // The rest of the server's message is a stack trace.
        _ => FetchError::App(cause.lines().next().unwrap_or_default().into()),
    }
}

/// The library has no timeout for name node calls.
async fn run_with_timeout<T>(call: impl Future<Output = Result<T, HdfsError>>) -> Result<T, FetchError> {
    let build_timeout_error = |_| FetchError::Transient("the name node does not respond".into());
    tokio::time::timeout(Duration::from_secs(60), call).await.map_err(build_timeout_error)?.map_err(convert_hdfs_error)
}

fn build_kerberos_error() -> FetchError {
    FetchError::App(
        "this HDFS requires Kerberos, which Heddle does not support; stage the app on s3a:// or file://".into(),
    )
}

impl HdfsSource {
    pub async fn connect(request: &FetchRequest, url: Url) -> Result<Self, FetchError> {
        address_filter::check_host(&url).await.map_err(FetchError::App)?;
        let build_client =
            |url: &Url| ClientBuilder::new().with_url(url.as_str()).with_user(request.account.as_str()).build();
        // A host without a port is a name service if the Hadoop configuration defines one with that name.
        let client = build_client(&url).or_else(|error| {
            let mut url_with_port = url.clone();
            if url.port().is_none() && url_with_port.set_port(Some(DEFAULT_PORT)).is_ok() {
                build_client(&url_with_port)
            } else {
                Err(error)
            }
        });
        let path = percent_decode_str(url.path()).decode_utf8_lossy().trim_end_matches('/').to_owned();
        Ok(Self { client: client.map_err(convert_hdfs_error)?, url, path })
    }

    /// Returns the source's modification time and, if it is a directory, its entries.
    pub async fn read_metadata(&self) -> Result<(Timestamp, Option<Vec<HdfsEntry>>), FetchError> {
        let status = run_with_timeout(self.client.get_file_info(&self.path)).await?;
        let modified = Timestamp::from_millis(status.modification_time);
        if !status.isdir {
            return Ok((modified, None));
        }
        let convert_status = |FileStatus { path, isdir, .. }| {
            let mut source = self.url.clone();
            source.set_path(&path.replace('%', "%25"));
            let relative_path = path.strip_prefix(&self.path).unwrap_or(&path).trim_start_matches('/').into();
            HdfsEntry { relative_path, source: (!isdir).then_some(source) }
        };
        let statuses = run_with_timeout(self.client.list_status(&self.path, true)).await?;
        Ok((modified, Some(statuses.into_iter().map(convert_status).collect())))
    }

    pub async fn open_stream(&self) -> Result<ChunkStream, FetchError> {
        let file = run_with_timeout(self.client.read(&self.path)).await?;
        Ok(file.read_range_stream(0, file.file_length()).map_err(convert_hdfs_error).boxed())
    }
}
