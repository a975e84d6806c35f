//! The range checks of a spec's values. The deserializers make them too, but a spec that is built in Rust passes
//! through none, and one that failed them would be stored and then be unreadable at the next start.

use crate::{AmSpec, AppSpec, Code, ExecutorGroup, FileSpec, HumanDuration, Problem};

impl AppSpec {
    /// The part of [`Self::validate`] that guarantees that the serialized spec can be deserialized. It copies nothing
    /// and compiles no pattern, so the resource manager's event loop can afford it.
    pub fn validate_ranges(&self) -> Result<(), Problem> {
        self.check_ranges().map_err(|cause| Problem::new(Code::InvalidSpec, cause))
    }

    fn check_ranges(&self) -> Result<(), String> {
        HumanDuration::check_ranges([
            ("register_timeout", self.register_timeout),
            ("attempt_window", Some(self.attempt_window)),
            ("lifetime", self.lifetime),
            ("gang.timeout", self.gang.map(|gang| gang.timeout)),
        ])?;
        self.am.iter().try_for_each(AmSpec::check_ranges).map_err(|cause| format!("am: {cause}"))?;
        let mut groups = self.executors.iter().enumerate();
        groups
            .try_for_each(|(index, group)| group.check_ranges().map_err(|cause| format!("executors[{index}]: {cause}")))
    }
}

impl AmSpec {
    fn check_ranges(&self) -> Result<(), String> {
        HumanDuration::check_ranges([("grace_period", self.grace_period)])?;
        FileSpec::check_ranges(&self.files)?;
        self.resources.validate()
    }
}

impl ExecutorGroup {
    pub(crate) fn check_ranges(&self) -> Result<(), String> {
        HumanDuration::check_ranges([
            ("stable_after", Some(self.stable_after)),
            ("timeout", self.timeout),
            ("grace_period", self.grace_period),
            ("warn_before", self.warn_before),
        ])?;
        FileSpec::check_ranges(&self.files)?;
        self.resources.validate()
    }
}
