//! Rewrites the flags and config file of Mooncake's master as arguments of `shardwell master`.

mod treatment;

use std::{collections::BTreeMap, ffi::OsString};

use anyhow::{Context, bail, ensure};
use yaml_rust2::parser::{Event, Parser};

use self::treatment::{Treatment::*, is_switch, treatment};

const EVICTION_RATIOS: [&str; 2] = ["eviction_high_watermark_ratio", "eviction_ratio"];

fn tidy(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('-', "_")
}

/// Returns the arguments that follow `master` with Mooncake's replaced, and the names of those without effect.
pub fn translate(arguments: Vec<OsString>) -> anyhow::Result<(Vec<OsString>, Vec<String>)> {
    let (mut native, given) = separate(arguments)?;
    let mut settings = match given.get("config_path").filter(|path| !path.is_empty()) {
        Some(path) => read_file(path).with_context(|| format!("cannot use the config file {path:?}"))?,
        None => BTreeMap::new(),
    };
    settings.extend(given.clone());

    let switch = |name: &str| {
        let parse = |text: &String| {
            shardwell::parse_switch(text)
                .ok()
                .with_context(|| format!("{name} is true or false, not {text:?}"))
        };
        settings.get(name).map(parse).transpose()
    };
    let text = |name: &str| settings.get(name).map(String::as_str).filter(|value| !value.is_empty());
    let is_on = |name: &str| match is_switch(name) {
        true => anyhow::Ok(switch(name)? == Some(true)),
        false => Ok(text(name).is_some_and(|value| !["0", "off"].contains(&&*value.to_ascii_lowercase()))),
    };
    // Mooncake evicts above the watermark, and also when a put finds no room unless the ratio is 0.
    let [watermark, ratio] = EVICTION_RATIOS.map(|name| text(name).and_then(|text| text.parse::<f64>().ok()));
    let never_evicts = watermark.is_some_and(|watermark| watermark >= 1.0) && ratio == Some(0.0);
    let mut needless = Vec::new();
    for name in settings.keys() {
        match treatment(name) {
            Some(Refused(advice)) if is_on(name)? => bail!("{name} is not supported: {advice}"),
            Some(Unsupported(advice)) if given.contains_key(name) && is_on(name)? => {
                bail!("{name} is not supported: {advice}")
            }
            Some(Used | Refused(_)) => {}
            _ if never_evicts && EVICTION_RATIOS.contains(&name.as_str()) => {}
            Some(Needless | Unsupported(_)) | None => needless.push(name.escape_debug().to_string()),
        }
    }

    let port = |name: &str| {
        let port =
            text(name).map(|port| port.parse::<u16>().with_context(|| format!("{name} cannot be {port:?}")));
        // Mooncake takes 0 for "not set".
        anyhow::Ok(port.transpose()?.filter(|port| *port != 0))
    };
    let address = |host: &str, port: u16| match host.contains(':') && !host.starts_with('[') {
        true => format!("[{host}]:{port}"),
        false => format!("{host}:{port}"),
    };
    let mut add = |flag: &str, value: String| native.push(format!("--{flag}={value}").into());
    let (host, rpc_port) = (text("rpc_address").unwrap_or("127.0.0.1"), port("rpc_port")?.or(port("port")?));
    if text("rpc_address").is_some() || rpc_port.is_some() {
        add("listen", address(host, rpc_port.unwrap_or(50051)));
    }
    if text("metrics_host").is_some() || port("metrics_port")?.is_some() {
        add("http", address(text("metrics_host").unwrap_or(host), port("metrics_port")?.unwrap_or(9003)));
    }
    if switch("enable_http_metadata_server")? == Some(true) {
        let host = text("http_metadata_server_host").unwrap_or(host);
        add("engine-metadata", address(host, port("http_metadata_server_port")?.unwrap_or(8080)));
    }
    if switch("enable_kv_events")? == Some(true) {
        let endpoint =
            text("kv_events_bind_endpoint").context("enable_kv_events needs a kv_events_bind_endpoint")?;
        add("events", endpoint.into());
        text("kv_events_backend_id").into_iter().for_each(|name| add("events-backend-id", name.into()));
    }
    let node_ttl = text("client_ttl").or(text("client_live_ttl_sec"));
    for (flag, time, unit) in [
        ("lease-ttl", text("default_kv_lease_ttl"), "ms"),
        ("soft-pin-ttl", text("default_kv_soft_pin_ttl"), "ms"),
        ("node-ttl", node_ttl, "s"),
    ] {
        if let Some(time) = time {
            add(flag, format!("{time}{}", if time.parse::<u64>().is_ok() { unit } else { "" }));
        }
    }
    if switch("allow_evict_soft_pinned_objects")? == Some(false) {
        native.push("--keep-soft-pins".into());
    }
    if never_evicts {
        native.push("--eviction=off".into());
    }
    Ok((native, needless))
}

/// Takes out Mooncake's flags, in any of the spellings that its parser accepts.
fn separate(arguments: Vec<OsString>) -> anyhow::Result<(Vec<OsString>, BTreeMap<String, String>)> {
    let (mut native, mut settings, mut arguments) = (Vec::new(), BTreeMap::new(), arguments.into_iter());
    while let Some(argument) = arguments.next() {
        let flag =
            argument.to_str().filter(|text| text.starts_with('-')).unwrap_or("").trim_start_matches('-');
        let (typed, value) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
        let name = tidy(typed);
        match (treatment(&name), value, name.strip_prefix("no").filter(|name| is_switch(name))) {
            (Some(_), Some(value), _) => settings.insert(name, value.trim().into()),
            (Some(_), None, _) if is_switch(&name) => settings.insert(name, "true".into()),
            (Some(_), None, _) => {
                let value = arguments.next().and_then(|value| value.into_string().ok());
                settings
                    .insert(name, value.with_context(|| format!("--{typed} needs a value"))?.trim().into())
            }
            (None, None, Some(negated)) => settings.insert(negated.into(), "false".into()),
            // The parser's complaint names it, and suggests the nearest flag.
            (None, ..) => {
                native.push(argument);
                continue;
            }
        };
    }
    Ok((native, settings))
}

