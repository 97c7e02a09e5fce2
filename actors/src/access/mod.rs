mod files;
#[cfg(test)]
mod tests;

use std::{
    io,
    path::{Path, PathBuf},
};

use shardwell_transport::net::{Credentials, Followed, Tls, Token};

use crate::{Error, Result, error::invalid};

/// How a process proves itself and protects its connections. A cluster's members and clients must agree on
/// having a token, on `tls`, and on having a `tls_ca`. What is `None` is taken from the variable named with it. Every file is
/// read again when it changes.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Access {
    /// This process's secret: `SHARDWELL_TOKEN`, or the first line of the file `SHARDWELL_TOKEN_FILE`.
    pub token: Option<Token>,
    /// A TOML file of the other tokens that a master or a node accepts, with their roles and namespaces: `SHARDWELL_GRANTS`.
    pub grants: Option<PathBuf>,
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
    /// Where `token` came from, and all that was there. It counts only while `token` is still the first of those.
    pub(crate) token_file: Option<(PathBuf, Vec<Token>)>,
}

impl Access {
    /// Takes the token from a file's first line. A server accepts those on its other lines too.
    pub fn read_token(&mut self, path: &Path) -> Result<()> {
        let tokens = files::read_tokens(path).map_err(unusable("token"))?;
        (self.token, self.token_file) = (tokens.first().cloned(), Some((absolute(path)?, tokens)));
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
        for (file, name) in [
            (&mut self.grants, "SHARDWELL_GRANTS"),
            (&mut self.tls_ca, "SHARDWELL_TLS_CA"),
            (&mut self.tls_cert, "SHARDWELL_TLS_CERT"),
            (&mut self.tls_key, "SHARDWELL_TLS_KEY"),
        ] {
            *file = file.take().or(variable(name)?.map(PathBuf::from));
        }
        Ok(self)
    }

    #[doc(hidden)]
    pub fn credentials(&self) -> Result<Credentials> {
        if self.grants.is_some() && self.token.is_none() {
            return Err(invalid!("a process with grants needs a token of its own"));
        }
        let grants =
            self.grants.as_deref().map(|path| follow(path, "grants", files::read_grants)).transpose()?;
        Ok(Credentials { tokens: self.tokens()?, grants, tls: self.tls()? })
    }

    fn tokens(&self) -> Result<Option<Followed<Vec<Token>>>> {
        let Some(token) = &self.token else { return Ok(None) };
        Ok(Some(match self.token_file.as_ref().filter(|(_, tokens)| tokens.first() == Some(token)) {
            Some((path, _)) if path.is_file() => follow(path, "token", files::read_tokens)?,
            Some((_, tokens)) => Followed::fixed(tokens.clone()),
            None => Followed::fixed(vec![token.clone()]),
        }))
    }

    fn tls(&self) -> Result<Option<Followed<Tls>>> {
        let paths = match (self.tls, &self.tls_ca, &self.tls_cert, &self.tls_key) {
            (Some(false), ..) | (None, None, None, None) => return Ok(None),
            (_, Some(authority), None, None) => vec![absolute(authority)?],
            (_, Some(authority), Some(chain), Some(key)) => {
                vec![absolute(authority)?, absolute(chain)?, absolute(key)?]
            }
            (_, None, None, None) if self.token.is_some() => {
                return Ok(Some(Followed::fixed(Tls::without_certificates()?)));
            }
            (_, None, None, None) => {
                return Err(invalid!("TLS needs a token or a tls-ca, to tell who is at the other end"));
            }
            _ => return Err(invalid!("tls-cert and tls-key go together, and need a tls-ca")),
        };
        let followed = Followed::files(paths, |paths| {
            let identity = paths.get(1).zip(paths.get(2)).map(|(chain, key)| (&**chain, &**key));
            Tls::with_certificates(&paths[0], identity)
        });
        followed.map(Some).map_err(unusable("TLS"))
    }
}

fn follow<T: Send + Sync + 'static>(
    path: &Path,
    kind: &str,
    read: fn(&Path) -> io::Result<T>,
) -> Result<Followed<T>> {
    Followed::files(vec![absolute(path)?], move |paths| read(&paths[0])).map_err(unusable(kind))
}

/// The process may change its directory later.
fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|error| invalid!("cannot use {path:?}: {error}"))
}

/// The error begins with the file's path.
fn unusable(kind: &str) -> impl Fn(io::Error) -> Error {
    move |error| invalid!("cannot use the {kind} file {error}")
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
