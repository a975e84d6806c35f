//! The stored forms of a user's token and of the account that it names.

use heddle_protocol::{Delegation, Name, Timestamp, UserToken, node_stream::Account};
use serde::{Deserialize, Serialize};

use super::stored::{self, impl_stored_form};

#[derive(Serialize, Deserialize)]
#[serde(remote = "UserToken")]
struct UserTokenRecord {
    #[serde(rename = "id")]
    id: Name,
    #[serde(rename = "user")]
    user: Name,
    #[serde(rename = "account")]
    account: Name,
    #[serde(rename = "admin")]
    admin: bool,
    #[serde(rename = "created_at")]
    created_at: Timestamp,
    #[serde(rename = "expires_at", default, skip_serializing_if = "Option::is_none")]
    expires_at: Option<Timestamp>,
    #[serde(rename = "delegation", with = "stored", default, skip_serializing_if = "Option::is_none")]
    delegation: Option<Delegation>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Delegation")]
struct DelegationRecord {
    #[serde(rename = "parent")]
    parent: Name,
    #[serde(rename = "renewer", default, skip_serializing_if = "Option::is_none")]
    renewer: Option<Name>,
    #[serde(rename = "expires_at")]
    expires_at: Timestamp,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Account")]
struct AccountRecord {
    #[serde(rename = "name")]
    name: Name,
    #[serde(rename = "admin")]
    admin: bool,
}

impl_stored_form! {
    UserToken => UserTokenRecord,
    Delegation => DelegationRecord,
    Account => AccountRecord,
}