/// One mapping of names to single values, in YAML or JSON.
fn read_file(path: &str) -> anyhow::Result<BTreeMap<String, String>> {
    parse(&crate::settings::read_text(path.as_ref())?)
}

fn parse(text: &str) -> anyhow::Result<BTreeMap<String, String>> {
    // Editors indent JSON with tabs, which YAML forbids.
    let text = text.trim_start_matches('\u{feff}').replace('\t', " ");
    // Taken event by event, so that nesting and aliases are refused before they can grow.
    let (mut parser, mut settings, mut name, mut opened) =
        (Parser::new_from_str(&text), BTreeMap::new(), None, false);
    loop {
        match parser.next_token()? {
            (Event::StreamEnd, _) => return Ok(settings),
            (Event::StreamStart | Event::DocumentStart | Event::DocumentEnd | Event::MappingEnd, _) => {}
            (Event::MappingStart(..), _) if !opened => opened = true,
            (Event::Scalar(text, ..), _) if opened => match name.take() {
                None => name = Some(tidy(&text)),
                Some(name) => {
                    let value = if ["~", "null"].contains(&text.as_str()) { "" } else { text.trim() };
                    let earlier =
                        settings.insert(name.clone(), value.into()).filter(|earlier| earlier != value);
                    ensure!(earlier.is_none(), "{name:?} is given twice, with different values");
                }
            },
            (_, place) => bail!("line {} is not a name with one value", place.line()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(line: &str) -> Result<(String, String), String> {
        let (native, needless) =
            translate(line.split(' ').map(Into::into).collect()).map_err(|error| format!("{error:#}"))?;
        Ok((native.join(" ".as_ref()).into_string().unwrap(), needless.join(" ")))
    }

    #[test]
    fn flags_are_rewritten_named_or_refused() {
        let line = "--data-dir d -port 7 --rpc-address=::1 --default_kv_lease_ttl=500 --eviction_ratio 0.1 \
                    --enable_http_metadata_server --noallow_evict_soft_pinned_objects --enable_ha=False";
        let native =
            "--data-dir d --listen=[::1]:7 --engine-metadata=[::1]:8080 --lease-ttl=500ms --keep-soft-pins";
        assert_eq!(rewritten(line), Ok((native.into(), "eviction_ratio".into())));
        for (line, complaint) in [
            ("--enable_kv_events", "needs a kv_events_bind_endpoint"),
            ("--etcd_endpoints=a:1", "etcd_endpoints is not supported"),
            ("--rpc_interface eth0", "rpc_interface is not supported"),
            ("--enable_ha=maybe", "enable_ha is true or false"),
            ("--rpc_port=70000", "rpc_port cannot be"),
            ("--rpc_port", "needs a value"),
        ] {
            assert!(rewritten(line).unwrap_err().contains(complaint), "{line}");
        }
    }

    #[test]
    fn only_both_ratios_together_switch_eviction_off() {
        let native = |watermark: &str, ratio: &str| {
            rewritten(&format!("--eviction_high_watermark_ratio={watermark} -eviction_ratio {ratio}"))
                .unwrap()
        };
        assert_eq!(native("1", "0.0"), ("--eviction=off".into(), String::new()));
        assert_eq!([native("1.0", "0.05").0, native("0.9", "0").0], ["", ""]);
    }

    #[test]
    fn flags_that_ask_for_nothing_missing_are_only_named() {
        let line =
            "--nof_eviction_ratio 0.1 --nooffload_on_evict --dynamic_replication_mode=off --quota_bytes=0";
        let named = "dynamic_replication_mode nof_eviction_ratio offload_on_evict quota_bytes";
        assert_eq!(rewritten(line), Ok((String::new(), named.into())));
    }

    #[test]
    fn a_file_means_the_same_however_it_is_typed() {
        let clean = parse("rpc_port: 7\nroot_fs_dir: ''\n").unwrap();
        for text in [
            "\u{feff}# ours\r\nRPC-Port : \" 7\"\r\nroot_fs_dir:\r\n",
            "{\n\t\"rpc_port\":7,\n\t\"root_fs_dir\": null}",
        ] {
            assert_eq!(parse(text).unwrap(), clean, "{text}");
        }
        for text in ["a: [1]", "a: &x 1\nb: *x", "a: 1\nA: 2", "[", "text", &"{a: ".repeat(100_000)] {
            assert!(parse(text).is_err(), "{text:.20}");
        }
    }

    #[test]
    fn damaged_files_are_parsed_or_refused() {
        let rng = &mut fastrand::Rng::with_seed(0);
        let parsed = (0..5000).filter(|_| {
            let mut text: Vec<char> =
                "rpc_port: 7\nenable_ha: \"false\" # no\nroot_fs_dir:\n".chars().collect();
            for _ in 0..rng.u8(1..4) {
                text.insert(rng.usize(..text.len()), *rng.choice(b":[{}\"'&*!|>%-\n\0\\ ").unwrap() as char);
            }
            parse(&String::from_iter(text)).is_ok()
        });
        assert!((1..5000).contains(&parsed.count()));
    }
}
