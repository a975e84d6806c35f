//! RPC errors, as the Java exception classes that trigger the right behaviour in a client.

use heddle_protocol::{Code, Problem};

#[derive(Debug, Clone, PartialEq)]
pub struct RemoteException {
    class: &'static str,
    pub message: String,
    /// The status code in YARN's REST API.
    pub status: u16,
}

pub type Result<T> = std::result::Result<T, RemoteException>;

impl RemoteException {
    /// A client does not retry this class, whereas it would retry an `IOException` for 15 minutes.
    pub fn new(message: impl Into<String>) -> Self {
        Self::with_class(Self::GENERAL_CLASS, message)
    }

    pub fn with_class(class: &'static str, message: impl Into<String>) -> Self {
        Self { class, message: message.into(), status: 400 }
    }

    pub fn from_access_denied(message: impl Into<String>) -> Self {
        Self { status: 403, ..Self::with_class("security.AccessControlException", message) }
    }

    pub fn from_invalid_resource_request(message: impl Into<String>) -> Self {
        Self::with_class("yarn.exceptions.InvalidResourceRequestException", message)
    }

    pub fn from_missing_field(field: &str) -> Self {
        Self::new(format!("the request has no valid {field}"))
    }

    pub fn from_unsupported_method(method: &str) -> Self {
        Self::new(format!("Heddle does not support {method}"))
    }

    /// Replaces the "app not found" class with `class`, for a request about something other than an app.
    pub fn with_not_found_class(self, class: &'static str) -> Self {
        if self.class == Self::APP_NOT_FOUND_CLASS { Self { class, ..self } } else { self }
    }

    pub fn into_illegal_argument(self) -> Self {
        Self { class: Self::ILLEGAL_ARGUMENT_CLASS, ..self }
    }

    pub fn is_illegal_argument(&self) -> bool {
        self.class == Self::ILLEGAL_ARGUMENT_CLASS
    }

    pub fn get_qualified_class_name(&self) -> String {
        format!("org.apache.hadoop.{}", self.class)
    }

    pub const GENERAL_CLASS: &str = "yarn.exceptions.YarnException";
    const ILLEGAL_ARGUMENT_CLASS: &str = "HadoopIllegalArgumentException";
    const APP_NOT_FOUND_CLASS: &str = "yarn.exceptions.ApplicationNotFoundException";
    pub const ATTEMPT_NOT_FOUND_CLASS: &str = "yarn.exceptions.ApplicationAttemptNotFoundException";
    pub const CONTAINER_NOT_FOUND_CLASS: &str = "yarn.exceptions.ContainerNotFoundException";
}

impl From<Problem> for RemoteException {
    fn from(Problem { code, detail, status, .. }: Problem) -> Self {
        let exception = match code {
            Code::Unauthenticated | Code::Forbidden => Self::from_access_denied(detail),
            Code::TooLarge => Self::from_invalid_resource_request(detail),
            Code::NotFound | Code::Gone => Self::with_class(Self::APP_NOT_FOUND_CLASS, detail),
            Code::AttemptOver => Self::with_class(Self::ATTEMPT_NOT_FOUND_CLASS, detail),
            // With several resource managers configured, a client retries `RetriableException` only once.
            Code::Unavailable | Code::TooManyCalls | Code::NotLeader => {
                Self::with_class("ipc.StandbyException", detail)
            }
            _ => Self::new(detail),
        };
        Self { status, ..exception }
    }
}

impl From<prost::DecodeError> for RemoteException {
    fn from(error: prost::DecodeError) -> Self {
        Self::new(error.to_string())
    }
}
