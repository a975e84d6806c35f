//! User tokens, which admins create; delegation tokens, which users create; and the join token.

use heddle_protocol::{
    Code, DelegationRequest, ExpiringTokenRequest, IssuedToken, JoinTokenRotation, Name, Problem, UserToken,
};
use heddle_transport::files::generate_random_hex;

use super::{RequestContext, ResourceManagerService, audit::write_audit_line};
use crate::{records::Revocation, state::ClusterState, state_directory::StateDirectory};

fn generate_token_id(prefix: &str) -> Name {
    format!("{prefix}-{}", generate_random_hex(6)).parse().expect("hex digits make a valid name")
}

impl ResourceManagerService {
    pub async fn create_token(
        &self,
        context: &RequestContext,
        request: ExpiringTokenRequest,
    ) -> Result<IssuedToken, Problem> {
        let admin = context.require_admin()?;
        admin.check_can_issue_tokens()?;
        let account = request.account.clone().unwrap_or_else(|| request.user.clone());
        // Each node checks again, since the name can map to another uid there.
        let is_root = tokio::task::spawn_blocking(move || {
            nix::unistd::User::from_name(account.as_str()).ok().flatten().is_some_and(|user| user.uid.is_root())
        });
        if is_root.await.unwrap_or(true) {
            let detail = "only the admin's containers may run as root; name another account";
            return Err(Problem::new(Code::InvalidRequest, detail));
        }
        let create_token =
            |cluster: &mut ClusterState, _: &_| cluster.create_token(generate_token_id("token"), request);
        let format_subject = |IssuedToken { record, .. }: &IssuedToken| {
            format!("{} for {} as {}", record.id, record.user, record.account)
        };
        self.run_audited_command(admin, "create token", create_token, format_subject).await
    }

    /// Oldest first.
    pub async fn list_tokens(&self, context: &RequestContext) -> Result<Vec<UserToken>, Problem> {
        context.require_admin()?;
        let mut tokens = self.store.list_tokens().await?;
        tokens.sort_by_key(|token| token.created_at);
        Ok(tokens)
    }

    /// Returns the tokens that were revoked.
    pub async fn revoke_tokens(&self, context: &RequestContext, id_or_user: Name) -> Result<Vec<UserToken>, Problem> {
        let (admin, subject) = (context.require_admin()?, id_or_user.to_string());
        let revoke = move |cluster: &mut ClusterState, _: &_| cluster.revoke_tokens(&id_or_user);
        let tokens = self.run_audited_command(admin, "revoke token", revoke, |_| subject).await?;
        self.access_files.save_revocations().await;
        Ok(tokens)
    }

    pub async fn rotate_join_token(&self, context: &RequestContext) -> Result<JoinTokenRotation, Problem> {
        let admin = context.require_admin()?;
        admin.check_can_issue_tokens()?;
        let old_generation = self.store.get_join_generation().await?;
        self.store.add_revocation(&Revocation::from_join_generation(old_generation)).await?;
        write_audit_line(admin, "rotate join token", old_generation + 1);
        self.access_files.save_revocations().await;
        self.access_files.refresh_access_files().await?;
        let file = self.access_files.directory.get_file_path(StateDirectory::JOIN_FILE);
        let file = std::path::absolute(&file).unwrap_or(file).display().to_string();
        Ok(JoinTokenRotation { generation: old_generation + 1, file })
    }

    pub async fn create_delegation_token(
        &self,
        context: &RequestContext,
        request: DelegationRequest,
    ) -> Result<IssuedToken, Problem> {
        let user = context.require_user()?;
        self.check_revocation_limit(&user.user).await?;
        let id = generate_token_id(UserToken::DELEGATION_ID_PREFIX);
        let create_token =
            |cluster: &mut ClusterState, user: &_| cluster.create_delegation_token(id, user, request.renewer);
        self.run_audited_command(user, "delegate", create_token, |token| token.record.id.to_string()).await
    }

    pub async fn renew_delegation_token(&self, context: &RequestContext, id: Name) -> Result<UserToken, Problem> {
        let renew = move |cluster: &mut ClusterState, user: &_| cluster.renew_delegation_token(&id, user);
        self.run_audited_command(context.require_user()?, "renew token", renew, |token| token.id.to_string()).await
    }

    pub async fn cancel_delegation_token(&self, context: &RequestContext, id: Name) -> Result<UserToken, Problem> {
        let cancel = move |cluster: &mut ClusterState, user: &_| cluster.cancel_delegation_token(&id, user);
        let token = self
            .run_audited_command(context.require_user()?, "revoke token", cancel, |token| token.id.to_string())
            .await?;
        self.access_files.save_revocations().await;
        Ok(token)
    }
}
