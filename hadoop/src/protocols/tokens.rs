//! Delegation tokens.

use heddle_protocol::{DelegationRequest, Name, Problem, tokens::UserClaims};

use crate::{
    exception::{RemoteException, Result},
    protocols::call::encode_empty_reply,
    protocols::{call::Reply, caller::Caller},
    wire,
    wire::sasl::USER_TOKEN_KIND,
};

/// The client fills in the token's service. A renewer that is not a valid user name is treated as absent.
pub async fn get_delegation_token(caller: &Caller, request: wire::TokenRequest) -> Result<Reply> {
    let body = DelegationRequest { renewer: request.renewer().parse().ok() };
    let issued_token = caller.service.create_delegation_token(&caller.context, body).await?;
    Ok(wire::TokenMessage { token: Some(wire::Token::from_heddle_token(&issued_token.token, USER_TOKEN_KIND, "")) }
        .into())
}

fn get_token_id(caller: &Caller, request: wire::TokenMessage) -> Result<Name> {
    Ok(caller.service.key().verify::<UserClaims>(&request.token.unwrap_or_default().to_heddle_token())?.jti)
}

fn convert_token_error(problem: Problem) -> RemoteException {
    RemoteException::from(problem).with_not_found_class(RemoteException::GENERAL_CLASS)
}

pub async fn renew_delegation_token(caller: &Caller, request: wire::TokenMessage) -> Result<Reply> {
    let result = caller.service.renew_delegation_token(&caller.context, get_token_id(caller, request)?).await;
    let record = result.map_err(convert_token_error)?;
    Ok(wire::RenewTokenResponse { expires: record.delegation.map(|delegation| delegation.expires_at.as_millis()) }
        .into())
}

pub async fn cancel_delegation_token(caller: &Caller, request: wire::TokenMessage) -> Result<Reply> {
    let result = caller.service.cancel_delegation_token(&caller.context, get_token_id(caller, request)?).await;
    result.map(|_| encode_empty_reply()).map_err(convert_token_error)
}
