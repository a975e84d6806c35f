//! A private cluster ends with the command, so what its executors wrote is copied out first.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use heddle_am_client::{Client, LogChunk};
use heddle_protocol::{AppId, Container, LogQuery, LogStream};

use super::session::WrittenFiles;
use crate::{commands::download::download_app, print};

/// Saves `written_files` to a new subdirectory of the current directory or, if that fails, of /tmp.
pub async fn save_files(client: &Client, written_files: WrittenFiles) -> Result<()> {
    match save_files_under(client, written_files, ".").await {
        Ok(()) => Ok(()),
        Err(error) => {
            print::print_progress(format_args!("{error:#}; trying /tmp"));
            save_files_under(client, written_files, "/tmp").await.context("the executors' files are lost")
        }
    }
}

/// A partial copy is removed, so that it is not mistaken for a complete one.
async fn save_files_under(
    client: &Client,
    WrittenFiles { app, outputs, log_files }: WrittenFiles,
    parent: &str,
) -> Result<()> {
    let directory = tempfile::Builder::new().prefix("heddle-outputs-").tempdir_in(parent);
    let directory =
        directory.with_context(|| format!("cannot make a directory in {parent:?} for the executors' files"))?;
    let downloaded = download_app(client, app, directory.path()).await?;
    if downloaded.totals.file_count < outputs.file_count {
        bail!("{}", downloaded.missing.join("; "));
    }
    save_log_files(client, app, &directory.path().join("logs")).await?;
    let directory: PathBuf = directory.keep().components().collect();
    if !outputs.is_empty() {
        print::print_progress(format_args!("the executors wrote {outputs}, now in {}", directory.display()));
    }
    if !log_files.is_empty() {
        print::print_progress(format_args!(
            "their log directories held {log_files}, now in {}/logs",
            directory.display()
        ));
    }
    Ok(())
}

async fn save_log_files(client: &Client, app: AppId, directory: &Path) -> Result<()> {
    let has_log_files = |container: &Container| {
        let artifacts = container.loss_reason.as_ref().and_then(|reason| reason.artifacts.as_ref());
        artifacts.is_some_and(|artifacts| !artifacts.log_files.is_empty())
    };
    for Container { id, .. } in client.list_containers(app, None).await?.into_iter().filter(has_log_files) {
        let files = client.list_log_files(id).await?;
        for name in files.into_iter().map(|file| file.name).filter(|name| LogStream::from_name(name).is_none()) {
            let path = directory.join(id.to_string()).join(&name);
            let describe_failure = || format!("cannot write {}", path.display());
            path.parent().into_iter().try_for_each(fs::create_dir_all).with_context(describe_failure)?;
            let mut file = File::create(&path).with_context(describe_failure)?;
            let mut reader = client.open_log_file(id, &name, LogQuery::default());
            while let Some(LogChunk::Data(bytes)) = reader.read_chunk().await? {
                file.write_all(&bytes).with_context(describe_failure)?;
            }
        }
    }
    Ok(())
}
