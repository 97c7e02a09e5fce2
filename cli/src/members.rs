//! `shardwell status`, `members` and `drain`.

use std::time::Duration;

use serde_json::json;
use shardwell::{DiskStatus, NodeStatus, Status, format_size};

use crate::{
    arguments,
    show::{print, progress, table},
};

pub async fn status(arguments: &arguments::Status) -> anyhow::Result<()> {
    let status = arguments.leader.admin()?.status().await?;
    print(arguments.json, &status, tables(&status))
}

pub async fn masters(arguments: &arguments::Status) -> anyhow::Result<()> {
    let masters = arguments.leader.admin()?.status().await?.masters;
    let rows = masters.iter().map(|master| [master.address.clone(), master.role.into(), master.id.clone()]);
    print(arguments.json, &masters, table(["MASTER", "ROLE", "ID"], rows))
}

pub async fn drain(arguments::Drain { node, json, leader }: &arguments::Drain) -> anyhow::Result<()> {
    let (admin, bar) = (leader.admin()?, progress(0)?);
    let is_it = |known: &&NodeStatus| [&known.name, &known.address, &known.id].contains(&node);
    let watch = async {
        while !bar.is_hidden() {
            if let Ok(status) = admin.status().await
                && let Some(known) = status.nodes.iter().find(is_it)
            {
                let left = known.used + known.disk.as_ref().map_or(0, |disk| disk.used);
                let all = bar.length().unwrap_or(0).max(left);
                bar.set_length(all);
                bar.set_position(all - left);
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        drained = admin.drain(node) => drained?,
        () = watch => {}
    }
    bar.finish_and_clear();
    print(*json, &json!({"drained": node}), String::new())
}

fn tables(status: &Status) -> String {
    let masters = status.masters.iter().map(|master| [master.address.clone(), master.role.into()]);
    let disk_row = |disk: &DiskStatus, state: &str| {
        [disk.name.clone(), String::new(), state.into(), format_size(disk.used), format_size(disk.capacity)]
    };
    let nodes = status.nodes.iter().flat_map(|node| {
        let (used, capacity) = (format_size(node.used), format_size(node.capacity));
        let row = [node.name.clone(), node.address.clone(), node.state.into(), used, capacity];
        [row].into_iter().chain(node.disk.iter().map(|disk| disk_row(disk, node.state)))
    });
    let away = status.away_nodes.iter().map(|node| {
        [node.name.clone(), node.address.clone(), "away".into(), String::new(), format_size(node.capacity)]
    });
    let nodes = nodes.chain(away).chain(status.away_disks.iter().map(|disk| disk_row(disk, "away")));
    let namespaces = status.namespaces.iter().map(|space| {
        let quota = space.quota.map_or_else(|| "none".into(), format_size);
        [space.name.clone(), space.objects.to_string(), format_size(space.used), quota]
    });
    let mut tables = vec![
        table(["MASTER", "ROLE"], masters),
        table(["NODE", "ADDRESS", "STATE", "USED", "CAPACITY"], nodes),
    ];
    if status.namespaces.iter().any(|space| space.name != "default" || space.quota.is_some()) {
        tables.push(table(["NAMESPACE", "OBJECTS", "USED", "QUOTA"], namespaces));
    }
    format!("{}\n{} objects\n", tables.join("\n"), status.objects)
}
