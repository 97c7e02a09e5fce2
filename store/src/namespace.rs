//! Separate spaces of keys. The catalog has one, in which the keys of a namespace have a prefix.

use std::{borrow::Borrow, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Key, limits::MAX_NAMESPACE_BYTES, models};

/// No valid UTF-8 starts like this. The name and a zero byte follow. It is a stored format.
pub(crate) const PREFIX: &[u8] = b"\xffspace";
/// The least key after all that have the prefix.
pub(crate) const PAST_PREFIX: &[u8] = b"\xffspacf";

/// The name of a space of keys and models. Its default is called `default`.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Namespace(String);

impl FromStr for Namespace {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "default" => Ok(Self::default()),
            name if name.len() > MAX_NAMESPACE_BYTES || name.contains(char::is_control) => Err(format!(
                "a namespace's name has at most {MAX_NAMESPACE_BYTES} bytes, and no control characters"
            )),
            name => Ok(Self(name.into())),
        }
    }
}

impl TryFrom<String> for Namespace {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_empty() { "default" } else { &self.0 })
    }
}

impl Borrow<[u8]> for Namespace {
    fn borrow(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Namespace {
    /// What the catalog calls a key of this namespace. The key of a version's shard names its namespace itself.
    pub fn enclose(&self, key: Key) -> Key {
        match self.0.is_empty() || models::parse_key(key.as_bytes()).is_some() {
            true => key,
            false => self.enclose_prefix(&key),
        }
    }

    /// What the catalog's keys start with, if this namespace's start with `prefix`.
    pub fn enclose_prefix(&self, prefix: &Key) -> Key {
        match self.0.is_empty() {
            true => prefix.clone(),
            false => [PREFIX, self.0.as_bytes(), &[0], prefix.as_bytes()].concat().into(),
        }
    }

    /// What the catalog calls a model of this namespace.
    pub fn enclose_model(&self, model: &str) -> String {
        format!("{}\0{model}", self.0)
    }

    pub fn has_model(&self, enclosed: &str) -> bool {
        enclosed.strip_prefix(&self.0).is_some_and(|rest| rest.starts_with('\0'))
    }
}

/// What its namespace calls one of the catalog's keys.
pub fn disclose(key: Key) -> Key {
    if key.as_bytes().starts_with(PREFIX) { split(key.as_bytes()).1.into() } else { key }
}

/// The namespace's name, empty for the default one, and the key within it.
pub fn split(key: &[u8]) -> (&[u8], &[u8]) {
    let enclosed = key.strip_prefix(PREFIX).and_then(cut).filter(|(name, _)| !name.is_empty());
    enclosed.unwrap_or_else(|| (models::namespace_of(key).unwrap_or_default(), key))
}

/// What comes before and after the first zero byte.
pub(crate) fn cut(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let zero = bytes.iter().take(MAX_NAMESPACE_BYTES + 1).position(|byte| *byte == 0)?;
    Some((&bytes[..zero], &bytes[zero + 1..]))
}
