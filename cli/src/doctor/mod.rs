//! `shardwell doctor`: what this host can do, and what to change where it cannot.

mod finding;
mod rdma;
mod sharing;

use anyhow::ensure;
use futures::{StreamExt, stream};
use rustix::process::{Resource, getrlimit};
use shardwell::{Admin, Transport, format_size, monitor::NEWEST_VERSION, parse_addresses};
use shardwell_transport::{host, net, rdma::Nics};

use self::finding::{Finding, State, amiss, fine};
use crate::{
    arguments::Doctor,
    show::{escaped, print},
};

/// A client keeps up to nine connections to each node, for each call that runs at once.
const ENOUGH_FILES: u64 = 8192;
const DIALS_AT_ONCE: usize = 64;

pub async fn doctor(arguments: &Doctor) -> anyhow::Result<()> {
    let nics = Nics::open(arguments.paths.rdma_devices.as_deref().unwrap_or_default())
        .map_err(anyhow::Error::msg)?;
    let (admin, transport) = (arguments.leader.admin()?, arguments.paths.transport.unwrap_or_default());
    let of_cluster = cluster(&admin, parse_addresses(&arguments.leader.cluster.masters)?).await;
    let has_leader = of_cluster.first().is_some_and(|finding| finding.state != State::Failed);
    let paths = match has_leader && transport != Transport::Tcp && !nics.usable.is_empty() {
        true => rdma::paths(&admin, &nics, transport).await,
        false => rdma::Paths::default(),
    };

    let mut findings = vec![cuda(), nccl(), rdma::devices(&nics, transport, &paths)];
    findings.extend(rdma::variables(&nics).chain([rdma::locked_memory(&nics), open_files()]));
    findings.extend(
        host::available_memory().map(|bytes| fine("memory", format!("{} available", format_size(bytes)))),
    );
    findings.extend(of_cluster.into_iter().chain(paths.findings));
    if has_leader {
        findings.extend(sharing::nodes(&admin, transport, !nics.usable.is_empty()).await);
    }

    let lines = findings.iter().map(|Finding { check, state, detail, remedy }| {
        let state = ["ok", "absent", "warning", "FAILED"][*state as usize];
        let remedy = remedy.map(|remedy| format!("{:9}{remedy}\n", "")).unwrap_or_default();
        format!("{state:9}{}: {}\n{remedy}", escaped(check), escaped(detail))
    });
    print(arguments.json, &findings, lines.collect())?;
    let failures = findings.iter().filter(|finding| finding.state == State::Failed).count();
    ensure!(failures == 0, "{failures} of {} checks failed", findings.len());
    Ok(())
}

fn cuda() -> Finding {
    match host::gpus() {
        Some(Ok((version, names))) => {
            fine("CUDA", format!("{}.{} with {}", version / 1000, version % 1000 / 10, names.join(", ")))
        }
        Some(Err(error)) => amiss(
            "CUDA",
            State::Warning,
            error,
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES. The driver must support CUDA 11.8 or later.",
        ),
        None => amiss(
            "CUDA",
            State::Absent,
            "libcuda.so.1 cannot be loaded",
            "For GPU buffers, install NVIDIA's driver; give a container its GPUs with --gpus.",
        ),
    }
}

fn nccl() -> Finding {
    match host::nccl_version() {
        Ok(code) => fine("NCCL", format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)),
        Err(error) => amiss(
            "NCCL",
            State::Absent,
            error,
            "Only the window pool needs it: pip install nvidia-nccl-cu12 has the library.",
        ),
    }
}

fn open_files() -> Finding {
    match getrlimit(Resource::Nofile).current {
        Some(count @ ..ENOUGH_FILES) => amiss(
            "open files",
            State::Warning,
            format_args!("at most {count}"),
            "For a client of many nodes, raise it: ulimit -n 65536.",
        ),
        limit => fine("open files", limit.map_or("unlimited".into(), |count| format!("at most {count}"))),
    }
}

async fn cluster(admin: &Admin, mut masters: Vec<String>) -> Vec<Finding> {
    let status = admin.status().await;
    let mut findings = vec![match &status {
        Ok(status) if status.nodes.is_empty() => amiss(
            "cluster",
            State::Warning,
            "it has no nodes",
            "Start one with `shardwell node`, or lend memory when connecting.",
        ),
        Ok(status) => fine("cluster", format!("led by {}", status.leader)),
        Err(error @ shardwell::Error::AccessDenied(_)) => amiss("cluster", State::Failed, error, SAME_ACCESS),
        Err(error) => amiss(
            "cluster",
            State::Failed,
            error,
            "Set --masters or SHARDWELL_MASTERS, and start a majority of them. `shardwell up` runs a local cluster.",
        ),
    }];
    if status.is_ok()
        && let Ok(version) = admin.cluster_version().await
    {
        findings.push(match version {
            NEWEST_VERSION.. => fine("cluster version", version.to_string()),
            _ => amiss(
                "cluster version",
                State::Warning,
                format_args!("{version}, and this release has {NEWEST_VERSION}"),
                "It rises once every master runs this release and can be reached.",
            ),
        });
    }
    masters.extend(status.iter().flat_map(|status| &status.masters).map(|master| master.address.clone()));
    masters.sort();
    masters.dedup();
    let nodes = status.iter().flat_map(|status| &status.nodes).map(|node| (node.address.clone(), false));
    let members = stream::iter(masters.into_iter().map(|address| (address, true)).chain(nodes));
    findings.extend(
        members
            .map(|(address, is_master)| reach(admin, address, is_master))
            .buffered(DIALS_AT_ONCE)
            .collect::<Vec<_>>()
            .await,
    );
    findings
}

const SAME_ACCESS: &str = "Give this host the cluster's token and TLS settings.";

async fn reach(admin: &Admin, address: String, is_master: bool) -> Finding {
    let check = format!("{} {address}", if is_master { "master" } else { "node" });
    match admin.reach(&address, is_master).await {
        Ok((time, version)) => fine(
            &check,
            format!("connected in {:.1} ms, with protocol version {version}", time.as_secs_f64() * 1e3),
        ),
        Err(error) if net::is_denied(&error) => amiss(&check, State::Failed, error, SAME_ACCESS),
        Err(error) => amiss(
            &check,
            State::Failed,
            error,
            "Check that it runs, that no firewall is in the way, and that its --listen or --advertise can be reached from here.",
        ),
    }
}
