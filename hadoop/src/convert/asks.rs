//! Translates YARN's table of resource requests into asks.
//!
//! YARN identifies a request by its priority, its id and its size. Those are stored with the ask, so the translation
//! survives a restart. A client sends only the rows that changed, and an ask's placement is immutable, so a request
//! whose placement changes moves to another ask.

use std::collections::{BTreeMap, BTreeSet};

use heddle_protocol::{
    Constraint, MAX_PLACEMENT_NAMES, Name, Placement, Resources,
    am::{Ask, AskStatus, MAX_ASK_COUNT},
};

use crate::{
    convert::{parse_name, to_resources},
    exception::{RemoteException, Result},
    wire::AskRow,
};

const ANY_RESOURCE_NAME: &str = "*";

/// The priority and the request id that an ask's grants must echo.
pub fn read_label(ask: &AskStatus) -> (i32, i64) {
    let parse_label = || {
        ask.label
            .as_ref()?
            .split_once('/')
            .and_then(|(priority, request)| priority.parse().ok().zip(request.parse().ok()))
    };
    parse_label().unwrap_or_default()
}

pub fn parse_constraints(label: &str) -> Result<Vec<Constraint>> {
    let constraint = (!label.trim().is_empty()).then(|| label.parse::<Constraint>());
    constraint
        .into_iter()
        .collect::<std::result::Result<_, _>>()
        .map_err(|error| RemoteException::from_invalid_resource_request(error.to_string()))
}

/// The host names and addresses that `rows` name.
pub fn list_hosts(rows: &[AskRow]) -> impl Iterator<Item = &str> {
    rows.iter().map(|row| row.resource_name()).filter(|name| *name != ANY_RESOURCE_NAME && !name.starts_with('/'))
}

/// Maps the host in each node's URL to the node names.
#[derive(Default)]
pub struct HostIndex(pub BTreeMap<String, Vec<Name>>);

impl HostIndex {
    pub fn find_nodes(&self, host: &str) -> Vec<Name> {
        self.0.get(host).cloned().unwrap_or_else(|| parse_name(host).into_iter().collect())
    }
}

pub fn translate_asks(rows: &[AskRow], existing_asks: &[AskStatus], hosts: &HostIndex) -> Result<Vec<Ask>> {
    let mut requests = BTreeMap::<(String, Resources), (Vec<&AskRow>, Vec<&AskStatus>)>::new();
    for row in rows {
        let label =
            format!("{}/{}", row.priority.as_ref().map_or(0, |priority| priority.value()), row.request.unwrap_or(-1));
        requests.entry((label, to_resources(row.resource.as_ref())?)).or_default().0.push(row);
    }
    for ask in existing_asks {
        if let Some((_, request_asks)) =
            requests.get_mut(&(ask.label.clone().unwrap_or_default(), ask.resources.clone()))
        {
            request_asks.push(ask);
        }
    }
    let (mut asks, mut last_id) = (Vec::new(), existing_asks.iter().map(|ask| ask.id).max().unwrap_or(0));
    let mut placement_name_count: usize = existing_asks.iter().map(|ask| ask.placement.count_names()).sum();
    for ((label, container_size), (rows, request_asks)) in requests {
        let Some(total_row) = rows.iter().find(|row| row.resource_name() == ANY_RESOURCE_NAME) else { continue };
        let is_strict = total_row.relax == Some(false);
        // A required placement must be retained even while no container is requested, so the newest ask stores it.
        let reusable_asks =
            if is_strict { &request_asks[request_asks.len().saturating_sub(1)..] } else { &request_asks[..] };
        let previous_placement =
            reusable_asks.iter().find(|ask| is_strict || ask.count > ask.granted).map(|ask| &ask.placement);
        let mut placement = build_placement(total_row, &rows, previous_placement, hosts)?;
        // Preferences are dropped before the attempt's limits are reached.
        if last_id as usize >= MAX_ASK_COUNT / 2
            || placement.count_names() > MAX_PLACEMENT_NAMES
            || placement_name_count + placement.count_names() > MAX_PLACEMENT_NAMES * 5
        {
            (placement.prefer_hosts, placement.prefer_racks) = Default::default();
        }
        let build_ask = |id, count| Ask {
            outstanding: true,
            label: Some(label.clone()),
            ..Ask::new(id, count, container_size.clone())
        };
        let id = (is_strict || total_row.count() > 0).then(|| {
            reusable_asks
                .iter()
                .find(|existing_ask| existing_ask.placement == placement)
                .map(|existing_ask| existing_ask.id)
                .unwrap_or_else(|| {
                    (last_id, placement_name_count) =
                        (last_id.saturating_add(1), placement_name_count + placement.count_names());
                    last_id
                })
        });
        asks.extend(
            request_asks
                .iter()
                .filter(|existing_ask| Some(existing_ask.id) != id && existing_ask.count > existing_ask.granted)
                .map(|existing_ask| build_ask(existing_ask.id, 0)),
        );
        asks.extend(id.map(|id| Ask { placement: Some(placement), ..build_ask(id, total_row.count().max(0) as u64) }));
    }
    Ok(asks)
}

