//! Finds the ports that can carry RDMA, and the address of each, from sysfs.

use std::{
    fmt, fs,
    net::Ipv6Addr,
    path::{Path, PathBuf},
    sync::Arc,
};

use shardwell_store::size::parse_size;

use super::{port::Port, verbs::Device};
use crate::pages::{HUGE_PAGE, PAGE};

const MAX_NICS: usize = 64;
/// Memory is registered in pieces of this size, each when it is first needed.
const REGION_BYTES: u64 = 1 << 30;

/// One port of an open device.
#[derive(Debug)]
pub struct Nic {
    pub(super) device: Arc<Device>,
    pub(super) region_bytes: u64,
    pub(super) traffic_class: u8,
    pub(super) gpu_direct: bool,
    found: Port,
}

impl std::ops::Deref for Nic {
    type Target = Port;

    fn deref(&self) -> &Port {
        &self.found
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.found.fmt(f)
    }
}

/// The NICs that a client or a node uses.
#[derive(Debug, Default)]
pub struct Nics {
    pub usable: Vec<Nic>,
    /// Why others that were named, or that this host has, are left out.
    pub problems: Vec<String>,
}

impl Nics {
    /// `choice` is empty or `auto` for all, `none`, or a list of `DEVICE[:PORT[:GID_INDEX]]`. An error is in the
    /// settings, and not in the host.
    pub fn open(choice: &str) -> Result<Self, String> {
        let setting = |name: &str| std::env::var(name).ok().filter(|text| !text.trim().is_empty());
        let region = setting("SHARDWELL_RDMA_REGION").map_or(Ok(REGION_BYTES), |text| parse_size(&text));
        let region = region
            .ok()
            .filter(|bytes| *bytes >= HUGE_PAGE)
            .ok_or("SHARDWELL_RDMA_REGION is a size from 2MiB up")?;
        let class = setting("SHARDWELL_RDMA_TRAFFIC_CLASS").map_or(Ok(0), |text| text.trim().parse());
        let traffic_class = class.map_err(|_| "SHARDWELL_RDMA_TRAFFIC_CLASS is a number from 0 to 255")?;
        let gpu_direct =
            match setting("SHARDWELL_GPUDIRECT").map(|text| text.trim().to_ascii_lowercase()).as_deref() {
                None | Some("auto") => true,
                Some("off") => false,
                Some(_) => return Err("SHARDWELL_GPUDIRECT is auto or off".into()),
            };

        let (ports, mut problems) = find(Path::new("/sys/class/infiniband"), choice)?;
        let open = |found: Port| {
            let device = Device::open(&found.name)
                .map_err(|error| problems.push(format!("{}: {error}", found.name)))
                .ok()?;
            let region_bytes = (region.min(device.max_region()) / PAGE * PAGE).max(PAGE);
            Some(Nic { device, region_bytes, traffic_class, gpu_direct, found })
        };
        Ok(Self { usable: ports.into_iter().filter_map(open).take(MAX_NICS).collect(), problems })
    }

    /// For a message, when there is none.
    pub fn why_none(&self) -> String {
        match &self.problems[..] {
            _ if !super::IS_BUILT_IN => "this build was made without the verbs headers".into(),
            [] => "this host has no RDMA device, or none was chosen".into(),
            problems => problems.join("; "),
        }
    }
}

