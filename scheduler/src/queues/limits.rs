//! Maximums of queues and users, limits on running apps, and the limits that keep AMs from using
//! the resources that their executors need.

use heddle_protocol::{AppId, Code, Name, Problem, QueueState, Resources, UserToken};

use super::{
    amount::{Amount, UNLIMITED},
    config::QueueRules,
};
use crate::{
    GangMember, Scheduler,
    ids::{QueueIndex, ROOT},
    request_class::RequestClass,
    usage::{AccountingMode, ResourceUsage},
};

/// The limit that a container would exceed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Limit {
    Queue(QueueIndex),
    User,
    UserSoftMaximum,
    /// The `am_share` of this queue.
    AmShare(QueueIndex),
}

/// No AM limit applies to the first AM, so none can block an app on an idle cluster.
fn is_within_maximum(
    totals: &ResourceUsage,
    maximum: &Resources,
    size: &Resources,
    am_executor_size: Option<&Resources>,
    accounting_mode: AccountingMode,
) -> bool {
    let projected_usage = totals.usage.saturating_add(size);
    let fits_executor = |executor: &Resources| {
        totals.am_usage.is_zero() || totals.am_usage.saturating_add(size).saturating_add(executor).fits_in(maximum)
    };
    (if accounting_mode == AccountingMode::IncludePending {
        projected_usage.saturating_add(&totals.pending_reserved)
    } else {
        projected_usage
    })
    .fits_in(maximum)
        && am_executor_size.is_none_or(fits_executor)
}

/// The container that crosses a soft maximum is allowed. AMs alone never cross it, except for the first, and a user
/// who holds only AMs can always start an executor.
fn is_within_soft_maximum(
    totals: &ResourceUsage,
    maximum: &Resources,
    size: &Resources,
    is_am: bool,
    accounting_mode: AccountingMode,
) -> bool {
    let usage = if accounting_mode == AccountingMode::IncludePending {
        totals.usage.saturating_add(&totals.pending_reserved)
    } else {
        totals.usage.clone()
    };
    match is_am {
        true => {
            usage.fits_in(maximum)
                && (totals.am_usage.is_zero() || totals.am_usage.saturating_add(size).fits_in(maximum))
        }
        false => usage.fits_in(maximum) || usage == totals.am_usage,
    }
}

impl Scheduler {
    /// `am_executor_size` is Some for an AM, and then the limits on AMs apply too.
    pub(crate) fn find_exceeded_queue_limit(
        &self,
        leaf: QueueIndex,
        size: &Resources,
        am_executor_size: Option<&Resources>,
        accounting_mode: AccountingMode,
    ) -> Option<Limit> {
        let is_over_maximum = |queue: &QueueIndex| {
            self.queue_tree[*queue].maximum.as_ref().is_some_and(|maximum| {
                !is_within_maximum(&self.queue_tree[*queue].totals, maximum, size, am_executor_size, accounting_mode)
            })
        };
        let is_over_am_share = |queue: &QueueIndex| {
            let (am_usage, maximum) = (&self.queue_tree[*queue].totals.am_usage, &self.queue_tree[*queue].am_maximum);
            !am_usage.is_zero() && !am_usage.saturating_add(size).fits_in(maximum)
        };
        // Other queues' AMs must not keep a queue from its guarantee.
        let is_first_am_exempt =
            self.queue_tree[leaf].totals.am_usage.is_zero() && !self.queue_tree[leaf].guarantee.is_zero();
        let counts_ams = am_executor_size.is_some() && !is_first_am_exempt;
        (self.queue_tree.iter_ancestors(leaf).find(is_over_maximum).map(Limit::Queue))
            .or_else(|| [leaf, ROOT].into_iter().filter(|_| counts_ams).find(is_over_am_share).map(Limit::AmShare))
    }

    fn find_exceeded_user_limit(
        &self,
        leaf: QueueIndex,
        user: &Name,
        size: &Resources,
        am_executor_size: Option<&Resources>,
        accounting_mode: AccountingMode,
    ) -> Option<Limit> {
        let queue = Some(&self.queue_tree[leaf]).filter(|queue| queue.has_user_limit())?;
        let (totals, is_am) = (&queue.users[user].totals, am_executor_size.is_some());
        if queue
            .user_maximum
            .iter()
            .any(|maximum| !is_within_maximum(totals, maximum, size, am_executor_size, accounting_mode))
        {
            return Some(Limit::User);
        }
        let is_exceeded = |maximum| !is_within_soft_maximum(totals, maximum, size, is_am, accounting_mode);
        queue.user_soft_maximum.iter().any(is_exceeded).then_some(Limit::UserSoftMaximum)
    }

