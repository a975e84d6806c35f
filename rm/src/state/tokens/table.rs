//! The tokens that are in force, and the accounts that nodes are asked about.

use std::collections::{BTreeMap, BTreeSet};

use heddle_protocol::{Name, UserToken, node_stream::Account};

#[derive(Default)]
pub(in crate::state) struct TokenTable {
    tokens: BTreeMap<Name, UserToken>,
    /// Every Unix account that a token or a live app has referenced.
    accounts: BTreeSet<Account>,
}

impl TokenTable {
    pub fn get(&self, id: &Name) -> Option<&UserToken> {
        self.tokens.get(id)
    }

    pub fn contains_key(&self, id: &Name) -> bool {
        self.tokens.contains_key(id)
    }

    /// In the order of their ids.
    pub fn values(&self) -> impl Iterator<Item = &UserToken> {
        self.tokens.values()
    }

    /// Replaces the token with the same id.
    pub fn insert(&mut self, token: UserToken) {
        self.tokens.insert(token.id.clone(), token);
    }

    pub fn remove(&mut self, id: &Name) {
        self.tokens.remove(id);
    }

    /// Returns whether the account is new.
    pub fn insert_account(&mut self, account: Account) -> bool {
        self.accounts.insert(account)
    }

    pub fn list_accounts(&self) -> Vec<Account> {
        self.accounts.iter().cloned().collect()
    }
}
