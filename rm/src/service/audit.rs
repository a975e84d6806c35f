//! The audit log: one line for each change that a user makes.

use std::fmt::Display;

use heddle_protocol::{Problem, UserToken};

use super::ResourceManagerService;
use crate::{leader::commands::EventLoopState, state::ClusterState};

pub(super) fn write_audit_line(user: &UserToken, action: &str, subject: impl Display) {
    tracing::info!(target: "audit", user = %user.user, token = %user.id, action, subject = %subject, "audit");
}

pub(super) fn audit_after_commit(state: &mut EventLoopState, user: UserToken, action: &'static str, subject: String) {
    state.run_after_commit(move || write_audit_line(&user, action, subject));
}

impl ResourceManagerService {
    /// Runs `command` for `user`. If it succeeds, the audit line follows its commit, even if the caller has
    /// disconnected.
    pub(super) async fn run_audited_command<T: Send + 'static>(
        &self,
        user: &UserToken,
        action: &'static str,
        command: impl FnOnce(&mut ClusterState, &UserToken) -> Result<T, Problem> + Send + 'static,
        format_subject: impl FnOnce(&T) -> String + Send + 'static,
    ) -> Result<T, Problem> {
        let user = user.clone();
        let request = self.state.send_request(move |state, reply| {
            let result = command(&mut state.cluster, &user);
            let subject = result.as_ref().ok().map(format_subject);
            state.reply_after_commit(reply, result);
            if let Some(subject) = subject {
                audit_after_commit(state, user, action, subject);
            }
        });
        request.await?
    }
}
