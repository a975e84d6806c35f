//! Pins the stored JSON of each kind of row. Add to these documents; never change what they have.

use heddle_protocol::{
    AppSpec, AppState, GangState, GangStyle, LossKind, Restart, Signal, StdinMode, Strategy, UserToken,
};
use heddle_scheduler::Reservation;
use serde::{Serialize, de::DeserializeOwned};

use super::{AmState, AppRow, AskRow, NodeRow, Revocation, Stored, UploadRow, stored::StoredForm};

/// The documents have no whitespace inside their strings.
fn compact_json(document: &str) -> String {
    document.split_whitespace().collect()
}

#[track_caller]
fn assert_row_round_trip<T: Serialize + DeserializeOwned>(document: &str) {
    let row: T = serde_json::from_str(document).unwrap();
    assert_eq!(serde_json::to_string(&row).unwrap(), compact_json(document));
}

#[track_caller]
fn assert_record_round_trip<T: StoredForm>(document: &str) {
    let Stored::<T>(value) = serde_json::from_str(document).unwrap();
    assert_eq!(serde_json::to_string(&Stored(&value)).unwrap(), compact_json(document));
}

#[test]
fn app_row_keeps_its_stored_form() {
    assert_row_round_trip::<AppRow>(
        r#"{"app": {"id": "application_1_0007", "name": "n", "user": "u", "queue": "q", "priority": -1, "tags": ["t"],
            "state": "failed", "diagnostics": "d", "waiting": [], "unmanaged_am": true, "gang": "assembled",
            "attempt": 2, "past_attempts": [{"number": 1, "am_container": "container_e01_1_0007_01_000001",
                "ended_at": "2027-01-01T00:00:01.000Z", "diagnostics": "p"}],
            "am_container": "container_e01_1_0007_02_000002", "am_url": "http://a", "am_address": "a:1",
            "am_certificate": "c", "submitted_from": "192.0.2.1", "registered_from": "2001:db8::1",
            "usage": {"cpus": 0, "memory": 0}, "live_containers": 0,
            "losses": {"out_of_memory": {"count": 3, "last": "container_e01_1_0007_02_000003"}},
            "artifacts": {"outputs": {"file_count": 1, "size_bytes": 2}, "capped_bytes": 3, "unstored_bytes": 4,
                "file_error_count": 5},
            "deadline": "2027-01-01T00:00:02.000Z", "submitted_at": "2027-01-01T00:00:03.000Z",
            "started_at": "2027-01-01T00:00:04.000Z", "ended_at": "2027-01-01T00:00:05.000Z"},
        "account": {"name": "a", "admin": true}, "request": {"key": "k", "body_sha256": "h"},
        "submitting_token_id": "t1", "am": "finished", "am_failures": ["2027-01-01T00:00:06.000Z"],
        "exchange": {"seq": 1, "acknowledged": 2, "replied": 3}, "gang_waited": "5s", "excluded": ["x"],
        "uploads": ["h"], "spec_bytes": 4, "ask_bytes": 5, "losses_counted": 6, "live": false}"#,
    );
    assert_row_round_trip::<AppRow>(
        r#"{"app": {"id": "application_1_0007", "name": "n", "user": "u", "queue": "q", "priority": 0,
            "state": "pending", "diagnostics": "", "waiting": [], "unmanaged_am": false, "gang": null, "attempt": 1,
            "am_container": null, "am_url": null, "usage": {"cpus": 0, "memory": 0}, "live_containers": 0,
            "submitted_at": "2027-01-01T00:00:03.000Z", "started_at": null, "ended_at": null},
        "account": {"name": "a", "admin": false}, "request": null, "am": "unregistered", "am_failures": [],
        "exchange": {"seq": 0, "acknowledged": 0, "replied": 0}, "gang_waited": "0s", "excluded": [], "uploads": [],
        "spec_bytes": 0, "ask_bytes": 0, "losses_counted": 0, "live": true}"#,
    );
}

#[test]
fn enums_keep_their_stored_names() {
    assert_row_round_trip::<Vec<AmState>>(r#"["unregistered", "registered", "vacant", "finished"]"#);
    assert_record_round_trip::<Vec<AppState>>(r#"["pending", "running", "succeeded", "failed", "killed"]"#);
    assert_record_round_trip::<Vec<GangState>>(r#"["gathering", "assembled", "dissolved"]"#);
    assert_record_round_trip::<Vec<Strategy>>(r#"["spread", "pack"]"#);
    assert_record_round_trip::<Vec<LossKind>>(
        r#"["succeeded", "exited", "signaled", "out_of_memory", "timed_out", "launch_failed", "localization_failed",
        "released", "killed", "preempted", "expired", "node_lost", "node_drained"]"#,
    );
    assert_eq!(Stored(&AppState::Running).to_string(), "running");
}

#[test]
fn ask_row_keeps_its_stored_form() {
    assert_row_round_trip::<AskRow>(
        r#"{"attempt": "appattempt_1_0007_000002", "id": 1, "label": "l",
        "resources": {"cpus": 0.5, "memory": 1048576, "gpu": 2},
        "placement": {"constraints": ["zone!=a|b"], "hosts": ["h"], "racks": ["r"], "prefer_hosts": ["p"],
            "prefer_racks": ["q"], "strategy": "pack"},
        "timeout": "1m", "count": 2, "granted": 3, "seq": 4}"#,
    );
    assert_row_round_trip::<AskRow>(
        r#"{"attempt": "appattempt_1_0007_000002", "id": 1, "resources": {"cpus": 1, "memory": 1048576},
        "placement": {}, "timeout": null, "count": 2, "granted": 3, "seq": 4}"#,
    );
}

#[test]
fn node_row_keeps_its_stored_form() {
    assert_row_round_trip::<NodeRow>(
        r#"{"profile": {"name": "n", "url": "http://n", "resources": {"cpus": 8, "memory": 1048576},
            "labels": {"zone": "a"}, "rack": "r", "isolation": "subreaper", "boot_id": "b", "key": "k",
            "version": "0.2.0", "capabilities": 63},
        "lost": true, "drain_by": "2027-01-01T00:00:01.000Z"}"#,
    );
}

