//! Addresses, as people type them.

use std::net::{IpAddr, Ipv6Addr};

use crate::{Result, error::invalid};

/// Splits a comma-separated list of `HOST:PORT` addresses, and checks each.
pub fn parse_addresses(list: &str) -> Result<Vec<String>> {
    let mut addresses: Vec<String> = Vec::new();
    for address in list.split(',').map(|address| address.trim().to_ascii_lowercase()) {
        if !address.is_empty() && !addresses.contains(&address) {
            host_of(&address)?;
            addresses.push(address);
        }
    }
    if addresses.is_empty() { Err(invalid!("no master address was given")) } else { Ok(addresses) }
}

pub(crate) fn host_of(address: &str) -> Result<&str> {
    let plausible = |host: &str| !host.is_empty() && !host.contains(|c: char| c.is_whitespace() || c == '/');
    match address.rsplit_once(':') {
        Some((host, port)) if plausible(host) && port.parse::<u16>().is_ok() => Ok(host),
        _ => Err(invalid!("{address:?} is not an address; write it as HOST:PORT")),
    }
}

pub(crate) fn is_wildcard(host: &str) -> bool {
    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_unspecified())
}

/// Where others reach what listens at `listen`. `advertise` is a host, with a port if that differs too.
pub(crate) fn advertised(listen: &str, advertise: Option<&str>) -> Result<String> {
    let Some(advertise) = advertise.map(|text| text.trim().to_ascii_lowercase()) else {
        return Ok(listen.into());
    };
    let port = &listen[host_of(listen)?.len()..];
    let address = match advertise.parse::<Ipv6Addr>() {
        Ok(_) => format!("[{advertise}]{port}"),
        Err(_) if advertise.ends_with(']') || !advertise.contains(':') => format!("{advertise}{port}"),
        Err(_) => advertise.clone(),
    };
    match host_of(&address) {
        Ok(host) if !is_wildcard(host) && (address != advertise || !address.ends_with(":0")) => Ok(address),
        _ => {
            Err(invalid!("cannot advertise {advertise:?}; give the HOST or HOST:PORT that others can reach"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn an_advertised_host_takes_the_bound_port() {
        for (given, expected) in [
            (" M1 ", "m1:7"),
            ("m1:9", "m1:9"),
            ("fd00::1", "[fd00::1]:7"),
            ("[::1]", "[::1]:7"),
            ("[::1]:9", "[::1]:9"),
        ] {
            assert_eq!(advertised("[::]:7", Some(given)).unwrap(), expected);
        }
        for bad in ["", "0.0.0.0", "::", "[0::0]:1", "m1:0", "m1:x", "a b"] {
            assert!(advertised("[::]:7", Some(bad)).is_err(), "{bad}");
        }
    }

    #[test]
    fn address_lists_may_be_typed_loosely() {
        assert_eq!(parse_addresses(" A:1 ,[::1]:2,, a:1,\r\n").unwrap(), ["a:1", "[::1]:2"]);
        for bad in ["", " , ", "host", ":1", "host:port", "host:70000", "a:1 b:2", "http://host:1"] {
            assert!(matches!(parse_addresses(bad), Err(Error::InvalidArgument(_))), "{bad}");
        }
    }
}
