//! Environment variables, by name.

use std::collections::BTreeMap;

pub type Env = BTreeMap<String, String>;
