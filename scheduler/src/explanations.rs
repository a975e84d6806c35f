//! Why an app waits: the binding constraint with its values, the apps that block it, and the
//! smallest change that would let it run. Each explanation examines a bounded sample of the cluster.

use std::collections::BTreeMap;

use heddle_protocol::{AppId, BlockingApp, Capabilities, Name, Resources, WaitCause, WaitReason};

use crate::{
    AskId, ContainerRequirements, Scheduler,
    apps::NodePreference,
    ids::{NodeIndex, QueueIndex, ROOT},
    nodes::{Node, NodeStatus},
    queues::limits::Limit,
    request_class::RequestClass,
    reservations::{ReservationPurpose, ReservationState},
    usage::{AccountingMode, ResourceUsage},
};

const MAX_EXPLAINED_ASK_COUNT: usize = 8;
const MAX_LISTED_APP_COUNT: usize = 3;
const MAX_LISTED_NODE_COUNT: usize = 5;
const NODE_SAMPLE_COUNT: usize = 16;
const MAX_SCAN_COUNT: usize = 1000;

fn join_names(names: &[Name]) -> String {
    names.iter().map(Name::as_str).collect::<Vec<_>>().join(", ")
}

/// As in "1 app" and "2 apps", with the words for both.
fn format_count(count: impl Into<u64>, singular: &str, plural: &str) -> String {
    let count = count.into();
    format!("{count} {}", if count == 1 { singular } else { plural })
}

impl Scheduler {
    pub fn explain_wait(&self, id: AppId) -> Vec<WaitReason> {
        let app = &self.apps[&id];
        let is_reserving = app.gang.as_ref().is_some_and(|gang| gang.is_reserving());
        if !app.is_admitted() && (is_reserving || !app.pending_requests.is_empty()) {
            self.explain_admission(id).into_iter().collect()
        } else if is_reserving {
            self.explain_gang(id)
        } else {
            app.pending_requests
                .iter()
                .take(MAX_EXPLAINED_ASK_COUNT)
                .flat_map(|(ask, pending_request)| {
                    self.explain_ask(id, *ask, &pending_request.requirements, pending_request.count)
                })
                .collect()
        }
    }

    fn build_blocking_app(&self, app: AppId, totals: &ResourceUsage) -> BlockingApp {
        let (parameters, resources, reserved) =
            (&self.apps[&app].parameters, totals.get_allocated_usage(), totals.get_pending_reserved());
        BlockingApp { app, user: parameters.user.clone(), queue: parameters.queue.clone(), resources, reserved }
    }

    /// Returns the apps that use the largest share of `shortfall`, largest first.
    fn find_top_blocking_apps(
        &self,
        app_usages: impl Iterator<Item = (AppId, ResourceUsage)>,
        shortfall: &Resources,
    ) -> Vec<BlockingApp> {
        let get_shares = |totals: &ResourceUsage| {
            [totals.get_allocated_usage(), totals.get_pending_reserved()]
                .map(|part| part.compute_dominant_share(shortfall).to_bits())
        };
        let mut app_usages: Vec<_> = app_usages.filter(|(_, totals)| get_shares(totals) != [0, 0]).collect();
        app_usages.sort_by_key(|(_, totals)| std::cmp::Reverse(get_shares(totals)));
        app_usages
            .into_iter()
            .take(MAX_LISTED_APP_COUNT)
            .map(|(app, totals)| self.build_blocking_app(app, &totals))
            .collect()
    }

    fn get_am_usage(&self, id: AppId) -> (AppId, ResourceUsage) {
        (id, ResourceUsage { usage: self.apps[&id].totals.am_usage.clone(), ..ResourceUsage::default() })
    }

    fn iter_subtree_apps(&self, queue: QueueIndex) -> impl Iterator<Item = AppId> {
        self.queue_tree
            .collect_leaves(queue)
            .into_iter()
            .flat_map(|leaf| self.queue_tree[leaf].apps.iter().copied())
            .take(MAX_SCAN_COUNT)
    }

