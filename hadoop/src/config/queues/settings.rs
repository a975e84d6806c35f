//! The capacity scheduler's settings, with a record of which have been imported.

use std::{collections::BTreeSet, path::Path};

use heddle_protocol::Name;

use crate::config::hadoop_xml::Configuration;

pub(super) const SETTING_PREFIX: &str = "yarn.scheduler.capacity.";

pub(super) struct Settings {
    configuration: Configuration,
    /// The full names of the scheduler's settings that have been neither imported nor mentioned in a warning.
    unused_names: BTreeSet<String>,
    pub has_yarn_site: bool,
    pub warnings: Vec<String>,
}

/// Who may submit to a queue. None means everyone.
pub(super) type Submitters = Option<BTreeSet<Name>>;

impl Settings {
    /// As YARN does, it reads the file on top of the `core-site.xml` and `yarn-site.xml` beside it.
    pub fn load(path: &Path) -> Result<Self, String> {
        let mut configuration = Configuration::default();
        configuration.load_file_if_present(&path.with_file_name("core-site.xml"))?;
        let has_yarn_site = configuration.load_file_if_present(&path.with_file_name("yarn-site.xml"))?;
        configuration.load_file(path)?;
        let unused_names =
            configuration.properties.keys().filter(|name| name.starts_with(SETTING_PREFIX)).cloned().collect();
        Ok(Self { configuration, unused_names, has_yarn_site, warnings: Vec::new() })
    }

    /// `name` is a full name. A value that does not parse is an error, as it is when YARN starts.
    pub fn take_global_setting<T>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        self.unused_names.remove(name);
        let Some(value) = self.configuration.get_value(name) else { return Ok(None) };
        parse(value.trim()).map(Some).ok_or_else(|| format!("{name} has the invalid value {value:?}"))
    }

    /// `name` is relative to [`SETTING_PREFIX`].
    pub fn take_setting<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>, String> {
        self.take_global_setting(&format!("{SETTING_PREFIX}{name}"), parse)
    }

    /// The queue's own setting, or else the scheduler's default for all queues.
    pub fn take_setting_or_default<T>(
        &mut self,
        queue_path: &str,
        name: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let default = self.take_setting(name, &parse)?;
        Ok(self.take_setting(&format!("{queue_path}.{name}"), parse)?.or(default))
    }

    /// If the setting `name` is present, adds a warning that describes the `effect` of omitting it.
    pub fn add_warning(&mut self, name: &str, effect: &str) {
        let name = format!("{SETTING_PREFIX}{name}");
        self.unused_names.remove(&name);
        let warning = self.configuration.get_value(&name).map(|value| format!("{name} = {value:?}: {effect}"));
        self.warnings.extend(warning.filter(|warning| !self.warnings.contains(warning)));
    }

    pub fn into_warnings(self) -> Vec<String> {
        let describe_unused_setting = |name: &String| {
            format!("not carried over: {name} = {:?}", self.configuration.get_value(name).unwrap_or_default())
        };
        self.warnings.iter().cloned().chain(self.unused_names.iter().map(describe_unused_setting)).collect()
    }

    /// On YARN, whoever may submit to or administer a queue may submit to every queue below it.
    pub fn take_submitters(&mut self, queue_path: &str, inherited_submitters: &Submitters) -> Submitters {
        let mut submitters = inherited_submitters.clone();
        for (acl_name, is_submit_acl) in [("acl_submit_applications", true), ("acl_administer_queue", false)] {
            let name = format!("{queue_path}.{acl_name}");
            self.unused_names.remove(&format!("{SETTING_PREFIX}{name}"));
            let default = if queue_path == "root" && is_submit_acl { "*" } else { " " };
            let acl = self.configuration.get_value(&format!("{SETTING_PREFIX}{name}")).unwrap_or(default.into());
            // The list is "USERS GROUPS", and a `*` as either part admits everyone.
            let (users, groups) = acl.split_once(' ').unwrap_or((&acl, ""));
            let is_everyone = users.trim() == "*" || groups.trim() == "*";
            submitters.take_if(|_| is_everyone && is_submit_acl);
            let user_names = users.split(',').map(str::trim).filter(|user| !user.is_empty() && !is_everyone);
            let (valid_names, invalid_names): (Vec<_>, Vec<_>) =
                user_names.map(str::parse::<Name>).partition(Result::is_ok);
            if !is_submit_acl && !acl.trim().is_empty() {
                self.add_warning(
                    &name,
                    "only an app's owner and Heddle's admins can kill or move it, and `*` admits nobody to the queue",
                );
            }
            let Some(submitters) = &mut submitters else { continue };
            submitters.extend(valid_names.into_iter().flatten());
            if !is_everyone && !groups.trim().is_empty() {
                let effect = format!(
                    "Heddle has no groups, so members of {} cannot submit to this queue until you add them to its `users`",
                    groups.trim()
                );
                self.add_warning(&name, &effect);
            }
            if !invalid_names.is_empty() {
                self.add_warning(&name, "it contains a name that no Heddle user can have, which was left out");
            }
        }
        submitters
    }
}