    pub(crate) fn is_within_user_maximums(
        &self,
        leaf: QueueIndex,
        user: &Name,
        size: &Resources,
        am_executor_size: Option<&Resources>,
        accounting_mode: AccountingMode,
    ) -> bool {
        self.find_exceeded_user_limit(leaf, user, size, am_executor_size, accounting_mode).is_none()
    }

    pub(crate) fn find_exceeded_limit(
        &self,
        id: AppId,
        size: &Resources,
        request_class: Option<&RequestClass>,
        accounting_mode: AccountingMode,
    ) -> Option<Limit> {
        let app = &self.apps[&id];
        let executor_size = request_class.and_then(RequestClass::get_max_executor_size);
        (self.find_exceeded_queue_limit(app.queue, size, executor_size.as_ref(), accounting_mode)).or_else(|| {
            self.find_exceeded_user_limit(
                app.queue,
                &app.parameters.user,
                size,
                executor_size.as_ref(),
                accounting_mode,
            )
        })
    }

    /// Returns the queue at or above `leaf` that has reached its `max_apps`.
    pub(crate) fn find_queue_at_max_apps(&self, leaf: QueueIndex) -> Option<QueueIndex> {
        self.queue_tree.iter_ancestors(leaf).find(|queue| {
            self.queue_tree[*queue]
                .rules
                .max_apps
                .is_some_and(|limit| self.queue_tree[*queue].totals.admitted_app_count >= limit)
        })
    }

    pub(crate) fn is_user_at_max_apps(&self, id: AppId) -> bool {
        let app = &self.apps[&id];
        let queue = &self.queue_tree[app.queue];
        queue.rules.user_max_apps.is_some_and(|limit| {
            queue.users.get(&app.parameters.user).map_or(0, |user| user.totals.admitted_app_count) >= limit
        })
    }

    /// The full name of the queue, if this user may put an app of this priority there.
    /// `current_queue` is the app's queue if it has one already, which it may stay in although that is stopped.
    pub fn check_queue(
        &self,
        name: &Name,
        user: &UserToken,
        priority: i32,
        current_queue: Option<&Name>,
    ) -> Result<Name, Problem> {
        let build_unknown_queue_error = |problem: String| {
            let example_queues: Vec<_> = self
                .queue_tree
                .iter_indexes()
                .map(|queue| &self.queue_tree[queue])
                .filter(|queue| queue.accepts_apps() && queue.rules.state != Some(QueueState::Stopped))
                .take(10)
                .map(|queue| queue.name.as_str())
                .collect();
            Problem::new(Code::UnknownQueue, format!("{problem}; choose one such as {}", example_queues.join(", ")))
        };
        let queue = &self.queue_tree[self
            .queue_tree
            .find_by_name(name.as_str())
            .ok_or_else(|| build_unknown_queue_error(format!("there is no queue {name:?}")))?];
        let build_forbidden_error = |detail: String| Err(Problem::new(Code::Forbidden, detail));
        match queue.rules.max_priority {
            _ if !queue.accepts_apps() => Err(build_unknown_queue_error(format!(
                "the queue {name} has queues below it, and takes no apps itself"
            ))),
            _ if queue.rules.state == Some(QueueState::Stopped) && current_queue != Some(&queue.name) => {
                let detail = format!("the queue {name} is stopped and takes no new apps; choose another queue");
                Err(Problem::new(Code::Conflict, detail))
            }
            _ if user.admin => Ok(queue.name.clone()),
            _ if queue.rules.users.as_ref().is_some_and(|users| !users.contains(&user.user)) => {
                build_forbidden_error(format!(
                    "{} may not submit to the queue {name}; ask an admin to add the name to its `users`",
                    user.user
                ))
            }
            Some(limit) if priority > limit => {
                build_forbidden_error(format!("the queue {name} allows priorities up to {limit}, not {priority}"))
            }
            _ => Ok(queue.name.clone()),
        }
    }

    /// Rejects a move that would make a queue, or the user in it, exceed a limit.
    pub fn check_move(&self, id: AppId, name: &Name) -> Result<(), Problem> {
        let app = &self.apps[&id];
        let Some(leaf) = self
            .queue_tree
            .find_by_name(name.as_str())
            .filter(|leaf| *leaf != app.queue && !app.totals.usage.is_zero())
        else {
            return Ok(());
        };
        let new_ancestors = self
            .queue_tree
            .iter_ancestors(leaf)
            .filter(|queue| !self.queue_tree.iter_ancestors(app.queue).any(|old_ancestor| old_ancestor == *queue))
            .map(|queue| &self.queue_tree[queue]);
        let zero_usage = ResourceUsage::default();
        let user_limits = (
            self.queue_tree[leaf].users.get(&app.parameters.user).map_or(&zero_usage, |user| &user.totals),
            &self.queue_tree[leaf].user_maximum,
            self.queue_tree[leaf].rules.user_max_apps,
        );
        let is_over_maximum = |(totals, maximum, max_apps): (&ResourceUsage, &Option<Resources>, Option<u32>)| {
            max_apps.is_some_and(|limit| totals.admitted_app_count >= limit)
                || maximum
                    .as_ref()
                    .is_some_and(|maximum| !totals.usage.saturating_add(&app.totals.usage).fits_in(maximum))
        };
        if new_ancestors
            .map(|queue| (&queue.totals, &queue.maximum, queue.rules.max_apps))
            .chain([user_limits])
            .any(is_over_maximum)
        {
            let detail = format!(
                "{id} holds {}, which would take the queue {name} past its limits; try again when it has free capacity",
                app.totals.usage
            );
            return Err(Problem::new(Code::Conflict, detail));
        }
        Ok(())
    }

