//! `shardwell put` and `get`, a piece at a time.

use std::{
    fs::{File, Permissions},
    io::{self, Read, Seek, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, ensure};
use serde_json::json;
use shardwell::{Client, Fill, Get, Pin, PutOptions, format_size};

use super::key;
use crate::{
    arguments,
    models::pieces::PIECE_BYTES,
    show::{self, key_text, print, progress},
};

/// A download has this long.
const LEASE: Duration = Duration::from_secs(24 * 3600);

/// A value's size must be known beforehand, so a stream goes through a temporary file.
pub fn open_source(path: Option<&Path>) -> anyhow::Result<File> {
    let spool = |stream: &mut dyn Read| {
        let mut file = tempfile::tempfile()?;
        io::copy(stream, &mut file)?;
        file.rewind().map(|()| file)
    };
    let Some(path) = path.filter(|path| *path != "-") else {
        return spool(&mut io::stdin()).context("cannot buffer standard input");
    };
    let open = || {
        let mut file = File::open(path)?;
        let facts = file.metadata()?;
        if facts.is_file() && facts.len() > 0 { Ok(file) } else { spool(&mut file) }
    };
    open().with_context(|| format!("cannot read {path:?}"))
}

pub async fn put(client: &Client, arguments: &arguments::Put, mut source: File) -> anyhow::Result<()> {
    let (key, size, mut options) = (key(&arguments.key), source.metadata()?.len(), PutOptions::default());
    (options.replace, options.replicas) = (arguments.replace, arguments.replicas);
    options.pin = match arguments.pin {
        None => Pin::None,
        Some(arguments::Pin::Soft) => Pin::Soft,
        Some(arguments::Pin::Hard) => Pin::Hard,
    };
    let staged = client.stage(&[(key.clone(), size)], &options).await.remove(0)?;
    let (mut buffer, bar) = (client.buffer(size.min(PIECE_BYTES))?, progress(size)?);
    for offset in (0..size).step_by(PIECE_BYTES as usize).take_while(|_| staged.is_needed()) {
        let piece = &mut buffer[..PIECE_BYTES.min(size - offset) as usize];
        source.read_exact(piece).context("cannot read the file to its end")?;
        bar.inc(client.fill(&[Fill::bytes(&staged, offset, piece)]).await.remove(0)?);
        // A copy through shared memory never waits, and Ctrl-C would not be noticed.
        tokio::task::yield_now().await;
    }
    let stored = client.commit(&[&staged]).await.remove(0)?;
    bar.finish_and_clear();
    ensure!(stored, "key {key:?} exists already; --replace replaces it");
    print(
        arguments.json,
        &json!({"key": key_text(&key), "size": size}),
        format!("Stored {}\n", format_size(size)),
    )
}

pub async fn get(client: &Client, arguments: &arguments::Get) -> anyhow::Result<()> {
    let Some(path) = arguments.file.as_deref().filter(|path| *path != "-") else {
        ensure!(!arguments.json, "with --json the bytes need a file");
        return download(client, arguments, show::write).await.map(drop);
    };
    let (path, context) = (path.canonicalize().unwrap_or(path.into()), || format!("cannot write {path:?}"));
    let into = async |mut file: &File| {
        download(client, arguments, |bytes| file.write_all(bytes).map(|()| true).with_context(context)).await
    };
    let size = match path.metadata().ok() {
        // A device or a pipe must not be replaced.
        Some(facts) if !facts.is_file() => {
            into(&File::options().write(true).open(&path).with_context(context)?).await?
        }
        facts => {
            let permissions = facts.map_or(Permissions::from_mode(0o666), |facts| facts.permissions());
            let folder = path.parent().unwrap_or(Path::new("."));
            let draft = tempfile::Builder::new()
                .permissions(permissions)
                .tempfile_in(folder)
                .with_context(context)?;
            let size = into(draft.as_file()).await?;
            draft.persist(&path).with_context(context).map(|_| size)?
        }
    };
    print(arguments.json, &json!({"key": key_text(&key(&arguments.key)), "size": size}), String::new())
}

/// All pieces are of one value. `write` says whether to go on.
async fn download(
    client: &Client,
    arguments: &arguments::Get,
    mut write: impl FnMut(&[u8]) -> anyhow::Result<bool>,
) -> anyhow::Result<u64> {
    let lease = client.lease([key(&arguments.key)], Some(LEASE)).await?.remove(0)?;
    let size = lease.size();
    let (mut buffer, bar) = (client.buffer(size.min(PIECE_BYTES))?, progress(size)?);
    for offset in (0..size).step_by(PIECE_BYTES as usize) {
        let piece = &mut buffer[..PIECE_BYTES.min(size - offset) as usize];
        let get = Get::ranges(lease.key().clone(), vec![(offset, (&mut *piece).into())]).under(&lease);
        bar.inc(client.read(&mut [get]).await.remove(0)?.size);
        if !bar.suspend(|| write(piece))? {
            break;
        }
        tokio::task::yield_now().await;
    }
    bar.finish_and_clear();
    client.release(&[&lease]).await.ok();
    Ok(size)
}
