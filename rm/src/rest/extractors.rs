//! The callers and parameters that several handlers take. A handler that takes no caller is open to anyone.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{FromRequest, FromRequestParts, Request},
    http::{header::CONTENT_LENGTH, request::Parts},
};
use heddle_protocol::{AppId, Code, HumanDuration, MIN_SIZE_HEADER, Problem};
use heddle_transport::{
    Peer,
    server::{ApiError, RawBody, get_bearer_token, parse_json},
};
use serde::{Deserialize, de::DeserializeOwned};
use utoipa::IntoParams;

use crate::service::{Credential, IncomingFile, RequestContext, ResourceManagerService, SubmitOptions};

macro_rules! define_caller {
    ($name:ident, $credential:path) => {
        pub struct $name(pub RequestContext);

        impl FromRequestParts<Arc<ResourceManagerService>> for $name {
            type Rejection = ApiError;

            async fn from_request_parts(
                parts: &mut Parts,
                service: &Arc<ResourceManagerService>,
            ) -> Result<Self, ApiError> {
                Ok(Self(
                    service
                        .authenticate_caller($credential(get_bearer_token(&parts.headers)), Peer::from_parts(parts))
                        .await?,
                ))
            }
        }
    };
}

define_caller!(UserCaller, Credential::UserToken);
define_caller!(AmCaller, Credential::AmrmToken);
define_caller!(UserOrAmCaller, Credential::UserOrAmrmToken);

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LongPoll {
    /// How long to wait for the response to be final, such as `30s`; at most 10 minutes.
    #[param(value_type = Option<String>)]
    wait: Option<HumanDuration>,
}

impl LongPoll {
    pub fn get_timeout(&self) -> Duration {
        self.wait.unwrap_or_default().0
    }
}

/// A JSON body that holds a spec, with the request's `Idempotency-Key` header.
pub struct SubmissionBody<T> {
    request: T,
    options: SubmitOptions,
}

impl<T> SubmissionBody<T> {
    pub fn into_parts(self, reserved_id: Option<AppId>) -> (T, SubmitOptions) {
        (self.request, SubmitOptions { reserved_id, ..self.options })
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for SubmissionBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let key = request.headers().get("idempotency-key");
        let idempotency_key = key.map(|key| String::from_utf8_lossy(key.as_bytes()).into_owned());
        let RawBody(body) = RawBody::from_request(request, state).await?;
        let request = parse_json(&body).map_err(|cause| Problem::new(Code::InvalidSpec, cause))?;
        Ok(Self {
            request,
            options: SubmitOptions { reserved_id: None, idempotency_key, spec_bytes: Some(body.len()) },
        })
    }
}

impl<S: Send + Sync> FromRequest<S> for IncomingFile {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let declared_size = request.headers().get(MIN_SIZE_HEADER).or(request.headers().get(CONTENT_LENGTH));
        let min_size = declared_size.and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0);
        Ok(Self { body: request.into_body(), min_size })
    }
}
