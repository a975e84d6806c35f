//! The queue file reference. The keys come from the parser's error message for an unknown key.

use std::process::Command;

use crate::{descriptions::Descriptions, markdown::format_table};

/// Returns the keys that the parser accepts after the TOML text `table_header`.
fn list_accepted_keys(table_header: &str) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("queues.toml"), format!("{table_header}\nunknown_key = 1\n")).unwrap();
    let output = Command::new(crate::BINARY_PATH)
        .args(["resourcemanager", "--dir", "state", "--port", "0", "--queues", "queues.toml"])
        .current_dir(&directory)
        .env_clear()
        .output()
        .unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    let (_, key_list) =
        message.split_once("expected one of").unwrap_or_else(|| panic!("the error lists no keys: {message}"));
    key_list.lines().next().unwrap().split('`').skip(1).step_by(2).map(String::from).collect()
}

pub fn render_queue_keys(descriptions: &Descriptions) -> String {
    let render_table = |section: &str, table_header: &str, column_names: &[&str]| {
        let create_row = |key: &String| [vec![format!("`{key}`")], descriptions.get_cells(section, key, None)].concat();
        format_table(column_names, &list_accepted_keys(table_header).iter().map(create_row).collect::<Vec<_>>())
    };
    format!(
        "## Top-level keys\n\n{}## Keys of a queue\n\n{}",
        render_table("queue_file", "", &["Key", "Default", "Description"]),
        render_table("queue", "[[queue]]", &["Key", "Default", "Inherited", "Description"])
    )
}