    /// Rejects a container that fits no known node, including lost ones, or could never fit its queue.
    pub fn check_size(&self, queue: &Name, size: &Resources) -> Result<(), Problem> {
        match self.nodes.can_fit_any_node(size) {
            true => self.check_total(queue, size, "a container of"),
            false => self.nodes.find_closest_capacity(size).map_or(Ok(()), |largest| {
                Err(Problem::new(
                    Code::TooLarge,
                    format!("no node can hold {size} (the largest has {largest}); ask for less or add a larger node"),
                ))
            }),
        }
    }

    /// Rejects a gang whose members could never all run at once.
    pub fn check_gang(&self, queue: &Name, members: &[GangMember]) -> Result<(), Problem> {
        let total = members.iter().fold(Resources::default(), |total, member| {
            total.saturating_add(&member.requirements.size.saturating_mul(member.count.into()))
        });
        self.check_total(queue, &total, "a gang of")?;
        // Placeholders are reserved one at a time, so a gang could never cross a soft maximum.
        self.check_total_within(queue, &total, "a gang of", |rules| &rules.user_soft_maximum)?;
        let cluster = &self.nodes.known_capacity;
        let build_too_large_error =
            |problem: String| Err(Problem::new(Code::TooLarge, format!("{problem}; ask for less or add nodes")));
        if !cluster.is_zero() && !total.fits_in(cluster) {
            return build_too_large_error(format!(
                "the gang needs {total}, its AM included, and the whole cluster has {cluster}"
            ));
        }
        for GangMember { requirements, count, .. } in members.iter().filter(|_| !cluster.is_zero()) {
            let fitting_count: u64 = self
                .nodes
                .capacities
                .iter()
                .map(|(capacity, nodes)| requirements.size.count_fitting_in(capacity).saturating_mul(*nodes))
                .fold(0, u64::saturating_add);
            if fitting_count < u64::from(*count) {
                return build_too_large_error(format!(
                    "the gang needs {count} × {}, and the nodes could hold only {fitting_count}",
                    requirements.size
                ));
            }
        }
        Ok(())
    }

    /// Rejects containers that must run together if their `total` could never fit the queue.
    pub fn check_total(&self, name: &Name, total: &Resources, subject: &str) -> Result<(), Problem> {
        self.check_total_within(name, total, subject, |rules| &rules.user_maximum)
    }

    fn check_total_within(
        &self,
        name: &Name,
        total: &Resources,
        subject: &str,
        get_user_limit: fn(&QueueRules) -> &Option<Amount>,
    ) -> Result<(), Problem> {
        // With no node known, percentages are resolved against a cluster that is large enough for any request.
        let is_unknown = self.nodes.known_capacity.is_zero();
        let cluster = if is_unknown {
            total.saturating_mul(1_000_000)
        } else {
            self.nodes.known_capacity.zip_with(
                total,
                |known_amount, requested_amount| if known_amount == 0 { requested_amount } else { known_amount },
            )
        };
        let Some(leaf) = self.queue_tree.find_by_name(name.as_str()) else { return Ok(()) };
        let queue_limits = self
            .queue_tree
            .iter_ancestors(leaf)
            .map(|queue| (&self.queue_tree[queue], "", &self.queue_tree[queue].rules.maximum));
        for (queue, scope, maximum) in
            queue_limits.chain([(&self.queue_tree[leaf], " each user", get_user_limit(&self.queue_tree[leaf].rules))])
        {
            if let Some(maximum) = maximum
                .as_ref()
                .map(|amount| amount.resolve_resources(&cluster, UNLIMITED))
                .filter(|maximum| !total.fits_in(maximum))
            {
                let (queue, limit) = (&queue.name, maximum.zip_with(&cluster.zip_with(total, u64::max), u64::min));
                let detail = format!(
                    "{subject} {total} can never fit the queue {queue}, which allows{scope} at most {limit}; ask for less or use another queue"
                );
                return Err(Problem::new(Code::TooLarge, detail));
            }
        }
        Ok(())
    }
}
