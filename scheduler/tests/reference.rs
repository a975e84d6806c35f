//! Fairness and limits, compared with a reference scheduler that caches nothing and recomputes every decision.
//!
//! The clock does not advance, so there are no reservations. At every step the two must select the same ask, or
//! both have nothing to grant.

mod fixture;

use std::collections::BTreeMap;

use fastrand::Rng;
use fixture::*;
use heddle_protocol::{AppId, Name, Resources};
use heddle_scheduler::{AskId, ContainerRequirements};

struct Queue {
    name: String,
    guarantee: Option<Resources>,
    maximum: Option<Resources>,
    user_maximum: Option<Resources>,
    weight: u32,
    is_fifo: bool,
}

struct App {
    queue: String,
    user: Name,
    priority: i32,
    pending_requests: BTreeMap<AskId, (Resources, u64)>,
}

#[derive(Default)]
struct ReferenceScheduler {
    /// In the order of their names.
    queues: Vec<Queue>,
    nodes: BTreeMap<Name, Resources>,
    apps: BTreeMap<AppId, App>,
    live_containers: Vec<(GrantedContainer, Resources)>,
    /// By queue and user, while the user has an app in the queue.
    last_grant_numbers: BTreeMap<(String, Name), usize>,
}

fn is_in_subtree(queue: &str, ancestor: &str) -> bool {
    ancestor.is_empty() || queue == ancestor || queue.starts_with(&format!("{ancestor}."))
}

impl ReferenceScheduler {
    fn sum_usage(&self, predicate: impl Fn(&GrantedContainer, &App) -> bool) -> Resources {
        self.live_containers
            .iter()
            .filter(|(granted, _)| predicate(granted, &self.apps[&granted.id.get_app_id()]))
            .map(|(_, size)| size)
            .sum()
    }

    fn list_children(&self, parent: &str) -> Vec<&Queue> {
        self.queues
            .iter()
            .filter(|queue| queue.name.rsplit_once('.').map_or("", |(parent, _)| parent) == parent)
            .collect()
    }

    fn compute_guarantee(&self, queue: &Queue) -> Resources {
        queue.guarantee.clone().unwrap_or_else(|| {
            self.list_children(&queue.name)
                .iter()
                .fold(Resources::default(), |sum, child| sum.saturating_add(&self.compute_guarantee(child)))
        })
    }

    fn can_fit_node(&self, node: &Name, size: &Resources) -> bool {
        self.sum_usage(|granted, _| granted.node == *node).saturating_add(size).fits_in(&self.nodes[node])
    }

    fn can_grant(&self, app: &App, size: &Resources) -> bool {
        let fits = |maximum: &Option<Resources>, usage: Resources| {
            maximum.as_ref().is_none_or(|maximum| usage.saturating_add(size).fits_in(maximum))
        };
        self.nodes.keys().any(|node| self.can_fit_node(node, size))
            && self.queues.iter().filter(|queue| is_in_subtree(&app.queue, &queue.name)).all(|queue| {
                fits(&queue.maximum, self.sum_usage(|_, other| is_in_subtree(&other.queue, &queue.name)))
                    && fits(
                        &queue.user_maximum,
                        self.sum_usage(|_, other| other.queue == queue.name && other.user == app.user),
                    )
            })
    }

    fn find_next_grant(&self, subtree_root: &str) -> Option<(AppId, AskId)> {
        let cluster: Resources = self.nodes.values().sum();
        let mut children = self.list_children(subtree_root);
        children.sort_by_key(|queue| {
            let (usage, guarantee) =
                (self.sum_usage(|_, app| is_in_subtree(&app.queue, &queue.name)), self.compute_guarantee(queue));
            match usage.compute_dominant_share(&guarantee) {
                guarantee_ratio if !guarantee.is_zero() && guarantee_ratio < 1.0 => (false, guarantee_ratio.to_bits()),
                _ => (true, (usage.compute_dominant_share(&cluster) / f64::from(queue.weight)).to_bits()),
            }
        });
        let is_fifo = self.queues.iter().any(|queue| queue.name == subtree_root && queue.is_fifo);
        let mut apps: Vec<_> = self.apps.iter().filter(|(_, app)| app.queue == subtree_root).collect();
        apps.sort_by_key(|(id, app)| {
            (
                -app.priority,
                (!is_fifo).then(|| {
                    let user_usage = self.sum_usage(|_, other| other.queue == subtree_root && other.user == app.user);
                    (
                        user_usage.compute_dominant_share(&cluster).to_bits(),
                        self.last_grant_numbers.get(&(subtree_root.into(), app.user.clone())),
                        self.sum_usage(|granted, _| granted.id.get_app_id() == **id)
                            .compute_dominant_share(&cluster)
                            .to_bits(),
                    )
                }),
            )
        });
        let asks = apps
            .into_iter()
            .flat_map(|(id, app)| app.pending_requests.iter().map(move |(ask, request)| (*id, app, *ask, request)));
        let own_grant = asks
            .into_iter()
            .find(|(_, app, _, (size, count))| *count > 0 && self.can_grant(app, size))
            .map(|(id, _, ask, _)| (id, ask));
        own_grant.or_else(|| children.into_iter().find_map(|child| self.find_next_grant(&child.name)))
    }

