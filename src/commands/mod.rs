//! The client commands, which send a few requests and print the response.

pub mod backup;
pub mod download;
pub mod hadoop;
mod ids;
mod lists;
mod logs;
mod nodes;
pub mod output;
mod status;
mod submit;
mod token;
mod ui;
pub mod upload;
mod why;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use heddle_am_client::Client;
use heddle_protocol::{AppUpdate, Id, Name, Signal, SignalRequest};

use self::ids::IdArgument;
use crate::{connection_args::ConnectionArgs, print::OutputFormat};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum ClientCommand {
    /// Submit an app that keeps running after this command exits
    #[command(after_help = "Example:\n  heddle submit train.toml")]
    Submit(submit::SubmitArgs),
    /// List apps, newest first
    #[command(after_help = "Example:\n  heddle apps --state running")]
    Apps(lists::AppsArgs),
    /// List nodes
    #[command(after_help = "Example:\n  heddle nodes --json")]
    Nodes(OutputFormat),
    /// List queues
    #[command(after_help = "Example:\n  heddle queues")]
    Queues {
        /// First reload the queue file, and report any error in it
        #[arg(long)]
        reload: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Move an app to another queue, or change its priority
    #[command(after_help = "Example:\n  heddle move 12 --queue ml --priority 5")]
    Move {
        #[arg(help = ids::HELP)]
        id: IdArgument,
        /// The new queue
        #[arg(long, required_unless_present = "priority")]
        queue: Option<Name>,
        /// The new priority; higher goes first
        #[arg(long, allow_negative_numbers = true)]
        priority: Option<i32>,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Show an app and its containers, or one container
    #[command(after_help = "Example:\n  heddle status 12")]
    Status {
        #[arg(help = ids::HELP)]
        id: IdArgument,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Print the output of an app or of one container
    #[command(after_help = "Example:\n  heddle logs -f last")]
    Logs(logs::LogsArgs),
    /// Download the files that an app's executors, or one container, created
    #[command(after_help = "Example:\n  heddle download 12 results")]
    Download(download::DownloadArgs),
    /// Kill an app, or one of its containers
    #[command(after_help = "Example:\n  heddle kill 12")]
    Kill {
        #[arg(help = ids::HELP)]
        id: IdArgument,
        /// Only send this signal to the main process of the container, or of each executor: HUP, INT, QUIT, KILL, USR1, USR2 or TERM
        #[arg(long, value_parser = parse_signal)]
        signal: Option<Signal>,
        /// Send the signal to every process, and not only to the main one
        #[arg(long, requires = "signal")]
        all_processes: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Explain why an app is waiting or has ended, or why a container ended
    #[command(after_help = "Example:\n  heddle why 12.3")]
    Why(why::WhyArgs),
    /// Stop scheduling on a node, warn the AMs, and stop its containers
    #[command(after_help = "Example:\n  heddle drain node-1 --deadline 10m --wait")]
    Drain(nodes::DrainArgs),
    /// Return a drained or quarantined (set_aside) node to service
    #[command(after_help = "Example:\n  heddle undrain node-1")]
    Undrain(nodes::NodeArgs),
    /// Permanently remove a node from the cluster
    #[command(after_help = "Example:\n  heddle forget node-1")]
    Forget(nodes::NodeArgs),
    /// Open the web pages, signed in
    #[command(after_help = "Example:\n  heddle ui --print")]
    Ui {
        /// Only print the link
        #[arg(long)]
        print: bool,
    },
    /// Create, list and revoke users' tokens
    #[command(subcommand, after_help = "Example:\n  heddle token create ada")]
    Token(token::TokenCommand),
}

pub fn parse_signal(text: &str) -> Result<Signal, serde_json::Error> {
    serde_json::from_value(text.to_uppercase().trim_start_matches("SIG").into())
}

/// Parses an enum variant by its serde name, ignoring case.
pub fn parse_enum_value<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, serde_json::Error> {
    serde_json::from_value(text.to_lowercase().into())
}

async fn kill_or_signal(client: &Client, id: Id, signal: Option<SignalRequest>, format: OutputFormat) -> Result<()> {
    match (id, signal) {
        (Id::App(id), None) => {
            format.print_value(&client.kill_app(id).await?, |app| format!("{id} has ended as {}", app.state))
        }
        (Id::App(id), Some(request)) => {
            let page = heddle_protocol::Page { items: client.signal_app(id, request).await?, next: None };
            format.print_value(&page, |page| match page.items.len() {
                1 => format!("sent SIG{} to the running executor of {id}", request.signal),
                count => format!("sent SIG{} to the {count} running executors of {id}", request.signal),
            })
        }
        (Id::Container(id), Some(request)) => format.print_value(&client.signal_container(id, request).await?, |_| {
            format!("sent SIG{} to {id}", request.signal)
        }),
        (Id::Container(id), None) => {
            client.kill_container(id).await?;
            format.print_value(&client.wait_for_loss_reason(id).await?, |reason| {
                format!("{id} has ended as {}", reason.kind)
            })
        }
    }
}

impl ClientCommand {
    pub async fn run_command(self, connection: ConnectionArgs) -> Result<ExitCode> {
        let client = &connection.create_client(None)?;
        match self {
            Self::Submit(args) => return submit::submit_app(client, args).await,
            Self::Apps(args) => lists::list_apps(client, args).await,
            Self::Nodes(format) => lists::list_nodes(client, format).await,
            Self::Queues { reload, format } => lists::list_queues(client, reload, format).await,
            Self::Move { id, queue, priority, format } => {
                let id = id.resolve_app_id(client).await?;
                let app = client.update_app(id, &AppUpdate { queue, priority, deadline: None }).await?;
                format.print_value(&app, |app| format!("{id} is in {} with priority {}", app.queue, app.priority))
            }
            Self::Status { id, format } => status::print_status(client, id.resolve_id(client).await?, format).await,
            Self::Logs(args) => logs::print_logs(client, args).await,
            Self::Download(args) => download::run_download(client, args).await,
            Self::Kill { id, signal, all_processes, format } => {
                let request = signal.map(|signal| SignalRequest { signal, all_processes });
                kill_or_signal(client, id.resolve_id(client).await?, request, format).await
            }
            Self::Ui { print } => ui::open_ui(client, print).await,
            Self::Why(args) => why::print_explanation(client, args).await,
            Self::Drain(args) => nodes::drain_node(client, args).await,
            Self::Undrain(args) => nodes::undrain_node(client, args).await,
            Self::Forget(args) => nodes::forget_node(client, args).await,
            Self::Token(command) => command.run_command(client).await,
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
