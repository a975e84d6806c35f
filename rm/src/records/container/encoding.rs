//! The encoding of a container's row. It is by far the most common row and is written at least twice, so unlike the
//! others it is a protocol buffer: a fifth of the size of its JSON. Tags and enum codes are never reused.

use std::time::Duration;

use heddle_protocol::{
    AppId, Artifacts, Bytes, Container, ContainerId, ContainerState, Cpus, FileTotals, HumanDuration, LossKind,
    LossReason, Resources, Role, Slot, StopCause, StreamSummary, Timestamp, Warning,
};
use prost::Message;

use super::{ContainerRow, EventCursors};

/// Each value's code is its index.
const STATES: [ContainerState; 4] =
    [ContainerState::Granted, ContainerState::Starting, ContainerState::Running, ContainerState::Ended];

#[derive(Message)]
struct ContainerRecord {
    #[prost(message, required, tag = 1)]
    id: ContainerIdRecord,
    #[prost(uint32, tag = 2)]
    state: u32,
    #[prost(string, tag = 3)]
    node: String,
    #[prost(uint64, tag = 4)]
    milli_cpus: u64,
    #[prost(uint64, tag = 5)]
    memory_bytes: u64,
    /// `None` for an AM.
    #[prost(uint32, optional, tag = 6)]
    ask: Option<u32>,
    #[prost(message, optional, tag = 7)]
    slot: Option<NamedValueRecord>,
    #[prost(uint64, tag = 8)]
    granted_at: u64,
    #[prost(uint64, optional, tag = 9)]
    started_at: Option<u64>,
    #[prost(uint32, optional, tag = 10)]
    pid: Option<u32>,
    #[prost(message, required, tag = 11)]
    event_cursors: EventCursorsRecord,
    #[prost(message, optional, tag = 12)]
    loss: Option<LossRecord>,
    #[prost(message, repeated, tag = 13)]
    named_resources: Vec<NamedValueRecord>,
    #[prost(uint32, repeated, tag = 14)]
    gpus: Vec<u32>,
    #[prost(message, optional, tag = 15)]
    timeout: Option<DurationRecord>,
    #[prost(bool, tag = 16)]
    is_requeued: bool,
    #[prost(message, optional, tag = 17)]
    warning: Option<LossRecord>,
    #[prost(message, optional, tag = 18)]
    stop_cause: Option<LossRecord>,
}

#[derive(Message)]
struct ContainerIdRecord {
    #[prost(uint64, tag = 1)]
    cluster_timestamp: u64,
    #[prost(uint32, tag = 2)]
    app_number: u32,
    #[prost(uint32, tag = 3)]
    attempt: u32,
    #[prost(uint64, tag = 4)]
    serial: u64,
}

#[derive(Message)]
struct EventCursorsRecord {
    #[prost(uint64, tag = 1)]
    granted: u64,
    #[prost(uint64, tag = 2)]
    started: u64,
    #[prost(uint64, tag = 3)]
    warned: u64,
    #[prost(uint64, tag = 4)]
    ended: u64,
}

#[derive(Message)]
struct NamedValueRecord {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(uint64, tag = 2)]
    number: u64,
}

#[derive(Message)]
struct DurationRecord {
    #[prost(uint64, tag = 1)]
    seconds: u64,
    #[prost(uint32, tag = 2)]
    nanos: u32,
}

/// A loss reason. A warning or a stop cause uses only the first fields.
#[derive(Message)]
struct LossRecord {
    /// An index into [`LossKind::ALL`].
    #[prost(uint32, tag = 1)]
    kind: u32,
    #[prost(string, tag = 2)]
    message: String,
    #[prost(uint64, tag = 3)]
    at: u64,
    #[prost(bool, tag = 4)]
    caused_by_app: bool,
    /// Set only if it differs from the container's node.
    #[prost(string, optional, tag = 5)]
    node: Option<String>,
    #[prost(sint32, optional, tag = 6)]
    exit_code: Option<i32>,
    #[prost(sint32, optional, tag = 7)]
    signal: Option<i32>,
    #[prost(uint64, optional, tag = 8)]
    peak_memory_bytes: Option<u64>,
    #[prost(string, optional, tag = 9)]
    stderr_tail: Option<String>,
    #[prost(uint64, optional, tag = 10)]
    output_bytes: Option<u64>,
    #[prost(message, optional, tag = 11)]
    artifacts: Option<ArtifactRecord>,
}