    fn explain_admission(&self, id: AppId) -> Option<WaitReason> {
        let app = &self.apps[&id];
        let leaf = &self.queue_tree[app.queue];
        let (queue, limit, setting, limited_user) = match self.find_queue_at_max_apps(app.queue) {
            Some(full_queue) => (full_queue, self.queue_tree[full_queue].rules.max_apps?, "max_apps", None),
            None => (
                app.queue,
                leaf.rules.user_max_apps.filter(|_| self.is_user_at_max_apps(id))?,
                "user_max_apps",
                Some(&app.parameters.user),
            ),
        };
        let is_counted = |other: &AppId| limited_user.is_none_or(|user| self.apps[other].parameters.user == *user);
        let running_apps = self
            .iter_subtree_apps(queue)
            .filter(|other| self.apps[other].is_admitted() && is_counted(other))
            .take(MAX_LISTED_APP_COUNT);
        let preceding_app_count = self.count_apps_ahead(id, limited_user.is_some());
        let name = self.queue_tree[queue].name.clone();
        let constraint = format!(
            "queue {name} runs its limit of {}{}, and {} ahead of this one",
            format_count(limit, "app", "apps"),
            limited_user.map(|user| format!(" for {user}")).unwrap_or_default(),
            format_count(preceding_app_count, "waits", "wait"),
        );
        let remedy = format!(
            "it starts once {}, or once {setting} is raised by {}",
            format_count(preceding_app_count + 1, "app ends", "apps end"),
            preceding_app_count + 1
        );
        Some(WaitReason::new(
            WaitCause::TooManyApps { queue: name, limit, preceding_app_count },
            constraint,
            running_apps.map(|other| self.build_blocking_app(other, &self.apps[&other].totals)).collect(),
            remedy,
        ))
    }

    fn explain_gang(&self, id: AppId) -> Vec<WaitReason> {
        let missing_members = self.find_missing_members(id, |placeholder| self.is_placeholder_ready(placeholder));
        let members: u32 = self.iter_required_members(id).map(|member| member.count).sum();
        let reserved = members - missing_members.iter().map(|member| member.count).sum::<u32>();
        let missing_descriptions: Vec<_> = missing_members
            .iter()
            .take(MAX_EXPLAINED_ASK_COUNT)
            .map(|member| format!("{} × {}", member.count, member.requirements.size))
            .collect();
        let constraint = format!(
            "its gang has capacity reserved for {reserved} of {}, and lacks {}",
            format_count(members, "member", "members"),
            missing_descriptions.join(" and ")
        );
        let partially_reserved: Vec<_> = self.iter_partially_reserved_gangs().take(MAX_SCAN_COUNT).collect();
        let competing_gang =
            self.find_competing_gang(id, &partially_reserved).filter(|_| !partially_reserved.contains(&id));
        let remedy = competing_gang
            .map(|competing_gang| format!("it gathers after {competing_gang}, which wants the same nodes"))
            .unwrap_or_default();
        let blocking_apps = competing_gang
            .map(|competing_gang| self.build_blocking_app(competing_gang, &self.apps[&competing_gang].totals))
            .into_iter()
            .collect();
        let mut reasons =
            vec![WaitReason::new(WaitCause::Gang { members, reserved }, constraint, blocking_apps, remedy)];
        let remaining_size = self.compute_gang_size(id).saturating_sub(&self.compute_placeholder_usage(id));
        match self.find_exceeded_limit(id, &remaining_size, None, AccountingMode::ExcludePending) {
            Some(limit) if !self.nodes.in_service_capacity.is_zero() => reasons.push(self.explain_limit(
                id,
                limit,
                &format!("needs {remaining_size} more"),
                &remaining_size,
                None,
            )),
            _ => reasons.extend(
                missing_members
                    .iter()
                    .take(MAX_EXPLAINED_ASK_COUNT)
                    .filter_map(|member| self.explain_nodes(id, member.ask, &member.requirements, member.count.into())),
            ),
        }
        let unavailable = missing_members.iter().take(MAX_EXPLAINED_ASK_COUNT).find_map(|member| {
            self.explain_unavailable_nodes(&reasons, &self.build_request_class(id, member.ask, &member.requirements))
        });
        reasons.into_iter().chain(unavailable).collect()
    }

