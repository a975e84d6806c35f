//! `heddle token`.

use anyhow::Result;
use clap::Subcommand;
use heddle_am_client::Client;
use heddle_protocol::{ExpiringTokenRequest, HumanDuration, Name, UserToken};

use crate::print::{self, OutputFormat};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token for a user; it cannot be shown again
    #[command(after_help = "Example:\n  heddle token create ada --account alovelace")]
    Create {
        user: Name,
        /// The Unix account that the user's containers run as [default: the user's name]
        #[arg(long)]
        account: Option<Name>,
        /// The token's lifetime, as in 90d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = crate::units::parse_duration)]
        expires: Option<HumanDuration>,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// List the valid tokens
    #[command(after_help = "Example:\n  heddle token list")]
    List(OutputFormat),
    /// Revoke one token, or all of a user's; the user's apps keep running
    #[command(after_help = "Example:\n  heddle token revoke ada")]
    Revoke {
        /// A token's id, or a user's name
        id_or_user: Name,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Replace the join token; nodes that have joined stay joined
    #[command(after_help = "Example:\n  heddle token rotate-join")]
    RotateJoin(OutputFormat),
}

impl TokenCommand {
    pub async fn run_command(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { user, account, expires, format } => {
                let issued = client.create_expiring_token(&ExpiringTokenRequest { user, account, expires }).await?;
                let UserToken { id, user, account, .. } = &issued.record;
                print::print_progress(format_args!("created {id} for {user}, whose containers run as {account}"));
                format.print_value(&issued, |issued| issued.token.clone())
            }
            Self::List(format) => print_tokens(client.list_tokens().await?, format),
            Self::Revoke { id_or_user, format } => {
                let revoked = client.revoke_tokens(&id_or_user).await?;
                if revoked.iter().any(|token| token.admin) {
                    print::print_progress("restart the resource manager to get a new admin token in its client.toml");
                }
                print_tokens(revoked, format)
            }
            Self::RotateJoin(format) => format.print_value(&client.rotate_join_token().await?, |rotation| {
                format!("the new join token is in {}; the old one admits no new node", rotation.file)
            }),
        }
    }
}

fn print_tokens(tokens: Vec<UserToken>, format: OutputFormat) -> Result<()> {
    format.print_list(tokens, ["ID", "USER", "ACCOUNT", "CREATED", "EXPIRES"], |token| {
        let expiry = token.get_expiry().map_or("never".into(), |expiry| expiry.to_string());
        [token.id.to_string(), token.user.to_string(), token.account.to_string(), token.created_at.to_string(), expiry]
    })
}
