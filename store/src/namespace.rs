//! Separate spaces of keys. The catalog has one, in which the keys of a namespace have a prefix.

use std::{borrow::Borrow, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

pub use crate::key_format::split;
use crate::{
    Key,
    key_format::{PREFIX, parse_key},
    limits::MAX_NAMESPACE_BYTES,
};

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
    pub fn add_namespace(&self, key: Key) -> Key {
        match self.0.is_empty() || parse_key(key.as_bytes()).is_some() {
            true => key,
            false => self.add_to_prefix(&key),
        }
    }

    /// What the catalog's keys start with, if this namespace's start with `prefix`.
    pub fn add_to_prefix(&self, prefix: &Key) -> Key {
        match self.0.is_empty() {
            true => prefix.clone(),
            false => [PREFIX, self.0.as_bytes(), &[0], prefix.as_bytes()].concat().into(),
        }
    }

    /// What the catalog calls a model of this namespace.
    pub fn add_to_model(&self, model: &str) -> String {
        format!("{}\0{model}", self.0)
    }

    pub fn has_model(&self, qualified: &str) -> bool {
        qualified.strip_prefix(&self.0).is_some_and(|rest| rest.starts_with('\0'))
    }
}

/// What its namespace calls one of the catalog's keys.
pub fn strip_namespace(key: Key) -> Key {
    if key.as_bytes().starts_with(PREFIX) { split(key.as_bytes()).1.into() } else { key }
}
