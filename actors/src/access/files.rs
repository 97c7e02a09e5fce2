//! The two files of tokens. No error here quotes either, since any word in them may be a secret.

use std::{collections::BTreeSet, io, path::Path, sync::Arc};

use shardwell_store::limits::MAX_REQUEST_KEYS;
use shardwell_transport::net::{Grant, Identity, Role, Token, in_file, read_setting};
use toml::de::{DeTable, DeValue};

/// A server tries each in a handshake.
const MAX_TOKENS: usize = 1024;
const MAX_NAME_BYTES: usize = 255;

/// A process's own tokens, one on each line.
pub(super) fn read_tokens(path: &Path) -> io::Result<Vec<Token>> {
    let text = read_text(path)?;
    let lines = Vec::from_iter(text.lines().filter(|line| !line.trim().is_empty()));
    let tokens = match lines.len() {
        0 => Err("the token is empty".into()),
        1..=MAX_TOKENS => lines.into_iter().map(Token::new).collect(),
        _ => Err(format!("it has more than {MAX_TOKENS} lines")),
    };
    tokens.map_err(|cause| in_file(path, cause))
}

/// The tokens of others, in a TOML table for each name.
pub(super) fn read_grants(path: &Path) -> io::Result<Vec<Identity>> {
    parse_grants(&read_text(path)?).map_err(|cause| in_file(path, cause))
}

fn read_text(path: &Path) -> io::Result<String> {
    String::from_utf8(read_setting(path)?).map_err(|_| in_file(path, "it is not UTF-8"))
}

fn parse_grants(text: &str) -> Result<Vec<Identity>, String> {
    let line_at = |offset: usize| text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
    let tables = DeTable::parse(text).map_err(|error| {
        format!("line {} is not TOML: {}", line_at(error.span().unwrap_or_default().start), error.message())
    })?;
    let (mut accepted, mut names) = (Vec::<Identity>::new(), BTreeSet::new());
    for (name, table) in tables.get_ref() {
        let located = |cause: &str| format!("the entry on line {}: {cause}", line_at(name.span().start));
        let (grant, tokens) =
            parse_entry(name.get_ref(), table.get_ref()).map_err(|cause| located(&cause))?;
        if !names.insert(grant.name.clone()) {
            return Err(located("another entry has its name"));
        }
        let grant = Arc::new(grant);
        for token in tokens.into_iter().map(Some) {
            if accepted.len() == MAX_TOKENS {
                return Err(format!("it has more than {MAX_TOKENS} tokens"));
            }
            if accepted.iter().any(|other| other.token == token) {
                return Err(located("one of its tokens is listed twice"));
            }
            accepted.push(Identity { token, grant: grant.clone() });
        }
    }
    Ok(accepted)
}

fn parse_entry(name: &str, entry: &DeValue<'_>) -> Result<(Grant, Vec<Token>), String> {
    let (name, DeValue::Table(entry)) = (name.trim(), entry) else {
        return Err("it must be a table, such as [search]".into());
    };
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Err(format!("a name has from 1 to {MAX_NAME_BYTES} bytes"));
    }
    let (mut role, mut namespaces, mut tokens) = (None, None, None);
    for (key, value) in entry {
        let setting = match &*key.get_ref().trim().to_ascii_lowercase() {
            "role" => &mut role,
            "namespaces" => &mut namespaces,
            "tokens" => &mut tokens,
            // A misspelt `namespaces` would otherwise grant all of them.
            _ => return Err("it may have only role, namespaces and tokens".into()),
        };
        if setting.replace(texts(value.get_ref()).ok_or("each value must be text in quotes")?).is_some() {
            return Err("it has a setting twice".into());
        }
    }
    let Some([role]) = role.as_deref() else { return Err("it needs one role".into()) };
    let role: Role = role.parse()?;
    if role > Role::Write && namespaces.is_some() {
        return Err(format!("the role {role} cannot be limited to namespaces"));
    }
    if namespaces.iter().flatten().any(|name| name.trim().is_empty()) {
        return Err("a namespace's name is empty; the default one is called \"default\"".into());
    }
    if namespaces.as_ref().is_some_and(|names| names.len() > MAX_REQUEST_KEYS) {
        return Err(format!("it has more than {MAX_REQUEST_KEYS} namespaces"));
    }
    let namespaces = namespaces.map(|names| names.into_iter().map(str::parse).collect()).transpose()?;
    let tokens = tokens.ok_or("it needs tokens")?.into_iter().map(Token::new).collect::<Result<_, _>>()?;
    Ok((Grant { name: name.into(), role, namespaces }, tokens))
}

fn texts<'v>(value: &'v DeValue<'_>) -> Option<Vec<&'v str>> {
    match value {
        DeValue::Array(items) => items.iter().map(|item| item.get_ref().as_str()).collect(),
        single => single.as_str().map(|text| vec![text]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grants_as_people_type_them() {
        let text = "[a]\r\nRole = ' Write'\r\nnamespaces = ['x ', 'default']\r\ntokens = ['1', '2']\r\n[b]\nrole='node'\ntokens='3'";
        let [first, second, node] = &parse_grants(text).unwrap()[..] else { panic!() };
        assert_eq!((&first.grant, first.grant.role), (&second.grant, Role::Write));
        assert_eq!([&b"x"[..], b"", b"y"].map(|name| first.grant.covers(name)), [true, true, false]);
        assert!(node.grant.is_trusted() && node.token == Token::new("3").ok());
    }

    #[test]
    fn a_doubtful_entry_is_refused_without_quoting_it() {
        for (entry, cause) in [
            ("role = 'read'\nnamespace = 'x'\ntokens = 'hush'", "only role, namespaces and tokens"),
            ("role = 'admin'\nnamespaces = 'x'\ntokens = 'hush'", "cannot be limited"),
            ("role = 'read'\nnamespaces = ''\ntokens = 'hush'", "is empty"),
            ("role = 'read'\nROLE = 'admin'\ntokens = 'hush'", "twice"),
            ("role = 'hush'\ntokens = 'x'", "a role is"),
            ("tokens = 'hush'", "needs one role"),
            ("role = 'read'", "needs tokens"),
            ("role = 'read'\ntokens = hush", "line 3 is not TOML"),
            ("role = 'read'\ntokens = 'hush'\n[b]\nrole = 'admin'\ntokens = ' hush'", "listed twice"),
            ("role = 'read'\ntokens = 'hush'\n[' a']\nrole = 'admin'\ntokens = 'x'", "has its name"),
        ] {
            let error = parse_grants(&format!("[a]\n{entry}")).unwrap_err();
            assert!(error.contains(cause) && !error.contains("hush"), "{entry}: {error}");
        }
    }
}
