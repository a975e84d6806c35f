//! Files that users upload: stored once by their hash, and streamed in both directions.

use std::{sync::Arc, time::Duration};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use heddle_protocol::{
    Code, ContainerId, Problem, Upload, is_sha256,
    tokens::{FetchClaims, Hasher},
};
use heddle_transport::{Peer, files::generate_random_hex};
use object_store::ObjectStoreExt;
use parking_lot::Mutex;
use tower_http::timeout::TimeoutBody;

use super::{Principal, RequestContext, ResourceManagerService, audit::write_audit_line};
use crate::{
    blob_store::quota::FileKind,
    blob_store::{self, build_file_store_error, get_upload_path},
    leader::file_store::WriteTarget,
    records::UploadRow,
};

const BODY_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// A request body of any length.
pub struct IncomingFile {
    pub body: Body,
    /// The size that the sender has declared, or 0.
    pub min_size: u64,
}

impl IncomingFile {
    pub(super) fn into_chunks(self) -> impl Stream<Item = Result<Bytes, Problem>> {
        let body = Body::new(TimeoutBody::new(BODY_IDLE_TIMEOUT, self.body));
        body.into_data_stream()
            .map_err(|error| Problem::new(Code::InvalidRequest, format!("the request body is incomplete: {error}")))
    }
}

impl ResourceManagerService {
    async fn has_upload_blob(&self, blob: &str) -> Result<bool, Problem> {
        match self.leader.files.blobs.objects.head(&get_upload_path(blob)).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(error) => Err(build_file_store_error(error)),
        }
    }

    /// Marks the upload as used, which delays its eviction.
    async fn touch_upload(&self, context: &RequestContext, hash: String) -> Result<(UploadRow, Upload), Problem> {
        let source = format!("upload:{hash}");
        let row = match &context.principal {
            Principal::User(user) => {
                let user = user.user.clone();
                self.state.run_command(move |cluster| cluster.touch_upload(&user, &hash)).await??
            }
            &Principal::Attempt(claims) => {
                self.state.run_command(move |cluster| cluster.reference_upload(claims.attempt.app, &hash)).await??
            }
        };
        let upload = Upload { source, size_bytes: row.size_bytes, used_at: row.used_at };
        Ok((row, upload))
    }

    /// An attempt acts for its app's user.
    pub async fn get_upload(&self, context: &RequestContext, hash: String) -> Result<Upload, Problem> {
        self.require_live_principal(context).await?;
        let (row, upload) = self.touch_upload(context, hash).await?;
        match self.has_upload_blob(&row.blob).await? {
            true => Ok(upload),
            false => Err(Problem::new(Code::NotFound, "the upload is no longer in the store; upload it again")),
        }
    }

    /// Fails unless `hash` is the SHA-256 hash of the file.
    pub async fn store_upload(
        &self,
        context: &RequestContext,
        hash: String,
        file: IncomingFile,
    ) -> Result<Upload, Problem> {
        self.require_live_principal(context).await?;
        if !is_sha256(&hash) {
            return Err(Problem::new(Code::InvalidRequest, "the hash must be 64 lower-case hex digits"));
        }
        context.release_am_permit();
        let user = match &context.principal {
            Principal::User(user) => user.user.clone(),
            Principal::Attempt(claims) => self.load_app(claims.attempt.app).await?.app.user,
        };
        let (blob, hasher) = (generate_random_hex(16), Arc::new(Mutex::new(Hasher::default())));
        let target = WriteTarget { path: get_upload_path(&blob), min_size_bytes: file.min_size };
        let stream_hasher = hasher.clone();
        let chunks = file.into_chunks().inspect_ok(move |bytes| stream_hasher.lock().update(bytes));
        let verify_hash = || match hasher.lock().clone().into_hex() {
            actual_hash if actual_hash == hash => Ok(()),
            actual_hash => Err(Problem::new(
                Code::InvalidRequest,
                format!("the content's hash is {actual_hash}; did the file change while it was sent?"),
            )),
        };
        let files = &self.leader.files;
        let reservation =
            files.write_within_limits(FileKind::Uploads, &user, None, target, chunks, verify_hash).await?;
        let add_upload = async |missing_blob| {
            let (user, hash, blob, size) = (user.clone(), hash.clone(), blob.clone(), reservation.written_bytes);
            self.state.run_command(move |cluster| cluster.add_upload(&user, &hash, blob, size, missing_blob)).await
        };
        let mut current_blob = add_upload(None).await?;
        if current_blob != blob && !self.has_upload_blob(&current_blob).await? {
            current_blob = add_upload(Some(current_blob)).await?;
        }
        if current_blob != blob {
            files.blobs.delete_upload(&blob).await;
        }
        drop(reservation);
        if let Principal::User(user) = &context.principal {
            write_audit_line(user, "upload", &hash);
        }
        Ok(self.touch_upload(context, hash).await?.1)
    }

    /// For a node, on behalf of one live container: an upload of that container's user.
    pub(crate) async fn open_upload_for_container(
        &self,
        (node_token, peer): (&str, &Peer),
        id: ContainerId,
        hash: String,
    ) -> Result<Body, Problem> {
        self.authenticate_node::<FetchClaims>(id, node_token, |claims| claims.container).await?;
        self.assign_connection_to_app(peer, id.get_app_id());
        let row = self.state.run_command(move |cluster| cluster.get_upload_for_container(id, &hash)).await??;
        match self.leader.files.blobs.objects.get(&get_upload_path(&row.blob)).await {
            Ok(object) => Ok(Body::from_stream(blob_store::read_object(object))),
            Err(object_store::Error::NotFound { .. }) => Err(Problem::new(
                Code::Gone,
                "the upload is not in this resource manager's store; standbys need a shared --store",
            )),
            Err(error) => Err(build_file_store_error(error)),
        }
    }
}
