//! Everything about a request that decides which nodes it fits.

use std::{collections::BTreeSet, sync::Arc};

use heddle_protocol::{Capabilities, Name, Resources, node_stream::Account};

use crate::ContainerRequirements;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct RequestClass {
    pub requirements: ContainerRequirements,
    /// `None` if every schedulable node has the app's account.
    pub account: Option<Account>,
    pub capabilities: Capabilities,
    pub blocked_nodes: Arc<BTreeSet<Name>>,
    pub is_am: bool,
    /// For an AM: the executors that must still fit some node.
    pub executors: Arc<[ContainerRequirements]>,
}

impl RequestClass {
    /// For an AM: the most of each resource that one of its executors needs.
    pub fn get_max_executor_size(&self) -> Option<Resources> {
        let sizes = self.executors.iter().map(|executor| &executor.size);
        self.is_am.then(|| sizes.fold(Resources::default(), |max_size, size| max_size.zip_with(size, u64::max)))
    }

    pub fn build_executor_class(&self, requirements: &ContainerRequirements) -> Self {
        Self { requirements: requirements.clone(), is_am: false, executors: Arc::default(), ..self.clone() }
    }
}
