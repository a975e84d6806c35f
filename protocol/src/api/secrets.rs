//! The values of `secret_env`, which only an app's live AM and its nodes may receive.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{AppSpec, Env, redact_url};

/// One table for each group of a spec, in order, and then one for its `am`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SpecSecrets(Vec<Env>);

impl fmt::Debug for SpecSecrets {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<secrets>")
    }
}

impl AppSpec {
    fn iter_secret_tables(&self) -> impl Iterator<Item = &Env> {
        self.executors.iter().map(|group| &group.secret_env).chain(self.am.iter().map(|am| &am.secret_env))
    }

    fn iter_secret_tables_mut(&mut self) -> impl Iterator<Item = &mut Env> {
        let groups = self.executors.iter_mut().map(|group| &mut group.secret_env);
        groups.chain(self.am.iter_mut().map(|am| &mut am.secret_env))
    }

    pub fn has_secrets(&self) -> bool {
        self.iter_secret_tables().any(|table| !table.is_empty())
    }

    pub fn collect_secrets(&self) -> SpecSecrets {
        SpecSecrets(self.iter_secret_tables().cloned().collect())
    }

    pub fn restore_secrets(&mut self, secrets: SpecSecrets) {
        self.iter_secret_tables_mut().zip(secrets.0).for_each(|(table, values)| *table = values);
    }

    /// The form to store: each secret keeps its name, and has an empty value.
    #[must_use]
    pub fn without_secret_values(&self) -> Self {
        let mut spec = self.clone();
        spec.iter_secret_tables_mut().flat_map(Env::values_mut).for_each(|value| *value = String::new());
        spec
    }

    /// Returns the spec as shown to the owner and to admins. `caller`, which `heddle run` adds, is omitted, so that
    /// clients of the first release, which reject unknown keys, can still read the app.
    #[must_use]
    pub fn to_redacted(&self) -> Self {
        let mut spec = self.clone();
        spec.iter_secret_tables_mut().for_each(Env::clear);
        spec.executors.iter_mut().for_each(|group| group.caller = None);
        spec.iter_files_mut().for_each(|file| file.source = redact_url(&file.source));
        spec
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AmSpec, ExecutorGroup};

    #[test]
    fn secrets_can_be_stored_apart_from_their_spec() {
        let build_secret_env = |value: &str| Env::from([("KEY".into(), value.into())]);
        let spec = AppSpec {
            am: Some(AmSpec { secret_env: build_secret_env("hidden-1"), ..AmSpec::new(["am"]) }),
            ..AppSpec::new([ExecutorGroup {
                secret_env: build_secret_env("hidden-2"),
                ..ExecutorGroup::new(1, ["true"])
            }])
        };
        let mut stored = spec.without_secret_values();
        assert!(!serde_json::to_string(&(&stored, spec.to_redacted())).unwrap().contains("hidden"));
        stored.restore_secrets(spec.collect_secrets());
        assert_eq!(stored, spec);
    }
}