fn text(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// The names in a directory that parse, in order.
fn entries<T: std::str::FromStr + Ord>(directory: &Path) -> Vec<T> {
    let names = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut parsed: Vec<_> = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    parsed.sort();
    parsed
}

fn find(root: &Path, choice: &str) -> Result<(Vec<Port>, Vec<String>), String> {
    let (present, choice) = (entries::<String>(root), choice.trim().to_ascii_lowercase());
    let wishes: Vec<&str> = match &*choice {
        "none" => Vec::new(),
        "" | "auto" => present.iter().map(String::as_str).collect(),
        list => list.split(',').map(str::trim).filter(|wish| !wish.is_empty()).collect(),
    };
    let (mut ports, mut problems) = (Vec::new(), Vec::new());
    for wish in wishes {
        let mut fields = wish.split(':').map(str::trim);
        let name = fields.next().unwrap_or_default();
        let numbers: Option<Vec<u8>> = fields.map(|number| number.parse().ok()).collect();
        let numbers = numbers.filter(|numbers| numbers.len() <= 2);
        let numbers =
            numbers.ok_or_else(|| format!("{wish:?} is not an RDMA device, like mlx5_0 or mlx5_0:1:3"))?;
        let Some(name) = present.iter().find(|known| known.eq_ignore_ascii_case(name)) else {
            problems.push(format!("there is no RDMA device {name:?}"));
            continue;
        };
        for port in
            numbers.first().map_or_else(|| entries(&root.join(name).join("ports")), |port| vec![*port])
        {
            match describe(root, name, port, numbers.get(1).copied()) {
                Ok(port) if ports.contains(&port) => {}
                Ok(port) => ports.push(port),
                Err(cause) => problems.push(format!("{name}:{port} {cause}")),
            }
        }
    }
    Ok((ports, problems))
}

fn describe(root: &Path, name: &str, port: u8, gid_index: Option<u8>) -> Result<Port, &'static str> {
    let folder = root.join(format!("{name}/ports/{port}"));
    if !text(folder.join("state")).contains("ACTIVE") {
        return Err("has no active link");
    }
    let is_ethernet = text(folder.join("link_layer")) == "Ethernet";
    let candidate = |index: u8| {
        let gid = text(folder.join(format!("gids/{index}"))).parse::<Ipv6Addr>().ok();
        // An unused entry has at most a subnet's prefix.
        let gid = gid.filter(|gid| gid.octets()[8..] != [0; 8])?;
        let routable = text(folder.join(format!("gid_attrs/types/{index}"))).contains("v2");
        let flaws = (!routable, gid.to_ipv4_mapped().is_none(), gid.is_unicast_link_local());
        Some((is_ethernet.then_some(flaws), index, gid.octets()))
    };
    let indices = gid_index.map_or_else(|| entries(&folder.join("gids")), |index| vec![index]);
    let (_, gid_index, gid) = indices.into_iter().filter_map(candidate).min().ok_or("has no such GID")?;
    let numa_node = text(root.join(name).join("device/numa_node")).parse().ok();
    Ok(Port { name: name.into(), port, gid_index, gid, is_ethernet, numa_node })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn active_ports_are_found_with_their_best_address_however_they_are_typed() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: &str| {
            fs::create_dir_all(root.path().join(&path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), format!("{text}\n")).unwrap();
        };
        let (local, four) =
            ("fe80:0000:0000:0000:0001:0002:0003:0004", "0000:0000:0000:0000:0000:ffff:0a00:0001");
        let gids =
            [(local, "IB/RoCE v1"), (local, "RoCE v2"), (four, "IB/RoCE v1"), (four, "RoCE v2"), ("::", "")];
        for (name, state, layer) in
            [("eth", "4: ACTIVE", "Ethernet"), ("ib", "4: ACTIVE", "InfiniBand"), ("off", "1: DOWN", "")]
        {
            write(format!("{name}/ports/1/state"), state);
            write(format!("{name}/ports/1/link_layer"), layer);
            write(format!("{name}/device/numa_node"), if name == "eth" { "1" } else { "-1" });
            for (index, (gid, kind)) in gids.into_iter().enumerate() {
                write(format!("{name}/ports/1/gids/{index}"), gid);
                write(format!("{name}/ports/1/gid_attrs/types/{index}"), kind);
            }
        }
        let found = |choice| {
            let (ports, problems) = find(root.path(), choice).unwrap();
            (Vec::from_iter(ports.into_iter().map(|port| (port.gid_index, port.numa_node))), problems.len())
        };
        assert_eq!(found(" Auto\r\n"), (vec![(3, Some(1)), (0, None)], 1));
        assert_eq!(found(" IB, eth : 1 : 1,,ib"), (vec![(0, None), (1, Some(1))], 0));
        assert_eq!([found("eth:1:4,eth:2,other,../eth"), found("none")], [(vec![], 4), (vec![], 0)]);
        assert!(["eth:x", "eth:1:2:3", "eth:300"].iter().all(|choice| find(root.path(), choice).is_err()));
    }
}