#[derive(Message)]
struct ArtifactRecord {
    #[prost(uint64, tag = 1)]
    stdout_written_bytes: u64,
    #[prost(uint64, tag = 2)]
    stdout_capped_bytes: u64,
    #[prost(uint64, tag = 3)]
    stdout_unstored_bytes: u64,
    #[prost(uint64, tag = 4)]
    stderr_written_bytes: u64,
    #[prost(uint64, tag = 5)]
    stderr_capped_bytes: u64,
    #[prost(uint64, tag = 6)]
    stderr_unstored_bytes: u64,
    #[prost(uint64, tag = 7)]
    log_file_count: u64,
    #[prost(uint64, tag = 8)]
    log_file_bytes: u64,
    #[prost(uint64, tag = 9)]
    output_file_count: u64,
    #[prost(uint64, tag = 10)]
    output_file_bytes: u64,
    #[prost(bool, tag = 11)]
    is_directory_replaced: bool,
    #[prost(string, optional, tag = 12)]
    log_error: Option<String>,
    #[prost(string, optional, tag = 13)]
    file_error: Option<String>,
}

impl From<Artifacts> for ArtifactRecord {
    fn from(artifacts: Artifacts) -> Self {
        let Artifacts { stdout, stderr, log_files, outputs, is_directory_replaced, log_error, file_error } = artifacts;
        Self {
            stdout_written_bytes: stdout.written_bytes,
            stdout_capped_bytes: stdout.capped_bytes,
            stdout_unstored_bytes: stdout.unstored_bytes,
            stderr_written_bytes: stderr.written_bytes,
            stderr_capped_bytes: stderr.capped_bytes,
            stderr_unstored_bytes: stderr.unstored_bytes,
            log_file_count: log_files.file_count,
            log_file_bytes: log_files.size_bytes,
            output_file_count: outputs.file_count,
            output_file_bytes: outputs.size_bytes,
            is_directory_replaced,
            log_error,
            file_error,
        }
    }
}

impl From<ArtifactRecord> for Artifacts {
    fn from(record: ArtifactRecord) -> Self {
        Self {
            stdout: StreamSummary {
                written_bytes: record.stdout_written_bytes,
                capped_bytes: record.stdout_capped_bytes,
                unstored_bytes: record.stdout_unstored_bytes,
            },
            stderr: StreamSummary {
                written_bytes: record.stderr_written_bytes,
                capped_bytes: record.stderr_capped_bytes,
                unstored_bytes: record.stderr_unstored_bytes,
            },
            log_files: FileTotals { file_count: record.log_file_count, size_bytes: record.log_file_bytes },
            outputs: FileTotals { file_count: record.output_file_count, size_bytes: record.output_file_bytes },
            is_directory_replaced: record.is_directory_replaced,
            log_error: record.log_error,
            file_error: record.file_error,
        }
    }
}

fn get_enum_code<T: PartialEq>(variants: &[T], value: T) -> u32 {
    variants.iter().position(|variant| *variant == value).expect("every value is listed") as u32
}

impl LossRecord {
    fn new(kind: LossKind, message: &str, at: Timestamp) -> Self {
        Self {
            kind: get_enum_code(&LossKind::ALL, kind),
            message: message.into(),
            at: at.as_millis(),
            ..Self::default()
        }
    }

    fn get_kind(&self) -> Option<LossKind> {
        LossKind::ALL.get(self.kind as usize).copied()
    }
}

