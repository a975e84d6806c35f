//! The live apps, and the indexes over them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Index,
    sync::Arc,
};

use heddle_protocol::{AppId, AppState, ContainerId, Name};
use rustc_hash::FxHashMap;

use super::LiveApp;
use crate::{
    records::{ContainerRow, IdempotencyKey},
    state::counts::update_state_count,
};

const MAX_RESERVED_ID_COUNT: usize = 10_000;

#[derive(Default)]
pub(in crate::state) struct AppTable {
    /// Apps that have not ended or still have containers. The others are only in the store.
    apps: FxHashMap<AppId, LiveApp>,
    last_app_number: u32,
    /// By user.
    reserved_ids: BTreeMap<Name, BTreeSet<AppId>>,
    /// Idempotency keys by user, for apps that are live or were removed within `IDEMPOTENCY_KEY_TTL`.
    idempotency_keys: HashMap<(Name, String), (AppId, IdempotencyKey)>,
    /// For each user: the number of live apps, and the total size of their specs in bytes.
    user_totals: HashMap<Name, (u32, u64)>,
    /// An app that has been removed still counts under its final state.
    state_counts: BTreeMap<AppState, u64>,
    container_count: u64,
}

impl Index<&AppId> for AppTable {
    type Output = LiveApp;

    fn index(&self, id: &AppId) -> &LiveApp {
        &self.apps[id]
    }
}

impl AppTable {
    pub fn new(last_app_number: u32, reserved_app_ids: Vec<(AppId, Name)>) -> Self {
        let mut table = Self { last_app_number, ..Self::default() };
        for (id, user) in reserved_app_ids {
            table.last_app_number = table.last_app_number.max(id.number);
            table.reserved_ids.entry(user).or_default().insert(id);
        }
        table
    }

    pub fn get(&self, id: &AppId) -> Option<&LiveApp> {
        self.apps.get(id)
    }

    pub fn get_mut(&mut self, id: &AppId) -> Option<&mut LiveApp> {
        self.apps.get_mut(id)
    }

    pub fn contains_key(&self, id: &AppId) -> bool {
        self.apps.contains_key(id)
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (&AppId, &LiveApp)> {
        self.apps.iter()
    }

    pub fn insert_app(&mut self, app: LiveApp) {
        let (id, row) = (app.row.app.id, &app.row);
        if let Some(idempotency_key) = &row.idempotency_key {
            self.idempotency_keys
                .insert((row.app.user.clone(), idempotency_key.key.clone()), (id, idempotency_key.clone()));
        }
        let (app_count, total_spec_bytes) = self.user_totals.entry(row.app.user.clone()).or_default();
        (*app_count, *total_spec_bytes) = (*app_count + 1, *total_spec_bytes + row.spec_bytes);
        update_state_count(&mut self.state_counts, None, Some(row.app.state));
        self.apps.insert(id, app);
    }

    /// The app's idempotency key stays until [`Self::remove_request`].
    pub fn remove_app(&mut self, id: AppId) -> Option<LiveApp> {
        let app = self.apps.remove(&id)?;
        self.user_totals.entry(app.row.app.user.clone()).and_modify(|(app_count, total_spec_bytes)| {
            (*app_count, *total_spec_bytes) = (*app_count - 1, *total_spec_bytes - app.row.spec_bytes)
        });
        Some(app)
    }

    pub fn set_app_state(&mut self, id: AppId, state: AppState) {
        let app = self.apps.get_mut(&id).expect("the app is live");
        let previous_state = std::mem::replace(&mut app.row.app.state, state);
        update_state_count(&mut self.state_counts, Some(previous_state), Some(state));
    }

    pub fn get_state_counts(&self) -> &BTreeMap<AppState, u64> {
        &self.state_counts
    }

    /// The number of the user's live apps, and the bytes of their specs.
    pub fn get_user_totals(&self, user: &Name) -> (u32, u64) {
        self.user_totals.get(user).copied().unwrap_or_default()
    }

    pub fn insert_container(&mut self, row: ContainerRow) {
        let id = row.container.id;
        self.apps.get_mut(&id.get_app_id()).expect("the container's app is live").containers.insert(id, Arc::new(row));
        self.container_count += 1;
    }

    pub fn remove_container(&mut self, id: ContainerId) -> Option<Arc<ContainerRow>> {
        let row = self.apps.get_mut(&id.get_app_id())?.containers.remove(&id)?;
        self.container_count -= 1;
        Some(row)
    }

    pub fn get_container_count(&self) -> u64 {
        self.container_count
    }

    /// The app that the user submitted with this idempotency key.
    pub fn find_request(&self, user: &Name, key: &str) -> Option<&(AppId, IdempotencyKey)> {
        self.idempotency_keys.get(&(user.clone(), key.into()))
    }

    pub fn remove_request(&mut self, user: Name, key: String) {
        self.idempotency_keys.remove(&(user, key));
    }

    pub fn allocate_app_number(&mut self) -> u32 {
        self.last_app_number += 1;
        self.last_app_number
    }

    /// Returns the user's oldest reserved id, if the limit evicted it.
    pub fn insert_reserved_id(&mut self, user: Name, id: AppId) -> Option<AppId> {
        let reserved_ids = self.reserved_ids.entry(user).or_default();
        reserved_ids.insert(id);
        if reserved_ids.len() > MAX_RESERVED_ID_COUNT { reserved_ids.pop_first() } else { None }
    }

    /// None unless the user has reserved `id`.
    pub fn take_reserved_id(&mut self, user: &Name, id: AppId) -> Option<AppId> {
        self.reserved_ids.get_mut(user)?.take(&id)
    }
}
