//! Each user's state within a queue, and the limits on running apps.
//!
//! A fair queue orders users first and their apps second, both for containers and for admission.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use heddle_protocol::{AppId, Name};

use super::config::AppOrder;
use crate::{
    Scheduler,
    ids::QueueIndex,
    ordering::{
        rank::{AdmissionSortKey, UserSortKey},
        requests::{RequestId, RequestKey, bounds::Bounds},
    },
    usage::ResourceUsage,
};

/// Exists while the user has an app in the queue.
#[derive(Debug, Default)]
pub(crate) struct QueueUser {
    pub totals: ResourceUsage,
    pub rank: UserSortKey,
    /// The cluster's grant count at this user's last grant in the queue.
    pub last_grant_number: u64,
    /// As an uptime.
    pub last_usage_change: Duration,
    pub app_count: usize,
    /// By negated priority and age.
    pub unadmitted_apps: BTreeSet<(i64, AppId)>,
    /// This user's entry in the queue's `admission_order`.
    admission_rank: Option<AdmissionSortKey>,
    pub requests: BTreeMap<(AppId, RequestId), (RequestKey, Bounds)>,
}

impl Scheduler {
    pub(crate) fn get_user_mut(&mut self, id: AppId) -> &mut QueueUser {
        let app = &self.apps[&id];
        self.queue_tree[app.queue].users.get_mut(&app.parameters.user).expect("the app is in the queue")
    }

    /// Recomputes the user's rank and next app to admit, and removes a user who has no app left.
    pub(crate) fn update_user(&mut self, leaf: QueueIndex, user_name: &Name) {
        let share = self.queue_tree[leaf].users[user_name]
            .totals
            .usage
            .compute_dominant_share(&self.queue_tree.share_basis)
            .to_bits();
        let queue = &mut self.queue_tree[leaf];
        let Some(user) = queue.users.get_mut(user_name) else { return };
        let is_fair = queue.rules.order.unwrap_or_default() == AppOrder::Fair;
        let last_grant_number = user.last_grant_number;
        user.rank = if is_fair { UserSortKey { share, last_grant_number } } else { UserSortKey::default() };
        let is_full = queue.rules.user_max_apps.is_some_and(|max_apps| user.totals.admitted_app_count >= max_apps);
        let admission_rank = user.unadmitted_apps.first().filter(|_| !is_full).map(|(negated_priority, app)| {
            let user = if is_fair { (user.totals.admitted_app_count, last_grant_number) } else { (0, 0) };
            AdmissionSortKey { negated_priority: *negated_priority, user, app: *app }
        });
        if let Some(previous_rank) = std::mem::replace(&mut user.admission_rank, admission_rank) {
            queue.admission_order.remove(&previous_rank);
        }
        queue.admission_order.extend(admission_rank);
        if user.app_count == 0 {
            queue.users.remove(user_name);
        }
    }

    /// Admits the apps at or below `queue` that its limits on running apps allow.
    pub(crate) fn admit_apps(&mut self, queue: QueueIndex) {
        if !self.queue_tree.iter_indexes().contains(&queue) {
            return;
        }
        let leaves = self.queue_tree.collect_leaves(queue);
        while let Some(next_admission) = (leaves.iter().filter(|leaf| self.find_queue_at_max_apps(**leaf).is_none()))
            .filter_map(|leaf| self.queue_tree[*leaf].admission_order.first())
            .min()
        {
            self.admit_app(next_admission.app);
        }
    }

    /// An estimate of how many of the queue's unadmitted apps go first, from a bounded sample.
    pub(crate) fn count_apps_ahead(&self, id: AppId, is_own_user_only: bool) -> u32 {
        const SAMPLE_SIZE: usize = 1000;
        let app = &self.apps[&id];
        let (queue, entry) = (&self.queue_tree[app.queue], (app.rank.negated_priority, id));
        let count_older = |apps: &BTreeSet<(i64, AppId)>| apps.range(..entry).take(SAMPLE_SIZE).count();
        let own_user = &queue.users[&app.parameters.user];
        let own_count = count_older(&own_user.unadmitted_apps);
        if is_own_user_only {
            return own_count as u32;
        }
        if queue.rules.order == Some(AppOrder::Fifo) {
            return count_older(&queue.unadmitted_apps) as u32;
        }
        // Users alternate, so each of the others goes first about as often as this one does.
        let count_other_user_apps = |next_admission: &AdmissionSortKey| {
            let apps = &queue.users[&self.apps[&next_admission.app].parameters.user].unadmitted_apps;
            let round_count =
                own_count + usize::from(own_user.admission_rank.is_none_or(|own_rank| *next_admission < own_rank));
            let is_ahead = |(index, (priority, _)): &(usize, &(i64, AppId))| {
                *priority < entry.0 || *priority == entry.0 && *index < round_count
            };
            apps.iter().enumerate().take(SAMPLE_SIZE).take_while(is_ahead).count()
        };
        let other_users =
            queue.admission_order.iter().filter(|next_admission| Some(**next_admission) != own_user.admission_rank);
        (own_count + other_users.take(SAMPLE_SIZE).map(count_other_user_apps).sum::<usize>()) as u32
    }

    /// Admits the app regardless of the limits, because an app that has resources must count as running.
    pub(crate) fn admit_app(&mut self, id: AppId) {
        let app = &self.apps[&id];
        if !app.is_admitted() {
            let entry = (app.rank.negated_priority, id);
            self.queue_tree[app.queue].unadmitted_apps.remove(&entry);
            self.get_user_mut(id).unadmitted_apps.remove(&entry);
            self.update_app_usage(
                id,
                &ResourceUsage { admitted_app_count: 1, ..ResourceUsage::default() },
                ResourceUsage::add,
            );
            self.enqueue_app_requests(id);
        }
    }
}