fn build_placement(
    total_row: &AskRow,
    rows: &[&AskRow],
    previous_placement: Option<&Placement>,
    host_index: &HostIndex,
) -> Result<Placement> {
    let (mut hosts, mut racks): (BTreeSet<_>, BTreeSet<_>) = previous_placement
        .map(|previous| (&previous.hosts | &previous.prefer_hosts, &previous.racks | &previous.prefer_racks))
        .unwrap_or_default();
    for row in rows.iter().filter(|row| row.resource_name() != ANY_RESOURCE_NAME) {
        // A rack without relaxed locality only represents the hosts that are named in it.
        let (set, names, is_requested) = match row.resource_name().strip_prefix('/') {
            Some("default-rack") => continue,
            Some(rack) => (&mut racks, parse_name(rack).into_iter().collect(), row.relax.unwrap_or(true)),
            None => (&mut hosts, host_index.find_nodes(row.resource_name()), true),
        };
        if names.is_empty() && is_requested && total_row.relax == Some(false) {
            return Err(RemoteException::from_invalid_resource_request(format!(
                "{:?} is not the name of a host or a rack",
                row.resource_name()
            )));
        }
        for name in names {
            _ = if is_requested && row.count() > 0 { set.insert(name) } else { set.remove(&name) };
        }
    }
    let base_placement = Placement { constraints: parse_constraints(total_row.label())?, ..Placement::default() };
    Ok(match total_row.relax.unwrap_or(true) {
        false => Placement { hosts, racks, ..base_placement },
        true => Placement { prefer_hosts: hosts, prefer_racks: racks, ..base_placement },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_row(resource_name: &str, count: i32, relax: bool) -> AskRow {
        AskRow {
            resource_name: Some(resource_name.into()),
            count: Some(count),
            relax: Some(relax),
            resource: Some((&Resources::EXECUTOR).into()),
            ..AskRow::default()
        }
    }

    fn translate_rows(rows: &[AskRow], previous_asks: &[Ask]) -> Vec<Ask> {
        let to_ask_status = |ask: &Ask| AskStatus {
            id: ask.id,
            label: ask.label.clone(),
            resources: Resources::EXECUTOR,
            placement: ask.placement.clone().unwrap(),
            count: ask.count,
            granted: 0,
        };
        translate_asks(rows, &previous_asks.iter().map(to_ask_status).collect::<Vec<_>>(), &HostIndex::default())
            .unwrap()
    }

    #[test]
    fn request_keeps_its_ask_until_its_placement_changes() {
        let list_counts = |asks: &[Ask]| asks.iter().map(|ask| (ask.id, ask.count)).collect::<Vec<_>>();
        let first_asks = translate_rows(
            &[build_row("a", 1, true), build_row("/default-rack", 1, true), build_row("*", 1, true)],
            &[],
        );
        assert_eq!(list_counts(&translate_rows(&[build_row("*", 3, true)], &first_asks)), [(1, 3)]);
        assert_eq!(list_counts(&translate_rows(&[build_row("*", 0, true)], &first_asks)), [(1, 0)]);
        let moved_asks =
            translate_rows(&[build_row("a", 0, true), build_row("b", 2, true), build_row("*", 2, true)], &first_asks);
        assert_eq!(list_counts(&moved_asks), [(1, 0), (2, 2)]);
        assert_eq!(moved_asks[1].placement.as_ref().unwrap().prefer_hosts, [Name::from_static("b")].into());
    }

    #[test]
    fn required_hosts_are_retained_while_nothing_is_outstanding() {
        let mut first_asks =
            translate_rows(&[build_row("a", 1, true), build_row("b", 1, true), build_row("*", 2, false)], &[]);
        first_asks[0].count = 0;
        let second_asks = translate_rows(&[build_row("a", 0, true), build_row("*", 1, false)], &first_asks);
        assert_eq!(second_asks[0].placement.as_ref().unwrap().hosts, [Name::from_static("b")].into());
    }

    #[test]
    fn hosts_without_relaxed_locality_are_required() {
        let asks = translate_rows(&[build_row("a", 1, true), build_row("/r", 1, false), build_row("*", 1, false)], &[]);
        assert_eq!(
            asks[0].placement,
            Some(Placement { hosts: [Name::from_static("a")].into(), ..Placement::default() })
        );
    }
}
