//! The rows of one commit, and the rows that a leader starts from.

use std::{collections::BTreeMap, sync::Arc};

use heddle_protocol::{AppId, AppSpec, AttemptId, ContainerId, Name, UserToken, tokens::Secret};
use heddle_scheduler::{Reservation, ReservationId};

use super::{AppRow, AskRow, ContainerBlock, ContainerRow, NodeRow, Revocation, UploadRow};

/// Rows that must be committed together. Each replaces the stored row of the same id.
#[derive(Debug, Default)]
pub struct WriteBatch {
    pub apps: BTreeMap<AppId, AppRow>,
    pub specs: Vec<(AppId, Arc<AppSpec>)>,
    pub asks: BTreeMap<(AttemptId, u32), AskRow>,
    pub containers: BTreeMap<ContainerId, Arc<ContainerRow>>,
    /// For each block, an upper bound on [`ContainerRow::get_retention_cursor`] of its containers.
    pub blocks: BTreeMap<ContainerBlock, u64>,
    /// None deletes.
    pub nodes: BTreeMap<Name, Option<NodeRow>>,
    /// None deletes.
    pub tokens: BTreeMap<Name, Option<UserToken>>,
    /// None deletes.
    pub reservations: BTreeMap<ReservationId, Option<Reservation>>,
    /// None deletes.
    pub uploads: BTreeMap<String, Option<UploadRow>>,
    pub revocations: Vec<Revocation>,
    /// With the user that each is reserved for. None deletes.
    pub reserved_app_ids: BTreeMap<AppId, Option<Name>>,
}

impl WriteBatch {
    pub fn is_empty(&self) -> bool {
        let Self {
            apps,
            specs,
            asks,
            containers,
            blocks,
            nodes,
            tokens,
            reservations,
            uploads,
            revocations,
            reserved_app_ids,
        } = self;
        apps.is_empty()
            && specs.is_empty()
            && asks.is_empty()
            && containers.is_empty()
            && blocks.is_empty()
            && nodes.is_empty()
            && tokens.is_empty()
            && reservations.is_empty()
            && uploads.is_empty()
            && revocations.is_empty()
            && reserved_app_ids.is_empty()
    }
}

/// The stored state that a new leader loads.
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub secret: Secret,
    pub epoch: u32,
    /// Part of the id of each app that this leader accepts.
    pub cluster_timestamp: u64,
    pub last_app_number: u32,
    pub tokens: Vec<UserToken>,
    pub nodes: Vec<NodeRow>,
    /// The live apps.
    pub apps: Vec<(AppRow, Arc<AppSpec>)>,
    /// The asks of the live apps.
    pub asks: Vec<AskRow>,
    /// The live apps' containers that are live or have an unacknowledged AM event.
    pub containers: Vec<ContainerRow>,
    pub reservations: Vec<(ReservationId, Reservation)>,
    pub uploads: Vec<UploadRow>,
    pub reserved_app_ids: Vec<(AppId, Name)>,
}
