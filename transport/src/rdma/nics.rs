use std::{collections::BTreeSet, path::Path, sync::Arc};

use parking_lot::Mutex;

use super::{
    IS_BUILT_IN, MAX_NICS, Nic,
    discovery::{find, lacks_partition},
    prober::Prober,
    settings::Settings,
};

/// The NICs that a client or a node uses.
#[derive(Debug, Default)]
pub struct Nics {
    pub usable: Vec<Nic>,
    /// Why others that were named, or that this host has, are left out.
    pub problems: Vec<String>,
    /// Variables that do not have the effect that they ask for. Each has been logged.
    pub warnings: Vec<String>,
    pub(super) prober: Prober,
}

impl Nics {
    /// `choice` is empty or `auto` for all, `none`, or a list of `DEVICE[:PORT[:GID_INDEX]]`. An error is in the
    /// settings, and not in the host.
    pub fn open(choice: &str) -> Result<Self, String> {
        let (settings, mut warnings) = Settings::from_environment()?;
        if choice.trim().eq_ignore_ascii_case("none") {
            return Ok(Self::default());
        }
        let (root, settings) = (Path::new("/sys/class/infiniband"), Arc::new(settings));
        let (ports, mut problems) = find(root, choice, &settings.ports, &mut warnings)?;
        let (mut usable, partition) = (Vec::new(), settings.path.pkey_index);
        for port in ports.into_iter().take(MAX_NICS) {
            let opened = match partition.variable.is_some() && lacks_partition(root, &port, partition.value) {
                true => Err(format!("{}:{} has no partition at index {partition}", port.name, port.port)),
                false => Nic::open(port, settings.clone()),
            };
            match opened {
                Ok(nic) => usable.push(nic),
                Err(problem) => {
                    let is_for_partition =
                        partition.variable.is_some_and(|variable| problem.contains(variable));
                    warnings.extend(is_for_partition.then(|| problem.clone()));
                    problems.push(problem);
                }
            }
        }
        warnings.iter().for_each(|warning| warn_once(warning));
        Ok(Self { usable, problems, warnings, prober: Prober::default() })
    }

    /// For a message, when there is none.
    pub fn why_none(&self) -> String {
        match &self.problems[..] {
            _ if !IS_BUILT_IN => "this build was made without the verbs headers".into(),
            [] => "this host has no RDMA device, or none was chosen".into(),
            problems => problems.join("; "),
        }
    }
}

/// A process opens its NICs for each client and each node.
fn warn_once(warning: &str) {
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if WARNED.lock().insert(warning.into()) {
        tracing::warn!("{warning}");
    }
}
