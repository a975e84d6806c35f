//! The resource manager's client and AM protocols.

use std::sync::Arc;

use heddle_protocol::tokens::Key;
use heddle_rm::service::{Credential, ResourceManagerService};

use super::{
    am, apps,
    call::{Call, Reply, RpcService, RpcSession},
    caller::Caller,
    cluster, control, submit, tokens,
};
use crate::exception::{RemoteException, Result};

const CLIENT_PROTOCOL: &str = "ApplicationClientProtocolPB";
const AM_PROTOCOL: &str = "ApplicationMasterProtocolPB";

impl RpcService for ResourceManagerService {
    fn get_sasl_key(&self) -> &Key {
        self.key()
    }

    async fn dispatch_call(self: &Arc<Self>, session: &mut RpcSession, call: Call) -> Result<Reply> {
        let credential = match call.protocol.as_str() {
            AM_PROTOCOL => Credential::AmrmToken(session.token.expose()),
            _ => Credential::UserOrAmrmToken(session.token.expose()),
        };
        let caller = Caller::authenticate(self, credential, session.peer.clone()).await?;
        if (call.protocol.as_str(), call.method.as_str()) == (AM_PROTOCOL, "allocate") {
            return am::handle_allocate(caller, session, call.decode_request()?).await;
        }
        let caller = &caller;
        match (call.protocol.as_str(), call.method.as_str()) {
            (AM_PROTOCOL, "registerApplicationMaster") => am::register_am(caller, call.decode_request()?).await,
            (AM_PROTOCOL, "finishApplicationMaster") => am::finish_am(caller, call.decode_request()?).await,
            (CLIENT_PROTOCOL, "getNewApplication") => submit::create_new_app(caller).await,
            (CLIENT_PROTOCOL, "submitApplication") => submit::submit_app(caller, call.decode_request()?).await,
            (CLIENT_PROTOCOL, "getApplicationReport") => apps::get_app_report(caller, call.decode_request()?).await,
            (CLIENT_PROTOCOL, "getApplications") => apps::list_app_reports(caller, call.decode_request()?).await,
            (CLIENT_PROTOCOL, "forceKillApplication") => {
                control::handle_kill_request(caller, call.decode_request()?).await
            }
            (CLIENT_PROTOCOL, "moveApplicationAcrossQueues") => {
                control::move_to_queue(caller, call.decode_request()?).await
            }
            (CLIENT_PROTOCOL, "updateApplicationPriority") => {
                control::update_priority(caller, call.decode_request()?).await
            }
            (CLIENT_PROTOCOL, "getApplicationAttemptReport") => {
                apps::get_attempt_report(caller, call.decode_request()?).await
            }
            (CLIENT_PROTOCOL, "getApplicationAttempts") => {
                apps::list_attempt_reports(caller, call.decode_request()?).await
            }
            (CLIENT_PROTOCOL, "getContainerReport") => apps::get_container_report(caller, call.decode_request()?).await,
            (CLIENT_PROTOCOL, "getContainers") => apps::list_container_reports(caller, call.decode_request()?).await,
            (CLIENT_PROTOCOL, "getClusterNodes") => cluster::list_node_reports(caller, call.decode_request()?).await,
            (CLIENT_PROTOCOL, "getClusterMetrics") => cluster::get_cluster_metrics(caller).await,
            (CLIENT_PROTOCOL, "getClusterNodeLabels") => cluster::list_labels(caller).await,
            (CLIENT_PROTOCOL, "getResourceTypeInfo") => cluster::get_resource_types(caller).await,
            (CLIENT_PROTOCOL, "getQueueInfo") => cluster::get_queue_info(caller, call.decode_request()?).await,
            (CLIENT_PROTOCOL, "getQueueUserAcls") => cluster::list_queue_acls(caller).await,
            (CLIENT_PROTOCOL, "getNodeToLabels") => cluster::list_labels_by_node(caller).await,
            (CLIENT_PROTOCOL, "getLabelsToNodes") => cluster::list_nodes_by_label(caller, call.decode_request()?).await,
            (CLIENT_PROTOCOL, "failApplicationAttempt") => control::fail_attempt(caller, call.decode_request()?).await,
            (CLIENT_PROTOCOL, "signalToContainer") => control::signal_container(caller, call.decode_request()?).await,
            (CLIENT_PROTOCOL, "updateApplicationTimeouts") => {
                control::set_timeouts(caller, call.decode_request()?).await
            }
            (CLIENT_PROTOCOL, "getDelegationToken") => {
                tokens::get_delegation_token(caller, call.decode_request()?).await
            }
            (CLIENT_PROTOCOL, "renewDelegationToken") => {
                tokens::renew_delegation_token(caller, call.decode_request()?).await
            }
            (CLIENT_PROTOCOL, "cancelDelegationToken") => {
                tokens::cancel_delegation_token(caller, call.decode_request()?).await
            }
            (_, method) => Err(RemoteException::from_unsupported_method(method)),
        }
    }
}
