use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    Ok,
    /// Something optional is not there.
    Absent,
    Warning,
    Failed,
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub check: String,
    pub state: State,
    pub detail: String,
    pub remedy: Option<&'static str>,
}

pub(super) fn fine(check: &str, detail: String) -> Finding {
    Finding { check: check.into(), state: State::Ok, detail, remedy: None }
}

pub(super) fn amiss(check: &str, state: State, detail: impl ToString, remedy: &'static str) -> Finding {
    Finding { check: check.into(), state, detail: detail.to_string(), remedy: Some(remedy) }
}
