use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use shardwell_transport::net::{Credentials, Tls, Token};

use crate::{Error, Result, error::invalid};

const MAX_TOKEN_FILE_BYTES: u64 = 8192;

/// How a process proves itself and protects its connections. A cluster's members and clients must agree on the
/// token, on `tls`, and on having a `tls_ca`. What is `None` is taken from the variable named with it.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Access {
    /// The cluster's secret: `SHARDWELL_TOKEN`, or what the file `SHARDWELL_TOKEN_FILE` holds.
    pub token: Option<Token>,
    /// Whether to encrypt control messages and TCP data: `SHARDWELL_TLS`. It is on with a `tls_ca`.
    pub tls: Option<bool>,
    /// A PEM file of the authorities that servers' certificates must come from: `SHARDWELL_TLS_CA`.
    /// Without it, the token alone vouches for a server.
    pub tls_ca: Option<PathBuf>,
    /// With a `tls_ca`, the certificate that this process serves with: `SHARDWELL_TLS_CERT`.
    pub tls_cert: Option<PathBuf>,
    /// That certificate's key: `SHARDWELL_TLS_KEY`.
    pub tls_key: Option<PathBuf>,
    /// Whether to listen beyond loopback even without a token: `SHARDWELL_INSECURE`.
    pub insecure: Option<bool>,
}

impl Access {
    /// Takes the token from a file.
    pub fn read_token(&mut self, path: &Path) -> Result<()> {
        let mut text = String::new();
        let read =
            File::open(path).and_then(|file| file.take(MAX_TOKEN_FILE_BYTES).read_to_string(&mut text));
        let token = read.map_err(|error| error.to_string()).and_then(|_| Token::new(&text));
        self.token = Some(token.map_err(|cause| invalid!("cannot use the token file {path:?}: {cause}"))?);
        Ok(())
    }

    /// With the environment's settings in place of those that are missing.
    #[doc(hidden)]
    pub fn completed(mut self) -> Result<Self> {
        match (&self.token, variable("SHARDWELL_TOKEN")?, variable("SHARDWELL_TOKEN_FILE")?) {
            (Some(_), ..) | (None, None, None) => {}
            (None, Some(_), Some(_)) => {
                return Err(invalid!("set SHARDWELL_TOKEN or SHARDWELL_TOKEN_FILE, not both"));
            }
            (None, Some(text), None) => {
                self.token = Some(Token::new(&text).map_err(|cause| invalid!("SHARDWELL_TOKEN: {cause}"))?);
            }
            (None, None, Some(path)) => self.read_token(path.as_ref())?,
        }
        for (switch, name) in [(&mut self.tls, "SHARDWELL_TLS"), (&mut self.insecure, "SHARDWELL_INSECURE")] {
            if let (None, Some(text)) = (&switch, variable(name)?) {
                *switch = Some(parse_switch(&text).map_err(|cause| invalid!("{name}: {cause}"))?);
            }
        }
        let files = [&mut self.tls_ca, &mut self.tls_cert, &mut self.tls_key];
        for (file, name) in
            files.into_iter().zip(["SHARDWELL_TLS_CA", "SHARDWELL_TLS_CERT", "SHARDWELL_TLS_KEY"])
        {
            *file = file.take().or(variable(name)?.map(PathBuf::from));
        }
        Ok(self)
    }

    pub(crate) fn credentials(&self) -> Result<Credentials> {
        let tls = match (self.tls, &self.tls_ca, &self.tls_cert, &self.tls_key) {
            (Some(false), ..) | (None, None, None, None) => None,
            (_, Some(authority), None, None) => Some(Tls::with_certificates(authority, None)),
            (_, Some(authority), Some(chain), Some(key)) => {
                Some(Tls::with_certificates(authority, Some((chain, key))))
            }
            (_, None, None, None) if self.token.is_some() => Some(Tls::without_certificates()),
            (_, None, None, None) => {
                return Err(invalid!("TLS needs a token or a tls-ca, to tell who is at the other end"));
            }
            _ => return Err(invalid!("tls-cert and tls-key go together, and need a tls-ca")),
        };
        let tls = tls.transpose().map_err(|error| Error::InvalidArgument(error.to_string()))?;
        Ok(Credentials { token: self.token.clone(), tls: tls.map(Arc::new) })
    }
}

/// An empty variable counts as unset.
pub(crate) fn variable(name: &str) -> Result<Option<String>> {
    let text = std::env::var_os(name).unwrap_or_default();
    let text = text.to_str().ok_or_else(|| invalid!("{name} is not UTF-8"))?.trim();
    Ok((!text.is_empty()).then(|| text.into()))
}

#[doc(hidden)]
pub fn parse_switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "off" | "0" | "" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    }
}
