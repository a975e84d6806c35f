//! Converts the capacity scheduler's settings, with YARN's defaults for them, into a queue file.

mod capacity;
mod settings;

use std::{collections::BTreeSet, path::Path};

use heddle_protocol::Name;
use toml::{Table, Value};

use self::{
    capacity::{Amount, Capacity, format_percent, parse_number},
    settings::{SETTING_PREFIX, Settings, Submitters},
};

const MAX_DEPTH: usize = 16;
const MONITOR_ENABLE_SETTING: &str = "yarn.resourcemanager.scheduler.monitor.enable";
const PREEMPTION_PREFIX: &str = "yarn.resourcemanager.monitor.capacity.preemption.";
const DEFAULT_AM_FRACTION: f64 = 0.1;
/// Where YARN sets no limit on the CPUs of AMs, this leaves the other half for executors.
const MAX_UNCOUNTED_AM_CPU_PERCENT: f64 = 50.0;

pub struct ImportResult {
    pub queue_file: String,
    /// Each way in which the queues will behave differently from YARN's.
    pub warnings: Vec<String>,
}

/// What a queue's children are measured against, or inherit.
struct ResolvedQueue {
    guarantee: Amount,
    maximum: Amount,
    submitters: Submitters,
    is_stopped: bool,
    is_preemption_disabled: bool,
}

struct Importer {
    settings: Settings,
    is_preemption_enabled: bool,
    /// By default YARN counts only memory.
    counts_cpus: bool,
    priority_ceiling: i32,
    queues: Vec<Value>,
}

fn parse_bool(text: &str) -> Option<bool> {
    // Hadoop reads any other word as the default, which is false for each of these settings.
    Some(text.eq_ignore_ascii_case("true"))
}

fn parse_integer<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

pub fn import_queues(path: &Path) -> Result<ImportResult, String> {
    let mut settings = Settings::load(path)?;
    let is_preemption_enabled = settings.take_global_setting(MONITOR_ENABLE_SETTING, parse_bool)? == Some(true)
        && settings.take_global_setting(&format!("{PREEMPTION_PREFIX}observe_only"), parse_bool)? != Some(true);
    // YARN limits the AMs of each queue, and not those of the whole cluster.
    let mut file = Table::from_iter([("am_share".into(), format_percent(100.0))]);
    if is_preemption_enabled {
        for (key, name, default_millis) in
            [("preempt_after", "monitoring_interval", 3000), ("preempt_notice", "max_wait_before_kill", 15_000)]
        {
            let millis = settings.take_global_setting(&format!("{PREEMPTION_PREFIX}{name}"), parse_integer::<u32>)?;
            file.insert(key.into(), format!("{}ms", millis.unwrap_or(default_millis)).into());
        }
    } else if !settings.has_yarn_site {
        let warning = format!(
            "no yarn-site.xml is beside the file, so {MONITOR_ENABLE_SETTING} is taken as false and no queue is preemptible"
        );
        settings.warnings.push(warning);
    }
    for name in ["queue-mappings", "mapping-rule-json", "mapping-rule-json-file"] {
        settings.add_warning(
            name,
            "Heddle has no placement rules or groups, so an app that names no queue goes to `default`",
        );
    }
    settings.take_setting("root.capacity", Capacity::parse)?;
    let priority_ceiling =
        settings.take_global_setting("yarn.cluster.max-application-priority", parse_integer)?.unwrap_or(0);
    let is_dominant = |class: &str| Some(class.ends_with("DominantResourceCalculator"));
    let counts_cpus = settings.take_setting("resource-calculator", is_dominant)? == Some(true);
    if !counts_cpus {
        settings.add_warning(
            "resource-calculator",
            "Heddle counts CPUs as well as memory, on nodes and in queues' capacities",
        );
    }
    let mut importer = Importer { settings, is_preemption_enabled, counts_cpus, priority_ceiling, queues: Vec::new() };
    let cluster_root = ResolvedQueue {
        guarantee: Amount::from_whole_cluster(),
        maximum: Amount::from_whole_cluster(),
        submitters: Some(BTreeSet::new()),
        is_stopped: false,
        is_preemption_disabled: false,
    };
    let root = importer.resolve_queue("root", cluster_root.guarantee.clone(), &cluster_root)?;
    let child_names = importer.take_child_names("root")?;
    if child_names.is_empty() {
        return Err(format!("it has no {SETTING_PREFIX}root.queues"));
    }
    importer.add_children("root", &child_names, &root)?;
    file.insert("queue".into(), importer.queues.into());
    Ok(ImportResult { queue_file: file.to_string(), warnings: importer.settings.into_warnings() })
}

