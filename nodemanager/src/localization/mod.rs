//! Fetches one source into the current directory.
//!
//! This is a separate process that runs as the container's account, with the container's credentials, so it has no
//! access that the user does not have.

mod address_filter;
mod chunks;
mod download;
mod hdfs;
pub(crate) mod messages;
mod reservation;
mod unpack;

use std::{
    fs,
    io::{self, Read},
    path::Path,
    thread,
    time::{Duration, SystemTime},
};

use heddle_protocol::{FileSpec, Timestamp};

use self::{
    download::Download,
    hdfs::HdfsSource,
    messages::{CONTENT_NAME, FetchError, FetchMessage, FetchRequest, FetchSummary, REQUEST_VARIABLE},
    reservation::Reservation,
    unpack::Unpacker,
};

const SPOOL_NAME: &str = "spool";
const MAX_ATTEMPT_COUNT: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_millis(300);

/// The whole of the process. It prints `FetchMessage`s.
pub fn run_fetch() -> io::Result<()> {
    let request: FetchRequest = serde_json::from_str(&std::env::var(REQUEST_VARIABLE).map_err(io::Error::other)?)?;
    let supervisor_pid = rustix::process::getppid();
    thread::spawn(move || {
        while rustix::process::getppid() == supervisor_pid {
            thread::sleep(Duration::from_millis(100));
        }
        std::process::exit(1);
    });
    let mut attempt_count = 0;
    let result = loop {
        attempt_count += 1;
        match try_fetch(&request) {
            // An upload is retried for the whole of a resource manager outage, which containers survive too.
            Err(FetchError::Transient(_))
                if attempt_count < MAX_ATTEMPT_COUNT || request.connection_config.is_some() =>
            {
                thread::sleep(RETRY_DELAY)
            }
            result => break result,
        }
        _ = (fs::remove_dir_all(CONTENT_NAME), fs::remove_file(CONTENT_NAME));
    };
    FetchMessage::Finished(result).write_to_stdout()
}

fn try_fetch(request: &FetchRequest) -> Result<FetchSummary, FetchError> {
    let mut unpacker = Unpacker::new(Path::new(CONTENT_NAME), Reservation::from_supervisor(request.max_bytes));
    if let Some(path) = download::get_local_path(&request.file) {
        let metadata = fs::metadata(&path).map_err(FetchError::from_source_error)?;
        if !metadata.is_dir() && !metadata.is_file() {
            return Err(FetchError::App(
                "it is a device, a pipe or a socket, and must be a regular file or a directory".into(),
            ));
        }
        let since_epoch = metadata.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        check_modification_time(&request.file, Timestamp::default() + since_epoch)?;
        if metadata.is_dir() {
            return unpacker.copy_directory(&path).map(|()| FetchSummary { is_directory: true, ..unpacker.summary() });
        }
    } else if let Some(url) = request.file.source.parse::<reqwest::Url>().ok().filter(|url| url.scheme() == "hdfs") {
        let (modified, entries) =
            download::block_on(async { HdfsSource::connect(request, url).await?.read_metadata().await })?;
        check_modification_time(&request.file, modified)?;
        if let Some(entries) = entries {
            let start_download =
                |source: reqwest::Url| Download::start(FetchRequest { file: FileSpec::new(source), ..request.clone() });
            let contents = entries.into_iter().map(|entry| (entry.relative_path, entry.source.map(start_download)));
            return unpacker
                .write_entries(contents, Download::finish)
                .map(|()| FetchSummary { is_directory: true, ..unpacker.summary() });
        }
    }
    let mut download = Download::start(request.clone());
    let store_result = if request.file.unpack {
        unpack_archive(&mut download, &mut unpacker)
    } else {
        unpacker.write_single_file(&mut download)
    };
    download.finish(store_result).map(|()| unpacker.summary())
}

fn check_modification_time(file: &FileSpec, modified: Timestamp) -> Result<(), FetchError> {
    match file.modified {
        Some(expected) if expected != modified => Err(FetchError::App(format!(
            "it has changed since it was submitted: its time is {modified}, not {expected}; submit the app again"
        ))),
        _ => Ok(()),
    }
}

/// Detects the format from the magic bytes, because an upload's name is its hash and has no extension.
fn unpack_archive(source: &mut Download, unpacker: &mut Unpacker) -> Result<(), FetchError> {
    let mut magic = Vec::new();
    source.by_ref().take(4).read_to_end(&mut magic)?;
    let archive = magic.chain(source);
    match magic[..] {
        [0x1f, 0x8b, ..] => unpacker.unpack_tar(flate2::bufread::MultiGzDecoder::new(archive)),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            unpacker.unpack_tar(zstd::Decoder::with_buffer(archive)?)
        }
        [b'P', b'K', 3, 4] | [b'P', b'K', 5, 6] => {
            // A zip's index is at its end.
            let spool = fs::File::options().read(true).write(true).create(true).truncate(true).open(SPOOL_NAME)?;
            fs::remove_file(SPOOL_NAME)?;
            unpacker.spool_and_unzip(archive, spool)
        }
        _ => unpacker.unpack_tar(archive),
    }
}
