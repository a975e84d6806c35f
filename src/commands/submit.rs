//! `heddle submit`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use heddle_am_client::Client;
use heddle_protocol::{AppSpec, AppState};
use heddle_transport::{files, server::parse_json};

use super::upload::upload_with_progress;
use crate::print::{self, OutputFormat};

#[derive(Args)]
pub struct SubmitArgs {
    /// A .toml, .yaml or .json file, or - for YAML or JSON on stdin; local files are relative to it
    spec: PathBuf,
    /// Wait for the app to end, and fail unless it succeeded
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    format: OutputFormat,
}

fn read_spec(path: &Path) -> Result<AppSpec> {
    let is_stdin = path == Path::new("-");
    let text = files::read_text(if is_stdin { Path::new("/dev/stdin") } else { path })?;
    let extension =
        if is_stdin { "yaml".into() } else { path.extension().unwrap_or_default().to_string_lossy().to_lowercase() };
    let spec: AppSpec = match extension.as_str() {
        "toml" => files::parse_toml(&text),
        "json" => parse_json(text.as_bytes()),
        "yaml" | "yml" => serde_saphyr::from_str(&text).map_err(|error| error.without_snippet().to_string()),
        _ => bail!("cannot tell the format of {}; name it .toml, .yaml or .json", path.display()),
    }
    .map_err(|cause| anyhow!("{}: {cause}", path.display()))?;
    Ok(spec)
}

pub async fn submit_app(client: &Client, SubmitArgs { spec, wait, format }: SubmitArgs) -> Result<ExitCode> {
    let (path, mut spec) = (&spec, read_spec(&spec)?);
    upload_with_progress(client, &mut spec, path.parent().unwrap_or(Path::new("."))).await?;
    spec.validate().with_context(|| path.display().to_string())?;
    let response = client.submit_app(&spec).await?;
    if !wait || !format.json {
        format.print_value(&response, |response| response.app.id.to_string())?;
    }
    if !wait {
        return Ok(ExitCode::SUCCESS);
    }
    let app = client.wait_for_end(response.app.id).await?;
    if format.json {
        format.print_value(&app, |_| String::new())?;
    }
    if app.state == AppState::Succeeded {
        return Ok(ExitCode::SUCCESS);
    }
    print::print_progress(format_args!("{} has ended as {}: {}", app.id, app.state, app.diagnostics));
    Ok(ExitCode::FAILURE)
}
