//! The command and daemon option references, from the binary's help text.

use std::process::Command;

use crate::{
    descriptions::Descriptions,
    markdown::{format_sentence, format_table},
};

/// `local` is last, because its table omits the options that it shares with the other two.
const DAEMON_COMMANDS: [&str; 3] = ["resourcemanager", "nodemanager", "local"];

#[derive(Clone, PartialEq)]
struct Argument {
    /// For example, `-n, --count <COUNT>` or `<ID>`.
    syntax: String,
    description: String,
}

#[derive(Default)]
struct CommandHelp {
    /// The words after `heddle`, separated by spaces.
    command_path: String,
    summary: String,
    usage: String,
    subcommand_names: Vec<String>,
    arguments: Vec<Argument>,
    example_lines: Vec<String>,
}

impl CommandHelp {
    fn read(command_path: &str) -> Self {
        // With `-h` and a wide terminal, clap prints each argument on one line.
        let mut command = Command::new(crate::BINARY_PATH);
        command.args(command_path.split_whitespace()).arg("-h").env_clear().env("COLUMNS", "10000");
        let output = command.output().unwrap();
        assert!(output.status.success(), "`heddle {command_path} -h` failed: {output:?}");
        let text = String::from_utf8(output.stdout).unwrap();

        let summary = text.lines().next().unwrap().to_owned();
        let mut help = Self { command_path: command_path.to_owned(), summary, ..Self::default() };
        let mut heading = "";
        for line in text.lines().skip(1).filter(|line| !line.trim().is_empty()) {
            if let Some(usage) = line.strip_prefix("Usage: ") {
                help.usage = usage.to_owned();
            } else if !line.starts_with(' ') {
                heading = line;
            } else if heading.starts_with("Example") {
                help.example_lines.push(line.trim().to_owned());
            } else {
                let (syntax, description) = line.trim().split_once("  ").unwrap_or((line.trim(), ""));
                match (heading, syntax) {
                    (_, "help" | "-h, --help") => {}
                    ("Commands:", _) => help.subcommand_names.push(syntax.to_owned()),
                    _ => {
                        help.arguments.push(Argument { syntax: syntax.into(), description: description.trim().into() })
                    }
                }
            }
        }
        help
    }

    fn render_argument_table(&self, omitted_arguments: &[Argument], descriptions: &Descriptions) -> String {
        let arguments = self.arguments.iter().filter(|argument| !omitted_arguments.contains(argument));
        let rows: Vec<_> = arguments
            .map(|Argument { syntax, description }| {
                let item = format!("{} {syntax}", self.command_path);
                [vec![format!("`{syntax}`")], descriptions.get_cells("arguments", &item, Some(description))].concat()
            })
            .collect();
        format_table(&["Argument", "Description"], &rows)
    }

    /// Renders this command's section, followed by those of its subcommands.
    fn render_section(&self, omitted_arguments: &[Argument], descriptions: &Descriptions) -> String {
        let Self { command_path, summary, usage, .. } = self;
        let mut section = format!("## heddle {command_path}\n\n{}\n\nUsage: `{usage}`\n\n", format_sentence(summary));
        if !self.example_lines.is_empty() {
            section += &format!("```bash\n{}\n```\n\n", self.example_lines.join("\n"));
        }
        section += &self.render_argument_table(omitted_arguments, descriptions);
        for name in &self.subcommand_names {
            section += &Self::read(&format!("{command_path} {name}")).render_section(omitted_arguments, descriptions);
        }
        section
    }
}

pub fn render_commands(descriptions: &Descriptions) -> String {
    let root_help = CommandHelp::read("");
    let (mut index_rows, mut sections) = (Vec::new(), String::new());
    for name in &root_help.subcommand_names {
        let help = CommandHelp::read(name);
        let is_daemon = DAEMON_COMMANDS.contains(&name.as_str());
        let target_page = if is_daemon { "daemon-options.md" } else { "" };
        index_rows.push(vec![format!("[`{name}`]({target_page}#heddle-{name})"), help.summary.clone()]);
        if !is_daemon {
            sections += &help.render_section(&root_help.arguments, descriptions);
        }
    }
    let index = format_table(&["Command", "Purpose"], &index_rows);
    format!("{index}## Global options\n\n{}{sections}", root_help.render_argument_table(&[], descriptions))
}

pub fn render_daemon_options(descriptions: &Descriptions) -> String {
    let global_arguments = CommandHelp::read("").arguments;
    let (mut listed_arguments, mut sections) = (global_arguments.clone(), String::new());
    for name in DAEMON_COMMANDS {
        let help = CommandHelp::read(name);
        let omitted_arguments = if name == "local" { &listed_arguments } else { &global_arguments };
        sections += &help.render_section(omitted_arguments, descriptions);
        listed_arguments.extend(help.arguments);
    }
    sections
}
