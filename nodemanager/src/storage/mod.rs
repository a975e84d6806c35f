//! The node's directory on disk, for both the node manager and the supervisor.

pub mod disk_space;
pub mod file_tree;
pub mod log_segments;
pub mod paths;
pub mod removal;
pub mod retained_files;
pub mod writer_stream;
