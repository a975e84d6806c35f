//! Markdown tables, and their sections in `docs/operations/performance.md`.

use std::{fmt, path::Path};

use anyhow::{Context, Result};

pub struct Table(String);

impl Table {
    /// The header's cells are separated by ` | `, as a row's are.
    pub fn new(header: impl fmt::Display) -> Self {
        let header = header.to_string();
        Self(format!("| {header} |\n|{}\n", "---|".repeat(header.split(" | ").count())))
    }

    /// Also shown at once, since a whole table can take minutes.
    pub fn add_row(&mut self, row: impl fmt::Display) {
        eprintln!("{row}");
        self.0 += &format!("| {row} |\n");
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Formats `value` to three significant digits, or as an integer if it has more.
pub fn format_number(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.max(0.001).log10().floor()).max(0.0) as usize)
}

pub fn get_docs_directory() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operations"))
}

/// Replaces the text between `<!-- section -->` and the next `<!-- end -->`.
pub fn write_section(section: &str, tables: &str) -> Result<()> {
    let is_comparison = matches!(section, "launch" | "scale" | "spark");
    let path = get_docs_directory().join(if is_comparison { "performance.md" } else { "../../bench/README.md" });
    let marker = format!("<!-- {section} -->\n");
    let page = std::fs::read_to_string(&path)?;
    let (prefix, remainder) =
        page.split_once(&marker).with_context(|| format!("{} has no {marker}", path.display()))?;
    let suffix = &remainder[remainder.find("<!-- end -->").context("the section has no end")?..];
    Ok(std::fs::write(path, format!("{prefix}{marker}\n{}\n\n{suffix}", tables.trim_end()))?)
}