    fn explain_ask(&self, id: AppId, ask: AskId, requirements: &ContainerRequirements, count: u64) -> Vec<WaitReason> {
        let request_class = self.build_request_class(id, ask, requirements);
        let node_reason = self.explain_nodes(id, ask, requirements, count);
        // A percentage limit is meaningless while the nodes are unavailable.
        let is_capacity_related = node_reason.as_ref().is_none_or(|reason| {
            matches!(reason.cause, WaitCause::InsufficientResources { .. } | WaitCause::AmLimit { .. })
        });
        // The app's own pending reservation is not reported as an obstacle, unless there is no other.
        let includes_pending = self.apps[&id].totals.pending_reserved.is_zero() || node_reason.is_none();
        let accounting_mode =
            if includes_pending { AccountingMode::IncludePending } else { AccountingMode::ExcludePending };
        let limit = self
            .find_exceeded_limit(id, &requirements.size, Some(&request_class), accounting_mode)
            .filter(|_| is_capacity_related);
        let limit_reason = limit.map(|limit| {
            self.explain_limit(
                id,
                limit,
                &describe_request(ask, requirements, count),
                &requirements.size,
                Some(&request_class),
            )
        });
        let reasons: Vec<_> = limit_reason.into_iter().chain(node_reason).collect();
        let unavailable = self.explain_unavailable_nodes(&reasons, &request_class);
        reasons.into_iter().chain(unavailable).collect()
    }

    /// If `reasons` report insufficient resources on the schedulable nodes, lists the other nodes that fit the request.
    fn explain_unavailable_nodes(&self, reasons: &[WaitReason], request_class: &RequestClass) -> Option<WaitReason> {
        reasons.iter().find(|reason| matches!(reason.cause, WaitCause::InsufficientResources { .. }))?;
        let could_fit = |index: &NodeIndex| {
            let node = &self.nodes[*index];
            request_class.requirements.size.fits_in(&node.offer.capacity)
                && node.offer.capabilities.contains(request_class.capabilities)
                && self.matches_placement(*index, &request_class.requirements.placement)
                && !request_class.blocked_nodes.contains(&node.name)
        };
        let unavailable = self.nodes.unavailable.iter().copied().take(MAX_SCAN_COUNT);
        let nodes: Vec<_> =
            unavailable.filter(could_fit).take(MAX_LISTED_NODE_COUNT).map(|index| &self.nodes[index]).collect();
        let (requested, names) =
            (&request_class.requirements.size, nodes.iter().map(|node| node.name.clone()).collect());
        (!nodes.is_empty()).then(|| {
            WaitReason::new(
                WaitCause::NodesUnavailable { requested: requested.clone(), nodes: names },
                format!("{requested} would also fit a node that takes no work: {}", describe_states(&nodes)),
                Vec::new(),
                "it can run there once such a node takes work again".into(),
            )
        })
    }

