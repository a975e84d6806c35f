//! Admits apps to queues, and moves them between queues.

use std::sync::Arc;

use heddle_protocol::{AppId, AppSpec, AppUpdate, Code, Name, Problem, UserToken};
use heddle_scheduler::QueueConfig;

use super::gangs;
use crate::state::ClusterState;

impl ClusterState {
    pub fn set_queues(&mut self, config: Arc<QueueConfig>) {
        self.scheduler.set_config(config);
    }

    /// Returns the full name of `queue`, if `user` may submit to it and `spec` is within its limits.
    pub(super) fn check_queue_admission(
        &self,
        queue: &Name,
        priority: i32,
        spec: &AppSpec,
        user: &UserToken,
        current_queue: Option<&Name>,
    ) -> Result<Name, Problem> {
        let queue = self.scheduler.check_queue(queue, user, priority, current_queue)?;
        let executor_sizes = spec.executors.iter().map(|group| group.resources.clone());
        spec.get_am_resources()
            .into_iter()
            .chain(executor_sizes)
            .try_for_each(|size| self.scheduler.check_size(&queue, &size))?;
        for (am_resources, executor_resources) in spec
            .get_am_resources()
            .iter()
            .flat_map(|am_resources| spec.executors.iter().map(move |group| (am_resources, &group.resources)))
        {
            self.scheduler.check_total(
                &queue,
                &am_resources.saturating_add(executor_resources),
                "an executor and its AM, together",
            )?;
        }
        spec.gang.iter().try_for_each(|_| self.scheduler.check_gang(&queue, &gangs::list_gang_members(spec)))?;
        Ok(queue)
    }

    /// Moves an app and its allocations to another queue, or changes its priority or its deadline.
    pub fn update_app(&mut self, id: AppId, change: AppUpdate, user: &UserToken) -> Result<(), Problem> {
        change.validate()?;
        let AppUpdate { queue, priority, deadline } = change;
        let app = self
            .apps
            .get(&id)
            .filter(|app| !app.has_ended())
            .ok_or_else(|| Problem::new(Code::Conflict, format!("{id} has ended")))?;
        if queue.is_some() || priority.is_some() {
            let priority = priority.unwrap_or(app.row.app.priority);
            let current_queue = &app.row.app.queue;
            let queue = queue.as_ref().unwrap_or(current_queue);
            let queue = self.check_queue_admission(queue, priority, &app.spec, user, Some(current_queue))?;
            self.scheduler.check_move(id, &queue)?;
            self.scheduler.move_app(id, &queue, priority);
            let app = &mut self.app_mut(id).row.app;
            (app.queue, app.priority) = (queue, priority);
        }
        if deadline.is_some() {
            self.app_mut(id).row.app.deadline = deadline;
            self.set_deadline_timer(id);
        }
        self.save_app(id);
        Ok(())
    }
}
