//! The space in the cache that a download has been granted by its supervisor.

use std::io::{self, Read};

use super::messages::FetchMessage;

pub struct Reservation {
    granted_bytes: u64,
    /// The size of the cache.
    pub max_bytes: u64,
}

impl Reservation {
    pub fn from_supervisor(max_bytes: u64) -> Self {
        Self { granted_bytes: 0, max_bytes }
    }

    #[cfg(test)]
    pub fn with_full_grant(max_bytes: u64) -> Self {
        Self { granted_bytes: max_bytes, max_bytes }
    }

    /// Returns once a total of `byte_count` is granted. If the cache has no space, the supervisor kills this process.
    pub fn reserve_bytes(&mut self, byte_count: u64) -> io::Result<()> {
        let byte_count = byte_count.min(self.max_bytes);
        if byte_count > self.granted_bytes {
            FetchMessage::Reserve(byte_count).write_to_stdout()?;
            let mut response_bytes = [0; 8];
            io::stdin().read_exact(&mut response_bytes)?;
            self.granted_bytes = u64::from_be_bytes(response_bytes);
        }
        Ok(())
    }
}
