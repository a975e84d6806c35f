//! The record types in requests and replies.

use super::Token;

messages! {
    AppId {
        1 number: optional int32 Option<i32>,
        2 cluster_timestamp: optional int64 Option<i64>,
    }
    AttemptId {
        1 app: optional message Option<AppId>,
        2 number: optional int32 Option<i32>,
    }
    ContainerId {
        2 attempt: optional message Option<AttemptId>,
        3 serial: optional int64 Option<i64>,
    }
    NodeId {
        1 host: optional string Option<String>,
        2 port: optional int32 Option<i32>,
    }
    Priority {
        1 value: optional int32 Option<i32>,
    }
    Resource {
        1 mebibytes: optional int64 Option<i64>,
        2 cores: optional int32 Option<i32>,
        3 named: repeated message Vec<NamedResource>,
    }
    NamedResource {
        1 name: optional string Option<String>,
        2 count: optional int64 Option<i64>,
        3 unit: optional string Option<String>,
    }
    Url {
        1 scheme: optional string Option<String>,
        2 host: optional string Option<String>,
        3 port: optional int32 Option<i32>,
        4 path: optional string Option<String>,
    }
    LocalResource {
        1 url: optional message Option<Url>,
        3 modified: optional int64 Option<i64>,
        4 kind: optional int32 Option<i32>,
    }
    LinkedResource {
        1 name: optional string Option<String>,
        2 resource: optional message Option<LocalResource>,
    }
    Variable {
        1 name: optional string Option<String>,
        2 value: optional string Option<String>,
    }
    LaunchContext {
        1 resources: repeated message Vec<LinkedResource>,
        2 credentials: optional bytes Option<Vec<u8>>,
        4 env: repeated message Vec<Variable>,
        5 commands: repeated string Vec<String>,
    }
    Submission {
        1 id: optional message Option<AppId>,
        2 name: optional string Option<String>,
        3 queue: optional string Option<String>,
        4 priority: optional message Option<Priority>,
        5 context: optional message Option<LaunchContext>,
        7 unmanaged: optional bool Option<bool>,
        8 max_attempts: optional int32 Option<i32>,
        9 resource: optional message Option<Resource>,
        10 kind: optional string Option<String>,
        11 keep_containers: optional bool Option<bool>,
        12 tags: repeated string Vec<String>,
        13 attempt_window: optional int64 Option<i64>,
        16 label: optional string Option<String>,
        17 am_rows: repeated message Vec<AskRow>,
        18 timeouts: repeated message Vec<Timeout>,
    }
    Timeout {
        1 kind: optional int32 Option<i32>,
        2 seconds: optional int64 Option<i64>,
    }
    Expiry {
        1 kind: optional int32 Option<i32>,
        2 expires: optional string Option<String>,
        3 seconds_left: optional int64 Option<i64>,
    }
    ExpiryOfKind {
        1 kind: optional int32 Option<i32>,
        2 expiry: optional message Option<Expiry>,
    }
    /// `resource_name` is a host, a rack, or `*` for the total.
    AskRow {
        1 priority: optional message Option<Priority>,
        2 resource_name: optional string Option<String>,
        3 resource: optional message Option<Resource>,
        4 count: optional int32 Option<i32>,
        5 relax: optional bool Option<bool>,
        6 label: optional string Option<String>,
        8 request: optional int64 Option<i64>,
    }
    Container {
        1 id: optional message Option<ContainerId>,
        2 node: optional message Option<NodeId>,
        3 http_address: optional string Option<String>,
        4 resource: optional message Option<Resource>,
        5 priority: optional message Option<Priority>,
        6 token: optional message Option<Token>,
        8 request: optional int64 Option<i64>,
    }
    ContainerStatus {
        1 id: optional message Option<ContainerId>,
        2 state: optional int32 Option<i32>,
        3 diagnostics: optional string Option<String>,
        4 exit_status: optional int32 Option<i32>,
    }
    NodeToken {
        1 node: optional message Option<NodeId>,
        2 token: optional message Option<Token>,
    }
    AppReport {
        1 id: optional message Option<AppId>,
        2 user: optional string Option<String>,
        3 queue: optional string Option<String>,
        4 name: optional string Option<String>,
        5 host: optional string Option<String>,
        6 port: optional int32 Option<i32>,
        8 state: optional int32 Option<i32>,
        9 url: optional string Option<String>,
        10 diagnostics: optional string Option<String>,
        11 started: optional int64 Option<i64>,
        12 finished: optional int64 Option<i64>,
        13 final_status: optional int32 Option<i32>,
        14 usage: optional message Option<AppUsage>,
        15 original_url: optional string Option<String>,
        16 attempt: optional message Option<AttemptId>,
        17 progress: optional float Option<f32>,
        18 kind: optional string Option<String>,
        19 amrm_token: optional message Option<Token>,
        20 tags: repeated string Vec<String>,
        22 unmanaged: optional bool Option<bool>,
        23 priority: optional message Option<Priority>,
        26 expiries: repeated message Vec<ExpiryOfKind>,
        27 launched: optional int64 Option<i64>,
        28 submitted: optional int64 Option<i64>,
    }
    AppUsage {
        1 containers: optional int32 Option<i32>,
        3 used: optional message Option<Resource>,
        4 reserved: optional message Option<Resource>,
        5 needed: optional message Option<Resource>,
    }
    AttemptReport {
        1 id: optional message Option<AttemptId>,
        2 host: optional string Option<String>,
        3 port: optional int32 Option<i32>,
        4 url: optional string Option<String>,
        5 diagnostics: optional string Option<String>,
        6 state: optional int32 Option<i32>,
        7 am_container: optional message Option<ContainerId>,
        9 started: optional int64 Option<i64>,
        10 finished: optional int64 Option<i64>,
    }
    ContainerReport {
        1 id: optional message Option<ContainerId>,
        2 resource: optional message Option<Resource>,
        3 node: optional message Option<NodeId>,
        4 priority: optional message Option<Priority>,
        5 created: optional int64 Option<i64>,
        6 finished: optional int64 Option<i64>,
        7 diagnostics: optional string Option<String>,
        8 log_url: optional string Option<String>,
        9 exit_status: optional int32 Option<i32>,
        10 state: optional int32 Option<i32>,
        11 http_address: optional string Option<String>,
    }
    NodeReport {
        1 id: optional message Option<NodeId>,
        2 http_address: optional string Option<String>,
        3 rack: optional string Option<String>,
        4 used: optional message Option<Resource>,
        5 capability: optional message Option<Resource>,
        6 containers: optional int32 Option<i32>,
        7 state: optional int32 Option<i32>,
        8 health: optional string Option<String>,
        10 labels: repeated string Vec<String>,
        13 seconds_to_drain: optional uint32 Option<u32>,
        14 update: optional int32 Option<i32>,
    }
    QueueInfo {
        1 name: optional string Option<String>,
        2 capacity: optional float Option<f32>,
        3 maximum: optional float Option<f32>,
        4 current: optional float Option<f32>,
        5 state: optional int32 Option<i32>,
        6 children: repeated message Vec<QueueInfo>,
        7 apps: repeated message Vec<AppReport>,
        11 is_preemption_disabled: optional bool Option<bool>,
        15 path: optional string Option<String>,
    }
    QueueAcls {
        1 name: optional string Option<String>,
        2 acls: repeated int32 Vec<i32>,
    }
    Metrics {
        1 nodes: optional int32 Option<i32>,
        2 decommissioned: optional int32 Option<i32>,
        3 active: optional int32 Option<i32>,
        4 lost: optional int32 Option<i32>,
        5 unhealthy: optional int32 Option<i32>,
        7 decommissioning: optional int32 Option<i32>,
    }
    Label {
        1 name: optional string Option<String>,
        2 exclusive: optional bool Option<bool>,
    }
    ResourceType {
        1 name: optional string Option<String>,
        2 units: optional string Option<String>,
    }
}