    fn explain_limit(
        &self,
        id: AppId,
        limit: Limit,
        request_description: &str,
        requested: &Resources,
        request_class: Option<&RequestClass>,
    ) -> WaitReason {
        let app = &self.apps[&id];
        let (leaf, user) = (&self.queue_tree[app.queue], &app.parameters.user);
        let is_user_limit = matches!(limit, Limit::User | Limit::UserSoftMaximum);
        let (index, totals, maximum) = match limit {
            Limit::Queue(index) => (index, &self.queue_tree[index].totals, self.queue_tree[index].maximum.as_ref()),
            Limit::User => (app.queue, &leaf.users[user].totals, leaf.user_maximum.as_ref()),
            Limit::UserSoftMaximum => (app.queue, &leaf.users[user].totals, leaf.user_soft_maximum.as_ref()),
            Limit::AmShare(index) => (index, &self.queue_tree[index].totals, Some(&self.queue_tree[index].am_maximum)),
        };
        let (queue, usage) =
            (self.queue_tree[index].name.clone(), totals.usage.saturating_add(&totals.pending_reserved));
        let maximum = maximum.cloned().unwrap_or_default();
        let displayed_maximum =
            maximum.zip_with(&self.nodes.known_capacity.zip_with(&usage.saturating_add(requested), u64::max), u64::min);
        let iter_limited_apps = || {
            self.iter_subtree_apps(index).filter(|other| !is_user_limit || self.apps[other].parameters.user == *user)
        };
        // A soft maximum does not count the container that is asked for.
        let projected_usage =
            if limit == Limit::UserSoftMaximum { usage.clone() } else { usage.saturating_add(requested) };
        if matches!(limit, Limit::AmShare(_)) || projected_usage.fits_in(&maximum) {
            let scope = if index == ROOT { "the cluster".into() } else { format!("queue {queue}") };
            let (constraint, setting) = match request_class
                .and_then(|request_class| request_class.executors.first())
                .filter(|_| matches!(limit, Limit::Queue(_) | Limit::User))
            {
                Some(executor) => (
                    format!(
                        "{request_description}; AMs hold {} in {scope}, and one more would leave no capacity for {} within {displayed_maximum}",
                        totals.am_usage, executor.size
                    ),
                    "the maximum",
                ),
                None => (
                    format!(
                        "{request_description}; AMs hold {} of the {displayed_maximum} that they may have in {scope}",
                        totals.am_usage
                    ),
                    if is_user_limit { "user_soft_maximum" } else { "am_share" },
                ),
            };
            let blocking_apps =
                self.find_top_blocking_apps(iter_limited_apps().map(|other| self.get_am_usage(other)), requested);
            let cause = WaitCause::AmLimit { requested: requested.clone(), usage: totals.am_usage.clone() };
            return WaitReason::new(
                cause,
                constraint,
                blocking_apps,
                format!("it starts once one of those apps ends, or {setting} is raised"),
            );
        }
        let blocking_apps = self.find_top_blocking_apps(
            iter_limited_apps().map(|other| (other, self.apps[&other].totals.clone())),
            &projected_usage.saturating_sub(&maximum),
        );
        let (subject, setting) = match limit {
            Limit::User => (format!("{user} in queue {queue}"), "user_maximum"),
            Limit::UserSoftMaximum => (format!("{user} in queue {queue}"), "user_soft_maximum"),
            Limit::Queue(_) | Limit::AmShare(_) => (format!("queue {queue}"), "maximum"),
        };
        let (allocated, reserved) = (totals.get_allocated_usage(), totals.get_pending_reserved());
        let reserved = if reserved.is_zero() { String::new() } else { format!(", and has reserved {reserved} more") };
        let constraint =
            format!("{request_description}; {subject} is at {allocated} of its {displayed_maximum} maximum{reserved}");
        let remedy = format!(
            "it runs once {} of that is freed, or the {setting} is raised by as much",
            projected_usage.format_shortfall(&maximum)
        );
        let (requested, displayed_limit) = (requested.clone(), displayed_maximum);
        let cause = match limit {
            _ if is_user_limit => WaitCause::UserAtLimit { queue, requested, usage, limit: displayed_limit },
            _ => WaitCause::QueueAtLimit { queue, requested, usage, limit: displayed_limit },
        };
        WaitReason::new(cause, constraint, blocking_apps, remedy)
    }

