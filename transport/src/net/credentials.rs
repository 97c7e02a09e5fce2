//! What a process proves itself with, and what it asks of its peers.

use std::{fmt, sync::Arc};

use super::Tls;

const MAX_TOKEN_BYTES: usize = 4096;

/// The secret that a cluster's members and clients share. It is never sent, and never printed.
#[derive(Clone)]
pub struct Token(Arc<str>);

impl Token {
    /// Space around it does not count.
    pub fn new(text: &str) -> Result<Self, String> {
        match text.trim_start_matches('\u{feff}').trim() {
            "" => Err("the token is empty".into()),
            text if text.len() > MAX_TOKEN_BYTES || text.contains(char::is_control) => {
                Err(format!("a token is one line of at most {MAX_TOKEN_BYTES} bytes"))
            }
            text => Ok(Self(text.into())),
        }
    }

    #[doc(hidden)]
    pub fn secret(&self) -> &str {
        &self.0
    }

    /// Comparing two proofs takes the same time wherever they differ.
    #[doc(hidden)]
    pub fn prove(&self, purpose: &str, message: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&blake3::derive_key(purpose, self.0.as_bytes()), message)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

#[derive(Clone, Default)]
pub struct Credentials {
    pub token: Option<Token>,
    pub tls: Option<Arc<Tls>>,
}

impl Credentials {
    pub(super) const NONE: &Self = &Self { token: None, tls: None };
}
