//! What a process proves itself with, and what it asks of its peers.

use std::{fmt, io, sync::Arc};

use super::{Followed, Grant, Tls, denied};

const MAX_TOKEN_BYTES: usize = 4096;

/// A secret that a process and its servers share. It is never sent to a master or a node, and never printed.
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

/// It takes the same time wherever two tokens differ.
impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        blake3::hash(self.0.as_bytes()) == blake3::hash(other.0.as_bytes())
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// Who is at the other end of a connection.
#[derive(Debug, Clone)]
pub struct Identity {
    /// `None` where none is needed.
    pub token: Option<Token>,
    pub grant: Arc<Grant>,
}

#[derive(Debug, Clone, Default)]
pub struct Credentials {
    /// This process dials with the first. As a server it lets each do everything, unless `grants` lists it.
    pub tokens: Option<Followed<Vec<Token>>>,
    /// The other tokens that it accepts.
    pub grants: Option<Followed<Vec<Identity>>>,
    pub tls: Option<Followed<Tls>>,
}

impl Credentials {
    pub(super) const NONE: &Self = &Self { tokens: None, grants: None, tls: None };

    /// The one to dial with now.
    pub fn token(&self) -> Option<Token> {
        self.tokens.as_ref()?.get().first().cloned()
    }

    /// The first caller whose token passes a test, among those that this process accepts now.
    pub fn identify(&self, is_theirs: impl Fn(&Token) -> bool) -> Option<Identity> {
        let everything = |token| Identity { token, grant: Arc::new(Grant::EVERYTHING) };
        let Some(own) = &self.tokens else { return Some(everything(None)) };
        let listed = self.grants.as_ref().and_then(|grants| {
            grants.get().iter().find(|listed| listed.token.as_ref().is_some_and(&is_theirs)).cloned()
        });
        listed.or_else(|| own.get().iter().find(|token| is_theirs(token)).cloned().map(Some).map(everything))
    }

    /// Serves a caller until its token is withdrawn, or gets another grant.
    pub(crate) async fn until_revoked(
        &self,
        caller: &Identity,
        serving: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        let Some(token) = &caller.token else { return serving.await };
        let revoked = async {
            let mut tokens = self.tokens.as_ref().map(Followed::watch);
            let mut grants = self.grants.as_ref().map(Followed::watch);
            let is_same = |known: &Token| known.0 == token.0;
            while self.identify(is_same).is_some_and(|now| now.grant == caller.grant) {
                tokio::select! {
                    biased;
                    () = Followed::changed(&mut tokens) => {}
                    () = Followed::changed(&mut grants) => {}
                }
            }
        };
        tokio::select! {
            biased;
            () = revoked => Err(denied("its token was withdrawn, or has another grant")),
            served = serving => served,
        }
    }
}
