//! Markdown formatting.

/// Formats a table, followed by a blank line. Returns an empty string if `rows` is empty.
pub fn format_table(column_names: &[&str], rows: &[Vec<String>]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let mut table = format!("| {} |\n|{}\n", column_names.join(" | "), "---|".repeat(column_names.len()));
    for row in rows {
        let cells: Vec<_> = row.iter().map(|cell| cell.replace('\n', " ").replace('|', "\\|")).collect();
        table += &format!("| {} |\n", cells.join(" | "));
    }
    table + "\n"
}

/// Formats each item as inline code, and separates the items with commas.
pub fn format_code_list(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    items.into_iter().map(|item| format!("`{}`", item.as_ref())).collect::<Vec<_>>().join(", ")
}

/// Joins the lines of `text`, and ends it with exactly one period.
pub fn format_sentence(text: &str) -> String {
    format!("{}.", text.replace('\n', " ").trim_end_matches('.'))
}
