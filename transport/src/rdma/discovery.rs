//! Finds the ports that can carry RDMA, and the address of each, from sysfs.

use std::{
    fs,
    net::Ipv6Addr,
    path::{Path, PathBuf},
};

use super::{
    port::Port,
    settings::{PortChoice, Setting},
    topology::Location,
};

/// The PCI vendor of EFA.
pub(super) const AMAZON: u32 = 0x1d0f;
pub(super) const IS_EFA: &str =
    "is an EFA device, which lacks the reliable connections that Shardwell's RDMA needs";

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

/// Returns the ports, and why others are left out. What the user should hear of in any case goes to `warnings`.
pub(super) fn find(
    root: &Path,
    choice: &str,
    defaults: &PortChoice,
    warnings: &mut Vec<String>,
) -> Result<(Vec<Port>, Vec<String>), String> {
    let (present, choice) = (entries::<String>(root), choice.trim().to_ascii_lowercase());
    let (mut ports, mut problems) = (Vec::new(), Vec::new());
    let is_automatic = matches!(&*choice, "" | "auto");
    let wishes: Vec<&str> = match &*choice {
        "none" => Vec::new(),
        _ if is_automatic => present.iter().map(String::as_str).collect(),
        list => list.split(',').map(str::trim).filter(|wish| !wish.is_empty()).collect(),
    };
    if is_automatic {
        warnings.extend(defaults.unknown_devices(&present));
    }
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
        match defaults.excluded_by(name) {
            Some(variable) if is_automatic => {
                problems.push(format!("{name} is excluded by {variable}"));
                continue;
            }
            Some(variable) => {
                warnings.push(format!("{variable} excludes {name}, which is used because it was named"))
            }
            None => {}
        }
        if let Some(cause) = unsupported(&root.join(name)) {
            problems.push(format!("{name} {cause}"));
            continue;
        }
        let given =
            |position: usize| numbers.get(position).map(|value| Setting { value: *value, variable: None });
        let (chosen, gid_index) = (given(0).or(defaults.port), given(1).or(defaults.gid_index));
        let all: Vec<u8> = entries(&root.join(name).join("ports"));
        if let Some(port) = chosen.filter(|port| !all.contains(&port.value)) {
            problems.push(format!("{name} has no port {port}"));
            warnings.extend(port.variable.and(problems.last().cloned()));
            continue;
        }
        for port in chosen.map_or(all, |port| vec![port.value]) {
            let folder = root.join(format!("{name}/ports/{port}"));
            if !text(folder.join("state")).contains("ACTIVE") {
                problems.push(format!("{name}:{port} has no active link"));
                continue;
            }
            let is_ethernet = text(folder.join("link_layer")) == "Ethernet";
            let indices = gid_index.map_or_else(|| entries(&folder.join("gids")), |index| vec![index.value]);
            let Some((index, gid)) = best_gid(&folder, indices, is_ethernet, defaults.preferred_gid_index)
            else {
                let wanted = gid_index.map(|index| format!(" at index {index}")).unwrap_or_default();
                problems.push(format!("{name}:{port} has no GID{wanted}"));
                warnings.extend(gid_index.and_then(|index| index.variable).and(problems.last().cloned()));
                continue;
            };
            let location = Location::of_device(&root.join(name).join("device"));
            let port = Port { name: name.clone(), port, gid_index: index, gid, is_ethernet, location };
            if !ports.contains(&port) {
                ports.push(port);
            }
        }
    }
    Ok((ports, problems))
}

/// Why a device of this kind can never be used.
fn unsupported(device: &Path) -> Option<&'static str> {
    let driver = fs::read_link(device.join("device/driver")).unwrap_or_default();
    if driver.ends_with("efa") || text(device.join("device/vendor")) == format!("{AMAZON:#06x}") {
        return Some(IS_EFA);
    }
    let is_iwarp = text(device.join("node_type")).contains("RNIC");
    is_iwarp.then_some("is an iWARP device, which only connects through the RDMA connection manager")
}

fn best_gid(
    port: &Path,
    indices: Vec<u8>,
    is_ethernet: bool,
    preferred: Option<u8>,
) -> Option<(u8, [u8; 16])> {
    let candidate = |index: u8| {
        let gid = text(port.join(format!("gids/{index}"))).parse::<Ipv6Addr>().ok();
        // An unused entry has at most a subnet's prefix.
        let gid = gid.filter(|gid| gid.octets()[8..] != [0; 8])?;
        let routable = text(port.join(format!("gid_attrs/types/{index}"))).contains("v2");
        let flaws = (!routable, gid.to_ipv4_mapped().is_none(), gid.is_unicast_link_local());
        Some((preferred != Some(index), is_ethernet.then_some(flaws), index, gid.octets()))
    };
    indices.into_iter().filter_map(candidate).min().map(|(_, _, index, gid)| (index, gid))
}

/// Whether the port's table is known to have no partition at this index.
pub(super) fn lacks_partition(root: &Path, port: &Port, index: u16) -> bool {
    let table = root.join(format!("{}/ports/{}/pkeys", port.name, port.port));
    // The top bit of a key only says whether the port is a full member.
    let key = u16::from_str_radix(text(table.join(index.to_string())).trim_start_matches("0x"), 16);
    table.is_dir() && !key.is_ok_and(|key| key & 0x7fff != 0)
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
            let (ports, problems) =
                find(root.path(), choice, &PortChoice::default(), &mut Vec::new()).unwrap();
            (
                Vec::from_iter(ports.into_iter().map(|port| (port.gid_index, port.location.numa_node))),
                problems.len(),
            )
        };
        assert_eq!(found(" Auto\r\n"), (vec![(3, Some(1)), (0, None)], 1));
        assert_eq!(found(" IB, eth : 1 : 1,,ib"), (vec![(0, None), (1, Some(1))], 0));
        assert_eq!([found("eth:1:4,eth:2,other,../eth"), found("none")], [(vec![], 4), (vec![], 0)]);
        assert!(
            ["eth:x", "eth:1:2:3", "eth:300"].iter().all(|choice| find(
                root.path(),
                choice,
                &PortChoice::default(),
                &mut Vec::new()
            )
            .is_err())
        );
    }
}
