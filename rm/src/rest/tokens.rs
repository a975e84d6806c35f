//! User tokens, delegation tokens, sign-in links and the join token.

use axum::{Json, extract::State, http::StatusCode};
use heddle_protocol::{
    DelegationRequest, ExpiringTokenRequest, IssuedToken, JoinTokenRotation, Name, Page, SignInLink, UserToken,
};
use heddle_transport::server::{ApiError, Body, Path};

use super::{JsonResult, Service, extractors::UserCaller};

/// Read the record of the caller's own token.
#[utoipa::path(get, path = "/whoami", responses((status = 200, description = "The record", body = UserToken)))]
pub async fn get_own_token(UserCaller(context): UserCaller) -> JsonResult<UserToken> {
    Ok(Json(context.require_user()?.clone()))
}

/// Create a link that signs one browser in as the caller, within two minutes.
#[utoipa::path(post, path = "/sign-in-links", responses((status = 200, description = "The link", body = SignInLink)))]
pub async fn create_sign_in_link(State(service): Service, UserCaller(context): UserCaller) -> JsonResult<SignInLink> {
    Ok(Json(service.create_sign_in_link(&context)?))
}

/// Create a user's token. For admins.
#[utoipa::path(post, path = "/tokens", request_body = ExpiringTokenRequest,
    responses((status = 201, description = "The token, which is shown only this once", body = IssuedToken)))]
pub async fn create_token(
    State(service): Service,
    UserCaller(context): UserCaller,
    Body(request): Body<ExpiringTokenRequest>,
) -> Result<(StatusCode, Json<IssuedToken>), ApiError> {
    Ok((StatusCode::CREATED, Json(service.create_token(&context, request).await?)))
}

/// List the records of all tokens. For admins.
#[utoipa::path(get, path = "/tokens", responses((status = 200, description = "Every record, oldest first", body = Page<UserToken>)))]
pub async fn list_tokens(State(service): Service, UserCaller(context): UserCaller) -> JsonResult<Page<UserToken>> {
    Ok(Json(service.list_tokens(&context).await?.into()))
}

/// Revoke one token by its id, or all of a user's by the user's name. The user's apps keep running. For admins.
#[utoipa::path(delete, path = "/tokens/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The revoked tokens", body = Page<UserToken>)))]
pub async fn revoke_token(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<Name>,
) -> JsonResult<Page<UserToken>> {
    Ok(Json(service.revoke_tokens(&context, id).await?.into()))
}

/// Replace the join token. Nodes that have joined stay joined, and the old token admits no new node. For admins.
#[utoipa::path(post, path = "/join-token/rotate",
    responses((status = 200, description = "The file that holds the new token", body = JoinTokenRotation)))]
pub async fn rotate_join_token(
    State(service): Service,
    UserCaller(context): UserCaller,
) -> JsonResult<JoinTokenRotation> {
    Ok(Json(service.rotate_join_token(&context).await?))
}

/// Create a token with the caller's rights that lasts for a day.
#[utoipa::path(post, path = "/delegations", request_body = DelegationRequest,
    responses((status = 201, description = "The token, which is shown only this once", body = IssuedToken)))]
pub async fn create_delegation_token(
    State(service): Service,
    UserCaller(context): UserCaller,
    Body(request): Body<DelegationRequest>,
) -> Result<(StatusCode, Json<IssuedToken>), ApiError> {
    Ok((StatusCode::CREATED, Json(service.create_delegation_token(&context, request).await?)))
}

/// Extend a delegation token to a day from now, up to a week in all. For its user, its renewer and admins.
#[utoipa::path(post, path = "/delegations/{id}/renew", params(("id" = String, Path)),
    responses((status = 200, description = "The token's record", body = UserToken)))]
pub async fn renew_delegation_token(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<Name>,
) -> JsonResult<UserToken> {
    Ok(Json(service.renew_delegation_token(&context, id).await?))
}

/// Revoke a delegation token. For its user, its renewer and admins.
#[utoipa::path(delete, path = "/delegations/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The token's record", body = UserToken)))]
pub async fn cancel_delegation_token(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<Name>,
) -> JsonResult<UserToken> {
    Ok(Json(service.cancel_delegation_token(&context, id).await?))
}
