//! The variables that describe the fabric. Mooncake's count where ours are not set, so that a host keeps its set-up.

use std::{collections::BTreeMap, fmt};

use shardwell_store::size::parse_size;

use crate::pages::HUGE_PAGE;

/// Memory is registered in pieces of this size, each when it is first needed.
const REGION_BYTES: u64 = 1 << 30;
/// Midnight Commander sets these, and they have nothing to do with Mooncake.
const UNRELATED: [&str; 2] = ["MC_SID", "MC_TMPDIR"];

/// A value, and the variable that it came from. A message about the value names both.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Setting<T> {
    pub value: T,
    pub variable: Option<&'static str>,
}

impl<T: fmt::Display> fmt::Display for Setting<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)?;
        self.variable.map_or(Ok(()), |variable| write!(f, ", which {variable} asks for"))
    }
}

/// What a queue pair is set up with.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(feature = "rdma"), expect(dead_code, reason = "only the verbs read it"))]
pub(super) struct PathSettings {
    pub traffic_class: u8,
    pub service_level: u8,
    pub pkey_index: Setting<u16>,
    /// In bytes.
    pub max_mtu: u32,
}

/// Which ports are used, where the list of devices leaves that open.
#[derive(Debug, Default)]
pub(super) struct PortChoice {
    pub port: Option<Setting<u8>>,
    pub gid_index: Option<Setting<u8>>,
    /// NCCL's index may be meant for other devices, so a port that lacks it is still used.
    pub preferred_gid_index: Option<u8>,
    filters: Vec<Filter>,
}

#[derive(Debug)]
struct Filter {
    variable: &'static str,
    devices: Vec<String>,
    /// Whether it lists the devices to use, or those to leave out.
    allows: bool,
}

impl PortChoice {
    /// The variable that rules a device out.
    pub fn excluded_by(&self, device: &str) -> Option<&'static str> {
        let lists = |filter: &Filter| filter.devices.iter().any(|name| name.eq_ignore_ascii_case(device));
        self.filters.iter().find(|filter| lists(filter) != filter.allows).map(|filter| filter.variable)
    }

    /// A warning for each device that is asked for and is not there.
    pub fn unknown_devices(&self, present: &[String]) -> Vec<String> {
        let allowed = self.filters.iter().filter(|filter| filter.allows);
        allowed
            .flat_map(|filter| filter.devices.iter().map(|name| (filter.variable, name)))
            .filter(|(_, name)| !present.iter().any(|known| known.eq_ignore_ascii_case(name)))
            .map(|(variable, name)| format!("{variable} names {name:?}, and there is no such RDMA device"))
            .collect()
    }
}

#[derive(Debug)]
pub(super) struct Settings {
    pub path: PathSettings,
    pub ports: PortChoice,
    pub region_bytes: u64,
    pub gpu_direct: bool,
    pub relaxed_ordering: bool,
}

