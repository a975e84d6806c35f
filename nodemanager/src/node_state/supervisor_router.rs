//! Tracks which supervisor owns each container, and routes commands to it.
//!
//! A supervisor cannot transfer its containers, so while the primary is outdated, a secondary receives the launches.
//! Either one is retired once it is inactive and has no containers.

use std::collections::BTreeSet;

use heddle_protocol::{Capabilities, ContainerId};
use heddle_transport::MessageSender;

use crate::{storage::paths::SupervisorRole, supervisor_protocol::SupervisorCommand};

#[derive(Default)]
struct Attachment {
    /// None while there is no connection.
    commands: Option<MessageSender<SupervisorCommand>>,
    capabilities: Capabilities,
    /// The containers whose records this supervisor has not been told to remove.
    containers: BTreeSet<ContainerId>,
}

impl Attachment {
    fn is_current(&self) -> bool {
        self.capabilities.contains(Capabilities::ALL)
    }

    /// The first release reports no capabilities, and knows only the first version of the commands.
    fn is_first_release(&self) -> bool {
        self.capabilities == Capabilities::default()
    }
}

#[derive(Default)]
pub struct Supervisors {
    /// Indexed by role.
    attachments: [Attachment; 2],
}

impl Supervisors {
    pub fn attach_supervisor(
        &mut self,
        role: SupervisorRole,
        commands: MessageSender<SupervisorCommand>,
        capabilities: Capabilities,
        containers: BTreeSet<ContainerId>,
    ) {
        self.attachments[role as usize] = Attachment { commands: Some(commands), capabilities, containers };
    }

    pub fn detach_supervisor(&mut self, role: SupervisorRole) {
        self.attachments[role as usize].commands = None;
    }

    /// Returns the role of the supervisor that receives launches.
    pub fn get_active_role(&self) -> SupervisorRole {
        let [primary, secondary] = &self.attachments;
        let is_secondary_newer =
            secondary.capabilities != primary.capabilities && secondary.capabilities.contains(primary.capabilities);
        if !primary.is_current() && is_secondary_newer { SupervisorRole::Secondary } else { SupervisorRole::Primary }
    }

    pub fn is_outdated(&self, role: SupervisorRole) -> bool {
        !self.attachments[role as usize].is_current()
    }

    /// Whether the supervisor is inactive and has no containers.
    pub fn is_retirable(&self, role: SupervisorRole) -> bool {
        role != self.get_active_role() && self.attachments[role as usize].containers.is_empty()
    }

    pub fn add_container(&mut self, role: SupervisorRole, id: ContainerId) {
        self.attachments[role as usize].containers.insert(id);
    }

    pub fn has_container(&self, role: SupervisorRole, id: ContainerId) -> bool {
        self.attachments[role as usize].containers.contains(&id)
    }

    pub fn supports_stdin(&self, id: ContainerId) -> bool {
        self.attachments.iter().any(|attachment| {
            attachment.capabilities.contains(Capabilities::STDIN) && attachment.containers.contains(&id)
        })
    }

    pub fn send_command(&mut self, command: SupervisorCommand) {
        let active_index = self.get_active_role() as usize;
        let owner_index = command
            .get_container()
            .and_then(|id| self.attachments.iter().position(|attachment| attachment.containers.contains(&id)));
        let index = owner_index.unwrap_or(active_index);
        match &command {
            SupervisorCommand::Launch(process) => _ = self.attachments[index].containers.insert(process.id),
            SupervisorCommand::RemoveRecord(id) => _ = self.attachments[index].containers.remove(id),
            // The other supervisor may still have a download to finish, or files in its cache.
            SupervisorCommand::Lease(_) | SupervisorCommand::ClearCache => {
                self.send_to_supervisor(1 - index, command.clone())
            }
            _ => {}
        }
        self.send_to_supervisor(index, command);
    }

    fn send_to_supervisor(&self, index: usize, command: SupervisorCommand) {
        let attachment = &self.attachments[index];
        if let Some(commands) =
            attachment.commands.as_ref().filter(|_| !attachment.is_first_release() || command.is_in_first_version())
        {
            commands.send(command);
        }
    }
}

#[cfg(test)]
mod tests {
    use heddle_protocol::AppId;
    use heddle_transport::open_message_stream;

    use super::*;

    #[tokio::test]
    async fn a_supervisor_that_lacks_only_the_newest_capability_receives_every_command() {
        let id = AppId { number: 1, cluster_timestamp: 1 }.to_attempt_id(1).to_container_id(1, 1);
        let (local_socket, remote_socket) = tokio::io::duplex(4096);
        let (sender, _event_receiver) = open_message_stream::<SupervisorCommand, ()>(local_socket);
        let (_event_sender, mut receiver) = open_message_stream::<(), SupervisorCommand>(remote_socket);
        let capabilities = Capabilities::ALL.difference(Capabilities::LARGE_HADOOP_CONTEXT);
        let mut supervisors = Supervisors::default();
        supervisors.attach_supervisor(SupervisorRole::Secondary, sender, capabilities, [id].into());
        assert!(supervisors.is_outdated(SupervisorRole::Secondary) && supervisors.supports_stdin(id));
        assert_eq!(supervisors.get_active_role(), SupervisorRole::Secondary);
        supervisors.send_command(SupervisorCommand::Lease(Default::default()));
        drop(supervisors);
        assert!(matches!(receiver.recv().await, Ok(SupervisorCommand::Lease(_))));
    }
}