#[test]
fn token_keeps_its_stored_form() {
    assert_record_round_trip::<Vec<UserToken>>(
        r#"[{"id": "t", "user": "u", "account": "a", "admin": true, "created_at": "2027-01-01T00:00:01.000Z"},
        {"id": "d", "user": "u", "account": "a", "admin": false, "created_at": "2027-01-01T00:00:01.000Z",
            "expires_at": "2027-01-01T00:00:02.000Z",
            "delegation": {"parent": "t", "renewer": "r", "expires_at": "2027-01-01T00:00:03.000Z"}}]"#,
    );
}

#[test]
fn reservation_keeps_its_stored_form() {
    assert_record_round_trip::<Vec<Reservation>>(
        r#"[{"app": "application_1_0007", "purpose": "gang", "ask": "am", "node": "n",
            "size": {"cpus": 1, "memory": 2}, "stage": "firm"},
        {"app": "application_1_0007", "purpose": "ask", "ask": {"executor": 1}, "node": "n",
            "size": {"cpus": 1, "memory": 2}, "stage": "hoping"},
        {"app": "application_1_0007", "purpose": "ask", "ask": {"executor": 1}, "node": "n",
            "size": {"cpus": 1, "memory": 2}, "stage": {"taking_back": ["container_e01_1_0006_01_000001"]}}]"#,
    );
}

#[test]
fn upload_and_revocation_keep_their_stored_forms() {
    assert_row_round_trip::<UploadRow>(
        r#"{"key": "u/h", "blob": "b", "size": 1, "used_at": "2027-01-01T00:00:01.000Z", "preserved_at": null}"#,
    );
    assert_row_round_trip::<Revocation>(r#"{"id": "join:0", "owner": "o", "expires_at": 1}"#);
}

#[test]
fn spec_keeps_its_stored_keys() {
    assert_row_round_trip::<AppSpec>(
        r#"{"name": "n", "tags": ["t"], "queue": "q", "priority": 1, "gang": {"timeout": "1m", "style": "soft"},
        "executors": [{"name": "g", "count": 2, "command": ["c"], "env": {"A": "1"}, "secret_env": {"B": ""},
            "working_dir": "/w",
            "files": [{"source": "file:///f", "name": "f", "unpack": true, "sha256": "h",
                "modified": "2027-01-01T00:00:01.000Z"}],
            "resources": {"cpus": 1, "memory": 1048576},
            "placement": {"constraints": ["ssd"], "hosts": ["h"], "racks": ["r"], "prefer_hosts": ["p"],
                "prefer_racks": ["q"], "strategy": "spread"},
            "restart": "on-failure", "max_failures": 3, "stable_after": "2m", "timeout": "3m", "hold_output": true,
            "app_dir": true, "outputs": ["o"], "grace_period": "4s", "warn_signal": "USR1", "warn_before": "5s",
            "stdin": "0",
            "caller": {"directory": "/d", "umask": 18, "nice": 1, "limits": {"as": null, "core": 0, "cpu": 1,
                "data": 2, "fsize": 3, "memlock": 4, "nofile": 5, "nproc": 6, "rss": 7, "stack": 8},
                "offers_stdin": true}}],
        "exclude_nodes": ["x"],
        "am": {"command": ["am"], "env": {"A": "1"}, "secret_env": {"B": ""}, "outputs": [], "grace_period": "6s",
            "files": [{"source": "upload:h", "unpack": false}], "app_dir": true,
            "resources": {"cpus": 1, "memory": 1048576}, "placement": {"strategy": "pack"}},
        "unmanaged_am": false, "driver": {"secret_sha256": "s"}, "register_timeout": "7s", "max_attempts": 4,
        "attempt_window": "1h", "keep_containers": true, "preserve_files": true, "lifetime": "2h"}"#,
    );
    assert_row_round_trip::<Vec<Restart>>(r#"["never", "on-failure", "always", "at-most-once"]"#);
    assert_row_round_trip::<Vec<GangStyle>>(r#"["hard", "soft"]"#);
    assert_row_round_trip::<Vec<StdinMode>>(r#"["all", "0", "none"]"#);
    assert_row_round_trip::<Vec<Signal>>(r#"["HUP", "INT", "QUIT", "KILL", "USR1", "USR2", "TERM"]"#);
}