pub fn encode_container_row(ContainerRow { container, timeout, stop_cause, event_cursors }: &ContainerRow) -> Vec<u8> {
    let Container {
        id,
        role: _,
        state,
        node,
        resources,
        ask,
        slot,
        is_requeued,
        warning,
        granted_at,
        started_at,
        pid,
        gpus,
        usage: _,
        stopping: _,
        loss_reason,
    } = container;
    let loss = loss_reason.as_ref().map(|reason| {
        let LossReason {
            kind,
            caused_by_app,
            message,
            node: loss_node,
            at,
            exit_code,
            signal,
            peak_memory_bytes,
            stderr_tail,
            output_bytes,
            artifacts,
        } = reason;
        LossRecord {
            caused_by_app: *caused_by_app,
            node: (loss_node != node).then(|| loss_node.as_str().into()),
            exit_code: *exit_code,
            signal: *signal,
            peak_memory_bytes: *peak_memory_bytes,
            stderr_tail: stderr_tail.clone(),
            output_bytes: *output_bytes,
            artifacts: artifacts.as_deref().cloned().map(Into::into),
            ..LossRecord::new(*kind, message, *at)
        }
    });
    let record = ContainerRecord {
        id: ContainerIdRecord {
            cluster_timestamp: id.get_app_id().cluster_timestamp,
            app_number: id.get_app_id().number,
            attempt: id.attempt.number,
            serial: id.serial,
        },
        state: get_enum_code(&STATES, *state),
        node: node.as_str().into(),
        milli_cpus: resources.cpus.0,
        memory_bytes: resources.memory.0,
        ask: *ask,
        slot: slot
            .as_ref()
            .map(|slot| NamedValueRecord { name: slot.group.as_str().into(), number: slot.index.into() }),
        granted_at: granted_at.as_millis(),
        started_at: started_at.map(Timestamp::as_millis),
        pid: *pid,
        event_cursors: EventCursorsRecord {
            granted: event_cursors.granted,
            started: event_cursors.started,
            warned: event_cursors.warned,
            ended: event_cursors.ended,
        },
        loss,
        named_resources: resources
            .iter_named()
            .map(|(name, number)| NamedValueRecord { name: name.as_str().into(), number })
            .collect(),
        gpus: gpus.clone(),
        timeout: timeout.map(|HumanDuration(duration)| DurationRecord {
            seconds: duration.as_secs(),
            nanos: duration.subsec_nanos(),
        }),
        is_requeued: *is_requeued,
        warning: warning.as_ref().map(|warning| LossRecord::new(warning.kind, &warning.message, warning.stop_at)),
        stop_cause: stop_cause.as_ref().map(|cause| LossRecord::new(cause.kind, &cause.message, Timestamp::default())),
    };
    record.encode_to_vec()
}

/// None if the bytes are damaged.
pub fn decode_container_row(bytes: Vec<u8>) -> Option<ContainerRow> {
    ContainerRecord::decode(&*bytes).ok().and_then(into_row)
}

/// Returns `None` if `field` is present and `decode_value` fails.
fn decode_optional_field<T, U>(field: Option<T>, decode_value: impl FnOnce(T) -> Option<U>) -> Option<Option<U>> {
    field.map_or(Some(None), |value| decode_value(value).map(Some))
}

fn into_row(record: ContainerRecord) -> Option<ContainerRow> {
    let ContainerIdRecord { cluster_timestamp, app_number, attempt, serial } = record.id;
    let EventCursorsRecord { granted, started, warned, ended } = record.event_cursors;
    let base_resources = Resources::new(Cpus(record.milli_cpus), Bytes(record.memory_bytes));
    let loss_reason = decode_optional_field(record.loss, |loss| {
        Some(LossReason {
            kind: loss.get_kind()?,
            caused_by_app: loss.caused_by_app,
            message: loss.message,
            node: loss.node.as_ref().unwrap_or(&record.node).parse().ok()?,
            at: Timestamp::from_millis(loss.at),
            exit_code: loss.exit_code,
            signal: loss.signal,
            peak_memory_bytes: loss.peak_memory_bytes,
            stderr_tail: loss.stderr_tail,
            output_bytes: loss.output_bytes,
            artifacts: loss.artifacts.map(|record| Box::new(record.into())),
        })
    })?;
    let container = Container {
        id: ContainerId { attempt: AppId { cluster_timestamp, number: app_number }.to_attempt_id(attempt), serial },
        role: if record.ask.is_some() { Role::Executor } else { Role::Am },
        state: *STATES.get(record.state as usize)?,
        node: record.node.parse().ok()?,
        resources: (record.named_resources.iter()).try_fold(base_resources, |resources, named_resource| {
            Some(resources.with_named(named_resource.name.parse().ok()?, named_resource.number))
        })?,
        ask: record.ask,
        slot: decode_optional_field(record.slot, |slot| {
            Some(Slot { group: slot.name.parse().ok()?, index: slot.number as u32 })
        })?,
        is_requeued: record.is_requeued,
        warning: decode_optional_field(record.warning, |loss| {
            Some(Warning { kind: loss.get_kind()?, message: loss.message, stop_at: Timestamp::from_millis(loss.at) })
        })?,
        granted_at: Timestamp::from_millis(record.granted_at),
        started_at: record.started_at.map(Timestamp::from_millis),
        pid: record.pid,
        gpus: record.gpus,
        usage: None,
        stopping: None,
        loss_reason,
    };
    let decode_duration = |DurationRecord { seconds, nanos }| {
        Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanos.into()))
    };
    Some(ContainerRow {
        container,
        timeout: decode_optional_field(record.timeout, decode_duration)?.map(HumanDuration),
        stop_cause: decode_optional_field(record.stop_cause, |loss| {
            Some(StopCause::new(loss.get_kind()?, loss.message))
        })?,
        event_cursors: EventCursors { granted, started, warned, ended },
    })
}

