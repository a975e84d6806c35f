//! Why an app waits.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{AppId, HumanDuration, Name, Resources};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WaitReason {
    #[serde(flatten)]
    pub cause: WaitCause,
    /// The binding constraint with its values, followed by `holders` and `remedy`, as text.
    pub message: String,
    /// The apps that use the largest share of the required resources.
    #[serde(rename = "holders")]
    pub blocking_apps: Vec<BlockingApp>,
    /// The smallest change that would end the wait.
    pub remedy: String,
}

impl WaitReason {
    /// Returns `message` without the blocking apps and the remedy.
    pub fn get_constraint(&self) -> &str {
        let next_clause =
            self.blocking_apps.first().map_or(self.remedy.clone(), |blocking_app| blocking_app.app.to_string());
        self.message
            .rsplit_once(&format!("; {next_clause}"))
            .filter(|_| !next_clause.is_empty())
            .map_or(&self.message, |parts| parts.0)
    }

    pub fn new(cause: WaitCause, constraint: String, blocking_apps: Vec<BlockingApp>, remedy: String) -> Self {
        let usage_clauses: Vec<_> = blocking_apps
            .iter()
            .map(|blocking_app @ BlockingApp { app, user, queue, .. }| {
                format!("{app} of {user} in {queue} {}", blocking_app.describe_usage())
            })
            .collect();
        let parts =
            [constraint].into_iter().chain(usage_clauses).chain([remedy.clone()]).filter(|part| !part.is_empty());
        Self { cause, message: parts.collect::<Vec<_>>().join("; "), blocking_apps, remedy }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct BlockingApp {
    pub app: AppId,
    pub user: Name,
    pub queue: Name,
    /// The resources allocated to the app's containers or reserved for its gang.
    pub resources: Resources,
    /// The resources reserved for the app that other containers still occupy.
    #[serde(default, skip_serializing_if = "Resources::is_zero")]
    pub reserved: Resources,
}

impl BlockingApp {
    /// The predicate of a sentence about the app, as in "holds 1 CPU, 2 GiB".
    pub fn describe_usage(&self) -> String {
        match (&self.resources, &self.reserved) {
            (allocated, reserved) if reserved.is_zero() => format!("holds {allocated}"),
            (allocated, reserved) if allocated.is_zero() => format!("has reserved {reserved}"),
            (allocated, reserved) => format!("holds {allocated} and has reserved {reserved}"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum WaitCause {
    /// No node has joined yet.
    NoNodes,
    /// The AM has yet to register.
    AmNotRegistered,
    /// No node that has joined since the request was accepted is large enough.
    TooLarge {
        #[serde(rename = "asked")]
        requested: Resources,
        largest: Resources,
    },
    /// No node that is large enough meets the placement, or all that do are excluded.
    NoMatchingNode {
        #[serde(rename = "asked")]
        requested: Resources,
    },
    /// The nodes that fit the request are currently unschedulable.
    NodesUnavailable {
        #[serde(rename = "asked")]
        requested: Resources,
        nodes: Vec<Name>,
    },
    /// No node that fits the request can run it as this account.
    AccountMissing { account: Name },
    /// Every node that fits the request runs an older version, which lacks these capabilities.
    CapabilityMissing { capabilities: Vec<String>, nodes: Vec<Name> },
    /// The app's containers repeatedly fail on every node that fits the request.
    #[serde(rename = "nodes_avoided")]
    NodesExcluded { nodes: Vec<Name>, retry_in: HumanDuration },
    #[serde(rename = "no_room")]
    InsufficientResources {
        #[serde(rename = "asked")]
        requested: Resources,
        count: u64,
        #[serde(rename = "most_free")]
        max_free: Resources,
    },
    QueueAtLimit {
        queue: Name,
        #[serde(rename = "asked")]
        requested: Resources,
        usage: Resources,
        limit: Resources,
    },
    UserAtLimit {
        queue: Name,
        #[serde(rename = "asked")]
        requested: Resources,
        usage: Resources,
        limit: Resources,
    },
    /// The queue, or the user in it, has reached its limit on running apps.
    TooManyApps {
        queue: Name,
        limit: u32,
        #[serde(rename = "ahead")]
        preceding_app_count: u32,
    },
    /// One more AM would leave too few resources for executors.
    AmLimit {
        #[serde(rename = "asked")]
        requested: Resources,
        usage: Resources,
    },
    /// Containers of queues that are over their guarantee are being preempted for the request.
    Preempting { node: Name, victims: u32 },
    /// The app has reserved resources for `reserved` of its gang's `members`.
    Gang { members: u32, reserved: u32 },
    /// A cause from a newer version.
    #[serde(other)]
    Other,
}
