//! Keeps `client.toml`, `join-token` and the revocation file in sync with the database.

use std::{num::NonZeroU64, sync::Arc};

use heddle_protocol::tokens::{Key, NodeClaims, Secret};
use heddle_transport::{ConnectionConfig, Urls, files::FileError, read_wall_time, tls::CaBundle};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    leader::election::prepare_tokens,
    state::sign_user_token,
    state_directory::StateDirectory,
    store::extend_revocation_file,
    store::{Store, StoreError},
};

#[derive(Clone)]
pub struct Credentials {
    pub admin: ConnectionConfig,
    pub join: ConnectionConfig,
}

pub struct AccessFiles {
    pub directory: StateDirectory,
    store: Arc<Store>,
    key: Key,
    own_url: String,
    ca_bundle: Option<CaBundle>,
    credentials: Mutex<Credentials>,
    /// Held from reading the database until the files are written, so that an older state never replaces a newer one.
    refresh_lock: tokio::sync::Mutex<()>,
}

async fn load_credentials(
    store: &Store,
    key: &Key,
    own_url: &str,
    ca_bundle: &Option<CaBundle>,
    admin_token: Secret,
) -> Result<Credentials, StoreError> {
    let managers = if store.database().supports_standby() { store.list_resource_managers().await? } else { Vec::new() };
    // This resource manager's own URL comes first.
    let urls = managers.into_iter().fold(own_url.to_owned(), |url_list, (_, url)| format!("{url_list},{url}"));
    let url: Urls =
        urls.parse().map_err(|error: heddle_protocol::ParseError| StoreError::Corrupt(error.to_string()))?;
    let join_token = key.sign(&NodeClaims { generation: NonZeroU64::new(store.get_join_generation().await?) });
    Ok(Credentials {
        admin: ConnectionConfig { url: url.clone(), token: admin_token, ca: ca_bundle.clone() },
        join: ConnectionConfig { url, token: Secret::new(join_token), ca: ca_bundle.clone() },
    })
}

impl AccessFiles {
    pub async fn open(
        store: &Arc<Store>,
        key: &Key,
        directory: StateDirectory,
        own_url: String,
        ca_bundle: Option<CaBundle>,
    ) -> Result<Self, StoreError> {
        let admin = prepare_tokens(store, &directory.get_file_path(StateDirectory::REVOCATION_FILE)).await?;
        let admin_token = Secret::new(sign_user_token(key, &admin));
        let credentials = Mutex::new(load_credentials(store, key, &own_url, &ca_bundle, admin_token).await?);
        Ok(Self {
            directory,
            store: store.clone(),
            key: key.clone(),
            own_url,
            ca_bundle,
            credentials,
            refresh_lock: Default::default(),
        })
    }

    pub fn lock_credentials(&self) -> MutexGuard<'_, Credentials> {
        self.credentials.lock()
    }

    pub fn write_client_file(&self) -> Result<(), FileError> {
        self.directory.write_connection_config(StateDirectory::CLIENT_FILE, &self.lock_credentials().admin)
    }

    pub fn write_join_file(&self) -> Result<(), FileError> {
        self.directory.write_connection_config(StateDirectory::JOIN_FILE, &self.lock_credentials().join)
    }

    /// Rewrites `join-token` and `client.toml` if the database has other URLs or tokens for them.
    pub async fn refresh_access_files(&self) -> Result<(), StoreError> {
        let _lock = self.refresh_lock.lock().await;
        let admin_token = Secret::new(sign_user_token(&self.key, &self.store.get_admin_token().await?));
        let new_credentials =
            load_credentials(&self.store, &self.key, &self.own_url, &self.ca_bundle, admin_token).await?;
        let old_credentials = std::mem::replace(&mut *self.lock_credentials(), new_credentials.clone());
        let write_result = (new_credentials.join != old_credentials.join).then(|| self.write_join_file()).transpose();
        let write_result = write_result
            .and((new_credentials.admin != old_credentials.admin).then(|| self.write_client_file()).transpose());
        // After a failure, the next refresh must see a difference again.
        Ok(write_result.map(drop).inspect_err(|_| *self.lock_credentials() = old_credentials)?)
    }

    /// Copies the database's revocations to the state directory, where they survive a restore. They are already in
    /// effect, so a failure is only logged.
    pub async fn save_revocations(&self) {
        let _lock = self.refresh_lock.lock().await;
        let path = self.directory.get_file_path(StateDirectory::REVOCATION_FILE);
        let save = async {
            let revocations = self.store.list_revocations(read_wall_time()).await?;
            let write_task = tokio::task::spawn_blocking(move || extend_revocation_file(&path, revocations));
            Ok::<_, StoreError>(write_task.await.map_err(|error| StoreError::Unavailable(error.to_string()))??)
        };
        if let Err(error @ StoreError::File(_)) = save.await {
            tracing::warn!(%error, "a restore may undo the latest revocations");
        }
    }
}
