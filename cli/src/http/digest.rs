//! Guards the routes that show keys. Digest authentication (RFC 7616) lets browsers and curl prove that they
//! have a token without sending it. Over HTTPS they may also send it, as a bearer token.

use std::{net::IpAddr, sync::Arc, time::SystemTime};

use axum::{
    extract::{Request, State},
    http::{
        StatusCode,
        header::{AUTHORIZATION, HOST, WWW_AUTHENTICATE},
        uri::Authority,
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use ring::digest::{SHA256, digest};
use shardwell::Token;
use shardwell_transport::net::{Credentials, Grant};

const REALM: &str = "shardwell";
/// For this long, whoever overhears a request can repeat it.
const NONCE_SECONDS: u64 = 300;
/// The header's parser takes only ASCII, and a user's name need not be.
const ESCAPED: &AsciiSet = &CONTROLS.remove(b'\t').add(b'%');

#[derive(Clone)]
pub enum Guard {
    Tokens {
        accepted: Credentials,
        is_https: bool,
    },
    /// A page from elsewhere could have its own name resolve to this host, so the name must be a local one.
    Loopback,
    Nothing,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Good(Arc<Grant>),
    /// Right but for its age, so that a browser need not ask its user again.
    Stale,
}

pub async fn check(State(guard): State<Guard>, mut request: Request, next: Next) -> Response {
    let [authorization, host] = [AUTHORIZATION, HOST].map(|name| {
        request
            .headers()
            .get(name)
            .and_then(|value| str::from_utf8(value.as_bytes()).ok())
            .unwrap_or_default()
    });
    let grant = match guard {
        Guard::Tokens { accepted, is_https } => {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let (method, uri) = (request.method().as_str(), request.uri().to_string());
            let bearer = judge_bearer(&accepted, authorization).filter(|_| is_https);
            match bearer.or_else(|| judge(&accepted, authorization, method, &uri, now)) {
                Some(Verdict::Good(grant)) => grant,
                verdict => return challenge(&accepted, now, verdict == Some(Verdict::Stale)),
            }
        }
        Guard::Loopback if !is_local(host) => {
            return (StatusCode::FORBIDDEN, "Without a token, ask for localhost or a loopback address.\n")
                .into_response();
        }
        Guard::Loopback | Guard::Nothing => Arc::new(Grant::EVERYTHING),
    };
    request.extensions_mut().insert(grant);
    next.run(request).await
}

fn challenge(accepted: &Credentials, now: u64, stale: bool) -> Response {
    let nonce = accepted.token().map(|token| nonce(&token, now)).unwrap_or_default();
    let challenge =
        format!(r#"Digest realm="{REALM}", qop="auth", algorithm=SHA-256, nonce="{nonce}", stale={stale}"#);
    let advice =
        "Give any user name, and a token as the password: curl --digest -u me\nA bearer token needs HTTPS.\n";
    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, challenge)], advice).into_response()
}

fn judge_bearer(accepted: &Credentials, header: &str) -> Option<Verdict> {
    let (_, given) = header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))?;
    let given = Token::new(given).ok()?;
    Some(Verdict::Good(accepted.identify(|token| *token == given)?.grant))
}

fn is_local(host: &str) -> bool {
    let local = |host: &str| {
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    };
    host.parse::<Authority>().is_ok_and(|authority| local(authority.host().trim_matches(['[', ']'])))
}

/// Any master can check it, and none has to remember it.
fn nonce(token: &Token, issued: u64) -> String {
    format!("{issued}.{}", token.prove("shardwell HTTP nonce 1", &issued.to_le_bytes()))
}

fn judge(accepted: &Credentials, header: &str, method: &str, uri: &str, now: u64) -> Option<Verdict> {
    let header = utf8_percent_encode(header, ESCAPED).to_string();
    let answer = http_auth::ChallengeParser::new(&header)
        .next()?
        .ok()
        .filter(|answer| answer.scheme.eq_ignore_ascii_case("digest"))?;
    let field = |name: &str| {
        let (_, value) = answer.params.iter().find(|(given, _)| given.eq_ignore_ascii_case(name))?;
        Some(percent_decode_str(&value.to_unescaped()).decode_utf8().ok()?.into_owned())
    };
    let [user, given_nonce, count, their_nonce, response] =
        ["username", "nonce", "nc", "cnonce", "response"].map(field);
    let (user, given_nonce, response) = (user?, given_nonce?, response?);
    let rest = [&given_nonce, &count?, &their_nonce?, "auth", &hash(&[method, uri])].join(":");
    let holder = accepted
        .identify(|token| is_same(&hash(&[&hash(&[&user, REALM, token.secret()]), &rest]), &response))?;
    let issued = given_nonce.split_once('.')?.0.parse().ok()?;
    let is_ours =
        accepted.tokens.as_ref()?.get().iter().any(|own| is_same(&nonce(own, issued), &given_nonce));
    Some(if is_ours && now.abs_diff(issued) <= NONCE_SECONDS {
        Verdict::Good(holder.grant)
    } else {
        Verdict::Stale
    })
}

/// Its time does not show where the two differ.
fn is_same(a: &str, b: &str) -> bool {
    hash(&[a]) == hash(&[b])
}

fn hash(parts: &[&str]) -> String {
    digest(&SHA256, parts.join(":").as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use shardwell_transport::net::Followed;

    use super::*;

    #[test]
    fn an_answer_holds_for_one_token_one_request_and_a_while() {
        let only = |text| Credentials {
            tokens: Some(Followed::fixed(vec![Token::new(text).unwrap()])),
            ..Credentials::default()
        };
        let (token, nonce) = (only("right"), nonce(&Token::new("right").unwrap(), 1000));
        let response =
            hash(&[&hash(&["é%41, \"b", REALM, "right"]), &nonce, "1", "c", "auth", &hash(&["GET", "/x"])]);
        let header = format!(
            r#"digest Username="é%41, \"b", nonce="{nonce}", nc=1, cnonce="c",response="{response}""#
        );
        assert_eq!(judge(&token, &header, "GET", "/x", 1300), Some(Verdict::Good(Grant::EVERYTHING.into())));
        assert_eq!(judge(&token, &header, "GET", "/x", 1301), Some(Verdict::Stale));
        assert_eq!(judge(&token, &header, "GET", "/y", 1000), None);
        assert_eq!(judge(&token, &header.replace("1000.", "1001."), "GET", "/x", 1000), None);
        assert_eq!(judge(&only("wrong"), &header, "GET", "/x", 1000), None);
        (0..header.len() - 1)
            .filter(|end| header.is_char_boundary(*end))
            .for_each(|end| assert_eq!(judge(&token, &header[..end], "GET", "/x", 1000), None));
    }
}
