//! `heddle backup` and `heddle restore`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use heddle_am_client::get_default_directory;
use heddle_rm::{
    StateDirectory, backup,
    store::{self, Database},
};

use crate::print;

#[derive(Args)]
pub struct RestoreArgs {
    /// The resource manager's directory [default: that of `heddle resourcemanager`]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The resource manager's --database, if that is sqlite:PATH [default: SQLite in --dir]
    #[arg(long, value_name = "URL")]
    database: Option<Database>,
    /// The cluster's file store [default: the one that the resource manager last used]
    #[arg(long, value_name = "LOCATION")]
    store: Option<String>,
    /// The backup file. It contains the cluster's signing key, so keep it private
    file: PathBuf,
}

#[derive(Args)]
pub struct BackupArgs {
    #[command(flatten)]
    locations: RestoreArgs,
    /// Exclude logs, outputs and uploads
    #[arg(long, conflicts_with = "store")]
    database_only: bool,
}

fn get_database_path(directory: &Path, database: Option<Database>) -> Result<PathBuf> {
    match database {
        None => Ok(directory.join(StateDirectory::DATABASE_FILE)),
        Some(Database::Sqlite(path)) => Ok(path),
        Some(_) => bail!("--database must be sqlite:PATH; for PostgreSQL, use pg_dump and pg_restore"),
    }
}

pub async fn create_backup(
    BackupArgs { locations: RestoreArgs { dir, database, store, file }, database_only }: BackupArgs,
) -> Result<()> {
    let directory = dir.unwrap_or_else(|| get_default_directory("resourcemanager"));
    let database = get_database_path(&directory, database)?;
    let result = match database_only {
        true => store::back_up_database(&database, &file).await.map_err(Into::into),
        false => backup::create_backup(&directory, &database, store, &file).await,
    };
    result.context("no backup was made")
}

pub async fn restore_backup(RestoreArgs { dir, database, store, file }: RestoreArgs) -> Result<()> {
    let directory = dir.unwrap_or_else(|| get_default_directory("resourcemanager"));
    let database = get_database_path(&directory, database)?;
    let restore_result = backup::restore_backup(&directory, &database, store, &file).await;
    let restore_result = restore_result.with_context(|| format!("cannot restore {}", file.display()))?;
    if let Some(path) = restore_result.replaced_path {
        print::print_progress(format_args!("the database that was replaced is now {}", path.display()));
    }
    if !restore_result.has_revocation_history {
        print::print_progress(format_args!(
            "warning: {} has neither the earlier database nor its list of revocations, so Heddle cannot know which \
             tokens were revoked since the backup; check `heddle token list`, and run `heddle token rotate-join` if \
             the join token was rotated",
            directory.display()
        ));
    }
    Ok(())
}
