//! Results go to stdout, and progress to stderr.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anyhow::Result;
use clap::Args;
use comfy_table::{Table, presets};
use heddle_protocol::{HumanDuration, Timestamp};
use serde::Serialize;

#[derive(Args, Clone, Copy)]
pub struct OutputFormat {
    /// Print JSON, as the REST API gives it
    #[arg(long)]
    pub json: bool,
}

impl OutputFormat {
    pub fn print_value<T: Serialize>(self, value: &T, format_text: impl FnOnce(&T) -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(value)? } else { sanitize_text(&format_text(value)) };
        Ok(writeln!(io::stdout(), "{text}")?)
    }

    /// Prints `items` as a table, or with `--json` as a REST API page.
    pub fn print_list<T: Serialize, const N: usize>(
        self,
        items: Vec<T>,
        header: [&str; N],
        format_row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        self.print_value(&heddle_protocol::Page { items, next: None }, |page| {
            format_table(header, page.items.iter().map(format_row))
        })
    }
}

/// Replaces control characters, so that other users' text cannot inject terminal escape sequences.
fn sanitize_text(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

pub fn format_table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// Formats one line for each label and value, omitting empty values.
pub fn format_fields<'a>(lines: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let lines = lines.into_iter().filter(|(_, value)| !value.is_empty());
    lines
        .map(|(label, value)| format!("{label:<13}{}", value.trim_end().replace('\n', "\n             ")))
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn format_optional(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn format_age(since: Timestamp) -> String {
    let duration =
        HumanDuration::from_duration_truncated(heddle_transport::read_wall_time().duration_since(since)).to_string();
    duration.split(' ').next().unwrap_or_default().into()
}

pub fn print_progress(message: impl Display) {
    _ = io::stderr().write_all(format!("heddle: {}\n", sanitize_text(&message.to_string())).as_bytes());
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