    /// Returns `None` if a node has enough available resources, so that only a limit can block the request.
    fn explain_nodes(
        &self,
        id: AppId,
        ask: AskId,
        requirements: &ContainerRequirements,
        count: u64,
    ) -> Option<WaitReason> {
        let (request_class, request_description, size) = (
            self.build_request_class(id, ask, requirements),
            describe_request(ask, requirements, count),
            &requirements.size,
        );
        let own_reservations: Vec<_> = [ReservationPurpose::Ask, ReservationPurpose::Gang]
            .into_iter()
            .flat_map(|purpose| self.iter_reservations(id, purpose, ask))
            .filter(|reservation_id| !self.is_placeholder_ready(*reservation_id))
            .collect();
        if let Some(reservation) = own_reservations
            .iter()
            .map(|reservation_id| &self.reservations[*reservation_id])
            .find(|reservation| matches!(reservation.row.state, ReservationState::Preempting(_)))
        {
            let (node, victims) = (reservation.row.node.clone(), reservation.row.get_victims());
            let app_usages = victims.iter().filter_map(|victim| {
                Some((victim.get_app_id(), self.nodes[reservation.node].allocations.get(victim)?.to_resource_usage()))
            });
            let constraint = match victims.len() {
                1 => format!("{request_description}; 1 container on {node} is being preempted for it"),
                count => format!("{request_description}; {count} containers on {node} are being preempted for it"),
            };
            let remedy =
                if victims.len() == 1 { "it runs once that has stopped" } else { "it runs once they have stopped" };
            let cause = WaitCause::Preempting { node, victims: victims.len() as u32 };
            return Some(WaitReason::new(
                cause,
                constraint,
                self.find_top_blocking_apps(app_usages, size),
                remedy.into(),
            ));
        }
        let mut nodes = self.search_nodes(
            &request_class,
            (|class| &class.by_available, &Resources::default()),
            (NODE_SAMPLE_COUNT, false),
            |_| true,
        );
        if nodes.is_empty()
            || own_reservations
                .iter()
                .any(|reservation_id| !self.nodes[self.reservations[*reservation_id].node].is_schedulable())
        {
            return Some(self.explain_no_node(id, &request_class, request_description));
        }
        let is_gang = self.apps[&id].gang.as_ref().is_some_and(|gang| gang.is_reserving());
        // Backfill is evaluated only when a container on the node ends, so a reservation may block until then.
        if !is_gang
            && self
                .find_node(id, &request_class, None)
                .is_some_and(|node| size.fits_in(&self.nodes[node].get_available_resources()))
        {
            return None;
        }
        if let Some(executor) = request_class
            .executors
            .first()
            .filter(|_| nodes.iter().any(|node| self.can_place_now(*node, &request_class)))
        {
            let am_apps =
                self.find_top_blocking_apps(self.iter_subtree_apps(ROOT).map(|other| self.get_am_usage(other)), size);
            let remedy = if am_apps.is_empty() {
                "run it with an unmanaged AM, ask for less, or add a node"
            } else {
                "it starts once one of those apps ends"
            };
            let constraint = format!(
                "{request_description}; beside it and the other AMs, no node could hold its executor of {}",
                executor.size
            );
            return Some(WaitReason::new(
                WaitCause::AmLimit { requested: size.clone(), usage: self.queue_tree[ROOT].totals.am_usage.clone() },
                constraint,
                am_apps,
                remedy.into(),
            ));
        }
        let own_nodes: Vec<_> =
            own_reservations.iter().map(|reservation_id| self.reservations[*reservation_id].node).collect();
        let get_usable_resources = |node: NodeIndex| {
            if own_nodes.contains(&node) {
                self.nodes[node].get_free_resources()
            } else {
                self.nodes[node].get_available_resources()
            }
        };
        nodes.extend(own_nodes.iter().take(NODE_SAMPLE_COUNT));
        let closest_node = nodes.into_iter().min_by_key(|node| {
            (
                size.saturating_sub(&get_usable_resources(*node)).compute_dominant_share(size).to_bits(),
                !own_nodes.contains(node),
            )
        })?;
        Some(self.explain_insufficient_resources(
            id,
            (closest_node, get_usable_resources(closest_node)),
            (size, count),
            request_description,
            own_nodes.contains(&closest_node),
        ))
    }

