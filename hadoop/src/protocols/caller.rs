//! The authenticated caller of one request to the resource manager.

use std::sync::Arc;

use heddle_protocol::{Node, Queue, Summary, collect_pages};
use heddle_rm::service::{Credential, RequestContext, ResourceManagerService};
use heddle_transport::Peer;

use crate::exception::Result;

pub struct Caller {
    pub service: Arc<ResourceManagerService>,
    pub context: RequestContext,
}

impl Caller {
    pub async fn authenticate(
        service: &Arc<ResourceManagerService>,
        credential: Credential<'_>,
        peer: Peer,
    ) -> Result<Self> {
        Ok(Self { context: service.authenticate_caller(credential, peer).await?, service: service.clone() })
    }

    pub async fn list_nodes(&self) -> Result<Vec<Node>> {
        let fetch_page = |page| async move { self.service.list_nodes(&self.context, None, &page).await };
        Ok(collect_pages(None, usize::MAX, fetch_page).await?)
    }

    pub async fn list_queues(&self) -> Result<Vec<Queue>> {
        Ok(self.service.list_queues(&self.context).await?)
    }

    pub async fn get_summary(&self) -> Result<Summary> {
        Ok(self.service.get_summary(&self.context).await?)
    }
}
