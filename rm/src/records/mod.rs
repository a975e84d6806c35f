//! The stored rows. The state machine produces them, and a restart rebuilds it from them alone.
//!
//! Every stored key and variant has an explicit serde name, which must never change. A row may hold a REST type in
//! memory, but a `*Record` definition here gives its stored form, so no change to a REST body reaches the database.
//! The exception is the submitted spec, which is stored as it was sent; a test pins its keys.

mod app;
mod app_status;
mod ask;
mod batch;
mod container;
mod node;
mod reservation;
mod revocation;
mod size_limit;
mod stored;
#[cfg(test)]
mod tests;
mod token;
mod upload;

pub use self::{
    app::{AllocateProgress, AmState, AppRow, IdempotencyKey},
    ask::AskRow,
    batch::{Snapshot, WriteBatch},
    container::{ContainerBlock, ContainerRow, EventCursors, LIVE_RETENTION_CURSOR},
    node::NodeRow,
    revocation::Revocation,
    size_limit::SizeLimit,
    upload::UploadRow,
};
pub(crate) use self::{container::encoding as container_record, stored::Stored};
