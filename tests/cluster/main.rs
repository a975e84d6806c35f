//! Black-box tests of the binary, with real processes, sockets and databases.

mod am_failure;
mod am_protocol;
mod command_line;
mod driver;
mod files;
mod hadoop;
mod harness;
mod limits;
mod logs;
mod manual;
mod node_restart;
mod operations;
mod pages;
mod placement;
mod processes;
mod rm_restart;
mod security;
mod sharing;
mod store;
mod store_contract;
mod upkeep;
