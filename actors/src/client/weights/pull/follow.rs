//! Opens the version that a reader asks for, and follows a trainer that goes back to an earlier step.

use std::time::Duration;

use shardwell_store::{
    Ticket,
    models::{self, Change, State, Summary, Which},
};

use crate::{
    Error, Result,
    client::{lifetime::ClientCore, weights::versions},
    deadline::deadline_after,
};

/// Has `holder` keep the version. If there is none yet, this waits for at most `wait`.
pub(super) async fn open(
    client: &ClientCore,
    model: &str,
    which: Which,
    wait: Duration,
    holder: Ticket,
) -> Result<Summary> {
    let (deadline, mut wanted) = (deadline_after(wait), which);
    loop {
        let qualified = client.connection.catalog.namespace().add_to_model(model);
        let open = Change::Open { model: qualified, which: wanted, holder };
        if let Some(summary) = versions::change(client, open).await? {
            client.opened_steps().note(&summary);
            return Ok(summary);
        }
        let call = client.begin(0)?;
        let (_, mut known) = call.catalog.versions(Some(model), None, call.deadline).await?;
        let mut ready = find(client, &known, which);
        if ready.is_none() && !wait.is_zero() {
            let look = |summaries| {
                known = summaries;
                find(client, &known, which)
            };
            ready = versions::watch(client, model, deadline, look).await?;
        }
        wanted = ready.ok_or_else(|| missing(model, which, &known))?;
    }
}

/// What to open, if anything will do.
fn find(client: &ClientCore, versions: &[Summary], which: Which) -> Option<Which> {
    let choose = |which| {
        let id = models::choose(versions.iter().map(|known| (known.id, &known.terms, &known.state)), which)?;
        versions.iter().find(|known| known.id == id)
    };
    match (choose(which), which) {
        (Some(_), _) => Some(which),
        (None, Which::After(step)) => choose(Which::Latest)
            .filter(|latest| client.opened_steps().has_replaced(latest, step))
            .map(|latest| Which::Step(latest.terms.step)),
        (None, _) => None,
    }
}

fn missing(model: &str, which: Which, versions: &[Summary]) -> Error {
    let is_wanted = |step: &u64| match which {
        Which::Step(wanted) => *step == wanted,
        Which::After(known) => *step > known,
        _ => true,
    };
    let lost = versions.iter().filter(|known| matches!(known.state, State::Lost { .. }));
    match (lost.map(|known| known.terms.step).rfind(is_wanted), which) {
        (Some(step), _) => {
            Error::Incomplete(format!("step {step} of model {model:?} has lost shards with their node"))
        }
        (None, Which::Step(step)) => Error::NoVersion(format!("model {model:?} has no step {step}")),
        (None, Which::After(step)) => Error::NoVersion(format!("model {model:?} has no step after {step}")),
        (None, _) => Error::NoVersion(format!("model {model:?} has no version")),
    }
}
