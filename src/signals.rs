//! Termination signals, and the signals that `heddle run` forwards.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// The exit code that a shell reports for a process terminated by SIGPIPE.
pub const SIGPIPE_EXIT_CODE: u8 = 141;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TerminationSignal {
    Hangup = 1,
    Interrupt = 2,
    Quit = 3,
    Terminate = 15,
}

impl TerminationSignal {
    /// The exit code that a shell reports for a process terminated by this signal.
    pub fn to_exit_code(self) -> u8 {
        128 + self as u8
    }
}

/// Receives termination signals from its creation onwards.
pub struct TerminationSignals(Vec<(TerminationSignal, Signal)>);

/// True under `nohup`. Installing a SIGHUP handler would override that.
fn is_hangup_ignored() -> bool {
    // Parsing every field of this file, as `procfs` does, would delay every launch.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (TerminationSignal::Hangup as u8 - 1) & 1 == 1)
}

impl TerminationSignals {
    fn install_handlers_for(kinds: impl IntoIterator<Item = TerminationSignal>) -> io::Result<Self> {
        let install_handler = |kind| signal(SignalKind::from_raw(kind as i32)).map(|signal| (kind, signal));
        kinds.into_iter().map(install_handler).collect::<io::Result<_>>().map(Self)
    }

    pub fn install_handlers() -> io::Result<Self> {
        Self::install_handlers_for([TerminationSignal::Interrupt, TerminationSignal::Terminate])
    }

    /// Also SIGQUIT, and SIGHUP unless that is ignored.
    pub fn install_handlers_with_hangup() -> io::Result<Self> {
        let hangup = (!is_hangup_ignored()).then_some(TerminationSignal::Hangup);
        Self::install_handlers_for(
            [TerminationSignal::Interrupt, TerminationSignal::Terminate, TerminationSignal::Quit]
                .into_iter()
                .chain(hangup),
        )
    }

    pub async fn wait_for_signal(&mut self) -> TerminationSignal {
        std::future::poll_fn(|context| {
            let received_kind =
                self.0.iter_mut().find_map(|(kind, signal)| signal.poll_recv(context).is_ready().then_some(*kind));
            received_kind.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
    }

    /// Skips SIGHUP, because a closing terminal sends it twice.
    pub async fn wait_for_non_hangup_signal(&mut self) -> TerminationSignal {
        loop {
            match self.wait_for_signal().await {
                TerminationSignal::Hangup => {}
                kind => return kind,
            }
        }
    }
}

pub struct ForwardedSignals([Signal; 2]);

impl ForwardedSignals {
    pub fn install_handlers() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::user_defined1())?, signal(SignalKind::user_defined2())?]))
    }

    pub async fn wait_for_signal(&mut self) -> heddle_protocol::Signal {
        let [usr1, usr2] = &mut self.0;
        tokio::select! {
            _ = usr1.recv() => heddle_protocol::Signal::Usr1,
            _ = usr2.recv() => heddle_protocol::Signal::Usr2,
        }
    }
}

/// Makes a write past `ulimit -f` fail as it would on a full disk, rather than end the process.
pub fn ignore_sigxfsz() -> io::Result<()> {
    signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw())).map(drop)
}
