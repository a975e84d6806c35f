//! Requests and replies. Those of the same shape share a message.

use super::{Token, records::*};

messages! {
    Empty {}
    AppIdMessage {
        1 id: optional message Option<AppId>,
    }
    AttemptIdMessage {
        1 id: optional message Option<AttemptId>,
    }
    ContainerIdMessage {
        1 id: optional message Option<ContainerId>,
    }
    ContainerIdsRequest {
        1 ids: repeated message Vec<ContainerId>,
    }
    CompletionResponse {
        1 is_done: optional bool Option<bool>,
    }
    NewAppResponse {
        1 id: optional message Option<AppId>,
        2 maximum: optional message Option<Resource>,
    }
    SubmitAppRequest {
        1 submission: optional message Option<Submission>,
    }
    AppFilter {
        1 kinds: repeated string Vec<String>,
        2 states: repeated int32 Vec<i32>,
        3 users: repeated string Vec<String>,
        4 queues: repeated string Vec<String>,
        5 limit: optional int64 Option<i64>,
        6 started_from: optional int64 Option<i64>,
        7 started_to: optional int64 Option<i64>,
        8 finished_from: optional int64 Option<i64>,
        9 finished_to: optional int64 Option<i64>,
        10 tags: repeated string Vec<String>,
        12 name: optional string Option<String>,
    }
    MoveAppRequest {
        1 id: optional message Option<AppId>,
        2 queue: optional string Option<String>,
    }
    UpdatePriorityRequest {
        1 id: optional message Option<AppId>,
        2 priority: optional message Option<Priority>,
    }
    UpdatePriorityResponse {
        1 priority: optional message Option<Priority>,
    }
    UpdateTimeoutsRequest {
        1 id: optional message Option<AppId>,
        2 timeouts: repeated message Vec<Expiry>,
    }
    UpdateTimeoutsResponse {
        1 items: repeated message Vec<Expiry>,
    }
    SignalContainerRequest {
        1 id: optional message Option<ContainerId>,
        2 command: optional int32 Option<i32>,
    }
    TokenRequest {
        1 renewer: optional string Option<String>,
    }
    TokenMessage {
        1 token: optional message Option<Token>,
    }
    RenewTokenResponse {
        1 expires: optional uint64 Option<u64>,
    }
    QueueAclsReply {
        1 items: repeated message Vec<QueueAcls>,
    }
    LabelsOfNodes {
        1 items: repeated message Vec<LabelsOfNode>,
    }
    LabelsOfNode {
        1 node: optional message Option<NodeId>,
        2 labels: repeated string Vec<String>,
    }
    LabelFilter {
        1 labels: repeated string Vec<String>,
    }
    NodesOfLabels {
        1 items: repeated message Vec<NodesOfLabel>,
    }
    NodesOfLabel {
        1 label: optional string Option<String>,
        2 nodes: repeated message Vec<NodeId>,
    }
    NodeFilter {
        1 states: repeated int32 Vec<i32>,
    }
    QueueInfoRequest {
        1 name: optional string Option<String>,
        2 with_apps: optional bool Option<bool>,
        3 with_children: optional bool Option<bool>,
        4 recursive: optional bool Option<bool>,
    }
    /// On the wire, a list of one is the same as a single report.
    AppReports {
        1 items: repeated message Vec<AppReport>,
    }
    AttemptReports {
        1 items: repeated message Vec<AttemptReport>,
    }
    ContainerReports {
        1 items: repeated message Vec<ContainerReport>,
    }
    NodeReports {
        1 items: repeated message Vec<NodeReport>,
    }
    QueueReply {
        1 queue: optional message Option<QueueInfo>,
    }
    MetricsReply {
        1 metrics: optional message Option<Metrics>,
    }
    LabelsReply {
        2 items: repeated message Vec<Label>,
    }
    ResourceTypes {
        1 items: repeated message Vec<ResourceType>,
    }
    RegisterAmRequest {
        1 host: optional string Option<String>,
        2 port: optional int32 Option<i32>,
        3 url: optional string Option<String>,
    }
    RegisterAmResponse {
        1 maximum: optional message Option<Resource>,
        4 previous_attempt_containers: repeated message Vec<Container>,
        5 queue: optional string Option<String>,
        6 node_tokens: repeated message Vec<NodeToken>,
        7 scheduler_resource_types: repeated int32 Vec<i32>,
        9 resource_types: repeated message Vec<ResourceType>,
    }
    AllocateRequest {
        1 rows: repeated message Vec<AskRow>,
        2 release: repeated message Vec<ContainerId>,
        3 blacklist: optional message Option<Blacklist>,
        4 response_id: optional int32 Option<i32>,
    }
    Blacklist {
        1 add: repeated string Vec<String>,
        2 remove: repeated string Vec<String>,
    }
    AllocateResponse {
        2 response_id: optional int32 Option<i32>,
        3 granted: repeated message Vec<Container>,
        4 completed: repeated message Vec<ContainerStatus>,
        5 headroom: optional message Option<Resource>,
        6 updated_nodes: repeated message Vec<NodeReport>,
        7 nodes: optional int32 Option<i32>,
        8 preemption: optional message Option<Preemption>,
        9 node_tokens: repeated message Vec<NodeToken>,
        12 amrm_token: optional message Option<Token>,
    }
    Preemption {
        1 strict: optional message Option<StrictPreemptionContract>,
    }
    StrictPreemptionContract {
        1 containers: repeated message Vec<ContainerIdMessage>,
    }
    FinishAmRequest {
        1 diagnostics: optional string Option<String>,
        3 status: optional int32 Option<i32>,
    }
    StartContainerRequest {
        1 context: optional message Option<LaunchContext>,
        2 token: optional message Option<Token>,
    }
    StartContainersRequest {
        1 items: repeated message Vec<StartContainerRequest>,
    }
    StartContainersResponse {
        2 succeeded: repeated message Vec<ContainerId>,
        3 failed: repeated message Vec<ContainerException>,
    }
    StopContainersResponse {
        1 succeeded: repeated message Vec<ContainerId>,
        2 failed: repeated message Vec<ContainerException>,
    }
    ContainerStatusesResponse {
        1 items: repeated message Vec<ContainerStatus>,
        2 failed: repeated message Vec<ContainerException>,
    }
    ContainerException {
        1 id: optional message Option<ContainerId>,
        2 exception: optional message Option<SerializedException>,
    }
    SerializedException {
        1 message: optional string Option<String>,
        2 trace: optional string Option<String>,
        3 class: optional string Option<String>,
    }
}