#[cfg(test)]
mod tests {
    use heddle_protocol::Name;

    use super::*;

    fn build_fully_populated_row() -> ContainerRow {
        let create_timestamp = Timestamp::from_millis;
        let reason = LossReason {
            exit_code: Some(-1),
            signal: Some(9),
            peak_memory_bytes: Some(0),
            stderr_tail: Some("é\0".into()),
            output_bytes: Some(12),
            ..LossReason::new(LossKind::Signaled, "lost", Name::from_static("b"), create_timestamp(8))
        };
        let container = Container {
            id: AppId { cluster_timestamp: 1_800_000_000_000, number: 7 }.to_attempt_id(2).to_container_id(3, 41),
            role: Role::Executor,
            state: ContainerState::Ended,
            node: Name::from_static("a"),
            resources: Resources::new(Cpus(500), Bytes::mib(1)).with_named(Name::from_static("gpu"), 2),
            ask: Some(0),
            slot: Some(Slot { group: Name::from_static("w"), index: 4 }),
            is_requeued: true,
            warning: Some(Warning { kind: LossKind::Preempted, message: "soon".into(), stop_at: create_timestamp(7) }),
            granted_at: create_timestamp(5),
            started_at: Some(create_timestamp(6)),
            pid: Some(99),
            gpus: vec![0, 3],
            usage: None,
            stopping: None,
            loss_reason: Some(reason),
        };
        ContainerRow {
            container,
            timeout: Some(HumanDuration(Duration::new(60, 1))),
            stop_cause: Some(StopCause::new(LossKind::Killed, "now")),
            event_cursors: EventCursors { granted: 1, started: 2, warned: 3, ended: 4 },
        }
    }

    const RELEASED_ENCODING_HEX: &str = "\
        0a120880a0f1c2b1341007180220a9808080806010031a016120f4032880804030003a050a017710044005480650635a0808\
        01100218032004621c080212046c6f7374180820012a01623001381240004a03c3a900500c6a070a03677075100272020003\
        7a04083c10018001018a010a08091204736f6f6e1807920107080812036e6f77";

    #[test]
    fn encoding_matches_the_released_format() {
        assert_eq!(hex::encode(encode_container_row(&build_fully_populated_row())), RELEASED_ENCODING_HEX);
        assert_eq!(
            decode_container_row(hex::decode(RELEASED_ENCODING_HEX).unwrap()).unwrap(),
            build_fully_populated_row()
        );
        let expected_kinds = "succeeded exited signaled out_of_memory timed_out launch_failed localization_failed released \
                     killed preempted expired node_lost node_drained";
        assert!(LossKind::ALL.map(|kind| kind.to_string()).join(" ").starts_with(expected_kinds));
    }

    #[test]
    fn artifacts_round_trip() {
        let mut row = build_fully_populated_row();
        row.container.loss_reason.as_mut().unwrap().artifacts = Some(Box::new(Artifacts {
            stdout: StreamSummary { written_bytes: 1, capped_bytes: 2, unstored_bytes: 3 },
            stderr: StreamSummary { written_bytes: 4, capped_bytes: 5, unstored_bytes: 6 },
            log_files: FileTotals { file_count: 7, size_bytes: 8 },
            outputs: FileTotals { file_count: 9, size_bytes: 10 },
            is_directory_replaced: true,
            log_error: Some("log".into()),
            file_error: Some("file".into()),
        }));
        assert_eq!(decode_container_row(encode_container_row(&row)).unwrap(), row);
    }

    #[test]
    fn am_container_round_trips_in_each_state() {
        for state in STATES {
            let mut row = build_fully_populated_row();
            let container = &mut row.container;
            (container.role, container.ask, container.state, container.slot) = (Role::Am, None, state, None);
            container.loss_reason.as_mut().unwrap().node = container.node.clone();
            assert_eq!(decode_container_row(encode_container_row(&row)).unwrap(), row);
        }
    }

    #[test]
    fn corrupt_record_returns_an_error_without_panicking() {
        assert!(decode_container_row(Vec::new()).is_none());
        let valid_bytes = encode_container_row(&build_fully_populated_row());
        let mutations = (0..valid_bytes.len()).flat_map(|index| (0..=u8::MAX).map(move |byte| (index, byte)));
        let rejected_mutations = mutations.filter(|(index, byte)| {
            let mut bytes = valid_bytes.clone();
            bytes[*index] = *byte;
            decode_container_row(bytes).is_none()
        });
        assert!(rejected_mutations.count() > valid_bytes.len());
    }
}