impl Settings {
    /// Returns the warnings too. A bad value is an error in one of our variables, and a warning in one of Mooncake's.
    pub fn from_environment() -> Result<(Self, Vec<String>), String> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().trim().to_owned();
        let all = std::env::vars_os().map(|(name, value)| (text(name), text(value).to_ascii_lowercase()));
        let mut variables =
            Variables { unread: all.filter(|(_, value)| !value.is_empty()).collect(), warnings: Vec::new() };
        let settings = Self::read(&mut variables)?;
        let unread = variables
            .unread
            .into_keys()
            .filter(|name| name.starts_with("MC_") && !UNRELATED.contains(&&**name));
        if let names @ [_, ..] = &unread.collect::<Vec<_>>()[..] {
            variables.warnings.push(format!(
                "these variables of Mooncake have no effect on Shardwell: {}",
                names.join(", ")
            ));
        }
        Ok((settings, variables.warnings))
    }

    fn read(variables: &mut Variables) -> Result<Self, String> {
        const BYTE: &str = "a number from 0 to 255";
        let byte = |text: &str| text.parse::<u8>().ok();
        let traffic_class = variables.either("SHARDWELL_RDMA_TRAFFIC_CLASS", "MC_IB_TC", BYTE, byte)?;
        let service_level = variables.either(
            "SHARDWELL_RDMA_SERVICE_LEVEL",
            "MC_IB_SL",
            "a number from 0 to 15",
            |text| byte(text).filter(|level| *level < 16),
        )?;
        let pkey_index = variables.either(
            "SHARDWELL_RDMA_PKEY_INDEX",
            "MC_PKEY_INDEX",
            "a number from 0 to 65535",
            |text| text.parse().ok(),
        )?;
        let max_mtu =
            variables.either("SHARDWELL_RDMA_MTU", "MC_MTU", "256, 512, 1024, 2048 or 4096", |text| {
                text.parse().ok().filter(|bytes| [256, 512, 1024, 2048, 4096].contains(bytes))
            })?;
        let gid_index = variables.either("SHARDWELL_RDMA_GID_INDEX", "MC_GID_INDEX", BYTE, byte)?;
        let size = |text: &str| parse_size(text).ok().filter(|bytes| *bytes >= HUGE_PAGE);
        let region = variables.ours("SHARDWELL_RDMA_REGION", "a size from 2MiB up", size)?;
        let max_region = variables.mooncakes("MC_MAX_MR_SIZE", "a size from 2MiB up", size);
        let switch =
            |text: &str| ["off", "auto"].iter().position(|word| *word == text).map(|position| position == 1);
        let gpu_direct = variables.ours("SHARDWELL_GPUDIRECT", "auto or off", switch)?;
        let relaxed_ordering =
            variables
                .ours("SHARDWELL_RDMA_RELAXED_ORDERING", "auto or off", switch)?
                .or(variables.mooncakes("MC_IB_PCI_RELAXED_ORDERING", "0, 1 or 2", |text| {
                    byte(text).filter(|mode| *mode <= 2).map(|mode| mode > 0)
                }));
        let filters = [("MC_MS_FILTERS", true), ("MC_TE_FILTERS", true), ("MC_TE_FILTERS_EXCLUDE", false)];
        let filters = filters.into_iter().filter_map(|(variable, allows)| {
            let list = variables.unread.remove(variable)?;
            let devices = Vec::from_iter(
                list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into),
            );
            (!devices.is_empty()).then_some(Filter { variable, devices, allows })
        });
        Ok(Self {
            ports: PortChoice {
                filters: filters.collect(),
                port: variables.mooncakes("MC_IB_PORT", BYTE, byte),
                gid_index,
                preferred_gid_index: variables.unread.get("NCCL_IB_GID_INDEX").and_then(|text| byte(text)),
            },
            path: PathSettings {
                traffic_class: value_or(traffic_class, 0),
                service_level: value_or(service_level, 0),
                pkey_index: pkey_index.unwrap_or_default(),
                max_mtu: value_or(max_mtu, 4096),
            },
            region_bytes: value_or(region, value_or(max_region, REGION_BYTES).min(REGION_BYTES)),
            gpu_direct: value_or(gpu_direct, true),
            relaxed_ordering: value_or(relaxed_ordering, true),
        })
    }
}

fn value_or<T>(setting: Option<Setting<T>>, default: T) -> T {
    setting.map_or(default, |setting| setting.value)
}

/// The environment, trimmed and in lower case. Reading a variable takes it out.
struct Variables {
    unread: BTreeMap<String, String>,
    warnings: Vec<String>,
}

impl Variables {
    fn ours<T>(
        &mut self,
        variable: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<Setting<T>>, String> {
        let Some(text) = self.unread.remove(variable) else { return Ok(None) };
        let value = parse(&text).ok_or_else(|| format!("{variable} is {expected}, not {text:?}"))?;
        Ok(Some(Setting { value, variable: Some(variable) }))
    }

    fn mooncakes<T>(
        &mut self,
        variable: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<Setting<T>> {
        // Mooncake writes "not set" as -1.
        self.unread.retain(|name, text| name != variable || text != "-1");
        self.ours(variable, expected, parse).unwrap_or_else(|complaint| {
            self.warnings.push(format!("{complaint}, so it is ignored"));
            None
        })
    }

    fn either<T>(
        &mut self,
        ours: &'static str,
        mooncakes: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<Setting<T>>, String> {
        Ok(self.ours(ours, expected, &parse)?.or(self.mooncakes(mooncakes, expected, &parse)))
    }
}