    fn explain_insufficient_resources(
        &self,
        id: AppId,
        (index, max_free): (NodeIndex, Resources),
        (size, count): (&Resources, u64),
        request_description: String,
        is_reserved: bool,
    ) -> WaitReason {
        let (node, shortfall) = (&self.nodes[index], size.saturating_sub(&max_free));
        let mut app_usages: BTreeMap<AppId, ResourceUsage> = BTreeMap::new();
        let reservations = node.reservations.iter().map(|other| &self.reservations[*other]);
        (node
            .allocations
            .iter()
            .map(|(container, allocation)| (container.get_app_id(), allocation.to_resource_usage())))
        .chain(
            reservations
                .filter(|reservation| reservation.row.app != id)
                .map(|reservation| (reservation.row.app, reservation.to_resource_usage())),
        )
        .for_each(|(app, totals)| app_usages.entry(app).or_default().add(&totals));
        let is_reserved_by_others = !is_reserved && size.fits_in(&node.get_free_resources());
        let reservation_clause = if is_reserved {
            ", which is reserved for it"
        } else if is_reserved_by_others {
            ", where the rest is reserved"
        } else {
            ""
        };
        let constraint = format!(
            "{request_description}; the most free on a node is {max_free}, on {}{reservation_clause}",
            node.name
        );
        // Resources that an app frees go to the other apps' reservations first.
        let get_free_without = |totals: &ResourceUsage| {
            let pending = if is_reserved {
                Resources::default()
            } else {
                node.load.pending.saturating_sub(&totals.get_pending_reserved())
            };
            node.get_free_resources().saturating_add(&totals.get_allocated_usage()).saturating_sub(&pending)
        };
        let sufficient_app = app_usages
            .iter()
            .filter(|(app, totals)| **app != id && size.fits_in(&get_free_without(totals)))
            .min_by_key(|(_, totals)| &totals.usage);
        let reduced_size = size.zip_with(&max_free, u64::min);
        let remedy = [
            Some(match shortfall.is_zero() {
                true => "the nodes together lack capacity for all of them".into(),
                false => format!("it runs once {} more is free there", size.format_shortfall(&max_free)),
            }),
            sufficient_app.filter(|_| !shortfall.is_zero()).map(|(app, _)| format!("as when {app} ends")),
            (!shortfall.is_zero()
                && reduced_size.validate().is_ok()
                && reduced_size.iter_named().eq(size.iter_named()))
            .then(|| format!("or at once if it asks for {reduced_size}")),
            (is_reserved_by_others && !shortfall.is_zero())
                .then(|| "or with a timeout that ends before the reservation is due".into()),
        ];
        let blocking_apps = self.find_top_blocking_apps(
            app_usages.clone().into_iter(),
            if shortfall.is_zero() { size } else { &shortfall },
        );
        WaitReason::new(
            WaitCause::InsufficientResources { requested: size.clone(), count, max_free },
            constraint,
            blocking_apps,
            remedy.into_iter().flatten().collect::<Vec<_>>().join(", "),
        )
    }

