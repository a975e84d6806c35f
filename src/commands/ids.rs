//! Full and short ids on the command line.

use std::str::FromStr;

use anyhow::{Result, bail};
use heddle_am_client::Client;
use heddle_protocol::{AppId, Id, ParseError, ShortId};

pub const HELP: &str = "An id, or its short form: 12 is an app, 12.3 its third container, and `last` your newest app";

#[derive(Clone, Copy)]
pub enum IdArgument {
    Full(Id),
    Short(ShortId),
}

impl FromStr for IdArgument {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.parse().map(Self::Short).or_else(|_| text.parse().map(Self::Full))
    }
}

impl IdArgument {
    pub async fn resolve_id(self, client: &Client) -> Result<Id> {
        match self {
            Self::Full(id) => Ok(id),
            Self::Short(short_id) => Ok(client.resolve_id(short_id).await?),
        }
    }

    pub async fn resolve_app_id(self, client: &Client) -> Result<AppId> {
        match self.resolve_id(client).await? {
            Id::App(id) => Ok(id),
            Id::Container(id) => bail!("{id} is a container; give its app, {}", id.get_app_id()),
        }
    }
}
