//! The commands for single keys.

mod copy;
mod list;

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use anyhow::ensure;
pub use copy::{get, open_source, put};
pub use list::{ls, search, stat};
use serde_json::json;
use shardwell::{Client, Key, Removal};

use crate::{
    arguments::Rm,
    show::{key_text, print},
};

fn key(argument: impl AsRef<OsStr>) -> Key {
    argument.as_ref().as_bytes().into()
}

pub async fn rm(client: &Client, arguments: &Rm) -> anyhow::Result<()> {
    let mut missing = Vec::new();
    let removed = match (&arguments.prefix, &arguments.model) {
        (Some(prefix), _) => client.remove_prefix(key(prefix), Removal::Always).await?,
        (_, Some(model)) => {
            let removed = client.remove_versions(model, arguments.step).await?;
            missing.extend((removed == 0).then(|| model.clone()));
            removed
        }
        (None, None) => {
            let keys = std::collections::BTreeSet::from_iter(arguments.keys.iter().map(key));
            for (key, existed) in keys.iter().zip(client.remove(keys.clone(), Removal::Always).await?) {
                missing.extend((!existed?).then(|| key_text(key)));
            }
            (keys.len() - missing.len()) as u64
        }
    };
    print(arguments.json, &json!({"removed": removed, "missing": missing}), format!("Removed {removed}\n"))?;
    ensure!(missing.is_empty(), "not found: {missing:?}");
    Ok(())
}
