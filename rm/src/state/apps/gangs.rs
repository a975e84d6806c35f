//! A gang's state and timeout. The scheduler reserves its resources.

use std::{sync::Arc, time::Duration};

use heddle_protocol::{AppId, AppSpec, ExecutorGroup, GangState, GangStyle, HumanDuration, Outcome};
use heddle_scheduler::{AskId, ContainerRequirements, GangMember};

use crate::state::{ClusterState, Timer};

/// The wait time is stored at this interval, so a restart extends a gang's timeout by at most this much.
const MAX_TICK_INTERVAL: Duration = Duration::from_secs(5);
/// With very many waiting apps, the interval grows by this much for each, which bounds the rate of those writes.
const TICK_INTERVAL_PER_WAITING_APP: Duration = Duration::from_millis(20);
const MAX_REQUIREMENTS_COUNT: usize = 16;
const TICKS_PER_TIMEOUT: u32 = 20;

fn get_group_requirements(group: &ExecutorGroup) -> ContainerRequirements {
    ContainerRequirements {
        size: group.resources.clone(),
        placement: group.placement.clone().into(),
        timeout: group.timeout.map(|timeout| timeout.0),
    }
}

pub(in crate::state) fn get_am_requirements(spec: &AppSpec) -> Option<ContainerRequirements> {
    let placement = spec.am.as_ref().map(|am| am.placement.clone()).unwrap_or_default().into();
    Some(ContainerRequirements { size: spec.get_am_resources()?, placement, timeout: None })
}

/// Returns the groups' requirements, largest first, omitting any that fit in a larger one with the same placement.
pub(super) fn find_largest_requirements(spec: &AppSpec) -> Arc<[ContainerRequirements]> {
    let mut groups: Vec<_> = spec.executors.iter().filter(|group| group.count > 0).collect();
    groups.sort_by_key(|group| std::cmp::Reverse(&group.resources));
    let mut largest_requirements: Vec<ContainerRequirements> = Vec::new();
    for group in groups {
        let is_covered = largest_requirements.iter().any(|requirements| {
            group.resources.fits_in(&requirements.size) && group.placement == *requirements.placement
        });
        largest_requirements.extend(
            (!is_covered && largest_requirements.len() < MAX_REQUIREMENTS_COUNT).then(|| get_group_requirements(group)),
        );
    }
    largest_requirements.into()
}

/// The built-in AM uses each group's index as its ask id.
pub(super) fn list_gang_members(spec: &AppSpec) -> Vec<GangMember> {
    let groups = spec.executors.iter().zip(0..).map(|(group, group_index)| GangMember {
        ask: AskId::Executor(group_index),
        requirements: get_group_requirements(group),
        count: group.count,
    });
    groups
        .chain(get_am_requirements(spec).map(|requirements| GangMember { ask: AskId::Am, requirements, count: 1 }))
        .filter(|member| member.count > 0)
        .collect()
}

impl ClusterState {
    /// Adds a new or restored gang to the scheduler.
    pub(super) fn insert_gang(&mut self, id: AppId) {
        let app = &self.apps[&id];
        let Some(state) = app.row.app.gang.filter(|state| *state != GangState::TimedOut && !app.has_ended()) else {
            return;
        };
        self.scheduler.set_gang(id, list_gang_members(&app.spec), state == GangState::Reserving);
        self.set_gang_timers(id);
    }

    pub(in crate::state) fn set_gang_state(&mut self, id: AppId, state: GangState) {
        tracing::info!(app = %id, %state, "gang changed state");
        let row = &mut self.app_mut(id).row;
        (row.app.gang, row.gang_wait_duration) = (Some(state), HumanDuration::default());
        self.set_gang_timers(id);
        self.mark_app_running(id);
        self.save_app(id);
    }

    pub(super) fn set_gang_timers(&mut self, id: AppId) {
        self.timers.cancel(&Timer::GangTick(id));
        self.timers.cancel(&Timer::PlaceholderExpiry(id));
        let app = &self.apps[&id];
        match app.row.app.gang {
            _ if app.has_ended() => {}
            Some(GangState::Reserving) => {
                let tick_interval = self.compute_gang_tick_interval(id);
                self.app_mut(id).gang_tick_interval = tick_interval;
                self.set_timer(Timer::GangTick(id), tick_interval)
            }
            // The AM cannot claim the placeholders until it has registered; until then the AM timeout applies.
            Some(GangState::Reserved) if app.is_registered() => {
                self.set_timer(Timer::PlaceholderExpiry(id), self.timeouts.grant)
            }
            Some(GangState::Reserved | GangState::TimedOut) | None => {}
        }
    }

    fn compute_gang_tick_interval(&self, id: AppId) -> Duration {
        let app = &self.apps[&id];
        let timeout = app.spec.gang.unwrap_or_default().timeout.0;
        (timeout / TICKS_PER_TIMEOUT)
            .clamp(Duration::from_millis(50), MAX_TICK_INTERVAL)
            .max(TICK_INTERVAL_PER_WAITING_APP * self.scheduler.iter_waiting_apps().len() as u32)
            .min(timeout.saturating_sub(app.row.gang_wait_duration.0))
    }

    /// Only time during which this process could have placed the gang counts towards its timeout.
    pub(in crate::state) fn handle_gang_tick(&mut self, id: AppId) {
        let app = self.app_mut(id);
        app.row.gang_wait_duration.0 += app.gang_tick_interval;
        let gang = app.spec.gang.unwrap_or_default();
        if app.row.gang_wait_duration < gang.timeout {
            self.save_app(id);
            return self.set_gang_timers(id);
        }
        match gang.style {
            GangStyle::Soft => {
                self.scheduler.remove_gang(id);
                self.set_gang_state(id, GangState::TimedOut);
            }
            GangStyle::Hard => {
                let reasons: Vec<_> =
                    self.scheduler.explain_wait(id).into_iter().map(|reason| reason.message).collect();
                self.end_app(
                    id,
                    Outcome::failed(format!("it timed out after {}: {}", gang.timeout, reasons.join("; "))),
                );
            }
        }
    }
}