impl Importer {
    fn take_child_names(&mut self, path: &str) -> Result<Vec<String>, String> {
        let parse_names = |list: &str| {
            let names: Vec<_> =
                list.split([',', '\n']).map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect();
            let is_valid = |name: &String| !name.contains('.') && (path != "root" || name != "root");
            (names.iter().all(is_valid) && BTreeSet::from_iter(&names).len() == names.len()).then_some(names)
        };
        Ok(self.settings.take_setting(&format!("{path}.queues"), parse_names)?.unwrap_or_default())
    }

    fn resolve_queue(
        &mut self,
        path: &str,
        guarantee: Amount,
        parent: &ResolvedQueue,
    ) -> Result<ResolvedQueue, String> {
        let parse_maximum = |text: &str| match parse_number(text) {
            Some(-1.0) => Some(Capacity::from_percent(100.0)),
            _ => Capacity::parse(text),
        };
        let parse_is_stopped = |state: &str| match state.to_ascii_uppercase().as_str() {
            "RUNNING" => Some(false),
            "STOPPED" | "DRAINING" => Some(true),
            _ => None,
        };
        let settings = &mut self.settings;
        let maximum = settings.take_setting(&format!("{path}.maximum-capacity"), parse_maximum)?;
        let maximum = maximum.map_or(parent.maximum.clone(), |capacity| {
            capacity.resolve_amount(&parent.maximum, std::slice::from_ref(&capacity))
        });
        let maximum = maximum.limit_to(&parent.maximum);
        Ok(ResolvedQueue {
            guarantee: guarantee.limit_to(&maximum),
            maximum,
            submitters: settings.take_submitters(path, &parent.submitters),
            is_stopped: settings.take_setting(&format!("{path}.state"), parse_is_stopped)? == Some(true)
                || parent.is_stopped,
            is_preemption_disabled: (settings.take_setting(&format!("{path}.disable_preemption"), parse_bool)?)
                .unwrap_or(parent.is_preemption_disabled),
        })
    }

    fn add_children(&mut self, parent_path: &str, names: &[String], parent: &ResolvedQueue) -> Result<(), String> {
        let paths: Vec<_> = names.iter().map(|name| format!("{parent_path}.{name}")).collect();
        let mut capacities = Vec::new();
        for path in &paths {
            let capacity = self.settings.take_setting(&format!("{path}.capacity"), Capacity::parse)?;
            capacities.push(capacity.unwrap_or(Capacity::from_percent(0.0)));
        }
        let percent_sum = Capacity::sum_percentages(&capacities);
        if percent_sum > 100.05 {
            return Err(format!(
                "the capacities of the queues below {parent_path} add up to {percent_sum}, which is over 100"
            ));
        }
        for (path, capacity) in paths.iter().zip(&capacities) {
            let name: Name = path["root.".len()..].parse().map_err(|error| format!("the queue {error}"))?;
            if path.matches('.').count() > MAX_DEPTH {
                return Err(format!("{path} is more than {MAX_DEPTH} levels deep"));
            }
            let queue = self.resolve_queue(path, capacity.resolve_amount(&parent.guarantee, &capacities), parent)?;
            let max_apps = self.settings.take_setting_or_default(path, "max-parallel-apps", parse_integer::<u32>)?;
            let mut rules = vec![
                ("name", Some(name.to_string().into())),
                ("guarantee", queue.guarantee.to_toml()),
                ("weight", Some(queue.guarantee.to_weight().into())),
                (
                    "maximum",
                    (queue.maximum != parent.maximum).then(|| queue.maximum.to_toml().unwrap_or(format_percent(0.0))),
                ),
                ("max_apps", max_apps.map(Value::from)),
                ("state", queue.is_stopped.then(|| "stopped".into())),
            ];
            let child_names = self.take_child_names(path)?;
            if child_names.is_empty() {
                rules.extend(self.build_leaf_rules(path, &queue)?);
            }
            let table: Table = rules.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect();
            self.queues.push(table.into());
            self.add_children(path, &child_names, &queue)?;
        }
        Ok(())
    }

