//! Whether this host's RDMA ports can be used, and whether they reach each node.

use futures::{StreamExt, stream};
use rustix::process::{Resource, getrlimit};
use shardwell::{Admin, Transport, format_size};
use shardwell_transport::rdma::{Nics, Rails, Remote, Survey};

use super::finding::{Finding, State, amiss, fine};

const NODES_AT_ONCE: usize = 64;
const CHECK_FABRIC: &str = "Check that the network carries RDMA, and that both hosts agree on GID index, partition and MTU. \
    If it does not, set SHARDWELL_RDMA_DEVICES=none.";

/// What probing the nodes has shown.
#[derive(Default)]
pub(super) struct Paths {
    pub findings: Vec<Finding>,
    /// Whether some node serves RDMA, and none was reached by it.
    all_fail: bool,
}

/// TCP makes up for missing RDMA, unless the transport rules it out.
fn without_rdma(transport: Transport, otherwise: State) -> State {
    if transport == Transport::Rdma { State::Failed } else { otherwise }
}

pub(super) fn devices(nics: &Nics, transport: Transport, paths: &Paths) -> Finding {
    if nics.usable.is_empty() {
        let (state, remedy) = match &nics.problems[..] {
            _ if !shardwell::HAS_RDMA => (
                State::Absent,
                "Install pkg-config, libibverbs-dev, librdmacm-dev and libclang-dev, and build again.",
            ),
            [] => (State::Absent, "Other hosts are reached over TCP. If there is a card, load its driver."),
            _ => (
                State::Warning,
                "Other hosts are reached over TCP. RDMA needs an InfiniBand or RoCE port that `rdma link` shows as \
                 active, libibverbs with its providers, and in a container /dev/infiniband.",
            ),
        };
        return amiss("RDMA", without_rdma(transport, state), nics.why_none(), remedy);
    }
    let mut detail = Vec::from_iter(nics.usable.iter().map(ToString::to_string)).join(", ");
    if paths.all_fail {
        detail += ", by which no node can be reached";
    }
    if !nics.problems.is_empty() {
        detail += &format!("; left out: {}", nics.problems.join("; "));
    }
    match paths.all_fail {
        true => amiss("RDMA", without_rdma(transport, State::Warning), detail, CHECK_FABRIC),
        false => fine("RDMA", detail),
    }
}

pub(super) fn variables(nics: &Nics) -> impl Iterator<Item = Finding> {
    let remedy = "Correct or unset them. docs/rdma.md lists the variables that count.";
    (!nics.warnings.is_empty())
        .then(|| amiss("RDMA variables", State::Warning, nics.warnings.join("; "), remedy))
        .into_iter()
}

pub(super) fn locked_memory(nics: &Nics) -> Finding {
    match getrlimit(Resource::Memlock).current {
        None => fine("memlock", "unlimited".into()),
        Some(_) if has_ipc_lock() => fine("memlock", "unlimited, by the capability IPC_LOCK".into()),
        Some(bytes) if nics.usable.is_empty() => {
            fine("memlock", format!("{}, which only matters for RDMA", format_size(bytes)))
        }
        Some(bytes) => amiss(
            "memlock",
            State::Warning,
            format_args!("{}; RDMA is slower for memory beyond that", format_size(bytes)),
            "Lift it: ulimit -l unlimited, LimitMEMLOCK=infinity, or --ulimit memlock=-1 for a container. A pod \
             needs the capability IPC_LOCK, and must start as root to get it.",
        ),
    }
}

/// The kernel heeds the capability only in the host's own user namespace, which maps every user to itself.
fn has_ipc_lock() -> bool {
    const IPC_LOCK: u64 = 1 << 14;
    let read = |name| std::fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
    let effective = read("status")
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    effective.is_some_and(|set| set & IPC_LOCK != 0)
        && read("uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}

pub(super) async fn paths(admin: &Admin, nics: &Nics, transport: Transport) -> Paths {
    let remotes = match admin.rdma_remotes().await {
        Ok(remotes) => remotes,
        Err(error) => {
            let finding = amiss("RDMA to the nodes", State::Failed, error, "Run the command again.");
            return Paths { findings: vec![finding], all_fail: false };
        }
    };
    let probed: Vec<_> = stream::iter(&remotes)
        .map(|remote| path(nics, remote, transport))
        .buffered(NODES_AT_ONCE)
        .collect()
        .await;
    let all_fail = remotes.iter().any(|remote| remote.nics > 0) && probed.iter().all(|(_, works)| !works);
    Paths { findings: probed.into_iter().map(|(finding, _)| finding).collect(), all_fail }
}

/// Also says whether any rail works.
async fn path(nics: &Nics, remote: &Remote, transport: Transport) -> (Finding, bool) {
    let check = format!("RDMA to node {}", remote.address);
    if remote.nics == 0 {
        let remedy = "Its bytes go over TCP. Run `shardwell doctor` on its host to see why.";
        return (amiss(&check, without_rdma(transport, State::Absent), "it has no RDMA port", remedy), false);
    }
    let Survey { rails, unpaired: (ours, theirs), failure } = match Rails::survey(nics, remote).await {
        Ok(survey) => survey,
        Err(error) => return (amiss(&check, State::Failed, error, "Check this host's limits."), false),
    };
    let failure = failure.unwrap_or_else(|| "between InfiniBand and RoCE".into());
    if rails.is_empty() {
        let detail = format!("no path works; it failed {failure}");
        return (amiss(&check, without_rdma(transport, State::Warning), detail, CHECK_FABRIC), false);
    }
    let mut detail =
        Vec::from_iter(rails.iter().map(|(ours, theirs)| format!("{ours} to {theirs}"))).join(", ");
    if !theirs.is_empty() {
        detail += &format!("; nothing here reaches its {}", theirs.join(", "));
    }
    if ours.is_empty() {
        return (fine(&check, detail), true);
    }
    detail += &format!("; it cannot be reached from {}; a path failed {failure}", ours.join(", "));
    let remedy =
        "The other ports carry the bytes. Check those links, or leave them out with SHARDWELL_RDMA_DEVICES.";
    (amiss(&check, State::Warning, detail, remedy), true)
}
