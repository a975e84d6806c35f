//! The first release's stored state and messages load with the same meaning. `tests/released` has the fixtures.

use heddle_nodemanager::supervisor_protocol::{SupervisorCommand, SupervisorEvent};
use heddle_protocol::node_stream::{FromNode, ToNode};

use crate::harness::*;

const FRAMES: &str = include_str!("../released/format-1/frames.txt");

/// Each frame of this kind as it was released, as this version reads it, and as this version writes it again.
fn decode_frames<T: serde::Serialize + serde::de::DeserializeOwned>(kind: &str) -> Vec<(Value, T, Value)> {
    let frames = FRAMES.lines().filter_map(|line| line.strip_prefix(kind)?.strip_prefix(' '));
    let decode_frame = |frame: &str| {
        let (released, message): (Value, T) =
            (serde_json::from_str(frame).unwrap(), serde_json::from_str(frame).unwrap());
        let encoded = json!(message);
        assert_extends(&encoded, &released, kind);
        (released, message, encoded)
    };
    frames.map(decode_frame).collect()
}

#[test]
fn every_released_frame_decodes_and_loses_nothing() {
    let (from_node, to_node) = (decode_frames::<FromNode>("from_node"), decode_frames::<ToNode>("to_node"));
    let (commands, events) = (decode_frames::<SupervisorCommand>("order"), decode_frames::<SupervisorEvent>("notice"));
    assert_eq!([from_node.len(), to_node.len(), commands.len(), events.len()], [7, 10, 9, 4]);

    // A released node refuses an unknown key in a launch.
    to_node.iter().for_each(|(released, _, encoded)| assert_eq!(encoded, released));
    let FromNode::Registration(registration) = &from_node[0].1 else { panic!("the first frame is not a registration") };
    assert!(registration.node_info.version == "0.1.0" && registration.node_info.capabilities.is_empty());
    let SupervisorEvent::Snapshot(snapshot) = &events[0].1 else { panic!("the first event is not a snapshot") };
    assert!(snapshot.capabilities.is_empty() && !snapshot.is_incomplete);
}

#[tokio::test]
async fn a_released_sqlite_cluster_loads_completely() {
    Cluster::unpack_released_state("sqlite").await.check_released_state("").await;
}
