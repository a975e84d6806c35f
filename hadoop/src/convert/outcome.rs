//! How an app ended, in YARN's terms.
//!
//! On YARN, an app whose AM unregisters is FINISHED, whatever final status the AM gives. Heddle's state cannot hold
//! both, so a final status other than SUCCEEDED is recorded at the start of the diagnostics.

use heddle_protocol::{App, AppState, Outcome};

pub const ACCEPTED: i32 = 4;
pub const RUNNING: i32 = 5;
pub const FINISHED: i32 = 6;
pub const FAILED: i32 = 7;
pub const KILLED: i32 = 8;

/// The discriminants are Hadoop's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FinalStatus {
    Undefined,
    Succeeded,
    Failed,
    Killed,
    /// For an app with several jobs, which have their own results.
    Ended,
}

impl FinalStatus {
    pub const NAMES: [&str; 5] = ["UNDEFINED", "SUCCEEDED", "FAILED", "KILLED", "ENDED"];
    const ALL: [Self; 5] = [Self::Undefined, Self::Succeeded, Self::Failed, Self::Killed, Self::Ended];

    pub fn from_number(number: i32) -> Self {
        Self::ALL.into_iter().find(|status| *status as i32 == number).unwrap_or(Self::Undefined)
    }

    fn format_prefix(self) -> String {
        format!("its AM finished with the final status {}", Self::NAMES[self as usize])
    }

    pub fn to_outcome(self, am_diagnostics: &str) -> Outcome {
        let state = match self {
            Self::Undefined | Self::Succeeded | Self::Ended => AppState::Succeeded,
            Self::Failed => AppState::Failed,
            Self::Killed => AppState::Killed,
        };
        let diagnostics = match (self, am_diagnostics) {
            (Self::Succeeded, _) => am_diagnostics.into(),
            (_, "") => self.format_prefix(),
            _ => format!("{}: {am_diagnostics}", self.format_prefix()),
        };
        Outcome { state, diagnostics }
    }
}

pub struct YarnStatus<'a> {
    pub state: i32,
    pub final_status: FinalStatus,
    pub attempt_state: i32,
    /// Without the prefix that records the final status.
    pub diagnostics: &'a str,
}

impl<'a> YarnStatus<'a> {
    pub const ATTEMPT_FAILED: i32 = 7;
    const ATTEMPT_FINISHED: i32 = 10;

    pub fn from_app(app: &'a App) -> Self {
        let declared_status = FinalStatus::ALL.into_iter().filter(|_| app.state.has_ended()).find_map(|final_status| {
            let suffix = app.diagnostics.strip_prefix(&final_status.format_prefix())?;
            let diagnostics = suffix.strip_prefix(": ").unwrap_or(suffix);
            Some(Self { state: FINISHED, final_status, attempt_state: Self::ATTEMPT_FINISHED, diagnostics })
        });
        let (state, final_status, attempt_state) = match app.state {
            AppState::Pending => (ACCEPTED, FinalStatus::Undefined, 3),
            AppState::Running => (RUNNING, FinalStatus::Undefined, 8),
            AppState::Succeeded => (FINISHED, FinalStatus::Succeeded, Self::ATTEMPT_FINISHED),
            AppState::Failed => (FAILED, FinalStatus::Failed, Self::ATTEMPT_FAILED),
            AppState::Killed => (KILLED, FinalStatus::Killed, 11),
        };
        declared_status.unwrap_or(Self { state, final_status, attempt_state, diagnostics: &app.diagnostics })
    }
}

/// The states that YARN's clients can see for an app in this state.
pub fn get_possible_states(state: AppState) -> &'static [i32] {
    match state {
        AppState::Pending => &[ACCEPTED],
        AppState::Running => &[RUNNING],
        AppState::Succeeded => &[FINISHED],
        AppState::Failed => &[FAILED, FINISHED],
        AppState::Killed => &[KILLED, FINISHED],
    }
}
