//! The operating system's accounts, hardware and processes.

pub mod accounts;
pub mod c_strings;
pub mod machine;
pub mod processes;