    fn build_leaf_rules(
        &mut self,
        path: &str,
        queue: &ResolvedQueue,
    ) -> Result<Vec<(&'static str, Option<Value>)>, String> {
        let settings = &mut self.settings;
        let policy_name = format!("{path}.ordering-policy");
        let policy = settings.take_setting(&policy_name, |policy| Some(policy.to_owned()))?.unwrap_or("fifo".into());
        let mut is_fair = policy == "fair" || policy.ends_with(".FairOrderingPolicy");
        if !is_fair && !policy.to_ascii_lowercase().contains("fifo") {
            settings.add_warning(&policy_name, "Heddle does not have this policy, so the queue is first in, first out");
        }
        if settings
            .take_setting_or_default(path, "minimum-user-limit-percent", parse_number)?
            .is_some_and(|percent| percent < 100.0)
        {
            is_fair = true;
            let effect = "the queue is shared equally among all of its users who wait, however many they are";
            settings.add_warning(&format!("{path}.minimum-user-limit-percent"), effect);
        }
        // A factor of -1, or a capacity of zero, means that there is no limit.
        let user_limit_factor =
            settings.take_setting_or_default(path, "user-limit-factor", parse_number)?.unwrap_or(1.0);
        let user_limit = Some(queue.guarantee.multiply_by(user_limit_factor)).filter(|limit| !limit.is_whole_cluster());
        let parse_fraction = |text: &str| parse_number(text).filter(|fraction| *fraction >= 0.0);
        let am_fraction = settings.take_setting_or_default(path, "maximum-am-resource-percent", parse_fraction)?;
        let am_percent = am_fraction.unwrap_or(DEFAULT_AM_FRACTION) * 100.0;
        // Each of Hadoop's AMs takes a whole CPU, so the same percentage of CPUs would allow far fewer than YARN does.
        let am_cpu_percent = if self.counts_cpus { am_percent } else { am_percent.max(MAX_UNCOUNTED_AM_CPU_PERCENT) };
        let am_share = [("memory", am_percent), ("cpus", am_cpu_percent)]
            .map(|(name, percent)| (name.into(), format_percent(percent)));
        let user_max_apps = settings.take_setting("user.max-parallel-apps", parse_integer::<u32>)?;
        settings.add_warning(
            "user.max-parallel-apps",
            "Heddle applies this limit in each queue, and not across all of them",
        );
        Ok(vec![
            (
                "users",
                queue.submitters.as_ref().map(|users| users.iter().map(Name::to_string).collect::<Vec<_>>().into()),
            ),
            ("order", Some(if is_fair { "fair" } else { "fifo" }.into())),
            ("user_soft_maximum", user_limit.and_then(|limit| limit.to_toml())),
            ("user_max_apps", user_max_apps.map(Value::from)),
            ("am_share", Some(Table::from_iter(am_share).into())),
            ("priority_ceiling", Some(self.priority_ceiling.into())),
            ("preemptible", Some((self.is_preemption_enabled && !queue.is_preemption_disabled).into())),
        ])
    }
}