    fn format_queue_file(&self) -> String {
        let format_amount = |key: &str, format_amount: &Option<Resources>| {
            format_amount
                .as_ref()
                .map(|resources| format!("{key} = {{ cpus = {}, memory = {} }}\n", resources.cpus, resources.memory.0))
        };
        let format_table = |queue: &Queue| {
            let amounts = [
                format_amount("guarantee", &queue.guarantee),
                format_amount("maximum", &queue.maximum),
                format_amount("user_maximum", &queue.user_maximum),
            ];
            let (amounts, order): (String, _) =
                (amounts.into_iter().flatten().collect(), if queue.is_fifo { "fifo" } else { "fair" });
            format!("[[queue]]\nname = '{}'\nweight = {}\norder = '{order}'\n{amounts}", queue.name, queue.weight)
        };
        self.queues.iter().map(format_table).collect()
    }
}

const LEAVES: [&str; 5] = ["a.x", "a.y.deep", "a.y.deeper", "b", "c"];

fn generate_queues(random: &mut Rng) -> Vec<Queue> {
    let generate_queue = |name: &str| {
        let is_leaf = LEAVES.contains(&name);
        let mut generate_amount = |is_allowed: bool, minimum: u64| {
            (is_allowed && random.bool())
                .then(|| build_resources(random.u64(minimum..minimum + 8) as f64, random.u64(minimum..minimum + 16)))
        };
        let (guarantee, maximum, user_maximum) =
            (generate_amount(is_leaf, 1), generate_amount(true, 17), generate_amount(is_leaf, 4));
        Queue {
            name: name.into(),
            guarantee,
            maximum,
            user_maximum,
            weight: random.u32(1..4),
            is_fifo: random.u32(..4) == 0,
        }
    };
    ["a", "a.x", "a.y", "a.y.deep", "a.y.deeper", "b", "c"].map(generate_queue).into()
}

fn compare_with_reference(seed: u64) -> usize {
    let random = &mut Rng::with_seed(seed);
    let capacities: Vec<_> =
        (0..random.usize(1..14)).map(|_| build_resources(random.u64(2..9) as f64, random.u64(4..17))).collect();
    let nodes = capacities
        .iter()
        .enumerate()
        .map(|(number, capacity)| (parse_name(&format!("n{number}")), capacity.clone()))
        .collect();
    let mut reference = ReferenceScheduler { queues: generate_queues(random), nodes, ..ReferenceScheduler::default() };
    let (mut fixture, mut grant_count) = (SchedulerFixture::new(&reference.format_queue_file(), capacities), 0);
    for _ in 0..60 {
        let (queue, priority) = (LEAVES[random.usize(..LEAVES.len())], random.i32(..) % 2);
        match (random.u32(..12), random.choice(reference.apps.keys().copied())) {
            (0 | 1, _) | (_, None) => {
                let user = parse_name(["u", "v", "w", "x"][random.usize(..2 + seed as usize % 3)]);
                let id = fixture.add_app_with(queue, |parameters| {
                    (parameters.user, parameters.priority) = (user.clone(), priority)
                });
                reference
                    .apps
                    .insert(id, App { queue: queue.into(), user, priority, pending_requests: BTreeMap::new() });
            }
            (2..=5, Some(id)) => {
                let (ask, new_size) = (
                    AskId::Executor(random.u32(..2)),
                    build_resources([0.5, 1.0, 2.0, 5.0, 99.0][random.usize(..5)], random.u64(1..6)),
                );
                let request = reference.apps.get_mut(&id).unwrap().pending_requests.entry(ask).or_insert((new_size, 0));
                request.1 = random.u64(..12);
                fixture.set_request(id, ask, ContainerRequirements::from_size(request.0.clone()), request.1);
            }
            (6, Some(id)) => {
                fixture.scheduler.move_app(id, &parse_name(queue), priority);
                let apps = &reference.apps;
                reference.last_grant_numbers.retain(|(queue, user), _| {
                    apps.iter().any(|(other, app)| *other != id && app.queue == *queue && app.user == *user)
                });
                reference.apps.entry(id).and_modify(|app| (app.queue, app.priority) = (queue.into(), priority));
            }
            (7, _) => {
                reference.queues = generate_queues(random);
                reference.last_grant_numbers.clear();
                fixture.scheduler.set_config(std::sync::Arc::new(reference.format_queue_file().parse().unwrap()));
            }
            _ => reference
                .live_containers
                .extract_if(.., |_| random.u32(..4) == 0)
                .for_each(|(granted, _)| fixture.end_container(&granted)),
        }
        loop {
            let granted = fixture.grant_next_container();
            assert_eq!(
                granted.as_ref().map(|granted| (granted.id.get_app_id(), granted.ask)),
                reference.find_next_grant(""),
                "seed {seed}"
            );
            let Some(granted) = granted else { break };
            let request = reference
                .apps
                .get_mut(&granted.id.get_app_id())
                .unwrap()
                .pending_requests
                .get_mut(&granted.ask)
                .unwrap();
            request.1 -= 1;
            let size = request.0.clone();
            assert!(reference.can_fit_node(&granted.node, &size), "seed {seed}");
            grant_count += 1;
            let app = &reference.apps[&granted.id.get_app_id()];
            reference.last_grant_numbers.insert((app.queue.clone(), app.user.clone()), grant_count);
            reference.live_containers.push((granted, size));
        }
        assert_eq!(fixture.scheduler.check_invariants(), Ok(()), "seed {seed}");
    }
    grant_count
}

#[test]
fn every_grant_matches_the_reference_scheduler() {
    assert!((0..200).map(compare_with_reference).sum::<usize>() > 5000);
}
