//! The commands that the supervisor passes to one container's task.

use heddle_protocol::{LogStream, StdinQuery, StopCause, Warning, node_stream::SignalCommand};

pub enum ContainerCommand {
    Stop(StopCause),
    /// The container filled the disk: kill it immediately and delete its files.
    StopForDisk(StopCause),
    Signal(SignalCommand),
    Warn(Warning),
    WatchOutput,
    FollowerProgress(LogStream, u64),
    Input(StdinQuery, bytes::Bytes),
}
