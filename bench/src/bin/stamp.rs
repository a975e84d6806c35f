//! Writes the time of its first instruction to the file that it is given.

use std::{io, time::SystemTime};

fn main() -> io::Result<()> {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_err(io::Error::other)?;
    std::fs::write(std::env::args_os().nth(1).ok_or(io::ErrorKind::InvalidInput)?, now.as_nanos().to_string())
}