    /// Filters the known nodes by one condition at a time, and reports the condition that leaves none.
    fn explain_no_node(&self, id: AppId, request_class: &RequestClass, request_description: String) -> WaitReason {
        let (app, requested) = (&self.apps[&id], request_class.requirements.size.clone());
        let build_reason =
            |cause, constraint: String, remedy: &str| WaitReason::new(cause, constraint, Vec::new(), remedy.into());
        let Some(largest) = self.nodes.find_closest_capacity(&requested).cloned() else {
            return build_reason(
                WaitCause::NoNodes,
                "no node has joined yet".into(),
                "start one with `heddle nodemanager`",
            );
        };
        if !requested.fits_in(&largest) {
            let constraint = format!("{request_description}; no node can hold that, and the largest has {largest}");
            return build_reason(
                WaitCause::TooLarge { requested, largest },
                constraint,
                "ask for less or add a larger node",
            );
        }
        let is_matching = |index: &NodeIndex| {
            requested.fits_in(&self.nodes[*index].offer.capacity)
                && self.matches_placement(*index, &request_class.requirements.placement)
                && !app.excluded_nodes.contains(&self.nodes[*index].name)
        };
        let matching_nodes: Vec<_> = self
            .nodes
            .iter_known_nodes()
            .filter(is_matching)
            .take(MAX_SCAN_COUNT)
            .map(|index| &self.nodes[index])
            .collect();
        let (matching_nodes, outdated_nodes): (Vec<_>, Vec<_>) =
            matching_nodes.into_iter().partition(|node| node.offer.capabilities.contains(request_class.capabilities));
        let usable_nodes: Vec<_> = matching_nodes
            .iter()
            .filter(|node| node.is_schedulable() && node.offer.accounts.contains(&app.parameters.account))
            .collect();
        let unschedulable_nodes: Vec<_> =
            matching_nodes.iter().copied().filter(|node| !node.is_schedulable()).take(MAX_LISTED_NODE_COUNT).collect();
        if matching_nodes.is_empty() && !outdated_nodes.is_empty() {
            let nodes: Vec<_> =
                outdated_nodes.iter().take(MAX_LISTED_NODE_COUNT).map(|node| node.name.clone()).collect();
            let missing =
                (outdated_nodes.iter().map(|node| request_class.capabilities.difference(node.offer.capabilities)))
                    .fold(Capabilities::default(), |combined, missing| combined | missing);
            let constraint = format!(
                "{request_description}; every node that could hold that ({}) runs an older version of Heddle, without {missing}",
                join_names(&nodes)
            );
            let cause =
                WaitCause::CapabilityMissing { capabilities: missing.iter_names().map(String::from).collect(), nodes };
            build_reason(cause, constraint, "upgrade one of those nodes, or submit the app without what needs that")
        } else if matching_nodes.is_empty() {
            let placement = &request_class.requirements.placement;
            let format_name_list =
                |label: &str, names: Vec<Name>| (!names.is_empty()).then(|| format!("{label} {}", join_names(&names)));
            let sets = [("hosts", &placement.hosts), ("racks", &placement.racks), ("not", &app.excluded_nodes)];
            let sets = sets.into_iter().filter_map(|(label, set)| {
                format_name_list(label, set.iter().take(MAX_LISTED_NODE_COUNT).cloned().collect())
            });
            let conditions: Vec<_> = placement.constraints.iter().map(ToString::to_string).chain(sets).collect();
            build_reason(
                WaitCause::NoMatchingNode { requested },
                format!("{request_description}; no node of that size matches {}", conditions.join(" and ")),
                "relax the placement or add such a node",
            )
        } else if let Some(NodePreference::Excluded { retry_delay, cause }) = usable_nodes.iter().find_map(|node| {
            app.node_preferences.get(&node.name).filter(|preference| **preference != NodePreference::Deprioritized)
        }) {
            let nodes: Vec<_> = usable_nodes.iter().take(MAX_LISTED_NODE_COUNT).map(|node| node.name.clone()).collect();
            let constraint = format!(
                "{request_description}; it avoids every node that could hold that ({}) after {cause}",
                join_names(&nodes)
            );
            build_reason(
                WaitCause::NodesExcluded { nodes, retry_in: *retry_delay },
                constraint,
                &format!("it tries again within {retry_delay}"),
            )
        } else if unschedulable_nodes.is_empty() {
            let account = app.parameters.account.name.clone();
            let constraint =
                format!("{request_description}; no node that could hold that can run it as the Unix account {account}");
            build_reason(
                WaitCause::AccountMissing { account },
                constraint,
                "create the account on a node whose manager runs as root, or start one with --shared-account",
            )
        } else {
            let cause = WaitCause::NodesUnavailable {
                requested,
                nodes: unschedulable_nodes.iter().map(|node| node.name.clone()).collect(),
            };
            build_reason(
                cause,
                format!("{request_description}; {}", describe_states(&unschedulable_nodes)),
                "it runs once such a node takes work again",
            )
        }
    }
}

fn describe_states(nodes: &[&Node]) -> String {
    let describe_state = |node: &&Node| match &node.offer.status {
        NodeStatus::Unschedulable(state) | NodeStatus::OutOfService(state) => format!("{} is {state}", node.name),
        NodeStatus::Schedulable => format!("{} is ready", node.name),
    };
    nodes.iter().map(describe_state).collect::<Vec<_>>().join(", and ")
}

fn describe_request(ask: AskId, requirements: &ContainerRequirements, count: u64) -> String {
    match ask {
        AskId::Am => format!("its AM needs {}", requirements.size),
        AskId::Executor(_) => format!("needs {count} more × {}", requirements.size),
    }
}
