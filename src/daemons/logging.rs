//! Daemons log to stderr.

use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

#[derive(Clone, Copy, Default, ValueEnum)]
enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Args, Clone, Copy, Default)]
#[command(next_help_heading = "Logging")]
pub struct LogOptions {
    /// error, warn, info, debug or trace; audit lines are written at every level [default: info]
    #[arg(long, value_name = "LEVEL")]
    log: Option<Level>,
    /// The format of each log line
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: LogFormat,
}

impl LogOptions {
    pub fn init_logging(self) {
        let level = self.log.unwrap_or(Level::INFO);
        // Libraries' verbose logs are of no use to an operator, and may contain a request.
        let target_filter = Targets::new()
            .with_default(level.min(Level::WARN))
            .with_target("heddle", level)
            .with_target("audit", Level::INFO);
        let format_layer =
            tracing_subscriber::fmt::layer().with_target(false).log_internal_errors(false).with_writer(std::io::stderr);
        let format_layer = match self.log_format {
            LogFormat::Text => format_layer.boxed(),
            LogFormat::Json => format_layer.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(format_layer).with(target_filter).init();
    }
}
