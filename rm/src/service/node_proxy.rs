//! Calls to the node that has a container, on behalf of the container's owner.

use heddle_protocol::{Code, Container, Problem};
use heddle_transport::{Request, RequestError, Response};
use serde::de::DeserializeOwned;

use super::ResourceManagerService;

/// `subject` says what was asked for, as in "the log".
fn describe_node_error(error: RequestError, subject: &str, container: &Container) -> Problem {
    match error {
        RequestError::Rejected(problem) if problem.code == Code::Unauthenticated => {
            Problem::new(Code::Gone, format!("{subject} was on an earlier node named {}", container.node))
        }
        RequestError::Rejected(problem) => problem,
        error => Problem::new(Code::Unavailable, format!("{subject} is on {}: {error}", container.node)),
    }
}

impl ResourceManagerService {
    /// The node's URL, and a token for this container.
    async fn get_node_access(&self, container: &Container, subject: &str) -> Result<(String, String), Problem> {
        let (id, node) = (container.id, container.node.clone());
        self.state.run_command(move |cluster| cluster.get_log_access(&node, id)).await?.ok_or_else(|| {
            let detail =
                format!("{subject} is on {}, which is lost; it can be read again if the node returns", container.node);
            Problem::new(Code::Gone, detail)
        })
    }

    pub(super) async fn open_on_node(
        &self,
        container: &Container,
        subject: &str,
        request: &Request,
    ) -> Result<Response, Problem> {
        let (url, token) = self.get_node_access(container, subject).await?;
        self.config
            .http
            .open_response(&url, Some(&token), request)
            .await
            .map_err(|error| describe_node_error(error, subject, container))
    }

    pub(super) async fn call_node<T: DeserializeOwned>(
        &self,
        container: &Container,
        subject: &str,
        request: &Request,
    ) -> Result<T, Problem> {
        let (url, token) = self.get_node_access(container, subject).await?;
        self.config
            .http
            .request_json(&url, Some(&token), request)
            .await
            .map_err(|error| describe_node_error(error, subject, container))
    }
}
